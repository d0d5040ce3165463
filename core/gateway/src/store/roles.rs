//! Checks that Toolway's database user has the privileges that it needs, and prints the SQL that grants any missing
//! ones.
//!
//! A managed Postgres has no superuser, and roles are shared by all databases of a cluster. So another user may have
//! created Toolway's two roles. From Postgres 16 on, `CREATEROLE` is then not enough to become a member of them.

use sqlx::{AssertSqlSafe, Connection, PgConnection};

use super::schema::created_names;
use crate::base::StartError;

pub(super) const ROLES: [&str; 2] = ["toolway_tenant", "toolway_system"];

/// The connection's user, database and schema. The names are quoted for use in SQL.
pub(super) struct Login {
    user: String,
    database: String,
    /// The schema that has Toolway's tables, or in which they will be created.
    pub(super) schema: String,
    /// Whether this is Postgres 16 or later, where a member may `SET ROLE` only if its grant has the `SET` option.
    has_set_option: bool,
}

impl Login {
    pub(super) async fn of(connection: &mut PgConnection) -> sqlx::Result<Self> {
        // `current_schema()` alone would skip a schema that the user has no privilege on, and hide that problem.
        let facts = sqlx::query_as(
            r#"SELECT quote_ident(current_user), quote_ident(current_database()),
                    coalesce((SELECT relnamespace::regnamespace::text FROM pg_class
                              WHERE oid = to_regclass('_sqlx_migrations')),
                             (SELECT quote_ident(nspname)
                              FROM unnest(string_to_array(current_setting('search_path'), ',')) WITH ORDINALITY
                                       AS path (item, place)
                              JOIN pg_namespace ON nspname = replace(btrim(item, ' "'), '$user', current_user)
                              ORDER BY place LIMIT 1),
                             quote_ident(current_schema()), 'public'),
                    current_setting('server_version_num')::int >= 160000"#,
        );
        // Use a transaction. Outside one, a pooler could prepare the statement on one connection and run it on another.
        let (user, database, schema, has_set_option) = facts.fetch_one(&mut *connection.begin().await?).await?;
        Ok(Self { user, database, schema, has_set_option })
    }

    /// Checks that the user can migrate, and creates and joins Toolway's roles if it is allowed to. The error lists the
    /// statements that an administrator still has to run.
    pub(super) async fn prepare_to_migrate(&self, connection: &mut PgConnection) -> Result<(), StartError> {
        self.refuse_foreign_tables(connection).await?;

        let mut missing = self.statements_to_own_tables(connection).await.map_err(unreadable)?;
        if missing.is_empty() {
            for statement in self.statements_to_use_roles(connection).await.map_err(unreadable)? {
                // The statement may be refused, or race with the migration of another database. The check below reports
                // whatever is still missing.
                let _ = sqlx::raw_sql(AssertSqlSafe(statement)).execute(&mut *connection).await;
            }
        }
        missing.extend(self.statements_to_use_roles(connection).await.map_err(unreadable)?);
        self.refuse_if_any_missing(&missing)
    }

    /// Refuses a schema that has not been migrated yet, but has a table with the name of one of Toolway's. Such a table
    /// belongs to another application.
    async fn refuse_foreign_tables(&self, connection: &mut PgConnection) -> Result<(), StartError> {
        let Self { user, database, schema, .. } = self;
        // A failed first migration leaves an empty `_sqlx_migrations` behind, so that table counts only if it has data.
        let foreign = sqlx::query_scalar::<_, String>(
            "WITH here AS (SELECT oid, relname, relrowsecurity FROM pg_class WHERE relnamespace = to_regnamespace($1))
             SELECT relname::text FROM here
             WHERE (relname = ANY ($2) OR (relname = '_sqlx_migrations' AND pg_relation_size(oid) > 0))
               AND NOT (EXISTS (SELECT FROM here WHERE relname = '_sqlx_migrations')
                        AND EXISTS (SELECT FROM here WHERE relname = 'tenants' AND relrowsecurity))
             ORDER BY 1",
        );
        let foreign =
            foreign.bind(schema).bind(created_names("TABLE")).fetch_all(connection).await.map_err(unreadable)?;
        if foreign.is_empty() {
            return Ok(());
        }

        Err(StartError::new(format!(
            "the schema {schema} has tables of another application, whose names Toolway needs: {}. Give Toolway a \
             database of its own, or give it a user of its own and run this as an administrator:\n\n    \
             CREATE SCHEMA toolway AUTHORIZATION {user};\n    \
             ALTER ROLE {user} IN DATABASE {database} SET search_path = toolway;\n",
            foreign.join(", ")
        )))
    }

    /// Checks that the user has `USAGE` on the schema. Without it, a migrated database looks like an empty one.
    pub(super) async fn check_schema_usage(&self, connection: &mut PgConnection) -> Result<(), StartError> {
        let can_use = "SELECT coalesce(has_schema_privilege(to_regnamespace($1), 'USAGE'), true)";
        if query_bool(connection, can_use, &self.schema).await.map_err(unreadable)? {
            return Ok(());
        }
        self.refuse_if_any_missing(&[format!("GRANT USAGE ON SCHEMA {} TO {};", self.schema, self.user)])
    }

    /// Checks that the user has the privileges that a running node needs.
    pub(super) async fn check_serving_privileges(&self, connection: &mut PgConnection) -> Result<(), StartError> {
        let missing = async {
            let mut missing = self.statements_to_use_roles(connection).await?;
            let can_read = "SELECT coalesce(has_table_privilege(to_regclass($1), 'SELECT'), true)";
            if !query_bool(connection, can_read, "_sqlx_migrations").await? {
                missing.push(format!("GRANT SELECT ON {}._sqlx_migrations TO {};", self.schema, self.user));
            }
            Ok(missing)
        };
        self.refuse_if_any_missing(&missing.await.map_err(unreadable)?)
    }

    /// The statements that are needed before the user can switch to Toolway's roles.
    async fn statements_to_use_roles(&self, connection: &mut PgConnection) -> sqlx::Result<Vec<String>> {
        let Self { user, schema, .. } = self;
        let (right, option) = if self.has_set_option { ("SET", " WITH SET TRUE") } else { ("MEMBER", "") };
        let mut missing = Vec::new();
        for role in ROLES {
            let state = sqlx::query_as::<_, (bool, bool, bool)>(
                "SELECT to_regrole($1) IS NOT NULL, coalesce(pg_has_role(to_regrole($1), $2), false),
                        coalesce(has_schema_privilege(to_regrole($1), to_regnamespace($3), 'USAGE'),
                                 has_schema_privilege('public', to_regnamespace($3), 'USAGE'), false)",
            );
            let state = state.bind(role).bind(right).bind(schema);
            let (exists, can_switch, sees_schema) = state.fetch_one(&mut *connection.begin().await?).await?;

            if !exists {
                missing.push(format!("CREATE ROLE {role} NOLOGIN;"));
            }
            if !can_switch {
                // A superuser needs no grant: it can switch to the role as soon as the role exists.
                let needs_grant =
                    exists || !query_bool(connection, "SELECT current_setting($1)::bool", "is_superuser").await?;
                if needs_grant {
                    missing.push(format!("GRANT {role} TO {user}{option};"));
                }
            }
            if !sees_schema {
                missing.push(format!("GRANT USAGE ON SCHEMA {schema} TO {role};"));
            }
        }
        Ok(missing)
    }

    /// The statements that are needed before the user can create and alter Toolway's tables. A restore, or a first
    /// `migrate` by an administrator, leaves them with another owner.
    async fn statements_to_own_tables(&self, connection: &mut PgConnection) -> sqlx::Result<Vec<String>> {
        let Self { user, schema, .. } = self;
        let mut missing = Vec::new();
        let can_create = "SELECT has_schema_privilege(to_regnamespace($1), 'CREATE')
                             AND has_schema_privilege(to_regnamespace($1), 'USAGE')";
        if !query_bool(connection, "SELECT to_regnamespace($1) IS NOT NULL", schema).await? {
            missing.push(format!("CREATE SCHEMA {schema} AUTHORIZATION {user};"));
        } else if !query_bool(connection, can_create, schema).await? {
            missing.push(format!("GRANT USAGE, CREATE ON SCHEMA {schema} TO {user};"));
        }

        // Toolway's tables and sequences are those on which its roles have a privilege. A sequence that belongs to a
        // column is left out, because it changes owner with its table.
        let foreign = sqlx::query_scalar::<_, String>(
            "WITH own AS (
                 SELECT oid, relkind, relname, relowner FROM pg_class
                 WHERE relnamespace = to_regnamespace($1) AND relkind IN ('r', 'p', 'S')
                   AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = pg_class.oid
                                                           AND relkind = 'S' AND deptype IN ('a', 'i'))
                   AND EXISTS (SELECT FROM aclexplode(relacl) WHERE grantee::regrole::text = ANY ($2)))
             SELECT format('%s %s.%I', CASE relkind WHEN 'S' THEN 'SEQUENCE' ELSE 'TABLE' END, $1, relname)
             FROM (TABLE own UNION SELECT oid, relkind, relname, relowner FROM pg_class
                                   WHERE relnamespace = to_regnamespace($1) AND relname = ANY ($4)
                   UNION SELECT oid, relkind, relname, relowner FROM pg_class JOIN pg_inherits ON inhrelid = oid
                         WHERE inhparent IN (SELECT oid FROM own)) AS it
             WHERE NOT pg_has_role(relowner, 'USAGE')
             UNION
             SELECT format('FUNCTION %s.%I(%s)', $1, proname, pg_get_function_identity_arguments(oid)) FROM pg_proc
             WHERE pronamespace = to_regnamespace($1) AND NOT pg_has_role(proowner, 'USAGE')
               AND proname = ANY ($3)
             ORDER BY 1",
        );
        let without_grants = [vec!["_sqlx_migrations"], created_names("VIEW")].concat();
        let foreign = foreign.bind(schema).bind(ROLES).bind(created_names("FUNCTION")).bind(without_grants);
        let foreign = foreign.fetch_all(&mut *connection).await?;
        missing.extend(foreign.iter().map(|object| format!("ALTER {object} OWNER TO {user};")));
        Ok(missing)
    }

    fn refuse_if_any_missing(&self, statements: &[String]) -> Result<(), StartError> {
        if statements.is_empty() {
            return Ok(());
        }

        let Self { user, database, .. } = self;
        let mut message = format!(
            "the database user {user} lacks rights that Toolway needs. Run this in the database {database} as an \
             administrator, and try again:\n\n    {}\n",
            statements.join("\n    ")
        );
        if statements.iter().any(|statement| statement.starts_with("GRANT toolway_")) {
            message.push_str(
                "\nA role can be granted by a superuser, or by the user that made it. Its members can use it in every \
                 database of the cluster that they may connect to. To keep installations apart, have each owner run \
                 `REVOKE CONNECT ON DATABASE … FROM PUBLIC` on its own database first, and `GRANT CONNECT` to its other users.",
            );
        }
        Err(StartError::new(message))
    }
}

/// Refuses a database whose tables have lost the grants or policies of Toolway's roles. That happens when a dump is
/// restored with `--no-acl`, or before the roles exist.
pub(super) async fn check_grants_intact(connection: &mut PgConnection) -> Result<(), StartError> {
    let is_intact = "SELECT to_regclass('_sqlx_migrations') IS NULL OR NOT EXISTS (
        SELECT FROM pg_class WHERE oid = to_regclass('tenants') AND relforcerowsecurity AND NOT (
            EXISTS (SELECT FROM aclexplode(relacl) WHERE grantee = to_regrole($1))
            AND EXISTS (SELECT FROM pg_policy WHERE polrelid = pg_class.oid AND to_regrole($1)::oid = ANY (polroles))))";
    for role in ROLES {
        if !query_bool(connection, is_intact, role).await.map_err(unreadable)? {
            return Err(StartError::new(format!(
                "Toolway's tables have lost the grants or policies of the role {role}. That happens when a dump is made \
                 or restored with --no-acl, or is restored before the role exists. Make the roles toolway_tenant and \
                 toolway_system, and restore a dump that has its grants into an empty database"
            )));
        }
    }
    Ok(())
}

async fn query_bool(connection: &mut PgConnection, query: &'static str, argument: &str) -> sqlx::Result<bool> {
    sqlx::query_scalar(query).bind(argument).fetch_one(&mut *connection.begin().await?).await
}

pub(super) fn unreadable(error: sqlx::Error) -> StartError {
    StartError::new(format!("cannot read the database user's rights: {error}"))
}
