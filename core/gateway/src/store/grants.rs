//! Keeps other database roles from writing to Toolway's tables.
//!
//! `ALTER DEFAULT PRIVILEGES` can give a role privileges on every table that a migration creates. Row-level security
//! stops most of what the role could do with them, but not `TRUNCATE`, creating a trigger or changing a sequence.
//! `SELECT` is not revoked, since a role for backups needs it.

use sqlx::{AssertSqlSafe, PgConnection};

/// Selects a `REVOKE` statement for each privilege to write that another role has. Toolway's relations are those on
/// which its own roles have a privilege, so another program's tables in the same schema are left alone. Revoking a
/// privilege on a table also revokes it on the table's columns.
const SELECT_REVOKE_STATEMENTS: &str = "
    WITH own_roles AS (SELECT oid FROM pg_roles WHERE rolname IN ('toolway_tenant', 'toolway_system'))
    SELECT DISTINCT format('REVOKE %s ON %s FROM %s CASCADE', granted.privilege_type, pg_class.oid::regclass,
                           CASE granted.grantee WHEN 0 THEN 'PUBLIC' ELSE granted.grantee::regrole::text END)
    FROM pg_class,
         LATERAL (SELECT relacl UNION ALL SELECT attacl FROM pg_attribute WHERE attrelid = pg_class.oid) AS lists (acl),
         aclexplode(acl) AS granted
    WHERE relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = current_schema())
      AND (relname = '_sqlx_migrations' OR pg_partition_root(pg_class.oid) = to_regclass('call_log')
           OR EXISTS (SELECT FROM aclexplode(relacl) WHERE grantee IN (TABLE own_roles)))
      AND granted.privilege_type <> 'SELECT' AND granted.grantor = relowner
      AND granted.grantee <> relowner AND granted.grantee NOT IN (TABLE own_roles)";

pub(super) async fn revoke_writes_of_other_roles(connection: &mut PgConnection) -> sqlx::Result<()> {
    let revokes: Vec<String> = sqlx::query_scalar(SELECT_REVOKE_STATEMENTS).fetch_all(&mut *connection).await?;
    for revoke in revokes {
        sqlx::raw_sql(AssertSqlSafe(revoke)).execute(&mut *connection).await?;
    }
    Ok(())
}
