//! Finding a server's revision and transport, and speaking it.

use futures_util::{StreamExt, stream};
use toolway_tests::fixture::http::{event_stream, refusal};

use crate::support::*;

#[tokio::test]
async fn every_revision_and_transport_is_found_without_being_told() {
    let app = App::start().await;
    let _servers = app.on_every_transport(json!({})).await;
    assert_eq!(app.get("/v1/tools").await.ok()["errors"], json!([]));
    let sessions = app.get("/v1/sessions").await.ok();
    let describe = |it: &Value| [&it["server"], &it["transport"], &it["protocol_version"]].map(text).join(" ");
    let mut found: Vec<_> = sessions["data"].as_array().unwrap().iter().map(describe).collect();
    found.sort();
    let expected = [
        "legacy-json streamable_http 2025-06-18",
        "legacy-stdio stdio 2025-03-26",
        "legacy-stream streamable_http 2025-11-25",
        "modern-stdio stdio 2026-07-28",
        "modern-stream streamable_http 2026-07-28",
        "sse sse 2024-11-05",
    ];
    assert_eq!(found, expected);
}

#[tokio::test]
async fn a_legacy_server_is_probed_once_and_then_remembered() {
    let app = App::start().await;
    let server = app.fixture("web", json!({"revision": "2025-06-18"}), json!({})).await;
    app.operator().add_server("exits", stdio::command(json!({"exit_on_probe": true}))).await;
    for user in ["a", "b"] {
        app.user(user).call("web.count", "").await.ok();
        app.user(user).call("exits.count", "").await.ok();
    }
    assert_eq!((server.seen("server/discover").len(), server.seen("initialize").len()), (1, 2));
    assert_eq!(app.methods_seen("exits").await[0], "initialize");
    assert_eq!(server.seen("tools/call")[0].headers["mcp-protocol-version"], "2025-06-18");
}

#[tokio::test]
async fn a_modern_server_that_starts_slowly_is_still_found_to_be_modern() {
    let app = App::start().await;
    app.operator().add_server("s", stdio::command(json!({"revision": MODERN, "start_delay_ms": 4000}))).await;
    assert_eq!(app.methods_seen("s").await[..3], ["server/discover", "initialize", "server/discover"]);
}

#[tokio::test]
async fn a_server_that_changes_its_era_is_followed() {
    let app = App::start().await;
    let server = app.fixture("s", json!({"revision": MODERN}), json!({})).await;
    app.call("s.count", "").await.ok();
    server.script.lock().unwrap().revision = None;
    app.call("s.count", "").await.ok();
    server.script.lock().unwrap().revision = Some(MODERN.into());
    app.user("new").call("s.count", "").await.ok();
    assert_eq!(app.column("/v1/sessions", "protocol_version").await, ["2025-11-25", MODERN]);
}

#[tokio::test]
async fn a_pinned_revision_is_offered_and_an_unknown_one_is_named() {
    let app = App::start().await;
    let pinned =
        app.fixture("pinned", json!({"revision": "2025-03-26"}), json!({"protocol_version": "2025-03-26"})).await;
    app.call("pinned.count", "").await.ok();
    assert!(pinned.seen("server/discover").is_empty());
    assert_eq!(pinned.seen("initialize")[0].json["params"]["protocolVersion"], "2025-03-26");
    let _future = app.fixture("future", json!({"revision": "2031-01-01"}), json!({})).await;
    app.call("future.count", "").await.problem(502, "upstream_error", "2031-01-01");
}

#[tokio::test]
async fn http_sse_takes_one_of_two_replies_and_no_endpoint_on_another_origin() {
    let app = App::start().await;
    let server = Fixture::start(json!({"reply_twice": true})).await;
    let elsewhere = Fixture::start(json!({})).await;
    app.add_server("s", json!({"url": server.served.url("/sse"), "transport": "sse"})).await;
    assert_eq!([app.call("s.count", "").await.said(), app.call("s.count", "").await.said()], ["1", "2"]);

    let endpoint = format!("event: endpoint\ndata: {}\n\n", elsewhere.url());
    server.intercept(move |seen| {
        (seen.method() == "GET").then(|| event_stream(stream::iter([endpoint.clone()]).chain(stream::pending())))
    });
    app.user("new").call("s.count", "").await.problem(502, "upstream_error", "another origin");
    app.patch("/v1/servers/s", json!({"transport": "auto"})).await.ok();
    app.call("s.count", "").await.problem(502, "upstream_error", "another origin");
    assert!(elsewhere.all_seen().is_empty());
}

#[tokio::test]
async fn modern_headers_mirror_the_body_and_follow_a_changed_schema() {
    let app = App::start().await;
    let tool = |name: &str, header: &str, kind: &str| json!({"name": name, "inputSchema": {"properties": {"zone": {"type": kind, "x-mcp-header": header}}}});
    let server = app
        .fixture(
            "s",
            json!({"revision": MODERN, "tools": [tool("wo?ké", "Zone", "string"), tool("invalid", "N", "number")]}),
            json!({}),
        )
        .await;
    app.call("s.invalid", "").await.problem(404, "not_found", "");
    app.call("s.wo%3Fké", json!({"zone": "a\r\nX-Evil: 1"})).await.ok();
    let call = server.seen("tools/call").pop().unwrap();
    let headers = ["mcp-protocol-version", "mcp-method", "mcp-name", "mcp-param-zone"]
        .map(|name| call.headers[name].to_str().unwrap());
    assert_eq!(headers, [MODERN, "tools/call", "=?base64?d28/a8Op?=", "=?base64?YQ0KWC1FdmlsOiAx?="]);
    assert_eq!(call.json["params"]["_meta"]["io.modelcontextprotocol/protocolVersion"], MODERN);

    server.script.lock().unwrap().tools = vec![tool("wo?ké", "Region", "string")];
    server.intercept(|seen| {
        (seen.is_call() && !seen.headers.contains_key("mcp-param-region"))
            .then(|| refusal(400, -32020, "Header mismatch"))
    });
    app.call("s.wo%3Fké", json!({"zone": "eu"})).await.ok();
}

#[tokio::test]
async fn a_servers_ping_is_answered_and_a_batch_is_read() {
    let app = App::start().await;
    let server = app.fixture("s", json!({"revision": "2025-03-26"}), json!({})).await;
    let pinged = app
        .call("s.ask", json!({"requests": {"ping": {"method": "ping"}, "other": {"method": "what/ever"}}}))
        .await
        .ok();
    assert_eq!(
        (&pinged["structuredContent"]["ping"], &pinged["structuredContent"]["other"]["code"]),
        (&json!({}), &json!(-32601))
    );
    server.intercept(|seen| {
        let batch = json!([{"method": "notifications/message", "params": {}}, {"id": seen.json["id"].to_string(), "result": {"in": "batch"}}]);
        seen.is_call().then(|| event_stream(stream::iter([format!("data: not json\n\ndata: {batch}\n\n")])))
    });
    assert_eq!(app.call("s.echo", "").await.ok(), json!({"in": "batch"}));
}

#[tokio::test]
async fn a_task_is_followed_to_its_result_in_both_eras_and_cancelled_with_its_call() {
    let app = App::start().await;
    for (server, _fixture) in app.on_every_transport(json!({})).await {
        let tool = format!("{server}.task");
        assert_eq!(app.call(&tool, json!({"id": "t"})).await.said(), "the task's result", "{server}");
        let polls = async || app.methods_seen(server).await.iter().filter(|method| *method == "tasks/get").count();
        let endless = app.stream_call(&tool, json!({"id": "endless"})).await;
        until("it is polled", async || polls().await > 3).await;
        drop(endless);
        until("it is cancelled", async || app.methods_seen(server).await.contains(&"tasks/cancel".into())).await;
    }
    let server = app.fixture("s", json!({"revision": MODERN}), json!({"client_features": ["roots"]})).await;
    assert_eq!(
        app.call("s.task", json!({"id": "failing"})).await.problem(502, "upstream_error", "")["upstream"]["code"],
        7
    );
    let waiting = app.call("s.task", json!({"id": "asking"})).await.problem(409, "action_required", "");
    app.answer(&waiting["actions"][0], json!({"response": {"roots": []}})).await.ok();
    assert_eq!(app.ended(&waiting["call_id"]).await["result"]["structuredContent"], json!({"q": {"roots": []}}));
    assert_eq!(server.seen("tasks/update")[0].headers["mcp-name"], "asking");
}
