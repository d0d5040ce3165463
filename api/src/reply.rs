//! Response types, headers and helpers for handlers that return more than plain JSON.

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
/// Headers for a page whose URL can contain a login code. They keep the URL out of caches and out of the `Referer`
/// header that other sites receive.
pub(crate) const PRIVATE_HEADERS: [(&str, &str); 3] =
    [("cache-control", "no-store"), ("referrer-policy", "no-referrer"), ("x-content-type-options", "nosniff")];

/// A response with JSON exactly as an MCP server wrote it. The text is neither parsed nor copied.
pub(crate) struct RawJsonResponse(pub(crate) RawJson);

impl IntoResponse for RawJsonResponse {
    fn into_response(self) -> Response {
        let mut response = Response::new(self.0.as_bytes().clone().into());
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        response
    }
}

pub(crate) type WithStatus<T> = (StatusCode, Json<T>);

/// Responds with 201 if the object was created, and with 200 if it already existed.
pub(crate) fn saved<T>(saved: Saved<T>) -> WithStatus<T> {
    let status = if saved.created { StatusCode::CREATED } else { StatusCode::OK };
    (status, Json(saved.value))
}

/// Responds with a tenant, server or provider and its `ETag`.
pub(crate) fn with_etag(value: impl Versioned + Serialize) -> Response {
    (value.etag().map(|etag| [(ETAG, etag)]), Json(value)).into_response()
}

/// Responds with the result of an edit. A dry run gets no `ETag`, because that version was not stored.
pub(crate) fn edited(value: impl Versioned + Serialize, options: &EditOptions) -> Response {
    if options.dry_run { Json(value).into_response() } else { with_etag(value) }
}

/// Responds to a `PUT` like [`edited`], but with 201 if the object was created.
pub(crate) fn replaced(result: Saved<impl Versioned + Serialize>, options: &EditOptions) -> Response {
    let (status, Json(value)) = saved(result);
    (status, edited(value, options)).into_response()
}
