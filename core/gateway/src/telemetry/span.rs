use std::{collections::HashMap, sync::Arc};

use opentelemetry::{
    Context, KeyValue, global,
    propagation::TextMapPropagator,
    trace::{SpanKind, Status, TraceContextExt, Tracer},
};
use opentelemetry_sdk::propagation::TraceContextPropagator;

/// A place in a trace: W3C's `traceparent`, and `tracestate` if there is one. An empty one begins a new trace.
pub(crate) type Trace = Arc<HashMap<String, String>>;

/// The trace's id in a `traceparent`.
pub(crate) fn trace_id(traceparent: &str) -> Option<&str> {
    traceparent.split('-').nth(1).filter(|id| id.len() == 32 && id.bytes().all(|digit| digit.is_ascii_hexdigit()))
}

/// It ends when it is dropped. Outside a trace it is nothing, and costs nothing.
#[derive(Default)]
pub(crate) struct Span(Option<Box<Context>>);

impl Span {
    pub(crate) fn under(parent: Option<&Trace>, kind: SpanKind, name: impl FnOnce() -> String) -> Self {
        Self(parent.map(|parent| {
            let parent = TraceContextPropagator::new().extract_with_context(&Context::new(), &**parent);
            let tracer = global::tracer("toolway");
            Box::new(parent.with_span(tracer.span_builder(name()).with_kind(kind).start_with_context(&tracer, &parent)))
        }))
    }

    pub(crate) fn describe<A: IntoIterator<Item = KeyValue>>(&self, attributes: impl FnOnce() -> A) {
        if let Some(context) = self.0.as_ref().filter(|context| context.span().is_recording()) {
            context.span().set_attributes(attributes());
        }
    }

    /// There is no description, since an error's text can quote a payload.
    pub(crate) fn fail(&self, kind: &str) {
        self.describe(|| [KeyValue::new("error.type", kind.to_owned())]);
        self.0.iter().for_each(|context| context.span().set_status(Status::error("")));
    }

    /// The place for this span's children.
    pub(crate) fn trace(&self) -> Option<Trace> {
        let mut fields = HashMap::new();
        TraceContextPropagator::new().inject_context(self.0.as_ref()?, &mut fields);
        fields.retain(|_, value| !value.is_empty());
        Some(Arc::new(fields))
    }
}

/// `server.address` and `server.port`. The rest of a URL can be a secret.
pub(super) fn peer(url: Option<&str>) -> Vec<KeyValue> {
    let Some(url) = url.and_then(|url| url::Url::parse(url).ok()) else { return Vec::new() };
    let address = url.host_str().map(|host| KeyValue::new("server.address", host.to_owned()));
    address
        .into_iter()
        .chain(url.port_or_known_default().map(|it| KeyValue::new("server.port", i64::from(it))))
        .collect()
}
