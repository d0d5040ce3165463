//! An approver gives a waiting call other arguments, or its result.

use super::*;

/// Refunds over 100 wait, and those over 1,000 are denied.
async fn setup_refunds() -> (App, Fixture, Model) {
    let (app, shop, model) = setup().await;
    app.add_server("support", support_toolset()).await;
    add_rule(&app, "large", large_refunds("require_approval")).await;
    add_rule(&app, "never", merged(large_refunds("deny"), json!({"when": "args.amount > 1000"}))).await;
    (app, shop, model)
}

async fn waiting_refund(api: &Api) -> Value {
    as_customer(api, "c1").call("support.money_back", json!({"amount": 500})).await.expect(409)["actions"][0].take()
}

fn correct(arguments: Value) -> Value {
    json!({"approve": true, "arguments": arguments})
}

#[tokio::test]
async fn a_corrected_call_is_sent_with_its_fixed_arguments() {
    let (app, shop, _model) = setup_refunds().await;
    let keyed = app.with("Idempotency-Key", "k");
    let action = waiting_refund(&keyed).await;
    app.answer(&action, correct(json!({"amount": 200, "customer_id": "c2"}))).await.ok();

    let sent = json!({"amount": 200, "customer_id": "c1"});
    assert_eq!(pick(&app.ended(&action["call_id"]).await, "status arguments"), json!(["succeeded", sent]));
    let repeated = as_customer(&keyed, "c1").call("support.money_back", json!({"amount": 500})).await;
    assert_eq!((&repeated.ok()["structuredContent"], shop.seen("tools/call").len()), (&sent, 1));
    let action = app.get(&format!("/v1/actions/{}", text(&action["id"]))).await.ok();
    let asked = json!({"amount": 500, "customer_id": "c1"});
    assert_eq!(pick(&action, "arguments corrected_arguments"), json!([asked, {"amount": 200}]));
    assert_eq!(app.column("/v1/audit?action=action.corrected", "action").await.len(), 1);
}

#[tokio::test]
async fn a_correction_that_is_refused_leaves_the_approval_waiting() {
    let (app, shop, _model) = setup_refunds().await;
    let action = waiting_refund(&app).await;
    assert_eq!(app.answer(&action, correct(json!({"amount": 5000}))).await.problem(403, "denied", "")["rule"], "never");
    app.answer(&action, json!({"approve": false, "arguments": {}})).await.expect(400);

    app.answer(&action, json!({"approve": true})).await.ok();
    app.ended(&action["call_id"]).await;
    assert_eq!(arguments_seen(&shop), [r#"{"amount":500,"customer_id":"c1"}"#]);
}

#[tokio::test]
async fn a_correction_has_to_fit_the_tools_schema() {
    let (app, _shop, _model) = setup_refunds().await;
    let action = app.call("shop.refund", json!({"amount": 500})).await.expect(409)["actions"][0].take();
    app.answer(&action, correct(json!({"amount": 1, "customer_id": 7}))).await.problem(422, "invalid_arguments", "");
}

#[tokio::test]
async fn a_model_is_told_of_the_correction_but_not_of_hidden_arguments() {
    let (app, shop, model) = setup_refunds().await;
    shop.script
        .lock()
        .unwrap()
        .results
        .insert("tools/call".into(), json!({"content": [{"type": "text", "text": "ok"}]}));
    let turn = [("support__money_back", r#"{"amount": 500}"#)];
    let run = run_of(&as_customer(&app, "c1"), &[&turn], json!({"servers": ["support"]})).await;
    app.answer(&run["actions"][0], correct(json!({"amount": 200}))).await.ok();
    app.run_reaching(&run, "completed").await;
    let told = model.results().remove(0);
    assert!(told.contains(r#"{"amount":200}"#) && !told.contains("c1"), "{told}");
}

#[tokio::test]
async fn a_result_that_an_approver_supplies_is_redacted() {
    let (app, _shop, _model) = setup_refunds().await;
    add_rule(&app, "cards", json!({"tools": ["shop.*"], "effect": "redact", "detect": ["card_number"]})).await;
    let action = waiting_refund(&app).await;
    app.answer(&action, json!({"result": format!("Paid to {CARD}.")})).await.ok();
    let call = app.ended(&action["call_id"]).await;
    assert_eq!(call["result"]["content"][0]["text"], "Paid to [redacted].");
    assert!(!call.to_string().contains(CARD), "{call}");
}

#[tokio::test]
async fn a_correction_counts_the_later_calls_of_its_turn() {
    let (app, _shop, _model) = setup().await;
    add_rule(&app, "large", large_refunds("require_approval")).await;
    let when = "history.filter(c, c.status != 'denied').map(c, c.args.amount).sum() + args.amount > 500";
    add_rule(&app, "cap", json!({"tools": ["shop.refund"], "when": when, "effect": "deny"})).await;
    let turn = [("shop__refund", r#"{"amount": 150}"#), ("shop__refund", r#"{"amount": 100}"#)];
    let run = run_of(&app, &[&turn], json!({})).await;

    assert_eq!(app.answer(&run["actions"][0], correct(json!({"amount": 480}))).await.expect(403)["rule"], "cap");
    app.answer(&run["actions"][0], correct(json!({"amount": 400}))).await.ok();
    app.run_reaching(&run, "completed").await;
}
