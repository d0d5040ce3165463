//! Reads request headers.

use axum::{
    extract::FromRequestParts,
    http::{HeaderMap, HeaderName, header::ACCEPT, request::Parts},
};
use toolway_gateway::Error;

use crate::problem::{Problem, Result};

pub(crate) const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");
const LAST_EVENT_ID: HeaderName = HeaderName::from_static("last-event-id");
const PREFER: HeaderName = HeaderName::from_static("prefer");

/// Reads a header that may appear at most once. A repeated header is an error, because a proxy and the gateway could
/// each pick a different value.
pub(super) fn single_header(headers: &HeaderMap, name: HeaderName) -> Result<Option<&str>> {
    let mut values = headers.get_all(&name).iter();
    let text = values.next().map(|value| std::str::from_utf8(value.as_bytes())).transpose();
    match (text, values.next()) {
        (Ok(text), None) => Ok(text),
        _ => Err(Error::invalid(format!("the header {name} must be given once, in UTF-8")).into()),
    }
}

/// Whether the comma-separated list in the header `name` contains `wanted`. Parameters such as `;q=0.9` are ignored.
fn header_contains(headers: &HeaderMap, name: HeaderName, wanted: &str) -> bool {
    let values = headers.get_all(name).iter().filter_map(|value| value.to_str().ok());
    let mut items = values.flat_map(|value| value.split(',')).filter_map(|item| item.split(';').next());
    items.any(|item| item.trim().eq_ignore_ascii_case(wanted))
}

/// The headers that control how a call or a run is executed and answered.
pub(crate) struct RequestOptions {
    /// Whether the client sent `Accept: text/event-stream`.
    pub(crate) stream: bool,
    /// Whether the client sent `Prefer: respond-async`.
    pub(crate) respond_async: bool,
    pub(crate) idempotency_key: Option<String>,
    pub(crate) last_event_id: Option<String>,
}

impl<S: Sync> FromRequestParts<S> for RequestOptions {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        Ok(Self {
            stream: header_contains(&parts.headers, ACCEPT, "text/event-stream"),
            respond_async: header_contains(&parts.headers, PREFER, "respond-async"),
            idempotency_key: single_header(&parts.headers, IDEMPOTENCY_KEY)?.map(str::to_owned),
            last_event_id: single_header(&parts.headers, LAST_EVENT_ID)?.map(str::to_owned),
        })
    }
}
