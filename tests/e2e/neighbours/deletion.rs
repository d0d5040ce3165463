//! A large tenant is deleted.

use sqlx::PgConnection;

use super::*;

const FILL_LOG: &str = "
    INSERT INTO call_log (tenant_id, id, end_user, server, tool, status, created_at, finished_at)
    SELECT tenant_id, first_call_id(now()) || number, '', 's', 't', 'succeeded', now(), now()
    FROM tenants, generate_series(1, 25000) AS number WHERE name = 'acme'";
/// Lets the first batch be deleted from the call log, and holds the second until this connection closes.
const HOLD_SECOND_BATCH: &str = "CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN
        IF (SELECT count(*) FROM call_log) < 25000 THEN PERFORM pg_advisory_xact_lock_shared(1); END IF; RETURN NULL; END';
    CREATE TRIGGER hold BEFORE DELETE ON call_log EXECUTE FUNCTION hold(); SELECT pg_advisory_lock(1)";

/// Begins to delete `acme`, and leaves. Dropping the connection lets the deletion go on.
async fn begin_slow_deletion(app: &App) -> PgConnection {
    app.database.execute(FILL_LOG).await;
    let mut blocker = app.database.superuser().await;
    sqlx::raw_sql(HOLD_SECOND_BATCH).execute(&mut blocker).await.unwrap();

    let operator = app.node.operator();
    tokio::select! {
        reply = operator.delete("/v1/tenants/acme") => panic!("the deletion has ended: {}", reply.text()),
        () = await_blocked(&app.database) => blocker,
    }
}

async fn await_deletion(app: &App) {
    until("the tenant is gone", async || {
        app.database.number("SELECT count(*) FROM tenants WHERE name = 'acme'").await == 0
    })
    .await;
    assert_eq!(app.database.number("SELECT count(*) FROM call_log").await, 0);
}

#[tokio::test]
async fn a_tenant_is_refused_from_the_start_of_its_deletion() {
    let app = App::start().await;
    app.add_server("demo", json!({"builtin": "demo"})).await;
    let token = app.new_token(json!({"user": "alice"})).await;
    let blocker = begin_slow_deletion(&app).await;

    assert_refused(&app.get("/v1/me").await);
    assert_refused(&token.get("/v1/me").await);
    let operator = app.node.operator();
    app.operator().call("demo.now", "").await.problem(404, "not_found", "acme");
    operator.get("/v1/tenants/acme").await.problem(404, "not_found", "acme");
    assert!(operator.column("/v1/tenants", "name").await.is_empty());
    operator.put("/v1/tenants/acme", json!({})).await.problem(409, "conflict", "still being deleted");
    assert_eq!(app.database.number("SELECT count(*) FROM call_log").await, 15_000);

    drop(blocker);
    await_deletion(&app).await;
    operator.put("/v1/tenants/acme", json!({})).await.expect(201);
}

#[tokio::test]
async fn another_tenants_calls_go_on_during_a_deletion() {
    let app = App::with(&[("TOOLWAY_LEASE_SECONDS", "3")]).await;
    let server = app.fixture("s", json!({}), json!({})).await;
    let other = app.node.tenant("other").await;
    other.add_server("s", json!({"url": server.url()})).await;
    start_held_call(&app, &server).await;
    let in_flight = start_held_call(&other, &server).await;
    let _blocker = begin_slow_deletion(&app).await;

    let lease_end =
        async || app.database.number("SELECT extract(epoch FROM max(lease_until))::bigint FROM calls").await;
    let first_end = lease_end().await;
    until("the lease has been renewed past its end", async || lease_end().await > first_end + 3).await;
    other.with("Idempotency-Key", "k").call("s.echo", "").await.ok();
    server.release.send_replace(true);
    assert_eq!(other.ended(&in_flight).await["status"], "succeeded");
}

#[tokio::test]
async fn a_deletion_whose_node_dies_is_finished_by_the_next() {
    let mut app = App::start().await;
    let blocker = begin_slow_deletion(&app).await;
    app.restart(Signal::KILL).await;
    assert_refused(&app.get("/v1/me").await);
    drop(blocker);
    await_deletion(&app).await;
}

#[tokio::test]
async fn a_deletion_that_breaks_off_says_that_it_will_be_finished() {
    let app = App::start().await;
    app.database.execute(FILL_LOG).await;
    let mut blocker = app.database.superuser().await;
    sqlx::raw_sql(HOLD_SECOND_BATCH).execute(&mut blocker).await.unwrap();

    let break_off = async {
        await_blocked(&app.database).await;
        let cancel = "SELECT pg_cancel_backend(pid) FROM pg_stat_activity
            WHERE datname = current_database() AND wait_event = 'advisory'";
        app.database.execute(cancel).await;
    };
    let operator = app.node.operator();
    let (reply, ()) = tokio::join!(operator.delete("/v1/tenants/acme"), break_off);
    reply.problem(503, "unavailable", "already refused, and a worker will finish deleting it");

    drop(blocker);
    await_deletion(&app).await;
}
