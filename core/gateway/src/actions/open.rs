//! Opens an action, and tells the tenant's webhooks.

use std::{sync::Arc, time::Duration};

use chrono::Utc;
use serde::{Deserialize, Serialize};
use toolway_mcp::RawJson;

use super::{Action, ActionKind, ActionStatus, LISTED_BYTES, store};
use crate::{
    base::{ActionId, CallId, LoginNeeded, Result, RunId, TenantId},
    records::outbox::{Outbox, WebhookEvent},
    store::Tx,
};

/// As long as an approval waits by default, because a function may ask a person too.
const FUNCTION_TIMEOUT: Duration = Duration::from_secs(3 * 86_400);

/// An action that is about to be stored.
pub(crate) struct NewAction {
    pub(super) id: ActionId,
    pub(super) kind: ActionKind,
    pub(super) request: Option<RawJson>,
    pub(super) login: Option<Arc<LoginNeeded>>,
    pub(super) timeout: Duration,
}

/// Which rule asks for an approval, and why. It is stored as the action's `request`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ApprovalReason {
    pub(crate) rule: String,
    pub(crate) message: String,
}

impl ApprovalReason {
    /// One approval settles both reasons, so the approver has to see both messages.
    pub(crate) fn and(mut self, other: Self) -> Self {
        self.message.extend(["\n", &other.message]);
        self
    }
}

/// The call or run that waits for an action. A call that is part of a run has both ids.
#[derive(Clone, Copy)]
pub(crate) struct Waiter<'a> {
    pub(crate) tenant: &'a TenantId,
    /// The end user, or the empty string.
    pub(crate) user: &'a str,
    pub(crate) server: &'a str,
    pub(crate) call: Option<&'a CallId>,
    pub(crate) run: Option<&'a RunId>,
}

impl NewAction {
    fn new(kind: ActionKind, timeout: Duration) -> Self {
        Self { id: ActionId::generate(), kind, request: None, login: None, timeout }
    }

    pub(crate) fn approval(reason: Option<&ApprovalReason>, timeout: Duration) -> Self {
        Self { request: reason.map(RawJson::of), ..Self::new(ActionKind::Approval, timeout) }
    }

    /// `request` has the `method` and `params` of the server's request.
    pub(crate) fn question(request: RawJson, timeout: Duration) -> Self {
        Self { request: Some(request), ..Self::new(ActionKind::Input, timeout) }
    }

    /// Asks for the result of one of the caller's own functions.
    pub(crate) fn function() -> Self {
        Self::new(ActionKind::Tool, FUNCTION_TIMEOUT)
    }

    pub(crate) fn login(login: &Arc<LoginNeeded>) -> Self {
        Self { login: Some(login.clone()), ..Self::new(ActionKind::Authorization, login.timeout) }
    }

    /// The action as the API will show it, for a login that a run needs before it can start.
    pub(crate) fn preview(&self, run: &RunId, user: Option<&str>, server: &str) -> Action {
        let created_at = Utc::now();
        Action {
            id: self.id.clone(),
            kind: self.kind,
            status: ActionStatus::Pending,
            run_id: Some(run.clone()),
            call_id: None,
            user: user.map(str::to_owned),
            server: server.to_owned(),
            tool: None,
            arguments: None,
            source: None,
            rule: None,
            message: None,
            corrected_arguments: None,
            called_server: None,
            run_tag: None,
            run_agent: None,
            request: None,
            authorization_url: self.login.as_ref().and_then(|login| login.url.clone()),
            created_at,
            expires_at: created_at + self.timeout,
            answered_at: None,
        }
    }

    /// Stores the action and queues the `action.required` webhook, both in `tx`.
    pub(crate) async fn insert(&self, tx: &mut Tx, waiter: Waiter<'_>) -> Result<ActionId> {
        store::insert(tx, self, waiter).await?;
        if let Some(outbox) = Outbox::of(tx, WebhookEvent::ActionRequired).await?
            && let Some(action) = store::get(tx, &self.id, LISTED_BYTES).await?
        {
            outbox.queue(tx, action.user.as_deref(), &action).await?;
        }
        Ok(self.id.clone())
    }
}
