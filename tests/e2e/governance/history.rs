//! Rules that look at what a run has already done.

use super::*;

const READ: (&str, &str) = ("web__now", "{}");
const SEND: (&str, &str) = ("shop__echo", r#"{"to": "someone"}"#);

async fn setup_web() -> (App, Fixture, Model) {
    let (app, shop, model) = setup().await;
    app.add_server("web", json!({"builtin": "demo"})).await;
    let when = "history.exists(c, c.server == 'web')";
    add_rule(&app, "after-web", json!({"tools": ["shop.echo"], "when": when, "effect": "require_approval"})).await;
    (app, shop, model)
}

#[tokio::test]
async fn a_call_waits_only_after_the_run_has_read_the_web() {
    let (mut app, shop, _model) = setup_web().await;
    let run = run_of(&app, &[&[SEND], &[READ], &[SEND]], json!({})).await;
    assert_eq!((&run["actions"][0]["rule"], shop.seen("tools/call").len()), (&json!("after-web"), 1));

    app.restart(Signal::KILL).await;
    app.answer(&run["actions"][0], json!({"approve": true})).await.ok();
    app.run_reaching(&run, "completed").await;
    assert_eq!(shop.seen("tools/call").len(), 2);
}

#[tokio::test]
async fn history_has_the_whole_conversation_and_no_other() {
    let (mut app, _shop, _model) = setup_web().await;
    let clean = run_of(&app, &[], json!({})).await;
    let read = run_of(&app, &[&[READ]], json!({"previous_run": clean["id"]})).await;
    let later = run_of(&app, &[], json!({"previous_run": read["id"]})).await;
    app.restart(Signal::KILL).await;

    let status_after =
        async |run: &Value| run_of(&app, &[&[SEND]], json!({"previous_run": run["id"]})).await["status"].take();
    assert_eq!(status_after(&later).await, "requires_action");
    assert_eq!(status_after(&clean).await, "requires_action", "a second branch is the same conversation");
    assert_eq!(status_after(&run_of(&app, &[], json!({})).await).await, "completed");
    app.call("shop.echo", "").await.ok();
}

#[tokio::test]
async fn a_toolset_or_a_search_does_not_hide_where_a_call_went() {
    let (app, _shop, _model) = setup_web().await;
    app.add_server("set", json!({"tools": [{"tool": "web.now", "name": "look"}, {"tool": "shop.echo"}]})).await;
    let renamed = run_of(&app, &[&[("set__look", "{}")], &[("set__echo", "{}")]], json!({"servers": ["set"]})).await;
    let turns: [&[_]; 2] = [&[("call_tool", r#"{"name": "web.now"}"#)], &[("call_tool", r#"{"name": "shop.echo"}"#)]];
    let searched = run_of(&app, &turns, json!({"tool_search": true})).await;
    assert_eq!([&renamed["status"], &searched["status"]], ["requires_action"; 2]);
}

#[tokio::test]
async fn calls_of_one_turn_count_those_before_them() {
    let (app, shop, _model) = setup().await;
    let when = "history.filter(c, c.tool == 'refund' && c.args.amount > 0).size() >= 2";
    add_rule(&app, "two", json!({"tools": ["shop.refund"], "when": when, "effect": "deny"})).await;
    let refund = ("shop__refund", r#"{"amount": 1}"#);
    let run = run_of(&app, &[&[refund; 4], &[refund]], json!({})).await;
    let statuses: Vec<_> = run["tool_calls"].as_array().unwrap().iter().map(|call| &call["status"]).collect();
    assert_eq!(statuses, ["succeeded", "succeeded", "denied", "denied", "denied"]);
    assert_eq!(shop.seen("tools/call").len(), 2);
}

#[tokio::test]
async fn history_is_read_on_the_worker_that_holds_the_session() {
    let (fleet, shop, _model) = setup_cluster().await;
    let rule = json!({"tools": ["shop.echo"], "when": "history.exists(c, c.tool == 'refund')", "effect": "deny"});
    fleet.set("PUT", "/v1/rules/r", rule).await;
    let run = run_of(&fleet, &[&[SEND], &[("shop__refund", "{}")], &[SEND]], json!({})).await;
    assert_eq!((&run["tool_calls"][2]["status"], shop.seen("tools/call").len()), (&json!("denied"), 2));
}
