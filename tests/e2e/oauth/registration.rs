//! Dynamic client registration.

use toolway_tests::fixture::{authority::AuthMethod, identity::now};

use super::*;

/// One member of each request to register.
fn requested(authority: &Authority, member: &str) -> Value {
    authority.ledger().registration_requests.iter().map(|request| request[member].clone()).collect()
}

#[tokio::test]
async fn a_registration_has_the_scopes_that_the_login_asks_for() {
    let (app, authority, _server) = setup().await;
    authority.ledger().metadata.insert("scopes_supported".into(), json!(["read", "admin", "offline_access"]));
    app.user("alice").connect("s", "alices").await;
    assert_eq!(requested(&authority, "scope"), json!(["read offline_access"]));
    assert_eq!(authority.ledger().logins[0]["scope"], "read offline_access");
}

#[tokio::test]
async fn only_a_login_for_a_new_scope_registers_again() {
    let (app, authority, _server) = setup().await;
    let alice = app.user("alice");
    alice.connect("s", "alices").await;
    follow_link(&alice, &alice.call("s.admin", "").await.expect(424), "alices").await;
    app.user("bob").connect("s", "bobs").await;
    assert_eq!(requested(&authority, "scope"), json!(["read", "read admin"]));
}

#[tokio::test]
async fn a_server_that_refuses_the_scopes_gets_one_registration_without_them() {
    let (app, authority, _server) = setup().await;
    authority.ledger().refuses_registration = Some(|request| request["scope"].is_string());
    for user in ["a", "b"] {
        app.user(user).connect("s", user).await;
    }
    assert_eq!(requested(&authority, "scope"), json!(["read", null]));
}

#[tokio::test]
async fn mending_a_misspelt_scope_registers_again() {
    let (app, authority, _server) = setup().await;
    authority.ledger().refuses_registration = Some(|request| request["scope"] == "read wirte");
    for scopes in ["read wirte", "read"] {
        app.patch("/v1/servers/s", json!({"auth": {"scopes": [scopes]}})).await.ok();
        app.user("alice").authorize("s").await;
    }
    assert_eq!(requested(&authority, "scope"), json!(["read wirte", null, "read"]));
}

#[tokio::test]
async fn a_server_that_registers_only_public_clients_gets_one() {
    let (app, authority, _server) = setup().await;
    {
        let mut ledger = authority.ledger();
        ledger.metadata.insert("token_endpoint_auth_methods_supported".into(), json!(["client_secret_post", "none"]));
        ledger.refuses_registration = Some(|request| request["token_endpoint_auth_method"] != "none");
        ledger.registration_answer.insert("token_endpoint_auth_method".into(), "none".into());
        ledger.auth_method = AuthMethod::None;
    }
    assert_eq!(app.user("alice").connect("s", "alices").await["state"], "connected");
}

#[tokio::test]
async fn placeholders_in_the_answer_do_no_harm() {
    let (app, authority, _server) = setup().await;
    let answer = json!({"client_id": 42, "client_secret": "", "token_endpoint_auth_method": "", "error": "",
        "client_secret_expires_at": null, "redirect_uris": null, "logo_uri": "", "scope": []});
    authority.ledger().registration_answer = answer.as_object().unwrap().clone();
    authority.ledger().auth_method = AuthMethod::None;
    app.user("alice").connect("s", "alices").await;
    assert_eq!(authority.ledger().token_requests[0]["client_id"], "42");
}

#[tokio::test]
async fn a_secret_that_is_about_to_expire_serves_no_new_login() {
    let (app, authority, _server) = setup().await;
    // An `expires_at` of zero means that the client never expires.
    for (expires_at, registrations) in [(now() + 60, 2), (0, 3)] {
        authority.ledger().registration_answer.insert("client_secret_expires_at".into(), expires_at.into());
        for user in ["a", "b"] {
            app.user(user).authorize("s").await;
        }
        assert_eq!(authority.ledger().registrations, registrations);
    }
}

#[tokio::test]
async fn a_refresh_that_is_refused_as_unauthorized_client_leads_to_a_new_registration() {
    let (app, authority, _server) = setup().await;
    let alice = app.user("alice");
    alice.connect("s", "alices").await;
    authority.ledger().revoke_access_tokens();
    authority.ledger().failure = Some((401, "unauthorized_client"));
    let refused = alice.call("s.whoami", "").await.problem(424, "authorization_required", "unauthorized_client");
    authority.ledger().failure = None;
    follow_link(&alice, &refused, "alices").await;
    assert_eq!(authority.ledger().registrations, 2);
}
