//! The pool, and connections that fail.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use axum::{http::StatusCode, response::IntoResponse};
use futures_util::stream;
use toolway_tests::fixture::http::{event_stream, refusal};

use crate::support::*;

#[tokio::test]
async fn many_cold_calls_share_one_handshake_and_one_listing() {
    let app = App::start().await;
    for (server, _fixture) in app.on_every_transport(json!({})).await {
        let tool = format!("{server}.count");
        let mut counts = Vec::new();
        for calls in [50, 100] {
            counts.extend(
                join_all((0..calls).map(async |_| app.call(&tool, "").await.said().parse::<u32>().unwrap())).await,
            );
        }
        counts.sort_unstable();
        assert_eq!(counts, (1..=150).collect::<Vec<_>>(), "{server}");
        let seen = app.methods_seen(server).await;
        let count = |method| seen.iter().filter(|seen| *seen == method).count();
        let handshake = if server.starts_with("modern") { "server/discover" } else { "notifications/initialized" };
        assert_eq!((count(handshake), count("tools/list")), (1, 1), "{server}");
    }
}

#[tokio::test]
async fn tenants_users_and_conversations_each_have_their_own_session() {
    let app = App::start().await;
    let server = app.fixture("github", json!({}), json!({})).await;
    let rival = app.node.tenant("rival").await;
    rival.add_server("github", json!({"url": server.url()})).await;
    let chat = |tag| app.user("a").with("Toolway-Session", tag);
    for caller in [app.api.clone(), app.user("a"), app.user("b"), chat("1"), chat("2"), rival.user("a"), rival] {
        assert_eq!(caller.call("github.count", "").await.said(), "1");
    }
    assert_eq!(
        app.user("a").column("/v1/sessions?server=github", "session").await,
        [Value::Null, json!("1"), json!("2")]
    );

    app.patch("/v1/servers/github", json!({"session_scope": "tenant"})).await.ok();
    assert_eq!(
        [app.user("a").call("github.count", "").await.said(), app.user("b").call("github.count", "").await.said()],
        ["1", "2"]
    );
}

#[tokio::test]
async fn answers_in_reverse_order_reach_their_own_callers() {
    let app = App::start().await;
    for (server, _fixture) in app.on_every_transport(json!({})).await {
        let mut first = app.stream_call(&format!("{server}.slow"), json!({"steps": 2, "step_ms": 200})).await;
        first.find("progress").await;
        assert_eq!(app.call(&format!("{server}.count"), "").await.said(), "2");
        assert_eq!(first.find("result").await["content"][0]["text"], "1");
    }
}

#[tokio::test]
async fn a_forgotten_session_costs_one_handshake_and_one_resend() {
    let app = App::start().await;
    for (name, status, code, message) in
        [("a", 404, -32001, "Session not found"), ("b", 400, -32000, "Bad Request: No valid session ID provided")]
    {
        let server = app.fixture(name, json!({}), json!({})).await;
        let tool = format!("{name}.count");
        app.call(&tool, "").await.ok();
        server.intercept(move |seen| (seen.session == "s0").then(|| refusal(status, code, message)));
        let replies = join_all((0..10).map(|_| app.call(&tool, ""))).await;
        assert!(replies.iter().all(|reply| reply.status == 200));
        assert!(replies.iter().any(|reply| reply.header("toolway-session-reset") == Some("true")));
        assert_eq!((server.seen("initialize").len(), server.executions()), (2, 11));

        let before = server.seen("tools/call").len();
        server.intercept(move |seen| seen.is_call().then(|| refusal(status, code, message)));
        assert_eq!(app.call(&tool, "").await.problem(502, "upstream_unavailable", "forgotten")["dispatched"], false);
        assert_eq!(server.seen("tools/call").len() - before, 2);
    }
}

#[tokio::test]
async fn a_restarted_server_is_reconnected_to_and_one_that_is_down_is_backed_off_from() {
    let app = App::start().await;
    let server = Fixture::start(json!({})).await;
    let relay = Relay::start(server.served.address, None).await;
    for path in ["mcp", "sse"] {
        app.add_server(path, json!({"url": format!("http://{}/{path}", relay.address)})).await;
        let tool = format!("{path}.count");
        assert_eq!(app.call(&tool, "").await.said(), "1");
        relay.set_cut(true);
        app.delete("/v1/sessions").await.expect(204);
        let before = relay.connections();
        for _ in 0..30 {
            assert_eq!(app.call(&tool, "").await.problem(502, "upstream_unavailable", "")["retryable"], true);
        }
        assert!(relay.connections() - before < 20);
        relay.set_cut(false);
        until("it is back", async || app.call(&tool, "").await.status == 200).await;

        server.forget_sessions();
        let after = app.call(&tool, "").await;
        assert_eq!((after.said().as_str(), after.header("toolway-session-reset")), ("1", Some("true")), "{path}");
    }
}

#[tokio::test]
async fn a_write_whose_answer_is_lost_ran_once_and_its_outcome_is_unknown() {
    let app = App::start().await;
    let mut sessions_checked = 0;
    for (server, fixture) in app.on_every_transport(json!({"timeout_seconds": 3600})).await {
        let lost = app.call(&format!("{server}.crash"), "").await.problem(502, "outcome_unknown", "may have run");
        assert_eq!((&lost["dispatched"], &lost["retryable"]), (&json!(true), &json!(false)), "{server}");
        assert_eq!(app.ended(&lost["call_id"]).await["status"], "outcome_unknown");
        assert!(fixture.is_none_or(|fixture| fixture.executions() == 1));
        let loads = app.column("/v1/sessions", "in_flight").await;
        assert!(loads.iter().all(|load| load == 0));
        sessions_checked += loads.len();
    }
    // A crash may close its session, so one list may be empty, but not all of them.
    assert!(sessions_checked > 0);
    let safe = app.fixture("safe", json!({}), json!({"retry_safe": ["crash"]})).await;
    app.call("safe.crash", "").await.problem(502, "outcome_unknown", "");
    assert_eq!(safe.executions(), 2);
}

#[tokio::test]
async fn http_refusals_say_whether_the_tool_may_have_run() {
    let app = App::start().await;
    let server = app.fixture("s", json!({}), json!({})).await;
    for (answered, body, status, code, dispatched) in [
        (401, "", 424, "authorization_required", false),
        (413, "too big", 502, "upstream_error", false),
        (429, "", 502, "upstream_unavailable", false),
        (503, "", 502, "outcome_unknown", true),
        (200, "<html>", 502, "outcome_unknown", true),
    ] {
        server.intercept(move |seen| {
            seen.is_call().then(|| (StatusCode::from_u16(answered).unwrap(), body).into_response())
        });
        assert_eq!(
            app.call("s.count", "").await.problem(status, code, &answered.to_string())["dispatched"],
            dispatched
        );
    }
    assert_eq!(server.seen("tools/call").len(), 5);
}

#[tokio::test]
async fn a_legacy_stream_that_closes_early_is_resumed_and_a_modern_one_is_not() {
    let app = App::start().await;
    for (name, revision) in [("legacy", "2025-11-25"), ("modern", MODERN)] {
        let server = app.fixture(name, json!({"revision": revision}), json!({})).await;
        let is_first = AtomicBool::new(true);
        server.intercept(move |seen| {
            let event = match seen.headers.get("last-event-id").map(|id| id.to_str().unwrap()) {
                _ if seen.is_call() => format!("id: {}\nretry: 10\ndata:\n\n", seen.json["id"]),
                Some(_) if is_first.swap(false, SeqCst) => ": nothing yet\n\n".into(),
                id => format!("data: {{\"jsonrpc\": \"2.0\", \"id\": {}, \"result\": {{\"resumed\": true}}}}\n\n", id?),
            };
            Some(event_stream(stream::iter([event])))
        });
        let reply = app.call(&format!("{name}.echo"), "").await;
        match name {
            "legacy" => assert_eq!(reply.ok(), json!({"resumed": true})),
            _ => drop(reply.problem(502, "outcome_unknown", "before the result")),
        }
        assert_eq!(server.seen("tools/call").len(), 1);
    }
}

#[tokio::test]
async fn a_connection_that_is_late_for_its_servers_edit_or_deletion_is_closed() {
    let app = App::start().await;
    let pid = file_with("");
    let script = r#"echo $$ >"$1"; exec "$0" scripted '{"start_delay_ms": 300000}'"#;
    let slow = json!({"command": "sh", "args": ["-c", script, toolway_tests::fixture::sibling("fixture"), pid.path()]});
    for (method, body) in [("PATCH", r#"{"idle_seconds": 9}"#), ("DELETE", "")] {
        std::fs::write(&pid, "").unwrap();
        app.operator().put("/v1/servers/s", &slow).await;
        let read_pid = || std::fs::read_to_string(&pid).unwrap().trim().parse::<u64>();
        let change = async {
            until("it is starting", async || read_pid().is_ok()).await;
            assert_eq!(app.column("/v1/sessions", "status").await, ["connecting"]);
            assert!(app.operator().send(method, "/v1/servers/s", body).await.status < 300);
        };
        let (call, ()) = tokio::join!(app.call("s.count", ""), change);
        assert_eq!(call.problem(502, "upstream_unavailable", "changed")["dispatched"], false);
        until("it has ended", async || !is_running(read_pid().unwrap())).await;
    }
}

#[tokio::test]
async fn a_call_in_flight_outlasts_an_edit_but_not_a_disconnect() {
    let app = App::start().await;
    let server = app.fixture("s", json!({}), json!({})).await;
    let mut disconnected = app.stream_call("s.held", "").await;
    until("it arrives", async || server.executions() == 1).await;
    let session = app.get("/v1/sessions").await.ok()["data"][0].take();
    assert_eq!(
        [&session["in_flight"], &session["transport"], &session["status"]],
        [&json!(1), &json!("streamable_http"), &json!("open")]
    );
    app.delete("/v1/sessions?server=s").await.expect(204);
    assert_eq!(disconnected.find("error").await["code"], "outcome_unknown");

    let mut edited = app.stream_call("s.held", "").await;
    until("it arrives", async || server.executions() == 2).await;
    app.patch("/v1/servers/s", json!({"idle_seconds": 9})).await.ok();
    server.release.send_replace(true);
    edited.find("result").await;
    until("both sessions are closed", async || server.seen("DELETE").len() == 2).await;
}

#[tokio::test]
async fn at_the_cap_the_least_recently_used_idle_session_makes_room() {
    let app = App::with(&[("TOOLWAY_MAX_SESSIONS", "3")]).await;
    let server = app.fixture("s", json!({}), json!({})).await;
    for user in ["a", "b", "a", "c"] {
        app.user(user).call("s.count", "").await.ok();
    }
    assert_eq!(app.column("/v1/sessions", "user").await, ["a", "c"]);
    let _busy = (app.user("a").stream_call("s.held", "").await, app.user("c").stream_call("s.held", "").await);
    app.user("d").call("s.count", "").await.problem(503, "overloaded", "this tenant");
    let rival = app.node.tenant("rival").await;
    rival.add_server("s", json!({"url": server.url()})).await;
    rival.call("s.count", "").await.ok();
}

#[tokio::test]
async fn a_tools_own_error_is_never_taken_for_a_refusal_and_sent_again() {
    let app = App::start().await;
    let server = app.fixture("s", json!({}), json!({})).await;
    let cases = [
        (200, -32020, "saved"),
        (400, -32020, "saved"),
        (400, -32022, "saved"),
        (400, -32000, "saved, but the checkout session has expired"),
        (404, -32000, "no such session"),
    ];
    for (status, code, message) in cases {
        server.intercept(move |seen| {
            let reply = json!({"jsonrpc": "2.0", "id": seen.json["id"], "error": {"code": code, "message": message}});
            seen.is_call().then(|| (StatusCode::from_u16(status).unwrap(), axum::Json(reply)).into_response())
        });
        assert_eq!(app.call("s.count", "").await.problem(502, "upstream_error", message)["dispatched"], true);
    }
    assert_eq!(server.seen("tools/call").len(), cases.len());
}

#[tokio::test]
async fn a_stream_and_an_error_report_a_reset_too() {
    let app = App::start().await;
    let server = app.fixture("s", json!({}), json!({})).await;
    app.call("s.count", "").await.ok();
    server.forget_sessions();
    assert_eq!(names(&app.stream_call("s.count", "").await.rest().await), ["session.reset", "result"]);
    server.forget_sessions();
    assert_eq!(app.call("s.refuse", "").await.header("toolway-session-reset"), Some("true"));
}

#[tokio::test]
async fn a_user_with_more_servers_than_sessions_can_list_and_listen() {
    let app = App::start().await;
    for number in 0..105 {
        app.add_server(&format!("s{number}"), json!({"builtin": "demo"})).await;
    }
    assert_eq!(app.user("a").column("/v1/tools", "name").await.len(), 210);
    assert_eq!(app.user("a").stream("GET", "/v1/events", "").await.find("server.error").await["code"], "overloaded");
}
