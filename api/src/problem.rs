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

/// Any error of the gateway, in the form that a handler returns. It is boxed so that results stay small.
pub(crate) struct Problem(pub(crate) Box<Failure>);

/// An error response, in the RFC 9457 problem format. Programs should use its `code` to tell errors apart.
#[derive(Serialize, ToSchema)]
#[schema(as = Problem)]
pub(crate) struct ProblemBody {
    /// Always `about:blank`.
    r#type: &'static str,
    /// The reason phrase of the HTTP status, such as `Not Found`.
    title: &'static str,
    /// The HTTP status code of the response.
    status: u16,
    #[serde(flatten)]
    failure: Failure,
    /// The request's id. It is also in the `X-Request-Id` header and in Toolway's log.
    request_id: String,
}

impl<E: Into<Failure>> From<E> for Problem {
    fn from(error: E) -> Self {
        Self(Box::new(error.into()))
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
        Code::UpstreamUnavailable
        | Code::UpstreamError
        | Code::InvalidOutput
        | Code::OutcomeUnknown
        | Code::ResultTooLarge => StatusCode::BAD_GATEWAY,
        Code::Overloaded | Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        Code::Timeout => StatusCode::GATEWAY_TIMEOUT,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    }
}

/// Serializes an error as the body of a problem.
pub(crate) fn to_json(failure: Failure, request_id: String) -> RawJson {
    let status = status_of(failure.code);
    let title = status.canonical_reason().unwrap_or_default();
    RawJson::of(&ProblemBody { r#type: "about:blank", title, status: status.as_u16(), failure, request_id })
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let Self(error) = self;
        let status = status_of(error.code);
        let challenge = (error.code == Code::Unauthenticated).then_some([(WWW_AUTHENTICATE, "Bearer")]);
        let default_retry_after = match error.code {
            Code::InProgress | Code::Overloaded | Code::RateLimited | Code::Unavailable => Some(1),
            Code::QuotaExceeded => Some(3600),
            _ => None,
        };
        let retry_after = error.retry_after_seconds.or(default_retry_after).map(|seconds| [(RETRY_AFTER, seconds)]);
        let call_id = error.call_id.as_ref().map(|id| [(CALL_ID, id.to_string())]);
        let reset = error.session_reset.then_some([SESSION_RESET]);

        let body = to_json(*error, context::request_id()).as_bytes().clone();
        (status, [(CONTENT_TYPE, MEDIA_TYPE)], challenge, retry_after, call_id, reset, body).into_response()
    }
}

/// Replaces an error response that axum produced itself, such as the 404 for an unknown route, with a problem. All
/// other responses are returned unchanged.
pub(crate) fn replace_framework_error(response: Response, method: &Method, path: &str) -> Response {
    // An error in plain JSON is a JSON-RPC error from an MCP endpoint, and must stay one.
    let is_ours = |media_type: &HeaderValue| media_type == MEDIA_TYPE || media_type == "application/json";
    if response.status() < StatusCode::BAD_REQUEST || response.headers().get(CONTENT_TYPE).is_some_and(is_ours) {
        return response;
    }

    let error = match response.status() {
        StatusCode::NOT_FOUND => Error::new(Code::NotFound, format!("there is no route {path}; /docs lists them")),
        StatusCode::METHOD_NOT_ALLOWED => Error::new(Code::MethodNotAllowed, format!("{path} does not take {method}")),
        StatusCode::BAD_REQUEST => Error::invalid("the path is not UTF-8 once its percent-encoding is undone"),
        status => Error::new(Code::Internal, format!("the request failed with {status}")),
    };
    (response.headers().get(ALLOW).map(|allow| [(ALLOW, allow.clone())]), Problem::from(error)).into_response()
}
