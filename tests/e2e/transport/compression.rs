//! Peers that compress although `identity` was asked for.

use async_compression::{
    Level::Fastest,
    tokio::write::{BrotliEncoder, DeflateEncoder, GzipEncoder, ZlibEncoder, ZstdEncoder},
};
use futures_util::StreamExt;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio_util::io::ReaderStream;
use toolway_tests::fixture::model::{Model, say};

use super::*;

/// Each `Content-Encoding` with the formats that it stands for.
const CODINGS: [(&str, &[&str]); 7] = [
    ("gzip", &["gzip"]),
    ("X-GZIP", &["gzip"]),
    ("deflate", &["zlib"]),
    ("deflate", &["deflate"]),
    ("br", &["brotli"]),
    ("zstd", &["zstd"]),
    ("gzip, br", &["gzip", "brotli"]),
];

/// Flushes after each piece, so that a stream's events arrive while it is open.
fn compressed(body: Body, format: &str) -> Body {
    let (writer, reader) = tokio::io::duplex(64 * 1024);
    let mut encoder: Box<dyn AsyncWrite + Send + Unpin> = match format {
        "gzip" => Box::new(GzipEncoder::with_quality(writer, Fastest)),
        "zlib" => Box::new(ZlibEncoder::with_quality(writer, Fastest)),
        "deflate" => Box::new(DeflateEncoder::with_quality(writer, Fastest)),
        "brotli" => Box::new(BrotliEncoder::with_quality(writer, Fastest)),
        _ => Box::new(ZstdEncoder::with_quality(writer, Fastest)),
    };
    tokio::spawn(async move {
        let mut pieces = body.into_data_stream();
        while let Some(Ok(piece)) = pieces.next().await {
            encoder.write_all(&piece).await?;
            encoder.flush().await?;
        }
        encoder.shutdown().await
    });
    Body::from_stream(ReaderStream::new(reader))
}

/// A proxy in front of `origin` that compresses every response. It labels an empty one too.
async fn compressing(origin: &str, (label, formats): (&'static str, &'static [&'static str])) -> Served {
    let upstream = Api::new(origin);
    let route = async move |head: Parts, body: Bytes| {
        assert_eq!(head.headers["accept-encoding"], "identity");
        let mut response = pass_on(&upstream, head, body).await;
        response.headers_mut().insert("content-encoding", label.parse().unwrap());
        if response.headers_mut().remove("content-length").is_some_and(|length| length == "0") {
            return response;
        }
        response.map(|body| formats.iter().fold(body, |body, format| compressed(body, format)))
    };
    Served::start(Router::new().fallback(route)).await
}

#[tokio::test]
async fn every_coding_is_read_in_replies_as_in_open_streams() {
    let app = App::start().await;
    for (json_replies, path) in [(true, "/mcp"), (false, "/mcp"), (false, "/sse")] {
        let server = Fixture::start(json!({"json_replies": json_replies})).await;
        for coding in CODINGS {
            let proxy = compressing(&server.served.url(""), coding).await;
            app.put("/v1/servers/s", json!({"url": proxy.url(path)})).await;
            assert!(app.call("s.big", json!({"bytes": 100_000})).await.said().len() > 99_000, "{coding:?} at {path}");
        }
    }
}

#[tokio::test]
async fn the_limit_applies_to_what_a_body_expands_to() {
    let app = App::with(&[("TOOLWAY_MAX_RESULT_BYTES", "100000")]).await;
    for json_replies in [true, false] {
        let server = Fixture::start(json!({"json_replies": json_replies})).await;
        for coding in [CODINGS[0], CODINGS[4], CODINGS[5]] {
            let proxy = compressing(&server.served.url(""), coding).await;
            app.put("/v1/servers/s", json!({"url": proxy.url("/mcp")})).await;
            app.call("s.big", json!({"bytes": 400_000})).await.problem(502, "result_too_large", "100000 bytes");
        }
    }
}

#[tokio::test]
async fn a_corrupt_body_is_an_error_that_names_the_cause() {
    let app = App::start().await;
    let server = app.fixture("s", json!({}), json!({})).await;
    for (coding, body, cause) in [("gzip", "{\"plain\": true}", "Content-Encoding"), ("br", "\x11\x1e", "window")] {
        let headers = [("content-type", "application/json"), ("content-encoding", coding)];
        server.intercept(move |seen| seen.is_call().then(|| (headers, body).into_response()));
        app.call("s.echo", "").await.problem(502, "outcome_unknown", cause);
    }
}

#[tokio::test]
async fn a_models_stream_is_read() {
    let app = App::start().await;
    let model = Model::scripted([say("Hello.")]).await;
    let mut provider = model.provider();
    let base: reqwest::Url = text(&provider["base_url"]).parse().unwrap();
    let proxy = compressing(&base.origin().ascii_serialization(), CODINGS[0]).await;
    provider["base_url"] = proxy.url(base.path()).into();
    app.put("/v1/providers/p", provider).await.expect(201);
    let run = app.post("/v1/runs", json!({"model": "p/m", "input": "Hi."})).await.ok();
    assert!(run["status"] == "completed" && run.to_string().contains("Hello."), "{run}");
}
