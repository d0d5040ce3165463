//! Rights, limits, pins and the call log apply to MCP as they do to REST, and callers are isolated from each other.

use super::*;

#[tokio::test]
async fn a_key_sees_and_uses_only_what_it_may() {
    let app = App::start().await;
    app.add_server("demo", json!({"builtin": "demo"})).await;
    let hidden = app.fixture("hidden", json!({}), json!({})).await;
    let narrow = app.new_key(json!({"user": "alice", "allowed_tools": ["demo.now"]})).await;
    for (path, prefix) in [("/mcp", "demo__"), ("/mcp/demo", ""), ("/t/acme/mcp", "demo__"), ("/t/acme/mcp/demo", "")] {
        for client in Mcp::both(&narrow, path, json!({})).await {
            assert_eq!(client.list("tools", "name").await, [format!("{prefix}now")]);
            assert!(!prefix.is_empty() || client.server["capabilities"]["resources"].is_null());
            client.call(&format!("{prefix}now"), json!({})).await.said();
            client.call(&format!("{prefix}calculate"), json!({})).await.error(-32602, "there is no tool");
            client.call("hidden__echo", json!({})).await.error(-32602, "there is no tool");
            for uri in ["demo://welcome", "toolway://demo/demo://welcome", "toolway://hidden/a:b"] {
                client.request("resources/read", json!({"uri": uri})).await.error(-32602, "there is no");
            }
        }
    }
    assert!(hidden.all_seen().is_empty());
    assert_eq!(app.column("/v1/calls?user=alice&status=succeeded", "tool").await, ["now"; 8]);

    let greet = async |api: &Api, path| Mcp::new(api, path, LEGACY, json!({})).greet().await;
    let rival = app.node.tenant("rival").await;
    let manager = app.new_key(json!({"scopes": ["manage"]})).await;
    greet(&narrow, "/mcp/hidden").await.problem(404, "not_found", "no server `hidden`");
    greet(&rival, "/mcp/demo").await.problem(404, "not_found", "no server `demo`");
    greet(&rival, "/t/acme/mcp").await.problem(403, "forbidden", "another tenant");
    greet(&manager, "/mcp").await.problem(403, "forbidden", "`call`");
    greet(&app.operator(), "/t/rival/mcp").await.problem(400, "invalid_request", "different tenants");
    greet(&app.node.operator(), "/t/acme/mcp/demo").await.ok();
    assert_refused(&greet(&app.with_token("tw_unknown"), "/mcp").await);
    greet(&Api::new(&app.node.url), "/mcp").await.problem(401, "unauthenticated", "Authorization");
}

#[tokio::test]
async fn a_session_and_a_request_state_are_nobody_elses() {
    let app = App::start().await;
    let server = app.fixture("s", json!({}), asking()).await;
    let alice = app.user("alice");
    let rival = app.node.tenant("rival").await;
    rival.add_server("s", json!({"url": server.url()})).await;
    let [legacy, modern] = Mcp::both(&alice, "/mcp/s", able()).await;
    let params = json!({"name": "ask", "arguments": who()});
    let waiting = modern.post(&modern.message("tools/call", params.clone())).await.whole().ok()["result"].take();
    let key = waiting["inputRequests"].as_object().unwrap().keys().next().unwrap();
    let retry = merged(params, json!({"requestState": waiting["requestState"], "inputResponses": {key: accept()}}));

    let other_key = app.new_key(json!({"user": "alice"})).await;
    for stranger in
        [app.user("bob"), app.api.clone(), other_key, rival.user("alice"), alice.with("Toolway-Session", "2")]
    {
        legacy.by(&stranger).post(&legacy.message("ping", json!({}))).await.whole().expect(404);
        for method in ["GET", "DELETE"] {
            legacy.by(&stranger).send(method, &Value::Null, String::new()).await.whole().expect(404);
        }
        modern.by(&stranger).request("tools/call", retry.clone()).await.error(-32602, "unknown, used or expired");
    }
    let mut elsewhere = legacy.clone();
    elsewhere.path = "/mcp".into();
    elsewhere.post(&legacy.message("ping", json!({}))).await.whole().expect(404);
    let changed = merged(retry.clone(), json!({"arguments": {"requests": {}}}));
    modern.request("tools/call", changed).await.error(-32602, "other parameters");

    assert_eq!(modern.request("tools/call", retry.clone()).await.result()["structuredContent"]["who"], accept());
    modern.request("tools/call", retry).await.error(-32602, "unknown, used or expired");
    assert_eq!(server.seen("tools/call").len(), 1);
    legacy.send("DELETE", &Value::Null, String::new()).await.whole().expect(200);
    legacy.post(&legacy.message("ping", json!({}))).await.whole().expect(404);

    // A client that renews its token keeps its session.
    let token = async || app.new_token(json!({"user": "alice"})).await;
    Mcp::connect(&token().await, "/mcp", LEGACY, json!({}))
        .await
        .by(&token().await)
        .request("ping", json!({}))
        .await
        .result();
}

#[tokio::test]
async fn a_page_needs_an_origin_that_is_the_gateways_own_or_allowed() {
    let settings = [("TOOLWAY_CORS_ORIGINS", "https://*.app.example"), ("TOOLWAY_PUBLIC_URL", "https://gate.example/")];
    let app = App::with(&settings).await;
    let greet = async |api: Api| Mcp::new(&api, "/mcp", MODERN, json!({})).greet().await;
    for origin in ["https://my.app.example", "https://gate.example", &app.node.url] {
        greet(app.with("Origin", origin)).await.ok();
    }
    for origin in ["https://evil.example", "null", "http://gate.example", "http://localhost:1"] {
        greet(app.with("Origin", origin)).await.problem(403, "forbidden", "TOOLWAY_CORS_ORIGINS");
    }
    greet(app.with("Origin", "http://evil.example").with("Host", "evil.example")).await.expect(403);
}

#[tokio::test]
async fn pins_hold_and_each_request_of_a_batch_counts_against_the_rate() {
    let app = App::start().await;
    let server = app.fixture("s", json!({"ttl_ms": 0}), json!({})).await;
    app.put("/v1/servers/s/pin", "").await.expect(201);
    server.script.lock().unwrap().tools = vec![json!({"name": "added", "inputSchema": {"type": "object"}})];
    let client = Mcp::connect(&app, "/mcp/s", "2025-03-26", json!({})).await;
    assert!(non_empty(client.list("tools", "name").await).all(|name| name != "added"));
    client.call("added", json!({})).await.failure("tool_changed", "pinned");

    app.change_tenant(json!({"limits": {"requests_per_second": 2}})).await;
    let params = json!({"name": "count", "uri": "note://1", "protocolVersion": LEGACY});
    let methods = ["tools/call", "resources/subscribe", "initialize"].into_iter().cycle();
    let batch: Value = methods.take(90).map(|method| client.message(method, params.clone())).collect();
    let since = std::time::Instant::now();
    let mut replies = client.post(&batch).await;
    let mut refused = 0;
    while let Some(reply) = replies.next().await {
        refused += u64::from(reply["error"]["data"]["toolway/error"]["code"] == "rate_limited");
    }
    // The bucket holds two requests, and refills while the batch is served.
    let most = 2 + (2.0 * since.elapsed().as_secs_f64()).ceil() as u64;
    assert!(90 - refused <= most && refused + server.executions() <= 90, "{refused} refused");
}

#[tokio::test]
async fn a_header_that_mirrors_an_argument_must_match_it() {
    let app = App::start().await;
    let schema = json!({"type": "object", "properties": {"region": {"type": "string", "x-mcp-header": "Region"}}});
    let tools = ["open", "guarded"].map(|name| json!({"name": name, "inputSchema": schema}));
    let server = app.fixture("s", json!({"tools": tools}), json!({"require_approval": ["guarded"]})).await;
    let client = Mcp::connect(&app, "/mcp/s", MODERN, json!({})).await;
    for (tool, caller) in
        [("open", app.with("Mcp-Param-Region", "us")), ("open", app.api.clone()), ("guarded", app.api.clone())]
    {
        let message = client.message("tools/call", json!({"name": tool, "arguments": {"region": "eu"}}));
        assert_eq!(client.by(&caller).post(&message).await.whole().expect(400)["error"]["code"], -32020);
    }
    client.by(&app.with("Mcp-Param-Region", "eu")).call("open", json!({"region": "eu"})).await.result();
    assert_eq!(server.seen("tools/call").len(), 1);
}

#[tokio::test]
async fn a_malformed_request_is_refused_with_its_cause() {
    let app = App::start().await;
    let server = app.fixture("s", json!({}), json!({})).await;
    let client = Mcp::connect(&app, "/mcp/s", LEGACY, json!({})).await;
    let call = |params: &str| format!(r#"{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{params}}}"#);
    let batch = format!("[{}]", vec![call("{}"); 101].join(","));
    for (body, status, code, cause) in [
        ("{\n\"jsonrpc\": }".into(), 400, -32700, "line 2"),
        ("".into(), 400, -32700, "not valid JSON"),
        ("[]".into(), 400, -32600, "not a JSON-RPC"),
        (call("{}").replace(":1", ":{}"), 400, -32600, "an id is"),
        (batch, 400, -32600, "100 messages"),
        (call("[]"), 400, -32602, "must be an object"),
        (call(r#"{"name":"echo","name":"count"}"#), 400, -32602, "`name` is given twice"),
        (call(&json!({"name": "echo", "_meta": {"k": "x".repeat(70_000)}}).to_string()), 400, -32602, "65536 bytes"),
        (call(r#"{"name":7}"#), 400, -32602, "`name` must be a string"),
        (call("{}"), 200, -32602, "`name` is missing"),
        (call(r#"{"name":"echo","arguments":{"a":1,"a":2}}"#), 200, -32602, "`a`"),
    ] {
        let error = client.send("POST", &Value::Null, body).await.whole().expect(status)["error"].take();
        assert!(error["code"] == code && text(&error["message"]).contains(cause), "{error} lacks {cause}");
    }
    client.send("POST", &Value::Null, " ".repeat(9 << 20)).await.whole().problem(413, "too_large", "8 MiB");
    app.get("/mcp/s").await.expect(405);
    assert!(server.seen("tools/call").is_empty());

    let as_saved_on_windows = format!("\u{feff}{}\r\n", call("{\r\n\"name\": \"count\", \"arguments\": {\r\n}}"));
    let only_json = app.with("Accept", "application/json").with("Mcp-Session-Id", client.session.as_ref().unwrap());
    assert_eq!(only_json.post("/mcp/s", as_saved_on_windows).await.ok()["result"]["content"][0]["text"], "1");
}
