//! `fallback_models`.

use axum::{
    Json,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use toolway_tests::fixture::model::{KINDS, call, require, say, stalling, turn_of};

use super::*;

fn failure(status: u16, error: Value) -> Response {
    (StatusCode::from_u16(status).unwrap(), Json(json!({"error": error}))).into_response()
}

fn overloaded() -> Response {
    failure(529, json!({"type": "overloaded_error", "message": "Overloaded"}))
}

fn with_fallback(options: Value) -> Value {
    merged(json!({"fallback_models": ["backup/m"]}), options)
}

/// An app whose provider `p` is `primary`, and whose provider `backup` answers at once.
async fn with_backup(primary: &Model) -> (App, Fixture, Model) {
    let (app, server) = with_model(App::start().await, primary).await;
    let backup = Model::scripted([say("From the backup.")]).await;
    app.put("/v1/providers/backup", backup.provider()).await.expect(201);
    (app, server, backup)
}

#[tokio::test]
async fn a_run_changes_its_kind_of_provider_after_a_call_and_does_not_repeat_it() {
    let primary = Model::start(|request, _| match turn_of(request) {
        0 => call(&[("s__count", "")]).response(request),
        _ => overloaded(),
    })
    .await;
    let (app, server, backup) = with_backup(&primary).await;

    for (place, executions) in (0..3).zip(1..) {
        app.put("/v1/providers/p", primary.provider_of(KINDS[place])).await.ok();
        app.put("/v1/providers/backup", backup.provider_of(KINDS[(place + 2) % 3])).await.ok();
        let run = run(&app, with_fallback(json!({}))).await;
        assert_eq!(pick(&run, "output_text model_used"), json!(["From the backup.", "backup/m"]));
        assert_eq!((server.executions(), backup.results().len()), (executions, 1));
        let switches = events_named(&app, &run, "model.switched").await;
        assert_eq!(
            switches.iter().map(|it| pick(it, "from to")).collect::<Vec<_>>(),
            [json!(["p/some/model", "backup/m"])]
        );
    }
    assert_eq!(app.column("/v1/usage?group_by=model", "total_tokens").await, [0, 45, 45]);
}

#[tokio::test]
async fn silence_a_spent_quota_and_a_long_wait_switch_without_a_second_try() {
    let outages: [fn() -> Response; 3] = [
        || stalling("Hal"),
        || failure(429, json!({"code": "insufficient_quota", "message": "No credit."})),
        || failure(429, json!({"message": "Please try again in 30s."})),
    ];
    for outage in outages {
        let primary = Model::start(move |_, _| outage()).await;
        let (app, _server, _backup) = with_backup(&primary).await;
        let run = run(&app, with_fallback(json!({"timeout_seconds": 8}))).await;
        assert_eq!((text(&run["output_text"]), primary.request_count()), ("From the backup.", 1), "{}", run["error"]);
    }
}

#[tokio::test]
async fn later_runs_skip_a_provider_that_is_down_until_it_is_edited() {
    let primary = Model::start(|_, _| overloaded()).await;
    let (app, _server, backup) = with_backup(&primary).await;
    app.put("/v1/providers/backup", backup.provider_of("anthropic")).await.ok();
    let first = run(&app, with_fallback(json!({}))).await;
    let second = run(&app, json!({"conversation": first["conversation"]})).await;

    assert_eq!((text(&second["model_used"]), primary.request_count()), ("backup/m", 2));
    assert_eq!(events_named(&app, &second, "model.switched").await.len(), 1);
    assert!(backup.requests().pop().unwrap().to_string().contains("signature"), "the backup's reasoning is kept");

    let mended = Model::scripted([say("Back.")]).await;
    app.put("/v1/providers/p", mended.provider_of("anthropic")).await.ok();
    let third = run(&app, json!({"conversation": first["conversation"]})).await;
    assert_eq!(pick(&third, "output_text model_used"), json!(["Back.", "p/some/model"]));
}

#[tokio::test]
async fn a_skipped_model_is_tried_after_all_if_the_fallback_is_down_too() {
    let primary =
        Model::start(|request, earlier| if earlier < 2 { overloaded() } else { say("Back.").response(request) }).await;
    let (app, _server, _backup) = with_backup(&primary).await;
    run(&app, with_fallback(json!({}))).await;

    let (_socket, closed) = refusing_port();
    app.put("/v1/providers/backup", json!({"kind": "openai_chat", "base_url": format!("http://{closed}")})).await.ok();
    assert_eq!(run(&app, with_fallback(json!({}))).await["output_text"], "Back.");
}

#[tokio::test]
async fn a_refusal_is_no_outage() {
    let primary = Model::start(|_, _| failure(401, json!({"message": "Wrong key."}))).await;
    let (app, _server, backup) = with_backup(&primary).await;
    let run = run(&app, with_fallback(json!({}))).await;
    assert_eq!((ending(&run), backup.request_count()), (("failed", "upstream_error"), 0));
}

#[tokio::test]
async fn a_fallback_gets_the_parameters_that_it_understands() {
    let primary = Model::start(|_, _| overloaded()).await;
    let (app, _server, backup) = with_backup(&primary).await;
    app.put("/v1/providers/p", primary.provider_of("anthropic")).await.ok();
    backup
        .enforce(|request| require(request["reasoning_effort"].is_null(), "Unsupported parameter: 'reasoning_effort'"));

    let params = json!({"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}, "stop_sequences": ["x"]});
    assert_eq!(run(&app, with_fallback(json!({"params": params}))).await["model_used"], "backup/m");
    assert_eq!((&backup.requests()[0]["stop"], backup.refusals().len()), (&json!(["x"]), 1));
}

#[tokio::test]
async fn a_fallback_is_no_way_round_allowed_models() {
    let primary = Model::scripted([say("Hi.")]).await;
    let (app, _server, _backup) = with_backup(&primary).await;
    let key = app.new_key(json!({"allowed_models": ["p/*"]})).await;
    key.post("/v1/runs", request(with_fallback(json!({})))).await.problem(403, "forbidden", "backup/m");
    app.post("/v1/runs", request(json!({"fallback_models": ["none/m"]}))).await.problem(404, "not_found", "none");
    app.post("/v1/runs", request(json!({"fallback_models": ["m"]}))).await.problem(
        400,
        "invalid_request",
        "fallback_models",
    );
}

#[tokio::test]
async fn one_runs_short_timeout_does_not_move_other_runs_to_the_fallback() {
    let primary =
        Model::start(|request, earlier| if earlier == 0 { stalling("") } else { say("Here.").response(request) }).await;
    let (app, _server, _backup) = with_backup(&primary).await;
    assert_eq!(run(&app, with_fallback(json!({"timeout_seconds": 6}))).await["model_used"], "backup/m");
    assert_eq!(run(&app, with_fallback(json!({}))).await["output_text"], "Here.");
}

#[tokio::test]
async fn a_provider_that_is_silent_for_its_own_timeout_is_skipped() {
    let primary = Model::start(|_, _| stalling("")).await;
    let (app, _server, _backup) = with_backup(&primary).await;
    app.put("/v1/providers/p", merged(primary.provider(), json!({"timeout_seconds": 1}))).await.ok();
    for _ in 0..2 {
        assert_eq!(
            (&run(&app, with_fallback(json!({}))).await["model_used"], primary.request_count()),
            (&json!("backup/m"), 1)
        );
    }
}

#[tokio::test]
async fn a_fallback_with_a_wrong_key_gives_way_to_the_next() {
    let primary = Model::start(|_, _| overloaded()).await;
    let (app, _server, backup) = with_backup(&primary).await;
    app.put("/v1/providers/wrong", merged(backup.provider(), json!({"api_key": "sk-wrong"}))).await.expect(201);
    assert_eq!(run(&app, json!({"fallback_models": ["wrong/m", "backup/m"]})).await["model_used"], "backup/m");
}

#[tokio::test]
async fn a_prompt_over_the_limit_on_tokens_a_minute_goes_to_the_fallback() {
    let error = json!({"code": "rate_limit_exceeded", "message": "Request too large on tokens per min (TPM): Limit 1, Requested 9."});
    let primary = Model::start(move |_, _| failure(429, error.clone())).await;
    let (app, _server, _backup) = with_backup(&primary).await;
    assert_eq!(run(&app, with_fallback(json!({}))).await["output_text"], "From the backup.");
}
