use crate::support::*;

#[tokio::test]
async fn put_patch_and_paging_follow_the_conventions() {
    let app = App::start().await;
    let operator = app.node.operator();
    let made = operator
        .put("/v1/tenants/b", json!({"metadata": {"plan": "pro", "nul": "\0"}, "retention_days": 7}))
        .await
        .expect(201);
    assert_eq!(operator.put("/v1/tenants/b", &made).await.ok(), made);
    let patched =
        operator.patch("/v1/tenants/b", json!({"metadata": {"nul": null}, "retention_days": null})).await.ok();
    assert_eq!((&patched["metadata"], &patched["retention_days"]), (&json!({"plan": "pro"}), &Value::Null));
    operator.patch("/v1/tenants/b", json!({"egress_allow": ["http://x"]})).await.problem(
        400,
        "invalid_request",
        "egress_allow",
    );
    operator.patch("/v1/tenants/b", json!({"retention_days": 0})).await.problem(
        400,
        "invalid_request",
        "retention_days",
    );
    operator.patch("/v1/tenants/none", "").await.problem(404, "not_found", "none");

    let first = operator.get("/v1/tenants?limit=1").await.ok();
    let second = operator.get(&format!("/v1/tenants?limit=1&cursor={}", text(&first["next_cursor"]))).await.ok();
    assert_eq!(
        (&first["data"][0]["name"], &second["data"][0], &second["next_cursor"]),
        (&json!("acme"), &patched, &Value::Null)
    );
}

#[tokio::test]
async fn a_disabled_or_deleted_tenant_loses_its_keys_and_sessions_at_once() {
    let app = App::start().await;
    let server = app.fixture("s", json!({}), json!({})).await;
    let operator = app.node.operator();
    app.call("s.count", "").await.ok();
    operator.patch("/v1/tenants/acme", json!({"disabled": true})).await.ok();
    app.call("s.count", "").await.problem(403, "forbidden", "disabled");
    until("the session is closed", async || server.seen("DELETE").len() == 1).await;
    operator.patch("/v1/tenants/acme", json!({"disabled": false})).await.ok();
    app.call("s.count", "").await.ok();

    operator.delete("/v1/tenants/acme").await.expect(204);
    until("the session is closed", async || server.seen("DELETE").len() == 2).await;
    let namesake = app.node.tenant("acme").await;
    app.get("/v1/servers").await.problem(401, "unauthenticated", "");
    assert_eq!(namesake.column("/v1/calls", "id").await, [""; 0]);
}
