//! The CPU that a call costs through `/mcp/{server}` in each era, compared with the same call through REST.

use serde_json::json;
use toolway_tests::{
    fixture::MODERN,
    harness::{Api, Database, LEGACY, Mcp, Node, Served},
};

use crate::{
    at_most,
    load::{Target, cpu_ratio, numbered, side_by_side},
    shipped, upstream,
};

pub(crate) async fn measure(database: &Database) -> bool {
    let server = Served::start(upstream::routes()).await;
    let url = database.url();
    let start = || Node::start(&url, &[]);
    let nodes = [start().await, start().await, start().await, start().await];
    let tenant = shipped::tenant(&nodes[0], "bench", &[("up", shipped::server(&server.url("/guarded/json")))]).await;
    let rest = |name, node| Target::toolway(name, node, tenant.token(), "up");
    let targets = [
        rest("REST", &nodes[0]),
        target("modern", &nodes[1], &tenant, MODERN).await,
        target("legacy", &nodes[2], &tenant, LEGACY).await,
        rest("REST again", &nodes[3]),
    ];
    let [rest, modern, legacy, control] = side_by_side(database, targets).await;
    println!("CPU for a REST call on a second node, which shows the noise: {:.2}", cpu_ratio(&control, &rest));
    at_most("CPU for a modern client's call, as a multiple of REST's", cpu_ratio(&modern, &rest), 1.3)
        & at_most("CPU for a legacy client's call, as a multiple of REST's", cpu_ratio(&legacy, &rest), 1.3)
}

/// The standard call to the server `up`, from an MCP client of this revision.
pub(crate) async fn target(name: &'static str, node: &Node, key: &Api, revision: &'static str) -> Target {
    let (arguments, _) = upstream::exchange();
    let client = Mcp::connect(&key.at(&node.url), "/mcp/up", revision, json!({})).await;
    let message = client.message("tools/call", json!({"name": "echo0", "arguments": arguments}));
    let headers = client.headers(&message).into_iter().map(|(name, value)| format!("{name}: {value}")).collect();
    let url = format!("{}/mcp/up", node.url);
    Target { url, headers, body: numbered(message), ..Target::toolway(name, node, key.token(), "up") }
}
