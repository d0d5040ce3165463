//! Traces and metrics, following OpenTelemetry's conventions for HTTP, MCP and generative AI.
//!
//! - A caller carries its trace, so the trace follows the work: to other nodes, and into stored runs.
//! - Traces and metrics never contain a payload, a secret, a URL's query, a resource's URI or an end user's id.
//! - The values of every metric label come from a list in the source, so a tenant cannot add a series.

mod metrics;
mod operations;
mod span;

pub use self::metrics::count_dropped_log_lines;
pub(crate) use self::{
    metrics::{Gauges, Metrics, NodeLimit},
    operations::{McpTarget, Operation},
    span::{Span, Trace, trace_id},
};
