//! A request to an MCP server or a model, as a span and as a time.

use std::sync::Arc;

use http::HeaderMap;
use opentelemetry::{Array, KeyValue, Value, trace::SpanKind};
use prometheus::HistogramVec;
use tokio::time::Instant;
use toolway_llm::{Stop, Turn};
use toolway_mcp::{CallOptions, Dialect, RawJson, Transport};

use super::{Metrics, Span, Trace, span::peer};
use crate::{
    Error, db,
    providers::{Provider, ProviderKind},
    sessions::Hold,
};

/// One that is dropped before it has ended counts as cancelled.
pub(crate) struct Operation<'a> {
    span: Span,
    /// `None` once it has ended.
    timer: Option<&'a HistogramVec>,
    /// The MCP method, or the provider's kind.
    label: &'static str,
    started: Instant,
    request_id: Option<Arc<std::sync::OnceLock<u64>>>,
}

impl<'a> Operation<'a> {
    fn new(span: Span, timer: &'a HistogramVec, label: &'static str) -> Self {
        Self { span, timer: Some(timer), label, started: Instant::now(), request_id: None }
    }

    /// `target` is the tool or the prompt.
    pub(crate) fn mcp(session: &'a Hold, dialect: Dialect, method: &'static str, target: Option<&str>) -> Self {
        let name = || target.map_or_else(|| method.to_owned(), |target| format!("{method} {target}"));
        let span = Span::under(session.trace.as_ref(), SpanKind::Client, name);
        span.describe(|| {
            let mut attributes = peer(session.server.settings.url.as_deref());
            attributes.extend([
                KeyValue::new("mcp.method.name", method),
                KeyValue::new("mcp.protocol.version", dialect.revision.as_str()),
                KeyValue::new("toolway.server", session.server.name.to_string()),
            ]);
            let fixed: &[_] = match dialect.transport {
                Transport::Stdio => &[("network.transport", "pipe")],
                Transport::InProcess => &[],
                _ => &[("network.transport", "tcp"), ("network.protocol.name", "http")],
            };
            let is_call = method == "tools/call";
            let fixed = fixed.iter().copied().chain(is_call.then_some(("gen_ai.operation.name", "execute_tool")));
            attributes.extend(fixed.map(|(key, value)| KeyValue::new(key, value)));
            let key = if is_call { "gen_ai.tool.name" } else { "gen_ai.prompt.name" };
            attributes.into_iter().chain(target.map(|target| KeyValue::new(key, target.to_owned())))
        });
        Self::new(span, &session.gateway.metrics.operations, method)
    }

    /// Has the request carry the trace in its `_meta`.
    pub(crate) fn options(&mut self, mut options: CallOptions) -> CallOptions {
        if let Some(trace) = self.span.trace() {
            options.meta.retain(|(key, _)| !matches!(key.as_str(), "traceparent" | "tracestate"));
            options.meta.extend(trace.iter().map(|(key, value)| (key.clone(), RawJson::of(value))));
            options.request_id = Some(self.request_id.insert(Arc::default()).clone());
        }
        options
    }

    pub(crate) fn turn(metrics: &'a Metrics, trace: Option<&Trace>, provider: &Provider, model: &str) -> Self {
        let vendor = if provider.kind == ProviderKind::Anthropic { "anthropic" } else { "openai" };
        let span = Span::under(trace, SpanKind::Client, || format!("chat {model}"));
        span.describe(|| {
            peer(provider.base_url.as_deref()).into_iter().chain([
                KeyValue::new("gen_ai.operation.name", "chat"),
                KeyValue::new("gen_ai.provider.name", vendor),
                KeyValue::new("gen_ai.request.model", model.to_owned()),
                KeyValue::new("gen_ai.request.stream", true),
            ])
        });
        Self::new(span, &metrics.turns, vendor)
    }

    /// The headers that carry the trace to a model.
    pub(crate) fn headers(&self) -> HeaderMap {
        self.span.trace().and_then(|trace| HeaderMap::try_from(&*trace).ok()).unwrap_or_default()
    }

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

    pub(crate) fn fail(self, error: &Error) {
        let kind = db::word(error.code);
        let rpc_code = error.upstream.as_ref().and_then(|upstream| upstream.field::<i64>("code"));
        self.end(Some(&kind), rpc_code);
    }

    pub(crate) fn succeed(self) {
        self.end(None, None);
    }

    /// A tool has answered with `isError`.
    pub(crate) fn tool_failed(self) {
        self.end(Some("tool_error"), None);
    }

    /// A server chooses its JSON-RPC codes, so they are for the span alone.
    fn end(mut self, failure: Option<&str>, rpc_code: Option<i64>) {
        self.record(failure, rpc_code.map(|code| code.to_string()));
    }

    fn record(&mut self, failure: Option<&str>, rpc_code: Option<String>) {
        let Some(timer) = self.timer.take() else { return };
        timer
            .with_label_values(&[self.label, failure.unwrap_or_default()])
            .observe(self.started.elapsed().as_secs_f64());
        rpc_code.as_deref().or(failure).inspect(|kind| self.span.fail(kind));
        self.span.describe(|| {
            let id = self.request_id.as_ref().and_then(|id| id.get()).map(u64::to_string);
            let known = [("jsonrpc.request.id", id), ("rpc.response.status_code", rpc_code)];
            known.into_iter().filter_map(|(key, value)| Some(KeyValue::new(key, value?)))
        });
    }
}

impl Drop for Operation<'_> {
    fn drop(&mut self) {
        self.record(Some("cancelled"), None);
    }
}
