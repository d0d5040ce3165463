//! A client hangs up during a plain call. The call log says whether the call had been sent.

use super::*;
use crate::serving::cancel;

/// Calls `held` through REST and as both kinds of MCP client, each at a server of its own. Each client leaves when its
/// server gets `method`. Returns the `code` and `dispatched` that the calls are logged with.
async fn hang_up_at(api: &Api, method: &str) -> Vec<Value> {
    // They connect first, because their handshakes would list the servers' tools.
    let [first, second] = Mcp::both(api, "/mcp", json!({})).await;
    let list_delay_ms = if method == "tools/list" { 600_000 } else { 0 };
    let mut servers = Vec::new();
    for name in ["a", "b", "c"] {
        let server = Fixture::start(json!({"revision": "2025-11-25", "list_delay_ms": list_delay_ms})).await;
        api.add_server(name, json!({"url": server.url(), "timeout_seconds": 600})).await;
        servers.push(server);
    }
    let is_due = |server: usize| !servers[server].seen(method).is_empty();

    tokio::select! {
        reply = api.call("a.held", "") => panic!("the call has ended: {}", reply.text()),
        () = until("the call is under way", async || is_due(0)) => {}
    }
    cancel(&first, "b__held", async || is_due(1)).await;
    cancel(&second, "c__held", async || is_due(2)).await;

    logged_errors(api, 3).await
}

/// The `code` and `dispatched` of the logged calls, once there are this many.
async fn logged_errors(api: &Api, count: usize) -> Vec<Value> {
    until("the calls are logged", async || api.column("/v1/calls", "error").await.len() == count).await;
    api.column("/v1/calls", "error").await.iter().map(|error| pick(error, "code dispatched")).collect()
}

#[tokio::test]
async fn a_call_that_waits_for_its_server_was_not_dispatched() {
    let app = App::start().await;
    assert_eq!(hang_up_at(&app, "tools/list").await, vec![json!(["cancelled", false]); 3]);
}

#[tokio::test]
async fn a_call_that_its_server_has_got_was_dispatched() {
    let app = App::start().await;
    assert_eq!(hang_up_at(&app, "tools/call").await, vec![json!(["cancelled", true]); 3]);
}

#[tokio::test]
async fn a_call_that_waits_on_a_worker_was_not_dispatched() {
    let fleet = Fleet::start(1, 1, &[]).await;
    assert_eq!(hang_up_at(&fleet, "tools/list").await, vec![json!(["cancelled", false]); 3]);
}

#[tokio::test]
async fn a_call_that_a_worker_has_sent_was_dispatched() {
    let fleet = Fleet::start(1, 1, &[]).await;
    assert_eq!(hang_up_at(&fleet, "tools/call").await, vec![json!(["cancelled", true]); 3]);
}

#[tokio::test]
async fn a_call_whose_worker_cannot_be_asked_may_have_been_dispatched() {
    let fleet = Fleet::start(1, 1, &[]).await;
    let server = fleet.fixture("s", json!({"list_delay_ms": 600_000}), json!({"timeout_seconds": 600})).await;
    let freeze_worker = async {
        until("the call is under way", async || !server.seen("tools/list").is_empty()).await;
        fleet.cluster.workers[0].signal(Signal::STOP);
    };
    tokio::select! {
        reply = fleet.call("s.held", "") => panic!("the call has ended: {}", reply.text()),
        () = freeze_worker => {}
    }

    assert_eq!(logged_errors(&fleet, 1).await, [json!(["cancelled", true])]);
}

#[tokio::test]
async fn a_call_whose_worker_is_still_claiming_its_session_was_not_dispatched() {
    let fleet = Fleet::start(1, 1, &[]).await;
    let _server = fleet.fixture("s", json!({}), json!({})).await;
    let _locks = hold_locks(&fleet.database, "LOCK placements IN SHARE MODE").await;
    let waiting = "SELECT count(*) FROM pg_stat_activity
        WHERE datname = current_database() AND wait_event = 'relation' AND query LIKE '%INSERT INTO placements%'";
    tokio::select! {
        reply = fleet.call("s.held", "") => panic!("the call has ended: {}", reply.text()),
        () = until("the worker waits", async || fleet.database.number(waiting).await > 0) => {}
    }
    assert_eq!(logged_errors(&fleet, 1).await, [json!(["cancelled", false])]);
}
