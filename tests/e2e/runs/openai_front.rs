//! The cases of `/v1/chat/completions` that the `outside` tests do not cover with the official client.

use toolway_tests::fixture::model::{call, events, say, turn_of};

use super::*;

fn chat(options: Value) -> Value {
    merged(json!({"model": "p/m", "messages": [{"role": "user", "content": "Go."}]}), options)
}

#[tokio::test]
async fn a_client_is_told_not_to_retry_once_a_tool_may_have_run_or_an_action_waits() {
    let model = Model::start(|request, _| match turn_of(request) {
        0 if request["tools"].is_array() => call(&[("s__count", "")]).response(request),
        _ => {
            axum::response::IntoResponse::into_response((axum::http::StatusCode::BAD_GATEWAY, [("retry-after", "90")]))
        }
    });
    let model = model.await;
    let (app, _server) = with_model(App::start().await, &model).await;
    for (options, status, code, retry) in [
        (json!({"toolway": {"servers": []}}), 502, "upstream_error", None),
        (json!({}), 502, "upstream_error", Some("false")),
        (json!({"toolway": {"auto_execute": false}}), 409, "action_required", Some("false")),
        (json!({"tools": [{"type": "function"}]}), 400, "invalid_request", None),
        (json!({"toolway": {"max_round": 1}}), 400, "invalid_request", None),
    ] {
        let reply = app.post("/v1/chat/completions", chat(options)).await;
        let problem = reply.problem(status, code, "");
        assert_eq!((&problem["error"]["message"], reply.header("x-should-retry")), (&problem["detail"], retry));
    }
}

#[tokio::test]
async fn a_repeated_turn_is_not_streamed_twice() {
    let model = Model::start(|request, earlier| {
        events(say("The whole answer.").data(request).into_iter().take(if earlier == 0 { 2 } else { 99 }))
    })
    .await;
    let (app, _server) = with_model(App::start().await, &model).await;
    let body = app.post("/v1/chat/completions", chat(json!({"stream": true}))).await.text();
    let chunks = body.lines().filter_map(|line| serde_json::from_str::<Value>(line.strip_prefix("data: ")?).ok());
    let streamed: String =
        chunks.filter_map(|chunk| Some(chunk["choices"][0]["delta"]["content"].as_str()?.to_owned())).collect();
    assert_eq!(
        (streamed.as_str(), body.ends_with("data: [DONE]\n\n"), model.requests().len()),
        ("The whole answer.", true, 2)
    );
}
