//! What surrounds every request: its id, its line in the log, and the promise that an error is a problem.

use std::{
    panic::AssertUnwindSafe,
    sync::{Arc, OnceLock},
    time::Instant,
};

use axum::{
    extract::Request,
    http::{HeaderName, HeaderValue},
    middleware::Next,
    response::{IntoResponse, Response},
};
use futures_util::FutureExt;
use toolway_gateway::{Code, Error, new_id};
use tracing::Instrument;

use crate::problem::{self, Problem};

const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");

struct Context {
    id: String,
    tenant: OnceLock<String>,
}

tokio::task_local! {
    static CONTEXT: Arc<Context>;
}

pub(crate) fn request_id() -> String {
    CONTEXT.try_with(|context| context.id.clone()).unwrap_or_default()
}

pub(crate) fn note_tenant(tenant: &str) {
    let _ = CONTEXT.try_with(|context| context.tenant.set(tenant.to_owned()));
}

pub(crate) async fn surround(request: Request, next: Next) -> Response {
    let given =
        request.headers().get(REQUEST_ID).and_then(|id| id.to_str().ok()).filter(|id| (1..=128).contains(&id.len()));
    let context = Arc::new(Context { id: given.map_or_else(|| new_id("req"), str::to_owned), tenant: OnceLock::new() });
    let (method, uri, started) = (request.method().clone(), request.uri().clone(), Instant::now());
    let respond = async {
        match AssertUnwindSafe(next.run(request)).catch_unwind().await {
            Ok(response) => problem::ensure(response, &method, uri.path()),
            Err(_) => {
                Problem::from(Error::new(Code::Internal, "Toolway failed; its log has the cause")).into_response()
            }
        }
    };
    let span = tracing::info_span!("request", request_id = context.id);
    let mut response = CONTEXT.scope(context.clone(), respond).instrument(span).await;
    // The query is left out, since a resource's URI can be a secret.
    if !matches!(uri.path(), "/healthz" | "/readyz") {
        tracing::info!(
            request_id = context.id,
            method = method.as_str(),
            path = uri.path(),
            status = response.status().as_u16(),
            tenant = context.tenant.get(),
            duration_us = u64::try_from(started.elapsed().as_micros()).ok(),
            "request"
        );
    }
    response.headers_mut().extend(HeaderValue::try_from(&context.id).ok().map(|id| (REQUEST_ID, id)));
    response
}
