//! Waiting costs Postgres one poll for each node, however many wait. There is no Redis here, so only that poll tells
//! the waiters' node what another node has done.

use std::time::Duration;

use toolway_tests::fixture::model::{call, say};

use super::*;

/// How many waiters there are of each kind.
const MANY: usize = 40;
/// A node's background loops make fewer transactions a second than this.
const IDLE_RATE: f64 = 15.0;

struct Stage {
    app: App,
    /// It executes nothing, and reaches Postgres through `traffic`.
    api_node: Node,
    traffic: Traffic,
    server: Fixture,
    model: Model,
}

impl Stage {
    async fn start() -> Self {
        let (app, server, model) = setup([call(&[("s__count", "")]), say("Done.")]).await;
        app.patch("/v1/servers/s", json!({"require_approval": ["count"]})).await.ok();
        let traffic = Traffic::to(&app.database).await;
        let api_node = Node::start(&traffic.url, &[("TOOLWAY_ROLE", "api")]).await;
        Self { app, api_node, traffic, server, model }
    }

    fn waiter(&self) -> Api {
        self.app.at(&self.api_node.url)
    }

    async fn until_idle(&self) {
        let is_idle = async || self.traffic.transaction_rate(Duration::from_secs(2)).await < IDLE_RATE;
        until("the waiters cost no transactions", is_idle).await;
    }
}

async fn stream_until_approval(api: &Api, run: &Value) -> Events {
    let mut events = api.stream("GET", &format!("/v1/runs/{}/events", text(&run["id"])), "").await;
    events.find("action.required").await;
    events
}

async fn approve_all(api: &Api) {
    for action in non_empty(api.get("/v1/actions?status=pending").await.ok()["data"].as_array().unwrap()) {
        api.answer(action, json!({"approve": true})).await.ok();
    }
}

#[tokio::test]
async fn the_streams_of_one_run_share_their_reads() {
    let stage = Stage::start().await;
    let waiting = run(&stage.app, json!({})).await;
    let mut streams = Vec::new();
    for _ in 0..5 * MANY {
        streams.push(stream_until_approval(&stage.waiter(), &waiting).await);
    }
    stage.until_idle().await;

    let (before, since) = (stage.traffic.transactions(), std::time::Instant::now());
    approve_all(&stage.app).await;
    join_all(streams.iter_mut().map(|events| events.find("run.completed"))).await;
    let reads = (stage.traffic.transactions() - before) as f64 - IDLE_RATE * since.elapsed().as_secs_f64();
    assert!(reads < 2.0 * MANY as f64, "{reads}");
}

#[tokio::test]
async fn the_streams_of_many_runs_in_several_tenants_share_one_poll() {
    let stage = Stage::start().await;
    let other = stage.app.node.tenant("globex").await;
    other.add_server("s", json!({"url": stage.server.url(), "require_approval": ["count"]})).await;
    other.put("/v1/providers/p", stage.model.provider()).await.expect(201);

    let tenants = [&stage.app.api, &other];
    let mut streams = Vec::new();
    for api in tenants.into_iter().cycle().take(MANY) {
        streams.push(stream_until_approval(&api.at(&stage.api_node.url), &run(api, json!({})).await).await);
    }
    stage.until_idle().await;

    join_all(tenants.map(approve_all)).await;
    join_all(streams.iter_mut().map(|events| events.find("run.completed"))).await;
    assert_eq!(stage.server.executions(), MANY as u64);
}

#[tokio::test]
async fn streamed_calls_and_mcp_clients_that_wait_for_approvals_share_one_poll() {
    let stage = Stage::start().await;
    let waiter = stage.waiter();
    let client = Mcp::connect(&waiter, "/mcp/s", LEGACY, json!({"elicitation": {}})).await;
    let (mut streams, mut exchanges) = (Vec::new(), Vec::new());
    for number in 0..MANY {
        let mut events = waiter.stream_call("s.count", "").await;
        events.find("action.required").await;
        streams.push(events);

        let params = json!({"name": "count", "arguments": {"number": number}});
        let mut exchange = client.post(&client.message("tools/call", params)).await;
        assert_eq!(exchange.next().await.unwrap()["method"], "elicitation/create");
        exchanges.push(exchange);
    }
    stage.until_idle().await;

    approve_all(&stage.app).await;
    join_all(streams.iter_mut().map(|events| events.find("result"))).await;
    for mut exchange in exchanges {
        while exchange.next().await.unwrap()["result"].is_null() {}
    }
    assert_eq!(stage.server.executions(), 2 * MANY as u64);
}

#[tokio::test]
async fn requests_that_wait_for_calls_and_runs_under_way_share_one_poll() {
    let model = Model::scripted([call(&[("s__held", "")]), say("Done.")]).await;
    let stage = Stage::start().await;
    stage.app.put("/v1/providers/p", model.provider()).await.ok();
    let waiter = stage.waiter();

    let wait_for_call = async || {
        let call = stage.app.with("Prefer", "respond-async").call("s.held", "").await.expect(202);
        waiter.get(&format!("/v1/calls/{}?wait=100", text(&call["id"]))).await.ok()["status"].take()
    };
    let wait_for_run = async || run(&waiter, json!({})).await["status"].take();
    let release = async {
        until("all calls are under way", async || stage.server.executions() == MANY as u64).await;
        stage.until_idle().await;
        stage.server.release.send_replace(true);
    };
    let (calls, runs, ()) = tokio::join!(
        join_all((0..MANY / 2).map(|_| wait_for_call())),
        join_all((0..MANY / 2).map(|_| wait_for_run())),
        release
    );
    assert_eq!((calls, runs), (vec![json!("succeeded"); MANY / 2], vec![json!("completed"); MANY / 2]));
}

#[tokio::test]
async fn a_stream_ends_when_its_waiting_run_is_erased() {
    let stage = Stage::start().await;
    let waiting = run(&stage.app.user("alice"), json!({})).await;
    let mut events = stream_until_approval(&stage.waiter(), &waiting).await;
    stage.app.database.execute("DELETE FROM runs").await;
    assert_eq!(events.find("error").await["code"], "not_found");
}
