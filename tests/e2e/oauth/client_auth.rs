//! How the client's secret is sent.

use toolway_tests::fixture::authority::AuthMethod;

use super::*;

/// A secret that both percent-encoding and percent-decoding would change.
const SECRET: &str = "hidden+secret/~=";

fn offer(authority: &Authority, methods: Value) {
    authority.ledger().metadata.insert("token_endpoint_auth_methods_supported".into(), methods);
}

#[tokio::test]
async fn post_is_preferred_where_both_methods_are_offered() {
    let (app, authority, _server) = setup().await;
    offer(&authority, json!(["client_secret_basic", "client_secret_post"]));
    authority.ledger().auth_method = AuthMethod::Post;
    app.user("alice").connect("s", "alices").await;
    let ledger = authority.ledger();
    assert_eq!(ledger.registration_requests[0]["token_endpoint_auth_method"], "client_secret_post");
    assert_eq!(ledger.token_requests.len(), 1);
}

#[tokio::test]
async fn the_method_that_a_registration_assigns_is_used_first() {
    let (app, authority, _server) = setup().await;
    offer(&authority, json!(["client_secret_basic", "client_secret_post"]));
    authority.ledger().registration_answer.insert("token_endpoint_auth_method".into(), "client_secret_basic".into());
    app.user("alice").connect("s", "alices").await;
    assert_eq!(authority.ledger().token_requests.len(), 1);
}

#[tokio::test]
async fn a_login_keeps_the_method_that_its_client_was_accepted_with() {
    let (app, authority, _server) = setup().await;
    app.patch("/v1/servers/s", json!({"auth": {"client_id": "ours", "client_secret": SECRET}})).await.ok();
    authority.ledger().client_secret = Some(SECRET);
    let cases = [
        (json!(["client_secret_post", "client_secret_basic"]), AuthMethod::Basic),
        (json!(["client_secret_basic"]), AuthMethod::RawBasic),
        (Value::Null, AuthMethod::Post),
    ];
    for (earlier_refreshes, (offered, accepted)) in cases.into_iter().enumerate() {
        let user = app.user(&format!("{accepted:?}"));
        offer(&authority, offered);
        authority.ledger().auth_method = accepted;
        user.connect("s", "an-account").await;
        authority.ledger().revoke_access_tokens();
        assert_eq!(whoami(&user).await, "an-account");
        assert_eq!(authority.ledger().refreshes(), earlier_refreshes + 1, "{accepted:?}");
    }
}

#[tokio::test]
async fn client_credentials_find_the_method_too() {
    let (app, authority, _server) = setup().await;
    offer(&authority, json!(["client_secret_post", "client_secret_basic"]));
    authority.ledger().client_secret = Some(SECRET);
    let auth = json!({"type": "client_credentials", "per_user": null, "client_id": "ours", "client_secret": SECRET});
    app.patch("/v1/servers/s", json!({"auth": auth})).await.ok();
    assert_eq!(whoami(&app).await, "the machine");
}

#[tokio::test]
async fn a_code_that_is_refused_is_not_sent_again() {
    let (app, authority, _server) = setup().await;
    authority.ledger().failure = Some((401, "invalid_grant"));
    let returned = Browser::signed_in_as("alices").open(&app.user("alice").authorize("s").await).await;
    assert_eq!((returned.query()["error"].as_str(), authority.ledger().token_requests.len()), ("invalid_grant", 1));
}
