//! The CPU that a call costs through `/mcp/{server}` in each era, beside the same call through REST.

use serde_json::json;
use toolway_tests::{
    fixture::MODERN,
    harness::{Database, LEGACY, Mcp, Node, Served},
};

use crate::{
    at_most,
    load::{Target, bearer, cpu_ratio, interleave},
    upstream,
};

pub(crate) async fn measure(database: &Database) -> bool {
    let (server, node) = (Served::start(upstream::routes()).await, Node::start(&database.url(), &[]).await);
    let (tenant, (arguments, expected)) = (node.tenant("bench").await, upstream::exchange());
    tenant.add_server("up", json!({"url": server.url("/1")})).await;
    let target = |name, path: &str, headers, body: String| Target {
        name,
        pids: vec![node.pid()],
        url: format!("{}{path}", node.url),
        headers,
        body,
    };
    let through_mcp = async |name, revision| {
        let client = Mcp::connect(&tenant, "/mcp/up", revision, json!({})).await;
        let message = client.message("tools/call", json!({"name": "echo0", "arguments": arguments}));
        let own = client.headers(&message).into_iter().map(|(name, value)| format!("{name}: {value}"));
        target(name, "/mcp/up", bearer(tenant.token()).into_iter().chain(own).collect(), message.to_string())
    };
    let rest = target("REST", "/v1/servers/up/tools/echo0", bearer(tenant.token()), arguments.to_string());
    let targets = [rest, through_mcp("modern", MODERN).await, through_mcp("legacy", LEGACY).await];
    let [rest, modern, legacy] = interleave(targets, &expected).await;
    at_most("CPU for a modern client's call, as a multiple of REST's", cpu_ratio(&modern, &rest), 1.3)
        & at_most("CPU for a legacy client's call, as a multiple of REST's", cpu_ratio(&legacy, &rest), 1.3)
}
