//! The parameters of OpenAI clients, on each kind of provider.

use toolway_tests::fixture::model::{KINDS, call, require, say};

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
