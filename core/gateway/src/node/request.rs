//! Tracks one HTTP request: its span, its duration, and its share of the node's load.

use std::{
    sync::{Arc, OnceLock},
    time::Instant,
};

use bytes::Bytes;
use http::{HeaderMap, Method, StatusCode};
use opentelemetry::{KeyValue, trace::SpanKind};
use toolway_egress::Reservation;

use super::Gateway;
use crate::{
    access::{Caller, RequestIds},
    base::Result,
    limits::{Limit, Share},
    telemetry::{self, Span},
};

/// The methods that metrics name. Any other counts as [`OTHER_METHOD`], so that a client cannot add a series.
const METHODS: [&str; 7] = ["GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS"];
const OTHER_METHOD: &str = "_OTHER";

/// An HTTP request that this node is serving. Keep it until the response's body has ended.
pub struct RequestGuard {
    gateway: Arc<Gateway>,
    method: &'static str,
    started: Instant,
    span: Span,
    /// From the request's `traceparent`. The call log keeps it even if this node does not trace.
    trace_id: Option<Arc<str>>,
    /// Set once the request is known to be a tenant's.
    share: OnceLock<Share>,
}

impl RequestGuard {
    /// `route` is the pattern that the request has matched, and never its own path.
    pub fn new(gateway: &Arc<Gateway>, method: &Method, route: &str, headers: &HeaderMap) -> Self {
        let method = METHODS.into_iter().find(|known| *known == method.as_str()).unwrap_or(OTHER_METHOD);
        let header = |name: &str| headers.get(name)?.to_str().ok();
        let parent = gateway.config.traces.then(|| {
            let fields = ["traceparent", "tracestate"].into_iter();
            Arc::new(fields.filter_map(|name| Some((name.to_owned(), header(name)?.to_owned()))).collect())
        });
        let span_name = || format!("{} {route}", method.replace(OTHER_METHOD, "HTTP")).trim_end().to_owned();

        Self {
            gateway: gateway.clone(),
            method,
            started: Instant::now(),
            span: Span::under(parent.as_ref(), SpanKind::Server, span_name),
            trace_id: header("traceparent").and_then(telemetry::trace_id).map(Arc::from),
            share: OnceLock::new(),
        }
    }

    /// Counts the request against its tenant's share of the node, and gives the caller this request's trace and id.
    ///
    /// # Errors
    /// The node, or the tenant's share of it, is full.
    pub fn assign(&self, mut caller: Caller, request_id: &Arc<str>) -> Result<Caller> {
        self.span.describe(|| [KeyValue::new("toolway.tenant", caller.tenant().to_owned())]);
        let _ = self.share.set(self.gateway.limiter.take_share(&caller)?);
        caller.trace = self.span.trace();
        caller.request = RequestIds { id: Some(request_id.clone()), trace_id: self.trace_id.clone() };
        Ok(caller)
    }

    /// Counts bytes of the request's body that are about to be kept in memory.
    ///
    /// # Errors
    /// The node, or the tenant's share of it, is full.
    pub fn count_request_bytes(&self, bytes: usize) -> Result<()> {
        let Some(share) = self.share.get() else { return Ok(()) };
        share.body.add(bytes).map_err(|full| self.gateway.limiter.shed(Limit::NodeBytes, full))
    }

    /// Counts bytes of the response until the returned value is dropped. They are never refused, but later requests may
    /// be.
    pub fn count_response_bytes(&self, bytes: Bytes) -> Bytes {
        let Some(share) = self.share.get() else { return bytes };
        let reservation = share.budgets.bytes.reserve();
        let _ = reservation.add(bytes.len());
        Bytes::from_owner(CountedBytes { bytes, _reservation: reservation })
    }

    /// Records the head of the response in the metrics and the span.
    pub fn record_response(&self, route: &str, path: &str, request_id: &str, status: StatusCode) {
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

struct CountedBytes {
    bytes: Bytes,
    _reservation: Reservation,
}

impl AsRef<[u8]> for CountedBytes {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
