//! Tokens, headers and variables that a user or a tenant stores for a server.

use axum::{http::StatusCode, response::IntoResponse};
use toolway_tests::fixture::{
    authority::{bearer, said},
    sibling,
};

use crate::support::*;

pub const CREDENTIAL: &str = "/v1/servers/s/credential";

/// Starts a server whose tool `whoami` returns the bearer token or the header `X-Key`, in capitals so that the gateway
/// does not mask it. The server refuses the token `revoked`.
pub async fn mirror() -> Fixture {
    let server = Fixture::start(json!({"tools": [{"name": "whoami", "inputSchema": {"type": "object"}}]})).await;
    server.intercept(|seen| match seen.headers.get("x-key").map_or(bearer(seen), |key| key.to_str().unwrap()) {
        "revoked" => Some(StatusCode::UNAUTHORIZED.into_response()),
        secret => (seen.json["params"]["name"] == "whoami").then(|| said(seen, &secret.to_uppercase())),
    });
    server
}

async fn setup(auth: Value) -> (App, Fixture) {
    let app = App::start().await;
    let server = mirror().await;
    app.add_server("s", json!({"url": server.url(), "auth": auth})).await;
    (app, server)
}

pub async fn whoami(api: &Api) -> String {
    api.call("s.whoami", "").await.said().to_lowercase()
}

#[tokio::test]
async fn each_user_is_themselves_and_one_without_a_credential_never_gets_the_tenants() {
    for kind in ["bearer", "headers"] {
        let secret = |text| if kind == "bearer" { json!({"token": text}) } else { json!({"headers": {"X-Key": text}}) };
        let (app, server) = setup(merged(json!({"type": kind, "per_user": true}), secret("tenants"))).await;
        let [a, b, c] = ["a", "b", "c"].map(|user| app.user(user));
        let refused =
            c.call("s.whoami", "").await.problem(424, "authorization_required", "PUT /v1/servers/s/credential");
        assert_eq!(pick(&refused, "dispatched authorization_url"), json!([false, null]));
        assert!(server.seen("initialize").is_empty() && server.seen("server/discover").is_empty());
        a.put(CREDENTIAL, secret("of-a")).await.expect(201);
        app.new_token(json!({"user": "b"})).await.put(CREDENTIAL, secret("of-b")).await.expect(201);
        assert_eq!(join_all([&a, &b, &app.api].map(whoami)).await, ["of-a", "of-b", "tenants"]);
        assert_eq!(
            pick(&c.get("/v1/tools").await.ok()["errors"][0], "server code"),
            json!(["s", "authorization_required"])
        );

        assert_eq!(pick(&a.get(CREDENTIAL).await.ok(), "server user state"), json!(["s", "a", "connected"]));
        c.get(CREDENTIAL).await.problem(404, "not_found", "credential");
        assert_eq!(app.column("/v1/credentials", "user").await, ["b", "a"]);
        assert_eq!(a.column("/v1/credentials", "user").await, ["a"]);
    }
}

#[tokio::test]
async fn a_replaced_or_deleted_credential_stops_being_sent_by_every_node() {
    let (app, _server) = setup(json!({"type": "bearer", "per_user": true})).await;
    let other = app.another_node().await;
    let here = app.user("a");
    let there = app.user("a").at(&other.url);
    there.call("s.whoami", "").await.expect(424);
    let stored = here.put(CREDENTIAL, json!({"token": "first\n"})).await.expect(201);
    assert_eq!(join_all([&here, &there].map(whoami)).await, ["first", "first"]);
    assert_eq!(here.put(CREDENTIAL, json!({"token": "first\n"})).await.ok(), stored);

    here.put(CREDENTIAL, json!({"token": "second"})).await.ok();
    assert_eq!(whoami(&here).await, "second");
    until("the other node follows", async || whoami(&there).await == "second").await;
    here.delete(CREDENTIAL).await.expect(204);
    here.call("s.whoami", "").await.expect(424);
    until("the other node follows", async || there.call("s.whoami", "").await.status == 424).await;
}

#[tokio::test]
async fn a_credential_outlasts_an_edit_and_never_follows_its_server_to_another_origin() {
    let (app, server) = setup(json!({"type": "bearer", "per_user": true})).await;
    let elsewhere = mirror().await;
    let alice = app.user("alice");
    alice.put(CREDENTIAL, json!({"token": "alices"})).await.expect(201);
    app.patch("/v1/servers/s", json!({"timeout_seconds": 5, "url": server.url() + "?v=2"})).await.ok();
    assert_eq!(whoami(&alice).await, "alices");
    app.patch("/v1/servers/s", json!({"url": elsewhere.url()})).await.ok();
    alice.call("s.whoami", "").await.expect(424);
    assert_eq!(app.column("/v1/audit?action=server.credentials_dropped", "target").await, ["s"]);
    assert!(elsewhere.all_seen().is_empty());
}

#[tokio::test]
async fn a_refused_credential_is_reported_once_and_mended_by_a_new_one() {
    let (app, _server) = setup(json!({"type": "bearer", "per_user": true})).await;
    let receiver = app.webhook().await;
    let alice = app.user("alice");
    alice.put(CREDENTIAL, json!({"token": "revoked"})).await.expect(201);
    for session in ["one", "two"] {
        alice.with("Toolway-Session", session).call("s.whoami", "").await.problem(424, "authorization_required", "401");
    }
    assert_eq!(pick(&receiver.first("credential.failed").await, "server user"), json!(["s", "alice"]));
    assert_eq!(alice.get(CREDENTIAL).await.ok()["state"], "failed");
    assert_eq!(alice.put(CREDENTIAL, json!({"token": "new"})).await.ok()["state"], "connected");
    assert_eq!(whoami(&alice.with("Toolway-Session", "two")).await, "new");
    app.all_delivered().await;
    assert_eq!(receiver.of_type("credential.failed").len(), 1);
}

#[tokio::test]
async fn a_credential_that_its_server_cannot_take_is_refused_by_name() {
    let (app, server) = setup(json!({"type": "bearer"})).await;
    for (credential, cause) in [
        (json!({}), "only `token`"),
        (json!({"headers": {"X-Key": "k"}}), "only `token`"),
        (json!({"token": "a\r\nHost: b"}), "line break"),
        (json!({"token": " "}), "empty"),
    ] {
        app.put(CREDENTIAL, credential).await.problem(400, "invalid_request", cause);
    }
    app.put(CREDENTIAL, json!({"token": "x".repeat(70_000)})).await.problem(413, "too_large", "65536");
    app.user("alice").put(CREDENTIAL, json!({"token": "t"})).await.problem(400, "invalid_request", "per_user");
    let caller = app.new_key(json!({"scopes": ["call"]})).await;
    caller.put(CREDENTIAL, json!({"token": "t"})).await.problem(403, "forbidden", "manage");
    app.put(CREDENTIAL, json!({"token": "tenants"})).await.expect(201);
    assert_eq!(whoami(&app.user("alice")).await, "tenants");
    let pooled = json!({"url": server.url(), "auth": {"type": "bearer", "per_user": true}, "session_scope": "tenant"});
    app.put("/v1/servers/s", pooled).await.problem(400, "invalid_request", "session_scope");
}

#[tokio::test]
async fn each_users_child_gets_that_users_variables_over_the_tenants() {
    let fixture = sibling("fixture");
    let templates = file_with(&format!(
        "[templates.t]\ncommand = {fixture:?}\nargs = ['scripted', '{{}}']\nread = [{fixture:?}]
        variables = {{ TOKEN = {{ per_user = true }}, REGION = {{}} }}"
    ));
    let app = App::with(&[("TOOLWAY_TEMPLATES", path_of(&templates))]).await;
    // These tokens are too short to be masked.
    app.add_server("s", json!({"template": "t", "variables": {"TOKEN": "ours", "REGION": "eu"}})).await;
    for user in ["a", "b"] {
        app.user(user).put(CREDENTIAL, json!({"variables": {"TOKEN": format!("of-{user}")}})).await.expect(201);
    }
    for (api, token) in [(app.user("a"), "of-a"), (app.user("b"), "of-b"), (app.api.clone(), "ours")] {
        assert_eq!(pick(&api.call("s.inspect", "").await.ok()["env"], "TOKEN REGION"), json!([token, "eu"]));
    }
    app.user("c").call("s.inspect", "").await.problem(424, "authorization_required", "variables.TOKEN");
    for (variable, cause) in [("REGION", "not `per_user`"), ("LD_PRELOAD", "LD_PRELOAD")] {
        app.user("c").put(CREDENTIAL, json!({"variables": {variable: "x"}})).await.problem(
            400,
            "invalid_request",
            cause,
        );
    }
}
