use std::{
    sync::{Arc, OnceLock},
    time::Instant,
};

use bytes::Bytes;
use http::{HeaderMap, Method, StatusCode};
use opentelemetry::{KeyValue, trace::SpanKind};
use toolway_egress::Claim;

use super::{Span, trace_id};
use crate::{
    Gateway, Result,
    access::{Caller, RequestIds},
    limits::{Limit, Share},
};

const METHODS: [&str; 7] = ["GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS"];

/// An HTTP request's stay on this node: its span, its time, and its part of the node's load. Keep it until the
/// response's body has ended.
pub struct Visit {
    gateway: Arc<Gateway>,
    method: &'static str,
    started: Instant,
    span: Span,
    /// From the request's `traceparent`. The call log keeps it even where this node does not trace.
    trace_id: Option<Arc<str>>,
    share: OnceLock<Share>,
}

impl Gateway {
    /// Begins a visit. `route` is the pattern that the request has matched, and never its own path.
    #[doc(hidden)]
    pub fn visit(self: &Arc<Self>, method: &Method, route: &str, headers: &HeaderMap) -> Visit {
        let method = METHODS.into_iter().find(|known| *known == method.as_str()).unwrap_or("_OTHER");
        let field = |name: &str| Some((name.to_owned(), headers.get(name)?.to_str().ok()?.to_owned()));
        let parent = || Arc::new(["traceparent", "tracestate"].into_iter().filter_map(field).collect());
        let name = || format!("{} {route}", method.replace("_OTHER", "HTTP")).trim_end().to_owned();
        let span = Span::under(self.config.traces.then(parent).as_ref(), SpanKind::Server, name);
        let trace_id = headers.get("traceparent").and_then(|it| trace_id(it.to_str().ok()?)).map(Arc::from);
        Visit { gateway: self.clone(), method, started: Instant::now(), span, trace_id, share: OnceLock::new() }
    }
}

impl Visit {
    /// Counts the request as its tenant's, and gives the caller this visit's trace and ids.
    ///
    /// # Errors
    /// The node, or the tenant's share of it, is full.
    pub fn admit(&self, mut caller: Caller, request_id: &Arc<str>) -> Result<Caller> {
        self.span.describe(|| [KeyValue::new("toolway.tenant", caller.tenant().to_owned())]);
        let _ = self.share.set(self.gateway.take_share(&caller)?);
        caller.trace = self.span.trace();
        caller.request = RequestIds { id: Some(request_id.clone()), trace_id: self.trace_id.clone() };
        Ok(caller)
    }

    /// Counts a part of the request's body, which is about to be kept in memory.
    ///
    /// # Errors
    /// The node, or the tenant's share of it, is full.
    pub fn buffer(&self, bytes: usize) -> Result<()> {
        self.share
            .get()
            .map_or(Ok(()), |share| share.body.add(bytes))
            .map_err(|it| self.gateway.shed(Limit::NodeBytes, it))
    }

    /// Counts a part of the response until it has been sent. It is never refused, but later requests may be.
    pub fn sending(&self, bytes: Bytes) -> Bytes {
        struct Counted {
            bytes: Bytes,
            _claim: Claim,
        }
        impl AsRef<[u8]> for Counted {
            fn as_ref(&self) -> &[u8] {
                &self.bytes
            }
        }
        let Some(claim) = self.share.get().map(|share| share.tenant.bytes.claim()) else { return bytes };
        let _ = claim.add(bytes.len());
        Bytes::from_owner(Counted { bytes, _claim: claim })
    }

    /// Records the head of the response.
    pub fn answered(&self, route: &str, path: &str, request_id: &str, status: StatusCode) {
        let timer = self.gateway.metrics.requests.with_label_values(&[self.method, route, status.as_str()]);
        timer.observe(self.started.elapsed().as_secs_f64());
        self.span.describe(|| {
            let texts = [
                ("http.request.method", self.method),
                ("http.route", route),
                ("url.path", path),
                ("url.scheme", "http"),
                ("toolway.request.id", request_id),
            ];
            let texts = texts.into_iter().filter(|(_, text)| !text.is_empty());
            let status = KeyValue::new("http.response.status_code", i64::from(status.as_u16()));
            texts.map(|(key, text)| KeyValue::new(key, text.to_owned())).chain([status])
        });
        if status.is_server_error() {
            self.span.fail(status.as_str());
        }
    }
}
