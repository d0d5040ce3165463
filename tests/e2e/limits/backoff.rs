//! The gateway backs off from a failing server.

use axum::{http::StatusCode, response::IntoResponse};

use crate::support::*;

/// Calls until the gateway refuses a call without sending it. Returns how many were sent before, and the refusal.
async fn until_spared(mut call: impl AsyncFnMut(usize) -> Reply) -> (usize, Reply) {
    for sent in 0..100 {
        let reply = call(sent).await;
        if text(&reply.expect(502)["detail"]).contains("was not sent, to spare it") {
            assert_eq!(
                pick(&reply.expect(502), "code dispatched retryable"),
                json!(["upstream_unavailable", false, true])
            );
            return (sent, reply);
        }
    }
    panic!("none was held back")
}

#[tokio::test]
async fn a_session_that_keeps_getting_5xx_pauses_until_a_request_succeeds() {
    let app = App::start().await;
    let server = app.fixture("s", json!({}), json!({})).await;
    app.user("other").call("s.echo", "").await.ok();
    server.intercept(|seen| {
        (seen.is_call() && seen.text.contains("count")).then(|| StatusCode::BAD_GATEWAY.into_response())
    });
    let (sent, refusal) = until_spared(async |_| app.call("s.count", "").await).await;
    assert!(sent >= 5 && server.seen("tools/call").len() == 1 + sent && refusal.header("retry-after").is_some());
    app.user("other").call("s.echo", "").await.ok();
    server.intercept(|_| None);
    until("it is tried again", async || app.call("s.count", "").await.status == 200).await;
    app.call("s.count", "").await.ok();
}

#[tokio::test]
async fn a_servers_own_retry_after_is_obeyed_and_passed_on_until_it_is_checked() {
    let app = App::start().await;
    let server = app.fixture("s", json!({}), json!({"session_scope": "tenant"})).await;
    server.intercept(|seen| {
        seen.is_call().then(|| (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "50")], "private").into_response())
    });
    assert_eq!(app.call("s.count", "").await.header("retry-after"), Some("50"));
    server.intercept(|_| None);
    let (sent, refusal) = until_spared(async |_| app.user("other").call("s.count", "").await).await;
    assert!(sent == 0 && refusal.text().contains("HTTP 429") && !refusal.text().contains("private"));
    assert_eq!(app.post("/v1/servers/s/check", "").await.ok()["ok"], true);
    assert_eq!(app.call("s.count", "").await.said(), "1");
}

#[tokio::test]
async fn a_server_that_cannot_be_reached_is_not_dialled_for_each_new_user() {
    let app = App::start().await;
    let (_port, closed) = refusing_port();
    app.add_server("s", json!({"url": format!("http://{closed}/mcp")})).await;
    let (sent, refusal) = until_spared(async |user| app.user(&user.to_string()).call("s.count", "").await).await;
    assert!(sent >= 5 && text(&refusal.expect(502)["detail"]).contains("cannot connect"));
    let line = app.node.logged("cannot connect to a server").await;
    assert_eq!(pick(&line, "level tenant server code"), json!(["WARN", "acme", "s", "upstream_unavailable"]));
    app.node.logged("circuit breaker opened").await;
}
