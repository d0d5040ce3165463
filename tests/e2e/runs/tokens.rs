//! The tokens of every turn are counted, even if the provider reports no count.

use axum::{http::StatusCode, response::IntoResponse};
use toolway_tests::fixture::model::{KINDS, call, events, say, stalling};

use super::*;

fn without_usage(data: Vec<String>) -> impl Iterator<Item = String> {
    data.into_iter().map(|event| event.replace(r#""usage""#, r#""other""#))
}

/// Returns the run's total and estimated tokens, and asserts that `GET /v1/usage` reports the same.
async fn counted(app: &App, run: &Value) -> (u64, u64) {
    let totals = app.get("/v1/usage?group_by=").await.ok()["data"][0].clone();
    let count = |usage: &Value, key: &str| usage[key].as_u64().unwrap_or(0);
    let [of_run, of_tenant] =
        [&run["usage"], &totals].map(|it| (count(it, "total_tokens"), count(it, "estimated_tokens")));
    assert_eq!(of_run, of_tenant);
    of_run
}

#[tokio::test]
async fn params_cannot_switch_the_count_off() {
    let (app, _server, model) = setup([say("Hello.")]).await;
    app.operator().put("/v1/shared/providers/shared", model.provider()).await.expect(201);
    for options in [json!({"include_usage": false}), json!({}), Value::Null, json!("no")] {
        let run = run(&app, json!({"model": "shared/m", "params": {"stream_options": options}})).await;
        assert_eq!(pick(&run["usage"], "total_tokens estimated_tokens"), json!([15, null]), "{options}");
    }
}

#[tokio::test]
async fn a_turn_without_a_count_is_estimated_on_every_kind() {
    let model = Model::start(|request, _| events(without_usage(say(&"word ".repeat(400)).data(request)))).await;
    let (app, _server) = with_model(App::start().await, &model).await;
    for kind in KINDS {
        app.put("/v1/providers/p", model.provider_of(kind)).await.ok();
        let usage = run(&app, json!({"servers": [], "input": "word ".repeat(800)})).await["usage"].take();
        assert_eq!(
            (&usage["input_tokens"], &usage["estimated_tokens"]),
            (&json!(1004), present(&usage["total_tokens"])),
            "{kind}"
        );
        // Some kinds of provider also stream a word of reasoning.
        assert!((500..505).contains(&usage["output_tokens"].as_u64().unwrap()), "{kind}: {usage}");
    }
}

#[tokio::test]
async fn turns_that_are_cancelled_once_their_text_has_streamed_use_up_the_month() {
    let app = App::start().await;
    let model = Model::start(|_, _| stalling(&"word ".repeat(2000))).await;
    app.operator().put("/v1/shared/providers/p", model.provider()).await.expect(201);
    app.change_tenant(json!({"limits": {"tokens_per_month": 2500}})).await;
    let mut events = app.stream("POST", "/v1/runs", request(json!({}))).await;
    let id = events.find("run.started").await["id"].take();
    events.find("text.delta").await;
    let cancelled = app.post(&format!("/v1/runs/{}/cancel", text(&id)), "").await.ok();
    assert_eq!(counted(&app, &cancelled).await, (2505, 2505));
    app.post("/v1/runs", request(json!({}))).await.problem(429, "quota_exceeded", "tokens_per_month");
}

#[tokio::test]
async fn a_turn_is_counted_when_its_user_is_erased_during_it() {
    let model = Model::start(|_, _| stalling(&"word ".repeat(2000))).await;
    let (app, _server) = with_model(App::start().await, &model).await;
    let mut events = app.user("alice").stream("POST", "/v1/runs", request(json!({"servers": []}))).await;
    events.find("text.delta").await;
    app.delete("/v1/users/alice").await.expect(204);
    let usage = app.get("/v1/usage?group_by=user").await.ok()["data"].take();
    assert_eq!(pick(&usage[0], "user output_tokens"), json!(["(erased)", 2500]));
}

#[tokio::test]
async fn a_turn_is_counted_when_it_begins_while_its_user_is_being_erased() {
    let model = Model::start(|_, _| stalling("word")).await;
    let (app, _server) = with_model(App::start().await, &model).await;
    let start = async {
        let has_begun = "SELECT count(*) FROM audit WHERE action = 'user.erased'";
        until("the erasure has begun", async || app.database.number(has_begun).await == 1).await;
        app.user("alice").post("/v1/runs", request(json!({"servers": [], "background": true}))).await.expect(202);
        until("the model is asked", async || !model.requests().is_empty()).await;
    };
    tokio::join!(app.delete("/v1/users/alice"), start).0.expect(204);
    // On a slow machine the run may start after the user is erased. It then still exists, so cancel it.
    for id in app.column("/v1/runs", "id").await {
        app.post(&format!("/v1/runs/{}/cancel", text(&id)), "").await.ok();
    }
    assert!(app.column("/v1/usage?group_by=", "input_tokens").await[0].as_u64() > Some(0));
}

#[tokio::test]
async fn a_try_that_broke_off_is_counted_beside_the_one_that_worked() {
    let model = Model::start(|request, earlier| {
        events(say("The whole answer.").data(request).into_iter().take(if earlier == 0 { 2 } else { 99 }))
    })
    .await;
    let (app, _server) = with_model(App::start().await, &model).await;
    let (total, estimated) = counted(&app, &run(&app, json!({})).await).await;
    assert!(estimated > 0 && total == estimated + 15, "{total} {estimated}");
}

#[tokio::test]
async fn estimates_outlast_the_folding_of_usage_into_totals() {
    let model = Model::start(|request, _| events(without_usage(say("Hello.").data(request)))).await;
    let (mut app, _server) = with_model(App::start().await, &model).await;
    let mut estimated = 0;
    for _ in 0..2 {
        estimated += run(&app, json!({})).await["usage"]["estimated_tokens"].as_i64().unwrap();
        app.restart(Signal::TERM).await;
        let unfolded = "SELECT count(*) FROM usage WHERE NOT is_total";
        until("the rows are folded", async || app.database.number(unfolded).await == 0).await;
    }
    assert_eq!(app.column("/v1/usage", "estimated_tokens").await, [estimated]);
}

#[tokio::test]
async fn a_request_that_the_provider_refuses_costs_nothing() {
    let model = Model::start(|_, _| StatusCode::BAD_REQUEST.into_response()).await;
    let (app, _server) = with_model(App::start().await, &model).await;
    assert_eq!(counted(&app, &run(&app, json!({})).await).await, (0, 0));
}

#[tokio::test]
async fn estimates_count_against_max_total_tokens() {
    let model = Model::start(|request, _| events(without_usage(call(&[("s__count", "{}")]).data(request)))).await;
    let (app, server) = with_model(App::start().await, &model).await;
    let run = run(&app, json!({"max_total_tokens": 20})).await;
    assert_eq!((ending(&run), server.executions()), (("completed", "max_tokens"), 0));
}

#[tokio::test]
async fn a_turn_is_counted_once_when_its_node_dies_or_stops() {
    for (signal, output_tokens) in [(Signal::KILL, 0), (Signal::TERM, 500)] {
        let model = Model::start(|request, earlier| match earlier {
            0 => stalling(&"word ".repeat(400)),
            _ => say("Whole.").response(request),
        })
        .await;
        let settings = [("TOOLWAY_LEASE_SECONDS", "2"), ("TOOLWAY_SHUTDOWN_SECONDS", "0")];
        let (mut app, _server) = with_model(App::with(&settings).await, &model).await;
        let mut events =
            app.stream("POST", "/v1/runs", request(json!({"servers": [], "input": "word ".repeat(800)}))).await;
        let started = events.find("run.started").await;
        events.find("text.delta").await;
        app.restart(signal).await;
        let run = app.run_reaching(&started, "completed").await;
        assert_eq!(counted(&app, &run).await, (1004 + output_tokens + 15, 1004 + output_tokens));
    }
}
