//! The same loop on each provider's API.

use toolway_tests::fixture::model::{KINDS, call, events, png, require, say};

use super::*;

/// Plays a conversation that has parallel calls (valid arguments, truncated arguments and an image result), a last turn
/// without tools, and a second run.
pub async fn converse(app: &App, kind: &str) -> (Model, Value) {
    let picture = image("image/png", &png(1, 1));
    let image = json!({"result": picture.to_string()});
    let first =
        call(&[("s__echo", r#"{"n": 9007199254740993}"#), ("s__echo", r#"{"n": "#), ("s__raw", &image.to_string())]);
    let model = Model::scripted([first, Say { text: "And again.".into(), ..call(&[("s__echo", "")]) }]).await;
    app.put("/v1/providers/p", model.provider_of(kind)).await;
    let options = json!({"instructions": "Be brief.", "max_rounds": 2, "params": {"max_tokens": 99}});
    let events = app.stream("POST", "/v1/runs", request(options)).await.rest().await;
    assert!(
        names(&events).contains(&"text.delta")
            && (kind == "openai_chat" || names(&events).contains(&"reasoning.delta"))
    );
    let ended = events.last().unwrap().data.clone();
    assert_eq!(ending(&ended), ("completed", "max_rounds"), "{kind}: {}", ended["error"]);
    let input = json!([{"role": "user", "content": picture["content"]}]);
    let next = run(app, json!({"previous_run": ended["id"], "input": input, "max_rounds": 1})).await;
    assert_eq!(ending(&next), ("completed", "max_rounds"), "{kind}: {}", next["error"]);
    (model, ended)
}

#[tokio::test]
async fn a_loop_runs_on_each_api_with_its_reasoning_its_images_and_right_totals() {
    let (app, _server, _model) = setup([say("")]).await;
    for kind in KINDS {
        let (model, run) = converse(&app, kind).await;
        assert_eq!(
            (statuses(&run), text(&run["output_text"])),
            (vec!["succeeded", "failed", "succeeded", "succeeded"], "And again.")
        );
        let cached = if kind == "openai_chat" { 0 } else { 12 };
        let counts =
            pick(&run["usage"], "input_tokens output_tokens total_tokens cached_input_tokens cache_read_tokens");
        assert_eq!(counts, json!([30, 15, 45, cached, cached]));
        let results = model.results();
        assert!(
            results[0].contains("9007199254740993") && results[1].contains("not a JSON object"),
            "{kind}: {results:?}"
        );
        assert_eq!(results[2].contains(&png(1, 1)), kind != "openai_chat", "{kind}: {results:?}");
    }
}

#[tokio::test]
async fn a_stream_that_fails_or_breaks_off_is_repeated_on_each_api() {
    let (app, _server, _model) = setup([say("")]).await;
    let failures = [
        json!({"error": {"message": "busy"}}),
        json!({"type": "response.failed", "response": {"error": {"code": "server_error", "message": "busy"}}}),
        json!({"type": "error", "error": {"type": "overloaded_error", "message": "busy"}}),
    ];
    for (kind, failure) in KINDS.into_iter().zip(failures) {
        let model = Model::start(move |request, earlier| {
            let whole = say("The whole answer.").data(request);
            let half = whole[..whole.len() - 3].iter().cloned();
            events(if earlier == 2 {
                whole.clone()
            } else {
                half.chain((earlier == 0).then(|| failure.to_string())).collect()
            })
        });
        let model = model.await;
        app.put("/v1/providers/p", model.provider_of(kind)).await.ok();
        let run = run(&app, json!({})).await;
        assert_eq!((text(&run["output_text"]), model.requests().len()), ("The whole answer.", 3), "{kind}");
    }
}

#[tokio::test]
async fn tokens_are_recorded_by_run_user_and_model_and_outlast_the_run() {
    let (app, _server, _model) = setup([call(&[("s__count", "")]), say("Done.")]).await;
    let run = run(&app.user("alice"), json!({})).await;
    app.delete(&format!("/v1/runs/{}", text(&run["id"]))).await.expect(204);
    let used = app.get("/v1/usage?group_by=user,model&model=p/some/model").await.ok()["data"][0].take();
    assert_eq!(
        [&used["user"], &used["input_tokens"], &used["output_tokens"]],
        [&json!("alice"), &json!(20), &json!(10)]
    );
    assert_eq!(&run["usage"]["total_tokens"], present(&used["total_tokens"]));
}

#[tokio::test]
async fn a_call_that_is_cut_off_before_its_arguments_or_is_one_of_too_many_is_not_run() {
    let (app, server, _model) = setup([say("")]).await;
    let endings = [
        (r#""finish_reason":"tool_calls""#, r#""finish_reason":"length""#),
        (r#""output":[]"#, r#""incomplete_details":{"reason":"max_output_tokens"}"#),
        (r#""stop_reason":"tool_use""#, r#""stop_reason":"max_tokens""#),
    ];
    for (kind, (whole, cut)) in KINDS.into_iter().zip(endings) {
        let model = Model::start(move |request, earlier| match earlier {
            0 => events(call(&[("s__count", "")]).data(request).iter().map(|data| data.replace(whole, cut))),
            _ => call(&[("s__count", ""); 129]).response(request),
        })
        .await;
        app.put("/v1/providers/p", model.provider_of(kind)).await.ok();
        let run = run(&app, json!({})).await;
        assert_eq!((statuses(&run), server.executions()), (vec!["failed"], 0), "{kind}");
        assert!(text(&run["error"]["detail"]).contains("more than 128 calls"), "{kind}");
    }
}

#[tokio::test]
async fn a_base_urls_query_is_in_no_error() {
    let app = App::start().await;
    let echo = Fixture::start(json!({})).await;
    echo.intercept(|seen| {
        Some(toolway_tests::fixture::http::refusal(404, 1, &format!("{} and hidden query", seen.target)))
    });
    app.put("/v1/providers/p", json!({"kind": "openai_chat", "base_url": echo.served.url("/v1?key=hidden%20query")}))
        .await
        .expect(201);
    for shown in [run(&app, json!({})).await.to_string(), app.get("/v1/models").await.text()] {
        assert!(shown.contains("?[redacted] and [redacted]"), "{shown}");
    }
}

#[tokio::test]
async fn a_key_in_a_base_urls_path_is_write_only_and_in_no_error() {
    const KEY: &str = "NGY3a2Vd8x1QpZ0mT5rW9sLc";
    let app = App::start().await;
    let echo = Fixture::start(json!({})).await;
    echo.intercept(|seen| Some(toolway_tests::fixture::http::refusal(404, 1, &seen.target)));
    let provider = json!({"kind": "openai_chat", "base_url": echo.served.url(&format!("/{KEY}/v1"))});
    let made = app.put("/v1/providers/p", provider).await.expect(201);
    assert_eq!(pick(&made, "base_url secrets"), json!([echo.served.url("/[redacted]/v1"), ["base_url.path"]]));
    assert_eq!(app.put("/v1/providers/p", &made).await.ok(), made);
    app.put("/v1/providers/other", &made).await.problem(400, "invalid_request", "the whole URL");
    for shown in [run(&app, json!({})).await.to_string(), app.get("/v1/models").await.text()] {
        assert!(shown.contains("/[redacted]/v1") && !shown.contains(KEY), "{shown}");
    }
}

#[tokio::test]
async fn a_parameter_that_only_some_providers_of_a_kind_take_is_mended_where_it_is_refused() {
    let (app, _server, model) = setup([say("Yes.")]).await;
    model.enforce(|request| {
        require(
            request["kind"] == "anthropic" || request["max_tokens"].is_null(),
            "Use 'max_completion_tokens' instead.",
        )
    });
    for (kind, sent) in [("openai_chat", json!([0, null, 9])), ("anthropic", json!([null, 9, null]))] {
        app.put("/v1/providers/p", model.provider_of(kind)).await.ok();
        assert_eq!(run(&app, json!({"params": {"temperature": 0, "max_tokens": 9}})).await["output_text"], "Yes.");
        assert_eq!(pick(&model.requests().pop().unwrap(), "temperature max_tokens max_completion_tokens"), sent);
        assert_eq!(model.refusals().len(), 1);
    }
}

#[tokio::test]
async fn an_error_in_a_stream_that_would_only_come_again_is_not_retried() {
    let error = |kind: &Value| json!({"type": "error", "error": {"type": kind, "message": "no"}}).to_string();
    let model = Model::start(move |request, _| events([error(&request["model"])])).await;
    let (app, _server) = with_model(App::start().await, &model).await;
    for (earlier, kind) in ["billing_error", "permission_error", "data_residency_mismatch"].into_iter().enumerate() {
        assert_eq!(run(&app, json!({"model": format!("p/{kind}")})).await["status"], "failed");
        assert_eq!(model.requests().len(), earlier + 1);
    }
}
