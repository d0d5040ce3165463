//! What handlers answer with, beside plain JSON.

use axum::{
    Json,
    http::{
        HeaderName, HeaderValue, StatusCode,
        header::{CONTENT_TYPE, ETAG},
    },
    response::{IntoResponse, Response},
};
use serde::Serialize;
use toolway_gateway::{EditOptions, Saved, Versioned, mcp::RawJson};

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

/// A tenant, server or provider, with its `ETag`.
pub(crate) fn tagged(value: impl Versioned + Serialize) -> Response {
    (value.etag().map(|etag| [(ETAG, etag)]), Json(value)).into_response()
}

/// The result of an edit. That of a dry run has no `ETag`, since no such version is stored.
pub(crate) fn edited(value: impl Versioned + Serialize, options: &EditOptions) -> Response {
    if options.dry_run { Json(value).into_response() } else { tagged(value) }
}

/// As [`edited`], with 201 for what is new.
pub(crate) fn replaced(result: Saved<impl Versioned + Serialize>, options: &EditOptions) -> Response {
    let (status, Json(value)) = saved(result);
    (status, edited(value, options)).into_response()
}
