//! The one error type. It is what a caller is told, and what a failed call or run stores.

use std::{fmt, ops::Deref, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use toolway_mcp::RawJson;
use utoipa::ToSchema;

use crate::{actions::Action, credentials::Need};

/// A result of the gateway.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The kind of a failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Code {
    /// The request is malformed.
    InvalidRequest,
    /// The credential is missing or not valid.
    Unauthenticated,
    /// The credential does not allow this.
    Forbidden,
    /// The call's approval was refused or has expired.
    Denied,
    /// The thing does not exist, or is hidden from the caller.
    NotFound,
    /// The route does not take this method.
    MethodNotAllowed,
    /// The thing's state does not allow this.
    Conflict,
    /// A request with the same idempotency key is still working.
    InProgress,
    /// The call waits for an action to be answered.
    ActionRequired,
    /// The tool is not as it was when its server was pinned.
    ToolChanged,
    /// The call was cancelled.
    Cancelled,
    /// The request's `If-Match` or `If-None-Match` does not hold.
    PreconditionFailed,
    /// The request is too long.
    TooLarge,
    /// The arguments do not fit their schema.
    InvalidArguments,
    /// The idempotency key was used for another request.
    IdempotencyMismatch,
    /// The destination is not public, and the operator has not allowed it.
    EgressDenied,
    /// The server needs a credential, or refuses the one that it has.
    AuthorizationRequired,
    /// The tenant or user is asking too fast, or for too much at once.
    RateLimited,
    /// The tenant has as many of these as it may.
    QuotaExceeded,
    /// The server or provider cannot be reached.
    UpstreamUnavailable,
    /// The server or provider answered with an error.
    UpstreamError,
    /// The tool has answered with `isError`. Only a call's record has this code.
    ToolError,
    /// The call may have run, and its result is lost.
    OutcomeUnknown,
    /// The result is too long.
    ResultTooLarge,
    /// The node has no room for more work.
    Overloaded,
    /// The database cannot be reached, or the node is stopping.
    Unavailable,
    /// The server did not answer in time.
    Timeout,
    /// A fault of Toolway's own, or a code from a later release.
    #[serde(other)]
    Internal,
}

/// Why something failed.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Failure {
    /// The kind of failure, such as `not_found`. More may be added.
    #[schema(value_type = String)]
    pub code: Code,
    /// The cause and, where there is one, the cure.
    pub detail: String,
    /// Whether sending the same request again is safe and may succeed.
    pub retryable: bool,
    /// How long to wait before that, where it is known. `Retry-After` says the same.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry_after_seconds: Option<u64>,
    /// For a tool call: whether the server may have acted on it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dispatched: Option<bool>,
    /// For a tool call: its id.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub call_id: Option<String>,
    /// For a tool call: whether the state that earlier calls left at the server was lost before it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub session_reset: bool,
    /// With `invalid_arguments`: what is wrong, and where.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub errors: Vec<Violation>,
    /// With `upstream_error`: the server's JSON-RPC error.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Object>)]
    pub upstream: Option<RawJson>,
    /// With `action_required`: the actions to answer.
    #[serde(default, skip_deserializing, skip_serializing_if = "Vec::is_empty")]
    pub actions: Vec<Action>,
    /// With `authorization_required`, where OAuth applies: the page at which to sign in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub authorization_url: Option<String>,
    /// There where a credential would cure it, so that a run can wait for one.
    #[serde(skip)]
    pub(crate) need: Option<Arc<Need>>,
}

/// One way in which a value misses its schema.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Violation {
    /// A JSON Pointer to the value.
    pub pointer: String,
    /// What is wrong with it.
    pub detail: String,
}

/// A [`Failure`], boxed so that results stay small.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Error(Box<Failure>);

impl Error {
    /// A failure that is retryable if its code is.
    pub fn new(code: Code, detail: impl Into<String>) -> Self {
        use Code::{InProgress, Overloaded, RateLimited, Timeout, Unavailable, UpstreamUnavailable};
        Self(Box::new(Failure {
            code,
            detail: detail.into(),
            retryable: matches!(
                code,
                InProgress | Overloaded | RateLimited | Timeout | Unavailable | UpstreamUnavailable
            ),
            retry_after_seconds: None,
            dispatched: None,
            call_id: None,
            session_reset: false,
            errors: Vec::new(),
            upstream: None,
            actions: Vec::new(),
            authorization_url: None,
            need: None,
        }))
    }

    /// The request is malformed.
    pub fn invalid(detail: impl fmt::Display) -> Self {
        Self::new(Code::InvalidRequest, detail.to_string())
    }

    /// A document does not have the expected shape. serde would quote the value, which may be a secret.
    #[doc(hidden)]
    pub fn misshapen(cause: impl fmt::Display) -> Self {
        let detail = cause.to_string();
        let unquoted = detail.split_once("invalid type: ").and_then(|(place, rest)| {
            let (found, expected) = rest.rsplit_once(", expected ")?;
            let kind = found.split(['"', '`']).next()?.trim_end();
            Some(format!("{place}invalid type: {kind}, expected {expected}"))
        });
        Self::invalid(unquoted.unwrap_or(detail))
    }

    pub(crate) fn not_found(kind: &str, name: &str) -> Self {
        Self::new(Code::NotFound, format!("there is no {kind} `{}`", name.chars().take(200).collect::<String>()))
    }

    pub(crate) fn forbidden(detail: impl Into<String>) -> Self {
        Self::new(Code::Forbidden, detail)
    }

    /// Logs the cause, which the caller is not told.
    pub(crate) fn internal(cause: impl fmt::Display) -> Self {
        tracing::error!(%cause, "internal error");
        Self::new(Code::Internal, "Toolway failed; its log has the cause")
    }

    pub(crate) fn stopping() -> Self {
        Self::new(Code::Unavailable, "this node is stopping; try again")
    }

    /// `advice` ends the detail, after the violations themselves.
    pub(crate) fn violating(violations: Vec<toolway_mcp::Violation>, subject: &str, advice: &str) -> Self {
        let listed: Vec<_> =
            violations.iter().map(|it| format!("{} {}", it.pointer, it.detail).trim().to_owned()).collect();
        let errors = violations.into_iter().map(|it| Violation { pointer: it.pointer, detail: it.detail }).collect();
        Self::new(Code::InvalidArguments, format!("{subject}: {}{advice}", listed.join("; ")))
            .with(|it| it.errors = errors)
    }

    pub(crate) fn with(mut self, change: impl FnOnce(&mut Failure)) -> Self {
        change(&mut self.0);
        self
    }

    pub(crate) fn retry_after(self, wait: Duration) -> Self {
        self.with(|failure| failure.retry_after_seconds = Some(wait.as_secs() + u64::from(wait.subsec_nanos() > 0)))
    }

    /// Marks the failure of a tool call. What may have run is not safe to retry.
    pub(crate) fn dispatched(self, dispatched: bool) -> Self {
        self.with(|failure| {
            failure.dispatched = Some(dispatched);
            failure.retryable &= !dispatched;
        })
    }

    /// The failure itself.
    pub fn into_failure(self) -> Failure {
        *self.0
    }
}

impl Deref for Error {
    type Target = Failure;

    fn deref(&self) -> &Failure {
        &self.0
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.detail)
    }
}

impl std::error::Error for Error {}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        Self(Box::new(failure))
    }
}
