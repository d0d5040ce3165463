//! The error of a tool call.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{
    actions::Action,
    base::{CallId, Code, Error},
};

/// Whether a failed call may have reached its server. It has no default, so every failure has to state it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Dispatch {
    /// The server has certainly not acted on the call.
    NotSent,
    /// The tool may have run, so repeating the call could run it twice.
    MaybeSent,
    /// This request has sent nothing, but an earlier one with the same idempotency key may have. Repeating the request
    /// with that key is safe.
    Unknown,
}

impl Dispatch {
    /// The value of `dispatched`, in the API and in Postgres.
    pub(super) fn as_flag(self) -> Option<bool> {
        match self {
            Self::NotSent => Some(false),
            Self::MaybeSent => Some(true),
            Self::Unknown => None,
        }
    }
}

/// Why a tool call has no result.
///
/// There is no `From<Error>` on purpose. `?` would otherwise turn any error into this without a [`Dispatch`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CallError {
    /// What went wrong.
    pub error: Error,
    /// Whether the call may have been sent.
    pub dispatch: Dispatch,
    /// The call's id. A request that is refused before it becomes a call has none.
    pub call_id: Option<CallId>,
    /// Whether the state that earlier calls left at the server was lost before this call.
    pub session_reset: bool,
    /// With `action_required`: the actions that the call waits for.
    pub actions: Vec<Action>,
}

impl CallError {
    /// A call that may have been sent is never retryable, whatever the error says.
    pub fn new(error: Error, dispatch: Dispatch) -> Self {
        let error = if dispatch == Dispatch::MaybeSent { error.with_retryable(false) } else { error };
        Self { error, dispatch, call_id: None, session_reset: false, actions: Vec::new() }
    }

    pub(crate) fn not_sent(error: Error) -> Self {
        Self::new(error, Dispatch::NotSent)
    }

    pub(crate) fn maybe_sent(error: Error) -> Self {
        Self::new(error, Dispatch::MaybeSent)
    }

    /// The node that was making the call has stopped, or the connection to that node has broken.
    pub(crate) fn interrupted() -> Self {
        let detail = "the node that was making the call stopped; the tool may have run, so it was not sent again";
        Self::maybe_sent(Error::new(Code::OutcomeUnknown, detail))
    }

    pub(crate) fn cancelled(dispatch: Dispatch) -> Self {
        let detail = match dispatch {
            Dispatch::NotSent => "the call was cancelled",
            Dispatch::MaybeSent | Dispatch::Unknown => "the call was cancelled; the tool may have run",
        };
        Self::new(Error::new(Code::Cancelled, detail), dispatch)
    }

    pub(crate) fn for_call(self, id: &CallId) -> Self {
        Self { call_id: Some(id.clone()), ..self }
    }

    pub(crate) fn may_have_been_sent(&self) -> bool {
        self.dispatch != Dispatch::NotSent
    }
}

impl fmt::Display for CallError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl std::error::Error for CallError {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timeout_is_retryable_unless_the_call_may_have_been_sent() {
        let is_retryable = |dispatch| CallError::new(Error::new(Code::Timeout, ""), dispatch).error.retryable;
        assert_eq!([Dispatch::NotSent, Dispatch::Unknown, Dispatch::MaybeSent].map(is_retryable), [true, true, false]);
    }
}
