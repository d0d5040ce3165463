//! Someone holds a lock on a row or a table for longer than a lease.

use std::time::Duration;

use tokio::time::sleep;
use toolway_tests::fixture::model::{Model, call, say};

use super::*;

const SHORT_LEASE: (&str, &str) = ("TOOLWAY_LEASE_SECONDS", "3");
const LOGGED_CALLS: &str = "SELECT count(*) FROM plain_calls";

/// Holds a lock for two leases, while two tenants have a call in flight and one has a run, beside a second worker that
/// would take over whatever looks abandoned.
async fn assert_work_survives(lock: &'static str) {
    let app = App::with(&[SHORT_LEASE]).await;
    let server = app.fixture("s", json!({}), json!({})).await;
    let other = app.node.tenant("other").await;
    other.add_server("s", json!({"url": server.url()})).await;
    let model = Model::scripted([call(&[("s__held", "{}")]), say("Done.")]).await;
    app.put("/v1/providers/p", model.provider()).await.expect(201);

    let calls = [start_held_call(&app, &server).await, start_held_call(&other, &server).await];
    let run = app.post("/v1/runs", json!({"model": "p/m", "input": "Go.", "background": true})).await.expect(202);
    until("the run's call has reached its server", async || server.executions() == 3).await;
    let second_worker = app.another_node().await;

    let locks = hold_locks(&app.database, lock).await;
    sleep(Duration::from_secs(6)).await;
    drop(locks);
    sleep(Duration::from_secs(2)).await;
    server.release.send_replace(true);

    assert_eq!(app.ended(&calls[0]).await["status"], "succeeded");
    assert_eq!(other.ended(&calls[1]).await["status"], "succeeded");
    assert_eq!(app.run_reaching(&run, "completed").await["tool_calls"][0]["status"], "succeeded");
    assert!(!app.node.log().contains("took over") && !second_worker.log().contains("took over"));
}

#[tokio::test]
async fn leases_outlast_locks_on_their_rows() {
    assert_work_survives(
        "SELECT FROM calls JOIN tenants USING (tenant_id) WHERE name = 'acme' FOR UPDATE; SELECT FROM runs FOR UPDATE",
    )
    .await;
}

#[tokio::test]
async fn leases_outlast_locks_on_their_tables() {
    assert_work_survives("LOCK calls, runs").await;
}

#[tokio::test]
async fn a_locked_call_does_not_keep_other_approvals_from_expiring() {
    let app = App::start().await;
    let _server = app.fixture("s", json!({}), json!({"require_approval": ["*"]})).await;
    let locked = app.call("s.count", "").await.expect(409);
    let free = app.call("s.echo", "").await.expect(409);

    let locks = hold_locks(&app.database, "SELECT FROM calls WHERE tool = 'count' FOR UPDATE").await;
    app.database.execute("UPDATE actions SET expires_at = created_at").await;
    assert_eq!(app.ended(&free["call_id"]).await["status"], "denied");
    drop(locks);
    assert_eq!(app.ended(&locked["call_id"]).await["status"], "denied");
}

#[tokio::test]
async fn calls_made_while_the_log_is_locked_are_all_logged_and_counted() {
    let app = App::start().await;
    app.add_server("demo", json!({"builtin": "demo"})).await;
    let quiet = quiet_tenant(&app.node).await;

    let locks = hold_locks(&app.database, "LOCK call_log").await;
    for _ in 0..20 {
        join_all([(); 20].map(async |()| app.call("demo.now", "").await.ok())).await;
        quiet.call("demo.now", "").await.ok();
    }
    app.node.logged("the database is unavailable").await;
    assert_eq!(app.node.metric("toolway_call_log_queued").await, Some(420.0));
    drop(locks);

    until("every call is logged", async || app.database.number(LOGGED_CALLS).await == 420).await;
    assert_eq!([app.column("/v1/usage", "calls").await, quiet.column("/v1/usage", "calls").await], [[400], [20]]);
}

/// While something keeps the calls of `acme` out of the log, those of another tenant are written. Nothing is dropped.
async fn assert_only_acmes_calls_wait(app: &App, lift: impl AsyncFnOnce()) {
    app.call("demo.now", "").await.ok();
    quiet_tenant(&app.node).await.call("demo.now", "").await.ok();
    until("the quiet tenant's call is logged", async || app.database.number(LOGGED_CALLS).await == 1).await;
    lift().await;
    until("both calls are logged", async || app.database.number(LOGGED_CALLS).await == 2).await;
    assert_eq!(app.column("/v1/usage", "calls").await, [1]);
}

#[tokio::test]
async fn the_calls_of_a_tenant_whose_row_is_locked_are_logged_later() {
    let app = App::start().await;
    app.add_server("demo", json!({"builtin": "demo"})).await;
    app.get("/v1/tools").await.ok();
    let locks = hold_locks(&app.database, "SELECT FROM tenants WHERE name = 'acme' FOR UPDATE").await;
    assert_only_acmes_calls_wait(&app, async || drop(locks)).await;
}

#[tokio::test]
async fn the_calls_that_the_log_rejects_are_logged_later() {
    const REJECT: &str =
        "DO $$ BEGIN EXECUTE format('ALTER TABLE call_log ADD CONSTRAINT reject CHECK (tenant_id <> %L)',
        (SELECT tenant_id FROM tenants WHERE name = 'acme')); END $$";
    let app = App::start().await;
    app.add_server("demo", json!({"builtin": "demo"})).await;
    app.database.execute(REJECT).await;
    assert_only_acmes_calls_wait(&app, async || {
        app.database.execute("ALTER TABLE call_log DROP CONSTRAINT reject").await
    })
    .await;
}

#[tokio::test]
async fn a_stopping_node_waits_for_its_calls_to_be_logged() {
    let mut app = App::with(&[("TOOLWAY_DRAIN_DELAY_SECONDS", "0")]).await;
    app.add_server("demo", json!({"builtin": "demo"})).await;
    let locks = hold_locks(&app.database, "LOCK call_log").await;
    app.call("demo.now", "").await.ok();

    app.node.signal(Signal::TERM);
    app.node.logged("the database is unavailable").await;
    drop(locks);
    assert!(app.node.exited().await.success());
    assert_eq!(app.database.number(LOGGED_CALLS).await, 1);
}

#[tokio::test]
async fn a_node_whose_heartbeat_is_stuck_for_a_minute_is_unready_until_it_beats_again() {
    let app = App::start().await;
    let locks = hold_locks(&app.database, "LOCK nodes IN EXCLUSIVE MODE").await;
    sleep(Duration::from_secs(60)).await;
    until("it is unready", async || app.get("/readyz").await.status != 200).await;
    app.get("/readyz").await.problem(503, "unavailable", "loop `heartbeat` has made no progress");
    app.get("/healthz").await.ok();

    drop(locks);
    until("it is ready", async || app.get("/readyz").await.status == 200).await;
}

#[tokio::test]
async fn an_api_node_that_freezes_inside_a_cancellation_loses_no_other_call() {
    const HOLD_CANCELLATIONS: &str = "CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN NULL; END';
        CREATE TRIGGER hold AFTER UPDATE OF cancel_requested ON calls EXECUTE FUNCTION hold(); SELECT pg_advisory_lock(1)";
    let fleet = Fleet::start(2, 2, &[SHORT_LEASE]).await;
    let server = fleet.fixture("s", json!({}), json!({})).await;
    let other = fleet.cluster.apis[1].tenant("other").await;
    other.add_server("s", json!({"url": server.url()})).await;
    let own = fleet.on(1);
    let cancelled = start_held_call(&own, &server).await;
    let calls = [start_held_call(&own, &server).await, start_held_call(&other, &server).await];

    let mut blocker = fleet.database.superuser().await;
    sqlx::raw_sql(HOLD_CANCELLATIONS).execute(&mut blocker).await.unwrap();
    let freeze = async {
        await_blocked(&fleet.database).await;
        fleet.cluster.apis[0].signal(Signal::STOP);
        drop(blocker);
        // The frozen node has the call's row locked for these two leases.
        sleep(Duration::from_secs(6)).await;
    };
    let (frozen, path) = (fleet.on(0), format!("/v1/calls/{}/cancel", text(&cancelled)));
    tokio::select! {
        reply = frozen.post(&path, "") => panic!("the frozen node has answered: {}", reply.text()),
        () = freeze => server.release.send_replace(true),
    };

    assert_eq!(own.ended(&calls[0]).await["status"], "succeeded");
    assert_eq!(other.ended(&calls[1]).await["status"], "succeeded");
    // Postgres ends the frozen transaction, so the cancellation never happens.
    assert_eq!(own.ended(&cancelled).await["status"], "succeeded");
    assert_eq!(server.executions(), 3);
}
