//! A malformed item in a server's list does not affect the other items. `outside/clients.rs` tries the same server with
//! the official clients.

use axum::response::IntoResponse;
use toolway_mcp::RawJson;

use super::*;

fn cases(key: &str) -> RawJson {
    let deep = format!("{}{{}}{}", r#"{"items":"#.repeat(300), "}".repeat(300));
    RawJson::parse(include_str!("odd.json").replace(r#""DEEP""#, &deep)).unwrap().get(key).unwrap()
}

/// All of the server's tools. `output_N` has an odd `outputSchema`, and `result_N` gives an odd result.
pub fn tools() -> Vec<RawJson> {
    let named = |name: String| RawJson::of(&json!({"name": name, "inputSchema": {"type": "object"}}));
    let outputs = cases("output_schemas").items().into_iter().enumerate();
    let outputs = outputs.map(|(n, schema)| named(format!("output_{n}")).with("outputSchema", Some(schema)));
    let results = (0..cases("results").items().len()).map(|n| named(format!("result_{n}")));
    cases("well_formed").items().into_iter().chain(cases("tools").items()).chain(outputs).chain(results).collect()
}

/// Registers the server as `odd`.
pub async fn start(app: &App) -> Fixture {
    let server = app.fixture("odd", json!({}), json!({"validate_arguments": false})).await;
    let tools = RawJson::array(tools());
    let results = cases("results").items();
    server.intercept(move |seen| {
        let list = |key| RawJson::from_iter([(key, cases(key))]);
        let result = match seen.method() {
            "tools/list" => RawJson::from_iter([("tools", tools.clone())]),
            "resources/list" => list("resources"),
            "resources/templates/list" => list("resourceTemplates"),
            "prompts/list" => list("prompts"),
            "initialize" | "resources/read" | "prompts/get" => cases(seen.method()),
            "tools/call" => match text(&seen.json["params"]["name"]).strip_prefix("result_") {
                Some(number) => results[number.parse::<usize>().unwrap()].clone(),
                None => RawJson::of(&json!({"content": [], "structuredContent": {}})),
            },
            "notifications/initialized" | "logging/setLevel" => RawJson::empty_object(),
            _ => return None,
        };
        let reply = format!(r#"{{"jsonrpc": "2.0", "id": {}, "result": {result}}}"#, seen.json["id"]);
        Some(([("content-type", "application/json")], reply).into_response())
    });
    server
}

async fn setup() -> (App, Fixture, [Mcp; 2]) {
    let app = App::start().await;
    let server = start(&app).await;
    let clients = Mcp::both(&app, "/mcp/odd", json!({})).await;
    (app, server, clients)
}

#[tokio::test]
async fn a_well_formed_definition_passes_byte_for_byte() {
    let (_app, _server, clients) = setup().await;
    for client in clients {
        let listed = client.post(&client.message("tools/list", json!({}))).await.whole().text();
        for tool in non_empty(cases("well_formed").items()) {
            assert!(listed.contains(tool.as_str()), "{tool}");
        }
    }
}

#[tokio::test]
async fn an_odd_tool_loses_only_its_odd_parts() {
    let (_app, _server, clients) = setup().await;
    for client in clients {
        let listed = client.request("tools/list", json!({})).await.result()["tools"].as_array().unwrap().clone();
        assert_eq!(listed.len(), tools().len());
        let tool = |name: &str| listed.iter().find(|tool| tool["name"] == name).unwrap();
        assert_eq!(tool("nulls"), &json!({"name": "nulls", "inputSchema": {"type": "object"}}));
        assert_eq!(
            tool("required_null")["inputSchema"],
            json!({"type": "object", "properties": {"a": {"type": "string"}}})
        );
        assert_eq!(tool("odd_hints")["annotations"], json!({"readOnlyHint": true}));
        assert_eq!(tool("cut_emoji")["description"], "Smile \u{fffd}");
        for tool in non_empty(listed.iter().filter(|tool| text(&tool["name"]).starts_with("output_"))) {
            assert!(tool.get("outputSchema").is_none(), "{tool}");
        }
    }
}

#[tokio::test]
async fn an_odd_result_keeps_its_data() {
    let (_app, _server, clients) = setup().await;
    for client in clients {
        for number in non_empty(0..cases("results").items().len()) {
            let result = client.call(&format!("result_{number}"), json!({})).await.result().clone();
            assert!(result["content"].is_array() && result.to_string().contains("data"), "{result}");
        }
    }
}

#[tokio::test]
async fn a_resource_whose_uri_is_none_is_listed_under_one_that_reads_it() {
    let (app, server, _) = setup().await;
    let client = Mcp::connect(&app, "/mcp", LEGACY, json!({})).await;
    let uris = client.list("resources", "uri").await;
    assert_eq!(uris, ["note://a", "note://nameless", "note://nulls", "note://odd", "toolway://odd/read me.txt"]);
    client.request("resources/read", json!({"uri": uris[4]})).await.result();
    assert_eq!(server.seen("resources/read")[0].json["params"]["uri"], "read me.txt");
}

#[tokio::test]
async fn a_malformed_error_reaches_the_client_as_an_error() {
    let (_app, server, clients) = setup().await;
    clients[0].list("tools", "name").await;
    server.intercept(|seen| Some(axum::Json(json!({"id": seen.json["id"], "error": "out of paper"})).into_response()));
    for client in clients {
        client.call("bare", json!({})).await.error(-32603, "out of paper");
    }
}

#[tokio::test]
async fn rest_lists_an_odd_definition_as_it_was_written() {
    let (app, _server, _) = setup().await;
    let listed = app.get("/v1/servers/odd/tools?limit=1000").await.text();
    assert!(tools().iter().all(|tool| listed.contains(tool.as_str())));
}

#[tokio::test]
async fn odd_tools_change_no_other_operation_of_the_openapi_description() {
    let app = App::start().await;
    app.add_server("demo", json!({"builtin": "demo"})).await;
    let alone = app.get("/v1/tools/openapi.json").await.ok();
    let _server = start(&app).await;
    let beside = app.get("/v1/tools/openapi.json").await.ok();
    for part in ["/paths", "/components/schemas"] {
        for (name, value) in non_empty(alone.pointer(part).unwrap().as_object().unwrap()) {
            assert_eq!(&beside.pointer(part).unwrap()[name], value, "{name}");
        }
    }
    let count = |description: &Value| description["paths"].as_object().unwrap().len();
    assert_eq!(count(&beside), count(&alone) + tools().len());
}

#[tokio::test]
async fn a_value_that_json_forbids_costs_no_tool() {
    let app = App::start().await;
    let server = app.fixture("s", json!({}), json!({})).await;
    server.intercept(|seen| {
        let start = format!("\u{feff}{{\"jsonrpc\": \"2.0\", \"id\": {}, \"result\": ", seen.json["id"]);
        let list = b"{\"tools\": [{\"name\": \"count\", \"description\": \"caf\xe9\", \"inputSchema\": {\"maximum\": Infinity}}]}}";
        let reply = ([("content-type", "application/json")], [start.as_bytes(), list].concat());
        (seen.method() == "tools/list").then(|| reply.into_response())
    });
    assert_eq!(app.call("s.count", "").await.said(), "1");
}
