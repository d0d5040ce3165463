//! The console, in Chromium. Each test sets a stage for one of the journeys in `tests/peers/console`.

use toolway_tests::fixture::{
    model::{Model, Say, call, say},
    real,
};

use super::*;

/// Text that would run a script if the console ever treated it as HTML.
const MARKUP: &str = r#"<img src=x onerror="document.title='broken'"><b>bold</b><script>alert(1)</script>"#;

async fn walk(journey: &str, app: &App, stage: Value) {
    let own = json!({"url": app.node.url, "key": app.token(), "operator": ADMIN_TOKEN, "markup": MARKUP});
    browse(journey, merged(own, stage)).await;
}

#[tokio::test]
#[ignore = "needs Chromium; run tests/outside.sh"]
async fn servers_are_added_imported_diagnosed_signed_in_to_and_pinned() {
    let templates = file_with(
        "[templates.notes]\ncommand = 'true'\nvariables = { FOLDER = {}, HOST = { optional = true }, TOKEN = { per_user = true } }",
    );
    let app = App::with(&[("TOOLWAY_TEMPLATES", path_of(&templates))]).await;
    let real = real::serve_http().await;
    let authority = Authority::start().await;
    let closed = refusing_port();
    let protected = authority.protected_server().await;
    let tool = |description| json!([{"name": "send", "description": description, "inputSchema": {"type": "object"}}]);
    let before = Fixture::start(json!({"tools": tool("Sends a mail.")})).await;
    let after = Fixture::start(json!({"tools": tool(MARKUP)})).await;
    let stage = json!({"real": real.url("/mcp"), "closed": format!("http://{}/mcp", closed.1),
        "protected": protected.url(), "before": before.url(), "after": after.url()});
    walk("servers", &app, stage).await;
    assert_eq!(app.user("zoë").call("private.whoami", "").await.said(), "zoes-account");
    let kept = app.get("/v1/servers/real").await.ok();
    assert_eq!(pick(&kept, "require_approval secrets metadata"), json!([["fail"], ["auth.token"], {"team": "a"}]));
}

#[tokio::test]
#[ignore = "needs Chromium; run tests/outside.sh"]
async fn tools_resources_and_prompts_are_found_among_5000_and_used() {
    let app = App::start().await;
    let real = real::serve_http().await;
    let address =
        json!({"type": "object", "properties": {"city": {"type": "string"}, "next": {"$ref": "#/$defs/address"}}});
    let order = json!({"type": "object", "$defs": {"address": address}, "required": ["id"], "properties": {
        "id": {"type": "integer", "description": MARKUP}, "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "size": {"enum": ["S", "M", 3]}, "gift": {"type": "boolean"}, "count": {"type": "integer", "maximum": 9},
        "tags": {"type": "array", "items": {"type": "string"}}, "to": {"$ref": "#/$defs/address"}, "extra": {}}});
    let numbered = |number| {
        let about = format!("Looks up record {number} of the warehouse, and gives all of its fields and its history.");
        json!({"name": format!("record_{number}"), "description": about, "inputSchema": order})
    };
    let row = json!({"properties": {"name": {"type": "string"}, "notes": {"type": "array", "items": {}}}, "required": ["notes"]});
    let convert = json!({"type": "object", "$defs": {"Unit": {"title": "Unit", "enum": ["m", "ft"]}}, "required": ["from", "to", "due"],
        "properties": {"from": {"$ref": "#/$defs/Unit"}, "to": {"$ref": "#/$defs/Unit"}, "due": {"type": ["string", "null"]},
        "state": {"enum": ["", "open"]}, "rows": {"type": "array", "items": row}}});
    let special = [
        json!({"name": "convert", "inputSchema": convert}),
        json!({"name": "order", "description": MARKUP, "inputSchema": order}),
        json!({"name": MARKUP, "description": "oddly named", "inputSchema": {"type": "object", "properties": 7}}),
    ];
    let tools: Value = (0..5000).map(numbered).chain(special).collect();
    let _shop = app
        .fixture("shop", json!({"tools": tools, "ttl_ms": 600_000}), json!({"client_features": ["elicitation"]}))
        .await;
    app.add_server("real", json!({"url": real.url("/mcp")})).await;
    app.add_server("demo", json!({"builtin": "demo"})).await;
    // A list across servers leaves out one that is slow to start.
    for server in ["shop", "real"] {
        app.get(&format!("/v1/servers/{server}/tools")).await.ok();
    }
    walk("catalog", &app, json!({})).await;
}

#[tokio::test]
#[ignore = "needs Chromium; run tests/outside.sh"]
async fn a_chat_streams_waits_for_approvals_and_shows_in_the_log_and_the_charts() {
    let app = App::start().await;
    let multiply = call(&[("demo__calculate", r#"{"operation":"multiply","x":6,"y":7}"#), ("demo__now", "{}")]);
    let divide = call(&[("demo__calculate", r#"{"operation":"divide","x":42,"y":0}"#)]);
    let turns = [
        Say { text: "I will work that out, and look at the clock.".into(), ..multiply },
        say("6 times 7 is 42, as of just now."),
        divide,
        say("That has no answer: nothing can be divided by zero."),
        say(MARKUP),
    ];
    let model = Model::scripted(turns).await;
    app.add_server("demo", json!({"builtin": "demo"})).await;
    app.add_server("guarded", json!({"builtin": "demo", "require_approval": ["*"]})).await;
    walk("runs", &app, json!({"provider": model.provider()})).await;
}

#[tokio::test]
#[ignore = "needs Chromium; run tests/outside.sh"]
async fn the_operator_makes_a_tenant_and_a_key_that_signs_in_until_it_is_revoked() {
    let app = App::start().await;
    walk("access", &app, json!({})).await;
    assert_eq!(app.node.operator().column("/v1/tenants", "name").await, ["acme"]);
}

#[tokio::test]
#[ignore = "needs Chromium; run tests/outside.sh"]
async fn an_end_user_gives_a_waiting_run_their_token_and_cannot_approve() {
    let app = App::start().await;
    let model = Model::scripted([call(&[("own__echo", "{}")])]).await;
    let settings = json!({"auth": {"type": "bearer", "per_user": true}, "require_approval": ["*"]});
    let _server = app.fixture("own", json!({}), settings).await;
    let alice = app.new_token(json!({"user": "alice"})).await;
    app.put("/v1/providers/p", model.provider()).await.expect(201);
    alice.post("/v1/runs", json!({"model": "p/m", "input": "Go.", "servers": ["own"]})).await.ok();
    walk("user", &app, json!({"token": alice.token()})).await;
}

#[tokio::test]
#[ignore = "needs Chromium; run tests/outside.sh"]
async fn an_openapi_service_is_added_and_edited() {
    let app = App::start().await;
    let description = json!({"openapi": "3.1.0", "paths": {"/a": {"get": {}, "trace": {}}}});
    let rest = toolway_tests::fixture::rest::Rest::start(&description).await;
    app.add_server("inline", json!({"openapi": description, "url": rest.served.url("")})).await;
    walk("openapi", &app, json!({"description": rest.description_url()})).await;
    assert_eq!(app.column("/v1/servers/shop/tools", "name").await, ["get_a"]);
}
