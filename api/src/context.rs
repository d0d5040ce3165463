//! What surrounds every request: its id, its visit, its line in the log, and the promise that an error is a problem.

use std::{
    panic::AssertUnwindSafe,
    sync::{Arc, OnceLock},
    time::Instant,
};

use axum::{
    body::{Body, HttpBody},
    extract::{MatchedPath, Request, State},
    http::{
        HeaderName, HeaderValue,
        header::{CONNECTION, CONTENT_LENGTH},
    },
    middleware::Next,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures_util::FutureExt;
use http_body_util::BodyExt;
use toolway_gateway::{Code, Error, access::Caller, new_id, telemetry::Visit};
use tracing::Instrument;

use crate::{
    extract::Node,
    problem::{self, Problem},
};

const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
/// A part of a response up to this length is not counted as load.
const SHORT: usize = 64 * 1024;

struct Context {
    id: Arc<str>,
    tenant: OnceLock<String>,
    /// A probe has none.
    visit: Option<Visit>,
}

tokio::task_local! {
    static CONTEXT: Arc<Context>;
}

pub(crate) fn request_id() -> String {
    CONTEXT.try_with(|context| context.id.to_string()).unwrap_or_default()
}

/// Makes this request the caller's.
pub(crate) fn admit(caller: Caller) -> Result<Caller, Error> {
    CONTEXT.with(|context| {
        let _ = context.tenant.set(caller.tenant().to_owned());
        context.visit.iter().try_fold(caller, |caller, visit| visit.admit(caller, &context.id))
    })
}

/// While this is kept, the request is part of the node's load.
pub(crate) fn keep() -> Arc<dyn Send + Sync> {
    CONTEXT.with(Arc::clone)
}

/// Counts a part of this request's body.
pub(crate) fn buffer(bytes: usize) -> Result<(), Error> {
    CONTEXT.with(|context| context.visit.iter().try_for_each(|visit| visit.buffer(bytes)))
}

pub(crate) async fn surround(State(gateway): State<Node>, request: Request, next: Next) -> Response {
    let matched = request.extensions().get::<MatchedPath>().cloned();
    let route = matched.as_ref().map_or("", MatchedPath::as_str);
    let visit =
        (!matches!(route, "/healthz" | "/readyz")).then(|| gateway.visit(request.method(), route, request.headers()));
    let given =
        request.headers().get(REQUEST_ID).and_then(|id| id.to_str().ok()).filter(|id| (1..=128).contains(&id.len()));
    let context =
        Arc::new(Context { id: given.map_or_else(|| new_id("req").into(), Arc::from), tenant: OnceLock::new(), visit });
    let (method, uri, started) = (request.method().clone(), request.uri().clone(), Instant::now());
    let respond = async {
        match AssertUnwindSafe(next.run(request)).catch_unwind().await {
            Ok(response) => problem::ensure(response, &method, uri.path()),
            Err(_) => {
                Problem::from(Error::new(Code::Internal, "Toolway failed; its log has the cause")).into_response()
            }
        }
    };
    let span = tracing::info_span!("request", request_id = &*context.id);
    let mut response = CONTEXT.scope(context.clone(), respond).instrument(span).await;
    // The query is left out, since a resource's URI can be a secret.
    if let Some(visit) = &context.visit {
        // An end user's id is part of one route's path.
        let path = if route.contains("{user}") { route } else { uri.path() };
        visit.answered(route, path, &context.id, response.status());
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
    response.headers_mut().extend(HeaderValue::try_from(&*context.id).ok().map(|id| (REQUEST_ID, id)));
    // A client that kept its connection would meet the node's end with its next request.
    if gateway.is_stopping() {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    match response.body().size_hint().exact() {
        Some(length) if length <= SHORT as u64 => return response,
        length => response.headers_mut().extend(length.map(|length| (CONTENT_LENGTH, length.into()))),
    }
    // A stream is part of the node's load until it ends, and a long answer until its client has taken it.
    let count = move |data: Bytes| match &context.visit {
        Some(visit) if data.len() > SHORT => visit.sending(data),
        _ => data,
    };
    response.map(|body| Body::new(body.map_frame(move |frame| frame.map_data(&count))))
}
