//! Records each request once: in the log, in the metrics and in its span.

use std::borrow::Cow;

use axum::http::{Method, StatusCode};
use toolway_gateway::{LogSampler, Sample};

use crate::{context::RequestContext, log_line::RequestLine};

/// The status for a request whose client has hung up before the response. It is nginx's, and is never sent.
const CLIENT_CLOSED_REQUEST: u16 = 499;

/// Records its request when it is dropped, which also happens if the client hangs up.
pub(super) struct RequestRecord<'a> {
    pub(super) context: &'a RequestContext,
    pub(super) method: &'a Method,
    pub(super) route: &'a str,
    /// The query is never recorded, because a resource's URI can be a secret.
    pub(super) path: &'a str,
    pub(super) log: fn(&RequestLine<'_>),
    /// `None` until there is a response.
    pub(super) status: Option<StatusCode>,
}

impl RequestRecord<'_> {
    pub(super) fn finish(mut self, status: StatusCode) {
        self.status = Some(status);
    }
}

impl Drop for RequestRecord<'_> {
    fn drop(&mut self) {
        // Anyone can send any number of requests that are not authenticated.
        static UNAUTHENTICATED: LogSampler = LogSampler::new();

        let Some(guard) = &self.context.guard else { return };
        let status = self.status.or(StatusCode::from_u16(CLIENT_CLOSED_REQUEST).ok()).unwrap_or_default();
        let path = &*path_to_record(self.route, self.path);
        let duration = guard.record_response(self.route, path, &self.context.id, status);

        let sample =
            if status == StatusCode::UNAUTHORIZED { UNAUTHENTICATED.sample() } else { Some(Sample::default()) };
        let Some(sample) = sample else { return };
        (self.log)(&RequestLine {
            request_id: &self.context.id,
            method: self.method.as_str(),
            path,
            status: status.as_u16(),
            tenant: self.context.tenant.get().map(String::as_str),
            duration_us: duration.as_micros().try_into().unwrap_or(u64::MAX),
            skipped: sample.skipped,
        });
    }
}

/// A request's path without any end user's id. `route` is empty if the path matches none.
fn path_to_record<'a>(route: &'a str, path: &'a str) -> Cow<'a, str> {
    if route.contains("{user}") {
        return route.into();
    }
    if !route.is_empty() {
        return path.into();
    }

    // A mistyped path can have an id anywhere after the name of its collection.
    let kept_segments = if path.starts_with("/v1/") { 2 } else { 1 };
    match path.match_indices('/').nth(kept_segments) {
        Some((end, _)) => format!("{}/…", &path[..end]).into(),
        None => path.into(),
    }
}
