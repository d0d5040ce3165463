//! `?tools=search` and `?servers=`.

use super::*;

fn tool(name: &str, description: &str) -> Value {
    json!({"name": name, "description": description, "inputSchema": {"type": "object"}})
}

/// The names that a search finds, in order.
async fn found(client: &Mcp, query: &str) -> Vec<String> {
    let answer: Value =
        serde_json::from_str(client.call("search_tools", json!({"query": query})).await.said()).unwrap();
    answer["tools"].as_array().unwrap().iter().map(|tool| text(&tool["name"]).to_owned()).collect()
}

async fn call_through(client: &Mcp, name: &str, arguments: Value) -> Talk {
    client.call("call_tool", json!({"name": name, "arguments": arguments})).await
}

#[tokio::test]
async fn two_tools_find_and_call_one_of_thousands() {
    let app = App::start().await;
    let mut tools: Vec<_> = (0..3000).map(|n| tool(&format!("filler{n}"), "Does something else.")).collect();
    tools.extend([tool("forecast.daily", "The weather."), tool("call_tool", "Has the name of ours.")]);
    let server = app.fixture("s", json!({"tools": tools}), json!({})).await;

    for path in ["/mcp?tools=search", "/mcp/s?tools=search", "/t/acme/mcp/?tools=search"] {
        for client in Mcp::both(&app, path, json!({})).await {
            assert_eq!(client.list("tools", "name").await, ["search_tools", "call_tool"]);
            assert_eq!(found(&client, "something").await.len(), 10);
            for (query, name) in [("weather", "forecast.daily"), ("ours", "call_tool")] {
                call_through(&client, &found(&client, query).await[0], json!({"n": 1})).await.result();
                let sent = server.seen("tools/call").pop().unwrap();
                assert_eq!(pick(&sent.json["params"], "name arguments"), json!([name, {"n": 1}]));
            }
        }
    }
}

#[tokio::test]
async fn a_found_tool_has_the_rights_and_rules_of_a_direct_call() {
    let app = App::start().await;
    let for_app = merged(tool("panel", "Order."), json!({"_meta": {"ui": {"visibility": ["app"]}}}));
    let tools =
        json!([tool("read", "Order."), tool("drop", "Order."), tool("pay", "Order."), tool("off", "Order."), for_app]);
    let server = app
        .fixture("s", json!({"tools": tools}), json!({"disabled_tools": ["off"], "require_approval": ["read"]}))
        .await;
    app.put("/v1/rules/big", json!({"tools": ["s.pay"], "when": "args.amount > 100", "effect": "deny"}))
        .await
        .expect(201);
    let key = app.new_key(json!({"scopes": ["call"], "allowed_tools": ["s.*", "!s.drop"]})).await;

    let client = Mcp::connect(&key, "/mcp?tools=search", MODERN, json!({})).await;
    assert_eq!(found(&client, "order").await, ["s__read", "s__pay"]);
    for hidden in ["s__drop", "s__off", "s__panel", "s__missing"] {
        call_through(&client, hidden, json!({})).await.failure("not_found", "");
    }
    call_through(&client, "s__pay", json!({"amount": 101})).await.failure("denied", "");
    client
        .call("call_tool", json!({"name": "s__pay", "amount": 1}))
        .await
        .failure("invalid_arguments", "into `arguments`");
    client.call("search_tools", json!({})).await.failure("invalid_arguments", "`query`");
    assert_eq!(server.seen("tools/call").len(), 0);

    let approving = async {
        until("it waits", async || app.column("/v1/actions", "tool").await == ["read"]).await;
        assert_eq!(server.seen("tools/call").len(), 0);
        app.answer(&app.get("/v1/actions").await.ok()["data"][0], json!({"approve": true})).await.ok();
    };
    tokio::join!(call_through(&client, "s__read", json!({})), approving);
    until("it is sent", async || server.seen("tools/call").len() == 1).await;
}

#[tokio::test]
async fn tools_that_a_caller_may_not_see_do_not_affect_its_ranking() {
    let app = App::start().await;
    let mut tools = vec![tool("a", "merger"), tool("b", "layoff")];
    tools.extend((0..50).map(|n| tool(&format!("secret{n}"), "merger")));
    let _server = app.fixture("s", json!({"tools": tools}), json!({})).await;
    let restricted = app.new_key(json!({"scopes": ["call"], "allowed_tools": ["s.a", "s.b"]})).await;

    // For a caller who sees them all, the hidden tools make `merger` a common word.
    let search = "/v1/tools?q=merger+layoff";
    assert_eq!(app.column(search, "name").await[..2], ["b", "a"]);
    assert_eq!(restricted.column(search, "name").await, ["a", "b"]);
}

#[tokio::test]
async fn a_changed_tool_is_found_by_its_new_words() {
    let app = App::start().await;
    let server = app.fixture("s", json!({"tools": [tool("a", "apples")]}), json!({})).await;
    assert_eq!(app.column("/v1/tools?q=apple", "name").await, ["a"]);
    server.script.lock().unwrap().tools = vec![tool("a", "pears")];
    app.delete("/v1/sessions").await.expect(204);
    assert_eq!(
        (app.column("/v1/tools?q=apple", "name").await.len(), app.column("/v1/tools?q=pear", "name").await.len()),
        (0, 1)
    );
}

#[tokio::test]
async fn large_schemas_are_left_out_until_their_tool_is_asked_for_by_name() {
    let app = App::start().await;
    let large = |name| {
        merged(tool(name, "Deploys."), json!({"inputSchema": {"type": "object", "description": "x".repeat(40_000)}}))
    };
    let _server = app.fixture("s", json!({"tools": [large("one"), large("two")]}), json!({})).await;
    let client = Mcp::connect(&app, "/mcp?tools=search", MODERN, json!({})).await;
    let search = async |query| {
        client.call("search_tools", json!({"query": query})).await.result()["structuredContent"]["tools"].clone()
    };

    let both = search("deploy").await;
    assert!(both[0]["input_schema"].is_object() && both[1]["input_schema"].is_null() && both[1]["note"].is_string());
    let named = &search("s__two").await[0];
    assert!(named["name"] == "s__two" && named["input_schema"].is_object());
}

#[tokio::test]
async fn servers_narrows_the_endpoint_and_can_name_a_toolset() {
    let fleet = Fleet::start(2, 1, &[]).await;
    for name in ["a", "b"] {
        fleet.set("PUT", &format!("/v1/servers/{name}"), json!({"builtin": "demo"})).await;
    }
    fleet.set("PUT", "/v1/servers/set", json!({"tools": [{"tool": "b.now"}]})).await;

    for client in Mcp::both(&fleet, "/mcp?servers=a,set", json!({})).await {
        let elsewhere = client.by(&fleet.on(1));
        let listed = elsewhere.list("tools", "name").await;
        assert!(
            listed.contains(&"set__now".into()) && listed.iter().all(|name| !name.starts_with("b__")),
            "{listed:?}"
        );
        assert_ne!(elsewhere.call("set__now", json!({})).await.result()["isError"], true);
        elsewhere.call("b__now", json!({})).await.error(-32602, "no server `b`");
    }
    let client = Mcp::connect(&fleet, "/mcp?tools=search&servers=a", MODERN, json!({})).await;
    assert_eq!(found(&client, "now").await, ["a__now"]);
    assert_ne!(call_through(&client, "a.now", json!({})).await.result()["isError"], true);
    for outside in ["b__now", "b.now"] {
        call_through(&client, outside, json!({})).await.failure("not_found", "");
    }
}

#[tokio::test]
async fn a_wrong_query_is_named() {
    let app = App::start().await;
    app.add_server("a", json!({"builtin": "demo"})).await;
    for (path, status, words) in [
        ("/mcp?tools=all", 400, "can only be `search`"),
        ("/mcp?tool=search", 400, "unknown parameter `tool`"),
        ("/mcp/a?servers=a", 400, "unknown parameter `servers`"),
        ("/mcp?servers=", 400, "names of servers"),
        ("/mcp?servers=a,typo", 404, "`typo`"),
    ] {
        assert!(text(&app.post(path, "{}").await.expect(status)["detail"]).contains(words), "{path}");
    }
}
