//! A user's tokens can be ended, and end with the user's erasure.

use toolway_tests::fixture::identity::{IdentityProvider, now};

use crate::support::*;

#[tokio::test]
async fn a_token_from_before_is_refused_and_a_later_one_works() {
    let app = App::start().await;
    let other_node = app.another_node().await;
    for path in ["/v1/users/alice/tokens", "/v1/users/alice"] {
        let alices = app.new_token(json!({"user": "alice"})).await;
        let bobs = app.new_token(json!({"user": "bob"})).await;
        let unused = app.new_token(json!({"user": "alice"})).await;
        let elsewhere = alices.at(&other_node.url);
        for api in [&alices, &elsewhere] {
            api.get("/v1/calls").await.ok();
        }
        app.delete(path).await.expect(204);
        for api in [&alices, &unused] {
            assert_refused(&api.get("/v1/calls").await);
        }
        until("the other node refuses it", async || elsewhere.get("/v1/calls").await.status == 401).await;
        for api in [bobs, app.new_token(json!({"user": "alice"})).await, app.user("alice")] {
            api.get("/v1/calls").await.ok();
        }
    }
}

#[tokio::test]
async fn a_user_of_the_same_name_in_another_tenant_keeps_their_tokens() {
    let app = App::start().await;
    let theirs = app.node.tenant("rival").await.new_token(json!({"user": "alice"})).await;
    app.delete("/v1/users/alice/tokens").await.expect(204);
    theirs.get("/v1/calls").await.ok();
}

#[tokio::test]
async fn an_identity_providers_token_from_before_an_erasure_is_refused() {
    let app = App::start().await;
    let provider = IdentityProvider::start().await;
    app.change_tenant(json!({"jwt": provider.trusted_for("acme")})).await;
    let signed = |issued_at: Option<u64>| app.with_token(&provider.key.sign(json!({"sub": "alice", "iat": issued_at})));
    let dated = signed(Some(now() - 5));
    let undated = signed(None);
    for api in [&dated, &undated] {
        api.get("/v1/calls").await.ok();
    }
    app.delete("/v1/users/alice").await.expect(204);
    for api in [&dated, &undated] {
        assert_refused(&api.get("/v1/calls").await);
    }
    signed(Some(now())).get("/v1/calls").await.ok();
}

#[tokio::test]
async fn the_streams_and_waiting_calls_of_an_ended_token_end() {
    let app = App::start().await;
    app.add_server("demo", json!({"builtin": "demo", "require_approval": ["*"]})).await;
    let token = app.new_token(json!({"user": "alice"})).await;
    let mut events = token.stream("GET", "/v1/events", "").await;
    let of_token = token.call("demo.now", "").await.expect(409);
    let of_backend = app.user("alice").call("demo.now", "").await.expect(409);
    app.delete("/v1/users/alice/tokens").await.expect(204);
    assert_eq!(events.find("error").await["code"], "unauthenticated");
    assert_eq!(app.column("/v1/actions?status=pending", "call_id").await, [text(&of_backend["call_id"])]);
    app.answer(&of_token["actions"][0], json!({"approve": true})).await.problem(409, "conflict", "revoked");
}
