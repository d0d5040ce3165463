//! The users that managed Postgres services give out. Either `migrate` works, or its message has statements that make
//! it work. `tests/postgres-18.sh` runs these where roles have the options of Postgres 16 and later.

use sqlx::{AssertSqlSafe, Connection, PgConnection};
use tokio::{process::Command, task::block_in_place};

use crate::{startup::refusal, support::*};

async fn execute(url: &str, statements: &str) {
    let mut connection = PgConnection::connect(url).await.unwrap();
    sqlx::raw_sql(AssertSqlSafe(statements)).execute(&mut connection).await.unwrap();
}

/// Runs `toolway migrate`. The error holds the message that the command printed.
async fn migrate(url: &str) -> Result<(), String> {
    let output = toolway().arg("migrate").env("DATABASE_URL", url).output().await.unwrap();
    if output.status.success() { Ok(()) } else { Err(String::from_utf8(output.stderr).unwrap()) }
}

/// Extracts the SQL statements that an error message tells the administrator to run.
fn advice(message: &str) -> Vec<&str> {
    message.lines().filter_map(|line| line.strip_prefix("    ")).collect()
}

async fn has_set_option(database: &Database) -> bool {
    database.number("SELECT current_setting('server_version_num')::bigint").await >= 160_000
}

async fn grants_of_both_roles(database: &Database, user: &str) -> [String; 2] {
    let option = if has_set_option(database).await { " WITH SET TRUE" } else { "" };
    ["toolway_tenant", "toolway_system"].map(|role| format!("GRANT {role} TO {user}{option};"))
}

async fn assert_serves(url: &str) {
    let node = Node::start(url, &[]).await;
    let tenant = node.tenant("acme").await;
    tenant.add_server("demo", json!({"builtin": "demo"})).await;
    tenant.with("Idempotency-Key", "k").call("demo.now", "").await.ok();
}

async fn assert_advice_works(message: &str, administrator_url: &str, url: &str) {
    execute(administrator_url, &advice(message).concat()).await;
    migrate(url).await.unwrap();
    assert_serves(url).await;
}

/// Starts a separate Postgres, in which Toolway's roles do not exist yet.
async fn new_cluster() -> Postgres {
    let postgres = block_in_place(Postgres::start);
    for role in ["toolway_tenant", "toolway_system"] {
        postgres.execute("postgres", &format!("ALTER ROLE {role} RENAME TO unused_{role}")).await;
    }
    postgres
}

/// `psql` goes on after a statement that fails.
async fn restore_as_owner(original: &Database, postgres: &Postgres, url: &str) {
    let dump = file_with(&original.dump_with(&["--no-owner"]).await);
    Command::new(postgres.program("psql")).args(["--file", path_of(&dump), url]).output().await.unwrap();
}

/// A migrated database, restored by a superuser with these flags into an empty one.
async fn restored_with(flags: &[&str]) -> (Database, Database) {
    let original = Database::create().await.migrate().await;
    let copy = original.restored_with(flags).await;
    (original, copy)
}

#[tokio::test]
async fn a_second_owner_with_createrole_migrates_or_gets_the_grants() {
    let database = Database::for_owner_with("CREATEROLE").await;
    if has_set_option(&database).await {
        let message = migrate(&database.url()).await.unwrap_err();
        assert_eq!(advice(&message), grants_of_both_roles(&database, database.name()).await);
        execute(&database.superuser_url(), &advice(&message).concat()).await;
    }
    migrate(&database.url()).await.unwrap();
    assert_serves(&database.url()).await;
}

#[tokio::test]
async fn an_owner_without_createrole_gets_the_grants() {
    let database = Database::for_owner_with("").await;
    let message = migrate(&database.url()).await.unwrap_err();
    assert_eq!(advice(&message), grants_of_both_roles(&database, database.name()).await);
    assert_eq!(database.number("SELECT count(*) FROM pg_tables WHERE schemaname = 'public'").await, 0);
    assert_advice_works(&message, &database.superuser_url(), &database.url()).await;
}

#[tokio::test]
async fn an_owner_that_inherits_nothing_needs_only_the_schema() {
    let database = Database::for_owner_with("NOINHERIT IN ROLE toolway_tenant, toolway_system").await;
    // From Postgres 16 on, such an owner has the rights of `pg_database_owner` all the same.
    if !has_set_option(&database).await {
        let message = migrate(&database.url()).await.unwrap_err();
        assert_eq!(advice(&message), [format!("GRANT USAGE, CREATE ON SCHEMA public TO {};", database.name())]);
        execute(&database.superuser_url(), &advice(&message).concat()).await;
    }
    assert_serves(&database.migrate().await.url()).await;
}

#[tokio::test]
async fn an_owner_that_may_grant_the_roles_takes_them_itself() {
    let database = Database::for_owner_with("").await;
    let options = if has_set_option(&database).await { "ADMIN TRUE, SET FALSE, INHERIT FALSE" } else { "ADMIN OPTION" };
    let grant = format!("GRANT toolway_tenant, toolway_system TO {} WITH {options}", database.name());
    execute(&database.superuser_url(), &grant).await;
    assert_serves(&database.migrate().await.url()).await;
}

#[tokio::test]
async fn a_node_that_may_no_longer_take_the_roles_gets_the_grants() {
    let database = Database::create().await.migrate().await;
    let owner = database.name();
    let administrator = database.superuser_url();
    let what = if has_set_option(&database).await { "SET OPTION FOR" } else { "" };
    execute(&administrator, &format!("REVOKE {what} toolway_tenant, toolway_system FROM {owner}")).await;
    let message = refusal(&database.url(), &[]).await;
    assert_eq!(advice(&message), grants_of_both_roles(&database, owner).await);
    assert_advice_works(&message, &administrator, &database.url()).await;
}

#[tokio::test]
async fn a_node_with_a_user_that_owns_nothing_gets_the_grants() {
    let database = Database::create().await.migrate().await;
    let url = database.url_of_new_user("node").await;
    let message = refusal(&url, &[]).await;
    assert_eq!(
        advice(&message)[2..],
        [format!("GRANT SELECT ON public._sqlx_migrations TO {}_node;", database.name())]
    );
    execute(&database.superuser_url(), &advice(&message).concat()).await;
    assert_serves(&url).await;
}

#[tokio::test]
async fn a_user_without_the_schema_gets_the_grants() {
    let database = Database::create().await;
    database.execute("ALTER SCHEMA public OWNER TO toolway; REVOKE ALL ON SCHEMA public FROM PUBLIC").await;
    let message = migrate(&database.url()).await.unwrap_err();
    let expected = [
        &format!("GRANT USAGE, CREATE ON SCHEMA public TO {};", database.name()),
        "GRANT USAGE ON SCHEMA public TO toolway_tenant;",
        "GRANT USAGE ON SCHEMA public TO toolway_system;",
    ];
    assert_eq!(advice(&message), expected);
    assert_advice_works(&message, &database.superuser_url(), &database.url()).await;
}

/// `search_path` finds such a schema by `"$user"`, which changes with the role.
#[tokio::test]
async fn tables_in_a_schema_of_the_users_name_are_found() {
    let database = Database::create().await;
    execute(&database.url(), "CREATE SCHEMA AUTHORIZATION CURRENT_USER").await;
    let database = database.migrate().await;
    assert_eq!(database.number("SELECT count(*) FROM pg_tables WHERE schemaname = 'public'").await, 0);
    assert_serves(&database.url()).await;
    execute(&database.url(), "ALTER TABLE calls DISABLE ROW LEVEL SECURITY").await;
    assert!(refusal(&database.url(), &[]).await.contains("row-level security does not bind"));
}

#[tokio::test]
async fn a_restore_by_another_user_gets_the_statements_that_hand_everything_over() {
    let (_original, copy) = restored_with(&["--no-owner"]).await;
    let message = migrate(&copy.url()).await.unwrap_err();
    assert_advice_works(&message, &copy.superuser_url(), &copy.url()).await;
    let left = "SELECT count(*) FROM (SELECT relowner, relnamespace FROM pg_class
                                      UNION ALL SELECT proowner, pronamespace FROM pg_proc) AS objects
                WHERE relnamespace = 'public'::regnamespace AND relowner = 'toolway'::regrole";
    assert_eq!(copy.number(left).await, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_owner_restores_into_a_new_cluster_without_a_superuser() {
    let original = Database::create().await.migrate().await;
    let postgres = new_cluster().await;
    let url = postgres.create_with_owner("copy", "CREATEROLE").await;
    execute(&url, "CREATE ROLE toolway_tenant; CREATE ROLE toolway_system").await;
    restore_as_owner(&original, &postgres, &url).await;
    migrate(&url).await.unwrap();
    assert_serves(&url).await;
}

#[tokio::test]
async fn a_restore_without_its_grants_is_refused() {
    let (original, copy) = restored_with(&["--no-acl"]).await;
    let url = copy.url_as_owner_of(&original);
    assert!(migrate(&url).await.unwrap_err().contains("--no-acl"));
    assert!(refusal(&url, &[]).await.contains("--no-acl"));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_administrator_that_is_no_superuser_can_make_the_roles_for_an_owner() {
    let postgres = new_cluster().await;
    let url = postgres.create_with_owner("app-1", "").await;
    let administrator = postgres.create_with_owner("administrator", "CREATEROLE").await;
    let message = migrate(&url).await.unwrap_err();
    assert_eq!(advice(&message)[0], "CREATE ROLE toolway_tenant NOLOGIN;");
    assert_advice_works(&message, &administrator, &url).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn two_owners_that_revoke_connect_cannot_reach_each_others_rows() {
    let postgres = new_cluster().await;
    let first = postgres.create_with_owner("a", "CREATEROLE").await;
    let second = postgres.create_with_owner("b", "").await;
    migrate(&first).await.unwrap();
    assert_serves(&first).await;
    let message = migrate(&second).await.unwrap_err();
    assert!(message.contains("REVOKE CONNECT ON DATABASE"), "{message}");
    execute(&first, "REVOKE CONNECT ON DATABASE a FROM PUBLIC").await;
    execute(&second, "REVOKE CONNECT ON DATABASE b FROM PUBLIC").await;
    assert_advice_works(&message, &first, &second).await;
    for crossed in [first.replace("/a?", "/b?"), second.replace("/b?", "/a?")] {
        let error = PgConnection::connect(&crossed).await.unwrap_err();
        assert!(error.to_string().contains("permission denied for database"), "{error}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restore_into_a_cluster_without_the_roles_is_refused() {
    let original = Database::create().await.migrate().await;
    let postgres = new_cluster().await;
    let url = postgres.create_with_owner("copy", "CREATEROLE").await;
    restore_as_owner(&original, &postgres, &url).await;
    assert!(migrate(&url).await.unwrap_err().contains("restored before the role exists"));
}

#[tokio::test]
async fn another_applications_tables_are_left_alone() {
    for table in ["usage", "_sqlx_migrations"] {
        let database = Database::create().await;
        execute(&database.superuser_url(), &format!("CREATE TABLE {table} AS SELECT 20240101 AS version")).await;
        let message = migrate(&database.url()).await.unwrap_err();
        assert!(message.contains(&format!("another application, whose names Toolway needs: {table}.")), "{message}");
        assert_advice_works(&message, &database.superuser_url(), &database.url()).await;
        assert_eq!(database.number("SELECT count(*) FROM pg_tables WHERE schemaname = 'public'").await, 1);
    }
}

#[tokio::test]
async fn a_schema_that_the_user_cannot_see_is_not_passed_over() {
    let database = Database::create().await;
    let setup =
        format!(r#"CREATE SCHEMA "Tool way"; ALTER ROLE {} SET search_path = "Tool way", public"#, database.name());
    execute(&database.superuser_url(), &setup).await;
    let of_node = refusal(&database.url(), &[]).await;
    assert_eq!(advice(&of_node), [format!(r#"GRANT USAGE ON SCHEMA "Tool way" TO {};"#, database.name())]);
    let message = migrate(&database.url()).await.unwrap_err();
    assert_advice_works(&message, &database.superuser_url(), &database.url()).await;
    assert_eq!(database.number("SELECT count(*) FROM pg_tables WHERE schemaname = 'public'").await, 0);
}
