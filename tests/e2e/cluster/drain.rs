//! Graceful shutdown of nodes in a cluster.

use std::{
    cell::{Cell, RefCell},
    time::Duration,
};

use super::*;

#[tokio::test]
async fn a_worker_fails_readiness_finishes_its_call_and_then_closes_its_session() {
    let mut fleet = Fleet::start(1, 2, &[]).await;
    let server = fleet.fixture("s", json!({}), json!({})).await;
    let mut held = fleet.stream_call("s.held", "").await;
    until("the tool has begun", async || server.executions() == 1).await;
    let mut owner = fleet.cluster.workers.remove(fleet.worker_with("toolway_sessions").await);
    owner.signal(Signal::TERM);
    fleet.cluster.await_metric("toolway_workers", 1.0).await;
    assert_eq!((count(&fleet).await, server.seen("DELETE").len()), ((1, true), 0));
    assert_eq!(fleet.cluster.apis[0].metric(r#"toolway_hops_total{outcome="declined"}"#).await, Some(0.0));
    server.release.send_replace(true);
    assert_eq!(held.find("result").await["content"][0]["text"], "1");
    assert!(owner.exited().await.success());
    assert_eq!((server.seen("DELETE").len(), fleet.database.number("SELECT count(*) FROM nodes").await), (1, 2));
}

#[tokio::test]
async fn a_node_goes_on_serving_for_its_drain_delay_and_closes_each_connection() {
    let app = App::with(&[("TOOLWAY_DRAIN_DELAY_SECONDS", "600")]).await;
    let _server = app.fixture("s", json!({}), json!({})).await;
    app.node.signal(Signal::TERM);
    until("readiness fails", async || app.get("/readyz").await.status == 503).await;
    app.get("/healthz").await.ok();
    let reply = app.call("s.count", "").await;
    assert_eq!((reply.said().as_str(), reply.header("connection")), ("1", Some("close")));
}

#[tokio::test]
async fn a_worker_finishes_the_turn_that_it_has_paid_for_and_hands_the_run_over() {
    let mut fleet = Fleet::start(1, 2, &[]).await;
    let server = fleet.fixture("s", json!({}), json!({})).await;
    let turns = [call(&[("s__held", "{}")]), call(&[("s__count", "{}")]), say("Done.")];
    let model = add_model(&fleet, turns).await;
    let mut events = fleet.stream("POST", "/v1/runs", request(json!({}))).await;
    until("the tool has begun", async || server.executions() == 1).await;
    let mut first = fleet.cluster.workers.remove(fleet.worker_with("toolway_leases").await);
    first.signal(Signal::TERM);
    fleet.cluster.await_metric("toolway_workers", 1.0).await;
    server.release.send_replace(true);
    let run = events.find("run.completed").await;
    assert_eq!((text(&run["tool_calls"][0]["status"]), model.requests().len()), ("succeeded", 3));
    assert!(first.exited().await.success());
    assert_eq!(fleet.cluster.workers[0].metric(r#"toolway_runs_ended_total{status="completed"}"#).await, Some(1.0));
}

#[tokio::test]
async fn an_api_node_whose_time_is_up_answers_with_the_run_as_it_stands() {
    let mut fleet = Fleet::start(2, 1, &[("TOOLWAY_SHUTDOWN_SECONDS", "1")]).await;
    let (model, gate) = add_gated_model(&fleet).await;
    let api = fleet.on(1);
    let mut node = fleet.cluster.apis.pop().unwrap();
    let stop = async {
        until("the model is asked", async || !model.requests().is_empty()).await;
        node.end(Signal::TERM).await
    };
    let (reply, status) = tokio::join!(api.post("/v1/runs", request(json!({}))), stop);
    assert_eq!((text(&reply.expect(202)["status"]), status.success()), ("running", true));
    gate.send_replace(3);
    assert_eq!(fleet.run_reaching(&reply.expect(202), "completed").await["output_text"], "one two three");
}

#[tokio::test]
async fn a_rolling_restart_of_all_four_nodes_under_load_fails_no_request() {
    let mut fleet = Fleet::start(2, 2, &[("TOOLWAY_DRAIN_DELAY_SECONDS", "1")]).await;
    let server = fleet.fixture("s", json!({}), json!({})).await;
    let _model = add_model(&fleet, [call(&[("s__slow", r#"{"steps": 1, "step_ms": 20}"#)]), say("Done.")]).await;
    // A load balancer's list of nodes: a node is in it from when it is ready until it is told to stop.
    let balancer = RefCell::new([0, 1].map(|turn| fleet.on(turn)).to_vec());
    let is_done = Cell::new(false);
    let answered = Cell::new(0);
    let calls = Cell::new(0);
    let client = async |client: usize| {
        while !is_done.get() {
            let turn = answered.replace(answered.get() + 1);
            let api = balancer.borrow().iter().cycle().nth(turn % 2).unwrap().user(&format!("u{}", client % 3));
            let slowly = json!({"steps": 1, "step_ms": 20});
            match client {
                0..3 => drop(api.call("s.slow", slowly).await.said()),
                3 => drop(api.with("Idempotency-Key", &turn.to_string()).call("s.slow", slowly).await.said()),
                4 => drop(api.stream_call("s.slow", slowly).await.find("result").await),
                5 => {
                    let run = api.post("/v1/runs", request(json!({}))).await.ok();
                    assert_eq!([&run["status"], &run["tool_calls"][0]["status"]], ["completed", "succeeded"], "{run}");
                }
                6 => drop(api.stream("POST", "/v1/runs", request(json!({}))).await.find("run.completed").await),
                _ => assert_eq!(api.get("/v1/tools").await.ok()["errors"], json!([])),
            }
            calls.set(calls.get() + u64::from(client < 7));
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    let restart = async {
        for role in ["worker", "api", "worker", "api"] {
            let new = fleet.cluster.new_node(role).await;
            let nodes = if role == "api" { &mut fleet.cluster.apis } else { &mut fleet.cluster.workers };
            let mut old = nodes.remove(0);
            nodes.push(new);
            old.signal(Signal::TERM);
            balancer.replace([0, 1].map(|turn| fleet.on(turn)).to_vec());
            assert!(old.exited().await.success());
            let before = answered.get();
            until("the load goes on", async || answered.get() > before + 20).await;
        }
        is_done.set(true);
    };
    tokio::join!(join_all((0..8).map(client)), restart);
    assert_eq!(server.executions(), calls.get());
}
