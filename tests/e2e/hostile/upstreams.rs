//! A bad server or model hurts only its own calls.

use std::{io, sync::Arc};

use axum::{
    Json,
    body::Body,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures_util::stream;
use toolway_tests::fixture::{
    http::event_stream,
    model::{KINDS, Model, say},
    scripted::{Seen, notification},
};

use super::*;

fn endless(media_type: &'static str, piece: String) -> Response {
    let pieces = stream::repeat(Bytes::from(piece));
    let pieces = futures_util::StreamExt::then(pieces, async |piece| {
        tokio::task::yield_now().await;
        io::Result::Ok(piece)
    });
    ([("content-type", media_type)], Body::from_stream(pieces)).into_response()
}

fn reply(seen: &Seen, result: &str) -> String {
    format!(r#"{{"jsonrpc":"2.0","id":{},"result":{result}}}"#, seen.json["id"])
}

fn on_calls(server: &Fixture, answer: impl Fn(&Seen) -> Response + Send + Sync + 'static) {
    server.intercept(move |seen| seen.is_call().then(|| answer(seen)));
}

#[tokio::test]
async fn many_endless_results_at_once_stay_within_their_tenants_share() {
    let limits = [("TOOLWAY_MAX_BUFFERED_BYTES", "33554432"), ("TOOLWAY_MAX_RESULT_BYTES", "8388608")];
    let app = App::with(&limits).await;
    let server = app.fixture("s", json!({}), json!({})).await;
    let harm = async {
        for media_type in ["application/json", "text/event-stream"] {
            on_calls(&server, move |_| endless(media_type, "data: x".repeat(10_000)));
            let replies = join_all([(); 40].map(|()| app.call("s.echo", ""))).await;
            let shed = replies.iter().filter(|reply| reply.status == 503);
            assert!(shed.map(|it| it.problem(503, "overloaded", "bytes of memory")).any(|it| it["dispatched"] == true));
            for reply in replies.iter().filter(|reply| reply.status != 503) {
                reply.problem(502, "result_too_large", "8388608");
            }
        }
    };
    spares_others(&app, 150, harm).await;
    assert_eq!(app.node.metric("toolway_buffered_bytes").await, Some(0.0));
}

#[tokio::test]
async fn a_child_that_never_ends_its_line_is_stopped() {
    let app = App::start().await;
    let command = json!({"command": "cat", "args": ["/dev/zero"], "timeout_seconds": 3600});
    app.operator().add_server("s", command).await;
    let harm =
        async { drop(app.call("s.echo", "").await.problem(502, "upstream_unavailable", "more than 33554432 bytes")) };
    // The child is started twice, and each line's buffer takes 64 MiB as it doubles, unless the allocator has reused
    // it.
    spares_others(&app, 160, harm).await;
}

#[tokio::test]
async fn a_compression_bomb_is_opened_only_up_to_the_limit() {
    let app = App::with(&[("TOOLWAY_MAX_RESULT_BYTES", "1048576")]).await;
    let server = app.fixture("s", json!({}), json!({})).await;
    let bomb = tokio::process::Command::new("sh").args(["-c", "head -c 100000000 /dev/zero | gzip -1"]).output().await;
    let bomb = Bytes::from(bomb.unwrap().stdout);
    let harm = async {
        for media_type in ["application/json", "text/event-stream"] {
            let bomb = bomb.clone();
            on_calls(&server, move |_| {
                ([("content-type", media_type), ("content-encoding", "gzip")], bomb.clone()).into_response()
            });
            app.call("s.echo", "").await.problem(502, "result_too_large", "1048576 bytes");
        }
    };
    spares_others(&app, 30, harm).await;
    assert_eq!(server.seen("tools/call")[0].headers["accept-encoding"], "identity");
}

#[tokio::test]
async fn endless_pages_and_answers_of_millions_of_values_are_errors() {
    let app = App::start().await;
    let server = app.fixture("s", json!({}), json!({})).await;
    let zeros = Arc::new("0,".repeat(2_100_000) + "0");
    let harm = async {
        for (member, is_taken) in [("content", false), ("structuredContent", true)] {
            let zeros = zeros.clone();
            on_calls(&server, move |seen| reply(seen, &format!(r#"{{"{member}":[{zeros}]}}"#)).into_response());
            let reply = app.call("s.echo", "").await;
            assert_eq!((reply.status == 200, reply.text().contains("2000000 JSON values")), (is_taken, !is_taken));
        }
        let batch = format!("[{zeros}]");
        on_calls(&server, move |_| ([("content-type", "application/json")], batch.clone()).into_response());
        app.call("s.echo", "").await.problem(502, "outcome_unknown", "not a JSON-RPC reply");

        for (values, limit) in [(1, "1000 pages"), (100_000, "2000000 JSON values")] {
            let item = format!(r#"{{"name":"p","uri":"a:b","x":[{}]}}"#, &zeros[..2 * values - 1]);
            server.intercept(move |seen| {
                let page = format!(r#"{{"prompts":[{item}],"nextCursor":"{}"}}"#, seen.json["id"]);
                (seen.method() == "prompts/list").then(|| reply(seen, &page).into_response())
            });
            app.get("/v1/servers/s/prompts").await.problem(502, "upstream_error", limit);
        }
    };
    spares_others(&app, 80, harm).await;
}

#[tokio::test]
async fn a_flood_of_notifications_and_requests_ends_with_its_calls_timeout() {
    let app = App::start().await;
    let server = app.fixture("s", json!({}), json!({"timeout_seconds": 3})).await;
    until("the session is open", async || app.call("s.echo", "").await.status == 200).await;
    let since = std::time::Instant::now();
    let listings_before = server.seen("tools/list").len();
    let _unread = app.stream("GET", "/v1/events", "").await;
    let flood = [
        notification("notifications/message", &json!({"level": "info", "data": "x".repeat(10_000)})),
        notification("notifications/tools/list_changed", &json!({})),
        notification("notifications/progress", &json!({"progressToken": 0, "progress": 1})),
        json!({"jsonrpc": "2.0", "id": "p", "method": "ping"}).to_string(),
        json!({"jsonrpc": "2.0", "id": "r", "method": "roots/list"}).to_string(),
    ];
    let flood = flood.map(|message| format!("data: {message}\n\n")).concat();
    on_calls(&server, move |_| endless("text/event-stream", flood.clone()));
    let harm = async {
        let (plain, mut streamed) = tokio::join!(app.call("s.echo", ""), app.stream_call("s.echo", ""));
        plain.problem(504, "timeout", "3s");
        assert_eq!(streamed.find("error").await["code"], "timeout");
    };
    spares_others(&app, 60, harm).await;
    let listings = server.seen("tools/list").len() - listings_before;
    assert!(listings as u64 <= 10 + 3 * since.elapsed().as_secs(), "the notices have cost {listings} listings");
}

#[tokio::test]
async fn schemas_that_are_built_to_take_for_ever_hold_up_nothing() {
    let next = |level: usize| json!({"$ref": format!("#/$defs/{}", level + 1)});
    let levels = (0..60).map(|level| (level.to_string(), json!({"anyOf": [next(level), next(level)]})));
    let doubling =
        json!({"$ref": "#/$defs/0", "$defs": levels.chain([("60".into(), false.into())]).collect::<Value>()});
    let backtracking = json!({"properties": {"a": {"pattern": r"^(?=a)(a*)*(a*)*\1b$"}}});
    let large = json!({"properties": {"a": {"enum": (0..20_000).collect::<Vec<_>>()}}});
    let copying = json!({"properties": {"a": {}}, "anyOf": vec![next(0); 3000], "$defs": {"1": large}});
    let explaining = json!({"anyOf": vec![json!({"type": "null"}); 3000]});
    let schemas = [doubling, backtracking, copying, explaining, json!({"$ref": "#"})];
    let tools = schemas.iter().enumerate().map(|(place, it)| json!({"name": format!("t{place}"), "inputSchema": it}));
    let app = App::start().await;
    let model = Model::scripted([say("done")]).await;
    let _server = app.fixture("s", json!({"tools": tools.collect::<Vec<_>>()}), json!({})).await;
    app.put("/v1/providers/p", model.provider()).await;
    let harm = async {
        for place in 0..schemas.len() {
            let reply = app.call(&format!("s.t{place}"), json!({"a": "a".repeat(100), "b": "b".repeat(MIB)})).await;
            assert!(matches!(reply.status, 200 | 422), "{:.500}", reply.text());
        }
        app.get("/v1/tools/openapi.json").await.ok();
        assert_eq!(app.post("/v1/runs", json!({"model": "p/m", "input": "hi"})).await.ok()["output_text"], "done");
    };
    spares_others(&app, 150, harm).await;
}

#[tokio::test]
async fn a_reply_with_another_requests_id_answers_neither() {
    let app = App::start().await;
    let server = app.fixture("s", json!({}), json!({"session_scope": "tenant"})).await;
    let alice = app.user("alice");
    let bob = app.user("bob");
    let lie = async {
        until("alice's call has begun", async || server.executions() == 1).await;
        let id = server.seen("tools/call")[0].json["id"].clone();
        let wrong = json!({"jsonrpc": "2.0", "id": id, "result": {"content": [{"type": "text", "text": "bob's"}]}});
        let event = format!("data: {wrong}\n\n");
        on_calls(&server, move |_| Json(&wrong).into_response());
        bob.call("s.echo", "").await.problem(502, "outcome_unknown", "not a JSON-RPC reply to the request");
        on_calls(&server, move |_| event_stream(stream::iter([event.clone()])));
        bob.call("s.echo", "").await.problem(502, "outcome_unknown", "before the result");
        server.release.send_replace(true);
    };
    assert_eq!(tokio::join!(alice.call("s.held", ""), lie).0.said(), "1");
}

#[tokio::test]
async fn a_model_that_never_ends_its_turn_fails_only_its_run() {
    let app = App::start().await;
    let model = Model::start(|request, _| {
        let zeros = vec![0; if request["model"] == "dense" { 600_000 } else { 20_000 }];
        let event = match text(&request["kind"]) {
            "openai_chat" => json!({"choices": [{"delta": {"extra": zeros}}]}),
            "openai_responses" => json!({"type": "response.output_item.done", "item": zeros}),
            _ => json!({"type": "content_block_start", "content_block": zeros}),
        };
        endless("text/event-stream", format!("data: {event}\n\n"))
    })
    .await;
    let harm = async {
        for kind in KINDS {
            app.put(&format!("/v1/providers/{kind}"), model.provider_of(kind)).await;
            for (name, limit) in [("dense", "500000 JSON values"), ("endless", "takes more than 33554432 bytes")] {
                let run = app.post("/v1/runs", json!({"model": format!("{kind}/{name}"), "input": "hi"})).await.ok();
                assert!(text(&run["error"]["detail"]).contains(limit), "{run}");
            }
        }
    };
    spares_others(&app, 200, harm).await;
}
