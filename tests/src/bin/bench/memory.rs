//! How much a new node's peak memory grows over one call with a long result.

use serde_json::json;
use toolway_tests::{
    fixture::{http::Fixture, stdio},
    harness::{Database, Node, memory},
};

use crate::at_most;

const RESULT_BYTES: usize = 24 << 20;

pub(crate) async fn measure(database: &Database) -> bool {
    let plain = Fixture::start(json!({"json_replies": true})).await;
    let streams = Fixture::start(json!({})).await;
    let json_reply = json!({"url": plain.url()});
    let none = ("X-Nothing", "");
    let cases = [
        ("Streamable HTTP, JSON reply", json_reply.clone(), none),
        ("Streamable HTTP, SSE reply", json!({"url": streams.url()}), none),
        ("HTTP+SSE", json!({"url": streams.served.url("/sse")}), none),
        ("stdio", stdio::command(json!({})), none),
        ("streamed to the caller", json_reply.clone(), ("Accept", "text/event-stream")),
        ("durable", json_reply, ("Idempotency-Key", "k")),
    ];
    let mut is_met = true;
    for (place, (name, settings, (header, value))) in cases.into_iter().enumerate() {
        let node = Node::start(&database.url(), &[]).await;
        let tenant = format!("t{place}");
        let api = node.tenant(&tenant).await;
        node.operator().with("Toolway-Tenant", &tenant).add_server("s", settings).await;
        api.call("s.big", json!({"bytes": 100})).await.ok();
        let before = memory(node.pid(), "VmRSS");
        let reply = api.with(header, value).call("s.big", json!({"bytes": RESULT_BYTES})).await;
        assert!(reply.status == 200 && reply.bytes.len() >= RESULT_BYTES);
        let growth = memory(node.pid(), "VmHWM") - before;
        is_met &= at_most(&format!("{name}, as a multiple of the result"), growth as f64 / RESULT_BYTES as f64, 3.0);
    }
    is_met
}
