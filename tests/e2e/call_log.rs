//! What the log keeps of a call.

use toolway_tests::fixture::model::{self, Model};

use crate::support::*;

/// Arguments that make the scripted tool `raw` fail with this reason.
fn failing(reason: &str) -> Value {
    json!({"result": json!({"content": [{"type": "text", "text": reason}], "isError": true}).to_string()})
}

async fn logged(app: &App, reply: Reply) -> Value {
    app.ended(&reply.header("toolway-call-id").unwrap().into()).await
}

#[tokio::test]
async fn a_result_with_is_error_leaves_its_text_in_the_log() {
    let app = App::start().await;
    let _server = app.fixture("s", json!({}), json!({})).await;
    for api in [app.api.clone(), app.with("Idempotency-Key", "k")] {
        let call = logged(&app, api.call("s.raw", failing("no such order")).await).await;
        assert_eq!(call["status"], "failed");
        assert_eq!(pick(&call["error"], "code detail dispatched"), json!(["tool_error", "no such order", true]));
    }
    let long = logged(&app, app.call("s.raw", failing(&"é".repeat(5000))).await).await;
    assert_eq!(long["error"]["detail"], "é".repeat(1024));
}

#[tokio::test]
async fn log_payloads_chooses_the_plain_calls_that_keep_theirs() {
    let app = App::start().await;
    let _server = app.fixture("s", json!({}), json!({})).await;
    for (setting, expected) in [(None, [false, false]), (Some("failed"), [false, true]), (Some("all"), [true, true])] {
        app.change_tenant(json!({"log_payloads": setting})).await;
        for ((tool, arguments), is_kept) in [("s.echo", json!({"a": 1})), ("s.raw", failing("no"))].iter().zip(expected)
        {
            let reply = app.call(tool, arguments).await;
            let payloads = if is_kept { json!([arguments, reply.ok()]) } else { json!([null, null]) };
            assert_eq!(pick(&logged(&app, reply).await, "arguments result"), payloads, "{tool} with {setting:?}");
            let streamed = app.stream_call(tool, arguments).await;
            let id = streamed.headers["toolway-call-id"].to_str().unwrap().into();
            streamed.rest().await;
            assert_eq!(pick(&app.ended(&id).await, "arguments result"), payloads, "streamed {tool} with {setting:?}");
        }
    }
    let wrong = app.node.operator().patch("/v1/tenants/acme", json!({"log_payloads": true})).await;
    wrong.problem(400, "invalid_request", "log_payloads");
}

#[tokio::test]
async fn a_call_names_its_request_its_key_and_its_trace() {
    const TRACE: &str = "0af7651916cd43dd8448eb211c80319c";
    let app = App::start().await;
    app.add_server("demo", json!({"builtin": "demo"})).await;
    let model = Model::scripted([model::call(&[("demo__now", "{}")]), model::say("Done.")]).await;
    app.put("/v1/providers/p", model.provider()).await.expect(201);
    let key = app.column("/v1/keys", "id").await.remove(0);
    let api = app.new_token(json!({"user": "alice"})).await;
    let api = api.with("X-Request-Id", "ours-1").with("traceparent", &format!("00-{TRACE}-b7ad6b7169203331-01"));
    api.call("demo.now", "").await.ok();
    api.with("Idempotency-Key", "k").call("demo.now", "").await.ok();
    api.post("/v1/runs", json!({"model": "p/m", "input": "Go."})).await.ok();
    let calls = app.get("/v1/calls").await.ok();
    let origins: Vec<_> =
        calls["data"].as_array().unwrap().iter().map(|it| pick(it, "request_id key_id trace_id")).collect();
    assert_eq!(origins, vec![json!(["ours-1", key, TRACE]); 3]);
}

#[tokio::test]
async fn the_calls_of_a_deleted_run_stay_in_the_log_without_their_payloads() {
    let app = App::start().await;
    let _server = app.fixture("s", json!({}), json!({})).await;
    let fail = failing("no such order").to_string();
    let calls = [("s__echo", r#"{"a":1}"#), ("s__big", r#"{"bytes":1500000}"#), ("s__raw", &fail)];
    let model = Model::scripted([model::call(&calls), model::say("Done.")]).await;
    app.put("/v1/providers/p", model.provider()).await.expect(201);
    let alice = app.new_token(json!({"user": "alice"})).await;
    let run = alice.post("/v1/runs", json!({"model": "p/m", "input": "Go."})).await.ok();
    alice.delete(&format!("/v1/runs/{}", text(&run["id"]))).await.expect(204);

    let mut kept = Vec::new();
    for call in run["tool_calls"].as_array().unwrap() {
        let call = app.ended(&call["id"]).await;
        assert_eq!(pick(&call, "user arguments result"), json!(["alice", null, null]));
        kept.push(json!([call["tool"], call["status"], call["error"]["detail"]]));
    }
    let expected = json!([["echo", "succeeded", null], ["big", "succeeded", null], ["raw", "failed", "no such order"]]);
    assert_eq!(json!(kept), expected);
    assert_eq!(app.database.number("SELECT count(*) FROM result_parts").await, 0);
}

#[tokio::test]
async fn a_full_log_refuses_the_tenant_that_filled_it_and_drops_no_call() {
    let app = App::start().await;
    app.change_tenant(json!({"log_payloads": "all"})).await;
    let _server = app.fixture("s", json!({}), json!({})).await;
    let quiet = app.node.tenant("quiet").await;
    quiet.add_server("demo", json!({"builtin": "demo"})).await;
    app.database.execute(REFUSE_CALL_LOG).await;
    let mut answered = 0;
    let refusal = loop {
        let reply = app.call("s.big", json!({"bytes": 8_000_000})).await;
        if reply.status != 200 {
            break reply;
        }
        answered += 1;
        assert!(answered < 32, "the queue holds more than 256 MiB");
    };
    assert_eq!(refusal.problem(503, "overloaded", "call log")["dispatched"], false);
    assert_eq!(app.node.refusals("node_call_log").await, 1.0);
    quiet.call("demo.now", "").await.ok();
    app.database.execute("DROP TRIGGER refuse ON call_log").await;
    let logged = async || app.database.number("SELECT count(*) FROM call_log").await;
    until("every call is logged", async || logged().await == answered + 1).await;
    assert_eq!(app.database.number("SELECT count(*) FROM call_log WHERE result IS NOT NULL").await, answered);
    app.call("s.echo", "").await.ok();
}
