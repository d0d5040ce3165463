//! A flood of tokens that nobody has issued.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};

use super::*;

const TOKENS: usize = 300;

fn jwt(header: Value, claims: Value) -> String {
    let [header, claims] = [header, claims].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()));
    format!("{header}.{claims}.c2lnbmF0dXJl")
}

/// Sends tokens that all differ, at once and beside a key that no node has seen yet.
async fn assert_flood_is_cheap(token: impl Fn(usize) -> String) {
    let database = Database::migrated().await;
    let relay = Relay::start(database.address(), None).await;
    relay.start_recording();
    let node = Node::start(&database.url_at(relay.address.port()), &[("TOOLWAY_ROLE", "api")]).await;
    let api = node.tenant("acme").await;
    let new_key = api.new_key(json!({})).await;
    let transactions = || {
        let sent = relay.recordings().into_iter().map(|it| String::from_utf8_lossy(&it.from_client).into_owned());
        sent.map(|text| text.matches("BEGIN").count()).sum::<usize>()
    };

    let before = transactions();
    let flood = join_all((0..TOKENS).map(async |number| api.with_token(&token(number)).get("/v1/me").await));
    let (replies, accepted) = tokio::join!(flood, new_key.get("/v1/me"));
    replies.iter().for_each(assert_refused);
    accepted.ok();
    assert!(transactions() - before < TOKENS / 3, "{} transactions", transactions() - before);

    api.with("X-Request-Id", "last").get("/v1/me").await.ok();
    until("the log is written", async || node.log().contains(r#""last""#)).await;
    assert!(node.log_lines().len() < TOKENS, "{} lines", node.log_lines().len());
}

#[tokio::test]
async fn unknown_keys_share_their_queries() {
    assert_flood_is_cheap(|number| format!("tw_{number}")).await;
}

#[tokio::test]
async fn unknown_issuers_share_their_queries() {
    let issuer = |number| if number == 7 { "a\0b".to_owned() } else { format!("https://{number}.example.com") };
    assert_flood_is_cheap(|number| jwt(json!({"alg": "RS256"}), json!({"iss": issuer(number), "aud": "a"}))).await;
}

#[tokio::test]
async fn minted_tokens_of_unknown_tenants_share_their_queries() {
    assert_flood_is_cheap(|number| jwt(json!({"alg": "HS256", "kid": format!("t{number}/key_1")}), json!({}))).await;
}

#[tokio::test]
async fn minted_tokens_of_unknown_keys_share_their_queries() {
    let kid = |number| if number == 7 { "acme/a\0b".to_owned() } else { format!("acme/key_{number}") };
    assert_flood_is_cheap(|number| jwt(json!({"alg": "HS256", "kid": kid(number)}), json!({}))).await;
}
