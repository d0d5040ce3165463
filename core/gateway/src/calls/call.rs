//! A call as the API shows it, its statuses, and how it can end.

use std::sync::LazyLock;

use chrono::{DateTime, Utc};
use memchr::memmem::Finder;
use serde::Serialize;
use toolway_mcp::RawJson;
use utoipa::ToSchema;

use crate::{
    actions::{Action, ActionStatus},
    base::{Attributes, CallId, Code, Error, KeyId, RunId, Source, Status, Trail, text_enum},
    failure::{CallError, Dispatch, Failure, StoredFailure},
};

/// How much of an error's text is kept for a call that keeps no payloads.
const MAX_REASON_BYTES: usize = 2048;

/// A tool call.
#[derive(Clone, Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct Call {
    /// The call's id.
    #[schema(value_type = String)]
    pub id: CallId,
    /// The server that was called. It is empty for a run's own `tools`, and for a tool that does not exist.
    pub server: String,
    /// The tool that was called.
    pub tool: String,
    /// If the tool is a toolset's: the server that runs it, and its name there.
    pub source: Option<Source>,
    /// The end user that the call was made for.
    pub user: Option<String>,
    /// The run that the call is part of.
    #[schema(value_type = Option<String>)]
    pub run_id: Option<RunId>,
    /// `pending`, `running`, `requires_action`, `succeeded`, `failed`, `denied`, `cancelled` or `outcome_unknown`.
    #[schema(value_type = String)]
    pub status: CallStatus,
    /// The call's arguments, with the changes of toolsets, hooks and approvers. A durable call, such as one that needs
    /// approval or is part of a run, always keeps them. Other calls keep them only if the tenant's `log_payloads` says
    /// so. Lists leave out arguments of more than 64 KiB.
    #[schema(value_type = Option<Object>)]
    pub arguments: Option<RawJson>,
    /// The MCP result. It is kept whenever the arguments are. Lists leave out results of more than 64 KiB.
    #[schema(value_type = Option<Object>)]
    pub result: Option<RawJson>,
    /// Why the call did not succeed. If the result has `isError`, the code is `tool_error` and the detail is the
    /// result's text.
    pub error: Option<Failure>,
    /// The names of the rules that have matched the call, also of those with the mode `log`. A rule that redacts is
    /// listed only if it has found something.
    pub rules: Vec<String>,
    /// The call's actions, both pending and settled.
    pub actions: Vec<Action>,
    /// The `X-Request-Id` of the request that made the call or started its run.
    pub request_id: Option<String>,
    /// The key that made the call. For a minted token, it is the key that minted the token.
    #[schema(value_type = Option<String>)]
    pub key_id: Option<KeyId>,
    /// The id of the call's trace, if the request was traced or had a `traceparent` header.
    pub trace_id: Option<String>,
    /// When the call was requested.
    pub created_at: DateTime<Utc>,
    /// When the call ended.
    pub finished_at: Option<DateTime<Utc>>,
    #[serde(skip)]
    pub(crate) session_reset: bool,
    /// The caller's attributes. They are kept whenever the arguments are.
    #[serde(skip)]
    pub(crate) attributes: Attributes,
}

impl Call {
    /// How a durable call ended, or `None` if it has not.
    pub(super) fn into_outcome(self) -> Option<Outcome> {
        match self.result {
            Some(result) => Some(Ok(Answer::new(self.id, result, self.session_reset))),
            None => Some(Err(self.error?.into_call_error())),
        }
    }

    pub(crate) fn open_actions(&self) -> Vec<Action> {
        self.actions.iter().filter(|action| action.status == ActionStatus::Pending).cloned().collect()
    }
}

text_enum! {
    /// The state of a call.
    #[derive(ToSchema)]
    #[non_exhaustive]
    pub enum CallStatus {
        /// The call waits for a worker.
        Pending = "pending",
        /// The call has been sent, or is about to be.
        Running = "running",
        /// The call waits for an action to be answered.
        RequiresAction = "requires_action",
        /// The call has a result without `isError`.
        Succeeded = "succeeded",
        /// The call has an error, or a result with `isError`, or a rule has withheld its result.
        Failed = "failed",
        /// The call was not sent, because a rule has denied it, or because its approval was refused or has expired.
        Denied = "denied",
        /// The call was cancelled.
        Cancelled = "cancelled",
        /// The tool may have run, and may still be running.
        OutcomeUnknown = "outcome_unknown",
    }
}

impl Status for CallStatus {
    const TRANSITIONS: &[(Self, &[Self])] = {
        use CallStatus::{Cancelled, Denied, Failed, OutcomeUnknown, Pending, RequiresAction, Running, Succeeded};
        &[
            // A call that its run answers itself, such as a tool search, succeeds without being sent.
            (Pending, &[Running, RequiresAction, Succeeded, Failed, Denied, Cancelled, OutcomeUnknown]),
            // It stays running when another worker takes over a `retry_safe` call.
            (Running, &[Running, RequiresAction, Succeeded, Failed, Cancelled, OutcomeUnknown]),
            // It goes on waiting when one of several questions is answered.
            (RequiresAction, &[RequiresAction, Pending, Running, Succeeded, Failed, Denied, Cancelled, OutcomeUnknown]),
        ]
    };
}

impl CallStatus {
    /// The final status of a call that ended this way.
    pub(super) fn of(outcome: &Outcome) -> Self {
        match outcome {
            Ok(answer) if answer.is_error => Self::Failed,
            Ok(_) => Self::Succeeded,
            Err(failure) => match failure.error.code {
                Code::Denied if !failure.may_have_been_sent() => Self::Denied,
                Code::Cancelled => Self::Cancelled,
                Code::OutcomeUnknown => Self::OutcomeUnknown,
                Code::Timeout if failure.may_have_been_sent() => Self::OutcomeUnknown,
                _ => Self::Failed,
            },
        }
    }
}

/// How a call ended.
pub(crate) type Outcome = Result<Answer, CallError>;

/// A tool's result.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Answer {
    /// The call's id.
    pub call_id: CallId,
    /// The MCP result, as the server sent it, unless a rule has changed it.
    pub result: RawJson,
    /// Whether the state that earlier calls left at the server was lost before this call.
    pub session_reset: bool,
    pub(super) is_error: bool,
    pub(super) trail: Trail,
}

impl Answer {
    pub(crate) fn new(call_id: CallId, result: RawJson, session_reset: bool) -> Self {
        static TRUE: LazyLock<Finder> = LazyLock::new(|| Finder::new("true"));
        // Searching for the value is quicker than taking the result apart, and unlike a key it has only one spelling.
        let may_be_error = TRUE.find(result.as_bytes()).is_some();
        let is_error = may_be_error && result.get("isError").is_some_and(|flag| flag.as_bytes() == "true");
        Self { call_id, result, session_reset, is_error, trail: Trail::default() }
    }
}

/// What toolsets and rules have done with a call that ended this way.
pub(super) fn trail_of(outcome: &Outcome) -> &Trail {
    outcome.as_ref().map_or_else(|failure| &failure.error.trail, |answer| &answer.trail)
}

pub(super) fn with_trail(outcome: Outcome, trail: Trail) -> Outcome {
    match outcome {
        Ok(answer) => Ok(Answer { trail, ..answer }),
        Err(failure) => Err(CallError { error: failure.error.with_trail(trail), ..failure }),
    }
}

/// Why a call did not succeed, without the payloads that an error can carry. It is `None` for a success.
pub(super) fn short_reason(id: &CallId, outcome: &Outcome) -> Option<StoredFailure> {
    let failure = match outcome {
        Ok(answer) if answer.is_error => {
            CallError::new(Error::new(Code::ToolError, error_text(&answer.result)), Dispatch::MaybeSent)
        }
        Ok(_) => return None,
        Err(failure) => failure.clone(),
    };
    let mut reason =
        StoredFailure { upstream: None, errors: Vec::new(), authorization_url: None, ..failure.for_call(id).into() };
    reason.detail.truncate(reason.detail.floor_char_boundary(MAX_REASON_BYTES));
    Some(reason)
}

/// The error to store beside a call's payloads: the whole error, or the short reason of a result with `isError`.
pub(super) fn full_reason(id: &CallId, outcome: &Outcome) -> Option<StoredFailure> {
    match outcome {
        Ok(_) => short_reason(id, outcome),
        Err(failure) => Some(failure.clone().for_call(id).into()),
    }
}

/// What a result with `isError` says: its text blocks, or else its structured content.
fn error_text(result: &RawJson) -> String {
    let blocks = result.get("content").map(|content| content.items()).unwrap_or_default();
    // A string that is not valid Unicode is kept as it was written.
    let text_of = |block: &RawJson| block.get("text").map(|text| text.read().unwrap_or_else(|_| text.to_string()));
    let texts: Vec<String> = blocks.iter().filter_map(text_of).filter(|text| !text.is_empty()).collect();
    if !texts.is_empty() {
        return texts.join("\n");
    }
    result.get("structuredContent").map_or_else(|| "the tool failed, and gave no text".into(), |data| data.to_string())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn answered(result: &serde_json::Value) -> Outcome {
        Ok(Answer::new("call_1".into(), RawJson::of(result), false))
    }

    #[test]
    fn the_transitions_agree_with_postgres_and_the_docs() {
        crate::base::assert_sound_transitions("call_status", CallStatus::ALL);
    }

    #[test]
    fn a_call_that_has_run_is_never_denied() {
        let status = |dispatch| CallStatus::of(&Err(CallError::new(Error::new(Code::Denied, ""), dispatch)));
        assert_eq!([Dispatch::NotSent, Dispatch::MaybeSent].map(status), [CallStatus::Denied, CallStatus::Failed]);
    }

    #[test]
    fn conditions_know_every_status() {
        assert_eq!(CallStatus::ALL.iter().map(|it| it.as_str()).collect::<Vec<_>>(), crate::policy::PastCall::STATUSES);
    }

    #[test]
    fn a_timeout_has_an_unknown_outcome_only_if_the_call_may_have_been_sent() {
        let status = |dispatch| CallStatus::of(&Err(CallError::new(Error::new(Code::Timeout, ""), dispatch)));
        assert_eq!(
            [status(Dispatch::NotSent), status(Dispatch::MaybeSent)],
            [CallStatus::Failed, CallStatus::OutcomeUnknown]
        );
    }

    #[test]
    fn a_result_with_is_error_fails_with_its_text_as_the_reason() {
        let outcome = answered(&json!({"isError": true, "content": [{"text": "no such"}, {"text": "order"}]}));
        let reason = short_reason(&"call_1".into(), &outcome).unwrap();
        assert_eq!(CallStatus::of(&outcome), CallStatus::Failed);
        assert_eq!((reason.code, &*reason.detail, reason.dispatched), (Code::ToolError, "no such\norder", Some(true)));
    }

    #[test]
    fn a_short_reason_has_no_payloads() {
        let error = Error::new(Code::UpstreamError, "é".repeat(MAX_REASON_BYTES));
        let error = error.with_upstream(Some(RawJson::of(&json!({"data": "private"}))));
        let reason = short_reason(&"call_1".into(), &Err(CallError::maybe_sent(error))).unwrap();
        assert_eq!((reason.detail.len(), reason.upstream), (MAX_REASON_BYTES, None));
    }
}
