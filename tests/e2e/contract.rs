//! The OpenAPI description, and the form of errors.

pub mod awkward;
mod tools;

use std::{fs, path::Path};

use toolway_mcp::{Arguments, RawJson, Schema, Violation};

use crate::support::*;

/// Checks a reply against what the description says of it.
pub async fn assert_described(description: &Value, operation: &Value, reply: &Reply) {
    let response = operation["responses"]
        .get(reply.status.to_string())
        .or(operation["responses"].get("default").filter(|_| reply.status >= 400));
    let response = response.unwrap_or_else(|| panic!("{} does not declare {}", operation["operationId"], reply.status));
    if let Some(media_type) = reply.header("content-type").filter(|it| it.contains("json")) {
        assert_fits(description, &response["content"][media_type]["schema"], reply.text()).await;
    }
}

pub async fn assert_fits(description: &Value, schema: &Value, value: String) {
    assert_eq!(violations(description, schema, &value).await, [], "{value}");
}

async fn violations(description: &Value, schema: &Value, value: &str) -> Vec<Violation> {
    assert!(schema.is_object());
    let schema = json!({"allOf": [schema], "components": description["components"]});
    let schema = Schema::compile(RawJson::of(&schema)).await.unwrap();
    schema.violations(&Arguments::parse(value.to_owned()).unwrap()).await
}

/// Checks that each `$ref` names a component of the description itself.
fn assert_self_contained(description: &Value, part: &Value) {
    if let Some(reference) = part["$ref"].as_str() {
        let pointer = reference.strip_prefix('#').filter(|it| it.starts_with("/components/"));
        assert!(pointer.and_then(|it| description.pointer(it)).is_some(), "{reference} leads nowhere");
    }
    let members = part.as_object().into_iter().flat_map(|members| members.values());
    members.chain(part.as_array().into_iter().flatten()).for_each(|inner| assert_self_contained(description, inner));
}

#[tokio::test]
async fn the_committed_description_is_the_served_one() {
    let app = App::start().await;
    let served = Api::new(&app.node.url).get("/openapi.json").await;
    assert_eq!(served.ok()["openapi"], "3.1.0");
    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("../openapi/toolway.json");
    if std::env::var_os("UPDATE_OPENAPI").is_some() {
        fs::write(&file, &served.bytes).unwrap();
    }
    assert!(
        fs::read(file).unwrap() == served.bytes,
        "openapi/toolway.json is stale; run this test with UPDATE_OPENAPI=1"
    );
    let description = served.ok();
    assert_self_contained(&description, &description);
}

#[tokio::test]
async fn the_docs_page_loads_nothing_from_elsewhere() {
    let app = App::start().await;
    let anyone = Api::new(&app.node.url);
    let page = anyone.get("/docs").await.text();
    let assets: Vec<_> = page.split(['"']).filter(|word| word.ends_with(".js") || word.ends_with(".css")).collect();
    assert!(assets.len() >= 3 && !page.contains("//cdn") && !page.contains("https://"), "{page}");
    for asset in assets {
        anyone.get(&format!("/docs/{}", asset.trim_start_matches("./"))).await.expect(200);
    }
    let setup = anyone.get("/docs/swagger-initializer.js").await.text();
    assert!(setup.contains("/openapi.json") && setup.contains(r#""validatorUrl": "none""#), "{setup}");
}

#[tokio::test]
async fn every_error_is_a_problem_that_names_its_cause() {
    let app = App::start().await;
    app.add_server("demo", json!({"builtin": "demo"})).await;
    app.get("/v1/nothing").await.problem(404, "not_found", "/v1/nothing");
    app.get("/docs/nothing.js").await.problem(404, "not_found", "nothing.js");
    let wrong_method = app.delete("/v1/tools").await;
    wrong_method.problem(405, "method_not_allowed", "DELETE");
    assert!(wrong_method.header("allow").unwrap().contains("GET"));
    for (reply, cause) in [
        (app.get("/v1/servers/%FF").await, "UTF-8"),
        (app.get("/v1/calls/a%00b").await, "NUL"),
        (app.get("/v1/usage?since=-5000-01-01").await, "out of range"),
        (app.get("/v1/calls?limit=0").await, "limit"),
        (app.get("/v1/calls?limit=many").await, "limit"),
        (app.get("/v1/calls?colour=red").await, "colour"),
        (app.get("/v1/calls?status=done").await, "succeeded"),
        (app.get("/v1/tools?cursor=x").await, "cursor"),
        (app.get("/v1/servers/demo/resources/read").await, "uri"),
        (app.post("/v1/keys", "{\n  \"name\": \"a\",\n  oops\n}").await, "line 3 column 3"),
        (app.post("/v1/keys", "[]").await, "object"),
        (app.post("/v1/keys", json!({"nmae": "a"})).await, "nmae"),
        (app.post("/v1/keys", json!({"scopes": ["call", 5]})).await, "scopes[1]"),
        (app.put("/v1/servers/a%20b", json!({"builtin": "demo"})).await, "letters"),
        (app.call("demo.now", "{\n\"a\": tru}").await, "line 2 column 9"),
        (app.call("demo.now", "[1]").await, "object"),
        (app.call("demo.now", r#"{"a": {"b": 1, "b": 2}}"#).await, "duplicate key `b`"),
        (app.call("demo.now", format!(r#"{{"a": {}{}}}"#, "[".repeat(9999), "]".repeat(9999))).await, "127 deep"),
        (app.user("").call("demo.now", "").await, "Toolway-User"),
        (app.user(&"u".repeat(257)).call("demo.now", "").await, "Toolway-User"),
        (app.node.operator().get("/v1/servers").await, "Toolway-Tenant"),
    ] {
        reply.problem(400, "invalid_request", cause);
    }
}

#[tokio::test]
async fn a_body_is_taken_up_to_its_limit_and_refused_beyond() {
    let app = App::start().await;
    app.add_server("demo", json!({"builtin": "demo"})).await;
    let padded = |bytes: usize| format!("\u{feff}{{}}{}", " ".repeat(bytes - 5));
    app.post("/v1/keys", padded(1 << 20)).await.expect(201);
    app.post("/v1/keys", padded((1 << 20) + 1)).await.problem(413, "too_large", "1 MiB");
    app.call("demo.now", padded(8 << 20)).await.ok();
    app.call("demo.now", padded(20 << 20)).await.problem(413, "too_large", "8 MiB");
    let chunks = futures_util::stream::iter((0..40).map(|_| std::io::Result::Ok(vec![b' '; 1 << 16])));
    let undeclared = app.request("POST", "/v1/keys").body(reqwest::Body::wrap_stream(chunks)).send().await.unwrap();
    Reply::read(undeclared).await.problem(413, "too_large", "1 MiB");
}
