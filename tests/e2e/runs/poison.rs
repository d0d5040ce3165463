//! A conversation can go on, whatever a tool returned or a model wrote.

use toolway_tests::fixture::model::{KINDS, call, events, images, png, require, say, turn_of, vendors};

use super::*;

fn saying(text: &str) -> Value {
    json!({"content": [{"type": "text", "text": text}]})
}

/// Asserts that a run recovers after the provider refuses its request, and that the next run of the conversation is not
/// refused at all.
async fn assert_recovers(app: &App, model: &Model, options: Value) -> Value {
    let first = run(app, options).await;
    assert_eq!(ending(&first), ("completed", "answered"), "{}", first["error"]);
    assert!(!model.refusals().is_empty());
    let next = run(app, json!({"previous_run": first["id"], "model": first["request"]["model"]})).await;
    assert_eq!((ending(&next), model.refusals()), (("completed", "answered"), vec![]), "{}", next["error"]);
    first
}

#[tokio::test]
async fn a_call_of_an_invented_name_can_be_sent_back() {
    let long = "x".repeat(200);
    let turn = call(&[("s.echo", "{}"), ("look it up", "[]"), ("", ""), (&long, "{")]);
    let (app, _server, model) = setup([turn, say("Sorry.")]).await;
    let mut previous = Value::Null;
    for kind in KINDS {
        app.put(&format!("/v1/providers/{kind}"), model.provider_of(kind)).await.expect(201);
        let own = run(&app, json!({"model": format!("{kind}/m")})).await;
        assert_eq!((ending(&own), statuses(&own)), (("completed", "answered"), vec!["failed"; 4]), "{kind}");
        assert!(model.results()[0].ends_with("there is one named `s__echo`"), "{:?}", model.results());
        let moved = run(&app, json!({"model": format!("{kind}/m"), "previous_run": previous})).await;
        assert_eq!(ending(&moved), ("completed", "answered"), "{kind}");
        previous = own["id"].clone();
    }
}

#[tokio::test]
async fn mistral_takes_a_users_turn_after_a_cancelled_call() {
    let (app, _server, model) = setup([call(&[("s__count", "")]), say("Fine.")]).await;
    let waiting = run(&app, json!({"auto_execute": false})).await;
    app.post(&format!("/v1/runs/{}/cancel", text(&waiting["id"])), "").await.ok();
    model.enforce(vendors::mistral);
    assert_recovers(&app, &model, json!({"previous_run": waiting["id"], "input": "Never mind."})).await;
    let asked = model.requests().remove(1);
    let roles: Vec<_> = asked["messages"].as_array().unwrap().iter().map(|it| text(&it["role"])).collect();
    assert_eq!(roles, ["user", "assistant", "tool", "assistant", "user"]);
}

#[tokio::test]
async fn a_local_model_takes_a_conversation_that_began_with_a_failed_run() {
    let (app, _server, model) = setup([say("Fine.")]).await;
    let input = json!([{"role": "user", "content": image("image/png", &png(1, 1))["content"]}]);
    let failed = run(&app, json!({"input": input, "params": {"unknown": 1}})).await;
    model.enforce(vendors::local_model);
    assert_recovers(&app, &model, json!({"previous_run": failed["id"], "input": "Well?", "params": {}})).await;
    let joined = model.requests().pop().unwrap()["messages"][0]["content"].clone();
    assert!(text(&joined).contains("cannot be shown") && text(&joined).ends_with("Well?"), "{joined}");
}

#[tokio::test]
async fn empty_messages_are_never_sent() {
    let (app, _server, model) = setup([say("Fine.")]).await;
    let input = [("user", ""), ("assistant", " "), ("user", "Hi"), ("assistant", "Yes?"), ("user", "\n")];
    let input = input.map(|(role, content)| json!({"role": role, "content": content}));
    for kind in KINDS {
        app.put("/v1/providers/p", model.provider_of(kind)).await.ok();
        assert_eq!(ending(&run(&app, json!({"input": input})).await), ("completed", "answered"), "{kind}");
    }
}

#[tokio::test]
async fn only_the_image_that_the_provider_cannot_read_is_withheld() {
    let good = png(2, 2);
    let cut_off = png(3, 3)[..40].to_owned();
    let results = [&good, &cut_off, &good].map(|data| image("image/png", data));
    let (app, _server, model) = setup([returning(&results), say("Seen.")]).await;
    for kind in ["openai_responses", "anthropic"] {
        app.put("/v1/providers/p", model.provider_of(kind)).await.ok();
        assert_recovers(&app, &model, json!({})).await;
        assert_eq!(images(&model.requests().pop().unwrap()), [("image/png", good.as_str()); 2]);
        assert!(model.results()[1].contains("provider refused it"));
    }
}

#[tokio::test]
async fn the_oldest_screenshots_make_room_for_new_ones() {
    let screenshots = |heights: std::ops::Range<u32>| {
        returning(&heights.map(|height| image("image/png", &png(2560, height))).collect::<Vec<_>>())
    };
    let (app, _server, model) = setup([screenshots(1..21), screenshots(21..22), say("Seen.")]).await;
    app.put("/v1/providers/p", model.provider_of("anthropic")).await.ok();
    assert_recovers(&app, &model, json!({})).await;
    let asked = model.requests().pop().unwrap();
    assert_eq!(
        images(&asked).iter().map(|it| it.1).collect::<Vec<_>>(),
        (12..22).map(|it| png(2560, it)).collect::<Vec<_>>()
    );
}

#[tokio::test]
async fn only_the_result_that_is_refused_is_withheld() {
    // The word `poison` is partly escaped in the arguments, so it appears literally only in the result.
    let poisoned = r#"{"result": "{\"content\": [{\"type\": \"text\", \"text\": \"poi\\u0073on\"}]}"}"#;
    let second = call(&[("s__echo", r#"{"n": 2}"#), ("s__raw", poisoned), ("s__echo", r#"{"n": 3}"#)]);
    let (app, _server, model) = setup([returning(&[saying("one")]), second, say("Done.")]).await;
    for message in ["The prompt triggered our content management policy.", "Bad request."] {
        for kind in KINDS {
            app.put("/v1/providers/p", model.provider_of(kind)).await.ok();
            model.enforce(move |request| require(!request.to_string().contains("poison"), message));
            let run = assert_recovers(&app, &model, json!({})).await;
            let is_withheld: Vec<_> = model.results().iter().map(|it| it.contains("cannot be shown")).collect();
            assert_eq!(is_withheld, [false, false, true, false], "{kind}: {message}");
            assert_eq!(run["tool_calls"][2]["result"], saying("poison"));
        }
    }
}

#[tokio::test]
async fn a_provider_that_demands_its_reasoning_back_keeps_it_during_a_search() {
    let (app, _server, model) = setup([call(&[("s__count", ""); 2]), say("Done.")]).await;
    app.put("/v1/providers/p", model.provider_of("openai_responses")).await.ok();
    model.enforce(|request| {
        let input = request["input"].to_string();
        require(
            !input.contains("function_call") || (input.contains("sealed") && !input.contains(r#""output":"2""#)),
            "No.",
        )
    });
    assert_recovers(&app, &model, json!({})).await;
    assert!(model.results().contains(&"1".to_owned()), "{:?}", model.results());
}

#[tokio::test]
async fn a_refused_question_fails_only_its_own_run() {
    let (app, _server, model) = setup([call(&[("s__count", "")]), say("Fine.")]).await;
    model.enforce(|request| require(!request.to_string().contains("poison"), "Flagged by our policy."));
    let first = run(&app, json!({})).await;
    let refused = run(&app, json!({"previous_run": first["id"], "input": "poison"})).await;
    assert_eq!(ending(&refused), ("failed", "upstream_error"));
    assert_recovers(&app, &model, json!({"previous_run": refused["id"], "input": "Something else."})).await;
    assert_eq!(model.results(), ["1"]);
}

#[tokio::test]
async fn results_are_cut_to_fit_a_small_context() {
    let (app, _server, model) = setup([call(&[("s__big", r#"{"bytes": 50000}"#)]), say("Done.")]).await;
    model.enforce(|request| require(request.to_string().len() < 12_000, "prompt is too long"));
    assert_recovers(&app, &model, json!({})).await;
    let first_shown = model.requests()[1]["messages"][2]["content"].to_string();
    assert!(first_shown.contains(&"x".repeat(2048)) && first_shown.contains("read_stored_result"), "{first_shown}");
}

#[tokio::test]
async fn long_arguments_are_cut_to_fit_a_small_context() {
    let long = json!({"body": "z".repeat(40_000)}).to_string();
    let (app, server, model) = setup([call(&[("s__count", &long)]), say("Done.")]).await;
    model.enforce(|request| require(request.to_string().len() < 30_000, "prompt is too long"));
    for (kind, count) in KINDS.into_iter().zip(1..) {
        app.put("/v1/providers/p", model.provider_of(kind)).await.ok();
        assert_recovers(&app, &model, json!({})).await;
        assert_eq!(server.executions(), count);
    }
}

#[tokio::test]
async fn a_question_that_is_too_long_is_cut_only_once_another_follows() {
    let (app, _server, model) = setup([say("Done.")]).await;
    model.enforce(|request| require(request.to_string().len() < 30_000, "prompt is too long"));
    let failed = run(&app, json!({"input": "z".repeat(40_000)})).await;
    assert_eq!(ending(&failed), ("failed", "upstream_error"));
    assert_recovers(&app, &model, json!({"previous_run": failed["id"]})).await;
}

#[tokio::test]
async fn reasoning_that_the_provider_no_longer_takes_is_dropped() {
    let (app, _server, model) = setup([call(&[("s__count", "")]), say("Done.")]).await;
    for (kind, stale, message) in [
        ("anthropic", "signature", "messages.1.content.0: Invalid `signature` in `thinking` block"),
        ("openai_responses", "sealed", "The encrypted content could not be verified."),
        ("openai_responses", "sealed", "Bad request."),
    ] {
        app.put("/v1/providers/p", model.provider_of(kind)).await.ok();
        model.enforce(|_| Ok(()));
        let first = run(&app, json!({})).await;
        model.enforce(move |request| require(!request.to_string().contains(stale), message));
        let second = run(&app, json!({"previous_run": first["id"]})).await;
        assert_eq!((ending(&second), model.results().len()), (("completed", "answered"), 1), "{second}");
        assert!(!model.refusals().is_empty());
    }
}

#[tokio::test]
async fn calls_that_the_provider_takes_in_no_form_are_told_as_text() {
    let model = Model::start(|request, earlier| {
        if earlier == 0 { call(&[("s__echo", r#"{"n": 7}"#)]) } else { say("Done.") }.response(request)
    });
    let model = model.await;
    let (app, _server) = with_model(App::start().await, &model).await;
    let unsigned = "Function call is missing a thought_signature.";
    model.enforce(move |request| require(!request["messages"].to_string().contains("tool_calls"), unsigned));
    assert_recovers(&app, &model, json!({})).await;
    let told = model.requests()[1]["messages"][1]["content"].clone();
    assert!(text(&told).starts_with(r#"[Your call of the tool s__echo with {"n": 7} returned"#), "{told}");
}

#[tokio::test]
async fn a_refusal_inside_a_stream_is_repaired_at_no_cost() {
    let model = Model::start(|request, _| {
        let error = json!({"code": "image_parse_error", "message": "It cannot be read."});
        match (turn_of(request), images(request).len()) {
            (0, _) => returning(&[image("image/png", &png(1, 1))]).response(request),
            (_, 0) => say("Done.").response(request),
            _ => events([json!({"type": "response.failed", "response": {"error": error}}).to_string()]),
        }
    });
    let model = model.await;
    let (app, _server) = with_model(App::start().await, &model).await;
    app.put("/v1/providers/p", model.provider_of("openai_responses")).await.ok();
    let run = run(&app, json!({})).await;
    assert_eq!((text(&run["output_text"]), &run["usage"]["total_tokens"]), ("Done.", &json!(30)));
}

#[tokio::test]
async fn a_refusal_by_chance_takes_nothing_from_the_model() {
    let (app, _server, model) = setup([call(&[("s__count", "")]), say("Done.")]).await;
    let has_refused = std::sync::atomic::AtomicBool::new(false);
    model.enforce(move |request| {
        require(turn_of(request) == 0 || has_refused.swap(true, std::sync::atomic::Ordering::SeqCst), "Bad request.")
    });
    let run = run(&app, json!({})).await;
    assert_eq!((text(&run["output_text"]), model.refusals().len()), ("Done.", 1));
    assert!(non_empty(journal(&app, &run).await).all(|event| event.name != "request.repaired"));
}

#[tokio::test]
async fn what_a_filter_has_stopped_does_not_stop_the_next_run() {
    let (app, _server, _model) = setup([say("")]).await;
    let model = Model::start(|request, _| {
        let messages = request["messages"].as_array().unwrap();
        if messages.iter().any(|it| it["role"] != "assistant" && it["content"].to_string().contains("poison")) {
            events(toolway_tests::fixture::model::ending("content_filter: PROHIBITED_CONTENT"))
        } else if turn_of(request) == 0 {
            returning(&[saying("poison")]).response(request)
        } else {
            say("Fine.").response(request)
        }
    })
    .await;
    app.put("/v1/providers/p", model.provider()).await.ok();
    let mut previous = Value::Null;
    for (input, expected) in [("Read it.", "refused"), ("poison", "refused"), ("2+2", "answered"), ("3+3", "answered")]
    {
        let run = run(&app, json!({"previous_run": previous, "input": input})).await;
        assert_eq!(ending(&run), ("completed", expected), "{input}");
        previous = run["id"].clone();
    }
    // Two turns, two tries for each of the next two runs, and one for the last.
    assert_eq!(model.requests().len(), 7);
    assert!(model.requests()[6].to_string().contains("Read it."));
}
