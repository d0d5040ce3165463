//! The limits that no setting lowers, and a deletion, at their real sizes.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use toolway_tests::fixture::model::{Model, call, say, turn_of};

use super::*;

#[tokio::test]
async fn a_user_with_three_quarters_of_the_listeners_is_the_only_one_refused() {
    let app = App::start().await;
    let _server = app.fixture("s", json!({}), json!({"session_scope": "tenant"})).await;
    let greedy = app.user("greedy");
    let client = Mcp::connect(&greedy, "/mcp/s", MODERN, json!({})).await;
    let uris: Vec<_> = (0..95).map(|number| format!("test://{number}")).collect();
    let uris: Vec<_> = uris.iter().map(String::as_str).collect();

    // Each stream has one more listener, for the lists.
    let mut streams = Vec::new();
    for _ in 0..64 {
        streams.push(client.listen(&uris).await);
    }

    greedy.get("/v1/events").await.problem(503, "overloaded", "this user holds 6144 of this node's 8192 listeners");
    assert_eq!(app.node.refusals("node_listeners").await, 1.0);
    // All three use the session that carries those listeners.
    app.user("quiet").stream("GET", "/v1/events", "").await;
    app.user("quiet").call("s.echo", "").await.ok();
    greedy.call("s.echo", "").await.ok();
}

#[tokio::test]
async fn a_user_with_three_quarters_of_the_leases_is_the_only_one_refused() {
    let app = App::start().await;
    let settings = json!({"timeout_seconds": 600, "session_scope": "tenant"});
    app.operator().add_server("s", merged(stdio::command(json!({})), settings)).await;
    let (gate, is_open) = watch::channel(false);
    let model = Model::start(move |request, _| match turn_of(request) {
        0 => call(&[("s__echo", "{}")]).response_after(request, &is_open),
        _ => say("Done.").response(request),
    })
    .await;
    app.put("/v1/providers/p", model.provider()).await.expect(201);
    let greedy = app.user("greedy");
    let run = greedy.post("/v1/runs", json!({"model": "p/m", "input": "Go.", "background": true})).await.expect(202);

    let start = async |api: &Api, tool| api.with("Prefer", "respond-async").call(tool, "").await;
    stream::iter(1..7500).for_each_concurrent(8, async |_| drop(start(&greedy, "s.held").await.expect(202))).await;

    let refusal =
        start(&greedy, "s.held").await.problem(503, "overloaded", "this user holds 7500 of this node's 10000");
    assert_eq!((&refusal["dispatched"], app.node.refusals("node_leases").await), (&json!(false), 1.0));
    let quiet = start(&app.user("quiet"), "s.echo").await.expect(202);
    assert_eq!(app.ended(&quiet["id"]).await["status"], "succeeded");

    // A run that is under way cannot take more through its calls.
    gate.send_replace(true);
    let ended = app.run_reaching(&run, "completed").await;
    assert_eq!(pick(&ended["tool_calls"][0]["error"], "code dispatched"), json!(["overloaded", false]));
    assert_eq!(app.database.number("SELECT count(*) FROM calls WHERE finished_at IS NULL").await, 7499);
}

#[tokio::test]
#[ignore = "keeps both cores busy for a minute; run tests/outside.sh"]
async fn deleting_a_million_calls_loses_no_call_of_another_tenant() {
    const FILL_LOG: &str = "
        INSERT INTO call_log (tenant_id, id, end_user, server, tool, status, created_at, finished_at)
        SELECT tenant_id, first_call_id(now()) || number, '', 's', 't', 'succeeded', now(), now()
        FROM tenants, generate_series(1000000, 1999999) AS number WHERE name = 'acme'";
    let app = App::start().await;
    app.database.execute(FILL_LOG).await;
    let server = app.fixture("s", json!({}), json!({})).await;
    let other = app.node.tenant("other").await;
    other.add_server("s", json!({"url": server.url(), "timeout_seconds": 600})).await;
    start_held_call(&app, &server).await;
    let in_flight = start_held_call(&other, &server).await;

    // The deletion goes on without its request, which could outlast the client's patience on a slow machine.
    let count = async |query| app.database.number(query).await;
    let operator = app.node.operator();
    tokio::select! {
        reply = operator.delete("/v1/tenants/acme") => panic!("the deletion has ended: {}", reply.text()),
        () = until("it has begun", async || count("SELECT count(deleted_at) FROM tenants").await == 1) => {}
    }
    let keep_calling = async {
        while count("SELECT count(deleted_at) FROM tenants").await == 1 {
            other.with("Idempotency-Key", &rand::random::<u64>().to_string()).call("s.echo", "").await.ok();
            sleep(Duration::from_millis(50)).await;
        }
    };
    timeout(10 * PATIENCE, keep_calling).await.expect("the deletion has not ended");

    server.release.send_replace(true);
    assert_eq!(other.ended(&in_flight).await["status"], "succeeded");
    assert_eq!(app.database.number("SELECT count(*) FROM call_log").await, 0);
}
