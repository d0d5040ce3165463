//! The error that the gateway's code works with.
//!
//! It has no serialized form. The `failure` module has the form that the API shows and the form that is stored, and
//! a tool call fails with a `CallError`, which adds whether the call may have been sent.

use std::{fmt, ops::Deref, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use toolway_egress::BudgetExceeded;
use toolway_mcp::RawJson;
use utoipa::ToSchema;

use super::Trail;

/// The result of a gateway operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The kind of a failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Code {
    /// The request is malformed.
    InvalidRequest,
    /// The key or token is missing or not valid.
    Unauthenticated,
    /// The key or token does not allow this.
    Forbidden,
    /// A rule has denied the call or withheld its result, or the call's approval was refused or has expired.
    Denied,
    /// What the request names does not exist, or is hidden from the caller.
    NotFound,
    /// The route does not take this method.
    MethodNotAllowed,
    /// The current state of what the request names does not allow this.
    Conflict,
    /// A request with the same idempotency key is still working.
    InProgress,
    /// The call waits for an action to be answered.
    ActionRequired,
    /// The tool's definition has changed since its server was pinned.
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
    /// The tenant has used up a quota, such as its number of servers or its tokens for the month.
    QuotaExceeded,
    /// The server or provider cannot be reached.
    UpstreamUnavailable,
    /// The server or provider answered with an error.
    UpstreamError,
    /// The model's answer does not fit the run's `output_schema`.
    InvalidOutput,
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
    /// A bug in Toolway. A code that this release does not know is read as this one too.
    #[serde(other)]
    Internal,
}

impl Code {
    /// Whether errors of this kind usually pass, so that the same request may succeed later.
    fn is_transient(self) -> bool {
        use Code::{InProgress, Overloaded, RateLimited, Timeout, Unavailable, UpstreamUnavailable};
        matches!(self, InProgress | Overloaded | RateLimited | Timeout | Unavailable | UpstreamUnavailable)
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&super::json::variant_name(self))
    }
}

/// Why an operation failed. It dereferences to its [`ErrorDetails`], which are boxed so that results stay small.
#[derive(Clone, Debug)]
pub struct Error(Box<ErrorDetails>);

/// The fields of an [`Error`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ErrorDetails {
    /// The kind of failure.
    pub code: Code,
    /// What went wrong and, where possible, how to fix it. The caller reads this.
    pub detail: String,
    /// Whether the same request may succeed later.
    pub retryable: bool,
    /// How long to wait before that, if it is known.
    pub retry_after_seconds: Option<u64>,
    /// With `invalid_arguments`: each value that does not fit its schema.
    pub violations: Vec<Violation>,
    /// With `upstream_error`: the server's JSON-RPC error, or a provider's HTTP status as `code`.
    pub upstream: Option<RawJson>,
    /// With `authorization_required` from a server that uses OAuth: the page at which to sign in.
    pub(crate) authorization_url: Option<String>,
    /// With `denied`: the name of the rule, if a rule has denied the call.
    pub rule: Option<String>,
    /// For a tool call: what rules and toolsets had done with it.
    pub(crate) trail: Trail,
    /// Set if storing a credential would fix the error.
    pub(crate) login: Option<Arc<LoginNeeded>>,
}

/// One way in which a value does not fit its schema.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Violation {
    /// A JSON Pointer to the value.
    pub pointer: String,
    /// What is wrong with the value.
    pub detail: String,
}

/// The credential that a request lacked. A run or an MCP client can wait until it has been stored, and try again.
#[derive(Debug)]
pub(crate) struct LoginNeeded {
    /// The end user whose credential it is, or the empty string for the tenant's own.
    pub(crate) owner: String,
    /// The page at which to sign in, for a server that uses OAuth.
    pub(crate) url: Option<String>,
    /// When the request looked for the credential. One that is stored later is worth another try.
    pub(crate) tried_at: Instant,
    /// How long to wait for it.
    pub(crate) timeout: Duration,
}

impl Error {
    /// The error is retryable if errors with this code usually are.
    pub fn new(code: Code, detail: impl Into<String>) -> Self {
        Self(Box::new(ErrorDetails {
            code,
            detail: detail.into(),
            retryable: code.is_transient(),
            retry_after_seconds: None,
            violations: Vec::new(),
            upstream: None,
            authorization_url: None,
            rule: None,
            trail: Trail::default(),
            login: None,
        }))
    }

    /// An `invalid_request` error.
    pub fn invalid(detail: impl fmt::Display) -> Self {
        Self::new(Code::InvalidRequest, detail.to_string())
    }

    pub(crate) fn invalid_arguments(detail: impl Into<String>) -> Self {
        Self::new(Code::InvalidArguments, detail)
    }

    pub(crate) fn arguments_not_an_object(error: serde_json::Error) -> Self {
        Self::invalid_arguments(format!("the arguments are not a JSON object: {error}"))
    }

    /// An `invalid_request` error from serde's message. The value that serde quotes is removed: it may be a secret.
    pub fn from_serde(cause: impl fmt::Display) -> Self {
        let detail = cause.to_string();
        let without_value = detail.split_once("invalid type: ").and_then(|(place, rest)| {
            let (found, expected) = rest.rsplit_once(", expected ")?;
            let found_type = found.split(['"', '`']).next()?.trim_end();
            Some(format!("{place}invalid type: {found_type}, expected {expected}"))
        });
        Self::invalid(without_value.unwrap_or(detail))
    }

    pub(crate) fn not_found(kind: &str, name: &str) -> Self {
        Self::new(Code::NotFound, format!("there is no {kind} `{name:.200}`"))
    }

    pub(crate) fn forbidden(detail: impl Into<String>) -> Self {
        Self::new(Code::Forbidden, detail)
    }

    /// Logs the cause. The caller is only told to look in the log.
    pub(crate) fn internal(cause: impl fmt::Display) -> Self {
        tracing::error!(%cause, "internal error");
        Self::new(Code::Internal, "Toolway failed; its log has the cause")
    }

    pub(crate) fn stopping() -> Self {
        Self::new(Code::Unavailable, "this node is stopping; try again")
    }

    /// The error for a tenant or user that has no room in one of the node's budgets. `unit` names what it counts.
    pub(crate) fn no_room(exceeded: BudgetExceeded, unit: &str) -> Self {
        Self::new(Code::Overloaded, format!("{exceeded} {unit}; try again"))
    }

    /// The error that ends a stream whose place has been given to a tenant or user with fewer.
    pub(crate) fn evicted() -> Self {
        Self::new(
            Code::Overloaded,
            "this node is full, and has ended a stream of the caller that has the most; try again",
        )
    }

    pub(crate) fn no_memory(exceeded: BudgetExceeded) -> Self {
        Self::no_room(exceeded, "bytes of memory")
    }

    /// An `invalid_arguments` error whose detail is `summary` followed by the violations.
    pub(crate) fn from_violations(summary: &str, violations: Vec<toolway_mcp::Violation>) -> Self {
        let violations: Vec<_> =
            violations.into_iter().map(|it| Violation { pointer: it.pointer, detail: it.detail }).collect();
        let listed: Vec<_> =
            violations.iter().map(|it| format!("{} {}", it.pointer, it.detail).trim().to_owned()).collect();
        Self::new(Code::InvalidArguments, format!("{summary}: {}", listed.join("; "))).with_violations(violations)
    }

    /// Changes the code alone. Whether the error is retryable stays as it is.
    pub(crate) fn with_code(mut self, code: Code) -> Self {
        self.0.code = code;
        self
    }

    pub(crate) fn with_detail(mut self, detail: impl Into<String>) -> Self {
        self.0.detail = detail.into();
        self
    }

    /// Adds text to the end of the detail.
    pub(crate) fn append(mut self, text: &str) -> Self {
        self.0.detail.push_str(text);
        self
    }

    pub(crate) fn with_retryable(mut self, retryable: bool) -> Self {
        self.0.retryable = retryable;
        self
    }

    /// The wait is rounded up to whole seconds.
    pub(crate) fn with_retry_after(mut self, wait: Duration) -> Self {
        self.0.retry_after_seconds = Some(wait.as_secs() + u64::from(wait.subsec_nanos() > 0));
        self
    }

    pub(crate) fn with_violations(mut self, violations: Vec<Violation>) -> Self {
        self.0.violations = violations;
        self
    }

    pub(crate) fn with_upstream(mut self, upstream: Option<RawJson>) -> Self {
        self.0.upstream = upstream;
        self
    }

    pub(crate) fn with_rule(mut self, rule: Option<String>) -> Self {
        self.0.rule = rule;
        self
    }

    pub(crate) fn with_trail(mut self, trail: Trail) -> Self {
        self.0.trail = trail;
        self
    }

    pub(crate) fn with_login(mut self, login: Option<Arc<LoginNeeded>>) -> Self {
        self.0.authorization_url = login.as_ref().and_then(|login| login.url.clone());
        self.0.login = login;
        self
    }

    /// For a stored error, which has kept the page to sign in at but can no longer be waited for.
    pub(crate) fn with_authorization_url(mut self, url: Option<String>) -> Self {
        self.0.authorization_url = url;
        self
    }

    /// With `authorization_required` from a server that uses OAuth: the page at which to sign in.
    pub fn authorization_url(&self) -> Option<&str> {
        self.0.authorization_url.as_deref()
    }

    pub(crate) fn into_details(self) -> ErrorDetails {
        *self.0
    }
}

impl Deref for Error {
    type Target = ErrorDetails;

    fn deref(&self) -> &ErrorDetails {
        &self.0
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.detail)
    }
}

impl std::error::Error for Error {}

/// Why a node cannot start. The text is for the operator, and names the setting to fix.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct StartError(String);

impl StartError {
    pub(crate) fn new(detail: impl fmt::Display) -> Self {
        Self(detail.to_string())
    }
}
