//! Migrations, and the checks that a database has to pass before a node serves from it.

use std::time::Duration;

use chrono::{DateTime, Utc};
use sqlx::{
    Connection, PgConnection, SqlSafeStr,
    migrate::{Migrate, Migration, MigrationType, Migrator},
};

use super::{
    connect::{connect_once, connect_options},
    grants,
    roles::{self, Login, ROLES},
};
use crate::base::StartError;

/// Migrations only go forward. Never edit one that has been released: databases store its checksum.
const MIGRATIONS: [(&str, &str); 23] = [
    ("tenants", include_str!("../../migrations/0001_tenants.sql")),
    ("work", include_str!("../../migrations/0002_work.sql")),
    ("credentials", include_str!("../../migrations/0003_credentials.sql")),
    ("records", include_str!("../../migrations/0004_records.sql")),
    ("cluster", include_str!("../../migrations/0005_cluster.sql")),
    ("log", include_str!("../../migrations/0006_log.sql")),
    ("audience", include_str!("../../migrations/0007_audience.sql")),
    ("plans", include_str!("../../migrations/0008_plans.sql")),
    ("models", include_str!("../../migrations/0009_models.sql")),
    ("estimates", include_str!("../../migrations/0010_estimates.sql")),
    ("payloads", include_str!("../../migrations/0011_payloads.sql")),
    ("rotation", include_str!("../../migrations/0012_rotation.sql")),
    ("edits", include_str!("../../migrations/0013_edits.sql")),
    ("other roles", include_str!("../../migrations/0014_other_roles.sql")),
    ("pinned instructions", include_str!("../../migrations/0015_pinned_instructions.sql")),
    ("statuses", include_str!("../../migrations/0016_statuses.sql")),
    ("call log", include_str!("../../migrations/0017_call_log.sql")),
    ("resilience", include_str!("../../migrations/0018_resilience.sql")),
    ("conversations", include_str!("../../migrations/0019_conversations.sql")),
    ("rules", include_str!("../../migrations/0020_rules.sql")),
    ("assistants", include_str!("../../migrations/0021_assistants.sql")),
    ("descriptions", include_str!("../../migrations/0022_descriptions.sql")),
    ("packed log", include_str!("../../migrations/0023_packed_log.sql")),
];

/// How long to watch the table `nodes` for a heartbeat. A live node renews its row at least once a second.
const HEARTBEAT_WATCH: Duration = Duration::from_secs(3);
const UNDEFINED_TABLE: &str = "42P01";

/// Brings a database up to date. Safe to run again, and on several nodes at once.
///
/// # Errors
/// The database cannot be reached, its user lacks a right, or a node of 0.1.0 is running.
pub async fn migrate(database_url: &str) -> Result<(), StartError> {
    let mut connection = connect_once(&connect_options(database_url)?).await?;
    let migrations = (1..).zip(MIGRATIONS).map(|(version, (name, sql))| {
        Migration::new(version, name.into(), MigrationType::Simple, sql.into_sql_str(), false)
    });
    let mut migrator = Migrator::with_migrations(migrations.collect());
    // A later release may already have applied migrations that this one does not know.
    migrator.set_ignore_missing(true);
    let is_too_old = connection.server_version_num().is_some_and(|version| version < 150_000);
    let advice = if is_too_old { ". It needs Postgres 15 or later" } else { "" };
    let failed = |error: &dyn std::error::Error| StartError::new(format!("migration failed: {error}{advice}"));

    // Take the migrator's lock now, so that it covers the checks too. Closing the connection releases it.
    connection.lock().await.map_err(|error| failed(&error))?;
    roles::check_grants_intact(&mut connection).await?;
    let login = Login::of(&mut connection).await.map_err(roles::unreadable)?;
    login.prepare_to_migrate(&mut connection).await?;
    if has_node_of_first_release(&mut connection).await.map_err(|error| failed(&error))? {
        return Err(StartError::new(
            "a node of Toolway 0.1.0 is running on this database, and cannot work once it is migrated. Stop every API \
             node and worker, run `toolway migrate` again, and then start the new ones. Nothing has been changed",
        ));
    }

    migrator.run(&mut connection).await.map_err(|error| failed(&error))?;
    grants::revoke_writes_of_other_roles(&mut connection).await.map_err(|error| failed(&error))?;
    let _ = connection.close().await;
    Ok(())
}

/// The names of the objects that the migrations create with `CREATE {kind}`.
pub(super) fn created_names(kind: &str) -> Vec<&'static str> {
    let start = format!("CREATE {kind} ");
    let definitions = MIGRATIONS.iter().flat_map(|(_, sql)| sql.split(&start).skip(1));
    definitions.filter_map(|definition| definition.split(['(', ' ']).next()).collect()
}

/// Whether a node of release 0.1.0 is running.
///
/// A node that was killed leaves its row behind, so only a row that is still being renewed counts.
async fn has_node_of_first_release(connection: &mut PgConnection) -> sqlx::Result<bool> {
    let is_first_release = sqlx::query_scalar::<_, bool>(
        "SELECT to_regclass('nodes') IS NOT NULL
            AND NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = to_regclass('nodes') AND attname = 'release')",
    );
    if !is_first_release.fetch_one(&mut *connection).await? {
        return Ok(false);
    }

    let mut deadlines = async || {
        let query = sqlx::query_scalar("SELECT alive_until FROM nodes WHERE alive_until > now()");
        query.fetch_all(&mut *connection).await
    };
    let before: Vec<DateTime<Utc>> = deadlines().await?;
    if before.is_empty() {
        return Ok(false);
    }
    tokio::time::sleep(HEARTBEAT_WATCH).await;
    Ok(deadlines().await?.iter().any(|deadline| !before.contains(deadline)))
}

/// Checks that the database is migrated and that row-level security is in force. Returns the name of the schema that
/// has the tables, quoted for SQL.
pub(super) async fn check(connection: &mut PgConnection) -> Result<String, StartError> {
    roles::check_grants_intact(connection).await?;
    let login = Login::of(connection).await.map_err(roles::unreadable)?;

    let applied = sqlx::query_scalar::<_, i64>("SELECT count(*) FROM _sqlx_migrations WHERE success");
    // Outside a transaction, a pooler could prepare the statement on one connection and run it on another.
    match async { applied.fetch_one(&mut *connection.begin().await?).await }.await {
        Ok(count) if count >= MIGRATIONS.len() as i64 => {}
        Err(error)
            if error.as_database_error().and_then(|it| it.code()).is_none_or(|state| state != UNDEFINED_TABLE) =>
        {
            login.check_serving_privileges(connection).await?;
            return Err(StartError::new(format!("cannot read the database's version: {error}")));
        }
        _ => {
            login.check_schema_usage(connection).await?;
            return Err(StartError::new("the database is not migrated; run `toolway migrate`"));
        }
    }

    login.check_serving_privileges(connection).await?;
    for role in ROLES {
        let unguarded = unguarded_tables(connection, role, &login.schema)
            .await
            .map_err(|error| StartError::new(format!("cannot act as the role {role}: {error}")))?;
        if !unguarded.is_empty() {
            let tables = unguarded.join(", ");
            return Err(StartError::new(format!(
                "row-level security does not bind the role {role} on {tables}; it must be enabled there, and the role \
                 must be neither SUPERUSER nor BYPASSRLS"
            )));
        }
    }
    Ok(login.schema)
}

/// The tables with tenants' rows that `role` can read without row-level security.
async fn unguarded_tables(connection: &mut PgConnection, role: &str, schema: &str) -> sqlx::Result<Vec<String>> {
    let mut tx = connection.begin().await?;
    let act = sqlx::query("SELECT set_config('role', $1, true), set_config('search_path', $2, true)");
    act.bind(role).bind(schema).execute(&mut *tx).await?;
    let tables = sqlx::query_scalar(
        "SELECT relname::text FROM pg_class JOIN pg_attribute ON attrelid = pg_class.oid AND attname = 'tenant_id'
         WHERE relkind IN ('r', 'p') AND pg_table_is_visible(pg_class.oid) AND NOT row_security_active(pg_class.oid)
           AND has_any_column_privilege(pg_class.oid, 'SELECT')",
    );
    let tables = tables.fetch_all(&mut *tx).await?;
    tx.rollback().await?;
    Ok(tables)
}
