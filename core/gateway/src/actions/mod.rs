//! The rows of actions. An action is what a call or a run waits for: an approval, the answer to a server's question,
//! a login, or the result of one of the caller's own functions.
//!
//! - An action is settled exactly once: by an answer, by its expiry, or by the end of its call.
//! - An action that has a call is changed only while that call's row is locked.
//! - Calls and runs open actions. `inbox` answers them, because an answer also moves the call on.

mod open;
mod store;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use toolway_mcp::RawJson;
use utoipa::{IntoParams, ToSchema};

pub(crate) use self::{
    open::{ApprovalReason, NewAction, Waiter},
    store::{
        ApprovalsOf, QuestionState, action_bytes, any_pending, count, get, has_actions, list, logins_of_tenants,
        logins_with_new_credential, of_calls, overdue, pending_approvals, pending_of_run, question_state, settle,
        start_logins_of_runs, withdraw_all,
    },
};
use crate::base::{ActionId, CallId, RunId, Source, Status, text_enum};

/// The most bytes of a payload that a list or a webhook shows. A longer one is left out.
pub(crate) const LISTED_BYTES: i32 = 64 * 1024;
/// In place of [`LISTED_BYTES`]: read payloads of any length.
pub(crate) const WHOLE: i32 = i32::MAX;

/// Something that a call or a run waits for: an approval, the answer to a server's question, a login, or the result of
/// one of your own functions.
#[derive(Clone, Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct Action {
    /// The action's id.
    #[schema(value_type = String)]
    pub id: ActionId,
    /// `approval`, `input` for a server's question, `authorization` for a login, or `tool` for one of a run's `tools`.
    #[schema(value_type = String)]
    pub kind: ActionKind,
    /// `pending`, `approved`, `denied`, `answered` or `expired`; or `cancelled` if nothing waits for the action any
    /// more.
    #[schema(value_type = String)]
    pub status: ActionStatus,
    /// The run that waits for the action, if there is one.
    #[schema(value_type = Option<String>)]
    pub run_id: Option<RunId>,
    /// The call that waits for the action. It is null for a login that a run needs before it can start.
    #[schema(value_type = Option<String>)]
    pub call_id: Option<CallId>,
    /// The end user that the call or run was made for.
    pub user: Option<String>,
    /// The server that the action is about. It is empty for the kind `tool`.
    pub server: String,
    /// The tool that was called.
    pub tool: Option<String>,
    /// If the tool is a toolset's: the server that runs it, and its name there.
    pub source: Option<Source>,
    /// The call's arguments, as they are sent unless an approver corrects them. Lists leave out arguments of more than
    /// 64 KiB.
    #[schema(value_type = Option<Object>)]
    pub arguments: Option<RawJson>,
    /// For an approval that rules ask for: the first rule's name.
    pub rule: Option<String>,
    /// For an approval that rules ask for: the message of each rule or of its hook, on a line of its own.
    pub message: Option<String>,
    /// For an approval whose approver has corrected the call: the new arguments, without those that a toolset hides.
    #[schema(value_type = Option<Object>)]
    pub corrected_arguments: Option<RawJson>,
    /// For the kind `input`: the `method` and `params` of the server's request.
    #[schema(value_type = Option<Object>)]
    pub request: Option<RawJson>,
    /// For the kind `authorization`, if the server uses OAuth: the page at which to sign in.
    pub authorization_url: Option<String>,
    /// When the action was opened.
    pub created_at: DateTime<Utc>,
    /// When the action expires if nobody answers it.
    pub expires_at: DateTime<Utc>,
    /// When the action stopped being `pending`.
    pub answered_at: Option<DateTime<Utc>>,
    /// The server that the call has named. The login for a toolset's tool is about another.
    #[serde(skip)]
    pub(crate) called_server: Option<String>,
    /// The visibility tag of the action's run.
    #[serde(skip)]
    pub(crate) run_tag: Option<String>,
    /// The agent of its run.
    #[serde(skip)]
    pub(crate) run_agent: Option<String>,
}

text_enum! {
    /// What an action asks for.
    #[derive(ToSchema)]
    #[non_exhaustive]
    pub enum ActionKind {
        /// Permission to send a call.
        Approval = "approval",
        /// The answer to a server's question.
        Input = "input",
        /// A credential for a server.
        Authorization = "authorization",
        /// The result of one of the caller's own functions.
        Tool = "tool",
    }
}

text_enum! {
    /// Whether an action has been settled, and how.
    #[derive(ToSchema)]
    #[non_exhaustive]
    pub enum ActionStatus {
        /// The action waits for an answer.
        Pending = "pending",
        /// The call may go ahead, or the credential has been stored.
        Approved = "approved",
        /// The call was refused, or the question was declined.
        Denied = "denied",
        /// The question got a response, or the call's result was supplied.
        Answered = "answered",
        /// Nobody answered in time.
        Expired = "expired",
        /// The call has ended or can no longer be sent, or the server has withdrawn its question.
        Cancelled = "cancelled",
    }
}

impl Status for ActionStatus {
    const TRANSITIONS: &[(Self, &[Self])] =
        &[(Self::Pending, &[Self::Approved, Self::Denied, Self::Answered, Self::Expired, Self::Cancelled])];
}

/// Which actions to list.
#[derive(Debug, Default, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
#[non_exhaustive]
pub struct ActionFilter {
    /// Only actions with this status.
    #[param(inline)]
    pub status: Option<ActionStatus>,
    /// Only actions of this kind.
    #[param(inline)]
    pub kind: Option<ActionKind>,
    /// Only the actions of this call.
    #[param(value_type = Option<String>)]
    pub call_id: Option<CallId>,
    /// Only the actions of this run.
    #[param(value_type = Option<String>)]
    pub run_id: Option<RunId>,
    /// Only the actions of this end user.
    pub user: Option<String>,
    /// Only actions about this server.
    pub server: Option<String>,
    /// Only actions about this tool.
    pub tool: Option<String>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_transitions_agree_with_postgres_and_the_docs() {
        crate::base::assert_sound_transitions("action_status", ActionStatus::ALL);
    }

    #[test]
    fn an_action_is_settled_only_once() {
        let open: Vec<_> = ActionStatus::ALL.iter().filter(|status| !status.is_final()).collect();
        assert_eq!(open, [&ActionStatus::Pending]);
        assert_eq!(ActionStatus::Pending.predecessors(), []);
    }
}
