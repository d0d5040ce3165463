//! Traces and metrics, under OpenTelemetry's conventions for HTTP, MCP and generative AI.
//!
//! - A caller carries its trace, so the trace goes wherever its work does: across the hop, and into a stored run.
//! - Neither holds a payload, a secret, a query, a resource's URI or an end user's id.
//! - Every label of a metric takes its values from a list in the source, so no tenant can add a series.

mod metrics;
mod operations;
mod span;
mod visit;

pub use self::visit::Visit;
pub(crate) use self::{
    metrics::Metrics,
    operations::Operation,
    span::{Span, Trace, trace_id},
};
