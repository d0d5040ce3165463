//! Requests that are slow, endless, deep, dense or never read.

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};

use super::*;
use crate::operations::{Peers, Reach, expectation, furnish, operations};

async fn connect(app: &App) -> TcpStream {
    TcpStream::connect(app.node.url.trim_start_matches("http://")).await.unwrap()
}

fn head(app: &App, line: &str, more: &str) -> String {
    format!("{line} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {}\r\n{more}", app.token())
}

/// Returns the first bytes that come back, or an empty string if the connection is closed.
async fn answer(stream: &mut (impl AsyncReadExt + Unpin)) -> String {
    let mut bytes = vec![0; 4096];
    let length = timeout(PATIENCE, stream.read(&mut bytes)).await.expect("it is never refused").unwrap_or(0);
    String::from_utf8_lossy(&bytes[..length]).into_owned()
}

/// Sends `start`, and then `piece` for ever, and gives the answer.
async fn never_finish(mut stream: TcpStream, start: &str, piece: &str, pause: Duration) -> String {
    let (mut reader, mut writer) = stream.split();
    let send = async {
        writer.write_all(start.as_bytes()).await.unwrap();
        while writer.write_all(piece.as_bytes()).await.is_ok() {
            sleep(pause).await;
        }
        std::future::pending().await
    };
    tokio::select! {
        answer = answer(&mut reader) => answer,
        () = send => unreachable!(),
    }
}

#[tokio::test]
async fn slow_and_endless_requests_are_refused_and_an_idle_connection_is_kept() {
    let app = App::start().await;
    let health = async |stream: &mut TcpStream| {
        stream.write_all(head(&app, "GET /healthz", "\r\n").as_bytes()).await.unwrap();
        assert!(answer(stream).await.starts_with("HTTP/1.1 200"));
    };
    let mut idle = connect(&app).await;
    let mut used = connect(&app).await;
    tokio::join!(health(&mut idle), health(&mut used));
    let slowly = Duration::from_millis(500);
    let at_once = Duration::ZERO;
    let post = |path: &str, more| head(&app, &format!("POST {path}"), more);
    let slow_head = async |stream| assert_eq!(never_finish(stream, &post("/v1/runs", "A: "), "a", slowly).await, "");
    let refused = async |start: String, piece: &str, pause, status: &str, mentioning: &str| {
        let answer = never_finish(connect(&app).await, &start, piece, pause).await;
        assert!(answer.starts_with(&format!("HTTP/1.1 {status}")) && answer.contains(mentioning), "{start}: {answer}");
    };
    let header = "a".repeat(8192);
    let chunk = format!("10000\r\n{}\r\n", " ".repeat(0x10000));
    let bodies =
        [("/v1/runs", "32 MiB"), ("/v1/servers/s/tools/t", "8 MiB"), ("/mcp", "8 MiB")].map(async |(path, limit)| {
            tokio::join!(
                refused(post(path, "Content-Length: 100000\r\n\r\n"), " ", slowly, "400", "less than 16 KiB a second"),
                refused(post(path, "Transfer-Encoding: chunked\r\n\r\n"), &chunk, at_once, "413", limit),
                refused(post(path, "Content-Length: 99999999999\r\n\r\n"), " ", slowly, "413", limit),
            )
        });
    let harm = async {
        let endless_head = refused(post("/v1/runs", "A: "), &header, slowly / 50, "431", "");
        tokio::join!(slow_head(connect(&app).await), slow_head(used), endless_head, join_all(bodies));
    };
    spares_others(&app, 80, harm).await;
    health(&mut idle).await;
}

#[tokio::test]
async fn no_operation_takes_a_body_that_is_too_deep_or_too_dense() {
    let app = App::start().await;
    let peers = Peers::start().await;
    let fill = furnish(&app, &peers).await;
    let description = app.get("/openapi.json").await.ok();
    let harm = async {
        for (method, route, operation) in
            non_empty(operations(&description).filter(|it| it.2["requestBody"].is_object()))
        {
            let is_operators = expectation(text(&operation["operationId"])).0 == Reach::Operator;
            let api = if is_operators { app.node.operator() } else { app.user("alice") };
            for deep in ["[".repeat(100_000), r#"{"a":"#.repeat(50_000) + "0" + &"}".repeat(50_000)] {
                let body = format!(r#"{{"metadata":{deep}}}"#);
                let reply = api.send(&method, &fill(route), body).await;
                assert!((400..500).contains(&reply.status), "{method} {route}: {}", reply.text());
            }
        }
        let dense = format!(r#"{{"params":{{"a":[{}0]}}}}"#, "0,".repeat(600_000));
        for path in ["/v1/runs", "/v1/chat/completions", "/v1/import"] {
            app.post(path, &dense).await.problem(413, "too_large", "00000 JSON");
        }
    };
    spares_others(&app, 40, harm).await;
}

#[tokio::test]
async fn clients_that_only_hold_connections_keep_nobody_out() {
    let app = App::with(&[("TOOLWAY_MAX_REQUESTS", "10")]).await;
    let mut stream = app.stream("GET", "/v1/events", "").await;
    let mut held = Vec::new();
    for _ in 0..600 {
        held.push(connect(&app).await);
    }
    assert_eq!(answer(&mut held[0]).await, "");
    Api::new(&app.node.url).with_token(app.token()).add_server("new", json!({"builtin": "demo"})).await;
    assert!(stream.next().await.is_some(), "a request that was under way has ended");
}

#[tokio::test]
async fn answers_that_are_left_unread_fill_only_their_tenants_share() {
    let limits = [("TOOLWAY_MAX_BUFFERED_BYTES", "67108864"), ("TOOLWAY_MAX_RESULT_BYTES", "16777216")];
    let app = App::with(&limits).await;
    let _server = app.fixture("s", json!({"json_replies": true}), json!({})).await;
    let body = json!({"bytes": 14 * MIB}).to_string();
    let request = head(&app, "POST /v1/servers/s/tools/big", &format!("Content-Length: {}\r\n\r\n{body}", body.len()));
    let harm = async {
        let mut unread = Vec::new();
        let mut answers = Vec::new();
        for _ in 0..12 {
            let mut stream = connect(&app).await;
            stream.write_all(request.as_bytes()).await.unwrap();
            answers.push(answer(&mut stream).await);
            unread.push(stream);
        }
        assert!(answers[..3].iter().all(|it| it.starts_with("HTTP/1.1 200") && it.contains("content-length: 1468")));
        assert!(
            answers[3..].iter().all(|it| it.starts_with("HTTP/1.1 503") && it.contains("bytes of memory")),
            "{answers:?}"
        );
    };
    spares_others(&app, 140, harm).await;
    until("the bytes are given back", async || app.node.metric("toolway_buffered_bytes").await == Some(0.0)).await;
    app.call("s.big", &body).await.ok();
}
