//! What the database itself keeps apart and keeps secret.

use sqlx::{AssertSqlSafe, Connection, PgConnection};
use toolway_tests::fixture::model::{self, Model};

use crate::support::*;

/// The only tables that hold nothing of a tenant's.
const SHARED_TABLES: [&str; 5] = ["_sqlx_migrations", "changes", "lease_extensions", "nodes", "revocations"];

async fn tenant_tables(connection: &mut PgConnection) -> Vec<String> {
    let all = sqlx::query_scalar::<_, String>(
        "SELECT relname::text FROM pg_class
         WHERE relnamespace = 'public'::regnamespace AND relkind IN ('r', 'p') AND NOT relispartition",
    );
    let all = all.fetch_all(connection).await.unwrap();
    non_empty(all.into_iter().filter(|table| !SHARED_TABLES.contains(&table.as_str()))).collect()
}

/// Puts a row in every table, for each of two tenants and each user. Dropping the returned value stops their servers.
pub async fn populate(app: &App, users: &[&str]) -> impl Sized + use<> {
    let model = Model::scripted([model::call(&[("demo__now", "{}")])]).await;
    let authority = Authority::start().await;
    let server = authority.protected_server().await;
    let receiver = Receiver::start().await;
    receiver.answer_with(500);
    for (name, tenant) in [("acme", app.api.clone()), ("rival", app.node.tenant("rival").await)] {
        tenant.get(&format!("/t/{name}/.well-known/jwks.json")).await.ok();
        tenant.add_server("demo", json!({"builtin": "demo", "require_approval": ["*"]})).await;
        tenant.add_server("s", json!({"url": server.url(), "auth": {"type": "oauth", "per_user": true}})).await;
        tenant.add_server("rest", json!({"openapi": {"openapi": "3.1.0", "paths": {}}, "url": receiver.url()})).await;
        tenant.put("/v1/providers/p", model.provider()).await.expect(201);
        tenant.post("/v1/webhooks", json!({"url": receiver.url()})).await.expect(201);
        let limits = json!({"limits": {"per_user": {"tokens_per_month": 16}}});
        app.node.operator().patch(&format!("/v1/tenants/{name}"), limits).await.ok();
        tenant.put("/v1/servers/demo/pin", "").await.expect(201);
        tenant.delete("/v1/users/someone/tokens").await.expect(204);
        for user in users.iter().map(|user| tenant.user(user)) {
            let key = user.post("/v1/keys", "").await.expect(201);
            user.post(&format!("/v1/keys/{}/rotate", text(&key["id"])), "").await.ok();
            user.connect("s", "an-account").await;
            user.authorize("s").await;
            user.call("s.whoami", "").await.ok();
            let waiting = user.call("demo.now", "").await.expect(409);
            let action = format!("/v1/actions/{}", text(&waiting["actions"][0]["id"]));
            user.post(&action, json!({"result": "long ".repeat(300_000)})).await.ok();
            let run = user.post("/v1/runs", json!({"model": "p/m", "input": "hi"})).await.ok();
            assert_eq!(run["status"], "requires_action");
        }
    }
    let seen = "SELECT count(*) FROM seen_tools WHERE end_user <> ''";
    until("the tools have been seen", async || app.database.number(seen).await == 2 * users.len() as i64).await;
    let logged = "SELECT count(*) FROM call_log";
    until("the plain calls are logged", async || app.database.number(logged).await == 2 * users.len() as i64).await;
    let noticed = "SELECT count(*) FROM limit_notices";
    until("the limits are reported", async || app.database.number(noticed).await == 2 * users.len() as i64).await;
    let healthy = "SELECT count(DISTINCT tenant_id) FROM server_health";
    until("the servers' health is known", async || app.database.number(healthy).await == 2).await;
    (authority, server, receiver)
}

/// The distinct values of a column that a query without a WHERE clause sees.
async fn visible(connection: &mut PgConnection, table: &str, column: &str, tenant: &str, user: &str) -> Vec<String> {
    let mut tx = connection.begin().await.unwrap();
    let act = "SELECT set_config('role', 'toolway_tenant', true), set_config('toolway.tenant', $1, true), set_config('toolway.end_user', $2, true)";
    sqlx::query(act).bind(tenant).bind(user).execute(&mut *tx).await.unwrap();
    let values =
        sqlx::query_scalar(AssertSqlSafe(format!("SELECT DISTINCT {column} FROM {table}"))).fetch_all(&mut *tx).await;
    tx.rollback().await.unwrap();
    values.unwrap()
}

#[tokio::test]
async fn a_query_without_a_where_clause_sees_only_its_own_tenant_and_user() {
    let app = App::start().await;
    populate(&app, &["alice", "bob"]).await;
    let mut connection = app.database.superuser().await;
    let acme: String = sqlx::query_scalar("SELECT tenant_id FROM tenants WHERE name = 'acme'")
        .fetch_one(&mut connection)
        .await
        .unwrap();
    for table in tenant_tables(&mut connection).await {
        let facts = sqlx::query_as::<_, (bool, bool, bool)>(
            "SELECT relrowsecurity AND relforcerowsecurity, EXISTS (SELECT FROM pg_policy WHERE polrelid = c.oid),
                    EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attname = 'end_user')
             FROM pg_class c WHERE oid = $1::text::regclass",
        );
        let (is_forced, has_policy, is_users) = facts.bind(&table).fetch_one(&mut connection).await.unwrap();
        assert!(is_forced && has_policy, "{table} needs forced row-level security and a policy");
        let tenants = sqlx::query_scalar::<_, i64>(AssertSqlSafe(format!(
            "SELECT count(DISTINCT tenant_id) FROM {table} WHERE tenant_id <> 'shared'"
        )));
        assert_eq!(tenants.fetch_one(&mut connection).await.unwrap(), 2, "`populate` must fill {table}");
        if table == "placements" {
            // No tenant's transaction can read this table at all, which the next test checks.
            continue;
        }
        assert_eq!(visible(&mut connection, &table, "tenant_id", &acme, "").await, [acme.as_str()], "{table}");
        assert_eq!(visible(&mut connection, &table, "tenant_id", "", "").await, [""; 0], "{table}");
        if is_users {
            assert_eq!(visible(&mut connection, &table, "end_user", &acme, "bob").await, ["bob"], "{table}");
        }
    }
}

#[tokio::test]
async fn a_tenant_cannot_write_anothers_row_and_the_system_role_reads_no_payload() {
    let app = App::start().await;
    populate(&app, &["alice", "bob"]).await;
    for (statement, refusal) in [
        (
            "SELECT set_config('toolway.tenant', min(tenant_id), true), set_config('other.id', max(tenant_id), true)
                 FROM tenants WHERE tenant_id <> 'shared';
             SET LOCAL ROLE toolway_tenant; UPDATE definitions SET tenant_id = current_setting('other.id'), name = 'moved'",
            "row-level security",
        ),
        ("SET LOCAL ROLE toolway_system; SELECT arguments FROM calls", "permission denied"),
        ("SET LOCAL ROLE toolway_system; SELECT arguments FROM call_log", "permission denied"),
        ("SET LOCAL ROLE toolway_system; SELECT 1 FROM call_log_default", "permission denied"),
        ("SET LOCAL ROLE toolway_tenant; SELECT 1 FROM call_log_default", "permission denied"),
        ("SET LOCAL ROLE toolway_tenant; UPDATE call_log SET status = 'failed'", "permission denied"),
        ("SET LOCAL ROLE toolway_tenant; SELECT drop_call_log_partition(current_date)", "permission denied"),
        ("SET LOCAL ROLE toolway_system; SELECT drop_call_log_partition(current_date + 2)", "insufficient_privilege"),
        ("SET LOCAL ROLE toolway_system; SELECT request FROM runs", "permission denied"),
        ("SET LOCAL ROLE toolway_system; SELECT 1 FROM run_events", "permission denied"),
        ("SET LOCAL ROLE toolway_system; SELECT settings FROM definitions", "permission denied"),
        ("SET LOCAL ROLE toolway_system; SELECT secret FROM credentials", "permission denied"),
        ("SET LOCAL ROLE toolway_system; SELECT payload FROM deliveries", "permission denied"),
        ("SET LOCAL ROLE toolway_tenant; SELECT 1 FROM placements", "permission denied"),
        ("SET LOCAL ROLE toolway_tenant; SELECT 1 FROM nodes", "permission denied"),
        ("SET LOCAL ROLE toolway_tenant; DELETE FROM audit", "permission denied"),
        ("SET LOCAL ROLE toolway_tenant; UPDATE audit SET actor = ''", "permission denied"),
    ] {
        let error = sqlx::raw_sql(statement).execute(&mut app.database.superuser().await).await.unwrap_err();
        assert!(error.to_string().contains(refusal), "{statement}: {error}");
    }
}

#[tokio::test]
async fn deleting_a_tenant_erases_all_of_its_rows_and_no_others() {
    let app = App::start().await;
    populate(&app, &["alice", "bob"]).await;
    app.node.operator().delete("/v1/tenants/acme").await.expect(204);
    let mut connection = app.database.superuser().await;
    for table in tenant_tables(&mut connection).await {
        let owners = format!(
            "SELECT DISTINCT t.name FROM {table} LEFT JOIN tenants t USING (tenant_id) WHERE tenant_id <> 'shared'"
        );
        assert_eq!(
            sqlx::query_scalar::<_, String>(AssertSqlSafe(owners)).fetch_all(&mut connection).await.unwrap(),
            ["rival"],
            "{table}"
        );
    }
}

#[tokio::test]
async fn a_sealed_definition_is_useless_in_another_row() {
    let mut app = App::start().await;
    let rival = app.node.tenant("rival").await;
    for (tenant, name) in [(&app.api, "a"), (&app.api, "b"), (&rival, "a")] {
        tenant.add_server(name, json!({"builtin": "demo"})).await;
    }
    app.database
        .execute("UPDATE definitions SET settings = (SELECT settings FROM definitions ORDER BY revision LIMIT 1)")
        .await;
    app.restart(Signal::TERM).await;
    assert_eq!(app.column("/v1/servers", "name").await, ["a"]);
    assert_eq!(rival.at(&app.node.url).column("/v1/servers", "name").await, [""; 0]);
}

#[tokio::test]
async fn a_sealed_credential_is_useless_in_another_users_row() {
    let app = App::start().await;
    let server = crate::credentials::mirror().await;
    app.add_server("s", json!({"url": server.url(), "auth": {"type": "bearer", "per_user": true}})).await;
    app.user("alice").put("/v1/servers/s/credential", json!({"token": "alices"})).await.expect(201);
    app.database.execute("UPDATE credentials SET end_user = 'bob'").await;
    app.user("bob").call("s.whoami", "").await.expect(500);
    assert!(server.all_seen().is_empty());
}

#[tokio::test]
async fn a_role_with_default_grants_can_write_to_none_of_the_tables() {
    let database = Database::create().await;
    let mut owner = PgConnection::connect(&database.url()).await.unwrap();
    let grant = "CREATE ROLE bystander; CREATE TABLE theirs (n integer); GRANT ALL ON theirs TO bystander;
        ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO bystander, PUBLIC;
        ALTER DEFAULT PRIVILEGES GRANT ALL ON SEQUENCES TO bystander";
    sqlx::raw_sql(grant).execute(&mut owner).await.unwrap();
    let database = database.migrate().await;
    let writable = sqlx::query_scalar::<_, String>(
        "SELECT relname::text FROM pg_class WHERE relnamespace = 'public'::regnamespace AND CASE relkind
             WHEN 'r' THEN has_table_privilege('bystander', oid, 'INSERT, UPDATE, DELETE, TRUNCATE, TRIGGER, REFERENCES')
             WHEN 'S' THEN has_sequence_privilege('bystander', oid, 'USAGE, UPDATE') END",
    );
    assert_eq!(writable.fetch_all(&mut owner).await.unwrap(), ["theirs"]);

    database.execute("GRANT UPDATE (hash) ON keys TO bystander").await;
    let database = database.migrate().await;
    assert_eq!(database.number("SELECT has_any_column_privilege('bystander', 'keys', 'UPDATE')::int::bigint").await, 0);

    // Row-level security also blocks a right that is granted after the migration.
    let node = Node::start(&database.url(), &[]).await;
    node.tenant("acme").await;
    database.execute("GRANT ALL ON ALL TABLES IN SCHEMA public TO bystander").await;
    let mut bystander = database.superuser().await;
    sqlx::raw_sql("SET ROLE bystander").execute(&mut bystander).await.unwrap();
    for table in ["nodes", "changes", "_sqlx_migrations"] {
        let deleted = sqlx::raw_sql(AssertSqlSafe(format!("DELETE FROM {table}"))).execute(&mut bystander).await;
        assert_eq!(deleted.unwrap().rows_affected(), 0, "{table}");
    }
    let insert = sqlx::raw_sql("INSERT INTO changes (node, change) VALUES ('n', 'c')").execute(&mut bystander).await;
    assert!(insert.unwrap_err().to_string().contains("row-level security"));
}
