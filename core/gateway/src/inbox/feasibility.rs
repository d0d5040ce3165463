//! Finds out whether an approval can still be carried out, and cancels those that cannot.

use std::{sync::Arc, time::Duration};

use tokio::time::timeout;

use super::{Inbox, settle::Resolution};
use crate::{
    actions::{self, Action, ActionKind, ActionStatus, ApprovalsOf},
    base::{Code, Error, Result, TenantId},
    calls,
    failure::CallError,
};

/// How long to wait for a server to connect and list its tools. A slower one is assumed to be able to take the call.
const SERVER_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a deletion waits for the approvals that it cancels. The rest are cancelled in the background.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) enum Feasibility {
    Possible,
    /// The call would fail now, but may succeed later. The approval goes on waiting.
    NotNow(CallError),
    /// The call can never be sent.
    Impossible(Error),
}

impl Feasibility {
    /// What follows from the error that admission would give an approved call.
    fn of(error: Error, is_in_run: bool) -> Self {
        if is_permanent(&error) {
            Self::Impossible(error)
        } else if calls::can_wait_for(&error, is_in_run) {
            Self::Possible
        } else {
            Self::NotNow(CallError::not_sent(error.append(". The approval still waits; answer it again")))
        }
    }
}

/// Whether an error means that the call's caller, server, tool or rules are no longer what it was made under.
fn is_permanent(error: &Error) -> bool {
    use Code::{Conflict, Denied, Forbidden, InvalidArguments, NotFound, ToolChanged, Unauthenticated};
    matches!(error.code, Conflict | Denied | Forbidden | InvalidArguments | NotFound | ToolChanged | Unauthenticated)
}

impl Inbox {
    /// Whether the action's call can go on as `resolution` says. Only a pending approval can be anything but possible.
    pub(super) async fn feasibility(
        &self,
        tenant: &TenantId,
        action: &Action,
        resolution: &Resolution,
    ) -> Result<Feasibility> {
        let is_open_approval = action.kind == ActionKind::Approval && action.status == ActionStatus::Pending;
        let call = match &action.call_id {
            Some(id) if is_open_approval && resolution.status() != ActionStatus::Denied => {
                self.calls.read_waiting(tenant, id).await?
            }
            _ => None,
        };
        let Some(call) = call else { return Ok(Feasibility::Possible) };

        // Another node may have just changed the key or the server.
        self.cluster.changes.catch_up(Duration::ZERO).await;
        let checked = match resolution {
            Resolution::Approve => timeout(SERVER_TIMEOUT, self.calls.ensure_sendable(&call)).await.unwrap_or(Ok(())),
            // The new arguments are admitted next. What is wrong with those does not end the call.
            Resolution::Correct(_) => self.calls.current_permit(&call).await.map(drop),
            // The approver has run the tool, so the server does not matter.
            _ => self.calls.current_caller(&call).await.map(drop),
        };
        Ok(checked.map_or_else(|error| Feasibility::of(error, action.run_id.is_some()), |()| Feasibility::Possible))
    }

    /// Cancels the approvals that depended on a key, a server or a user's tokens that are now gone. One that this
    /// misses is found when it is answered.
    pub(crate) async fn cancel_impossible_approvals(self: Arc<Self>, tenant: TenantId, of: ApprovalsOf) {
        let tasks = self.lifecycle.tasks.clone();
        let task = tasks.spawn(async move { self.cancel_if_impossible(&tenant, &of).await });
        let _ = timeout(CANCEL_TIMEOUT, task).await;
    }

    async fn cancel_if_impossible(&self, tenant: &TenantId, of: &ApprovalsOf) -> Result<()> {
        let mut after = None;
        loop {
            let approvals =
                actions::pending_approvals(&mut self.db.begin_for(tenant).await?, of, after.as_ref()).await?;
            if approvals.is_empty() {
                return Ok(());
            }
            for (action, call) in approvals {
                if let Some(call) = self.calls.read_waiting(tenant, &call).await?
                    && let Err(error) = self.calls.current_permit(&call).await
                    && is_permanent(&error)
                {
                    self.settle_by_id(tenant, &action, Resolution::Cancel(error)).await?;
                }
                after = Some(action);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(code: Code) -> Feasibility {
        Feasibility::of(Error::new(code, ""), false)
    }

    #[test]
    fn a_revoked_key_makes_an_approval_impossible() {
        assert!(matches!(after(Code::Unauthenticated), Feasibility::Impossible(_)));
    }

    #[test]
    fn a_full_limit_does_not_hold_an_approval_back() {
        assert!(matches!(after(Code::RateLimited), Feasibility::Possible));
    }

    #[test]
    fn a_server_that_is_down_leaves_the_approval_waiting() {
        assert!(matches!(after(Code::UpstreamUnavailable), Feasibility::NotNow(_)));
    }
}
