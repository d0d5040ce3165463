//! The tokens that tell a server who is calling. `outside::identity` has FastMCP verify them.

use jsonwebtoken::{Algorithm, DecodingKey, Validation, jwk::JwkSet};
use toolway_tests::fixture::authority::{bearer, said};

use super::*;

const PUBLIC_URL: (&str, &str) = ("TOOLWAY_PUBLIC_URL", "https://toolway.example.com");

fn identity() -> Value {
    json!({"auth": {"type": "identity"}})
}

/// The token that the server gets with this caller's call.
async fn token_for(api: &Api, name: &str, server: &Fixture) -> String {
    api.call(&format!("{name}.echo"), "").await.ok();
    bearer(server.seen("tools/call").last().unwrap()).to_owned()
}

/// The token's claims, if its signature is by the issuer under this path.
async fn verify(app: &App, issuer_path: &str, token: &str) -> Option<Value> {
    let keys = Api::new(&app.node.url).get(&format!("{issuer_path}/.well-known/jwks.json")).await.ok();
    let keys: JwkSet = serde_json::from_value(keys).unwrap();
    let mut validation = Validation::new(Algorithm::RS256);
    validation.validate_aud = false;
    Some(jsonwebtoken::decode(token, &DecodingKey::from_jwk(&keys.keys[0]).unwrap(), &validation).ok()?.claims)
}

#[tokio::test]
async fn each_call_has_the_token_of_its_own_caller() {
    let app = App::with(&[PUBLIC_URL]).await;
    let server = app.fixture("s", json!({}), identity()).await;
    for (user, customer) in [("alice", "c1"), ("bob", "c1"), ("alice", "c2"), ("alice", "c1")] {
        let token = token_for(&as_customer(&app, customer).user(user), "s", &server).await;
        let claims = verify(&app, "/t/acme", &token).await.unwrap();
        assert_eq!(
            pick(&claims, "iss aud sub tenant attributes"),
            json!(["https://toolway.example.com/t/acme", server.url(), user, "acme", {"customer_id": customer}])
        );
        assert!(claims["exp"].as_u64().unwrap() - claims["iat"].as_u64().unwrap() <= 330);
    }
    let claims = verify(&app, "/t/acme", &token_for(&app, "s", &server).await).await.unwrap();
    assert_eq!(pick(&claims, "sub attributes"), json!([null, {}]));
}

#[tokio::test]
async fn a_token_has_the_signature_of_no_other_issuer() {
    let app = App::with(&[PUBLIC_URL]).await;
    let server = app.fixture("s", json!({}), identity()).await;
    let settings = merged(json!({"url": server.url()}), identity());
    app.node.operator().put("/v1/shared/servers/common", &settings).await.expect(201);
    let rival = app.node.tenant("rival").await;
    rival.add_server("s", settings).await;

    let issuers = ["/t/acme", "/t/rival", ""];
    for (issuer, (caller, name)) in issuers.into_iter().zip([(&app.api, "s"), (&rival, "s"), (&rival, "common")]) {
        let token = token_for(caller, name, &server).await;
        for other in issuers {
            let claimed = verify(&app, other, &token).await.map(|mut claims| claims["iss"].take());
            assert_eq!(claimed, (other == issuer).then(|| json!(format!("{}{issuer}", PUBLIC_URL.1))));
        }
        assert_refused(&app.with_token(&token).get("/v1/me").await);
    }
}

#[tokio::test]
async fn a_tenant_that_takes_a_deleted_ones_name_gets_another_key() {
    let app = App::with(&[PUBLIC_URL]).await;
    let keys = async || app.get("/t/acme/.well-known/jwks.json").await;
    let nobody = Api::new(&app.node.url);
    let first = keys().await.ok();
    app.node.operator().delete("/v1/tenants/acme").await.expect(204);
    nobody.get("/t/acme/.well-known/jwks.json").await.expect(404);
    app.node.tenant("acme").await;
    assert_ne!(keys().await.ok(), first);
}

#[tokio::test]
async fn nodes_that_need_a_key_at_once_agree_on_it() {
    let app = App::with(&[PUBLIC_URL]).await;
    let other = app.another_node().await;
    let keys = join_all(
        [&app.node, &other].map(async |node| app.at(&node.url).get("/t/acme/.well-known/jwks.json").await.ok()),
    );
    let [first, second] = &keys.await[..] else { unreachable!() };
    assert_eq!(first, second);
}

#[tokio::test]
async fn a_server_cannot_hand_its_token_to_the_caller() {
    let app = App::with(&[PUBLIC_URL]).await;
    let server = app.fixture("s", json!({}), identity()).await;
    server.intercept(|seen| seen.is_call().then(|| said(seen, bearer(seen))));
    assert_eq!(app.user("alice").call("s.echo", "").await.said(), "[redacted]");
}

#[tokio::test]
async fn a_key_with_allowed_tools_cannot_send_tokens_to_a_new_url() {
    let app = App::with(&[PUBLIC_URL]).await;
    let server = app.fixture("s", json!({}), identity()).await;
    let key = app.new_key(json!({"allowed_tools": ["s.*", "own.*"]})).await;
    key.put("/v1/servers/own", merged(json!({"url": server.url()}), identity())).await.problem(
        403,
        "forbidden",
        "identity",
    );
    key.patch("/v1/servers/s", json!({"url": format!("{}/other", server.url())})).await.expect(403);
    key.patch("/v1/servers/s", json!({"timeout_seconds": 5})).await.ok();
}
