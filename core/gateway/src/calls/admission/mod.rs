//! Admission: the one step that decides whether a call is denied, waits for approval, or is sent.
//!
//! It runs on the node that holds the call's session, because it needs that session's list of tools. By then the caller
//! has been authenticated, and its [`Permit`] shows that it may use the tool.
//!
//! It has two halves. `check` settles the tool and its arguments, and has no effect that anyone could see. `rules` then
//! applies the tenant's rules to those arguments, and asks their hooks.

mod check;
mod history;
mod proposal;
mod rules;

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use toolway_mcp::Arguments;

pub(super) use self::{check::Checked, proposal::Stage, rules::is_governed};
pub(crate) use self::{
    history::HistoryScope,
    proposal::{Checks, PlaceInRun, ProposedCall},
};
use super::Calls;
use crate::{
    access::Permit,
    actions::ApprovalReason,
    base::{Error, Trail},
    catalog::{Catalogs, KnownTool},
    limits::CallSlot,
    policy::Screen,
    sessions::SessionGuard,
};

/// The result of admission. The call's delivery, plain or durable, follows from it.
pub(crate) enum Decision {
    /// The call is not sent. It ends as `denied` if a rule has stopped it, and otherwise as `failed`.
    Deny(Error),
    NeedsApproval(Admitted),
    Send(Admitted),
}

/// A call that has passed every check. Only admission makes one, and only an `Admitted` can be sent.
pub(crate) struct Admitted {
    pub(super) permit: Permit,
    /// The call as it was requested.
    pub(super) call: ProposedCall,
    /// The arguments to send, which toolsets and hooks may have changed.
    pub(super) arguments: Arguments,
    pub(super) ruling: Ruling,
    /// What the server's answer has to pass.
    pub(super) screen: Option<Box<Screen>>,
    pub(super) session: SessionGuard,
    pub(super) tool: Arc<KnownTool>,
    pub(super) catalogs: Arc<Catalogs>,
    /// The call's place among `concurrent_calls`, which is freed on drop.
    _slot: Option<CallSlot>,
}

impl Admitted {
    pub(crate) fn permit(&self) -> &Permit {
        &self.permit
    }

    pub(crate) fn requested(&self) -> &ProposedCall {
        &self.call
    }
}

/// What admission says about a call that it does not deny. Unlike a [`Decision`], it holds no session or slot, so it
/// can be sent to another node.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Ruling {
    pub(super) needs_approval: bool,
    /// Set if a rule is among those that want an approval.
    pub(super) reason: Option<ApprovalReason>,
    /// How long an approval may wait.
    pub(super) approval_timeout: Duration,
    pub(super) trail: Trail,
    /// For an OpenAPI service: a digest of the request that the tool stands for.
    pub(super) operation_digest: Option<Arc<str>>,
}

impl Calls {
    /// Admits a call. REST, runs and the MCP endpoints all come through here.
    pub(crate) async fn admit(&self, permit: Permit, session: SessionGuard, call: ProposedCall) -> Decision {
        match self.check(permit, session, call).await {
            Ok(checked) => self.decide(checked).await,
            Err(error) => Decision::Deny(error),
        }
    }

    /// The second half of admission. A hook hears of the call here, so it must not be started twice for one call.
    pub(super) async fn decide(&self, mut checked: Checked) -> Decision {
        let mut trail = Trail::default();
        let applied = if checked.permit.caller().tenant.policy.rules().is_empty() {
            Ok(rules::Applied::default())
        } else {
            self.apply_rules(&mut checked, &mut trail).await
        };

        let Checked { permit, call, arguments, session, tool, slot } = checked;
        if arguments.as_json() != call.arguments.as_json() {
            trail.arguments = Some(arguments.as_json().clone());
        }
        let rules::Applied { reason, screen } = match applied {
            Ok(applied) => applied,
            Err(error) => return Decision::Deny(error.with_trail(trail)),
        };

        call.send_state.rules.get_or_init(|| trail.rules.clone());
        let needs_approval = !call.is_approval_settled && (reason.is_some() || settings_want_approval(&permit, &call));
        let approval_timeout = permit.server().settings.action_timeout();
        let operation_digest = tool.operation.as_ref().map(|operation| operation.digest().clone());
        let ruling = Ruling { needs_approval, reason, approval_timeout, trail, operation_digest };
        let catalogs = self.catalogs.clone();
        let admitted = Admitted { permit, call, arguments, ruling, screen, session, tool, catalogs, _slot: slot };
        if needs_approval { Decision::NeedsApproval(admitted) } else { Decision::Send(admitted) }
    }
}

/// Whether the call's run, its server or a toolset on its way wants it approved. This needs no session, so a deferred
/// call can be put up for approval before its server can be reached.
pub(super) fn settings_want_approval(permit: &Permit, call: &ProposedCall) -> bool {
    call.checks.require_approval || permit.is_listed_in(|server| &server.require_approval, &call.tool)
}

#[cfg(test)]
mod tests;
