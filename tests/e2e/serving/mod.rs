//! The gateway as an MCP server. `outside` has the conformance suite and the official clients.

mod aggregate;
mod approvals;
mod apps;
mod calls;
mod clients;
mod guards;
mod instructions;
mod listening;
mod nodes;
pub mod odd;
mod search;
mod signing_in;

use toolway_tests::fixture::showcase;

use crate::support::*;

fn able() -> Value {
    json!({"elicitation": {"form": {}, "url": {}}, "sampling": {}, "roots": {}})
}

fn asking() -> Value {
    json!({"client_features": ["elicitation", "sampling", "roots"]})
}

/// The arguments that make the scripted server's `ask` want a name.
pub fn who() -> Value {
    let schema = json!({"type": "object", "properties": {"name": {"type": "string"}}});
    json!({"requests": {"who": {"method": "elicitation/create", "params": {"message": "Who?", "requestedSchema": schema}}}})
}

pub fn accept() -> Value {
    json!({"action": "accept", "content": {"name": "Ada"}})
}

/// Starts a call, and cancels it once `is_due` holds, in the way that the client's MCP revision does.
pub async fn cancel(client: &Mcp, tool: &str, is_due: impl AsyncFnMut() -> bool) {
    let message = client.message("tools/call", json!({"name": tool}));
    let cancelling = async {
        until("the call is under way", is_due).await;
        if !client.is_modern() {
            let params = json!({"requestId": message["id"]});
            client.post(&json!({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": params})).await;
            std::future::pending().await
        }
    };
    tokio::select! {
        response = async { client.post(&message).await.next().await } => assert_eq!(response, None),
        () = cancelling => {}
    }
}

/// Whether the server has been told to stop this many calls, in either era's way.
fn has_stopped(server: &Fixture, count: usize) -> bool {
    let dropped = server.dropped.load(std::sync::atomic::Ordering::SeqCst) as usize;
    dropped.max(server.seen("notifications/cancelled").len()) == count
}

/// Repeats `send` until the notification arrives, since a legacy client cannot know when its stream has been
/// subscribed.
pub async fn hear(stream: &mut Exchange, method: &str, mut send: impl AsyncFnMut()) -> Value {
    let sending = until("it is heard", async || (send().await, false).1);
    tokio::select! {
        params = stream.find(method) => params,
        () = sending => unreachable!(),
    }
}

pub fn notice(method: &str, params: Value) -> Value {
    json!({"method": format!("notifications/{method}"), "params": params})
}
