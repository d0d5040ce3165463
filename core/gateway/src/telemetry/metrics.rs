//! The metrics of one node, in Prometheus's form.

use prometheus::{
    HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGaugeVec, Opts, Registry, TextEncoder, core::Collector,
};

use crate::{Gateway, db, limits::Limit};

const SECONDS: [f64; 15] = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 60.0, 300.0];
const WELL_FORMED: &str = "the names of metrics and labels are valid, and each is registered once";

pub(crate) struct Metrics {
    registry: Registry,
    pub(super) requests: HistogramVec,
    pub(super) operations: HistogramVec,
    pub(super) turns: HistogramVec,
    pub(super) input_tokens: IntCounterVec,
    pub(super) output_tokens: IntCounterVec,
    pub(crate) refusals: IntCounterVec,
    pub(crate) hops: IntCounterVec,
    pub(crate) runs_ended: IntCounterVec,
    pub(crate) log_dropped: IntCounter,
}

fn register<C: Collector + Clone + 'static>(registry: &Registry, metric: prometheus::Result<C>) -> C {
    metric.and_then(|metric| registry.register(Box::new(metric.clone())).map(|()| metric)).expect(WELL_FORMED)
}

impl Metrics {
    pub(crate) fn new() -> Self {
        let registry = Registry::new();
        let timer = |name, help, labels: &[&str]| {
            register(&registry, HistogramVec::new(HistogramOpts::new(name, help).buckets(SECONDS.into()), labels))
        };
        // A series that begins at zero lets `increase` see the first event.
        let counter = |name, help, label, values: &[&str]| {
            let counter = register(&registry, IntCounterVec::new(Opts::new(name, help), &[label]));
            values.iter().for_each(|value| drop(counter.with_label_values(&[value])));
            counter
        };
        let tokens = |name, help| counter(name, help, "gen_ai_provider_name", &["anthropic", "openai"]);
        Self {
            requests: timer(
                "http_server_request_duration_seconds",
                "Time until the head of a response.",
                &["http_request_method", "http_route", "http_response_status_code"],
            ),
            operations: timer(
                "mcp_client_operation_duration_seconds",
                "Time that a request to an MCP server took.",
                &["mcp_method_name", "error_type"],
            ),
            turns: timer(
                "gen_ai_client_inference_duration_seconds",
                "Time that a model's turn took.",
                &["gen_ai_provider_name", "error_type"],
            ),
            input_tokens: tokens("gen_ai_client_inference_usage_input_tokens_total", "Tokens that models have read."),
            output_tokens: tokens("gen_ai_client_inference_usage_output_tokens_total", "Tokens that models wrote."),
            refusals: counter("toolway_refusals_total", "Times that a limit said no.", "limit", &Limit::NAMES),
            hops: counter(
                "toolway_hops_total",
                "Requests to other nodes.",
                "outcome",
                &["answered", "declined", "unreachable", "broken"],
            ),
            runs_ended: counter(
                "toolway_runs_ended_total",
                "Runs that have ended on this node.",
                "status",
                &["completed", "failed", "cancelled"],
            ),
            log_dropped: register(
                &registry,
                IntCounter::new("toolway_call_log_dropped_total", "Calls that are missing from the call log."),
            ),
            registry,
        }
    }
}

impl Gateway {
    /// All metrics in the text format. Gauges are read now, and cost nothing between two scrapes.
    pub(crate) fn metrics_text(&self) -> String {
        let gauges = Registry::new();
        let family = |name, help, labels: &[&str]| register(&gauges, IntGaugeVec::new(Opts::new(name, help), labels));
        let gauge = |name, help, value: usize| family(name, help, &[]).with_label_values::<&str>(&[]).set(value as i64);
        gauge("toolway_requests_in_flight", "Requests and streams under way.", self.load.requests());
        gauge("toolway_buffered_bytes", "Bytes of bodies on their way in or out.", self.load.node.bytes.used());
        gauge("toolway_requests_max", "The most requests under way that are taken.", self.config.max_requests);
        gauge("toolway_sessions", "Sessions that this node holds.", self.sessions.count());
        gauge("toolway_sessions_max", "The most sessions that it holds.", self.config.max_sessions);
        gauge("toolway_mcp_client_sessions", "Legacy MCP clients' sessions.", self.serving.server.sessions());
        gauge("toolway_tasks", "Tasks of the runtime.", tokio::runtime::Handle::current().metrics().num_alive_tasks());
        gauge("toolway_leases", "Durable calls and runs under way.", self.leases.count());
        let workers = self.roster.workers().count() + usize::from(self.takes_work() && !self.is_stopping());
        gauge("toolway_workers", "Workers that take work, as this node sees them.", workers);
        gauge("toolway_database_up", "Whether Postgres answers.", self.changes.is_reachable().into());
        if self.config.redis_url.is_some() {
            gauge("toolway_redis_up", "Whether Redis answers.", self.bus.connection().is_some().into());
        }
        let connections = family("toolway_database_connections", "Connections to Postgres.", &["state"]);
        let (busy, idle) = self.db.connections();
        connections.with_label_values(&["busy"]).set(busy as i64);
        connections.with_label_values(&["idle"]).set(idle as i64);
        let build = family("toolway_build_info", "This node's release and role.", &["version", "role"]);
        build.with_label_values(&[env!("CARGO_PKG_VERSION"), &db::word(self.config.role)]).set(1);
        let families = [self.metrics.registry.gather(), gauges.gather()].concat();
        TextEncoder::new().encode_to_string(&families).expect(WELL_FORMED)
    }
}
