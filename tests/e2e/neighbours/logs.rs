//! The node's own log has a line for each request, and never holds one up.

use super::*;

#[tokio::test]
async fn a_node_whose_log_is_not_read_serves_on_and_counts_the_lines_that_it_drops() {
    let database = Database::migrated().await;
    let node = Node::start_with_log_pipe(&database.url(), &[]).await;
    let quiet = quiet_tenant(&node).await;
    node.set_log_is_read(false);

    // A path that matches a route is logged whole.
    let long_line = format!("/v1/servers/{}", "x".repeat(50_000));
    until("lines are dropped", async || {
        join_all([(); 20].map(|()| quiet.get(&long_line))).await;
        node.metric("toolway_log_lines_dropped_total").await > Some(0.0)
    })
    .await;
    quiet.call("demo.now", "").await.ok();
    quiet.get("/healthz").await.ok();

    node.set_log_is_read(true);
    assert!(node.logged("log lines were dropped").await["dropped"].as_u64() > Some(0));
}

#[tokio::test]
async fn a_node_whose_log_is_not_read_still_stops() {
    let database = Database::migrated().await;
    let mut node = Node::start_with_log_pipe(&database.url(), &[("TOOLWAY_DRAIN_DELAY_SECONDS", "0")]).await;
    node.set_log_is_read(false);
    let long_line = format!("/v1/tenants/{}", "x".repeat(50_000));
    for _ in 0..10 {
        node.operator().get(&long_line).await;
    }
    assert!(node.end(Signal::TERM).await.success());
}

#[tokio::test]
async fn a_request_whose_client_hangs_up_is_logged() {
    let app = App::start().await;
    let server = app.fixture("s", json!({}), json!({})).await;
    let impatient = app.with("X-Request-Id", "left");
    tokio::select! {
        reply = impatient.call("s.held", "") => panic!("the call has ended: {}", reply.text()),
        () = until("the call has reached its server", async || server.executions() == 1) => {}
    }

    let line =
        || app.node.log_lines().into_iter().find(|line| line["message"] == "request" && line["request_id"] == "left");
    until("the request is logged", async || line().is_some()).await;
    assert_eq!(pick(&line().unwrap(), "status path tenant"), json!([499, "/v1/servers/s/tools/held", "acme"]));
}
