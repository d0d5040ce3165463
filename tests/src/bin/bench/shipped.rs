//! Sets Toolway up with all its checks enabled: a restricted key, a rate limit, an encrypted credential and the call
//! log.

use serde_json::{Value, json};
use toolway_tests::harness::{Api, Database, Node};

use crate::{
    at_most,
    load::{Round, Target},
    upstream::{self, TOKEN},
};

/// The settings of a server with a bearer token, which Toolway stores encrypted.
pub(crate) fn server(url: &str) -> Value {
    json!({"url": url, "auth": {"type": "bearer", "token": TOKEN}})
}

/// Makes a tenant that has a rate limit and these servers. Returns a client whose key may call only their echo tool.
pub(crate) async fn tenant(node: &Node, name: &str, servers: &[(&str, Value)]) -> Api {
    let limits = json!({"limits": {"requests_per_second": 1_000_000}});
    node.operator().put(&format!("/v1/tenants/{name}"), limits).await.expect(201);
    let owner = node.operator().with("Toolway-Tenant", name);
    for (server, settings) in servers {
        owner.add_server(server, settings.clone()).await;
    }
    let tools: Vec<_> = servers.iter().map(|(server, _)| format!("{server}.echo*")).collect();
    let key = owner.new_key(json!({"scopes": ["call"], "allowed_tools": tools})).await;
    for (server, _) in servers {
        key.call(&format!("{server}.echo0"), upstream::exchange().0).await.ok();
    }
    key
}

/// The usual call, to a new tenant of this node whose server is at `url`.
pub(crate) async fn target(name: &'static str, node: &Node, url: &str) -> Target {
    Target::toolway(name, node, tenant(node, "bench", &[("up", server(url))]).await.token(), "up")
}

/// Whether the call log has dropped nothing, and has each call of these rounds.
pub(crate) async fn has_logged(database: &Database, node: &Node, rounds: &[&[Round]]) -> bool {
    let calls: f64 = rounds.iter().copied().flatten().map(|round| round.calls).sum();
    let logged = database.number("SELECT sum(call_count) FROM call_log WHERE status = 'succeeded'").await;
    assert!(logged as f64 >= calls, "the log has {logged} of {calls} calls");
    at_most("Rows dropped from the call log", node.metric("toolway_call_log_dropped_total").await.unwrap(), 0.0)
}
