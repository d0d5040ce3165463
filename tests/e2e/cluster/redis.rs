//! Redis only speeds things up: the cluster works without it.

use std::time::Duration;

use tokio::io::AsyncBufReadExt;
use tokio::time::sleep;

use super::*;

async fn approve_a_run_and_count(fleet: &Fleet, before: u64) {
    let mut events = fleet.stream("POST", "/v1/runs", request(json!({"auto_execute": false}))).await;
    fleet.on(1).answer(&events.find("action.required").await, json!({"approve": true})).await.ok();
    let run = events.find("run.completed").await;
    assert_eq!(run["tool_calls"][0]["result"]["content"][0]["text"], (before + 1).to_string());
    assert_eq!(count(&fleet.on(1).with("Idempotency-Key", &before.to_string())).await, (before + 2, false));
}

#[tokio::test]
async fn calls_and_runs_go_on_while_redis_is_flushed_refusing_or_down() {
    let mut fleet = Fleet::start(2, 2, &[]).await;
    fleet
        .set("PATCH", "/v1/tenants/acme", json!({"limits": {"requests_per_second": 1000, "concurrent_calls": 8}}))
        .await;
    let _server = fleet.fixture("s", json!({}), json!({})).await;
    let _model = add_model(&fleet, [call(&[("s__count", "{}")]), say("Done.")]).await;
    approve_a_run_and_count(&fleet, 0).await;
    fleet.cluster.redis.command("FLUSHALL").await;
    approve_a_run_and_count(&fleet, 2).await;
    fleet.cluster.redis.command("CONFIG SET maxmemory 1").await;
    approve_a_run_and_count(&fleet, 4).await;
    fleet.cluster.redis.kill().await;
    fleet.cluster.await_metric("toolway_redis_up", 0.0).await;
    approve_a_run_and_count(&fleet, 6).await;

    fleet.cluster.apis.push(fleet.cluster.new_node("api").await);
    assert_eq!(count(&fleet.on(2).with("Idempotency-Key", "0")).await, (2, false));
    assert_eq!(fleet.on(2).column("/v1/runs", "status").await, ["completed"; 4]);
}

#[tokio::test]
async fn redis_is_reached_over_tls_with_a_password_that_is_never_logged() {
    let redis = Redis::start().await;
    let certificate = Certificate::generate();
    let database = Database::migrated().await;
    redis.command("CONFIG SET requirepass hunter2").await;
    let tls = Relay::start(([127, 0, 0, 1], redis.port).into(), Some(&certificate)).await;
    for (password, line, is_up) in [("hunter2", "Redis is connected", 1.0), ("hunter2-wrong", "Redis is away", 0.0)] {
        let url = format!("rediss://:{password}@{}", tls.address);
        let node =
            Node::start(&database.url(), &[("REDIS_URL", &url), ("SSL_CERT_FILE", path_of(&certificate.ca))]).await;
        until(line, async || node.log().contains(line)).await;
        assert!(node.metric("toolway_redis_up").await == Some(is_up) && !node.log().contains("hunter2"));
        node.operator().get("/readyz").await.ok();
    }
}

#[tokio::test]
async fn a_stream_becomes_live_again_when_redis_is_back_and_redis_sees_no_text() {
    let mut fleet = Fleet::start(1, 1, &[]).await;
    let (_model, gate) = add_gated_model(&fleet).await;
    fleet.cluster.redis.kill().await;
    let mut events = fleet.stream("POST", "/v1/runs", request(json!({}))).await;
    events.find("round.started").await;
    gate.send_replace(1);
    fleet.cluster.redis.start_again().await;
    let mut monitor = fleet.cluster.redis.command("MONITOR").await.lines();
    assert_eq!(events.next().await.unwrap().data["text"], "one ");
    gate.send_replace(3);
    assert_eq!(events.find("text.delta").await["text"], "two ");
    events.find("run.completed").await;

    fleet.cluster.redis.command("SET last 1").await;
    let mut seen = String::new();
    while !seen.contains(r#""SET" "last""#) {
        seen += &monitor.next_line().await.unwrap().unwrap();
    }
    assert!(seen.contains("PUBLISH") && !seen.contains("three"), "{seen}");
}

#[tokio::test]
async fn a_stream_catches_up_when_its_runs_worker_is_the_last_to_get_back_to_redis() {
    let mut fleet = Fleet::start(1, 1, &[("TOOLWAY_LEASE_SECONDS", "60")]).await;
    let (_model, gate) = add_gated_model(&fleet).await;
    fleet.cluster.redis.kill().await;
    let mut events = fleet.stream("POST", "/v1/runs", request(json!({}))).await;
    events.find("round.started").await;
    gate.send_replace(1);

    // The pauses only make sure of the order: the worker has the text, and the API node has asked for it.
    sleep(Duration::from_secs(1)).await;
    fleet.cluster.workers[0].signal(Signal::STOP);
    fleet.cluster.redis.start_again().await;
    until("the API node is back", async || fleet.cluster.apis[0].metric("toolway_redis_up").await == Some(1.0)).await;
    sleep(Duration::from_secs(1)).await;
    fleet.cluster.workers[0].signal(Signal::CONT);

    assert_eq!(events.next().await.unwrap().data["text"], "one ");
}
