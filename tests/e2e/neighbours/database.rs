//! Postgres goes silent, becomes read-only or is slow.

use tokio::task::block_in_place;

use super::*;

async fn behind_relay() -> (App, PostgresRelay) {
    let database = Database::migrated().await;
    let relay = PostgresRelay::to(database.address()).await;
    let node = Node::start(&database.url_at(relay.port), &[]).await;
    (App::on(node, database).await, relay)
}

#[tokio::test]
async fn every_loop_goes_on_after_the_open_connections_have_gone_silent() {
    const HEARTBEAT: &str = "SELECT (extract(epoch FROM max(alive_until)) * 1000)::bigint FROM nodes";
    let (app, relay) = behind_relay().await;
    let server = app.fixture("s", json!({}), json!({"require_approval": ["count"]})).await;
    let in_flight = start_held_call(&app, &server).await;
    let waiting = app.call("s.count", "").await.expect(409);

    relay.silence_open_connections();
    let last_heartbeat = app.database.number(HEARTBEAT).await;
    app.call("s.echo", "").await.ok();
    until("a heartbeat comes", async || app.database.number(HEARTBEAT).await > last_heartbeat + 2000).await;
    until("the call is logged", async || app.database.number("SELECT count(*) FROM call_log").await == 1).await;

    until("the approval is taken", async || {
        app.answer(&waiting["actions"][0], json!({"approve": true})).await.status != 503
    })
    .await;
    assert_eq!(app.ended(&waiting["call_id"]).await["status"], "succeeded");
    server.release.send_replace(true);
    assert_eq!(app.ended(&in_flight).await["status"], "succeeded");
    app.node.logged("a connection to the database has gone silent").await;
}

#[tokio::test]
async fn a_request_whose_statement_is_never_answered_is_refused_and_does_not_run() {
    let (app, relay) = behind_relay().await;
    let server = app.fixture("s", json!({}), json!({})).await;
    let keyed = app.with("Idempotency-Key", "k");

    relay.silence_after("INSERT INTO calls");
    assert_eq!(keyed.call("s.count", "").await.problem(503, "unavailable", "database")["dispatched"], false);
    assert_eq!(server.executions(), 0);
    keyed.call("s.count", "").await.ok();
}

#[tokio::test]
async fn a_batch_whose_insert_is_never_answered_is_logged_and_counted_once() {
    let (app, relay) = behind_relay().await;
    app.add_server("demo", json!({"builtin": "demo"})).await;

    relay.silence_after("INSERT INTO usage");
    app.call("demo.now", "").await.ok();
    until("the call is logged", async || app.database.number("SELECT count(*) FROM call_log").await == 1).await;
    assert!(relay.has_silenced());
    assert_eq!(app.column("/v1/usage", "calls").await, [1]);
}

#[tokio::test]
async fn a_statement_that_takes_too_long_is_ended_and_changes_nothing() {
    const STALL: &str = "CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_sleep(600); RETURN NULL; END';
        CREATE TRIGGER stall AFTER INSERT ON keys EXECUTE FUNCTION stall()";
    let app = App::start().await;
    app.database.execute(STALL).await;
    app.post("/v1/keys", json!({})).await.problem(503, "unavailable", "the database did not finish in time");
    assert_eq!(app.column("/v1/keys", "id").await.len(), 1);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn writes_work_again_once_the_address_leads_from_a_standby_back_to_the_primary() {
    let postgres = block_in_place(Postgres::start);
    postgres.create_migrated("failover").await;
    let relay = PostgresRelay::to(postgres.address()).await;
    let node = Node::start(&postgres.url_at(relay.port, "failover"), &[]).await;
    let api = node.tenant("acme").await;
    api.add_server("demo", json!({"builtin": "demo"})).await;
    api.call("demo.now", "").await.ok();
    let standby = Standby::of(&postgres).await;

    relay.retarget(standby.address);
    relay.close_open_connections();
    for reply in join_all([(); 6].map(|()| api.post("/v1/keys", json!({})))).await {
        reply.problem(503, "unavailable", "database");
    }
    // A standby may be behind, so it is not read either.
    api.get("/v1/keys").await.problem(503, "unavailable", "database");
    api.call("demo.now", "").await.ok();
    until("the log names the cause", async || node.log().contains("it is read-only")).await;

    relay.retarget(postgres.address());
    for reply in join_all([(); 6].map(|()| api.post("/v1/keys", json!({})))).await {
        reply.expect(201);
    }
    until("both calls are logged", async || api.column("/v1/calls", "tool").await == ["now", "now"]).await;
}
