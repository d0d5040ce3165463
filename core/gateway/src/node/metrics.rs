//! The gauges of `/metrics`. They are read from the parts at each scrape, and so cost nothing in between.

use super::Gateway;
use crate::{base::json, telemetry::Gauges};

pub(super) fn render(gateway: &Gateway) -> String {
    let Gateway { config, cluster, .. } = gateway;
    let budgets = &gateway.tenants.budgets;
    let is_worker = cluster.takes_work() && !gateway.is_stopping();
    let workers = cluster.roster.workers().count() + usize::from(is_worker);
    let tasks = gateway.lifecycle.tasks.count_all_on_runtime();

    let mut gauges = Gauges::new();
    gauges.set("toolway_requests_in_flight", "Requests and streams under way.", budgets.requests.used());
    gauges.set("toolway_buffered_bytes", "Bytes that callers make this node hold.", budgets.memory.used());
    let queued_calls = gateway.calls.log.queued_calls();
    gauges.set("toolway_call_log_queued", "Calls that wait to be written to the call log.", queued_calls);
    gauges.set("toolway_requests_max", "The most requests that this node takes at once.", config.max_requests);
    gauges.set("toolway_sessions", "Sessions that this node holds.", gateway.sessions.count());
    gauges.set("toolway_sessions_max", "The most sessions that this node holds.", config.max_sessions);
    gauges.set("toolway_mcp_client_sessions", "Legacy MCP clients' sessions.", gateway.serving.client_sessions());
    gauges.set("toolway_tasks", "Tasks of the runtime.", tasks);
    gauges.set("toolway_leases", "Durable calls and runs under way.", cluster.leases.count());
    gauges.set("toolway_workers", "Workers that take work, as this node sees them.", workers);
    gauges.set("toolway_database_up", "Whether Postgres answers.", cluster.changes.is_reachable().into());
    if config.redis_url.is_some() {
        gauges.set("toolway_redis_up", "Whether Redis answers.", cluster.bus.is_up().into());
    }

    let (own, shared) = gateway.health.failing_counts();
    for (owner, count) in [("tenant", own), ("operator", shared)] {
        let help = "Servers that are failing, and whose last failure on this node was within ten minutes.";
        gauges.set_labelled("toolway_servers_failing", help, &[("owner", owner)], count);
    }
    if cluster.takes_work() {
        gateway.children.set_gauges(&mut gauges);
    }

    gauges.set("toolway_database_waiting", "Transactions that wait for a connection.", gateway.db.waiting());
    let (busy, idle) = gateway.db.connections();
    for (state, count) in [("busy", busy), ("idle", idle)] {
        gauges.set_labelled("toolway_database_connections", "Connections to Postgres.", &[("state", state)], count);
    }
    let role = json::variant_name(cluster.role());
    let build = [("version", env!("CARGO_PKG_VERSION")), ("role", role.as_str())];
    gauges.set_labelled("toolway_build_info", "This node's release and role.", &build, 1);

    gateway.metrics.render(&gauges)
}
