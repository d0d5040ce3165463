//! The ways in which servers say that they no longer know a session.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use axum::Json;
use futures_util::stream;
use toolway_tests::fixture::{
    authority::bearer,
    http::{event_stream, refusal},
    scripted::{Seen, notification},
};

use super::*;

type Refuse = fn(&Seen) -> Response;

fn plain(status: u16, body: &'static str) -> Response {
    (StatusCode::from_u16(status).unwrap(), body).into_response()
}

fn error(seen: &Seen, code: i64, message: &str) -> Value {
    json!({"jsonrpc": "2.0", "id": seen.json["id"], "error": {"code": code, "message": message}})
}

fn not_found(seen: &Seen) -> Response {
    Json(error(seen, -32001, "Session not found")).into_response()
}

fn events(messages: Vec<String>) -> Response {
    event_stream(stream::iter(messages.into_iter().map(|message| format!("data: {message}\n\n"))))
}

const WAYS: [Refuse; 19] = [
    |_| plain(401, "Unauthorized: Session not found"),
    |_| ([("www-authenticate", "Bearer")], refusal(401, -32001, "Invalid session ID")).into_response(),
    |_| ([("content-type", "text/html")], plain(400, "No transport found for sessionId")).into_response(),
    |_| plain(403, r#"{"error": "session_not_found"}"#),
    |_| refusal(409, -32000, "Stale session"),
    |_| plain(410, ""),
    |_| plain(422, "Unexpected message, expect initialize request"),
    |_| plain(500, "Unknown session"),
    |_| refusal(503, -32001, "The session has expired"),
    not_found,
    |_| refusal(200, -32000, "No valid session ID provided"),
    |_| Json(json!({"error": "Invalid or expired session"})).into_response(),
    |seen| Json(error(seen, -32600, "Server not initialized")).into_response(),
    |seen| events(vec![error(seen, -32603, "Session terminated").to_string()]),
    |_| plain(400, ""),
    |_| plain(404, "Not Found"),
    |_| plain(400, r#"{"error": "Transport not found"}"#),
    |_| refusal(400, -32600, "Must call initialize first"),
    |seen| {
        let mut reply = error(seen, -32600, "Invalid Request");
        reply["error"]["data"] = json!({"details": "Unknown session id"});
        Json(reply).into_response()
    },
];

/// Has a server without a GET stream refuse the session of its last call.
fn restart(server: &Fixture, refuse: impl Fn(&Seen) -> Response + Send + Sync + 'static) {
    let lost = server.seen("tools/call").pop().unwrap().session;
    server.intercept(move |seen| match seen.method() {
        "GET" if seen.target == "/mcp" => Some(plain(405, "")),
        // The specification allows a ping before `initialize`.
        "ping" => Some(Json(json!({"jsonrpc": "2.0", "id": seen.json["id"], "result": {}})).into_response()),
        _ => (seen.session == lost).then(|| refuse(seen)),
    });
}

async fn counting() -> (App, Fixture) {
    let app = App::start().await;
    let server = app.fixture("s", json!({}), json!({})).await;
    assert_eq!(app.call("s.count", "").await.said(), "1");
    (app, server)
}

#[tokio::test]
async fn each_way_leads_to_a_new_session_in_which_the_call_runs_once() {
    let (app, server) = counting().await;
    for (number, refuse) in WAYS.into_iter().enumerate() {
        restart(&server, refuse);
        let reply = app.call("s.count", "").await;
        assert_eq!(reply.header("toolway-session-reset"), Some("true"), "way {number}: {}", reply.text());
        assert_eq!((reply.said().as_str(), server.executions()), ("1", number as u64 + 2), "way {number}");
    }
}

#[tokio::test]
async fn the_same_holds_on_http_with_sse() {
    let app = App::start().await;
    let server = Fixture::start(json!({})).await;
    app.add_server("s", json!({"url": server.served.url("/sse")})).await;
    app.call("s.count", "").await.ok();
    for number in [0, 2, 5, 7, 9] {
        restart(&server, WAYS[number]);
        assert_eq!(app.call("s.count", "").await.said(), "1", "way {number}");
    }
}

#[tokio::test]
async fn calls_that_are_refused_together_share_one_new_session() {
    let (app, server) = counting().await;
    restart(&server, not_found);
    for reply in join_all((0..10).map(|_| app.call("s.count", ""))).await {
        reply.ok();
    }
    assert_eq!((server.seen("initialize").len(), server.executions()), (2, 11));
}

#[tokio::test]
async fn a_tools_error_about_a_session_of_its_own_changes_nothing() {
    let (app, server) = counting().await;
    server.intercept(|seen| (seen.json["params"]["name"] == "echo").then(|| not_found(seen)));
    assert_eq!(app.call("s.echo", "").await.problem(502, "upstream_error", "Session not found")["dispatched"], true);
    assert_eq!((server.seen("tools/call").len(), app.call("s.count", "").await.said().as_str()), (2, "2"));
}

#[tokio::test]
async fn a_status_that_a_tool_passes_on_sends_no_call_again() {
    let (app, server) = counting().await;
    let ways: [Refuse; 3] = [
        |_| plain(404, r#"{"detail": "Order 7 not found"}"#),
        |_| plain(400, r#"{"detail": "The training session on Monday is full"}"#),
        |seen| (StatusCode::UNAUTHORIZED, Json(error(seen, -32603, "CRM: Session expired"))).into_response(),
    ];
    for (fail, calls) in ways.into_iter().zip(2..) {
        server.intercept(move |seen| seen.is_call().then(|| fail(seen)));
        assert_ne!(app.call("s.count", "").await.status, 200);
        assert_eq!((server.seen("tools/call").len(), server.seen("initialize").len()), (calls, 1));
    }
}

#[tokio::test]
async fn a_session_that_refuses_everything_in_vague_words_is_replaced() {
    let (app, server) = counting().await;
    restart(&server, |seen| Json(error(seen, -32602, "Invalid request parameters")).into_response());
    for _ in 0..2 {
        assert_eq!(app.call("s.count", "").await.expect(502)["dispatched"], true);
    }
    assert_eq!((app.call("s.count", "").await.said().as_str(), server.executions()), ("1", 2));
}

#[tokio::test]
async fn a_call_that_may_have_begun_is_not_sent_to_the_new_session() {
    let after_progress: Refuse = |seen| {
        let progress = json!({"progressToken": seen.json["params"]["_meta"]["progressToken"], "progress": 1});
        events(vec![
            notification("notifications/progress", &progress),
            error(seen, -32001, "Session not found").to_string(),
        ])
    };
    let in_other_words: Refuse = |seen| Json(error(seen, -32603, "The session was closed meanwhile")).into_response();
    let (app, server) = counting().await;
    for fail in [after_progress, in_other_words] {
        restart(&server, move |seen| if seen.is_call() { fail(seen) } else { not_found(seen) });
        let before = server.seen("tools/call").len();
        assert_eq!(app.call("s.count", "").await.problem(502, "outcome_unknown", "forgotten")["dispatched"], true);
        assert_eq!(server.seen("tools/call").len(), before + 1);
        assert_eq!(app.call("s.count", "").await.said(), "1");
    }
}

async fn signed_in() -> (App, Authority, Fixture, Api) {
    let app = App::start().await;
    let authority = Authority::start().await;
    let server = app.oauth_server("s", &authority).await;
    let alice = app.user("alice");
    alice.connect("s", "alice").await;
    alice.call("s.count", "").await.ok();
    (app, authority, server, alice)
}

#[tokio::test]
async fn a_401_about_the_session_spends_no_refresh() {
    let (_app, authority, server, alice) = signed_in().await;
    restart(&server, WAYS[0]);
    assert_eq!(alice.call("s.count", "").await.said(), "1");
    until("the old session is ended", async || !server.seen("DELETE").is_empty()).await;
    assert_eq!(authority.ledger().refreshes(), 0);
}

#[tokio::test]
async fn a_401_about_the_token_leads_to_a_refresh_whatever_it_says() {
    for challenge in [r#"Bearer error="invalid_token""#, "Bearer"] {
        let (_app, authority, server, alice) = signed_in().await;
        let old = bearer(&server.seen("tools/call")[0]).to_owned();
        // Like many servers, it asks for a token only with a call.
        server.intercept(move |seen| {
            let refusal = ([("www-authenticate", challenge)], plain(401, "Your session has expired"));
            (seen.is_call() && bearer(seen) == old).then(|| refusal.into_response())
        });
        alice.call("s.count", "").await.ok();
        assert_eq!((authority.ledger().refreshes(), server.executions()), (1, 2), "{challenge}");
    }
}

#[tokio::test]
async fn a_401_for_every_session_asks_for_a_credential() {
    let (app, server) = counting().await;
    let is_revoked = Arc::new(AtomicBool::new(true));
    let seen_revoked = is_revoked.clone();
    server.intercept(move |_| seen_revoked.load(SeqCst).then(|| plain(401, "Session expired; sign in again")));
    assert_eq!(app.call("s.count", "").await.problem(424, "authorization_required", "")["dispatched"], false);
    is_revoked.store(false, SeqCst);
    until("it works again", async || app.call("s.count", "").await.status == 200).await;
}
