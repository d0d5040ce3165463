//! What a toolset offers, and what it sends to its sources.

use super::*;
use crate::serving::{hear, notice};

async fn tool_names(api: &Api, server: &str) -> Vec<Value> {
    api.column(&format!("/v1/servers/{server}/tools"), "name").await
}

#[tokio::test]
async fn it_picks_renames_and_describes_tools() {
    let (app, _shop, _model) = setup().await;
    app.add_server("demo", json!({"builtin": "demo"})).await;
    let arguments = json!({
        "customer_id": {"from": "attributes.customer_id"},
        "region": {"value": "eu"},
        "limit": {"default": 20, "description": "At most 50."},
    });
    let orders = json!({"tool": "shop.orders", "name": "mine", "description": "Your orders.", "arguments": arguments});
    app.add_server("support", json!({"tools": [{"tool": "demo.n*"}, orders]})).await;

    assert_eq!(tool_names(&app, "support").await, ["now", "mine"]);
    let tool = app.get("/v1/servers/support/tools/mine").await.ok();
    let limit = json!({"type": "integer", "default": 20, "description": "At most 50."});
    let schema = json!({"type": "object", "properties": {"limit": limit}, "required": []});
    assert_eq!(tool["alias"], "support__mine");
    assert_eq!(pick(&tool["definition"], "name description inputSchema"), json!(["mine", "Your orders.", schema]));

    let reply = as_customer(&app, "c1").call("support.mine", "").await;
    assert_eq!(reply.ok()["structuredContent"], json!({"customer_id": "c1", "region": "eu", "limit": 20}));
    let source = json!({"server": "shop", "tool": "orders"});
    assert_eq!(pick(&logged_call(&app, &reply).await, "server tool source"), json!(["support", "mine", source]));
    app.call("support.orders", "").await.problem(404, "not_found", "orders");
}

#[tokio::test]
async fn no_spelling_of_a_hidden_argument_reaches_the_server() {
    let (app, shop, _model) = setup().await;
    app.add_server("support", support_toolset()).await;
    let customer = as_customer(&app, "c1");
    for arguments in
        [r#"{"customer_id": 2}"#, r#"{"customer\u005fid": "c2"}"#, r#"{"Customer_ID": "c2", "customerId": "c2"}"#, ""]
    {
        customer.call("support.my_orders", arguments).await.ok();
    }
    assert_eq!(arguments_seen(&shop), [r#"{"customer_id":"c1"}"#; 4]);

    let repeated = r#"{"customer_id": "c1", "customer\u005fid": "c2"}"#;
    assert!(customer.call("support.my_orders", repeated).await.status / 100 == 4);
    assert_eq!(shop.seen("tools/call").len(), 4);
}

#[tokio::test]
async fn the_callers_own_arguments_keep_their_text() {
    let (app, shop, _model) = setup().await;
    app.add_server("support", support_toolset()).await;
    as_customer(&app, "c1").call("support.money_back", r#"{"amount":12345678901234567890.10}"#).await.ok();
    assert_eq!(arguments_seen(&shop), [r#"{"amount":12345678901234567890.10,"customer_id":"c1"}"#]);
}

#[tokio::test]
async fn a_call_is_refused_if_its_caller_lacks_a_fixed_value() {
    let (app, shop, _model) = setup().await;
    let arguments = json!({"customer_id": {"from": "user"}, "region": {"from": "tenant"}});
    app.add_server("own", json!({"tools": [{"tool": "shop.orders", "arguments": arguments}]})).await;
    app.add_server("support", support_toolset()).await;

    let sent = json!({"customer_id": "c2"});
    let refused = app.call("support.my_orders", &sent).await.problem(403, "forbidden", "attribute `customer_id`");
    assert_eq!(refused["dispatched"], false);
    app.call("own.orders", &sent).await.problem(403, "forbidden", "an end user");
    app.user("alice").call("own.orders", &sent).await.ok();
    assert_eq!(arguments_seen(&shop), [r#"{"customer_id":"alice","region":"acme"}"#]);
}

#[tokio::test]
async fn it_follows_its_sources() {
    let (app, shop, _model) = setup().await;
    app.add_server("support", json!({"tools": [{"tool": "shop.re*"}, {"tool": "later.now"}]})).await;
    assert_eq!(tool_names(&app, "support").await, ["refuse", "refund"]);

    let client = Mcp::connect(&app, "/mcp/support", MODERN, json!({})).await;
    let mut changes = client.listen(&[]).await;
    shop.script.lock().unwrap().tools.push(json!({"name": "return", "inputSchema": {"type": "object"}}));
    let announce = async || drop(app.call("shop.notify", notice("tools/list_changed", json!({}))).await.ok());
    hear(&mut changes, "tools/list_changed", announce).await;
    assert_eq!(client.list("tools", "name").await, ["refuse", "refund", "return"]);

    app.add_server("later", json!({"builtin": "demo"})).await;
    app.patch("/v1/servers/shop", json!({"disabled_tools": ["ref*"]})).await.ok();
    assert_eq!(tool_names(&app, "support").await, ["return", "now"]);
    app.call("support.refund", "").await.problem(404, "not_found", "refund");
    app.call("support.now", "").await.ok();
}

#[tokio::test]
async fn patterns_for_several_servers_lead_each_call_to_the_server_that_has_the_tool() {
    let (app, shop, _model) = setup().await;
    app.add_server("demo", json!({"builtin": "demo"})).await;
    app.add_server("down", json!({"url": format!("http://{}/mcp", refusing_port().1)})).await;
    let tools = json!([{"tool": "down.*"}, {"tool": "demo.n*"}, {"tool": "shop.*"}]);
    app.add_server("all", json!({"tools": tools})).await;

    app.call("all.now", "").await.ok();
    app.call("all.refund", "").await.ok();
    assert_eq!(shop.seen("tools/call").len(), 1);
    assert_eq!(app.get("/v1/servers/all/tools").await.ok()["errors"][0]["server"], "down");
}

#[tokio::test]
async fn toolsets_nest_and_the_inner_one_has_the_last_word() {
    let (app, shop, _model) = setup().await;
    app.add_server("support", support_toolset()).await;
    let arguments = json!({"customer_id": {"value": "c2"}, "limit": {"value": 3}});
    app.add_server("outer", json!({"tools": [{"tool": "support.my_orders", "name": "o", "arguments": arguments}]}))
        .await;
    as_customer(&app, "c1").call("outer.o", "").await.ok();
    assert_eq!(arguments_seen(&shop), [r#"{"limit":3,"customer_id":"c1"}"#]);
}

#[tokio::test]
async fn its_check_names_what_is_missing() {
    let (app, _shop, _model) = setup().await;
    let misspelt = json!({"tool": "shop.orders", "arguments": {"customer": {"from": "user"}}});
    app.add_server("support", json!({"tools": [{"tool": "gone.find"}, {"tool": "shop.ordrs"}, misspelt]})).await;
    let check = app.post("/v1/servers/support/check", "").await.ok();
    assert_eq!(pick(&check, "ok tools unmatched_patterns"), json!([false, 1, ["gone.find", "shop.ordrs"]]));
    for problem in ["server `gone`", "no tool `shop.ordrs`", "no argument `customer`"] {
        assert!(text(&check["error"]["detail"]).contains(problem), "{check}");
    }

    app.put("/v1/servers/support", support_toolset()).await.ok();
    assert_eq!(pick(&app.post("/v1/servers/support/check", "").await.ok(), "ok tools"), json!([true, 2]));
}

#[tokio::test]
async fn a_cycle_or_a_repeated_name_is_refused() {
    let (app, _shop, _model) = setup().await;
    let _twin = app.fixture("twin", json!({}), json!({})).await;
    app.add_server("a", json!({"tools": [{"tool": "b.*"}]})).await;
    for (tools, cause) in [
        (json!([{"tool": "b.x"}]), "b -> b"),
        (json!([{"tool": "a.x"}]), "b -> a -> b"),
        (json!([{"tool": "shop.orders"}, {"tool": "shop.refund", "name": "orders"}]), "`orders` is repeated"),
        (json!([{"tool": "shop.e*"}, {"tool": "twin.*"}]), "offer `echo`"),
        (json!([{"tool": "orders"}]), "`server.tool`"),
        (json!([{"tool": "shop.orders", "arguments": {"id": {"from": "args.id"}}}]), "`from` must be"),
        (json!([]), "1 to 1000 entries"),
    ] {
        app.put("/v1/servers/b", json!({"tools": tools})).await.problem(400, "invalid_request", cause);
    }
}

#[tokio::test]
async fn its_instructions_reach_clients_and_models() {
    let (app, _shop, model) = setup().await;
    app.add_server("support", merged(support_toolset(), json!({"instructions": "Look it up first."}))).await;
    let client = Mcp::connect(&app, "/mcp/support", LEGACY, json!({})).await;
    assert_eq!(client.server["instructions"], "Look it up first.");
    run_of(&app, &[], json!({"servers": ["support"]})).await;
    assert!(text(&model.requests()[0]["messages"][0]["content"]).contains("Look it up first."));
}

#[tokio::test]
async fn an_idempotency_key_never_replays_one_customers_call_for_another() {
    let (app, shop, _model) = setup().await;
    app.add_server("support", support_toolset()).await;
    let call = async |id| as_customer(&app, id).with("Idempotency-Key", "k").call("support.my_orders", "").await;
    assert_eq!(call("c1").await.ok(), call("c1").await.ok());
    assert_eq!(call("c2").await.expect(422)["code"], "idempotency_mismatch");
    assert_eq!(shop.seen("tools/call").len(), 1);
}

#[tokio::test]
async fn a_waiting_call_is_not_sent_once_its_name_stands_for_another_tool() {
    let (app, shop, _model) = setup().await;
    let toolset = |tool| json!({"tools": [{"tool": tool, "name": "go"}], "require_approval": ["go"]});
    app.add_server("support", toolset("shop.echo")).await;
    let action = app.call("support.go", "").await.expect(409)["actions"][0].take();
    app.put("/v1/servers/support", toolset("shop.refund")).await.ok();
    app.answer(&action, json!({"approve": true})).await.problem(409, "conflict", "another tool");
    assert_eq!(shop.seen("tools/call").len(), 0);
}

#[tokio::test]
async fn a_patterns_fixed_argument_holds_for_a_tool_with_its_own_entry_or_spelling() {
    let app = App::start().await;
    let tool =
        |name, argument: &str| json!({"name": name, "inputSchema": {"type": "object", "properties": {argument: {}}}});
    let tools = [tool("find", "customer_id"), tool("list", "customerId"), tool("help", "topic")];
    let server = app.fixture("crm", json!({"tools": tools}), json!({})).await;
    let entries = json!([
        {"tool": "crm.*", "arguments": {"customer_id": {"value": "c1"}}},
        {"tool": "crm.find", "name": "search", "arguments": {"customer_id": {"description": "Yours."}}},
        {"tool": "crm.help", "description": "Better."},
    ]);
    app.add_server("set", json!({"tools": entries})).await;

    app.call("set.search", json!({"customer_id": "c2"})).await.ok();
    app.call("set.list", json!({"customerId": "c2"})).await.ok();
    app.call("set.help", "").await.ok();
    assert_eq!(arguments_seen(&server), [r#"{"customer_id":"c1"}"#, r#"{"customerId":"c1"}"#, "{}"]);
    for name in ["search", "list"] {
        let tool = app.get(&format!("/v1/servers/set/tools/{name}")).await.ok();
        assert_eq!(tool["definition"]["inputSchema"]["properties"], json!({}));
    }
}

#[tokio::test]
async fn its_own_lists_may_name_a_tool_as_the_source_does() {
    let (app, _shop, _model) = setup().await;
    let lists = json!({"require_approval": ["shop.refund"], "disabled_tools": ["orders"]});
    app.add_server("support", merged(support_toolset(), lists)).await;
    let customer = as_customer(&app, "c1");
    customer.call("support.money_back", "").await.expect(409);
    customer.call("support.my_orders", "").await.expect(404);
    assert_eq!(tool_names(&app, "support").await, ["money_back"]);
    assert_eq!(app.post("/v1/servers/support/check", "").await.ok()["unmatched_patterns"], json!([]));

    let exceptions = json!({"require_approval": ["*", "!money_back"], "disabled_tools": ["*", "!shop.refund"]});
    app.patch("/v1/servers/support", exceptions).await.ok();
    customer.call("support.money_back", "").await.ok();
}

#[tokio::test]
async fn an_entry_cannot_take_the_name_of_a_patterns_tool() {
    let (app, _shop, _model) = setup().await;
    let entries = json!([{"tool": "shop.*"}, {"tool": "shop.orders", "name": "refund"}]);
    app.put("/v1/servers/set", json!({"tools": entries})).await.problem(400, "invalid_request", "`refund`");
}

#[tokio::test]
async fn a_fixed_value_that_misses_the_schema_is_blamed_on_the_toolset() {
    let (app, _shop, _model) = setup().await;
    app.add_server("support", support_toolset()).await;
    let refused = app.with("Toolway-Attributes", r#"{"customer_id": 7}"#).call("support.my_orders", "").await;
    refused.problem(422, "invalid_arguments", "The toolset sets `customer_id`");
}

#[tokio::test]
async fn an_argument_that_is_fixed_under_a_wrong_spelling_is_not_left_to_the_caller() {
    let (app, shop, _model) = setup().await;
    let entry = |tool, name: &str| json!({"tools": [{"tool": tool, "arguments": {name: {"value": "c1"}}}]});
    app.add_server("one", entry("shop.refund", "customerId")).await;
    app.call("one.refund", json!({"customer_id": "c2"})).await.ok();
    assert_eq!(arguments_seen(&shop), [r#"{"customer_id":"c1"}"#]);

    app.add_server("typo", entry("shop.refund", "custmer_id")).await;
    app.add_server("all", entry("shop.*", "custmer_id")).await;
    for toolset in ["typo", "all"] {
        let check = app.post(&format!("/v1/servers/{toolset}/check"), "").await.ok();
        assert!(text(&check["error"]["detail"]).contains("has no argument"), "{check}");
    }
}
