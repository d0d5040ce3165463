//! Clients that depart from the specification in ways that harm nobody.

use super::*;

async fn without_session(app: &App, path: &str) -> Mcp {
    let mut client = Mcp::connect(app, path, LEGACY, able()).await;
    client.session = None;
    client
}

#[tokio::test]
async fn one_that_never_returns_its_session_id_is_served() {
    let app = App::start().await;
    let _server = app.fixture("s", json!({}), json!({})).await;
    let client = without_session(&app, "/mcp").await;
    client.post(&json!({"jsonrpc": "2.0", "method": "notifications/initialized"})).await.whole().expect(202);
    assert!(client.list("tools", "name").await.contains(&"s__count".into()));
    assert_eq!(client.call("s__count", json!({})).await.said(), "1");
    let params = json!({"name": "s__slow", "arguments": {"steps": 1}, "_meta": {"progressToken": 7}});
    let slow = client.request("tools/call", params).await;
    assert_eq!((slow.said(), &slow.notifications[0]["params"]["progressToken"]), ("2", &json!(7)));
}

#[tokio::test]
async fn without_a_session_a_question_is_declined() {
    let app = App::start().await;
    let _server = app.fixture("s", json!({}), asking()).await;
    let asked = without_session(&app, "/mcp/s").await.call("ask", who()).await;
    assert_eq!(asked.result()["structuredContent"]["who"], json!({"action": "decline"}));
}

#[tokio::test]
async fn without_a_session_a_subscription_is_refused_with_its_cause() {
    let app = App::start().await;
    let _server = app.fixture("s", json!({}), json!({})).await;
    let client = without_session(&app, "/mcp/s").await;
    client.request("resources/subscribe", json!({"uri": "note://1"})).await.error(-32600, "Mcp-Session-Id");
}

#[tokio::test]
async fn odd_headers_do_not_stop_a_request() {
    let app = App::start().await;
    app.add_server("demo", json!({"builtin": "demo"})).await;
    let session = Mcp::connect(&app, "/mcp/demo", LEGACY, json!({})).await.session.unwrap();
    let call = json!({"jsonrpc": "2.0", "id": "a", "method": "tools/call", "params": {"name": "now"}});
    for (name, value) in [
        ("Mcp-Session-Id", ""),
        ("Mcp-Session-Id", "undefined"),
        ("Mcp-Session-Id", &format!("{session}, {session}")),
        ("Mcp-Protocol-Version", ""),
        ("Mcp-Protocol-Version", "2025-06-18, 2025-06-18"),
        ("Accept", "application/json"),
        ("Content-Type", "text/plain"),
    ] {
        let reply = app.with(name, value).post("/mcp/demo/", &call).await.ok();
        assert!(reply["result"]["content"][0]["text"].is_string(), "{name}: {value}: {reply}");
    }
}

#[tokio::test]
async fn a_handshake_is_read_from_its_body_whatever_revision_its_header_names() {
    let app = App::start().await;
    let greeting =
        json!({"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": {"protocolVersion": "2025-06-18"}});
    for revision in [MODERN, "2031-01-01"] {
        let reply = app.with("Mcp-Protocol-Version", revision).post("/mcp", &greeting).await;
        assert_eq!(reply.ok()["result"]["protocolVersion"], "2025-06-18");
    }
}

#[tokio::test]
async fn an_initialized_notification_with_an_id_is_answered() {
    let app = App::start().await;
    let client = Mcp::connect(&app, "/mcp", LEGACY, json!({})).await;
    assert_eq!(client.request("notifications/initialized", json!({})).await.result(), &json!({}));
}
