//! The CPU that a call costs through `/mcp/{server}` in each era, beside the same call through REST.

use serde_json::json;
use toolway_tests::{
    fixture::MODERN,
    harness::{Database, LEGACY, Mcp, Node, Served},
};

use crate::{
    at_most,
    load::{Target, cpu_ratio, interleave, numbered},
    upstream,
};

pub(crate) async fn measure(database: &Database) -> bool {
    let (server, node) = (Served::start(upstream::routes()).await, Node::start(&database.url(), &[]).await);
    let (tenant, (arguments, _)) = (node.tenant("bench").await, upstream::exchange());
    tenant.add_server("up", json!({"url": server.url("/1")})).await;
    let rest = |name| Target::toolway(name, &node, tenant.token(), "up");
    let through_mcp = async |name, revision| {
        let client = Mcp::connect(&tenant, "/mcp/up", revision, json!({})).await;
        let message = client.message("tools/call", json!({"name": "echo0", "arguments": arguments}));
        let own = client.headers(&message).into_iter().map(|(name, value)| format!("{name}: {value}"));
        Target {
            url: format!("{}/mcp/up", node.url),
            headers: own.collect(),
            body: numbered(message.clone()),
            ..rest(name)
        }
    };
    let targets = [rest("REST"), through_mcp("modern", MODERN).await, through_mcp("legacy", LEGACY).await];
    let [rest, modern, legacy] = interleave(database, targets).await;
    at_most("CPU for a modern client's call, as a multiple of REST's", cpu_ratio(&modern, &rest), 1.3)
        & at_most("CPU for a legacy client's call, as a multiple of REST's", cpu_ratio(&legacy, &rest), 1.3)
}
