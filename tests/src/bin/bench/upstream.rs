//! A modern MCP server that does as little as it can. `/N` has N tools, all of which echo.

use axum::{Router, extract::Path, response::IntoResponse, routing::post};
use bytes::Bytes;
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};
use toolway_tests::fixture::MODERN;

#[derive(Deserialize)]
struct Request<'a> {
    id: u64,
    method: &'a str,
    #[serde(borrow)]
    params: Params<'a>,
}

#[derive(Deserialize)]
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
    Router::new().route("/{tools}", post(answer))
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

async fn answer(Path(tools): Path<usize>, body: Bytes) -> impl IntoResponse {
    let Request { id, method, params } = serde_json::from_slice(&body).unwrap();
    let result = match (method, params.arguments) {
        ("tools/call", Some(Arguments { text })) => {
            format!(r#"{{"resultType":"complete","content":[{{"type":"text","text":{text}}}]}}"#)
        }
        ("tools/list", _) => json!({"tools": (0..tools).map(tool).collect::<Value>(), "ttlMs": 3_600_000}).to_string(),
        _ => json!({"supportedVersions": [MODERN], "capabilities": {"tools": {}}}).to_string(),
    };
    ([("content-type", "application/json")], format!(r#"{{"jsonrpc":"2.0","id":{id},"result":{result}}}"#))
}
