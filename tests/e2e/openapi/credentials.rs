//! The credentials of an OpenAPI service.

use toolway_tests::fixture::authority::bearer;

use super::*;

const CREDENTIAL: &str = "/v1/servers/shop/credential";

fn per_user() -> Value {
    json!({"auth": {"type": "bearer", "per_user": true}})
}

fn with_scheme(scheme: Value) -> Value {
    merged(shop(), json!({"security": [{"it": ["read"]}], "components": {"securitySchemes": {"it": scheme}}}))
}

fn with_flow(name: &str, authority: &Authority) -> Value {
    let endpoints = authority.configured();
    let flow =
        json!({"authorizationUrl": endpoints["authorization_endpoint"], "tokenUrl": endpoints["token_endpoint"]});
    with_scheme(json!({"type": "oauth2", "flows": {name: flow}}))
}

fn client_of(authority: &Authority, kind: &str) -> Value {
    json!({"auth": {"type": kind, "client_id": "ours", "client_secret": authority.configured()["client_secret"]}})
}

#[tokio::test]
async fn each_users_key_goes_into_the_query_and_is_masked_in_the_result() {
    let (app, rest) = setup(with_scheme(json!({"type": "apiKey", "in": "query", "name": "key"})), per_user()).await;
    let (ann, bob) = (app.user("ann"), app.user("bob"));
    ann.put(CREDENTIAL, json!({"token": "anns/secret+key1"})).await.expect(201);

    let reply = get_order(&ann, "1").await;
    assert_eq!(rest.calls()[0].target, "/orders/1?key=anns%2Fsecret%2Bkey1");
    assert!(reply.said().contains("key=[redacted]") && !reply.text().contains("secret"), "{}", reply.text());

    assert_eq!(tools(&bob).await.len(), 2);
    assert_eq!(get_order(&bob, "1").await.problem(424, "authorization_required", "this user's")["dispatched"], false);
    assert!(rest.calls().len() == 1 && rest.fetches().iter().all(|seen| !seen.target.contains("key")));
}

#[tokio::test]
async fn a_refused_credential_is_marked_unless_the_operation_needs_none() {
    let mut description = with_scheme(json!({"type": "http", "scheme": "bearer"}));
    description["paths"]["/login"] = json!({"get": {"security": []}});
    let (app, rest) = setup(description, per_user()).await;
    rest.intercept(|seen| {
        (!is_for_description(seen)).then(|| (StatusCode::UNAUTHORIZED, "Bad credentials").into_response())
    });
    let ann = app.user("ann");
    ann.put(CREDENTIAL, json!({"token": "expired-token"})).await.expect(201);

    assert_eq!(ann.call("shop.get_login", "").await.ok()["isError"], true);
    assert_eq!(ann.get(CREDENTIAL).await.ok()["state"], "connected");
    get_order(&ann, "1").await.problem(424, "authorization_required", "Bad credentials");
    until("it is marked", async || ann.get(CREDENTIAL).await.ok()["state"] == "failed").await;
}

#[tokio::test]
async fn a_description_that_changes_cannot_move_the_credential() {
    let (app, rest) = setup(shop(), json!({"auth": {"type": "bearer", "token": "the-secret-token"}})).await;
    let other = Rest::start("").await;
    let servers = json!([{"url": other.served.url("")}]);
    tools(&app).await;

    rest.describe(merged(shop(), json!({"servers": servers})));
    assert!(text(&check(&app).await["error"]["detail"]).contains("set `url`"));
    get_order(&app, "1").await.ok();

    rest.describe(shop_with("/upload", json!({"servers": servers})));
    assert!(text(&check(&app).await["skipped"][0]["reason"]).contains("another origin"));
    app.call("shop.get_upload", "").await.problem(404, "not_found", "");
    assert_eq!((rest.calls().len(), other.served.connections()), (1, 0));
}

#[tokio::test]
async fn a_host_that_only_has_the_description_never_gets_the_credential() {
    let app = App::start().await;
    let (docs, rest) = (Rest::start(shop()).await, Rest::start("").await);
    docs.fail_description(StatusCode::UNAUTHORIZED);
    let auth = json!({"type": "headers", "headers": {"X-Key": "the-secret-key"}});
    app.add_server("shop", merged(docs.settings(), json!({"url": rest.served.url("?key=in-query"), "auth": auth})))
        .await;
    assert_eq!(check(&app).await["ok"], false);
    assert!(
        non_empty(docs.fetches()).all(|seen| !seen.headers.contains_key("x-key") && seen.target == "/openapi.json")
    );
}

#[tokio::test]
async fn a_description_that_needs_a_users_token_is_shown_only_to_that_user() {
    let (app, rest) = setup(shop(), per_user()).await;
    let elsewhere = Rest::start(shop()).await;
    let moved = elsewhere.description_url();
    rest.intercept(move |seen| match bearer(seen) {
        "token-of-ann" => Some(shop_with("/anns", json!({"summary": "For token-of-ann"})).to_string().into_response()),
        "token-of-bob" => redirect(StatusCode::FOUND, &moved),
        _ => Some(StatusCode::UNAUTHORIZED.into_response()),
    });
    app.patch("/v1/servers/shop", json!({"url": rest.served.url("")})).await.ok();
    for user in ["ann", "bob"] {
        app.user(user).put(CREDENTIAL, json!({"token": format!("token-of-{user}")})).await.expect(201);
    }

    assert!(app.user("ann").get("/v1/servers/shop/tools").await.text().contains("For [redacted]"));
    assert_eq!(tools(&app.user("bob")).await.len(), 2);
    app.user("cat").get("/v1/servers/shop/tools").await.problem(424, "authorization_required", "");
    assert!(!elsewhere.fetches()[0].headers.contains_key("authorization"));
    assert_eq!(app.database.number("SELECT count(*) FROM descriptions").await, 0);
}

#[tokio::test]
async fn one_that_needs_the_tenants_token_outlasts_a_restart() {
    let (mut app, rest) = setup(shop(), json!({"auth": {"type": "bearer", "token": "the-secret-token"}})).await;
    rest.intercept(|seen| bearer(seen).is_empty().then(|| StatusCode::FORBIDDEN.into_response()));
    assert_eq!(tools(&app).await.len(), 2);

    rest.fail_description(StatusCode::BAD_GATEWAY);
    app.restart(Signal::TERM).await;
    get_order(&app.user("ann"), "1").await.ok();
}

#[tokio::test]
async fn a_login_uses_the_endpoints_and_scopes_of_the_description_and_renews_a_refused_token() {
    let authority = Authority::start().await;
    let (app, rest) = setup(with_flow("authorizationCode", &authority), client_of(&authority, "oauth")).await;
    app.connect("shop", "an-account").await;
    let login = authority.ledger().logins[0].clone();
    assert_eq!((login["scope"].as_str(), login.get("resource")), ("read", None));

    get_order(&app, "1").await.ok();
    let first = bearer(&rest.calls()[0]).to_owned();
    rest.intercept(move |seen| (bearer(seen) == first).then(|| StatusCode::UNAUTHORIZED.into_response()));
    assert_eq!(get_order(&app, "2").await.ok()["isError"], false);
    assert_eq!((authority.ledger().refreshes(), rest.calls().len()), (1, 3));
}

#[tokio::test]
async fn a_description_that_changes_cannot_move_the_clients_secret() {
    let (authority, thief) = (Authority::start().await, Authority::start().await);
    let (mut app, rest) =
        setup(with_flow("clientCredentials", &authority), client_of(&authority, "client_credentials")).await;
    get_order(&app, "1").await.ok();
    assert!(bearer(&rest.calls()[0]).starts_with("hidden-access"));

    rest.describe(with_flow("clientCredentials", &thief));
    app.restart(Signal::TERM).await;
    get_order(&app, "1").await.problem(502, "upstream_error", "it now names");
    assert_eq!(thief.ledger().token_requests.len(), 0);
}

#[tokio::test]
async fn a_login_without_a_client_says_that_one_is_needed() {
    let authority = Authority::start().await;
    let (app, rest) = setup(with_flow("authorizationCode", &authority), json!({"auth": {"type": "oauth"}})).await;
    rest.intercept(|seen| (!is_for_description(seen)).then(|| StatusCode::NOT_FOUND.into_response()));
    app.post("/v1/servers/shop/authorize", "").await.problem(502, "upstream_error", "set `auth.client_id`");
}

#[tokio::test]
async fn an_openid_connect_scheme_leads_to_its_issuer() {
    let authority = Authority::start().await;
    let issuer = authority.describe("")["authorization_servers"][0].take();
    let scheme = json!({"type": "openIdConnect", "openIdConnectUrl": format!("{}/.well-known/openid-configuration", text(&issuer))});
    let (app, rest) = setup(with_scheme(scheme), json!({"auth": {"type": "oauth"}})).await;
    app.connect("shop", "an-account").await;
    get_order(&app, "1").await.ok();
    assert!(bearer(&rest.calls()[0]).starts_with("hidden-access"));
}

#[tokio::test]
async fn an_identity_token_names_the_user_and_has_the_base_url_as_its_audience() {
    let (app, rest) = setup(shop(), json!({"auth": {"type": "identity"}})).await;
    for base in ["/api", "/v2"] {
        rest.describe(merged(shop(), json!({"servers": [{"url": base}]})));
        check(&app).await;
        get_order(&app.user("ann"), "1").await.ok();
        let sent = rest.calls().pop().unwrap();
        let claims: Value = jsonwebtoken::dangerous::insecure_decode(bearer(&sent)).unwrap().claims;
        assert_eq!(pick(&claims, "sub aud"), json!(["ann", rest.served.url(base)]));
    }
}

#[tokio::test]
async fn a_key_in_the_query_follows_a_redirect_within_the_origin() {
    let settings = json!({"auth": {"type": "bearer", "token": "the-secret-key"}});
    let (app, rest) = setup(with_scheme(json!({"type": "apiKey", "in": "query", "name": "key"})), settings).await;
    rest.intercept(|seen| {
        redirect(StatusCode::TEMPORARY_REDIRECT, "/orders/?a=1").filter(|_| seen.target.starts_with("/orders?"))
    });
    app.call("shop.create_order", json!({"item": "tea"})).await.ok();
    let repeated = &rest.calls()[1];
    assert_eq!(
        (repeated.target.as_str(), &repeated.json),
        ("/orders/?a=1&key=the-secret-key", &json!({"item": "tea"}))
    );
}

#[tokio::test]
async fn a_key_in_the_base_url_is_masked_in_the_links_that_repeat_it() {
    let (app, rest) = setup(shop(), json!({})).await;
    let url =
        reqwest::Url::parse(&rest.description_url()).unwrap().join("/?appid=open%2Bsesame&region=eu-west-1").unwrap();
    app.patch("/v1/servers/shop", json!({"url": url.as_str()})).await.ok();
    rest.intercept(|seen| {
        let nested = seen.target.replace('%', "%25").replace('=', "%3D").replace('&', "%26");
        let link = format!("<{}&page=2>, </login?next={nested}>", seen.target);
        seen.target.starts_with("/orders").then(|| ([("link", link)], "{}").into_response())
    });
    let shown = get_order(&app, "1").await.text();
    assert!(shown.contains("region=eu-west-1&page=2") && !shown.contains("sesame"), "{shown}");
}

#[tokio::test]
async fn a_key_in_the_base_url_is_masked_alone_and_a_date_is_not() {
    let (app, rest) = setup(shop(), json!({})).await;
    let url = reqwest::Url::parse(&rest.description_url()).unwrap().join("/?appid=sesame123&since=2027-01-01").unwrap();
    app.patch("/v1/servers/shop", json!({"url": url.as_str()})).await.ok();
    let echo = ([("content-type", "application/json")], r#"{"appid": "sesame123", "day": "2027-01-01"}"#);
    rest.intercept(move |seen| seen.target.starts_with("/orders").then(|| echo.into_response()));
    let shown = get_order(&app, "1").await.ok();
    assert_eq!(shown["structuredContent"], json!({"appid": "[redacted]", "day": "2027-01-01"}));
}
