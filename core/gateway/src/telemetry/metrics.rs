//! One node's Prometheus metrics.

use std::{
    collections::HashMap,
    sync::{Arc, LazyLock},
};

use prometheus::{
    HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGaugeVec, Opts, Registry, TextEncoder, core::Collector,
};

const BUCKET_SECONDS: [f64; 15] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 60.0, 300.0];
const WELL_FORMED: &str = "the names of metrics and labels are valid, and each is registered once";

/// The log belongs to the process and not to a node, so its counter does too.
static DROPPED_LOG_LINES: LazyLock<IntCounter> = LazyLock::new(|| {
    let help = "Lines of the node's own log that were dropped, because stderr was not read.";
    IntCounter::new("toolway_log_lines_dropped_total", help).expect(WELL_FORMED)
});

/// Counts lines that the program could not write to its log, in `toolway_log_lines_dropped_total`.
pub fn count_dropped_log_lines(lines: u64) {
    DROPPED_LOG_LINES.inc_by(lines);
}

/// A resource that a node shares among its callers.
#[derive(Clone, Copy)]
pub(crate) enum NodeLimit {
    Requests,
    Listeners,
    Sessions,
    /// The bytes that callers make the node hold.
    Bytes,
    /// The memory of stdio servers.
    Memory,
    /// Durable calls and runs under way.
    Leases,
    CallLog,
}

impl NodeLimit {
    const ALL: [Self; 7] =
        [Self::Requests, Self::Listeners, Self::Sessions, Self::Bytes, Self::Memory, Self::Leases, Self::CallLog];

    fn name(self) -> &'static str {
        match self {
            Self::Requests => "node_requests",
            Self::Listeners => "node_listeners",
            Self::Sessions => "node_sessions",
            Self::Bytes => "node_bytes",
            Self::Memory => "node_memory",
            Self::Leases => "node_leases",
            Self::CallLog => "node_call_log",
        }
    }
}

/// The counters and histograms, which are updated as things happen.
pub(crate) struct Metrics {
    registry: Registry,
    pub(crate) requests: HistogramVec,
    pub(crate) operations: HistogramVec,
    pub(crate) turns: HistogramVec,
    pub(crate) input_tokens: IntCounterVec,
    pub(crate) output_tokens: IntCounterVec,
    pub(crate) refusals: IntCounterVec,
    /// RPCs to other nodes.
    pub(crate) hops: IntCounterVec,
    pub(crate) provider_attempts: IntCounterVec,
    pub(crate) runs_ended: IntCounterVec,
    pub(crate) children_stopped: IntCounterVec,
    pub(crate) log_dropped: IntCounter,
}

fn register<C: Collector + Clone + 'static>(registry: &Registry, metric: prometheus::Result<C>) -> C {
    let metric = metric.expect(WELL_FORMED);
    registry.register(Box::new(metric.clone())).expect(WELL_FORMED);
    metric
}

impl Metrics {
    pub(crate) fn new() -> Arc<Self> {
        let registry = Registry::new();
        register(&registry, Ok(DROPPED_LOG_LINES.clone()));
        let timer = |name, help, labels: &[&str]| {
            let options = HistogramOpts::new(name, help).buckets(BUCKET_SECONDS.into());
            register(&registry, HistogramVec::new(options, labels))
        };
        let counter = |name, help, label, values: &[&str]| {
            let counter = register(&registry, IntCounterVec::new(Opts::new(name, help), &[label]));
            // Each series has to exist at zero, or Prometheus's `increase` misses its first event.
            for value in values {
                counter.with_label_values(&[value]);
            }
            counter
        };
        let tokens = |name, help| counter(name, help, "gen_ai_provider_name", &["anthropic", "openai"]);

        let options = Opts::new("toolway_provider_attempts_total", "Attempts at a model's turn.");
        let provider_attempts = register(&registry, IntCounterVec::new(options, &["owner", "outcome"]));
        for owner in ["tenant", "operator"] {
            for outcome in ["answered", "unavailable", "refused"] {
                provider_attempts.with_label_values(&[owner, outcome]);
            }
        }

        Arc::new(Self {
            provider_attempts,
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
            // The limiter knows the other limits' names, and creates their series.
            refusals: counter(
                "toolway_refusals_total",
                "Times that a limit said no.",
                "limit",
                &NodeLimit::ALL.map(NodeLimit::name),
            ),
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
            children_stopped: counter(
                "toolway_children_stopped_total",
                "Child processes that were killed at a limit, or closed to make room.",
                "reason",
                &["processes", "threads", "total_memory_mib", "disk_mib", "node_memory", "node_disk", "evicted"],
            ),
            log_dropped: register(
                &registry,
                IntCounter::new(
                    "toolway_call_log_dropped_total",
                    "Calls that were logged without their payloads, because the queue was full.",
                ),
            ),
            registry,
        })
    }

    /// These metrics, followed by the gauges, in Prometheus's text format.
    pub(crate) fn render(&self, gauges: &Gauges) -> String {
        let families = [self.registry.gather(), gauges.registry.gather()].concat();
        TextEncoder::new().encode_to_string(&families).expect(WELL_FORMED)
    }

    /// Counts a caller that has found no room, in `toolway_refusals_total`.
    pub(crate) fn count_node_refusal(&self, limit: NodeLimit) {
        self.refusals.with_label_values(&[limit.name()]).inc();
    }
}

/// The gauges of one scrape. They are read when the scrape arrives, so they cost nothing in between.
pub(crate) struct Gauges {
    registry: Registry,
    by_name: HashMap<&'static str, IntGaugeVec>,
}

impl Gauges {
    pub(crate) fn new() -> Self {
        Self { registry: Registry::new(), by_name: HashMap::new() }
    }

    pub(crate) fn set(&mut self, name: &'static str, help: &str, value: usize) {
        self.set_labelled(name, help, &[], value);
    }

    /// Sets one series. All series of one name must have the same labels, in the same order.
    pub(crate) fn set_labelled(&mut self, name: &'static str, help: &str, labels: &[(&str, &str)], value: usize) {
        let (label_names, label_values): (Vec<&str>, Vec<&str>) = labels.iter().copied().unzip();
        let gauge = self
            .by_name
            .entry(name)
            .or_insert_with(|| register(&self.registry, IntGaugeVec::new(Opts::new(name, help), &label_names)));
        gauge.with_label_values(&label_values).set(value as i64);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_counter_is_shown_before_its_first_event() {
        let text = Metrics::new().render(&Gauges::new());
        assert!(text.contains("toolway_hops_total{outcome=\"broken\"} 0\n"), "{text}");
    }

    #[test]
    fn a_gauge_can_have_several_series() {
        let mut gauges = Gauges::new();
        gauges.set_labelled("connections", "Connections.", &[("state", "busy")], 1);
        gauges.set_labelled("connections", "Connections.", &[("state", "idle")], 2);

        let text = Metrics::new().render(&gauges);
        assert!(text.ends_with("connections{state=\"busy\"} 1\nconnections{state=\"idle\"} 2\n"), "{text}");
    }
}
