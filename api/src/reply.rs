//! What handlers answer with, beside plain JSON.

use axum::{
    Json,
    http::{HeaderName, HeaderValue, StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
};
use toolway_gateway::{Saved, mcp::RawJson};

pub(crate) const CALL_ID: HeaderName = HeaderName::from_static("toolway-call-id");
pub(crate) const RUN_ID: HeaderName = HeaderName::from_static("toolway-run-id");
pub(crate) const SESSION_RESET: (&str, &str) = ("toolway-session-reset", "true");
/// For a page whose URL can hold a login's code, which must reach no cache and no other site.
pub(crate) const PRIVATE: [(&str, &str); 3] =
    [("cache-control", "no-store"), ("referrer-policy", "no-referrer"), ("x-content-type-options", "nosniff")];

/// JSON as a server wrote it. It is neither read nor copied.
pub(crate) struct Verbatim(pub(crate) RawJson);

impl IntoResponse for Verbatim {
    fn into_response(self) -> Response {
        let mut response = Response::new(self.0.as_bytes().clone().into());
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        response
    }
}

pub(crate) type WithStatus<T> = (StatusCode, Json<T>);

pub(crate) fn saved<T>(saved: Saved<T>) -> WithStatus<T> {
    (if saved.created { StatusCode::CREATED } else { StatusCode::OK }, Json(saved.value))
}
