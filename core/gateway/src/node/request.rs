//! Tracks one HTTP request: its span, its duration, and its share of the node's load.

use std::{
    future::pending,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::{HeaderMap, HeaderName, Method, StatusCode};
use opentelemetry::{KeyValue, trace::SpanKind};
use toolway_egress::{Reservation, Share};

use super::Gateway;
use crate::{
    access::{Caller, RequestIds},
    base::{Error, Result},
    limits::RequestSlot,
    telemetry::{self, Span},
};

/// The methods that metrics name. Any other counts as [`OTHER_METHOD`], so that a client cannot add a series.
const METHODS: [&str; 7] = ["GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS"];
const OTHER_METHOD: &str = "_OTHER";
const TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");

/// An HTTP request that this node is serving. Keep it until the response's body has ended.
pub struct RequestGuard {
    gateway: Arc<Gateway>,
    method: &'static str,
    started: Instant,
    span: Span,
    /// From the request's `traceparent`. The call log keeps it even if this node does not trace.
    trace_id: Option<Arc<str>>,
    /// Set once the request is known to be a tenant's.
    slot: OnceLock<RequestSlot>,
    is_management: bool,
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
        let traceparent = headers.get(TRACEPARENT).and_then(|value| value.to_str().ok());
        let span_name = || format!("{} {route}", method.replace(OTHER_METHOD, "HTTP")).trim_end().to_owned();

        Self {
            gateway: gateway.clone(),
            method,
            started: Instant::now(),
            span: Span::under(parent.as_ref(), SpanKind::Server, span_name),
            trace_id: traceparent.and_then(telemetry::trace_id).map(Arc::from),
            slot: OnceLock::new(),
            is_management: false,
        }
    }

    /// Marks a request that configures or controls a tenant. Such requests have room of their own on a node.
    #[must_use]
    pub fn for_management(self, is_management: bool) -> Self {
        Self { is_management, ..self }
    }

    /// Counts the request against its caller's share of the node, and gives the caller this request's trace and id.
    ///
    /// # Errors
    /// The caller has no room on this node.
    pub fn assign(&self, mut caller: Caller, request_id: &Arc<str>) -> Result<Caller> {
        self.span.describe(|| [KeyValue::new("toolway.tenant", caller.tenant().to_owned())]);
        caller.is_management = self.is_management;
        let _ = self.slot.set(self.gateway.limiter.admit_request(&caller)?);
        caller.trace = self.span.trace();
        caller.request = RequestIds { id: Some(request_id.clone()), trace_id: self.trace_id.clone() };
        Ok(caller)
    }

    /// Counts bytes of the request's body that are about to be kept in memory.
    ///
    /// # Errors
    /// The caller has no room for them.
    pub fn count_request_bytes(&self, bytes: usize) -> Result<()> {
        let Some(slot) = self.slot.get() else { return Ok(()) };
        self.gateway.limiter.reserve_memory(&slot.body, bytes)
    }

    /// Stops counting the request's body, because whatever has taken it over counts it.
    pub fn release_request_bytes(&self) {
        self.slot.get().inspect(|slot| slot.body.release());
    }

    /// Counts this many bytes for the request, in place of its body. It is for a stream that keeps some state.
    ///
    /// # Errors
    /// That is more than was counted, and the caller has no room for it.
    pub fn set_kept_bytes(&self, bytes: usize) -> Result<()> {
        let Some(slot) = self.slot.get() else { return Ok(()) };
        slot.body.resize(bytes).map_err(|exceeded| self.gateway.limiter.refuse_memory(exceeded))
    }

    /// Checks that the caller has room for a response that could still be refused.
    ///
    /// # Errors
    /// It has none.
    pub fn ensure_room_for_response(&self, bytes: usize) -> Result<()> {
        let Some(slot) = self.slot.get() else { return Ok(()) };
        self.gateway.limiter.reserve_memory(&slot.body.share().reserve(), bytes)
    }

    /// Counts bytes of the response until the returned value is dropped. They are never refused, but later requests may
    /// be.
    pub fn count_response_bytes(&self, bytes: Bytes) -> Bytes {
        let Some(slot) = self.slot.get() else { return bytes };
        counted(bytes, slot.body.share())
    }

    /// Offers the request's place to smaller holders, for a stream that its client can open again. The future resolves,
    /// with the error to end the stream with, when one of them has taken it.
    pub fn evicted(&self) -> impl Future<Output = Error> + use<> {
        let offer = self.slot.get().map(|slot| slot.request.share().offer_for_eviction());
        async {
            match offer {
                Some(offer) => offer.evicted().await,
                None => pending().await,
            }
            Error::evicted()
        }
    }

    /// Records the head of the response in the metrics and the span. Returns how long the request has taken.
    pub fn record_response(&self, route: &str, path: &str, request_id: &str, status: StatusCode) -> Duration {
        let duration = self.started.elapsed();
        let timer = self.gateway.metrics.requests.with_label_values(&[self.method, route, status.as_str()]);
        timer.observe(duration.as_secs_f64());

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
        duration
    }
}

/// The same bytes, which count against `memory` until they are dropped.
pub(super) fn counted(bytes: Bytes, memory: &Share) -> Bytes {
    let reservation = memory.reserve();
    reservation.force(bytes.len());
    Bytes::from_owner(CountedBytes { bytes, _reservation: reservation })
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
