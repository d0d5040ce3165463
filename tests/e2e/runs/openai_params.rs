//! The parameters of OpenAI clients, on each kind of provider.

use axum::{Json, http::StatusCode, response::IntoResponse};
use toolway_tests::fixture::model::{KINDS, call, delta, events, require, say};

use super::*;

fn chat(options: Value) -> Value {
    let tools = json!([{"type": "function", "function": {"name": "lookup"}}]);
    merged(json!({"model": "p/m", "messages": [{"role": "user", "content": "Go."}], "tools": tools}), options)
}

fn response(options: Value) -> Value {
    merged(json!({"model": "p/m", "input": "Go.", "tools": [{"type": "function", "name": "lookup"}]}), options)
}

#[tokio::test]
async fn the_usual_parameters_of_both_apis_reach_each_kind_of_provider() {
    let (app, _server, model) = setup([call(&[("lookup", "{}")])]).await;
    let common = json!({"parallel_tool_calls": false, "store": true, "user": "u", "metadata": {"a": "b"}});
    let of_chat = json!({"tool_choice": {"type": "function", "function": {"name": "lookup"}}, "reasoning_effort": "low",
        "max_tokens": 50, "presence_penalty": 0, "n": 1, "response_format": {"type": "text"}});
    let of_responses = json!({"tool_choice": {"type": "function", "name": "lookup"}, "reasoning": {"effort": "low"},
        "max_output_tokens": 50, "include": ["reasoning.encrypted_content"], "text": {"format": {"type": "text"}}});
    let expected = [
        json!({"tool_choice": of_chat["tool_choice"], "parallel_tool_calls": false, "reasoning_effort": "low", "max_tokens": 50, "user": "u"}),
        json!({"tool_choice": of_responses["tool_choice"], "parallel_tool_calls": false, "reasoning": {"effort": "low"}, "max_output_tokens": 50}),
        json!({"tool_choice": {"type": "tool", "name": "lookup", "disable_parallel_tool_use": true},
            "output_config": {"effort": "low"}, "max_tokens": 50, "metadata": {"user_id": "u"}}),
    ];

    for (kind, expected) in KINDS.into_iter().zip(expected) {
        app.put("/v1/providers/p", model.provider_of(kind)).await.ok();
        for (path, body) in
            [("/v1/chat/completions", chat(of_chat.clone())), ("/v1/responses", response(of_responses.clone()))]
        {
            let answer = app.post(path, merged(body, common.clone())).await.ok();
            let asked = model.requests().pop().unwrap();
            assert_eq!(merged(asked.clone(), expected.clone()), asked, "{kind} from {path}");
            assert_eq!(at_rest(&app, &answer).await["request"]["metadata"], common["metadata"]);
        }
    }
}

#[tokio::test]
async fn a_required_call_is_one_of_the_clients_own() {
    let (app, _server, model) = setup([call(&[("s__count", "")]), call(&[("lookup", "{}")])]).await;
    app.post("/v1/chat/completions", chat(json!({"tool_choice": "required"}))).await.ok();
    assert_eq!(model.requests()[1]["tool_choice"], "required");
}

#[tokio::test]
async fn what_cannot_be_translated_is_a_400_before_any_request() {
    let (app, _server, model) = setup([say("Hi.")]).await;
    for (kind, options, cause) in [
        ("openai_responses", json!({"stop": ["x"]}), "`stop`"),
        ("anthropic", json!({"frequency_penalty": 1}), "`frequency_penalty`"),
        ("openai_chat", json!({"n": 2}), "`n`"),
        ("openai_chat", json!({"logprobs": true}), "`logprobs`"),
        ("openai_chat", json!({"tools": [{"type": "web_search"}]}), "`web_search`"),
        ("openai_chat", json!({"tool_choice": {"type": "function", "function": {"name": "other"}}}), "`other`"),
        ("openai_chat", json!({"response_format": {"type": "json_schema"}}), "`schema`"),
        ("openai_chat", json!({"messages": [{"role": "function", "content": ""}]}), "messages[0]: role"),
    ] {
        app.put("/v1/providers/p", model.provider_of(kind)).await.ok();
        app.post("/v1/chat/completions", chat(options)).await.problem(400, "invalid_request", cause);
    }
    for (options, cause) in
        [(json!({"background": true}), "`background`"), (json!({"input": [{"type": "web_search_call"}]}), "input[0]")]
    {
        app.post("/v1/responses", response(options)).await.problem(400, "invalid_request", cause);
    }
    assert_eq!(model.request_count(), 0);
}

#[tokio::test]
async fn a_parameter_that_the_provider_refuses_is_a_400() {
    let (app, _server, model) = setup([say("Hi.")]).await;
    model.enforce(|request| require(request["top_p"].is_null(), "That is not supported with this model."));
    for options in [json!({"made_up": 1}), json!({"top_p": 0.5})] {
        app.post("/v1/chat/completions", chat(options)).await.problem(400, "invalid_request", "HTTP 400");
    }
    assert!(!model.refusals().is_empty());
}

#[tokio::test]
async fn no_tool_runs_under_the_choice_none_whatever_the_model_does() {
    let calls = json!([{"index": 0, "id": "a", "function": {"name": "s__count", "arguments": "{}"}}]);
    let model = Model::start(move |request, earlier| match earlier {
        0 => events(
            [delta(json!({"tool_calls": calls}))]
                .into_iter()
                .chain(toolway_tests::fixture::model::ending("tool_calls")),
        ),
        _ => say("All right.").response(request),
    })
    .await;
    let (app, server) = with_model(App::start().await, &model).await;
    let completion = app.post("/v1/chat/completions", chat(json!({"tool_choice": "none"}))).await.ok();
    assert_eq!((text(&completion["choices"][0]["message"]["content"]), server.executions()), ("All right.", 0));
    assert!(model.results()[0].contains("no tool may be called"));
}

#[tokio::test]
async fn a_call_that_max_tokens_cuts_off_is_asked_for_only_once_more() {
    let model = Model::start(|_, earlier| {
        let calls =
            json!([{"index": 0, "id": format!("a{earlier}"), "function": {"name": "lookup", "arguments": r#"{"or"#}}]);
        events([delta(json!({"tool_calls": calls}))].into_iter().chain(toolway_tests::fixture::model::ending("length")))
    })
    .await;
    let (app, _server) = with_model(App::start().await, &model).await;
    let completion = app.post("/v1/chat/completions", chat(json!({"max_tokens": 20}))).await.ok();
    assert_eq!((text(&completion["choices"][0]["finish_reason"]), model.request_count()), ("length", 2));
    assert_eq!(completion["toolway"]["stop_reason"], "max_tokens");
}

#[tokio::test]
async fn a_providers_status_reaches_the_client_and_only_what_may_help_is_retried() {
    let app = App::start().await;
    for (of_provider, shown, should_retry) in
        [(400, 400, Some("false")), (404, 404, Some("false")), (401, 502, Some("false")), (429, 429, None)]
    {
        let status = StatusCode::from_u16(of_provider).unwrap();
        let refuse =
            move || (status, [("retry-after", "90")], Json(json!({"error": {"message": "No."}}))).into_response();
        let model = Model::start(move |_, _| refuse()).await;
        app.put("/v1/providers/p", model.provider()).await;
        let reply = app.post("/v1/responses", response(json!({}))).await;
        assert_eq!((reply.status, reply.header("x-should-retry")), (shown, should_retry), "{}", reply.text());
    }
}

#[tokio::test]
async fn reasoning_tokens_are_passed_on() {
    let usage =
        json!({"prompt_tokens": 9, "completion_tokens": 7, "completion_tokens_details": {"reasoning_tokens": 4}});
    let chunk =
        json!({"choices": [{"index": 0, "delta": {"content": "Hi."}, "finish_reason": "stop"}], "usage": usage});
    let model = Model::start(move |_, _| events([chunk.to_string(), "[DONE]".into()])).await;
    let (app, _server) = with_model(App::start().await, &model).await;
    let usage = &app.post("/v1/responses", response(json!({}))).await.ok()["usage"];
    assert_eq!(usage["output_tokens_details"]["reasoning_tokens"], 4);
}

#[tokio::test]
async fn a_servers_tool_is_forced_only_once() {
    let (app, _server, model) = setup([call(&[("s__count", "")]), say("Done.")]).await;
    let choice = json!({"type": "function", "function": {"name": "s__count"}});
    app.post("/v1/chat/completions", chat(json!({"tool_choice": choice}))).await.ok();
    assert_eq!([0, 1].map(|at| model.requests()[at]["tool_choice"].clone()), [choice, Value::Null]);
}
