//! The MCP servers, which keep a record of every call that they execute, and the model.

use std::{
    collections::HashMap,
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    body::Body,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use futures_util::{StreamExt, stream};
use tokio::time::sleep;
use toolway_tests::fixture::{
    authority::bearer,
    model::{Model, Say, say, turn_of},
    scripted::Seen,
};

use crate::support::*;

/// The servers' names. `shared` has one session for all of a tenant's users, under the tenant's token.
pub const SERVERS: [&str; 3] = ["legacy", "modern", "shared"];
/// The tools' names. `safe` is `retry_safe`, and `guarded` needs an approval.
pub const TOOLS: [&str; 3] = ["write", "safe", "guarded"];
pub const TIMEOUT_SECONDS: u64 = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Vice {
    Stall,
    Reset,
    Lie,
}

#[derive(Default)]
pub struct Record {
    /// What each execution of an operation has answered: `<operation> as <token> #<serial>`.
    pub receipts: HashMap<String, Vec<String>>,
    /// Tool results that the model received in a run that they do not belong to.
    pub strays: Vec<String>,
    pub upstream: Option<Vice>,
    pub model: Option<Vice>,
    serial: u64,
}

impl Record {
    fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }
}

pub type Shared = Arc<Mutex<Record>>;

/// An event stream that sends `data` after a pause, and then ends or breaks.
fn late(pause: Duration, data: Vec<String>, breaks: bool) -> Response {
    let events = data.into_iter().map(|data| Ok(format!("data: {data}\n\n")));
    let mut events = events.chain(breaks.then(|| Err(io::Error::other("reset")))).collect::<Vec<_>>();
    let body = stream::once(sleep(pause)).flat_map(move |()| stream::iter(std::mem::take(&mut events)));
    ([("content-type", "text/event-stream")], Body::from_stream(body)).into_response()
}

/// Starts an MCP server that executes each call at once. While a `Vice` is set, it then spoils two of every three
/// answers.
pub async fn server(revision: &str, record: Shared) -> Fixture {
    let tools = TOOLS.map(|name| json!({"name": name, "inputSchema": {"type": "object"}}));
    let server = Fixture::start(json!({"revision": revision, "tools": tools})).await;
    server.intercept(move |seen| seen.is_call().then(|| execute(seen, &mut record.lock().unwrap())));
    server
}

fn execute(seen: &Seen, record: &mut Record) -> Response {
    let serial = record.next_serial();
    let operation = text(&seen.json["params"]["arguments"]["operation"]);
    // The token is in capitals so that the gateway does not mask it.
    let receipt = format!("{operation} as {} #{serial}", bearer(seen).to_uppercase());
    record.receipts.entry(operation.to_owned()).or_default().push(receipt.clone());
    let id = seen.json["id"].as_u64().unwrap();
    let pause = Duration::from_millis(serial * 37 % 300);
    let result = json!({"content": [{"type": "text", "text": receipt}]});
    let reply = |id: u64| json!({"jsonrpc": "2.0", "id": id, "result": result}).to_string();
    match (record.upstream, serial % 6) {
        (None, _) | (_, 0 | 1) => late(pause, vec![reply(id)], false),
        (Some(Vice::Stall), _) => late(Duration::from_secs(TIMEOUT_SECONDS + 1), vec![reply(id)], false),
        (Some(Vice::Reset), _) => late(pause, Vec::new(), true),
        (Some(Vice::Lie), 2) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
        (Some(Vice::Lie), 3) => late(pause, vec![reply(id).replace('}', "")], false),
        // Answers with the ids of the neighbouring requests, which may be in flight.
        (Some(Vice::Lie), _) => late(pause, vec![reply(id - 1), reply(id + 1)], false),
    }
}

/// Starts the model. It uses the run's input as the run's name, makes five calls at once, then one that needs an
/// approval, and then answers. A repeated turn names the same operations.
pub async fn model(record: Shared) -> Model {
    Model::start(move |request, _| {
        let mut record = record.lock().unwrap();
        let messages = request["messages"].as_array().unwrap();
        let run = text(&messages[0]["content"]);
        let receipts = messages.iter().filter_map(|it| it["content"].as_str()).filter(|it| it.contains(" #"));
        record
            .strays
            .extend(receipts.filter(|it| !it.starts_with(&format!("{run}."))).map(|it| format!("{run}: {it}")));

        let calls = |tools: &[&str]| {
            let call = |(place, tool)| {
                let arguments = json!({"operation": format!("{run}.{tool}{place}")});
                (format!("{}__{tool}", SERVERS[place % SERVERS.len()]), arguments.to_string())
            };
            Say { text: "Calling.".into(), calls: tools.iter().enumerate().map(call).collect() }
        };
        let mut data = match turn_of(request) {
            0 => calls(&["write", "write", "write", "safe", "write"]),
            1 => calls(&["guarded"]),
            _ => say(&format!("Done with {run}.")),
        }
        .data(request);
        let serial = record.next_serial();
        let pause = Duration::from_millis(100);
        let vice = record.model.filter(|_| !serial.is_multiple_of(3));
        if matches!(vice, Some(Vice::Reset | Vice::Lie)) {
            // Cuts the stream after the tool calls are complete, but before the turn has ended.
            data.truncate(data.len() - 3);
        }
        match vice {
            Some(Vice::Stall) => late(Duration::from_secs(TIMEOUT_SECONDS), data, false),
            Some(Vice::Lie) if serial % 3 == 1 => {
                data.extend([json!({"error": {"type": "server_error"}}).to_string(), "[DONE]".into()]);
                late(pause, data, false)
            }
            vice => late(pause, data, vice == Some(Vice::Reset)),
        }
    })
    .await
}
