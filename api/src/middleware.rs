//! The middleware that wraps every request.

use std::{
    borrow::Cow,
    panic::AssertUnwindSafe,
    sync::{Arc, OnceLock},
    time::Instant,
};

use axum::{
    body::{Body, HttpBody},
    extract::{MatchedPath, Request, State},
    http::{
        HeaderMap, HeaderName, HeaderValue,
        header::{CONNECTION, CONTENT_LENGTH},
    },
    middleware::Next,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures_util::FutureExt;
use http_body_util::BodyExt;
use toolway_gateway::{Code, Error, Gateway, RequestGuard, new_request_id};
use tracing::Instrument;

use crate::{
    context::{CONTEXT, RequestContext},
    problem::{self, Problem},
};

const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
const MAX_REQUEST_ID_LENGTH: usize = 128;
/// A response body, or a chunk of one, up to this length does not count against the node's memory limit.
const MAX_UNCOUNTED_BYTES: usize = 64 * 1024;

/// Gives the request an id and a [`RequestContext`], runs its handler, and logs the outcome. Every error response,
/// including that for a panic, leaves as an RFC 9457 problem.
pub(crate) async fn track_request(State(gateway): State<Arc<Gateway>>, request: Request, next: Next) -> Response {
    let matched = request.extensions().get::<MatchedPath>().cloned();
    let route = matched.as_ref().map_or("", MatchedPath::as_str);
    let is_probe = matches!(route, "/healthz" | "/readyz");
    let guard =
        if is_probe { None } else { Some(RequestGuard::new(&gateway, request.method(), route, request.headers())) };
    let context = Arc::new(RequestContext { id: request_id(request.headers()), tenant: OnceLock::new(), guard });

    let method = request.method().clone();
    let uri = request.uri().clone();
    let started = Instant::now();
    let handler = async {
        match AssertUnwindSafe(next.run(request)).catch_unwind().await {
            Ok(response) => problem::replace_framework_error(response, &method, uri.path()),
            Err(_) => {
                Problem::from(Error::new(Code::Internal, "Toolway failed; its log has the cause")).into_response()
            }
        }
    };
    let span = tracing::info_span!("request", request_id = &*context.id);
    let mut response = CONTEXT.scope(context.clone(), handler).instrument(span).await;

    if let Some(guard) = &context.guard {
        // The query is never recorded, because a resource's URI can be a secret.
        let path = &*path_to_record(route, uri.path());
        guard.record_response(route, path, &context.id, response.status());
        tracing::info!(
            request_id = &*context.id,
            method = method.as_str(),
            path,
            status = response.status().as_u16(),
            tenant = context.tenant.get(),
            duration_us = u64::try_from(started.elapsed().as_micros()).ok(),
            "request"
        );
    }

    if let Ok(id) = HeaderValue::try_from(&*context.id) {
        response.headers_mut().insert(REQUEST_ID, id);
    }
    // A client that reused this connection could send its next request just as the node exits.
    if gateway.is_stopping() {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    count_until_sent(response, context)
}

/// Returns the id that the client sent in `X-Request-Id` if it is usable, or else a new one.
fn request_id(headers: &HeaderMap) -> Arc<str> {
    match headers.get(REQUEST_ID).and_then(|id| id.to_str().ok()) {
        Some(id) if (1..=MAX_REQUEST_ID_LENGTH).contains(&id.len()) => id.into(),
        _ => new_request_id(),
    }
}

/// Keeps a stream counted in the node's load until it ends, and a large response until the client has received it.
fn count_until_sent(mut response: Response, context: Arc<RequestContext>) -> Response {
    if let Some(length) = response.body().size_hint().exact() {
        if length <= MAX_UNCOUNTED_BYTES as u64 {
            return response;
        }
        // Wrapping the body hides its length from the server.
        response.headers_mut().insert(CONTENT_LENGTH, length.into());
    }

    let count = move |data: Bytes| match &context.guard {
        Some(guard) if data.len() > MAX_UNCOUNTED_BYTES => guard.count_response_bytes(data),
        _ => data,
    };
    response.map(|body| Body::new(body.map_frame(move |frame| frame.map_data(&count))))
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
