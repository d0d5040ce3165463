//! Spans, and the trace context that links them.

use std::{collections::HashMap, sync::Arc};

use opentelemetry::{
    Context, KeyValue, global,
    propagation::TextMapPropagator,
    trace::{SpanKind, Status, TraceContextExt, Tracer},
};
use opentelemetry_sdk::propagation::TraceContextPropagator;

/// A W3C trace context: `traceparent`, and `tracestate` if there is one. A span under an empty one begins a new trace.
pub(crate) type Trace = Arc<HashMap<String, String>>;

/// Extracts the trace id from a `traceparent`.
pub(crate) fn trace_id(traceparent: &str) -> Option<&str> {
    traceparent.split('-').nth(1).filter(|id| id.len() == 32 && id.bytes().all(|digit| digit.is_ascii_hexdigit()))
}

/// A span that ends when it is dropped. If the work is not traced, it is empty and its methods do nothing.
#[derive(Default)]
pub(crate) struct Span(Option<Box<Context>>);

impl Span {
    /// Starts a child of `parent`. Without a parent the span is empty, and `name` is not called.
    pub(crate) fn under(parent: Option<&Trace>, kind: SpanKind, name: impl FnOnce() -> String) -> Self {
        let Some(parent) = parent else { return Self(None) };
        let parent = TraceContextPropagator::new().extract_with_context(&Context::new(), &**parent);
        let tracer = global::tracer("toolway");
        let span = tracer.span_builder(name()).with_kind(kind).start_with_context(&tracer, &parent);
        Self(Some(Box::new(parent.with_span(span))))
    }

    /// Adds attributes. They are only computed if the span is being recorded.
    pub(crate) fn describe<A: IntoIterator<Item = KeyValue>>(&self, attributes: impl FnOnce() -> A) {
        if let Some(context) = &self.0
            && context.span().is_recording()
        {
            context.span().set_attributes(attributes());
        }
    }

    /// Marks the span as failed. The status has no description, because an error's text can quote a payload.
    pub(crate) fn fail(&self, error_type: &str) {
        self.describe(|| [KeyValue::new("error.type", error_type.to_owned())]);
        if let Some(context) = &self.0 {
            context.span().set_status(Status::error(""));
        }
    }

    /// The trace context for this span's children.
    pub(crate) fn trace(&self) -> Option<Trace> {
        let context = self.0.as_ref()?;
        let mut fields = HashMap::new();
        TraceContextPropagator::new().inject_context(context, &mut fields);
        fields.retain(|_, value| !value.is_empty());
        Some(Arc::new(fields))
    }
}

/// The attributes `server.address` and `server.port`. The rest of the URL is left out, because it can hold a secret.
pub(super) fn address_attributes(url: Option<&str>) -> Vec<KeyValue> {
    let Some(url) = url.and_then(|url| url::Url::parse(url).ok()) else { return Vec::new() };
    let address = url.host_str().map(|host| KeyValue::new("server.address", host.to_owned()));
    let port = url.port_or_known_default().map(|port| KeyValue::new("server.port", i64::from(port)));
    address.into_iter().chain(port).collect()
}
