//! Idempotency keys, asynchronous calls, and what a crash leaves.

use crate::support::*;

const SHORT_LEASE: (&str, &str) = ("TOOLWAY_LEASE_SECONDS", "2");

fn keyed(api: &Api, key: &str) -> Api {
    api.with("Idempotency-Key", key)
}

fn detached(api: &Api) -> Api {
    api.with("Prefer", "wait=5, respond-async")
}

#[tokio::test]
async fn twenty_requests_with_one_key_run_the_tool_once() {
    let app = App::start().await;
    let server = app.fixture("s", json!({}), json!({})).await;
    let other = app.another_node().await;
    let nodes = [keyed(&app, "k"), keyed(&app.at(&other.url), "k")];
    let replies = join_all((0..20).map(|n| nodes[n % 2].call("s.slow", json!({"steps": 1, "step_ms": 500})))).await;
    assert!(replies.iter().any(|reply| reply.status == 200));
    for reply in replies.iter().filter(|reply| reply.status != 200) {
        reply.problem(409, "in_progress", "");
    }
    for node in nodes {
        let replayed = node.call("s.slow", "{ \"step_ms\": 500,\n \"st\\u0065ps\": 1 }").await;
        let call_id = replayed.header("toolway-call-id").unwrap();
        assert!(replies.iter().all(|reply| reply.header("toolway-call-id") == Some(call_id)));
        assert_eq!(replayed.said(), "1");
    }
    assert_eq!(server.executions(), 1);
}

#[tokio::test]
async fn a_key_belongs_to_one_request_of_one_user_for_a_day() {
    let app = App::start().await;
    let server = app.fixture("s", json!({}), json!({})).await;
    let first = keyed(&app, "k");
    let arguments = r#"{"n": 123456789012345678901234567890}"#;
    first.call("s.count", arguments).await.ok();
    first.call("s.count", arguments.replace("0}", "1}")).await.problem(422, "idempotency_mismatch", "");
    first.call("s.slow", arguments).await.problem(422, "idempotency_mismatch", "");
    first.user("other").call("s.count", arguments).await.ok();
    assert_eq!(names(&first.stream_call("s.count", arguments).await.rest().await), ["result"]);
    assert_eq!(server.executions(), 2);
    app.database.execute("UPDATE calls SET finished_at = finished_at - interval '25 hours'").await;
    assert_eq!(first.call("s.count", "").await.said(), "2");
    app.delete("/v1/servers/s").await.expect(204);
    assert_eq!(first.call("s.count", "").await.said(), "2");
}

#[tokio::test]
async fn only_a_failure_that_was_not_dispatched_frees_its_key() {
    let app = App::start().await;
    let server = app.fixture("s", json!({}), json!({})).await;
    server.intercept(|seen| seen.is_call().then(|| toolway_tests::fixture::http::refusal(429, -32029, "slow down")));
    assert_eq!(
        keyed(&app, "a").call("s.count", "").await.problem(502, "upstream_unavailable", "429")["dispatched"],
        false
    );
    server.intercept(|_| None);
    assert_eq!(keyed(&app, "a").call("s.count", "").await.said(), "1");
    for _ in 0..2 {
        keyed(&app, "b").call("s.crash", "").await.problem(502, "outcome_unknown", "");
    }
    assert_eq!(server.executions(), 2);
}

#[tokio::test]
async fn a_keyed_call_survives_its_callers_disconnect() {
    let app = App::start().await;
    let server = app.fixture("s", json!({"revision": MODERN}), json!({})).await;
    let caller = keyed(&app, "k");
    tokio::select! {
        _ = caller.call("s.held", "") => panic!("it ended"),
        () = until("it arrives", async || server.executions() == 1) => {}
    }
    let busy = caller.call("s.held", "").await.problem(409, "in_progress", "");
    server.release.send_replace(true);
    assert_eq!(app.ended(&busy["call_id"]).await["status"], "succeeded");
    assert_eq!(caller.call("s.held", "").await.said(), "1");
}

#[tokio::test]
async fn an_asynchronous_call_is_waited_for_or_cancelled_from_any_node() {
    let app = App::with(&[SHORT_LEASE]).await;
    let server = app.fixture("s", json!({}), json!({})).await;
    let other = app.another_node().await;
    let there = app.at(&other.url);
    let mut paths = Vec::new();
    for _ in 0..2 {
        let accepted = detached(&app).call("s.held", json!({"a": 1})).await;
        assert_eq!(accepted.expect(202)["arguments"], json!({"a": 1}));
        paths.push(accepted.header("location").unwrap().to_owned());
    }
    until("both arrive", async || server.executions() == 2).await;
    // This waits longer than the lease lasts, so the node that runs the call has to renew it.
    assert_eq!(there.get(&format!("{}?wait=3", paths[0])).await.ok()["status"], "running");
    let cancelled = there.post(&format!("{}/cancel", paths[1]), "").await.ok();
    assert_eq!((&cancelled["status"], &cancelled["error"]["dispatched"]), (&json!("cancelled"), &json!(true)));
    until("the server hears of it", async || server.seen("notifications/cancelled").len() == 1).await;

    let wait = format!("{}?wait=60", paths[0]);
    let (waited, _) = tokio::join!(there.get(&wait), async { server.release.send_replace(true) });
    assert_eq!(waited.ok()["result"]["content"][0]["text"], "1");
    assert_eq!(app.post(&format!("{}/cancel", paths[0]), "").await.ok(), waited.ok());
    app.get(&format!("{}?wait=301", paths[0])).await.problem(400, "invalid_request", "300");
}

#[tokio::test]
async fn after_a_kill_the_outcome_is_unknown_and_only_a_retry_safe_tool_runs_again() {
    let mut app = App::with(&[SHORT_LEASE]).await;
    let unsafe_server = app.fixture("unsafe", json!({}), json!({})).await;
    let safe_server = app.fixture("safe", json!({}), json!({"retry_safe": ["held"]})).await;
    let lost = detached(&keyed(&app, "k")).call("unsafe.held", "").await.expect(202);
    let repeated = detached(&app).call("safe.held", "").await.expect(202);
    until("both arrive", async || unsafe_server.executions() + safe_server.executions() == 2).await;
    app.restart(Signal::KILL).await;
    safe_server.release.send_replace(true);

    assert_eq!(app.ended(&lost["id"]).await["status"], "outcome_unknown");
    assert_eq!(
        keyed(&app, "k").call("unsafe.held", "").await.problem(502, "outcome_unknown", "may have run")["dispatched"],
        true
    );
    assert_eq!(app.ended(&repeated["id"]).await["status"], "succeeded");
    assert_eq!((unsafe_server.executions(), safe_server.executions()), (1, 2));
    let line = app.node.logged("took over a call").await;
    assert!([&lost["id"], &repeated["id"]].contains(&&line["call"]), "{line}");
}

#[tokio::test]
async fn a_node_that_was_only_paused_cannot_overwrite_the_verdict() {
    let app = App::with(&[SHORT_LEASE]).await;
    let server = app.fixture("s", json!({}), json!({})).await;
    let other = app.another_node().await;
    let mut stream = keyed(&app.at(&other.url), "k").stream_call("s.held", "").await;
    until("it arrives", async || server.executions() == 1).await;
    other.signal(Signal::STOP);
    let id = json!(stream.headers["toolway-call-id"].to_str().unwrap());
    let verdict = app.ended(&id).await;
    server.release.send_replace(true);
    other.signal(Signal::CONT);
    assert_eq!(stream.find("error").await["code"], "outcome_unknown");
    assert_eq!(app.ended(&id).await, verdict);
}

#[tokio::test]
async fn a_result_that_arrives_while_the_database_is_away_is_stored_when_it_is_back() {
    let database = Database::migrated().await;
    let relay = Relay::start(database.address(), None).await;
    let node = Node::start(&database.url_at(relay.address.port()), &[SHORT_LEASE]).await;
    let acme = node.tenant("acme").await;
    let server = Fixture::start(json!({})).await;
    acme.add_server("s", json!({"url": server.url()})).await;
    let mut stream = keyed(&acme, "k").stream_call("s.held", "").await;
    until("it arrives", async || server.executions() == 1).await;
    relay.set_cut(true);
    server.release.send_replace(true);
    until("the lease has run out", async || {
        database.number("SELECT count(*) FROM calls WHERE lease_until < now()").await == 1
    })
    .await;
    relay.set_cut(false);
    stream.find("result").await;
    assert_eq!(keyed(&acme, "k").call("s.held", "").await.said(), "1");
}

#[tokio::test]
async fn a_call_that_outlasts_the_shutdown_grace_is_recorded_as_unknown() {
    let mut app = App::with(&[("TOOLWAY_SHUTDOWN_SECONDS", "0"), ("TOOLWAY_LEASE_SECONDS", "600")]).await;
    let server = app.fixture("s", json!({}), json!({})).await;
    let call = detached(&app).call("s.held", "").await.expect(202);
    until("it arrives", async || server.executions() == 1).await;
    app.restart(Signal::TERM).await;
    assert_eq!(app.ended(&call["id"]).await["status"], "outcome_unknown");
}

#[tokio::test]
async fn an_asynchronous_call_does_not_wait_for_its_server_to_start_and_keeps_a_long_result() {
    let app = App::start().await;
    // The server starts once the file is no longer empty.
    let gate = file_with("");
    let script = r#"until [ -s "$1" ]; do sleep 0.05; done; exec "$0" scripted {}"#;
    let arguments = json!(["-c", script, toolway_tests::fixture::sibling("fixture"), gate.path()]);
    app.operator().add_server("s", json!({"command": "sh", "args": arguments})).await;
    let accepted = detached(&app).call("s.big", json!({"bytes": 3_500_000})).await.expect(202);
    assert_eq!(accepted["status"], "pending");
    std::fs::write(&gate, "open").unwrap();
    assert_eq!(app.ended(&accepted["id"]).await["result"].to_string().len(), 3_500_000);
    assert_eq!(app.column("/v1/calls", "result").await, [Value::Null]);
}
