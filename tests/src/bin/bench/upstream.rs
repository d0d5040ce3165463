//! An MCP server that does as little as it can. `/N` has N tools, all of which echo. It is modern, unless it is sent
//! `initialize`.

use axum::{
    Router,
    extract::Path,
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::post,
};
use bytes::Bytes;
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};
use toolway_tests::fixture::{MODERN, http::event_stream};

pub(crate) const LEGACY: &str = "2025-11-25";

#[derive(Deserialize)]
struct Request<'a> {
    id: Option<u64>,
    method: &'a str,
    #[serde(borrow, default)]
    params: Params<'a>,
}

#[derive(Default, Deserialize)]
struct Params<'a> {
    #[serde(borrow)]
    arguments: Option<Arguments<'a>>,
}

#[derive(Deserialize)]
struct Arguments<'a> {
    #[serde(borrow)]
    text: &'a RawValue,
}

pub(crate) fn routes() -> Router {
    Router::new().route("/{tools}", post(answer).get(async || event_stream(futures_util::stream::pending())))
}

/// The arguments of a call of 100 bytes, and what its answer holds.
pub(crate) fn exchange() -> (Value, String) {
    let text = "x".repeat(100);
    (json!({"text": text}), format!(r#""content":[{{"type":"text","text":"{text}"}}]"#))
}

fn tool(number: usize) -> Value {
    let schema =
        json!({"type": "object", "properties": {"text": {"type": "string", "maxLength": 1000}}, "required": ["text"]});
    let description =
        format!("Gives back the text that it is sent, as tool {number} of this server's many tools does.");
    json!({"name": format!("echo{number}"), "description": description, "inputSchema": schema})
}

async fn answer(Path(tools): Path<usize>, body: Bytes) -> Response {
    let Request { id, method, params } = serde_json::from_slice(&body).unwrap();
    let Some(id) = id else { return StatusCode::ACCEPTED.into_response() };
    let result = match (method, params.arguments) {
        ("tools/call", Some(Arguments { text })) => {
            format!(r#"{{"resultType":"complete","content":[{{"type":"text","text":{text}}}]}}"#)
        }
        ("tools/list", _) => json!({"tools": (0..tools).map(tool).collect::<Value>(), "ttlMs": 3_600_000}).to_string(),
        ("initialize", _) => {
            let result = json!({"protocolVersion": LEGACY, "capabilities": {"tools": {"listChanged": true}}});
            let session = [("content-type", "application/json"), ("mcp-session-id", "the-only-one")];
            return (session, json!({"jsonrpc": "2.0", "id": id, "result": result}).to_string()).into_response();
        }
        _ => json!({"supportedVersions": [MODERN], "capabilities": {"tools": {}}}).to_string(),
    };
    ([("content-type", "application/json")], format!(r#"{{"jsonrpc":"2.0","id":{id},"result":{result}}}"#))
        .into_response()
}
