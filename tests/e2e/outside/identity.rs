//! FastMCP's JWT verifier, as the judge of our identity tokens.

use super::*;
use crate::rotation::{BOTH, command};

/// An app whose public URL is the address that it listens on, and the settings that make it so.
async fn reachable_app() -> (App, [(&'static str, String); 2]) {
    let address = refusing_port().1.to_string();
    let settings = [("TOOLWAY_PUBLIC_URL", format!("http://{address}")), ("TOOLWAY_LISTEN", address)];
    (App::with(&settings.each_ref().map(|(name, value)| (*name, value.as_str()))).await, settings)
}

/// Starts a server that trusts this issuer. Returns it with its settings.
async fn trusting(issuer: &str) -> (Program, Value) {
    let script = in_peers("verifying.py");
    let server = Program::start(&[&installed("python/bin/python"), script.to_str().unwrap(), "PORT", issuer]).await;
    let settings = json!({"url": server.url("/mcp"), "auth": {"type": "identity"}});
    (server, settings)
}

async fn caller_seen_by(api: &Api, server: &str) -> Value {
    let result = api.call(&format!("{server}.claims"), "").await.ok();
    pick(&result["structuredContent"], "sub tenant attributes")
}

#[tokio::test]
#[ignore = "needs FastMCP; run tests/outside.sh"]
async fn a_tenants_server_learns_who_calls_and_refuses_other_tenants() {
    let (app, _) = reachable_app().await;
    let (_server, settings) = trusting(&format!("{}/t/acme", app.node.url)).await;
    app.add_server("crm", settings.clone()).await;
    let zoe = app.new_token(json!({"user": "Zoë", "attributes": {"customer_id": "c1", "seats": 3}})).await;
    assert_eq!(caller_seen_by(&zoe, "crm").await, json!(["Zoë", "acme", {"customer_id": "c1", "seats": 3}]));
    assert_eq!(caller_seen_by(&app, "crm").await, json!([null, "acme", {}]));

    let rival = app.node.tenant("rival").await;
    rival.add_server("crm", settings).await;
    assert_eq!(rival.user("Zoë").call("crm.claims", "").await.expect(424)["code"], "authorization_required");
}

#[tokio::test]
#[ignore = "needs FastMCP; run tests/outside.sh"]
async fn a_shared_server_tells_tenants_apart_and_refuses_a_tenants_copy_of_it() {
    let (app, _) = reachable_app().await;
    let (_server, settings) = trusting(&app.node.url).await;
    app.node.operator().put("/v1/shared/servers/crm", &settings).await.expect(201);
    let rival = app.node.tenant("rival").await;
    assert_eq!(caller_seen_by(&app.user("alice"), "crm").await, json!(["alice", "acme", {}]));
    assert_eq!(caller_seen_by(&rival.user("alice"), "crm").await, json!(["alice", "rival", {}]));

    rival.add_server("copy", settings).await;
    rival.call("copy.claims", "").await.expect(424);
}

#[tokio::test]
#[ignore = "needs FastMCP; run tests/outside.sh"]
async fn the_keys_outlast_a_restart_with_a_new_master_key() {
    let (mut app, settings) = reachable_app().await;
    let settings = settings.each_ref().map(|(name, value)| (*name, value.as_str()));
    let (_server, server) = trusting(&format!("{}/t/acme", app.node.url)).await;
    app.add_server("crm", server).await;
    let public_keys = async |api: &Api| {
        (api.get("/t/acme/.well-known/jwks.json").await.ok(), api.get("/.well-known/jwks.json").await.ok())
    };
    let before = public_keys(&app).await;
    app.call("crm.claims", "").await.ok();

    app.node.end(Signal::TERM).await;
    let rotated = command("rotate-key", &app.database, &BOTH).output().await.unwrap();
    assert!(rotated.status.success(), "{rotated:?}");
    app.node = Node::start(&app.database.url(), &[&settings[..], &BOTH[..1]].concat()).await;
    let api = app.at(&app.node.url);
    assert_eq!(public_keys(&api).await, before);
    assert_eq!(caller_seen_by(&api.user("alice"), "crm").await, json!(["alice", "acme", {}]));
}
