//! What a JWT or an OAuth credential adds to a warm call. Each caller is an end user with a credential of their own.

use std::sync::{Arc, OnceLock};

use axum::{Json, routing::get};
use serde_json::{Value, json};
use toolway_tests::{
    fixture::{authority::Authority, identity::IdentityProvider},
    harness::{Database, Node, Served},
};

use crate::{
    at_most,
    load::{Target, cpu_ratio, interleave},
    upstream,
};

pub(crate) async fn measure(database: &Database) -> bool {
    let authority = Authority::start().await;
    let provider = IdentityProvider::start().await;
    let described = Arc::new(OnceLock::<Value>::new());
    let describe = get({
        let described = described.clone();
        async move || Json(described.get().cloned())
    });
    let server = Served::start(upstream::routes().route("/.well-known/oauth-protected-resource/1", describe)).await;
    described.set(authority.describe(&server.url("/1"))).unwrap();

    let node = Node::start(&database.url(), &[]).await;
    let tenant = node.tenant("bench").await;
    node.operator().patch("/v1/tenants/bench", json!({"jwt": provider.trusted_for("acme")})).await.ok();
    for kind in ["bearer", "oauth"] {
        tenant.add_server(kind, json!({"url": server.url("/1"), "auth": {"type": kind, "per_user": true}})).await;
    }
    let key = tenant.new_key(json!({"user": "alice"})).await;
    let minted = tenant.new_token(json!({"user": "alice"})).await;
    key.put("/v1/servers/bearer/credential", json!({"token": "a-stored-token"})).await.expect(201);
    key.connect("oauth", "alices").await;

    let target = |name, token: &str, server| Target::toolway(name, &node, token, server);
    let targets = [
        target("key", key.token(), "bearer"),
        target("minted JWT", minted.token(), "bearer"),
        target("identity provider's JWT", &provider.key.sign(json!({})), "bearer"),
        target("OAuth credential", key.token(), "oauth"),
    ];
    let names = targets.each_ref().map(|target| target.name);
    let rounds = interleave(database, targets).await;
    let verdicts = names.iter().zip(&rounds).skip(1).map(|(name, own)| {
        at_most(&format!("{name}: CPU a call, as a multiple of a key's"), cpu_ratio(own, &rounds[0]), 1.15)
    });
    verdicts.filter(|is_met| !is_met).count() == 0
}
