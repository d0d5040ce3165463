//! Answers that fit an `output_schema`.

use toolway_tests::fixture::model::{KINDS, call, require, say};

use super::*;

fn schema() -> Value {
    json!({"type": "object", "properties": {"total": {"type": "integer", "minimum": 1}}, "required": ["total"]})
}

#[tokio::test]
async fn each_kind_of_provider_is_asked_in_its_own_way() {
    let (app, _server, model) = setup([call(&[("s__count", "")]), say(r#"{"total": 3}"#)]).await;
    let places = ["/response_format/json_schema/schema", "/text/format/schema", "/output_config/format/schema"];
    for (kind, place) in KINDS.into_iter().zip(places) {
        app.put("/v1/providers/p", model.provider_of(kind)).await.ok();
        let run = run(&app, json!({"output_schema": schema()})).await;
        assert_eq!((ending(&run), &run["output"]), (("completed", "answered"), &json!({"total": 3})), "{kind}");
        assert_eq!(model.requests().pop().unwrap().pointer(place).unwrap()["required"], json!(["total"]));
    }
}

#[tokio::test]
async fn a_model_mends_its_answer_twice_and_no_more() {
    let wrong = [say("It is three."), say(r#"{"total": 0}"#)];
    for kind in KINDS {
        let (app, _server, model) = setup([&wrong[..], &[say("```json\n{\"total\": 3}\n```")]].concat()).await;
        app.put("/v1/providers/p", model.provider_of(kind)).await.ok();
        let mended = run(&app, json!({"output_schema": schema(), "max_rounds": 1})).await;
        assert_eq!(
            pick(&mended, "stop_reason output output_text"),
            json!(["answered", {"total": 3}, r#"{"total": 3}"#])
        );
        assert_eq!(events_named(&app, &mended, "output.rejected").await.len(), 2);
        assert!(model.requests().pop().unwrap().to_string().contains("/total"));
    }

    let (app, _server, model) = setup(wrong).await;
    let failed = run(&app, json!({"output_schema": schema()})).await;
    assert_eq!(
        (ending(&failed), &failed["output"], model.request_count()),
        (("failed", "invalid_output"), &Value::Null, 3)
    );
}

#[tokio::test]
async fn the_answer_after_the_last_round_is_checked_too() {
    let (app, _server, _model) = setup([Say { text: "Let me see.".into(), ..call(&[("s__count", "")]) }]).await;
    let run = run(&app, json!({"output_schema": schema(), "max_rounds": 1})).await;
    assert_eq!((ending(&run), statuses(&run).len()), (("failed", "invalid_output"), 1));
}

#[tokio::test]
async fn a_model_whose_calls_a_format_would_rule_out_gets_it_only_for_mending() {
    let block = r#"<MCP_HOST_TASK>{"server": "s", "tool": "count", "args": {}}</MCP_HOST_TASK>"#;
    let (app, _server, model) = setup([say(block), say("Three."), say(r#"<think>Hm.</think>{"total": 3}"#)]).await;
    let run = run(&app, json!({"output_schema": schema(), "mode": "text"})).await;

    assert_eq!(run["output"], json!({"total": 3}));
    let has_format: Vec<_> = model.requests().iter().map(|request| request["response_format"].is_object()).collect();
    assert_eq!(has_format, [false, false, true]);
    assert!(text(&model.requests()[0]["messages"][0]["content"]).contains(r#""minimum":1"#));
}

#[tokio::test]
async fn a_provider_without_the_feature_still_gives_a_checked_answer() {
    let (app, _server, model) = setup([say(r#"{"total": 3}"#)]).await;
    model.enforce(|request| require(request["response_format"].is_null(), "This response_format type is unavailable"));
    let first = run(&app, json!({"output_schema": schema()})).await;
    let second = run(&app, json!({"previous_run": first["id"]})).await;
    assert_eq!(
        (&first["output"], &second["output"], model.refusals().len()),
        (&json!({"total": 3}), &first["output"], 1)
    );

    let free = run(&app, json!({"previous_run": second["id"], "output_schema": {}})).await;
    assert_eq!((ending(&free), &free["output"]), (("completed", "answered"), &Value::Null));
}

#[tokio::test]
async fn an_answer_need_not_be_an_object_and_keeps_its_digits() {
    let (app, _server, _model) = setup([say("[12345678901234567890123]")]).await;
    let options = json!({"output_schema": {"type": "array", "items": {"type": "integer"}}});
    assert!(app.post("/v1/runs", request(options)).await.text().contains(r#""output":[12345678901234567890123]"#));
}

#[tokio::test]
async fn a_schema_that_cannot_be_checked_is_refused() {
    let (app, _server, _model) = setup([say("{}")]).await;
    for schema in [json!({"type": "objekt"}), json!({"$ref": "https://example.com/a.json"}), json!("object")] {
        app.post("/v1/runs", request(json!({"output_schema": schema}))).await.problem(
            400,
            "invalid_request",
            "output_schema",
        );
    }
}
