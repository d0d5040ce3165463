//! The ways in which the gateway gets a client id at an authorization server.

use toolway_tests::fixture::authority::CLIENT_SECRET;

use super::*;

#[tokio::test]
async fn one_registration_serves_all_users_until_it_is_forgotten() {
    let (app, authority, _server) = setup().await;
    for user in ["a", "b"] {
        app.user(user).connect("s", user).await;
    }
    let page = reqwest::Url::parse(&app.user("c").authorize("s").await).unwrap();
    let state = page.query_pairs().find(|(name, _)| name == "state").unwrap().1;
    let issuer = authority.describe("")["authorization_servers"][0].take();
    let claimed = format!("{}/oauth/callback?state={state}&error=invalid_client&iss={}", app.node.url, text(&issuer));
    assert_eq!(Browser::default().open(&claimed).await.query()["error"], "invalid_client");
    app.user("c").authorize("s").await;
    assert_eq!(authority.ledger().registrations, 1);
    authority.ledger().failure = Some((401, "invalid_client"));
    let returned = Browser::signed_in_as("c").open(&app.user("c").authorize("s").await).await;
    assert_eq!(returned.query()["error"], "invalid_client");
    authority.ledger().failure = None;
    app.user("c").connect("s", "c").await;
    assert_eq!(authority.ledger().registrations, 2);
}

#[tokio::test]
async fn a_registered_clients_secret_can_be_mended_and_goes_to_no_other_issuer() {
    let (app, authority, server) = setup().await;
    let set_auth = async |auth: Value| app.patch("/v1/servers/s", json!({"auth": auth})).await.ok();
    set_auth(json!({"client_id": "ours", "client_secret": CLIENT_SECRET, "scopes": ["read write"]})).await;
    let alice = app.user("alice");
    assert_eq!(alice.connect("s", "alices").await["scopes"], json!(["read", "write"]));
    assert_eq!(authority.ledger().logins[0]["client_id"], "ours");

    authority.ledger().revoke_access_tokens();
    set_auth(json!({"client_secret": "mistyped"})).await;
    alice.call("s.whoami", "").await.problem(424, "authorization_required", "invalid_client");
    set_auth(json!({"client_secret": CLIENT_SECRET})).await;
    assert_eq!(whoami(&alice).await, "alices");

    let impostor = Authority::start().await;
    let described = impostor.describe(&server.url());
    server.intercept(move |_| Some(axum::response::IntoResponse::into_response(axum::Json(&described))));
    alice.post("/v1/servers/s/authorize", "").await.problem(502, "upstream_error", "give it a new client");
    set_auth(json!({"client_secret": "rotated"})).await;
    alice.post("/v1/servers/s/authorize", "").await.problem(502, "upstream_error", "remove its `auth`");
    set_auth(Value::Null).await;
    set_auth(json!({"type": "oauth", "per_user": true, "client_id": "ours"})).await;
    // The stored secret has come back, and this request did not know it.
    alice.post("/v1/servers/s/authorize", "").await.problem(502, "upstream_error", "remove its `auth`");
    set_auth(Value::Null).await;
    set_auth(json!({"type": "oauth", "per_user": true, "client_id": "ours", "client_secret": "the-new-issuers"})).await;
    alice.get(CREDENTIAL).await.expect(404);
    alice.authorize("s").await;
    assert_eq!((authority.ledger().registrations, impostor.ledger().token_requests.len()), (0, 0));
}

#[tokio::test]
async fn the_metadata_document_is_the_client_where_it_is_supported() {
    let app = App::with(&[("TOOLWAY_PUBLIC_URL", "https://toolway.example/gateway/")]).await;
    let authority = Authority::start().await;
    let _server = app.oauth_server("s", &authority).await;
    authority.ledger().metadata.insert("client_id_metadata_document_supported".into(), true.into());
    let returned = Browser::signed_in_as("alices").open(&app.user("alice").authorize("s").await).await;
    assert_eq!(returned.url.path(), "/gateway/oauth/callback");
    let document = Api::new(&app.node.url).get("/oauth/client-metadata.json").await.ok();
    assert_eq!(document["client_id"], "https://toolway.example/gateway/oauth/client-metadata.json");
    let ledger = authority.ledger();
    let sent = json!([ledger.logins[0]["client_id"], [ledger.logins[0]["redirect_uri"]]]);
    assert_eq!((pick(&document, "client_id redirect_uris"), ledger.registrations), (sent, 0));
}

#[tokio::test]
async fn client_credentials_are_fetched_once_renewed_and_widened_with_no_user() {
    let (app, authority, _server) = setup().await;
    let auth =
        json!({"type": "client_credentials", "per_user": null, "client_id": "ours", "client_secret": "mistyped"});
    app.patch("/v1/servers/s", json!({"auth": auth})).await.ok();
    app.call("s.whoami", "").await.problem(424, "authorization_required", "invalid_client");
    app.patch("/v1/servers/s", json!({"auth": {"client_secret": CLIENT_SECRET}})).await.ok();
    authority.ledger().token_requests.clear();

    let users: Vec<_> = (0..10).map(|user| app.user(&user.to_string())).collect();
    for expected_requests in [1, 2] {
        assert_eq!(join_all(users.iter().map(whoami)).await, ["the machine"; 10]);
        assert_eq!(authority.ledger().token_requests.len(), expected_requests);
        authority.ledger().revoke_access_tokens();
    }
    assert_eq!(app.call("s.admin", "").await.said(), "the machine");
    assert_eq!(authority.ledger().token_requests.pop().unwrap()["scope"], "read admin");
}

#[tokio::test]
async fn an_endpoint_in_the_metadata_is_reached_only_through_the_egress_guard() {
    let (app, authority, _server) = setup().await;
    // Only 127.0.0.1 is allowed.
    let listener = std::net::TcpListener::bind("127.0.0.2:0").unwrap();
    let endpoint = format!("http://{}/register", listener.local_addr().unwrap());
    authority.ledger().metadata.insert("registration_endpoint".into(), endpoint.into());
    app.user("alice").post("/v1/servers/s/authorize", "").await.problem(422, "egress_denied", "127.0.0.2");
    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err());
}
