//! Deleting an OAuth credential, in whatever way, revokes its tokens at their issuer.

use crate::support::*;

async fn connected(app: &App, authority: &Authority) -> Fixture {
    let server = app.oauth_server("s", authority).await;
    app.user("alice").connect("s", "alices-account").await;
    assert_eq!(authority.ledger().live_tokens(), 2);
    server
}

async fn until_revoked(app: &App, authority: &Authority) {
    until("the tokens are revoked", async || authority.ledger().live_tokens() == 0).await;
    until("the queue is empty", async || app.database.number("SELECT count(*) FROM revocations").await == 0).await;
}

#[tokio::test]
async fn deleting_the_credential_its_user_its_server_or_its_tenant_revokes_both_tokens() {
    for path in ["/v1/servers/s/credential", "/v1/users/alice", "/v1/servers/s", "/v1/tenants/acme"] {
        let app = App::start().await;
        let authority = Authority::start().await;
        let _server = connected(&app, &authority).await;
        app.operator().user("alice").delete(path).await.expect(204);
        until_revoked(&app, &authority).await;
    }
}

#[tokio::test]
async fn erasing_a_user_or_tenant_revokes_a_login_that_was_not_completed() {
    for path in ["/v1/users/alice", "/v1/tenants/acme"] {
        let app = App::start().await;
        let authority = Authority::start().await;
        let _server = app.oauth_server("s", &authority).await;
        Browser::signed_in_as("alices-account").open(&app.user("alice").authorize("s").await).await;
        assert_eq!(authority.ledger().live_tokens(), 2);
        app.operator().delete(path).await.expect(204);
        until_revoked(&app, &authority).await;
    }
}

#[tokio::test]
async fn deleting_a_shared_server_revokes_the_tokens_of_every_tenant() {
    let app = App::start().await;
    let authority = Authority::start().await;
    let server = authority.protected_server().await;
    let settings = json!({"url": server.url(), "auth": {"type": "oauth", "per_user": true}});
    app.node.operator().put("/v1/shared/servers/s", settings).await.expect(201);
    for tenant in [app.api.clone(), app.node.tenant("rival").await] {
        tenant.user("alice").connect("s", "an-account").await;
    }
    app.node.operator().delete("/v1/shared/servers/s").await.expect(204);
    until_revoked(&app, &authority).await;
}

#[tokio::test]
async fn an_issuer_that_is_down_does_not_stop_the_deletion_and_hears_of_it_later() {
    let mut app = App::start().await;
    let authority = Authority::start().await;
    let _server = connected(&app, &authority).await;
    authority.ledger().failure = Some((503, "temporarily_unavailable"));
    app.user("alice").delete("/v1/servers/s/credential").await.expect(204);
    until("an attempt has failed", async || app.node.log().contains("could not be revoked")).await;
    assert!(!is_in(&app.database.dump().await, "hidden-") && !app.node.log().contains("hidden-"));
    authority.ledger().failure = None;
    app.database.execute("UPDATE revocations SET due_at = now()").await;
    app.restart(Signal::KILL).await;
    until_revoked(&app, &authority).await;
}

#[tokio::test]
async fn tokens_that_are_set_aside_are_revoked_only_when_their_week_is_over() {
    let mut app = App::start().await;
    let authority = Authority::start().await;
    let _server = connected(&app, &authority).await;
    app.patch("/v1/servers/s", json!({"url": "https://typo.example.com/mcp"})).await.ok();
    assert_eq!(app.database.number("SELECT count(*) FROM revocations").await, 0);
    assert_eq!(authority.ledger().live_tokens(), 2);
    app.database.execute("UPDATE definitions SET set_aside_at = set_aside_at - interval '8 days'").await;
    app.restart(Signal::TERM).await;
    until_revoked(&app, &authority).await;
}

#[tokio::test]
async fn an_issuer_without_a_revocation_endpoint_is_left_alone() {
    let app = App::start().await;
    let authority = Authority::start().await;
    let _server = connected(&app, &authority).await;
    authority.ledger().metadata.insert("revocation_endpoint".into(), Value::Null);
    app.user("alice").delete("/v1/servers/s/credential").await.expect(204);
    until("the queue is empty", async || app.database.number("SELECT count(*) FROM revocations").await == 0).await;
    assert_eq!(authority.ledger().live_tokens(), 2);
}
