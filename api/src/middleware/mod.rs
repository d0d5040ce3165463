//! The middleware that wraps every request.

mod load;
mod log;

use std::{
    panic::AssertUnwindSafe,
    sync::{Arc, OnceLock},
    time::Instant,
};

use axum::{
    extract::{MatchedPath, Request, State},
    http::{HeaderMap, HeaderName, HeaderValue, header::CONNECTION},
    middleware::Next,
    response::{IntoResponse, Response},
};
use futures_util::FutureExt;
use toolway_gateway::{Code, Error, Gateway, RequestGuard, new_request_id};
use tracing::Instrument;

use self::log::RequestRecord;
use crate::{
    context::{CONTEXT, RequestContext},
    problem::{self, Problem},
};

const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
const MAX_REQUEST_ID_LENGTH: usize = 128;

/// Gives the request an id and a [`RequestContext`], runs its handler, and logs the outcome. Every error response,
/// including that for a panic, leaves as an RFC 9457 problem.
pub(crate) async fn track_request(State(gateway): State<Arc<Gateway>>, request: Request, next: Next) -> Response {
    let matched = request.extensions().get::<MatchedPath>().cloned();
    let route = matched.as_ref().map_or("", MatchedPath::as_str);
    let is_probe = matches!(route, "/healthz" | "/readyz");
    let guard = (!is_probe).then(|| {
        RequestGuard::new(&gateway, request.method(), route, request.headers())
            .for_management(load::is_management(route))
    });
    let context = Arc::new(RequestContext { id: request_id(request.headers()), tenant: OnceLock::new(), guard });

    let method = request.method().clone();
    let uri = request.uri().clone();
    let record = RequestRecord {
        context: &context,
        method: &method,
        route,
        path: uri.path(),
        started: Instant::now(),
        status: None,
    };
    let handler = async {
        let Ok(response) = AssertUnwindSafe(next.run(request)).catch_unwind().await else {
            return Problem::from(Error::new(Code::Internal, "Toolway failed; its log has the cause")).into_response();
        };
        let response = problem::replace_framework_error(response, &method, uri.path());
        match &context.guard {
            Some(guard) => load::refuse_if_no_room(guard, &method, response),
            None => response,
        }
    };
    let span = tracing::info_span!("request", request_id = &*context.id);
    let mut response = CONTEXT.scope(context.clone(), handler).instrument(span).await;
    record.finish(response.status());

    if let Ok(id) = HeaderValue::try_from(&*context.id) {
        response.headers_mut().insert(REQUEST_ID, id);
    }
    // A client that reused this connection could send its next request just as the node exits.
    if gateway.is_stopping() {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    let response = load::end_if_evicted(&context, &method, route, response);
    load::count_until_sent(response, context)
}

/// Returns the id that the client sent in `X-Request-Id` if it is usable, or else a new one.
fn request_id(headers: &HeaderMap) -> Arc<str> {
    match headers.get(REQUEST_ID).and_then(|id| id.to_str().ok()) {
        Some(id) if (1..=MAX_REQUEST_ID_LENGTH).contains(&id.len()) => id.into(),
        _ => new_request_id(),
    }
}
