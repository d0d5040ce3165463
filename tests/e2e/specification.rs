//! Corners of the MCP specification and the OAuth RFCs that the conformance suite leaves out.

use std::{
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    time::Duration,
};

use axum::{
    Json,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use futures_util::stream;
use toolway_tests::fixture::{
    authority::bearer,
    http::{event_stream, refusal},
    identity::IdentityProvider,
    scripted::{Seen, notification},
};

use crate::support::*;

/// Answers the first request with this method itself.
fn once(server: &Fixture, method: &'static str, answer: impl Fn(&Seen) -> Response + Send + Sync + 'static) {
    let is_done = AtomicBool::new(false);
    server.intercept(move |seen| (seen.method() == method && !is_done.swap(true, SeqCst)).then(|| answer(seen)));
}

#[tokio::test]
async fn a_legacy_client_gets_only_schemas_and_content_that_its_revision_has() {
    let app = App::start().await;
    let open = json!({"type": "object", "properties": {"any": true, "none": false}});
    let script = json!({"revision": MODERN, "tools": [{"name": "open", "inputSchema": open}]});
    let _server = app.fixture("s", script, json!({})).await;
    let restated = json!({"type": "object", "properties": {"any": {}, "none": {"not": {}}}});
    let blocks = json!([{"type": "resource_link", "uri": "a:b", "name": "b"}, {"type": "audio", "data": "", "mimeType": "audio/wav"}]);
    for (revision, schema, kinds) in [
        (MODERN, &open, ["resource_link", "audio"]),
        ("2025-06-18", &restated, ["resource_link", "audio"]),
        ("2025-03-26", &restated, ["text", "audio"]),
        ("2024-11-05", &restated, ["text", "text"]),
    ] {
        let client = Mcp::connect(&app, "/mcp/s", revision, json!({})).await;
        let tools = client.request("tools/list", json!({})).await.result()["tools"].clone();
        assert_eq!(&tools.as_array().unwrap().iter().find(|it| it["name"] == "open").unwrap()["inputSchema"], schema);
        let talk = client.call("raw", json!({"result": json!({"content": blocks}).to_string()})).await;
        let content = &talk.result()["content"];
        assert!([0, 1].map(|place| text(&content[place]["type"])) == kinds && content[0].to_string().contains("a:b"));
    }
}

#[tokio::test]
async fn a_listener_that_was_turned_away_comes_back_and_assumes_that_the_lists_have_changed() {
    let app = App::start().await;
    let server = app.fixture("s", json!({"revision": MODERN, "ttl_ms": 3_600_000}), json!({})).await;
    server.intercept(|seen| (seen.method() == "subscriptions/listen").then(|| refusal(200, -32603, "limit reached")));
    app.get("/v1/servers/s/tools").await.ok();
    server.script.lock().unwrap().tools.push(json!({"name": "new", "inputSchema": {"type": "object"}}));
    server.intercept(|_| None);
    until("it is listed", async || app.column("/v1/servers/s/tools", "name").await.contains(&json!("new"))).await;
}

#[tokio::test]
async fn a_task_outlasts_a_refused_poll_and_a_long_silence_after_its_question() {
    let app = App::start().await;
    let server = app.fixture("s", json!({}), json!({})).await;
    once(&server, "tasks/get", |_| StatusCode::TOO_MANY_REQUESTS.into_response());
    assert_eq!(app.call("s.task", json!({"id": "t"})).await.said(), "the task's result");
    assert!(server.seen("tasks/cancel").is_empty());

    let script = json!({"results": {"tasks/get": {"taskId": "t", "status": "input_required"}}});
    with_enough_seconds(async |seconds| {
        let name = format!("asking{seconds}");
        let server = app.fixture(&name, script.clone(), json!({"timeout_seconds": seconds})).await;
        once(&server, "tasks/result", move |seen| {
            let reply = json!({"jsonrpc": "2.0", "id": seen.json["id"], "result": {"content": []}});
            event_stream(stream::once(async move {
                tokio::time::sleep(Duration::from_secs(seconds + 1)).await;
                format!("data: {reply}\n\n")
            }))
        });
        (app.call(&format!("{name}.task"), json!({"id": "t"})).await.status == 200).then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_tasks_progress_arrives_between_its_polls() {
    let app = App::start().await;
    let script = json!({"results": {"tasks/get": {"taskId": "t", "status": "working", "pollInterval": 600_000}}});
    let server = app.fixture("s", script, json!({})).await;
    let mut events = app.stream_call("s.task", json!({"id": "t"})).await;
    until("it has been polled", async || !server.seen("tasks/get").is_empty()).await;
    let token = &server.seen("tools/call")[0].json["params"]["_meta"]["progressToken"];
    until("the gateway listens", async || server.shared.receiver_count() > 0).await;
    // The first notices may arrive while the poll is still under way. The later ones arrive after it.
    for progress in 1..=20 {
        let notice = notification("notifications/progress", &json!({"progressToken": token, "progress": progress}));
        server.shared.send(notice).unwrap();
        assert_eq!(events.find("progress").await["progress"], progress);
    }
    assert_eq!(server.seen("tasks/get").len(), 1);
}

#[tokio::test]
async fn metadata_that_is_named_is_never_guessed_and_a_paths_last_slash_counts() {
    let app = App::start().await;
    let authority = Authority::start().await;
    let server = Fixture::start(json!({})).await;
    let url = server.served.url("/mcp/");
    let challenge = format!(r#"Bearer resource_metadata="{}""#, server.served.url("/gone"));
    app.add_server("s", json!({"url": url, "auth": {"type": "oauth", "per_user": true}})).await;
    let publish = |described: Option<Value>| {
        let challenge = challenge.clone();
        server.intercept(move |seen| match (&*seen.target, &described) {
            ("/mcp/", _) => Some((StatusCode::UNAUTHORIZED, [("www-authenticate", challenge.clone())]).into_response()),
            ("/.well-known/oauth-protected-resource/mcp/", Some(described)) => Some(Json(described).into_response()),
            _ => Some(StatusCode::NOT_FOUND.into_response()),
        });
    };
    publish(None);
    let begun = app.user("alice").post("/v1/servers/s/authorize", json!({"return_url": APPLICATION})).await;
    begun.problem(502, "upstream_error", "`resource_metadata` that it names");
    publish(Some(authority.describe(&url)));
    app.user("alice").connect("s", "alices").await;
}

#[tokio::test]
async fn a_scope_that_a_401_asks_for_is_in_the_next_login() {
    let app = App::start().await;
    let authority = Authority::start().await;
    let server = Fixture::start(json!({})).await;
    let alice = app.user("alice");
    let described = authority.describe(&server.url());
    app.add_server("s", json!({"url": server.url(), "auth": {"type": "oauth", "per_user": true}})).await;
    server.intercept(move |seen| {
        let refuse = |challenge| Some((StatusCode::UNAUTHORIZED, [("www-authenticate", challenge)]).into_response());
        match bearer(seen) {
            _ if seen.target.starts_with("/.well-known") => Some(Json(&described).into_response()),
            "" => refuse("Bearer"),
            _ => refuse(r#"Bearer scope="admin""#).filter(|_| seen.is_call()),
        }
    });
    alice.connect("s", "alices").await;
    alice.call("s.echo", "").await.problem(424, "authorization_required", "`admin`");
    alice.connect("s", "alices").await;
    assert_eq!(authority.ledger().logins[1]["scope"], "read admin");
}

#[tokio::test]
async fn a_providers_token_for_another_purpose_lets_nobody_in() {
    let app = App::start().await;
    let provider = IdentityProvider::start().await;
    app.change_tenant(json!({"jwt": provider.trusted_for("acme")})).await;
    let with_type = async |kind| app.with_token(&provider.key.sign(json!({"typ": kind}))).get("/v1/tools").await;
    with_type("at+JWT").await.ok();
    assert_refused(&with_type("logout+jwt").await);
}
