//! The one place where errors become RFC 9457 problems.

use axum::{
    http::{
        HeaderValue, Method, StatusCode,
        header::{ALLOW, CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE},
    },
    response::{IntoResponse, Response},
};
use serde::Serialize;
use toolway_gateway::{Code, Error, Failure, mcp::RawJson};
use utoipa::ToSchema;

use crate::{
    context,
    reply::{CALL_ID, SESSION_RESET},
};

pub(crate) const MEDIA_TYPE: &str = "application/problem+json";

pub(crate) type Result<T> = std::result::Result<T, Problem>;

pub(crate) struct Problem(pub(crate) Error);

/// An RFC 9457 problem. Programs should go by its `code`.
#[derive(Serialize, ToSchema)]
#[schema(as = Problem)]
pub(crate) struct Document {
    /// Always `about:blank`.
    r#type: &'static str,
    /// The name of the HTTP status.
    title: &'static str,
    /// The HTTP status.
    status: u16,
    #[serde(flatten)]
    failure: Failure,
    /// The request's id, which is also in `X-Request-Id` and in the log.
    request_id: String,
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

fn status_of(code: Code) -> StatusCode {
    match code {
        Code::InvalidRequest => StatusCode::BAD_REQUEST,
        Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        Code::Forbidden | Code::Denied => StatusCode::FORBIDDEN,
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::MethodNotAllowed => StatusCode::METHOD_NOT_ALLOWED,
        Code::Conflict | Code::InProgress | Code::ActionRequired | Code::ToolChanged | Code::Cancelled => {
            StatusCode::CONFLICT
        }
        Code::PreconditionFailed => StatusCode::PRECONDITION_FAILED,
        Code::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        Code::InvalidArguments | Code::IdempotencyMismatch | Code::EgressDenied => StatusCode::UNPROCESSABLE_ENTITY,
        Code::AuthorizationRequired => StatusCode::FAILED_DEPENDENCY,
        Code::RateLimited | Code::QuotaExceeded => StatusCode::TOO_MANY_REQUESTS,
        Code::UpstreamUnavailable | Code::UpstreamError | Code::OutcomeUnknown | Code::ResultTooLarge => {
            StatusCode::BAD_GATEWAY
        }
        Code::Overloaded | Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        Code::Timeout => StatusCode::GATEWAY_TIMEOUT,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    }
}

pub(crate) fn document(error: Error, request_id: String) -> RawJson {
    let status = status_of(error.code);
    let title = status.canonical_reason().unwrap_or_default();
    RawJson::of(&Document {
        r#type: "about:blank",
        title,
        status: status.as_u16(),
        failure: error.into_failure(),
        request_id,
    })
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let challenge = (self.0.code == Code::Unauthenticated).then_some([(WWW_AUTHENTICATE, "Bearer")]);
        let wait = self.0.retry_after_seconds.or(match self.0.code {
            Code::InProgress | Code::Overloaded | Code::RateLimited | Code::Unavailable => Some(1),
            Code::QuotaExceeded => Some(3600),
            _ => None,
        });
        let wait = wait.map(|seconds| [(RETRY_AFTER, seconds)]);
        let (status, call_id) = (status_of(self.0.code), self.0.call_id.clone().map(|id| [(CALL_ID, id)]));
        let reset = self.0.session_reset.then_some([SESSION_RESET]);
        let body = document(self.0, context::request_id()).as_bytes().clone();
        (status, [(CONTENT_TYPE, MEDIA_TYPE)], challenge, wait, call_id, reset, body).into_response()
    }
}

/// Replaces an error that the framework has answered by itself.
pub(crate) fn ensure(response: Response, method: &Method, path: &str) -> Response {
    // Plain JSON is an MCP endpoint's JSON-RPC error.
    let is_ours = |kind: &HeaderValue| kind == MEDIA_TYPE || kind == "application/json";
    if response.status() < StatusCode::BAD_REQUEST || response.headers().get(CONTENT_TYPE).is_some_and(is_ours) {
        return response;
    }
    let error = match response.status() {
        StatusCode::NOT_FOUND => Error::new(Code::NotFound, format!("there is no route {path}; /docs lists them")),
        StatusCode::METHOD_NOT_ALLOWED => Error::new(Code::MethodNotAllowed, format!("{path} does not take {method}")),
        StatusCode::BAD_REQUEST => Error::invalid("the path is not UTF-8 once its percent-encoding is undone"),
        status => Error::new(Code::Internal, format!("the request failed with {status}")),
    };
    (response.headers().get(ALLOW).map(|allow| [(ALLOW, allow.clone())]), Problem(error)).into_response()
}
