//! Records a request to an MCP server or a model, as a span and in a histogram of durations.

use std::sync::{Arc, OnceLock};

use http::HeaderMap;
use opentelemetry::{Array, KeyValue, Value, trace::SpanKind};
use prometheus::HistogramVec;
use tokio::time::Instant;
use toolway_llm::{Stop, Turn};
use toolway_mcp::{CallOptions, Dialect, RawJson, Transport};

use super::{Metrics, Span, Trace, span::address_attributes};
use crate::base::Error;

/// The server that an MCP request goes to, and the trace that the request belongs to.
pub(crate) struct McpTarget<'a> {
    pub(crate) trace: Option<&'a Trace>,
    pub(crate) server: &'a str,
    pub(crate) url: Option<&'a str>,
    pub(crate) dialect: Option<Dialect>,
}

/// A request that is under way. If it is dropped before it has been ended, it is recorded as cancelled.
pub(crate) struct Operation<'a> {
    span: Span,
    /// `None` once the request has been recorded.
    timer: Option<&'a HistogramVec>,
    /// The MCP method, or the model's vendor.
    label: &'static str,
    started: Instant,
    /// The MCP client puts the JSON-RPC id here when it sends the request.
    request_id: Option<Arc<OnceLock<u64>>>,
}

impl<'a> Operation<'a> {
    fn new(span: Span, timer: &'a HistogramVec, label: &'static str) -> Self {
        Self { span, timer: Some(timer), label, started: Instant::now(), request_id: None }
    }

    /// Starts a request to an MCP server. `target` is the name of the tool or prompt, if the method takes one.
    pub(crate) fn mcp(metrics: &'a Metrics, to: McpTarget<'_>, method: &'static str, target: Option<&str>) -> Self {
        let name = || target.map_or_else(|| method.to_owned(), |target| format!("{method} {target}"));
        let span = Span::under(to.trace, SpanKind::Client, name);
        span.describe(|| mcp_attributes(&to, method, target));
        Self::new(span, &metrics.operations, method)
    }

    /// Adds the trace context to the MCP request's `_meta`, in place of any that is there.
    pub(crate) fn options(&mut self, mut options: CallOptions) -> CallOptions {
        if let Some(trace) = self.span.trace() {
            options.meta.retain(|(key, _)| !matches!(key.as_str(), "traceparent" | "tracestate"));
            options.meta.extend(trace.iter().map(|(key, value)| (key.clone(), RawJson::of(value))));
            options.request_id = Some(self.request_id.insert(Arc::default()).clone());
        }
        options
    }

    /// Starts a request for one turn of a model.
    pub(crate) fn turn(
        metrics: &'a Metrics,
        trace: Option<&Trace>,
        vendor: &'static str,
        base_url: Option<&str>,
        model: &str,
    ) -> Self {
        let span = Span::under(trace, SpanKind::Client, || format!("chat {model}"));
        span.describe(|| {
            address_attributes(base_url).into_iter().chain([
                KeyValue::new("gen_ai.operation.name", "chat"),
                KeyValue::new("gen_ai.provider.name", vendor),
                KeyValue::new("gen_ai.request.model", model.to_owned()),
                KeyValue::new("gen_ai.request.stream", true),
            ])
        });
        Self::new(span, &metrics.turns, vendor)
    }

    /// The HTTP headers that carry the trace context to a model's provider.
    pub(crate) fn headers(&self) -> HeaderMap {
        self.span.trace().and_then(|trace| HeaderMap::try_from(&*trace).ok()).unwrap_or_default()
    }

    /// Ends a model's turn as a success, and counts its tokens.
    pub(crate) fn end_turn(self, metrics: &Metrics, turn: &Turn) {
        let usage = turn.usage;
        metrics.input_tokens.with_label_values(&[self.label]).inc_by(usage.input_tokens);
        metrics.output_tokens.with_label_values(&[self.label]).inc_by(usage.output_tokens);

        self.span.describe(|| {
            let reason = match turn.stop {
                Stop::Length => "length",
                Stop::Refused => "content_filter",
                _ if turn.calls.is_empty() => "stop",
                _ => "tool_call",
            };
            let count = |key, tokens: u64| KeyValue::new(key, i64::try_from(tokens).unwrap_or(i64::MAX));
            [
                KeyValue::new("gen_ai.response.finish_reasons", Value::Array(Array::String(vec![reason.into()]))),
                count("gen_ai.usage.input_tokens", usage.input_tokens),
                count("gen_ai.usage.output_tokens", usage.output_tokens),
                count("gen_ai.usage.cache_read.input_tokens", usage.cached_input_tokens),
            ]
        });
        self.succeed();
    }

    pub(crate) fn succeed(mut self) {
        self.record(None, None);
    }

    pub(crate) fn fail(mut self, error: &Error) {
        let rpc_code = error.upstream.as_ref().and_then(|upstream| upstream.field::<i64>("code"));
        self.record(Some(&error.code.to_string()), rpc_code);
    }

    /// Ends a call whose tool has answered with `isError`.
    pub(crate) fn tool_failed(mut self) {
        self.record(Some("tool_error"), None);
    }

    /// The JSON-RPC error code goes into the span only. A server can choose any code, so it cannot be a metric label.
    fn record(&mut self, error_type: Option<&str>, rpc_code: Option<i64>) {
        let Some(timer) = self.timer.take() else { return };
        timer
            .with_label_values(&[self.label, error_type.unwrap_or_default()])
            .observe(self.started.elapsed().as_secs_f64());

        let rpc_code = rpc_code.map(|code| code.to_string());
        if let Some(error_type) = rpc_code.as_deref().or(error_type) {
            self.span.fail(error_type);
        }
        self.span.describe(|| {
            let id = self.request_id.as_ref().and_then(|id| id.get()).map(u64::to_string);
            let attributes = [("jsonrpc.request.id", id), ("rpc.response.status_code", rpc_code)];
            attributes.into_iter().filter_map(|(key, value)| Some(KeyValue::new(key, value?)))
        });
    }
}

impl Drop for Operation<'_> {
    fn drop(&mut self) {
        self.record(Some("cancelled"), None);
    }
}

fn mcp_attributes(to: &McpTarget<'_>, method: &'static str, target: Option<&str>) -> Vec<KeyValue> {
    let mut attributes = address_attributes(to.url);
    attributes
        .extend([KeyValue::new("mcp.method.name", method), KeyValue::new("toolway.server", to.server.to_owned())]);

    attributes.extend(to.dialect.map(|dialect| KeyValue::new("mcp.protocol.version", dialect.revision.as_str())));
    match to.dialect.map(|dialect| dialect.transport) {
        Some(Transport::Stdio) => attributes.push(KeyValue::new("network.transport", "pipe")),
        Some(Transport::InProcess) => {}
        _ => attributes
            .extend([KeyValue::new("network.transport", "tcp"), KeyValue::new("network.protocol.name", "http")]),
    }

    let is_call = method == "tools/call";
    if is_call {
        attributes.push(KeyValue::new("gen_ai.operation.name", "execute_tool"));
    }
    if let Some(target) = target {
        let key = if is_call { "gen_ai.tool.name" } else { "gen_ai.prompt.name" };
        attributes.push(KeyValue::new(key, target.to_owned()));
    }
    attributes
}

#[cfg(test)]
mod tests {
    use super::*;

    fn turns_with(metrics: &Metrics, error_type: &str) -> u64 {
        metrics.turns.with_label_values(&["openai", error_type]).get_sample_count()
    }

    #[test]
    fn a_dropped_operation_counts_as_cancelled() {
        let metrics = Metrics::new();
        drop(Operation::turn(&metrics, None, "openai", None, "model"));
        assert_eq!(turns_with(&metrics, "cancelled"), 1);
    }

    #[test]
    fn an_ended_operation_is_counted_once() {
        let metrics = Metrics::new();
        Operation::turn(&metrics, None, "openai", None, "model").succeed();
        assert_eq!((turns_with(&metrics, ""), turns_with(&metrics, "cancelled")), (1, 0));
    }
}
