//! Trying a rule on stored calls.

use super::*;

async fn make_refunds(app: &App, amounts: &[Value]) {
    let before = app.column("/v1/calls", "id").await.len();
    for amount in amounts {
        app.call("shop.refund", json!({"amount": amount})).await.ok();
    }
    until("they are logged", async || app.column("/v1/calls", "id").await.len() == before + amounts.len()).await;
}

#[tokio::test]
async fn a_rule_is_tried_whether_or_not_it_is_saved() {
    let (app, shop, _model) = setup().await;
    make_refunds(&app, &[json!(900)]).await;
    app.change_tenant(json!({"log_payloads": "all"})).await;
    make_refunds(&app, &[json!(5), json!(500), json!("7")]).await;

    let trial = app.post("/v1/rules/large/test", large_refunds("deny")).await.ok();
    assert_eq!(pick(&trial, "tried matched unevaluable skipped"), json!([3, 2, 1, 1]));
    let amounts: Vec<_> = trial["calls"].as_array().unwrap().iter().map(|call| &call["arguments"]["amount"]).collect();
    assert_eq!(amounts, [&json!("7"), &json!(500)]);
    assert_eq!(trial["reasons"], json!({text(&trial["calls"][0]["id"]): "a value has the wrong type"}));

    app.post("/v1/rules/large/test", "").await.problem(404, "not_found", "large");
    add_rule(&app, "large", large_refunds("deny")).await;
    assert_eq!(app.post("/v1/rules/large/test", "").await.ok(), trial);
    assert_eq!(shop.seen("tools/call").len(), 4);
}

#[tokio::test]
async fn a_trial_sees_each_call_with_its_own_history_and_caller() {
    let (app, _shop, _model) = setup().await;
    app.add_server("support", support_toolset()).await;
    let (orders, refund) = (("support__my_orders", "{}"), ("support__money_back", "{}"));
    let mut runs = Vec::new();
    for customer in ["c1", "c2"] {
        let caller = as_customer(&app, customer).user("alice");
        runs.push(run_of(&caller, &[&[refund], &[orders], &[refund]], json!({"servers": ["support"]})).await);
    }

    let when = "history.exists(c, c.tool == 'orders') && attributes.customer_id == 'c1' && user == 'alice' \
        && !annotations.readOnlyHint";
    let trial = app.post("/v1/rules/r/test", json!({"tools": ["shop.*"], "when": when, "effect": "deny"})).await.ok();
    assert_eq!(pick(&trial, "tried matched unevaluable"), json!([6, 1, 0]));
    assert_eq!(&trial["calls"][0]["id"], present(&runs[0]["tool_calls"][2]["id"]));
}

#[tokio::test]
async fn a_rule_that_redacts_matches_the_results_in_which_it_finds_something() {
    let (app, _shop, _model) = setup().await;
    app.change_tenant(json!({"log_payloads": "all"})).await;
    make_refunds(&app, &[json!(5), json!(CARD)]).await;
    let rule = json!({"tools": ["*"], "effect": "redact", "detect": ["card_number"]});
    assert_eq!(pick(&app.post("/v1/rules/r/test", rule).await.ok(), "tried matched"), json!([2, 1]));
}

#[tokio::test]
async fn a_trial_asks_no_hook() {
    let (app, _shop, _model) = setup().await;
    let hook = Receiver::start().await;
    make_refunds(&app, &[json!(5)]).await;
    let trial = app.post("/v1/rules/r/test", json!({"tools": ["*"], "effect": "hook", "url": hook.url()})).await.ok();
    assert_eq!((&trial["matched"], hook.deliveries().len()), (&json!(1), 0));
}

#[tokio::test]
async fn a_trial_sees_the_calls_of_one_turn_as_the_rule_would_have() {
    let (app, _shop, _model) = setup().await;
    let when = "history.exists(c, c.status == 'succeeded')";
    add_rule(&app, "r", json!({"tools": ["*"], "when": when, "effect": "deny", "mode": "log"})).await;
    let refund = ("shop__refund", "{}");
    run_of(&app, &[&[refund, refund, refund], &[refund]], json!({})).await;
    let live = app.column("/v1/calls?rule=r", "id").await;
    let trial = app.post("/v1/rules/r/test", "").await.ok();
    assert_eq!((vec![trial["calls"][0]["id"].clone()], &trial["matched"]), (live, &json!(1)));
}
