//! Continuing and listing conversations.

use toolway_tests::fixture::model::{KINDS, call, say, stalling};

use super::*;

#[tokio::test]
async fn a_conversation_keeps_its_start_and_its_reasoning_until_it_changes_them() {
    let (app, server, model) = setup([call(&[("s__count", "")]), say("One."), say("Two."), say("Three.")]).await;
    app.put("/v1/providers/p", model.provider_of("anthropic")).await.ok();
    let first = run(&app, json!({"instructions": "Be brief.", "disabled_tools": ["s.crash"]})).await;
    server.script.lock().unwrap().tools.push(json!({"name": "new"}));
    app.delete("/v1/sessions").await.expect(204);
    let second = run(&app, json!({"previous_run": first["id"], "input": "More."})).await;
    assert_eq!(
        (text(&second["output_text"]), &second["conversation"], &second["rounds"]),
        ("Two.", present(&first["conversation"]), &json!(1))
    );
    let thoughts = |request: &Value| request["messages"].to_string().matches("\"signature\"").count();
    let start = model.requests().remove(0);
    let asked = model.requests().pop().unwrap();
    assert_eq!(
        (&asked["system"], &asked["tools"], thoughts(&asked)),
        (present(&start["system"]), present(&start["tools"]), 2)
    );

    let third = run(&app, json!({"previous_run": second["id"], "servers": ["s"]})).await;
    let asked = model.requests().pop().unwrap();
    assert_eq!((text(&third["output_text"]), thoughts(&asked)), ("Three.", 0));
    assert!(asked["tools"].to_string().contains("s__new") && !asked["tools"].to_string().contains("s__crash"));
    run(&app, json!({"previous_run": third["id"]})).await;
    assert_eq!(thoughts(&model.requests().pop().unwrap()), 1);
    app.delete(&format!("/v1/runs/{}", text(&first["id"]))).await.problem(409, "conflict", text(&second["id"]));
    app.node.operator().delete("/v1/tenants/acme").await.expect(204);
}

#[tokio::test]
async fn a_conversation_moves_between_providers_and_past_calls_that_were_never_run() {
    let (app, server, model) = setup([call(&[("s__count", "")])]).await;
    let mut previous = Value::Null;
    for (place, kind) in KINDS.into_iter().cycle().take(5).enumerate() {
        app.put(&format!("/v1/providers/{kind}"), model.provider_of(kind)).await;
        let run =
            run(&app, json!({"model": format!("{kind}/m"), "previous_run": previous, "max_total_tokens": 1})).await;
        assert_eq!(
            (ending(&run), model.results().len()),
            (("completed", "max_tokens"), place),
            "{kind}: {}",
            run["error"]
        );
        previous = run["id"].clone();
    }
    assert_eq!(server.executions(), 0);
}

#[tokio::test]
async fn only_its_own_user_continues_a_run_once_it_has_ended_and_its_approvals_stay() {
    let (app, _server, _model) = setup([call(&[("s__count", "")])]).await;
    let alice = app.user("alice");
    let waiting = run(&alice, json!({"auto_execute": false})).await;
    let next = request(json!({"previous_run": waiting["id"]}));
    alice.post("/v1/runs", &next).await.problem(409, "conflict", "has not ended");
    app.post(&format!("/v1/runs/{}/cancel", text(&waiting["id"])), "").await.ok();
    app.user("bob").post("/v1/runs", &next).await.problem(404, "not_found", "run");
    app.post("/v1/runs", &next).await.problem(400, "invalid_request", "Toolway-User");
    alice.post("/v1/runs", merged(next.clone(), json!({"mode": "text"}))).await.problem(
        400,
        "invalid_request",
        "`mode`",
    );
    assert_eq!(alice.post("/v1/runs", &next).await.ok()["status"], "requires_action");
}

fn next_message(run: &Value) -> Value {
    json!({"conversation": run["conversation"], "input": "Never mind."})
}

#[tokio::test]
async fn a_conversation_keeps_its_model_its_parameters_and_its_functions() {
    let (app, _server, model) = setup([say("Hi.")]).await;
    let first = run(&app, json!({"params": {"seed": 1, "max_tokens": 9}, "tools": [lookup()], "servers": []})).await;
    app.post("/v1/runs", next_message(&first)).await.ok();
    let [asked_first, asked_next] = [0, 1].map(|at| pick(&model.requests()[at], "model seed max_tokens tools"));
    assert_eq!(asked_first, asked_next);

    app.put("/v1/providers/claude", model.provider_of("anthropic")).await.expect(201);
    app.post("/v1/runs", merged(next_message(&first), json!({"model": "claude/m", "tools": []}))).await.ok();
    let asked = model.requests().pop().unwrap();
    assert_eq!(
        (&asked["max_tokens"], &asked["tools"], asked["messages"].as_array().unwrap().len()),
        (&json!(9), &Value::Null, 5)
    );
}

#[tokio::test]
async fn conversations_are_listed_by_their_last_activity_for_their_own_user() {
    let (app, _server, _model) = setup([say("Hi.")]).await;
    let ann = app.user("ann");
    let old = run(&ann, json!({"input": "Where is\nmy order?"})).await;
    run(&ann, json!({"input": "Hello"})).await;
    run(&app.user("bob"), json!({"input": "Bob's"})).await;
    let latest = ann.post("/v1/runs", next_message(&old)).await.ok();

    let page = ann.get("/v1/conversations?limit=1").await.ok();
    let expected =
        json!([old["conversation"], "Where is my order?", latest["id"], old["created_at"], latest["created_at"]]);
    assert_eq!(pick(&page["data"][0], "id title latest_run created_at last_activity_at"), expected);
    assert_eq!(
        ann.column(&format!("/v1/conversations?cursor={}", text(&page["next_cursor"])), "title").await,
        ["Hello"]
    );
    app.user("bob").post("/v1/runs", next_message(&old)).await.problem(404, "not_found", "conversation");

    ann.delete(&format!("/v1/conversations/{}", text(&old["conversation"]))).await.expect(204);
    assert_eq!(app.column("/v1/conversations", "title").await, ["Bob's", "Hello"]);
}

#[tokio::test]
async fn a_new_message_declines_all_that_waits_and_goes_on() {
    let turns = [call(&[("s__count", ""), ("s__count", ""), ("lookup", r#"{"order": 1}"#)]), say("All right.")];
    let (app, server, model) = setup(turns).await;
    let waiting = run(&app, json!({"auto_execute": false, "tools": [lookup()]})).await;

    let invalid = merged(next_message(&waiting), json!({"max_rounds": 0}));
    app.post("/v1/runs", invalid).await.problem(400, "invalid_request", "max_rounds");
    assert_eq!(at_rest(&app, &waiting).await["status"], "requires_action");

    assert_eq!(app.post("/v1/runs", next_message(&waiting)).await.ok()["output_text"], "All right.");
    let ended = at_rest(&app, &waiting).await;
    assert_eq!((text(&ended["status"]), statuses(&ended), server.executions()), ("cancelled", vec!["denied"; 3], 0));
    assert!(model.request_count() == 2 && model.results().iter().all(|result| result.contains("a new message")));
}

#[tokio::test]
async fn a_repeated_message_is_the_same_run_and_two_different_ones_do_not_fork() {
    let model =
        Model::start(|request, earlier| if earlier < 2 { say("Hi.").response(request) } else { stalling("Hm") }).await;
    let (app, _server) = with_model(App::start().await, &model).await;
    let first = run(&app, json!({})).await;
    let keyed = app.with("Idempotency-Key", "k");
    let second = keyed.post("/v1/runs", next_message(&first)).await.ok();
    assert_eq!(keyed.post("/v1/runs", next_message(&first)).await.ok()["id"], second["id"]);

    let message = merged(next_message(&first), json!({"background": true}));
    let replies = futures_util::future::join_all((0..8).map(|_| app.post("/v1/runs", &message))).await;
    let mut statuses: Vec<_> = replies.iter().map(|reply| reply.status).collect();
    statuses.sort_unstable();
    assert_eq!(statuses, [202, 409, 409, 409, 409, 409, 409, 409]);
}

#[tokio::test]
async fn a_cancelled_turn_keeps_its_text_for_the_caller_and_for_the_model() {
    let model = Model::start(
        |request, earlier| if earlier == 0 { stalling("Once upon") } else { say("Yes.").response(request) },
    )
    .await;
    let (app, _server) = with_model(App::start().await, &model).await;
    let mut events = app.stream("POST", "/v1/runs", request(json!({}))).await;
    let id = events.find("run.started").await["id"].clone();
    events.find("text.delta").await;

    let cancelled = app.post(&format!("/v1/runs/{}/cancel", text(&id)), "").await.ok();
    assert_eq!(pick(&cancelled, "status output_text"), json!(["cancelled", "Once upon"]));
    assert_eq!(pick(&events.find("message.completed").await, "text interrupted"), json!(["Once upon", true]));
    app.post("/v1/runs", next_message(&cancelled)).await.ok();
    assert_eq!(model.requests()[1]["messages"][1]["content"], "Once upon");
}

#[tokio::test]
async fn a_deletion_that_is_refused_deletes_nothing() {
    let (app, _server, _model) = setup([say("Hi."), call(&[("s__count", "")]), say("Done.")]).await;
    let first = run(&app, json!({})).await;
    run(&app, json!({"previous_run": first["id"], "auto_execute": false})).await;
    run(&app, json!({"previous_run": first["id"]})).await;

    app.delete(&format!("/v1/conversations/{}", text(&first["conversation"]))).await.problem(409, "conflict", "cancel");
    assert_eq!(app.column("/v1/runs", "id").await.len(), 3);
}
