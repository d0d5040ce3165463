//! An MCP server that does as little as it can. It speaks the modern protocol, unless it is sent `initialize`.
//!
//! `/N` has N tools, all of which echo. The paths below have one tool, and demand [`TOKEN`].
//! - `/guarded/json` and `/guarded/sse` echo, in a reply of that kind.
//! - `/guarded/plain` and `/guarded/escaped` answer with 1 MiB.

use std::{
    io::{BufRead, BufReader, BufWriter, Write, stdin, stdout},
    sync::LazyLock,
};

use axum::{
    Router,
    extract::Path,
    http::{HeaderMap, StatusCode},
    response::{IntoResponse, Response},
    routing::post,
};
use bytes::Bytes;
use futures_util::stream;
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};
use toolway_tests::fixture::{MODERN, http::event_stream};

pub(crate) const LEGACY: &str = "2025-11-25";
pub(crate) const TOKEN: &str = "the-upstreams-token";
/// The flag that makes the benchmark's binary act as this server, over stdio.
pub(crate) const STDIO_FLAG: &str = "--upstream";

const JSON: (&str, &str) = ("content-type", "application/json");

/// JSON strings of 1 MiB. The second is a JSON document in a string, as many tools return: a quarter of it is escapes.
pub(crate) static PLAIN: LazyLock<String> = LazyLock::new(|| long("The quick brown fox jumps over the lazy dog. "));
pub(crate) static ESCAPED: LazyLock<String> =
    LazyLock::new(|| long(r#"{\n\t\"id\": 17,\n\t\"name\": \"caf\u00e9\"\n},"#));

fn long(piece: &str) -> String {
    format!("\"{}\"", piece.repeat((1 << 20) / piece.len()))
}

#[derive(Deserialize)]
struct Request<'a> {
    #[serde(borrow)]
    id: Option<&'a RawValue>,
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

impl Request<'_> {
    /// Returns the response to this message, or `None` for a notification. If `text` is given, it replaces the echoed
    /// text.
    fn answer(&self, tools: usize, text: Option<&str>) -> Option<String> {
        let id = self.id?;
        let result = match (self.method, &self.params.arguments) {
            ("tools/call", Some(arguments)) => {
                let text = text.unwrap_or(arguments.text.get());
                let head = format!(r#"{{"jsonrpc":"2.0","id":{id},"result":{{"resultType":"complete","content":"#);
                return Some([&head, r#"[{"type":"text","text":"#, text, "}]}}"].concat());
            }
            ("tools/list", _) => json!({"tools": (0..tools).map(tool).collect::<Value>(), "ttlMs": 3_600_000}),
            ("initialize", _) => json!({
                "protocolVersion": LEGACY,
                "capabilities": {"tools": {"listChanged": true}},
                "serverInfo": {"name": "up", "version": "1"},
            }),
            ("server/discover", _) => json!({"supportedVersions": [MODERN], "capabilities": {"tools": {}}}),
            _ => json!({}),
        };
        Some(format!(r#"{{"jsonrpc":"2.0","id":{id},"result":{result}}}"#))
    }
}

fn tool(number: usize) -> Value {
    let schema =
        json!({"type": "object", "properties": {"text": {"type": "string", "maxLength": 1000}}, "required": ["text"]});
    let description =
        format!("Gives back the text that it is sent, as tool {number} of this server's many tools does.");
    json!({"name": format!("echo{number}"), "description": description, "inputSchema": schema})
}

/// The arguments of a call of 100 bytes, and the text that its response must contain.
pub(crate) fn exchange() -> (Value, String) {
    let text = "x".repeat(100);
    (json!({"text": text}), format!(r#""content":[{{"type":"text","text":"{text}"}}]"#))
}

pub(crate) fn routes() -> Router {
    let open = async |Path(tools), body: Bytes| respond(&body, tools, "json");
    let guarded = async |Path(kind): Path<String>, headers: HeaderMap, body: Bytes| match headers
        .get("authorization")
        .and_then(|value| value.as_bytes().strip_prefix(b"Bearer "))
    {
        Some(token) if token == TOKEN.as_bytes() => respond(&body, 1, &kind),
        _ => StatusCode::UNAUTHORIZED.into_response(),
    };
    let silence = async || event_stream(stream::pending());
    Router::new().route("/{tools}", post(open).get(silence)).route("/guarded/{kind}", post(guarded).get(silence))
}

/// A server whose one tool answers every call with this text.
pub(crate) fn answering(text: &str) -> Router {
    let text = json!(text).to_string();
    let answer = async move |body: Bytes| {
        let answer = serde_json::from_slice::<Request>(&body).unwrap().answer(1, Some(&text));
        ([JSON], answer.unwrap_or_default())
    };
    Router::new().route("/", post(answer))
}

fn respond(body: &[u8], tools: usize, kind: &str) -> Response {
    let request: Request = serde_json::from_slice(body).unwrap();
    let text = match kind {
        "plain" => Some(PLAIN.as_str()),
        "escaped" => Some(ESCAPED.as_str()),
        _ => None,
    };
    match request.answer(tools, text) {
        None => StatusCode::ACCEPTED.into_response(),
        Some(answer) if request.method == "initialize" => {
            ([JSON, ("mcp-session-id", "the-only-one")], answer).into_response()
        }
        Some(answer) if kind == "sse" => event_stream(stream::iter([format!("event: message\ndata: {answer}\n\n")])),
        Some(answer) => ([JSON], answer).into_response(),
    }
}

/// Serves over stdio. Responses are buffered, and flushed whenever there is no more input to read.
pub(crate) fn serve_stdio() {
    let mut input = BufReader::with_capacity(1 << 16, stdin());
    let mut output = BufWriter::with_capacity(1 << 16, stdout());
    let mut line = String::new();
    while input.read_line(&mut line).unwrap() > 0 {
        if let Some(answer) = serde_json::from_str::<Request>(&line).unwrap().answer(1, None) {
            writeln!(output, "{answer}").unwrap();
        }
        if input.buffer().is_empty() {
            output.flush().unwrap();
        }
        line.clear();
    }
}
