//! Nothing that a caller sends switches the check of its arguments off.

use toolway_tests::fixture::model::{self, Model};

use crate::support::*;

async fn setup(schema: Value) -> (App, Fixture) {
    let app = App::start().await;
    let server = app.fixture("s", json!({"tools": [{"name": "t", "inputSchema": schema}]}), json!({})).await;
    // The script cannot parse what a `Value` does not hold, so calls are answered here.
    server.intercept(|seen| {
        let id = toolway_mcp::RawJson::parse(seen.text.clone()).unwrap().get("id")?;
        let reply = format!(r#"{{"id":{id},"result":{}}}"#, seen.text);
        seen.text.contains("tools/call").then(|| axum::response::IntoResponse::into_response(reply))
    });
    (app, server)
}

fn short_text() -> Value {
    json!({"type": "object", "properties": {"text": {"type": "string", "maxLength": 5}, "n": {"maximum": 5}}})
}

/// Members that a plain JSON parser refuses or changes, or that are very many.
fn odd_members() -> [String; 5] {
    let many = format!(r#""x": [{}0]"#, "0,".repeat(600_000));
    let odd = [r#""x": 1e400"#, r#""x": "\ud83d""#, r#""\ud83d": 1"#, r#""x": 0.12345678901234567890123"#];
    [odd[0].into(), odd[1].into(), odd[2].into(), odd[3].into(), many]
}

#[tokio::test]
async fn an_odd_value_does_not_hide_a_wrong_one() {
    let (app, _server) = setup(short_text()).await;
    for odd in odd_members() {
        let reply = app.call("s.t", format!(r#"{{"text": "much too long", {odd}}}"#)).await;
        let problem = reply.problem(422, "invalid_arguments", "/text");
        assert_eq!(problem["dispatched"], false);
    }
}

#[tokio::test]
async fn an_odd_value_that_the_schema_leaves_free_arrives_unchanged() {
    let (app, _server) = setup(short_text()).await;
    for odd in odd_members() {
        let arguments = format!(r#"{{"text": "short", {odd}}}"#);
        assert!(app.call("s.t", &arguments).await.text().contains(&arguments), "{odd:.40}");
    }
}

#[tokio::test]
async fn a_value_that_cannot_be_checked_is_refused_with_the_cause() {
    let (app, _server) = setup(short_text()).await;
    for (arguments, cause) in [
        (r#"{"text": "\ud83d"}"#, "surrogate"),
        (r#"{"n": 1e400}"#, "too large"),
        (r#"{"n": 5.0000000000000000001}"#, "too precise"),
    ] {
        app.call("s.t", arguments).await.problem(422, "invalid_arguments", cause);
    }
}

#[tokio::test]
async fn arguments_that_make_the_check_run_out_of_time_are_refused() {
    let (app, _server) = setup(json!({"properties": {"a": {"pattern": r"^(?=a)(a*)*(a*)*\1b$"}}})).await;
    app.call("s.t", json!({"a": "a".repeat(100)})).await.problem(422, "invalid_arguments", "takes");
}

#[tokio::test]
async fn a_schema_that_does_not_compile_is_enforced_as_far_as_it_can_be() {
    let broken =
        json!({"required": null, "allOf": [{"$ref": "#/$defs/gone"}, {"properties": {"x": {"pattern": "("}}}]});
    let (app, _server) = setup(merged(short_text(), broken)).await;
    app.call("s.t", json!({"text": "much too long"})).await.problem(422, "invalid_arguments", "/text");
    app.call("s.t", json!({"text": "short", "x": "anything"})).await.ok();
}

#[tokio::test]
async fn an_answer_to_a_servers_question_is_checked_in_the_same_way() {
    let app = App::start().await;
    let _server = app.fixture("s", json!({}), json!({"client_features": ["elicitation"]})).await;
    let params = json!({"message": "Say it.", "requestedSchema": merged(short_text(), json!({"required": null}))});
    let question = json!({"requests": {"q": {"method": "elicitation/create", "params": params}}});
    let waiting = app.call("s.ask", question).await.problem(409, "action_required", "");
    let path = format!("/v1/actions/{}", text(&waiting["actions"][0]["id"]));
    let answer = r#"{"response": {"action": "accept", "content": {"text": "much too long", "x": 1e400}}}"#;
    app.post(&path, answer).await.problem(422, "invalid_arguments", "/text");
}

#[tokio::test]
async fn the_key_that_serde_json_reserves_is_refused_from_callers_models_and_servers() {
    const RESERVED: &str = r#"{"text": {"$serde_json::private::RawValue": "\"ok\""}}"#;
    let (app, server) = setup(short_text()).await;
    app.call("s.t", RESERVED).await.problem(400, "invalid_request", "is reserved");
    let settings = format!(r#"{{"metadata": {RESERVED}}}"#);
    app.patch("/v1/servers/s", settings).await.problem(400, "invalid_request", "is reserved");
    let escaped = r#"{"a": 1, "\u0024serde_json::private::RawValue": "1"}"#;
    app.call("s.t", escaped).await.problem(400, "invalid_request", "is reserved");

    server.intercept(|seen| {
        let reply = format!(r#"{{"id":{},"result":{{"structuredContent":{RESERVED}}}}}"#, seen.json["id"]);
        seen.text.contains("tools/call").then(|| axum::response::IntoResponse::into_response(reply))
    });
    let model = Model::scripted([model::call(&[("s__t", RESERVED), ("s__t", "{}")]), model::say("Done.")]).await;
    app.put("/v1/providers/p", model.provider()).await.expect(201);
    let run = app.post("/v1/runs", json!({"model": "p/m", "input": "Go."})).await.ok();
    assert_eq!(run["status"], "completed");
    assert!(non_empty(run["tool_calls"].as_array().unwrap()).all(|call| call["error"].is_object()), "{run}");
    assert_eq!(app.column("/v1/calls", "tool").await.len(), 2);
}

#[tokio::test]
async fn null_reaches_the_server_only_where_the_schema_is_nullable() {
    let properties = json!({"note": {"type": "string", "nullable": true}, "name": {"type": "string"}});
    let (app, _server) = setup(json!({"type": "object", "properties": properties})).await;
    assert_eq!(app.call("s.t", json!({"note": null})).await.ok()["params"]["arguments"], json!({"note": null}));
    app.call("s.t", json!({"name": null})).await.problem(422, "invalid_arguments", "/name");
}
