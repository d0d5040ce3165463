//! Who can give a caller its attributes.

use toolway_tests::fixture::identity::IdentityProvider;

use super::*;

async fn setup_support() -> (App, Fixture, Model) {
    let (app, shop, model) = setup().await;
    app.add_server("support", support_toolset()).await;
    (app, shop, model)
}

async fn customer_of(api: &Api) -> Value {
    api.call("support.my_orders", "").await.ok()["structuredContent"]["customer_id"].take()
}

#[tokio::test]
async fn an_end_user_cannot_set_or_change_attributes() {
    let (app, shop, _model) = setup_support().await;
    let provider = IdentityProvider::start().await;
    app.change_tenant(json!({"jwt": provider.trusted_for("acme")})).await;
    let own = json!({"user": "alice", "attributes": {"customer_id": "c1"}});
    for user in [
        app.new_key(own.clone()).await,
        app.new_token(own).await,
        app.new_key(json!({"user": "alice"})).await,
        app.new_token(json!({"user": "alice"})).await,
        app.new_token(json!({"scopes": ["call"]})).await,
        app.with_token(&provider.key.sign(json!({}))),
    ] {
        as_customer(&user, "c2").call("support.my_orders", "").await.problem(403, "forbidden", "Toolway-Attributes");
        for path in ["/v1/tokens", "/v1/keys"] {
            user.post(path, json!({"attributes": {"customer_id": "c2"}})).await.expect(403);
        }
    }
    assert_eq!(shop.seen("tools/call").len(), 0);
}

#[tokio::test]
async fn a_keys_attributes_bind_all_that_it_sends_and_makes() {
    let (app, _shop, _model) = setup_support().await;
    let key = app.new_key(json!({"attributes": {"customer_id": "c1"}})).await;
    as_customer(&key, "c2").call("support.my_orders", "").await.problem(403, "forbidden", "`customer_id`");
    for path in ["/v1/tokens", "/v1/keys"] {
        key.post(path, json!({"attributes": {"customer_id": "c2"}})).await.problem(403, "forbidden", "`customer_id`");
    }
    let with_more = key.with("Toolway-Attributes", r#"{"plan": "gold"}"#);
    for caller in [key.new_token(json!({"user": "alice"})).await, key.new_key(json!({})).await, with_more] {
        assert_eq!(customer_of(&caller).await, "c1");
    }
}

#[tokio::test]
async fn only_the_listed_claims_of_an_identity_provider_become_attributes() {
    let (app, _shop, _model) = setup_support().await;
    let provider = IdentityProvider::start().await;
    let claims = json!({"customer_id": "c1", "staff": true, "attributes": {"staff": true}});
    let alice = app.with_token(&provider.key.sign(claims));
    app.change_tenant(json!({"jwt": provider.trusted_for("acme")})).await;
    alice.call("support.my_orders", "").await.problem(403, "forbidden", "`customer_id`");

    app.change_tenant(json!({"jwt": {"attribute_claims": ["customer_id"]}})).await;
    assert_eq!(customer_of(&alice).await, "c1");
    assert_eq!(alice.get("/v1/me").await.ok()["attributes"], json!({"customer_id": "c1"}));
}

#[tokio::test]
async fn a_header_that_is_no_flat_object_is_refused() {
    let app = App::start().await;
    for header in ["customer_id=c1", r#"{"a": {"b": 1}}"#, r#"{"a": 1, "a": 2}"#] {
        app.with("Toolway-Attributes", header).get("/v1/me").await.problem(
            400,
            "invalid_request",
            "Toolway-Attributes",
        );
    }
    let me = app.with("Toolway-Attributes", r#"{"name": "Zoë"}"#).get("/v1/me").await.ok();
    assert_eq!(me["attributes"], json!({"name": "Zoë"}));
}

#[tokio::test]
async fn a_run_keeps_its_callers_attributes_through_a_restart() {
    let (mut app, shop, _model) = setup_support().await;
    let turns: [&[_]; 2] = [&[("support__money_back", "{}")], &[("support__my_orders", "{}")]];
    let options = json!({"servers": ["support"], "require_approval": ["shop.refund"]});
    let run = run_of(&as_customer(&app, "c1"), &turns, options).await;

    app.restart(Signal::KILL).await;
    as_customer(&app, "c2").answer(&run["actions"][0], json!({"approve": true})).await.ok();
    app.run_reaching(&run, "completed").await;
    assert_eq!(arguments_seen(&shop), [r#"{"customer_id":"c1"}"#; 2]);
}

#[tokio::test]
async fn an_idempotency_key_never_replays_one_customers_run_for_another() {
    let (app, _shop, _model) = setup_support().await;
    let keyed = |customer| as_customer(&app, customer).with("Idempotency-Key", "k");
    let request = json!({"model": "p/m", "input": "[]"});
    let first = keyed("c1").post("/v1/runs", &request).await.ok();
    assert_eq!(keyed("c1").post("/v1/runs", &request).await.ok()["id"], first["id"]);
    keyed("c2").post("/v1/runs", &request).await.problem(422, "idempotency_mismatch", "");
}
