//! The middleware that wraps every request.

mod load;
mod log;

use std::{
    panic::AssertUnwindSafe,
    pin::pin,
    sync::{Arc, OnceLock},
};

use axum::{
    extract::{MatchedPath, Request, State},
    http::{HeaderMap, HeaderName, HeaderValue, header::CONNECTION},
    middleware::Next,
    response::{IntoResponse, Response},
};
use futures_util::FutureExt;
use toolway_gateway::{Code, Error, RequestGuard, new_request_id};

pub(crate) use self::load::CALL_ROUTE;
use self::log::RequestRecord;
use crate::{
    context::{CONTEXT, RequestContext},
    problem::{self, Problem},
    state::AppState,
};

const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
const MAX_REQUEST_ID_LENGTH: usize = 128;

/// [`track`], as a layer of the router.
pub(crate) async fn track_routed(State(state): State<AppState>, request: Request, next: Next) -> Response {
    let matched = request.extensions().get::<MatchedPath>().cloned();
    track(&state, matched.as_ref().map_or("", MatchedPath::as_str), request, |request| next.run(request)).await
}

/// Gives the request an id and a [`RequestContext`], runs its handler, and logs the outcome. Every error response,
/// including that for a panic, leaves as an RFC 9457 problem.
///
/// `route` is the pattern that the request has matched, or the empty string.
pub(crate) async fn track<F: Future<Output = Response>>(
    state: &AppState,
    route: &str,
    request: Request,
    handler: impl FnOnce(Request) -> F,
) -> Response {
    let gateway = &state.gateway;
    let is_probe = matches!(route, "/healthz" | "/readyz");
    let guard = (!is_probe).then(|| {
        RequestGuard::new(gateway, request.method(), route, request.headers())
            .for_management(load::is_management(route))
    });
    let context = Arc::new(RequestContext { id: request_id(request.headers()), tenant: OnceLock::new(), guard });

    let method = request.method().clone();
    let uri = request.uri().clone();
    let record =
        RequestRecord { context: &context, method: &method, route, path: uri.path(), log: state.log, status: None };
    let respond = async {
        let Ok(response) = AssertUnwindSafe(pin!(handler(request))).catch_unwind().await else {
            return response_to_panic();
        };
        let response = problem::replace_framework_error(response, &method, uri.path());
        match &context.guard {
            Some(guard) => load::refuse_if_no_room(guard, &method, response),
            None => response,
        }
    };
    let mut response = CONTEXT.scope(context.clone(), pin!(respond)).await;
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

pub(crate) fn response_to_panic() -> Response {
    Problem::from(Error::new(Code::Internal, "Toolway failed; its log has the cause")).into_response()
}

/// Returns the id that the client sent in `X-Request-Id` if it is usable, or else a new one.
fn request_id(headers: &HeaderMap) -> Arc<str> {
    match headers.get(REQUEST_ID).and_then(|id| id.to_str().ok()) {
        Some(id) if (1..=MAX_REQUEST_ID_LENGTH).contains(&id.len()) => id.into(),
        _ => new_request_id(),
    }
}
