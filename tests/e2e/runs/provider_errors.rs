//! Failed turns, retry delays and quota errors, in the forms in which vendors report them.

use axum::{Json, http::StatusCode, response::IntoResponse};
use toolway_tests::fixture::model::{self, delta, events, say};

use super::*;

/// Runs a model whose first turn streams some text and then `choice`, and whose second turn is an answer.
async fn ending_first_turn_with(app: &App, choice: Value) -> Value {
    let model = Model::start(move |request, earlier| match earlier {
        0 => {
            let [_, usage, done] = model::ending("");
            events([delta(json!({"content": "Let me"})), json!({"choices": [choice]}).to_string(), usage, done])
        }
        _ => say("The answer.").response(request),
    });
    let model = model.await;
    app.put("/v1/providers/p", model.provider()).await;
    run(app, json!({})).await
}

#[tokio::test]
async fn a_spoiled_turn_is_asked_for_again() {
    let app = App::start().await;
    for choice in [
        json!({"finish_reason": "function_call_filter: MALFORMED_FUNCTION_CALL"}),
        json!({"finish_reason": "stop", "native_finish_reason": "UNEXPECTED_TOOL_CALL"}),
        json!({"finish_reason": "abort"}),
        json!({"finish_reason": "tool_calls"}),
    ] {
        let run = ending_first_turn_with(&app, choice.clone()).await;
        assert_eq!((text(&run["output_text"]), &run["usage"]["total_tokens"]), ("The answer.", &json!(30)), "{choice}");
    }
}

#[tokio::test]
async fn a_filter_or_a_limit_is_recognised_under_each_name() {
    let app = App::start().await;
    for (finish_reason, stop_reason) in [
        ("content_filter: PROHIBITED_CONTENT", "refused"),
        ("SAFETY", "refused"),
        ("guardrail_intervened", "refused"),
        ("MAX_TOKENS", "max_tokens"),
        ("end_turn", "answered"),
    ] {
        let run = ending_first_turn_with(&app, json!({"finish_reason": finish_reason})).await;
        assert_eq!(ending(&run), ("completed", stop_reason), "{finish_reason}");
    }
}

/// Runs a model that answers every request with `status` and `body`. Returns the run and the number of requests.
async fn answering(app: &App, kind: &str, status: u16, body: Value) -> (Value, usize) {
    let model = Model::start(move |_, _| match status {
        200 => events([body.to_string()]),
        _ => (StatusCode::from_u16(status).unwrap(), [("retry-after-ms", "1")], Json(&body)).into_response(),
    });
    let model = model.await;
    app.put("/v1/providers/p", model.provider_of(kind)).await;
    (run(app, json!({})).await, model.requests().len())
}

#[tokio::test]
async fn a_wait_inside_a_stream_is_the_runs() {
    // If the provider asks for a wait of over a minute, the run fails and reports the delay in its error.
    let error = json!({"code": "rate_limit_exceeded", "message": "Rate limit reached. Please try again in 1m11.054s."});
    let failed = json!({"type": "response.failed", "response": {"error": error}});
    let (run, requests) = answering(&App::start().await, "openai_responses", 200, failed).await;
    assert_eq!((pick(&run["error"], "retryable retry_after_seconds"), requests), (json!([true, 72]), 1));
}

#[tokio::test]
async fn a_spend_limit_stops_the_run_at_once() {
    let app = App::start().await;
    let details = json!({"error_code": "enforced_spend_limit_reached"});
    let body =
        json!({"type": "error", "error": {"type": "rate_limit_error", "message": "No more.", "details": details}});
    for status in [429, 200] {
        let (run, requests) = answering(&app, "anthropic", status, body.clone()).await;
        assert_eq!((&run["error"]["retryable"], requests), (&json!(false), 1));
    }
}

#[tokio::test]
async fn a_call_that_the_provider_finds_broken_is_asked_for_again() {
    let body = json!({"error": {"type": "invalid_request_error", "code": "tool_use_failed", "message": "Failed."}});
    let (run, requests) = answering(&App::start().await, "openai_chat", 400, body).await;
    assert_eq!((&run["error"]["retryable"], requests), (&json!(true), 4));
}

#[tokio::test]
async fn a_routers_error_keeps_the_words_of_the_provider_behind_it() {
    let app = App::start().await;
    let raw = format!("The key {} has expired.", model::KEY);
    let body = json!({"error": {"code": 401, "message": "Provider returned error", "metadata": {"raw": raw}}});
    for status in [401, 200] {
        let detail = answering(&app, "openai_chat", status, body.clone()).await.0["error"]["detail"].take();
        assert!(text(&detail).ends_with("Provider returned error: The key [redacted] has expired."), "{detail}");
    }
}

#[tokio::test]
async fn a_preamble_is_no_answer() {
    let app = App::start().await;
    let model = Model::start(|_, earlier| {
        let message = |phase, text| {
            json!({"type": "message", "role": "assistant", "phase": phase, "content": [{"type": "output_text", "text": text}]})
        };
        let output = [message("commentary", "I will look."), message("final_answer", "42")];
        let response = json!({"status": "completed", "output": output[..=earlier]});
        events([json!({"type": "response.completed", "response": response}).to_string()])
    })
    .await;
    app.put("/v1/providers/p", model.provider_of("openai_responses")).await;
    assert_eq!(run(&app, json!({})).await["output_text"], "42");
}

#[tokio::test]
async fn thoughts_alone_are_no_answer_in_any_tags() {
    let app = App::start().await;
    for thoughts in ["<reasoning>We</reasoning><reasoning> call</reasoning>", "[THINK]Hm[/THINK]", "<thought>So"] {
        let model = Model::start(move |request, earlier| say([thoughts, "42"][earlier]).response(request)).await;
        app.put("/v1/providers/p", model.provider()).await;
        assert_eq!(run(&app, json!({})).await["output_text"], "42", "{thoughts}");
    }
}

#[tokio::test]
async fn only_the_default_of_max_tokens_is_lowered_for_a_small_model() {
    let (app, _server, model) = setup([say("Done.")]).await;
    app.put("/v1/providers/p", model.provider_of("anthropic")).await.ok();
    model.enforce(|request| model::require(request["max_tokens"].as_u64().unwrap() <= 4096, "max_tokens: too large"));
    assert_eq!(ending(&run(&app, json!({})).await), ("completed", "answered"));
    assert_eq!(ending(&run(&app, json!({"params": {"max_tokens": 5000}})).await), ("failed", "upstream_error"));
    assert_eq!(model.refusals().len(), 2);
}
