//! Rules that redact what a server sends. The crate's own tests have the forms that a value can take.

use base64::{Engine, engine::general_purpose::STANDARD};
use toolway_tests::fixture::scripted::notification;

use super::*;
use crate::serving::notice;

/// It has the length and the first digit of a card's number, but fails the Luhn check.
const ORDER: &str = "4111111111111112";

async fn setup_redaction() -> (App, Fixture, Model) {
    let (app, shop, model) = setup().await;
    let rule =
        json!({"tools": ["*"], "effect": "redact", "detect": ["card_number", "email"], "patterns": ["ACME-[0-9]{8}"]});
    add_rule(&app, "private", rule).await;
    (app, shop, model)
}

fn answer_with(server: &Fixture, method: &str, result: Value) {
    server.script.lock().unwrap().results.insert(method.into(), result);
}

/// A result that has `value` in each place where a result can have one.
fn result_with(value: &str) -> Value {
    let sentence = format!("Order {ORDER} went to {value}.");
    let nested = json!({"rows": [{"note": json!({"to": value}).to_string()}]});
    json!({
        "content": [
            {"type": "text", "text": sentence},
            {"type": "text", "text": nested.to_string()},
            {"type": "resource", "resource": {"uri": "note://1", "text": sentence}},
            {"type": "resource", "resource": {"uri": "note://2", "mimeType": "text/csv", "blob": STANDARD.encode(&sentence)}},
            {"type": "resource_link", "uri": "note://3", "name": value},
        ],
        "structuredContent": {"nested": nested, "by_key": {value: 1}},
        "_meta": {"note": value},
    })
}

#[tokio::test]
async fn a_value_is_redacted_everywhere_in_a_result() {
    let (app, shop, _model) = setup_redaction().await;
    for value in [CARD, "5555555555554444", "ann@example.com", "ACME-12345678"] {
        answer_with(&shop, "tools/call", result_with(value));
        assert_eq!(app.call("shop.echo", "").await.ok(), result_with("[redacted]"), "{value}");
    }
}

#[tokio::test]
async fn what_does_not_match_arrives_byte_for_byte() {
    let (app, _shop, _model) = setup_redaction().await;
    let result = |card: &str| {
        format!(r#"{{ "content" : [],"structuredContent":{{"a":"caf\u00e9 \/ {ORDER}", "n":1.10E+2,"card":{card}}}}}"#)
    };
    for (sent, received) in [(ORDER, ORDER), ("4111111111111111", r#""[redacted]""#)] {
        assert_eq!(app.call("shop.raw", json!({"result": result(sent)})).await.text(), result(received));
    }
}

#[tokio::test]
async fn nothing_that_is_stored_or_sent_on_has_the_value() {
    let (app, shop, model) = setup_redaction().await;
    app.change_tenant(json!({"log_payloads": "all"})).await;
    let webhook = app.webhook().await;
    let mut told = Vec::new();
    for is_error in [false, true] {
        answer_with(&shop, "tools/call", merged(result_with(CARD), json!({"isError": is_error})));
        told.extend(in_every_way(&app, &model, "shop.echo", "{}").await.map(|(_, told)| told));
    }
    until("all calls are logged", async || app.column("/v1/calls", "id").await.len() == 2 * WAYS).await;
    told.extend(app.column("/v1/calls", "result").await.iter().map(Value::to_string));
    for text in told {
        assert!(text.contains("[redacted]") && !text.contains(CARD), "{text}");
    }

    app.all_delivered().await;
    let mut everything: Vec<_> = non_empty(webhook.deliveries()).map(|delivery| delivery.text).collect();
    everything.extend([app.get("/v1/calls").await.text(), json!(model.requests()).to_string(), app.node.log()]);
    for run in non_empty(app.column("/v1/runs", "id").await) {
        everything.push(app.get(&format!("/v1/runs/{}/events", text(&run))).await.text());
    }
    assert!(!everything.concat().contains(CARD));
}

#[tokio::test]
async fn a_servers_error_is_redacted() {
    use axum::{Json, response::IntoResponse};

    let (app, shop, model) = setup_redaction().await;
    shop.intercept(|seen| {
        let error = json!({"code": -32000, "message": format!("{CARD} was declined"), "data": {"card": CARD}});
        seen.is_call().then(|| Json(json!({"jsonrpc": "2.0", "id": seen.json["id"], "error": error})).into_response())
    });
    for (way, told) in in_every_way(&app, &model, "shop.echo", "{}").await {
        assert!(told.contains("[redacted] was declined") && !told.contains(CARD), "{way}: {told}");
    }
}

#[tokio::test]
async fn progress_and_log_lines_of_a_call_are_redacted() {
    let (app, shop, _model) = setup_redaction().await;
    shop.intercept(|seen| {
        let token = &seen.json["params"]["_meta"]["progressToken"];
        let messages = [
            notification("notifications/progress", &json!({"progressToken": token, "progress": 1, "message": CARD})),
            notification("notifications/message", &json!({"level": "info", "data": {"card": CARD}})),
            json!({"jsonrpc": "2.0", "id": seen.json["id"], "result": {"content": []}}).to_string(),
        ];
        let events = futures_util::stream::iter(messages.map(|message| format!("data: {message}\n\n")));
        seen.is_call().then(|| toolway_tests::fixture::http::event_stream(events))
    });
    let mut events = app.stream_call("shop.echo", "").await;
    assert_eq!(events.find("progress").await["message"], "[redacted]");
    assert_eq!(events.find("log").await["data"]["card"], "[redacted]");

    let client = Mcp::connect(&app, "/mcp/shop", MODERN, json!({})).await;
    let talk = client.request("tools/call", json!({"name": "echo", "_meta": {"progressToken": 1}})).await;
    assert_eq!(talk.notifications[0]["params"]["message"], "[redacted]");
}

#[tokio::test]
async fn a_log_line_outside_a_call_is_redacted() {
    let (app, _shop, _model) = setup_redaction().await;
    let mut events = app.stream("GET", "/v1/events", "").await;
    events.find("server.connected").await;
    let line = notice("message", json!({"level": "info", "data": CARD}));
    let repeating = until("it is heard", async || app.call("shop.notify", &line).await.status != 200);
    tokio::select! {
        heard = events.find("notification") => assert_eq!(heard["params"]["data"], "[redacted]"),
        () = repeating => panic!("the server did not send it"),
    }
}

#[tokio::test]
async fn resources_and_prompts_are_redacted() {
    let (app, shop, _model) = setup_redaction().await;
    let read =
        |value| json!({"contents": [{"uri": "note://1", "mimeType": "text/plain", "blob": STANDARD.encode(value)}]});
    let prompt = |value| json!({"messages": [{"role": "user", "content": {"type": "text", "text": value}}]});
    let capabilities = json!({"tools": {}, "resources": {}, "prompts": {}});
    let about =
        json!({"protocolVersion": LEGACY, "capabilities": capabilities, "serverInfo": {"name": "s", "version": "1"}});
    answer_with(&shop, "initialize", about);
    answer_with(&shop, "resources/read", read(CARD));
    answer_with(&shop, "prompts/get", prompt(CARD));

    assert_eq!(app.get("/v1/servers/shop/resources/read?uri=note://1").await.ok(), read("[redacted]"));
    assert_eq!(app.get("/v1/servers/shop/resources/content?uri=note://1").await.text(), "[redacted]");
    assert_eq!(app.post("/v1/servers/shop/prompts/p", "").await.ok(), prompt("[redacted]"));
    let client = Mcp::connect(&app, "/mcp/shop", LEGACY, json!({})).await;
    assert_eq!(client.request("resources/read", json!({"uri": "note://1"})).await.result(), &read("[redacted]"));
    assert_eq!(client.request("prompts/get", json!({"name": "p"})).await.result(), &prompt("[redacted]"));
}

#[tokio::test]
async fn a_rule_redacts_only_the_calls_that_it_matches() {
    let (app, _shop, _model) = setup().await;
    let rule =
        json!({"tools": ["shop.echo"], "when": "!attributes.staff", "effect": "redact", "detect": ["card_number"]});
    add_rule(&app, "cards", rule).await;
    let staff = app.with("Toolway-Attributes", r#"{"staff": true}"#);
    for (api, tool, shown) in
        [(&app.api, "shop.echo", "[redacted]"), (&app, "shop.refund", CARD), (&staff, "shop.echo", CARD)]
    {
        assert_eq!(api.call(tool, json!({"card": CARD})).await.ok()["structuredContent"]["card"], shown);
    }
}

#[tokio::test]
async fn a_long_result_is_redacted_to_its_end() {
    let (app, shop, _model) = setup_redaction().await;
    let result =
        |value| json!({"content": [{"type": "text", "text": format!("{} {value} ", "x".repeat(1000)).repeat(2000)}]});
    answer_with(&shop, "tools/call", result(CARD));
    assert!(app.call("shop.echo", "").await.ok() == result("[redacted]"));
}

#[tokio::test]
async fn a_list_of_resources_is_redacted() {
    let app = App::start().await;
    app.add_server("demo", json!({"builtin": "demo"})).await;
    let mcp = Mcp::connect(&app, "/mcp/demo", MODERN, json!({})).await;
    let lists = async || {
        [
            app.get("/v1/servers/demo/resources").await.text(),
            mcp.request("resources/list", json!({})).await.result().to_string(),
        ]
    };
    assert!(lists().await.iter().all(|list| list.contains("demo://welcome")));
    add_rule(&app, "r", json!({"tools": ["demo.*"], "effect": "redact", "patterns": ["(?i)welcome"]})).await;
    for list in lists().await {
        assert!(list.contains("demo://[redacted]") && !list.contains("welcome"), "{list}");
    }
}
