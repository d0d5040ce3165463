//! Every value and unknown field arrives as it was sent.

use crate::support::*;

const AWKWARD: &str =
    r#"{"z":9007199254740993,"big":123456789012345678901234567890,"price":1.10,"nul":"\u0000","é":"\u00e9😀"}"#;

#[tokio::test]
async fn numbers_and_escapes_keep_their_characters_on_every_transport_and_in_storage() {
    let app = App::start().await;
    for (server, _fixture) in app.on_every_transport(json!({})).await {
        let tool = format!("{server}.echo");
        let expected = format!(r#"{{"content":[],"structuredContent":{AWKWARD}}}"#);
        assert_eq!(app.call(&tool, AWKWARD).await.text(), expected, "{server}");
        assert_eq!(app.stream_call(&tool, AWKWARD).await.next().await.unwrap().text, expected);
        let keyed = app.api.with("Idempotency-Key", server);
        let first = keyed.call(&tool, AWKWARD).await;
        let replayed = keyed.call(&tool, AWKWARD).await;
        assert_eq!((first.text(), replayed.text()), (expected.clone(), expected.clone()));
        let stored = app.get(&format!("/v1/calls/{}", first.header("toolway-call-id").unwrap())).await.text();
        assert!(stored.contains(&format!(r#""arguments":{AWKWARD},"result":{expected}"#)), "{stored}");
    }
}

#[tokio::test]
async fn a_line_of_the_arguments_cannot_pose_as_a_request() {
    let app = App::start().await;
    app.operator().add_server("s", stdio::command(json!({}))).await;
    let inner = r#"{"jsonrpc":"2.0","id":99,"method":"tools/call","params":{"name":"count","arguments":{}}}"#;
    let arguments = format!("{{\"a\":\r\n{inner}\n}}\n");
    let echoed = app.call("s.echo", &arguments).await.ok();
    assert_eq!(echoed["structuredContent"], serde_json::from_str::<Value>(&arguments).unwrap());
    assert_eq!(app.call("s.count", "").await.said(), "1");

    let _web = app.fixture("web", json!({}), json!({})).await;
    let events = app.stream_call("web.echo", "{\"a\":\n\n1}").await.rest().await;
    assert_eq!((events.len(), &events[0].data["structuredContent"]), (1, &json!({"a": 1})));
}

#[tokio::test]
async fn unknown_fields_and_content_types_pass_through() {
    let app = App::start().await;
    let result = r#"{"content": [{"type": "hologram", "x": 1}], "structuredContent": {"a": 1}, "_meta": {"k": []}, "later": "\ud800"}"#;
    for (server, _fixture) in app.on_every_transport(json!({})).await {
        assert_eq!(app.call(&format!("{server}.raw"), json!({"result": result})).await.text(), result, "{server}");
    }
}

#[tokio::test]
async fn a_long_result_is_whole_up_to_the_cap_and_refused_one_byte_beyond() {
    const CAP: usize = 3_500_000;
    let app = App::with(&[("TOOLWAY_MAX_RESULT_BYTES", &CAP.to_string())]).await;
    for (server, _fixture) in app.on_every_transport(json!({})).await {
        let big = async |bytes: usize| app.call(&format!("{server}.big"), json!({"bytes": bytes})).await;
        let whole = big(CAP).await;
        assert!(whole.bytes.len() == CAP && whole.said().bytes().all(|byte| byte == b'x'), "{server}");
        for bytes in [CAP + 1, 2 * CAP] {
            assert_eq!(big(bytes).await.problem(502, "result_too_large", "3500000")["dispatched"], true, "{server}");
        }
        // On HTTP+SSE, only a new connection gets past an event that is too long.
        let next = app.call(&format!("{server}.count"), "").await;
        assert_eq!((next.status, next.header("toolway-session-reset").is_some()), (200, server == "sse"));
    }
}

#[tokio::test]
async fn a_result_that_never_ends_is_cut_off() {
    let app = App::with(&[("TOOLWAY_MAX_RESULT_BYTES", "100000")]).await;
    let server = app.fixture("s", json!({}), json!({})).await;
    for media_type in ["application/json", "text/event-stream"] {
        server.intercept(move |seen| {
            let endless = futures_util::stream::repeat_with(|| std::io::Result::Ok("data: x".repeat(1000)));
            let response = ([("content-type", media_type)], axum::body::Body::from_stream(endless));
            seen.is_call().then(|| axum::response::IntoResponse::into_response(response))
        });
        app.call("s.echo", "").await.problem(502, "result_too_large", "100000");
    }
}

#[tokio::test]
async fn arguments_that_cannot_be_validated_are_still_forwarded() {
    let app = App::start().await;
    let server = app.fixture("s", json!({}), json!({})).await;
    server.intercept(|seen| {
        let id = toolway_mcp::RawJson::parse(seen.text.clone()).unwrap().get("id")?;
        seen.text
            .contains("tools/call")
            .then(|| axum::response::IntoResponse::into_response(format!(r#"{{"id":{id},"result":{}}}"#, seen.text)))
    });
    for arguments in [r#"{"a":1e400,"b":"\ud83d"}"#.to_owned(), format!(r#"{{"a":[{}0]}}"#, "0,".repeat(300_000))] {
        assert!(app.call("s.echo", &arguments).await.text().contains(&arguments));
    }
}

#[tokio::test]
async fn on_stdio_a_log_line_is_no_reply_and_a_broken_reply_fails_its_call_at_once() {
    let app = App::start().await;
    app.operator().add_server("s", merged(stdio::command(json!({})), json!({"timeout_seconds": 3600}))).await;
    let logged = app
        .call("s.raw", json!({"before": r#"{"level":"info","id":ID,"error":"none"}"#, "result": r#"{"a":1}"#}))
        .await;
    assert_eq!(logged.ok(), json!({"a": 1}));
    app.call("s.raw", json!({"result": r#"{"a":NaN}"#})).await.problem(502, "outcome_unknown", "not JSON");
    let unread = r#"{"jsonrpc":"2.0","id":null,"error":{"code":-32700,"message":"Parse error"}}"#;
    app.call("s.raw", json!({"before": unread, "result": "{}"})).await.problem(502, "upstream_error", "Parse error");
}
