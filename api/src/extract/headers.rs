//! Reads request headers.

use axum::{
    extract::FromRequestParts,
    http::{HeaderMap, HeaderName, header::ACCEPT, request::Parts},
};
use toolway_gateway::Error;

use crate::problem::{Problem, Result};

pub(crate) const IDEMPOTENCY_KEY: &str = "idempotency-key";
const PREFER: HeaderName = HeaderName::from_static("prefer");

/// Reads headers that may each appear at most once. A repeated header is an error, because a proxy and the gateway could
/// each pick a different value.
///
/// A request has few headers, so one pass over them is quicker than a look-up for each name.
pub(super) fn single_headers<'a, const N: usize>(
    headers: &'a HeaderMap,
    names: [&str; N],
) -> Result<[Option<&'a str>; N]> {
    let mut values = [None; N];
    for (name, value) in headers {
        let Some(place) = names.iter().position(|wanted| *wanted == name.as_str()) else { continue };
        match (values[place], str::from_utf8(value.as_bytes())) {
            (None, Ok(text)) => values[place] = Some(text),
            _ => return Err(Error::invalid(format!("the header {name} must be given once, in UTF-8")).into()),
        }
    }
    Ok(values)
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
        let [idempotency_key, last_event_id] = single_headers(&parts.headers, [IDEMPOTENCY_KEY, "last-event-id"])?;
        Ok(Self {
            stream: header_contains(&parts.headers, ACCEPT, "text/event-stream"),
            respond_async: header_contains(&parts.headers, PREFER, "respond-async"),
            idempotency_key: idempotency_key.map(str::to_owned),
            last_event_id: last_event_id.map(str::to_owned),
        })
    }
}
