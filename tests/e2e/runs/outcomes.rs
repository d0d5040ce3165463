//! A run is not reported as completed if it could not get its tools or an answer.

use axum::{Json, http::StatusCode, response::IntoResponse};
use toolway_tests::fixture::model::{call, say, stalling, turn_of};

use super::*;

fn failure(run: &Value) -> Value {
    json!([run["status"], run["error"]["code"], run["error"]["retryable"]])
}

#[tokio::test]
async fn runs_wait_out_the_failover_of_a_frozen_worker() {
    // This uses the default lease, because a run waits just that long for a server that its request did not name.
    let mut fleet = Fleet::start(1, 1, &[]).await;
    let _server = fleet.fixture("s", json!({}), json!({})).await;
    let model = Model::scripted([call(&[("s__count", "{}")]), say("Done.")]).await;
    fleet.set("PUT", "/v1/providers/p", model.provider()).await;
    fleet.call("s.count", "").await.ok();
    fleet.cluster.workers.push(fleet.cluster.new_node("worker").await);
    fleet.cluster.settle().await;

    fleet.cluster.workers[0].signal(Signal::STOP);
    for run in join_all([json!({}), json!({"servers": ["s"]})].map(|options| run(&fleet, options))).await {
        assert_eq!((statuses(&run), &run["server_errors"]), (vec!["succeeded"], &json!([])), "{run}");
    }
    fleet.cluster.workers[0].signal(Signal::CONT);
}

#[tokio::test]
async fn a_run_that_can_reach_none_of_its_servers_fails() {
    let (app, _server, model) = setup([say("Hello.")]).await;
    let (_port, closed) = refusing_port();
    app.add_server("down", json!({"url": format!("http://{closed}/mcp")})).await;
    let named = run(&app, json!({"servers": ["down"]})).await;
    app.delete("/v1/servers/s").await.expect(204);
    for run in [named, run(&app, json!({})).await] {
        assert_eq!(failure(&run), json!(["failed", "upstream_unavailable", true]));
        assert_eq!(run["server_errors"][0]["server"], "down");
    }
    assert!(model.requests().is_empty());
}

#[tokio::test]
async fn a_conversation_whose_only_server_has_gone_down_fails() {
    let (app, server, _model) = setup([say("Hello.")]).await;
    let first = run(&app, json!({"servers": ["s"]})).await;
    app.delete("/v1/sessions").await.expect(204);
    server.intercept(|_| Some(StatusCode::BAD_GATEWAY.into_response()));
    let second = run(&app, json!({"previous_run": first["id"]})).await;
    assert_eq!(failure(&second), json!(["failed", "upstream_unavailable", true]));
}

#[tokio::test]
async fn a_provider_that_hangs_until_the_timeout_fails_the_run() {
    let model = Model::start(|request, _| match turn_of(request) {
        0 if request["tools"].is_array() => {
            Say { text: "Let me see.".into(), ..call(&[("s__count", "")]) }.response(request)
        }
        _ => stalling(""),
    })
    .await;
    let (app, _server) = with_model(App::start().await, &model).await;
    let options = [json!({"timeout_seconds": 2, "servers": []}), json!({"timeout_seconds": 2})];
    for run in join_all(options.map(|options| run(&app, options))).await {
        assert_eq!(failure(&run), json!(["failed", "timeout", true]));
    }
}

#[tokio::test]
async fn a_provider_that_hangs_is_a_504_on_chat_completions() {
    let model = Model::start(|_, _| stalling("")).await;
    let (app, _server) = with_model(App::start().await, &model).await;
    let chat =
        json!({"model": "p/m", "messages": [{"role": "user", "content": "Go."}], "toolway": {"timeout_seconds": 1}});
    app.post("/v1/chat/completions", chat).await.problem(504, "timeout", "`timeout_seconds`");
}

#[tokio::test]
async fn text_that_was_written_before_the_timeout_is_the_answer() {
    let model = Model::start(|_, _| stalling("So far")).await;
    let (app, _server) = with_model(App::start().await, &model).await;
    let run = with_enough_seconds(async |seconds| {
        let run = run(&app, json!({"timeout_seconds": seconds, "servers": []})).await;
        (run["status"] != "failed").then_some(run)
    })
    .await;
    assert_eq!((ending(&run), text(&run["output_text"])), (("completed", "timeout"), "So far"));
}

#[tokio::test]
async fn an_empty_turn_is_asked_for_again_and_is_never_an_answer() {
    let (app, _server, model) = setup([say(" \n")]).await;
    let run = run(&app, json!({})).await;
    assert_eq!((ending(&run), model.requests().len()), (("failed", "upstream_error"), 2));
    assert_eq!(run["usage"]["total_tokens"], 30);
}

#[tokio::test]
async fn an_outage_is_retryable_and_a_refusal_is_not() {
    let model = Model::start(|request, _| {
        let (status, code) = text(&request["model"]).split_once(' ').unwrap();
        let error = Json(json!({"error": {"message": "no", "code": code}}));
        (status.parse::<StatusCode>().unwrap(), [("retry-after-ms", "1")], error).into_response()
    })
    .await;
    let (app, _server) = with_model(App::start().await, &model).await;
    for (answer, is_retryable) in
        [("503 down", true), ("429 busy", true), ("400 bad", false), ("429 insufficient_quota", false)]
    {
        let run = run(&app, json!({"model": format!("p/{answer}")})).await;
        assert_eq!(failure(&run), json!(["failed", "upstream_error", is_retryable]), "{answer}");
    }
}

#[tokio::test]
async fn a_key_of_one_letter_does_not_garble_an_error() {
    let app = App::start().await;
    let provider = Fixture::start(json!({})).await;
    let refusal = json!({"error": {"message": "the limit is 200000 tokens"}});
    provider.intercept(move |_| Some((StatusCode::BAD_REQUEST, Json(&refusal)).into_response()));
    let settings = json!({"kind": "openai_chat", "base_url": provider.served.url("/v1"), "api_key": "k"});
    app.put("/v1/providers/p", settings).await.expect(201);
    assert!(text(&run(&app, json!({})).await["error"]["detail"]).ends_with("the limit is 200000 tokens"));
}
