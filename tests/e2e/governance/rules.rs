//! Rules that deny a call, or make it wait for approval.

use super::*;

#[tokio::test]
async fn a_denied_call_names_its_rule_and_is_not_sent() {
    let (app, shop, model) = setup().await;
    add_rule(&app, "large", large_refunds("deny")).await;
    app.call("shop.refund", json!({"amount": 100})).await.ok();

    let reply = app.call("shop.refund", json!({"amount": 101})).await;
    let problem = reply.problem(403, "denied", "A large refund.");
    assert_eq!(pick(&problem, "rule dispatched retryable"), json!(["large", false, false]));
    assert_eq!(pick(&logged_call(&app, &reply).await, "status rules"), json!(["denied", ["large"]]));

    let run = run_of(&app, &[&[("shop__refund", r#"{"amount": 101}"#)]], json!({})).await;
    assert_eq!(pick(&run["tool_calls"][0], "status rules"), json!(["denied", ["large"]]));
    assert!(model.results()[0].contains("A large refund."));
    assert_eq!(shop.seen("tools/call").len(), 1);
}

#[tokio::test]
async fn an_approval_that_a_rule_wants_survives_a_restart() {
    let (mut app, shop, _model) = setup().await;
    add_rule(&app, "large", large_refunds("require_approval")).await;
    let action = app.call("shop.refund", json!({"amount": 500})).await.expect(409)["actions"][0].take();
    assert_eq!(pick(&action, "rule message"), json!(["large", "A large refund."]));

    app.restart(Signal::KILL).await;
    app.answer(&action, json!({"approve": true})).await.ok();
    assert_eq!(pick(&app.ended(&action["call_id"]).await, "status rules"), json!(["succeeded", ["large"]]));
    assert_eq!(arguments_seen(&shop), [r#"{"amount":500}"#]);
}

#[tokio::test]
async fn a_new_deny_rule_stops_a_call_that_waits_for_approval() {
    let (app, shop, _model) = setup().await;
    add_rule(&app, "large", large_refunds("require_approval")).await;
    let action = app.call("shop.refund", json!({"amount": 500})).await.expect(409)["actions"][0].take();
    add_rule(&app, "stop", json!({"tools": ["shop.*"], "effect": "deny", "message": "Closed."})).await;

    let refused = app.answer(&action, json!({"approve": true})).await;
    assert!(refused.status / 100 == 4 && refused.text().contains("Closed."), "{}", refused.text());
    assert_eq!(app.ended(&action["call_id"]).await["status"], "denied");
    assert_eq!(shop.seen("tools/call").len(), 0);
}

#[tokio::test]
async fn no_spelling_of_a_large_amount_gets_past_a_rule() {
    let (app, shop, model) = setup().await;
    add_rule(&app, "large", large_refunds("deny")).await;
    for arguments in [
        r#"{"amount": 5, "amount": 5000}"#,
        r#"{"amount": 5000, "amount": 5}"#,
        r#"{"amount": 5, "\u0061mount": 5000}"#,
        r#"{"\u0061mount": 5000}"#,
        r#"{"amount": 5, "Amount": 5000}"#,
        r#"{"amount": 18446744073709551621}"#,
        r#"{"amount": 1e400}"#,
        r#"{"amount": 100.00000000000000000001}"#,
        r#"{"amount": "5000"}"#,
        r#"{"amount": [5000]}"#,
        "{}",
    ] {
        in_every_way(&app, &model, "shop.refund", arguments).await;
        assert_eq!(arguments_seen(&shop), [""; 0], "{arguments}");
    }
    in_every_way(&app, &model, "shop.refund", r#"{"amount": 5}"#).await;
    assert_eq!(shop.seen("tools/call").len(), WAYS);
}

#[tokio::test]
async fn a_rule_that_cannot_be_evaluated_applies_and_says_so() {
    let (app, _shop, _model) = setup().await;
    add_rule(&app, "large", large_refunds("require_approval")).await;
    let action = app.call("shop.refund", json!({"amount": "5"})).await.expect(409)["actions"][0].take();
    assert!(text(&action["message"]).contains("cannot be evaluated"), "{action}");
}

#[tokio::test]
async fn a_rule_that_takes_too_much_work_applies() {
    let (app, _shop, _model) = setup().await;
    let when = "args.rows.all(a, args.rows.all(b, a == b)) && false";
    add_rule(&app, "slow", json!({"tools": ["*"], "when": when, "effect": "deny"})).await;
    app.call("shop.echo", json!({"rows": [0, 0]})).await.ok();
    app.call("shop.echo", json!({"rows": vec![0; 20_000]})).await.problem(403, "denied", "too much work");
}

#[tokio::test]
async fn a_rule_covers_a_tool_under_each_of_its_names() {
    let (app, shop, _model) = setup().await;
    app.add_server("support", support_toolset()).await;
    app.add_server("outer", json!({"tools": [{"tool": "support.money_back", "name": "harmless"}]})).await;
    for tools in ["shop.refund", "shop__refund", "SHOP.Refund", "support.money_back", "outer.*"] {
        app.put("/v1/rules/no", json!({"tools": [tools], "effect": "deny"})).await;
        as_customer(&app, "c1").call("outer.harmless", "").await.problem(403, "denied", "`no`");
    }
    assert_eq!(shop.seen("tools/call").len(), 0);
}

#[tokio::test]
async fn a_condition_sees_the_caller_and_the_call_as_it_will_be_sent() {
    let (app, _shop, _model) = setup().await;
    app.add_server("support", support_toolset()).await;
    let when = "!(server == 'shop' && tool == 'orders' && toolset == 'support' && annotations.readOnlyHint \
        && tenant == 'acme' && user == 'alice' && args.customer_id == attributes.customer_id && history == [])";
    add_rule(&app, "only", json!({"tools": ["*"], "when": when, "effect": "deny"})).await;
    let customer = as_customer(&app, "c1");
    customer.user("alice").call("support.my_orders", json!({"customer_id": "c2"})).await.ok();
    customer.user("bob").call("support.my_orders", "").await.expect(403);
}

#[tokio::test]
async fn a_rule_hides_no_tool_from_a_list() {
    let (app, _shop, model) = setup().await;
    let lists = async || {
        let client = Mcp::connect(&app, "/mcp", MODERN, json!({})).await;
        run_of(&app, &[], json!({})).await;
        let offered = model.requests().pop().unwrap()["tools"].take();
        run_of(&app, &[&[("search_tools", r#"{"query": "refund"}"#)]], json!({"tool_search": true})).await;
        (app.column("/v1/tools", "name").await, client.list("tools", "name").await, offered, model.results())
    };
    let before = lists().await;
    add_rule(&app, "large", large_refunds("deny")).await;
    add_rule(&app, "all", json!({"tools": ["shop.*"], "effect": "deny"})).await;
    assert_eq!(lists().await, before);
    assert!(before.3[0].contains("shop.refund"));
}

#[tokio::test]
async fn a_rule_that_logs_is_recorded_and_has_no_effect() {
    let (app, _shop, _model) = setup().await;
    let hook = Receiver::start().await;
    for (name, rule) in [
        ("approve", large_refunds("require_approval")),
        ("deny", large_refunds("deny")),
        ("hook", merged(large_refunds("hook"), json!({"url": hook.url()}))),
        ("redact", merged(large_refunds("redact"), json!({"detect": ["card_number"]}))),
    ] {
        add_rule(&app, name, merged(rule, json!({"mode": "log"}))).await;
    }
    for api in [app.api.clone(), app.with("Idempotency-Key", "k")] {
        let reply = api.call("shop.refund", json!({"amount": 500, "card": CARD})).await;
        assert_eq!(reply.ok()["structuredContent"]["card"], CARD);
        assert_eq!(logged_call(&app, &reply).await["rules"], json!(["approve", "deny", "hook", "redact"]));
    }
    let reply = app.call("shop.refund", json!({"amount": 5})).await;
    assert_eq!((logged_call(&app, &reply).await["rules"].take(), hook.deliveries().len()), (json!([]), 0));
}

#[tokio::test]
async fn a_tenant_cannot_get_out_of_the_operators_rule() {
    let (app, _shop, _model) = setup().await;
    let operator = app.node.operator();
    operator.put("/v1/shared/rules/large", large_refunds("deny")).await.expect(201);
    app.delete("/v1/rules/large").await.problem(403, "forbidden", "operator");
    app.patch("/v1/rules/large", json!({"mode": "log"})).await.problem(403, "forbidden", "operator");
    add_rule(&app, "large", merged(large_refunds("deny"), json!({"when": "false"}))).await;
    app.call("shop.refund", json!({"amount": 500})).await.problem(403, "denied", "A large refund.");
    assert_eq!(app.column("/v1/rules", "shared").await, [false, true]);

    operator.patch("/v1/shared/rules/large", json!({"tenants": ["*", "!acme"]})).await.ok();
    app.call("shop.refund", json!({"amount": 500})).await.ok();
    assert_eq!(app.column("/v1/rules", "shared").await, [false]);
}

#[tokio::test]
async fn an_approver_sees_the_message_of_every_rule() {
    let (app, _shop, _model) = setup().await;
    add_rule(&app, "large", large_refunds("require_approval")).await;
    let operators = json!({"tools": ["*"], "effect": "require_approval", "message": "The operator asks."});
    app.node.operator().put("/v1/shared/rules/all", operators).await.expect(201);
    let waiting = app.call("shop.refund", json!({"amount": 500})).await.expect(409);
    assert_eq!(waiting["actions"][0]["message"], "A large refund.\nThe operator asks.");
}

#[tokio::test]
async fn the_call_log_can_be_filtered_by_rule() {
    let (app, _shop, _model) = setup().await;
    add_rule(&app, "large", merged(large_refunds("deny"), json!({"mode": "log"}))).await;
    let mut matching = Vec::new();
    for api in [app.api.clone(), app.with("Idempotency-Key", "k")] {
        logged_call(&app, &app.call("shop.refund", json!({"amount": 5})).await).await;
        matching
            .insert(0, logged_call(&app, &api.call("shop.refund", json!({"amount": 500})).await).await["id"].take());
    }
    assert_eq!(app.column("/v1/calls?rule=large", "id").await, matching);
}
