//! Settles an action, and resumes or ends its call in the same transaction.

use std::collections::HashSet;

use toolway_mcp::RawJson;

use super::Inbox;
use crate::{
    access::Caller,
    actions::{self, Action, ActionKind, ActionStatus},
    base::{ActionId, CallId, Code, Error, Result, TenantId, Trail},
    calls::{self, Answer, Outcome, Wakeups},
    failure::CallError,
    store::Tx,
};

/// How an action is settled.
#[derive(Clone)]
pub(super) enum Resolution {
    Approve,
    /// Approve the call with these arguments.
    Correct(RawJson),
    /// With the approver's reason, if there is one.
    Deny(Option<String>),
    /// The caller or the approver has run the tool, and this is its result.
    SupplyResult(RawJson),
    /// The response to a server's question.
    Respond(RawJson),
    Expire,
    /// Nothing waits for the action any more.
    Withdraw,
    /// The call can no longer be sent, and fails with this error.
    Cancel(Error),
}

impl Resolution {
    pub(super) fn status(&self) -> ActionStatus {
        match self {
            Self::Approve | Self::Correct(_) => ActionStatus::Approved,
            Self::Deny(_) => ActionStatus::Denied,
            Self::SupplyResult(_) | Self::Respond(_) => ActionStatus::Answered,
            Self::Expire => ActionStatus::Expired,
            Self::Withdraw | Self::Cancel(_) => ActionStatus::Cancelled,
        }
    }

    /// How this ends the action's call. `None` means that the call goes on.
    fn outcome(self, kind: ActionKind, server: &str, call: &CallId) -> Option<Outcome> {
        let error = match (kind, self) {
            // The server decides what follows from a question, also from one that was declined.
            (ActionKind::Input, _) | (_, Self::Approve | Self::Correct(_) | Self::Respond(_) | Self::Withdraw) => {
                return None;
            }
            (_, Self::SupplyResult(result)) => return Some(Ok(Answer::new(call.clone(), result, false))),
            (_, Self::Cancel(error)) => error,
            (ActionKind::Authorization, Self::Deny(_) | Self::Expire) => {
                let detail = format!("server `{server}`: it needs a login, and nobody has signed in");
                Error::new(Code::AuthorizationRequired, detail)
            }
            (ActionKind::Tool, Self::Expire) => {
                Error::new(Code::Timeout, "nobody gave the function's result in time").with_retryable(false)
            }
            (_, Self::Deny(None)) => Error::new(Code::Denied, "the call was denied"),
            (_, Self::Deny(Some(reason))) => Error::new(Code::Denied, format!("the call was denied: {reason}")),
            (_, Self::Expire) => Error::new(Code::Denied, "the call was denied: nobody approved it in time"),
        };
        Some(Err(CallError::not_sent(error)))
    }
}

impl Inbox {
    /// Commits `tx`. Returns `false` if the action was settled already, or has expired. An answer from a `caller` is
    /// audited. `trail` is what rules have made of that answer.
    pub(super) async fn settle(
        &self,
        mut tx: Tx,
        action: &Action,
        resolution: Resolution,
        trail: &Trail,
        caller: Option<&Caller>,
    ) -> Result<bool> {
        let Some(wakeups) = self.settle_uncommitted(&mut tx, action, resolution, trail, caller).await? else {
            return Ok(false);
        };
        self.calls.commit_change(tx, wakeups).await?;
        Ok(true)
    }

    /// Denies all of these actions in `tx`. Whoever commits it has to wake the workers.
    pub(crate) async fn decline(&self, tx: &mut Tx, caller: &Caller, actions: &[Action], reason: &str) -> Result<()> {
        // Settling locks the run, and no call may be locked after that.
        for call in actions.iter().filter_map(|action| action.call_id.as_ref()) {
            calls::lock(tx, call).await?;
        }
        for action in actions {
            let denial = Resolution::Deny(Some(reason.to_owned()));
            self.settle_uncommitted(tx, action, denial, &Trail::default(), Some(caller)).await?;
        }
        Ok(())
    }

    async fn settle_uncommitted(
        &self,
        tx: &mut Tx,
        action: &Action,
        resolution: Resolution,
        trail: &Trail,
        caller: Option<&Caller>,
    ) -> Result<Option<Wakeups>> {
        let lease = match &action.call_id {
            Some(call) => calls::lock(tx, call).await?,
            None => None,
        };

        let status = resolution.status();
        let (answer, verb) = match &resolution {
            Resolution::Respond(response) => (Some(response), status.as_str()),
            Resolution::Correct(arguments) => (Some(arguments), "corrected"),
            _ => (None, status.as_str()),
        };
        if !actions::settle(tx, &action.id, status, answer).await? {
            return Ok(None);
        }
        if let Some(call) = action.call_id.as_ref().filter(|_| !trail.is_empty()) {
            calls::amend(tx, call, trail, None).await?;
        }
        if let Some(caller) = caller {
            caller.audit(&format!("action.{verb}"), &action.id).write(tx).await?;
        }

        let wakeups = match &action.call_id {
            None => self.calls.touch_run(tx, action.run_id.clone()).await?,
            Some(call) => match resolution.outcome(action.kind, &action.server, call) {
                Some(outcome) => self.calls.finish(tx, call, &outcome).await?,
                None => self.calls.resume(tx, call, lease.as_ref()).await?,
            },
        };
        Ok(Some(wakeups))
    }

    /// Settles an action that nobody has answered, unless it is settled already.
    pub(super) async fn settle_by_id(&self, tenant: &TenantId, id: &ActionId, resolution: Resolution) -> Result<()> {
        self.settle_in(self.db.begin_for(tenant).await?, id, resolution).await
    }

    async fn settle_in(&self, mut tx: Tx, id: &ActionId, resolution: Resolution) -> Result<()> {
        if let Some(action) = actions::get(&mut tx, id, 0).await? {
            self.settle(tx, &action, resolution, &Trail::default(), None).await?;
        }
        Ok(())
    }

    /// An action that fails, because its call is locked for instance, does not hold up the others.
    async fn settle_all(&self, actions: Vec<(TenantId, ActionId)>, resolution: Resolution) -> Result<()> {
        let mut outcome = Ok(());
        let mut failed_tenants = HashSet::new();
        for (tenant, id) in actions {
            if failed_tenants.contains(&tenant) {
                continue;
            }
            match self.db.begin_skipping_locks(Some(&tenant)).await {
                Ok(tx) => outcome = outcome.and(self.settle_in(tx, &id, resolution.clone()).await),
                Err(error) => {
                    failed_tenants.insert(tenant);
                    outcome = Err(error);
                }
            }
        }
        outcome
    }

    /// Cancels a login that its run no longer waits for.
    pub(crate) async fn withdraw(&self, tenant: &TenantId, id: &ActionId) -> Result<()> {
        self.settle_by_id(tenant, id, Resolution::Withdraw).await
    }

    pub(crate) async fn expire_overdue(&self) -> Result<()> {
        self.settle_all(actions::overdue(&self.db).await?, Resolution::Expire).await
    }

    /// Approves the logins whose credentials have been stored, in one tenant or in all.
    pub(crate) async fn settle_logins(&self, tenant: Option<&TenantId>) -> Result<()> {
        self.settle_all(actions::logins_with_new_credential(&self.db, tenant).await?, Resolution::Approve).await
    }

    /// A server's settings have a new secret, so whatever waits for the tenant's own credential can try again. Without
    /// a `tenant`, the server is a shared one.
    pub(crate) async fn retry_logins(&self, tenant: Option<&TenantId>, server: &str) -> Result<()> {
        self.settle_all(actions::logins_of_tenants(&self.db, tenant, server).await?, Resolution::Approve).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `None` if the call goes on, and otherwise the code that it fails with, if it fails.
    fn ending(kind: ActionKind, resolution: Resolution) -> Option<Result<(), Code>> {
        let outcome = resolution.outcome(kind, "crm", &"call_1".into())?;
        Some(outcome.map(drop).map_err(|failure| failure.error.code))
    }

    #[test]
    fn an_approved_call_goes_on() {
        assert_eq!(ending(ActionKind::Approval, Resolution::Approve), None);
    }

    #[test]
    fn a_refused_or_expired_approval_denies_its_call() {
        assert_eq!(ending(ActionKind::Approval, Resolution::Deny(None)), Some(Err(Code::Denied)));
        assert_eq!(ending(ActionKind::Approval, Resolution::Expire), Some(Err(Code::Denied)));
    }

    #[test]
    fn a_supplied_result_ends_the_call_without_sending_it() {
        assert_eq!(ending(ActionKind::Approval, Resolution::SupplyResult(RawJson::empty_object())), Some(Ok(())));
    }

    #[test]
    fn a_declined_or_expired_question_leaves_the_call_to_its_server() {
        assert_eq!(ending(ActionKind::Input, Resolution::Deny(None)), None);
        assert_eq!(ending(ActionKind::Input, Resolution::Expire), None);
    }

    #[test]
    fn a_missed_login_fails_the_call_without_denying_it() {
        assert_eq!(ending(ActionKind::Authorization, Resolution::Expire), Some(Err(Code::AuthorizationRequired)));
    }
}
