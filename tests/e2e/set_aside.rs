//! Credentials are set aside while their server or provider points elsewhere, and come back with it.

use toolway_tests::fixture::{
    authority::bearer,
    model::{self, Model},
};

use crate::support::*;

/// The token of the last call that a server got.
fn last_token(server: &Fixture) -> String {
    bearer(&server.seen("tools/call").pop().unwrap()).to_owned()
}

/// A server with the tenant's token in its settings, and with alice's own.
async fn connected(app: &App) -> (Fixture, Api) {
    let auth = json!({"type": "bearer", "per_user": true, "token": "the-tenants"});
    let server = app.fixture("s", json!({}), json!({"auth": auth})).await;
    let alice = app.user("alice");
    alice.put("/v1/servers/s/credential", json!({"token": "alices"})).await.expect(201);
    (server, alice)
}

async fn point_at(app: &App, server: &Fixture) {
    app.patch("/v1/servers/s", json!({"url": server.url()})).await.ok();
}

#[tokio::test]
async fn a_mistyped_host_gets_no_credential_and_all_come_back() {
    let app = App::start().await;
    let (server, alice) = connected(&app).await;
    let typos = [Fixture::start(json!({})).await, Fixture::start(json!({})).await];
    for typo in &typos {
        point_at(&app, typo).await;
        for api in [&app.api, &alice] {
            api.call("s.echo", "").await.problem(424, "authorization_required", "");
        }
        assert!(app.column("/v1/credentials", "id").await.is_empty());
        assert_eq!(typo.served.connections(), 0);
    }
    point_at(&app, &server).await;
    for (api, token) in [(&app.api, "the-tenants"), (&alice, "alices")] {
        api.call("s.echo", "").await.ok();
        assert_eq!(last_token(&server), token);
    }
    assert_eq!(app.column("/v1/audit?action=server.credentials_restored", "target").await, ["s"]);
}

#[tokio::test]
async fn each_origin_keeps_the_credentials_that_were_stored_for_it() {
    let app = App::start().await;
    app.change_tenant(json!({"limits": {"servers": 2, "per_user": {"servers": 1}}})).await;
    let (first, alice) = connected(&app).await;
    let second = Fixture::start(json!({})).await;
    point_at(&app, &second).await;
    alice.put("/v1/servers/s/credential", json!({"token": "alices-other"})).await.expect(201);
    app.add_server("demo", json!({"builtin": "demo"})).await;
    for (server, token) in [(&first, "alices"), (&second, "alices-other")] {
        point_at(&app, server).await;
        alice.call("s.echo", "").await.ok();
        assert_eq!(last_token(server), token);
    }
}

#[tokio::test]
async fn a_put_that_forgets_auth_costs_no_login() {
    let app = App::start().await;
    let authority = Authority::start().await;
    let server = app.oauth_server("s", &authority).await;
    let alice = app.user("alice");
    alice.connect("s", "alices-account").await;
    app.put("/v1/servers/s", json!({"url": server.url()})).await.ok();
    app.patch("/v1/servers/s", json!({"auth": {"type": "oauth", "per_user": true}})).await.ok();
    assert_eq!(alice.call("s.whoami", "").await.said(), "alices-account");
}

#[tokio::test]
async fn the_credentials_of_a_shared_server_come_back_in_every_tenant() {
    let app = App::start().await;
    let server = Fixture::start(json!({})).await;
    let operator = app.node.operator();
    let tenants = [app.api.clone(), app.node.tenant("rival").await];
    operator.put("/v1/shared/servers/s", json!({"url": server.url(), "auth": {"type": "bearer"}})).await.expect(201);
    for (tenant, token) in tenants.iter().zip(["acmes", "rivals"]) {
        tenant.put("/v1/servers/s/credential", json!({"token": token})).await.expect(201);
    }
    for url in ["https://typo.example.com/mcp".to_owned(), server.url()] {
        operator.patch("/v1/shared/servers/s", json!({"url": url})).await.ok();
    }
    for (tenant, token) in tenants.iter().zip(["acmes", "rivals"]) {
        tenant.call("s.echo", "").await.ok();
        assert_eq!(last_token(&server), token);
    }
}

#[tokio::test]
async fn a_user_who_disconnects_meanwhile_stays_disconnected() {
    let app = App::start().await;
    let (server, alice) = connected(&app).await;
    let typo = Fixture::start(json!({})).await;
    point_at(&app, &typo).await;
    alice.delete("/v1/servers/s/credential").await.expect(204);
    point_at(&app, &server).await;
    alice.call("s.echo", "").await.expect(424);
}

#[tokio::test]
async fn nothing_comes_back_after_a_deletion() {
    let app = App::start().await;
    let (server, alice) = connected(&app).await;
    let typo = Fixture::start(json!({})).await;
    point_at(&app, &typo).await;
    app.delete("/v1/servers/s").await.expect(204);
    assert_eq!(app.database.number("SELECT (SELECT count(*) FROM definitions) + count(*) FROM credentials").await, 0);
    app.add_server("s", json!({"url": server.url(), "auth": {"type": "bearer", "per_user": true}})).await;
    alice.call("s.echo", "").await.expect(424);
}

#[tokio::test]
async fn they_are_kept_for_seven_days() {
    let mut app = App::start().await;
    let (server, alice) = connected(&app).await;
    let typo = Fixture::start(json!({})).await;
    for (age, status) in [
        ("UPDATE definitions SET set_aside_at = set_aside_at - interval '6 days 23 hours'", 200),
        ("UPDATE definitions SET set_aside_at = set_aside_at - interval '7 days 1 hour'", 424),
    ] {
        point_at(&app, &typo).await;
        app.database.execute(age).await;
        point_at(&app, &server).await;
        alice.call("s.echo", "").await.expect(status);
    }
    app.restart(Signal::TERM).await;
    until("the sweep has run", async || app.database.number("SELECT count(*) FROM credentials").await == 0).await;
}

#[tokio::test]
async fn a_providers_key_comes_back_too() {
    let app = App::start().await;
    let model = Model::scripted([model::say("Hello.")]).await;
    app.put("/v1/providers/p", model.provider()).await.expect(201);
    let mut shown = app.get("/v1/providers/p").await.ok();
    let right = std::mem::replace(&mut shown["base_url"], "https://typo.example.com/v1".into());
    assert_eq!(app.put("/v1/providers/p", &shown).await.ok()["secrets"], json!([]));
    shown["base_url"] = right;
    app.put("/v1/providers/p", &shown).await.ok();
    assert_eq!(app.post("/v1/runs", json!({"model": "p/m", "input": "Hi."})).await.ok()["output_text"], "Hello.");
}
