//! A durable call that has waited, and the checks that it has to pass again before it is sent.

use std::sync::Arc;

use toolway_mcp::Arguments;

use super::{AdmitCall, placement::Placed, store};
use crate::{
    access::{Caller, Permit, StoredCaller, Use},
    actions::{self, ActionKind},
    base::{CallId, Code, Error, Name, Result, RunId, Source, TenantId, Trail},
    calls::{Calls, Checks, PlaceInRun, ProposedCall, admission::Stage, record::CallRecord},
    settings::Scope,
    vault::PayloadColumn,
};

/// A durable call that has not ended, as it was read from its row.
pub(crate) struct WaitingCall {
    pub(super) record: CallRecord,
    pub(super) run_id: Option<RunId>,
    /// Whether an earlier attempt may have reached the server.
    pub(super) may_have_run: bool,
    pub(super) is_retry_safe: bool,
    pub(super) cancel_requested: bool,
    caller: StoredCaller,
    /// The toolsets that lead to the call's source, the outermost first.
    toolsets: Vec<Name>,
    pub(super) arguments: Arguments,
    rules: Vec<String>,
    /// Whether it has yet to be admitted for the first time.
    is_deferred: bool,
    run_requires_approval: bool,
    /// Such a call is claimed only once it has been approved.
    was_put_up_for_approval: bool,
    /// The server's revision and the digest of its destination when the call was made.
    server_revision: Option<i64>,
    server_destination: Option<String>,
    operation_digest: Option<String>,
}

impl WaitingCall {
    pub(super) fn proposal(&self) -> ProposedCall {
        let checks = Checks {
            from_model: self.run_id.is_some(),
            require_approval: self.run_requires_approval,
            mirrored: None,
            run: self.run_id.clone().map(|id| Box::new(PlaceInRun { id, unstored_history: Vec::new() })),
        };
        ProposedCall {
            stage: if self.is_deferred { Stage::New } else { Stage::Admitted },
            is_approval_settled: self.was_put_up_for_approval || self.may_have_run,
            operation_digest: self.operation_digest.clone(),
            ..ProposedCall::new(self.record.id.clone(), self.record.tool.clone(), self.arguments.clone(), checks)
        }
    }

    /// Whether the call's row already says all that this trail of a later admission does.
    pub(super) fn row_has(&self, trail: &Trail) -> bool {
        !self.is_deferred && trail.rules.iter().all(|rule| self.rules.contains(rule))
    }

    /// Fails if the caller may no longer use the tool, or if its toolsets no longer lead to the same server.
    pub(super) fn permit(&self, caller: &Caller) -> Result<Permit> {
        caller.permit_through(&self.toolsets, self.record.target().0, Use::Tool(&self.record.tool))
    }

    /// Why an edit of the server keeps this call from being sent. Most edits do not.
    fn objection_to_edit(&self, permit: &Permit) -> Option<&'static str> {
        let server = permit.server();
        let (_, tool) = self.record.target();
        if permit.own_name(&self.record.tool) != tool {
            Some("the name stands for another tool")
        } else if self.server_revision == Some(server.revision) {
            None
        } else if self.server_destination != Some(server.destination_digest(&permit.caller().tenant.key)) {
            Some("it points elsewhere")
        } else if server.needs_approval(tool) && !self.was_put_up_for_approval && !self.is_deferred {
            Some("the tool needs approval")
        } else if self.may_have_run && !server.is_retry_safe(tool) {
            Some("the tool is not `retry_safe`")
        } else {
            None
        }
    }
}

impl Calls {
    /// `None` if there is no such call, or if it has ended.
    pub(crate) async fn read_waiting(&self, tenant: &TenantId, id: &CallId) -> Result<Option<WaitingCall>> {
        let mut tx = self.db.begin_step(tenant, "").await?;
        let Some(row) = store::unfinished(&mut tx, id).await? else { return Ok(None) };
        let was_put_up_for_approval = actions::count(&mut tx, id, ActionKind::Approval).await? > 0;
        let key = tx.payload_key().await?;
        let arguments = key.open_optional_raw(PayloadColumn::CALL_ARGUMENTS.of(id), row.arguments.as_deref())?;

        Ok(Some(WaitingCall {
            record: CallRecord {
                id: id.clone(),
                tenant: tenant.clone(),
                user: row.end_user.0,
                server: row.server,
                tool: row.tool,
                source: Source::of(row.source_server, row.source_tool),
                created_at: row.created_at,
                request_id: row.request_id.map(Arc::from),
                key_id: row.key_id,
                trace_id: row.trace_id,
            },
            run_id: row.run_id,
            may_have_run: row.dispatched,
            is_retry_safe: row.retry_safe,
            cancel_requested: row.cancel_requested,
            caller: row.caller.0,
            toolsets: row.toolsets.iter().map(|name| name.parse()).collect::<Result<_>>()?,
            rules: row.rules,
            is_deferred: row.is_deferred,
            run_requires_approval: row.run_requires_approval,
            arguments: Arguments::of(arguments).map_err(Error::internal)?,
            was_put_up_for_approval,
            server_revision: row.server_revision,
            server_destination: row.server_target,
            operation_digest: row.operation_digest,
        }))
    }

    /// Whoever made the call, with the rights that they have now.
    pub(crate) async fn current_caller(&self, call: &WaitingCall) -> Result<Caller> {
        let caller = self.access.restore(&call.caller).await.map_err(|error| match error.code {
            Code::Unauthenticated => {
                error.with_detail("the key or token that made the call has expired or been revoked")
            }
            _ => error,
        })?;
        if !caller.has(if call.run_id.is_some() { Scope::Run } else { Scope::Call }) {
            return Err(Error::forbidden("the key or token that made the call no longer has the scope for it"));
        }
        Ok(caller)
    }

    /// The checks that need no session: the caller's rights, and the edits of the server since the call was made.
    pub(crate) async fn current_permit(&self, call: &WaitingCall) -> Result<Permit> {
        let permit = call.permit(&self.current_caller(call).await?)?;
        let Some(objection) = call.objection_to_edit(&permit) else { return Ok(permit) };
        let detail =
            format!("the server was changed after this call was made, and now {objection}; make the call again");
        Err(Error::new(Code::Conflict, detail))
    }

    /// Runs every check again. An approval that has been given is not asked for a second time.
    pub(super) async fn readmit(&self, call: &WaitingCall) -> Result<Placed> {
        self.admit_anywhere(self.current_permit(call).await?, call.proposal()).await
    }

    /// Checks against the server's current tools that the call could be sent now.
    pub(crate) async fn ensure_sendable(self: &Arc<Self>, call: &WaitingCall) -> Result<()> {
        let request = AdmitCall { call: call.proposal(), refresh_tools: true };
        self.sessions.run(self, self.current_permit(call).await?, request).await?;
        Ok(())
    }
}
