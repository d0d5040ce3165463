//! Tools that only an MCP App may call are hidden from models.

use toolway_tests::fixture::model::{call, say};

use super::*;

fn tool(name: &str, visibility: Value) -> Value {
    json!({"name": name, "description": "Refreshes.", "_meta": {"ui": {"visibility": visibility}}})
}

async fn with_app_tool(turns: impl Into<Vec<Say>>) -> (App, Fixture, Model) {
    let (app, server, model) = setup(turns).await;
    server.script.lock().unwrap().tools =
        vec![tool("secret", json!(["app"])), tool("secret_too", json!([])), tool("open", json!(["model", "app"]))];
    (app, server, model)
}

#[tokio::test]
async fn a_model_is_not_offered_one_and_cannot_call_it() {
    let (app, server, model) = with_app_tool([call(&[("s__secret", "{}")]), say("Done.")]).await;
    assert_eq!(statuses(&run(&app, json!({})).await), ["failed"]);
    let offered = model.requests()[0]["tools"].to_string();
    assert!(offered.contains("s__open") && !offered.contains("secret") && server.seen("tools/call").is_empty());
}

#[tokio::test]
async fn text_mode_does_not_describe_one() {
    let (app, _server, model) = with_app_tool([say("Done.")]).await;
    run(&app, json!({"mode": "text"})).await;
    let prompt = model.requests()[0]["messages"].to_string();
    assert!(prompt.contains("open") && !prompt.contains("secret"));
}

#[tokio::test]
async fn tool_search_neither_finds_nor_calls_one() {
    let calls = [("search_tools", r#"{"query": "refreshes"}"#), ("call_tool", r#"{"name": "s.secret"}"#)];
    let (app, server, model) = with_app_tool([call(&calls), say("Done.")]).await;
    assert_eq!(statuses(&run(&app, json!({"tool_search": true})).await), ["succeeded", "failed"]);
    let found = model.results().remove(0);
    assert!(found.contains("s.open") && !found.contains("secret") && server.seen("tools/call").is_empty());
}

#[tokio::test]
async fn a_conversation_drops_a_frozen_tool_that_has_become_one() {
    let (app, server, model) = with_app_tool([say("Done.")]).await;
    let first = run(&app, json!({})).await;
    server.script.lock().unwrap().tools = vec![tool("open", json!(["app"]))];
    app.delete("/v1/sessions").await.expect(204);
    run(&app, json!({"previous_run": first["id"]})).await;
    let offered: Vec<_> = model.requests().iter().map(|it| it["tools"].to_string().contains("s__open")).collect();
    assert_eq!(offered, [true, false]);
}

#[tokio::test]
async fn an_mcp_client_gets_one_only_if_it_has_declared_the_extension() {
    let (app, _server, _model) = with_app_tool([say("Done.")]).await;
    let apps = json!({"extensions": {"io.modelcontextprotocol/ui": {"mimeTypes": ["text/html;profile=mcp-app"]}}});
    for (path, name) in [("/mcp", "s__secret"), ("/mcp/s", "secret")] {
        for client in Mcp::both(&app, path, json!({})).await {
            assert!(non_empty(client.list("tools", "name").await).all(|listed| listed != name));
            client.call(name, json!({})).await.error(-32602, "no tool");
        }
        for client in Mcp::both(&app, path, apps.clone()).await {
            assert!(client.list("tools", "name").await.contains(&name.to_owned()));
            assert_eq!(client.call(name, json!({"a": 1})).await.result()["structuredContent"], json!({"a": 1}));
        }
    }
}

#[tokio::test]
async fn an_api_node_asks_the_worker_before_an_mcp_client_calls_one() {
    let fleet = Fleet::start(1, 1, &[]).await;
    let _server = fleet.fixture("s", json!({"tools": [tool("secret", json!(["app"]))]}), json!({})).await;
    for client in Mcp::both(&fleet, "/mcp", json!({})).await {
        client.call("s__secret", json!({})).await.error(-32602, "no tool");
    }
}

#[tokio::test]
async fn a_backend_can_list_and_call_one() {
    let (app, _server, _model) = with_app_tool([say("Done.")]).await;
    assert!(app.column("/v1/tools", "name").await.contains(&json!("secret")));
    app.call("s.secret", "").await.ok();
}
