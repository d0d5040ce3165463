//! Continuing a conversation with `previous_run`.

use toolway_tests::fixture::model::{KINDS, call, say};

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
