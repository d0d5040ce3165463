//! MCP Apps. `runs/app_tools.rs` has the tools that are kept from models.

use axum::{Json, http::StatusCode, response::IntoResponse};

use super::*;

const EXTENSION: &str = "io.modelcontextprotocol/ui";
const VIEW: &str = "ui://widget/view.html";

fn host() -> Value {
    json!({"extensions": {EXTENSION: {"mimeTypes": ["text/html;profile=mcp-app"]}}})
}

/// A server whose tool `show` has an app, which it lists as no resource. The app calls `own_tool`.
fn script(revision: &str, own_tool: &str) -> Value {
    let tools = json!([
        {"name": "show", "_meta": {"ui": {"resourceUri": VIEW}, "ui/resourceUri": VIEW}},
        {"name": own_tool, "_meta": {"ui": {"visibility": ["app"]}}},
        {"name": "think", "_meta": {"ui": {"visibility": ["model"]}}},
    ]);
    let view = json!({"contents": [{"uri": VIEW, "mimeType": "text/html;profile=mcp-app", "text": own_tool}]});
    json!({"revision": revision, "tools": tools, "results": {"resources/read": view}})
}

/// What the server had been told of the extension when it got its last call.
fn heard(server: &Fixture) -> Value {
    let call = server.seen("tools/call").pop().unwrap();
    let capabilities = match call.session.strip_prefix('s') {
        Some(number) => {
            server.seen("initialize")[number.parse::<usize>().unwrap()].json["params"]["capabilities"].clone()
        }
        None => call.json["params"]["_meta"]["io.modelcontextprotocol/clientCapabilities"].clone(),
    };
    capabilities["extensions"][EXTENSION].clone()
}

#[tokio::test]
async fn a_server_hears_of_the_extension_only_from_clients_that_declare_it() {
    let fleet = Fleet::start(2, 1, &[]).await;
    for (name, revision) in [("old", LEGACY), ("new", MODERN)] {
        let server = fleet.fixture(name, script(revision, "refresh"), json!({})).await;
        for (path, tool) in [("/mcp".to_owned(), format!("{name}__show")), (format!("/mcp/{name}"), "show".to_owned())]
        {
            for capabilities in [host(), json!({})] {
                for client in Mcp::both(&fleet, &path, capabilities.clone()).await {
                    client.by(&fleet.on(1)).call(&tool, json!({})).await.result();
                    assert_eq!(heard(&server), capabilities["extensions"][EXTENSION], "{} at {path}", client.revision);
                }
            }
        }
        fleet.set("PATCH", &format!("/v1/servers/{name}"), json!({"disabled": true})).await;
    }
}

#[tokio::test]
async fn a_call_that_was_approved_runs_where_the_extension_is_known() {
    let app = App::start().await;
    let server = app.fixture("s", script(LEGACY, "refresh"), json!({"require_approval": ["refresh"]})).await;
    let client = Mcp::connect(&app, "/mcp", LEGACY, merged(host(), able())).await;
    client.call_answering("refresh", json!({}), json!({"action": "accept"})).await.result();
    assert_eq!(heard(&server), host()["extensions"][EXTENSION]);
}

#[tokio::test]
async fn a_pinned_server_is_not_told_of_it() {
    let app = App::start().await;
    let server = app.fixture("s", script(LEGACY, "refresh"), json!({})).await;
    app.put("/v1/servers/s/pin", "").await.expect(201);
    Mcp::connect(&app, "/mcp", LEGACY, host()).await.call("refresh", json!({})).await.result();
    assert_eq!(heard(&server), Value::Null);
}

#[tokio::test]
async fn an_app_works_by_its_servers_own_names_beside_other_servers() {
    let app = App::start().await;
    let (_port, nowhere) = refusing_port();
    let server = app.fixture("s", script(LEGACY, "refresh"), json!({})).await;
    let _without_app = app.fixture("plain", json!({"tools": [{"name": "refresh"}]}), json!({})).await;
    app.add_server("down", json!({"url": format!("http://{nowhere}/mcp")})).await;
    for path in ["/mcp", "/mcp/s"] {
        for client in Mcp::both(&app, path, host()).await {
            let view = client.request("resources/read", json!({"uri": VIEW})).await;
            assert_eq!(pick(&view.result()["contents"][0], "uri text"), json!([VIEW, "refresh"]));
            client.call("refresh", json!({})).await.result();
        }
    }
    assert_eq!(server.seen("tools/call").len(), 4);
}

#[tokio::test]
async fn an_own_name_reaches_only_what_an_app_of_that_caller_may_call() {
    let app = App::start().await;
    let server = app.fixture("s", script(LEGACY, "refresh"), json!({})).await;
    let narrow = app.new_key(json!({"allowed_tools": ["s.show"]})).await;
    for (api, capabilities, tool) in
        [(&app.api, host(), "think"), (&app.api, json!({}), "show"), (&narrow, host(), "refresh")]
    {
        Mcp::connect(api, "/mcp", MODERN, capabilities)
            .await
            .call(tool, json!({}))
            .await
            .error(-32602, "there is no tool");
    }
    assert!(server.seen("tools/call").is_empty());
}

#[tokio::test]
async fn two_apps_with_one_uri_each_get_their_own_view() {
    let app = App::start().await;
    let _a = app.fixture("a", script(LEGACY, "of_a"), json!({})).await;
    let _b = app.fixture("b", script(MODERN, "of_b"), json!({})).await;
    let client = Mcp::connect(&app, "/mcp", LEGACY, host()).await;
    let tools = client.request("tools/list", json!({})).await.result()["tools"].clone();
    for server in ["a", "b"] {
        let meta =
            &tools.as_array().unwrap().iter().find(|it| it["name"] == format!("{server}__show")).unwrap()["_meta"];
        let uri = &meta["ui"]["resourceUri"];
        assert!(text(uri).starts_with("ui://") && *uri == meta["ui/resourceUri"], "{meta}");
        let view = client.request("resources/read", json!({"uri": uri})).await;
        assert_eq!(pick(&view.result()["contents"][0], "uri text"), json!([uri, format!("of_{server}")]));
    }
}

#[tokio::test]
async fn a_name_that_two_apps_have_is_refused_even_while_one_is_down() {
    let app = App::start().await;
    let script = merged(script(MODERN, "save"), json!({"ttl_ms": 0}));
    let servers = [app.fixture("a", script.clone(), json!({})).await, app.fixture("b", script, json!({})).await];
    let client = Mcp::connect(&app, "/mcp", MODERN, host()).await;
    client.call("save", json!({})).await.error(-32602, "`a` and `b` both have");
    servers[0].intercept(|_| Some((StatusCode::BAD_GATEWAY, Json(json!({}))).into_response()));
    client.call("save", json!({})).await.error(-32602, "`a` and `b` both have");
    assert!(servers[1].seen("tools/call").is_empty());
}
