//! OAuth without discovery: configured endpoints and parameters.

use axum::{Json, Router, http::HeaderMap};
use toolway_tests::fixture::authority::{AuthMethod, CLIENT_SECRET};

use super::*;

const SERVER: &str = "/v1/servers/s";

/// An app whose server `s` has the endpoints of an authorization server that discovery would refuse.
async fn configured(more: Value) -> (App, Authority, Fixture) {
    let (app, authority, server) = setup().await;
    authority.ledger().metadata.insert("issuer".into(), "https://other.example".into());
    authority.ledger().auth_method = AuthMethod::Post;
    let auth = merged(merged(authority.configured(), json!({"per_user": true})), more);
    app.put(SERVER, json!({"url": server.url(), "auth": auth})).await.ok();
    (app, authority, server)
}

async fn login_params(app: &App) -> std::collections::HashMap<String, String> {
    reqwest::Url::parse(&app.user("alice").authorize("s").await).unwrap().query_pairs().into_owned().collect()
}

#[tokio::test]
async fn the_server_still_names_the_scopes() {
    let (app, _authority, _server) = configured(json!({})).await;
    assert_eq!(app.user("alice").connect("s", "alices").await["scopes"], json!(["read"]));
    assert_eq!(whoami(&app.user("alice")).await, "alices");
}

#[tokio::test]
async fn with_scopes_a_login_asks_the_server_nothing() {
    let (app, _authority, server) = configured(json!({"scopes": ["read"]})).await;
    app.user("alice").connect("s", "alices").await;
    assert_eq!(server.served.connections(), 0);
}

#[tokio::test]
async fn parameters_change_a_login_that_uses_discovery() {
    let (app, _authority, _server) = setup().await;
    app.patch(SERVER, json!({"auth": {"authorization_params": {"audience": "a b&c", "scope": null}}})).await.ok();
    let sent = login_params(&app).await;
    assert_eq!((sent["audience"].as_str(), sent.get("scope")), ("a b&c", None));
}

#[tokio::test]
async fn another_resource_goes_to_the_token_endpoint_too() {
    let (app, authority, _server) = configured(json!({"authorization_params": {"resource": "api://crm"}})).await;
    app.user("alice").connect("s", "alices").await;
    // The server refuses a token for that resource, which causes a refresh.
    app.user("alice").call("s.whoami", "").await.expect(424);
    let ledger = authority.ledger();
    let sent = ledger.logins.iter().chain(&ledger.token_requests).map(|form| form["resource"].as_str());
    assert_eq!(sent.collect::<Vec<_>>(), ["api://crm"; 3]);
}

#[tokio::test]
async fn a_null_in_a_patch_leaves_the_parameter_out() {
    let (app, _authority, _server) = configured(json!({"authorization_params": {"audience": "a", "hd": "b"}})).await;
    app.patch(SERVER, json!({"auth": {"authorization_params": {"resource": null, "audience": null}}})).await.ok();
    let shown = app.patch(SERVER, json!({"timeout_seconds": 5})).await.ok();
    assert_eq!(shown["auth"]["authorization_params"], json!({"hd": "b", "resource": null}));
    assert!(!login_params(&app).await.contains_key("resource"));
}

#[tokio::test]
async fn client_credentials_take_a_token_endpoint_with_parameters() {
    let machine = json!({"type": "client_credentials", "per_user": false, "authorization_endpoint": null,
        "authorization_params": {"audience": "crm"}});
    let (app, authority, _server) = configured(machine).await;
    assert_eq!(whoami(&app).await, "the machine");
    assert_eq!(authority.ledger().token_requests[0]["audience"], "crm");
}

#[tokio::test]
async fn a_changed_endpoint_gets_nothing_that_was_stored_for_the_old_one() {
    let (app, authority, server) = configured(json!({})).await;
    let alice = app.user("alice");
    let other = Authority::start().await;
    let original = app.get(SERVER).await.ok();
    let elsewhere = other.configured()["token_endpoint"].take();
    alice.connect("s", "alices").await;
    authority.ledger().revoke_access_tokens();
    for change in [
        json!({"token_endpoint": elsewhere}),
        json!({"token_endpoint": format!("{}?realm=other", text(&original["auth"]["token_endpoint"]))}),
        json!({"revocation_endpoint": elsewhere}),
        json!({"token_endpoint": null, "authorization_endpoint": null}),
    ] {
        let whole = json!({"url": server.url(), "auth": merged(original["auth"].clone(), change.clone())});
        for is_patch in [true, false] {
            let edited =
                if is_patch { app.patch(SERVER, json!({"auth": change})).await } else { app.put(SERVER, &whole).await };
            assert_eq!(edited.ok()["secrets"], json!([]), "{change}");
            alice.call("s.whoami", "").await.problem(424, "authorization_required", "nobody has signed in");
            assert_eq!(app.put(SERVER, &original).await.ok()["secrets"], json!(["auth.client_secret"]));
        }
    }
    assert_eq!((whoami(&alice).await, other.ledger().token_requests.len()), ("alices".into(), 0));
}

#[tokio::test]
async fn a_secret_for_a_discovered_issuer_does_not_go_to_a_configured_endpoint() {
    let (app, _authority, _server) = setup().await;
    let other = Authority::start().await;
    app.patch(SERVER, json!({"auth": {"client_id": "ours", "client_secret": CLIENT_SECRET}})).await.ok();
    let mut auth = other.configured();
    auth.as_object_mut().unwrap().remove("client_secret");
    app.patch(SERVER, json!({"auth": auth})).await.ok();
    let returned = Browser::signed_in_as("alices").open(&app.user("alice").authorize("s").await).await;
    assert_eq!(returned.query()["error"], "invalid_client");
}

#[tokio::test]
async fn a_login_survives_a_change_of_parameters() {
    let (app, _authority, _server) = configured(json!({})).await;
    app.user("alice").connect("s", "alices").await;
    app.patch(SERVER, json!({"auth": {"authorization_params": {"hd": "example.com"}}})).await.ok();
    assert_eq!(whoami(&app.user("alice")).await, "alices");
}

#[tokio::test]
async fn a_code_does_not_go_to_a_token_endpoint_that_is_not_its_issuers() {
    let (app, honest, _server) = setup().await;
    let other = Authority::start().await;
    let auth = merged(honest.configured(), json!({"token_endpoint": other.configured()["token_endpoint"]}));
    app.patch(SERVER, json!({"auth": auth})).await.ok();
    let returned = Browser::signed_in_as("alices").open(&app.user("alice").authorize("s").await).await;
    assert!(returned.query()["error_description"].contains("`iss`"));
    assert!(other.ledger().token_requests.is_empty());
}

/// Brings a browser back from a login with a made-up code, and gives the `error` that it is sent on with.
async fn error_after_callback(app: &App, iss: &str) -> String {
    let state = &login_params(app).await["state"];
    let callback = format!("{}/oauth/callback?state={state}&code=made-up&iss={iss}", app.node.url);
    Browser::default().open(&callback).await.query()["error"].clone()
}

#[tokio::test]
async fn an_issuer_may_name_a_token_endpoint_on_another_origin() {
    let (app, authority, _server) = configured(json!({})).await;
    let token_endpoint = authority.configured()["token_endpoint"].take();
    let metadata = move |headers: HeaderMap| {
        let issuer = format!("http://{}", headers["host"].to_str().unwrap());
        std::future::ready(Json(json!({"issuer": issuer, "token_endpoint": token_endpoint})))
    };
    let front = Served::start(Router::new().fallback(metadata)).await;
    app.patch(SERVER, json!({"auth": {"authorization_endpoint": front.url("/sign-in")}})).await.ok();
    assert_eq!(error_after_callback(&app, &front.url("")).await, "invalid_grant");
}

#[tokio::test]
async fn an_iss_on_a_foreign_origin_is_refused_without_a_request() {
    let (app, authority, _server) = configured(json!({})).await;
    let foreign = Served::start(Router::new()).await;
    assert_eq!(error_after_callback(&app, &foreign.url("")).await, "upstream_error");
    assert_eq!((foreign.connections(), authority.ledger().token_requests.len()), (0, 0));
}

#[tokio::test]
async fn a_configured_endpoint_is_reached_only_through_the_egress_guard() {
    // Only 127.0.0.1 is allowed.
    let listener = std::net::TcpListener::bind("127.0.0.2:0").unwrap();
    let machine = json!({"type": "client_credentials", "per_user": false, "authorization_endpoint": null,
        "token_endpoint": format!("http://{}/token", listener.local_addr().unwrap())});
    let (app, _authority, _server) = configured(machine).await;
    app.call("s.whoami", "").await.problem(422, "egress_denied", "127.0.0.2");
}

#[tokio::test]
async fn tenants_use_a_shared_servers_endpoints_without_seeing_them() {
    let app = App::start().await;
    let authority = Authority::start().await;
    let server = authority.protected_server().await;
    let auth = merged(authority.configured(), json!({"per_user": true, "authorization_params": {"hd": "a"}}));
    app.node.operator().put("/v1/shared/servers/s", json!({"url": server.url(), "auth": auth})).await.expect(201);
    app.user("alice").connect("s", "alices").await;
    assert_eq!(whoami(&app.user("alice")).await, "alices");
    assert_eq!(app.get(SERVER).await.ok()["auth"], json!({"type": "oauth", "per_user": true, "client_id": "ours"}));
}

#[tokio::test]
async fn settings_that_would_weaken_or_break_a_login_are_refused_by_name() {
    let app = App::start().await;
    let good = json!({"type": "oauth", "client_id": "ours", "authorization_endpoint": "https://id.example/authorize",
        "token_endpoint": "https://id.example/token"});
    let param = |name: &str, value: Value| json!({"authorization_params": {name: value}});
    let many: Value = (0..33).map(|number| (format!("p{number}"), "x")).collect();
    for (change, cause) in [
        (json!({"client_id": null}), "needs the `auth.client_id`"),
        (json!({"token_endpoint": null}), "needs both"),
        (json!({"authorization_endpoint": null}), "needs both"),
        (json!({"type": "client_credentials"}), "need the type `oauth`"),
        (json!({"type": "bearer", "client_id": null}), "need the type `oauth`"),
        (json!({"token_endpoint": "http://id.example/token"}), "`auth.token_endpoint` must be an HTTPS URL"),
        (json!({"token_endpoint": "https://me:secret@id.example/token"}), "`auth.token_endpoint` must be"),
        (json!({"authorization_endpoint": "javascript:alert(1)"}), "`auth.authorization_endpoint` must be"),
        (json!({"revocation_endpoint": "/revoke"}), "`auth.revocation_endpoint` must be"),
        (param("code_challenge", Value::Null), "cannot change `code_challenge`"),
        (param("code_challenge_method", "plain".into()), "cannot change `code_challenge_method`"),
        (param("Redirect_URI", "https://other.example".into()), "cannot change `Redirect_URI`"),
        (param("state", "fixed".into()), "cannot change `state`"),
        (param("request_uri", "https://other.example".into()), "cannot change `request_uri`"),
        (param("response_mode", "fragment".into()), "only to `query`"),
        (param("scope", "read".into()), "use `auth.scopes`"),
        (param("state[]", "a".into()), "needs names"),
        (param("hint", "x".repeat(2049).into()), "up to 2048 bytes"),
        (json!({"authorization_params": many}), "may have 32"),
    ] {
        let server = json!({"url": "https://crm.example/mcp", "auth": merged(good.clone(), change)});
        app.put(SERVER, server).await.problem(400, "invalid_request", cause);
    }
}
