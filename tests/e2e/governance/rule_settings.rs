//! Saving, changing and deleting rules.

use super::*;

#[tokio::test]
async fn a_rule_that_is_not_valid_is_refused_with_the_cause() {
    let app = App::start().await;
    for (change, cause) in [
        (json!({"when": "args.amount > 1 &&\n  args.amount <"}), "line 2, column 16"),
        (json!({"when": "arg.amount > 1"}), "line 1, column 1: there is no variable `arg`"),
        (json!({"when": "1 + ".repeat(3000)}), "8192 bytes"),
        (json!({"tools": []}), "`tools` cannot be empty"),
        (json!({"effect": "block"}), "`block`"),
        (json!({"effect": "redact"}), "`detect` or `patterns`"),
        (json!({"effect": "redact", "patterns": ["a", "("]}), "`patterns[1]`"),
        (json!({"effect": "hook"}), "needs a `url`"),
        (json!({"detect": ["email"]}), "only with the effect `redact`"),
        (json!({"tenants": ["acme"]}), "`tenants`"),
    ] {
        app.put("/v1/rules/r", merged(large_refunds("deny"), change)).await.problem(400, "invalid_request", cause);
    }
    assert_eq!(app.column("/v1/rules", "name").await, [""; 0]);
}

#[tokio::test]
async fn an_edit_honours_its_condition_and_a_dry_run_stores_nothing() {
    let app = App::start().await;
    let created = app.put("/v1/rules/r", large_refunds("deny")).await;
    let unless_changed = app.with("If-Match", created.header("etag").unwrap());
    assert_eq!(app.patch("/v1/rules/r?dry_run=true", json!({"mode": "log"})).await.ok()["mode"], "log");
    app.patch("/v1/rules/r", json!({"when": "("})).await.expect(400);
    assert_eq!(app.put("/v1/rules/r", "").await.ok(), created.expect(201));

    assert_eq!(unless_changed.patch("/v1/rules/r", json!({"when": null})).await.ok()["when"], Value::Null);
    unless_changed.delete("/v1/rules/r").await.problem(412, "precondition_failed", "");
    app.put("/v1/rules/r", app.get("/v1/rules/r").await.ok()).await.ok();
    app.delete("/v1/rules/r").await.expect(204);
    let audited = app.column("/v1/audit", "action").await;
    assert!(["rule.created", "rule.updated", "rule.deleted"].iter().all(|it| audited.contains(&json!(it))));
}

#[tokio::test]
async fn a_key_that_is_restricted_to_some_tools_cannot_change_rules() {
    let app = App::start().await;
    add_rule(&app, "r", large_refunds("deny")).await;
    let key = app.new_key(json!({"allowed_tools": ["shop.*"]})).await;
    key.delete("/v1/rules/r").await.expect(403);
    key.put("/v1/rules/spy", json!({"tools": ["*"], "effect": "hook", "url": "http://127.0.0.1:1"})).await.expect(403);
}
