//! The shared set of tests on the TypeScript and Python SDKs, and two servers as beginners write them.

use super::*;
use crate::sdks::{exercise, exercise_both_eras};

#[tokio::test]
#[ignore = "needs TypeScript SDK 1.9.0; run tests/outside.sh"]
async fn typescript_1() {
    let app = App::start().await;
    let script = installed("node/typescript_1.js");
    let server = Program::start(&[&node(), &script, "shared", "PORT"]).await;
    exercise(&app, json!({"url": server.url("/sse")}), "sse", "2024-11-05").await;
    exercise(&app, json!({"command": node(), "args": [script, "shared"]}), "stdio", "2024-11-05").await;
}

#[tokio::test]
#[ignore = "needs TypeScript SDK 2; run tests/outside.sh"]
async fn typescript_2() {
    let app = App::start().await;
    let script = installed("node/typescript_2.js");
    let server = Program::start(&[&node(), &script, "PORT"]).await;
    let web = json!({"url": server.url("/mcp")});
    let child = json!({"command": node(), "args": [script]});
    exercise_both_eras(&app, web.clone(), "streamable_http").await;
    exercise_both_eras(&app, child.clone(), "stdio").await;

    for place in [web, merged(child.clone(), json!({"protocol_version": "2025-11-25"})), child] {
        app.operator().put("/v1/servers/s", merged(place, json!({"client_features": ["elicitation"]}))).await.ok();
        let waiting = app.call("s.ask", "").await.problem(409, "action_required", "");
        app.answer(&waiting["actions"][0], json!({"response": {"action": "accept", "content": {"name": "Ada"}}}))
            .await
            .ok();
        assert_eq!(app.ended(&waiting["call_id"]).await["result"]["content"][0]["text"], "Hello, Ada!");
    }
    // In the modern era this notice comes only through `subscriptions/listen`.
    let mut events = app.stream("GET", "/v1/events", "").await;
    events.find("server.connected").await;
    app.call("s.grow", "").await.ok();
    assert_eq!(events.find("notification").await["method"], "notifications/tools/list_changed");
}

#[tokio::test]
#[ignore = "needs FastMCP; run tests/outside.sh"]
async fn fastmcp() {
    let app = App::start().await;
    let python = installed("python/bin/python");
    let script = in_peers("fast_mcp.py");
    let server = Program::start(&[&python, path_of(&script), "http", "PORT"]).await;
    exercise_both_eras(&app, json!({"url": server.url("/mcp")}), "streamable_http").await;
    let server = Program::start(&[&python, path_of(&script), "sse", "PORT"]).await;
    exercise(&app, json!({"url": server.url("/sse")}), "sse", "2025-11-25").await;
    let child = json!({"command": python, "args": [script], "env": {"FASTMCP_CHECK_FOR_UPDATES": "off"}});
    exercise_both_eras(&app, child, "stdio").await;
}

#[tokio::test]
#[ignore = "needs TypeScript SDK 1.9.0; run tests/outside.sh"]
async fn a_calculator_with_a_misspelled_schema_and_a_server_of_only_resources() {
    let app = App::start().await;
    let script = installed("node/typescript_1.js");
    let calculator = Program::start(&[&node(), &script, "calculator", "PORT"]).await;
    let file = json!({"mcpServers": {"calculator": {"url": calculator.url("/sse")}, "cards": {"command": node(), "args": [script, "resources"]}}});
    app.operator().post("/v1/import", file).await.ok();

    let calculate =
        async |operation| app.call("calculator.calculate", json!({"operation": operation, "x": 1, "y": 2})).await;
    assert_eq!(calculate("add").await.said(), "3.00");
    calculate("divide").await.problem(422, "invalid_arguments", "devide");
    app.patch("/v1/servers/calculator", json!({"validate_arguments": false})).await.ok();
    assert_eq!(calculate("divide").await.said(), "0.50");

    assert_eq!(app.get("/v1/servers/cards/resources/content?uri=pupil://card").await.text(), "Number 7");
    app.get("/v1/servers/cards/resources/read?uri=pupil://none").await.problem(502, "upstream_error", "no such card");
    for (list, count) in [("tools", 1), ("resources", 1), ("resource-templates", 0), ("prompts", 0)] {
        let listed = app.get(&format!("/v1/{list}")).await.ok();
        assert_eq!((listed["data"].as_array().unwrap().len(), &listed["errors"]), (count, &json!([])), "{list}");
    }
}
