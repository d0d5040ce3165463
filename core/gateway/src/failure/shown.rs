//! An error as the API shows it.

use serde::{Deserialize, Serialize};
use toolway_mcp::RawJson;
use utoipa::ToSchema;

use super::{CallError, Dispatch, StoredFailure};
use crate::{
    actions::Action,
    base::{CallId, Code, Error, Violation},
};

/// Why something failed.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Failure {
    /// The kind of failure, such as `not_found`. Later releases may add more.
    #[schema(value_type = String)]
    pub code: Code,
    /// What went wrong and, where possible, how to fix it.
    pub detail: String,
    /// Whether sending the same request again is safe and may succeed.
    pub retryable: bool,
    /// How long to wait before retrying, if that is known. The `Retry-After` header has the same value.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry_after_seconds: Option<u64>,
    /// For a tool call: whether the server may have acted on the call.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dispatched: Option<bool>,
    /// For a tool call: the call's id.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub call_id: Option<CallId>,
    /// For a tool call: whether the state that earlier calls left at the server was lost before this call.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub session_reset: bool,
    /// With `invalid_arguments`: each value that is wrong, and why.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub errors: Vec<Violation>,
    /// With `upstream_error`: the server's JSON-RPC error, or a provider's HTTP status as `code`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Object>)]
    pub upstream: Option<RawJson>,
    /// With `action_required`: the actions to answer.
    #[serde(default, skip_deserializing, skip_serializing_if = "Vec::is_empty")]
    pub actions: Vec<Action>,
    /// With `authorization_required` from a server that uses OAuth: the page at which to sign in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub authorization_url: Option<String>,
    /// With `denied`: the name of the rule, if a rule has denied the call or withheld its result.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule: Option<String>,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        StoredFailure::from(error).into()
    }
}

impl From<CallError> for Failure {
    fn from(mut error: CallError) -> Self {
        let actions = std::mem::take(&mut error.actions);
        Self { actions, ..StoredFailure::from(error).into() }
    }
}

impl From<StoredFailure> for Failure {
    fn from(stored: StoredFailure) -> Self {
        Self {
            code: stored.code,
            detail: stored.detail,
            retryable: stored.retryable,
            retry_after_seconds: stored.retry_after_seconds,
            dispatched: stored.dispatched,
            call_id: stored.call_id,
            session_reset: stored.session_reset,
            errors: stored.errors,
            upstream: stored.upstream,
            actions: Vec::new(),
            authorization_url: stored.authorization_url,
            rule: stored.rule,
        }
    }
}

impl Failure {
    /// The error of a call that was read from Postgres. One that does not say whether it was sent may have been.
    pub(crate) fn into_call_error(self) -> CallError {
        let mut error = Error::new(self.code, self.detail)
            .with_retryable(self.retryable)
            .with_violations(self.errors)
            .with_upstream(self.upstream)
            .with_rule(self.rule)
            .with_authorization_url(self.authorization_url);
        if let Some(seconds) = self.retry_after_seconds {
            error = error.with_retry_after(std::time::Duration::from_secs(seconds));
        }
        let dispatch = if self.dispatched == Some(false) { Dispatch::NotSent } else { Dispatch::MaybeSent };
        CallError { call_id: self.call_id, session_reset: self.session_reset, ..CallError::new(error, dispatch) }
    }
}
