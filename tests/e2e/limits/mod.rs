//! A tenant's and a user's limits, load shedding and back-off.

mod backoff;
mod calls;
mod quotas;
mod rates;
mod shedding;

use crate::support::*;

#[tokio::test]
async fn limits_are_the_operators_and_a_wrong_one_is_named() {
    let app = App::start().await;
    let limits = json!({"requests_per_second": 50, "tokens_per_month": 5_000_000_000_u64, "per_user": {"sessions": 2}});
    app.change_tenant(json!({"limits": limits})).await;
    assert_eq!(app.node.operator().get("/v1/tenants/acme").await.ok()["limits"], limits);
    app.patch("/v1/tenants/acme", json!({"limits": null})).await.problem(403, "forbidden", "operator");
    for (limits, named) in [
        (json!({"requests_per_minute": 1}), "requests_per_minute"),
        (json!({"requests_per_second": 0}), "limits.requests_per_second"),
        (json!({"concurrent_calls": -1}), "concurrent_calls"),
        (json!({"per_user": {"sessions": 0}}), "limits.per_user.sessions"),
        (json!({"per_user": {"per_user": {}}}), "limits.per_user"),
    ] {
        let operator = app.node.operator();
        operator.put("/v1/tenants/acme", json!({"limits": limits})).await.problem(400, "invalid_request", named);
    }
}
