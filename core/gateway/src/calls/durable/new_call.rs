//! A durable call, from its admission to the commit that allows it to be sent.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use toolway_mcp::RawJson;

use super::store::{self, NewRow};
use crate::{
    access::{Caller, Permit},
    actions::NewAction,
    base::{CallId, Error, NodeId, Result, RunId},
    calls::{
        Admitted, Answer, Call, CallStatus, Calls, ProposedCall,
        admission::{Ruling, is_governed, settings_want_approval},
        execution::Execution,
        keyed::request_digest,
        record::CallRecord,
        start::Started,
        updates::{Subscription, Updates},
    },
    cluster::{Lease, Wake},
    failure::{CallError, Dispatch},
    store::Tx,
};

/// What happens to a call once its row is committed.
enum Plan {
    /// This node sends it.
    Send(Box<Admitted>),
    AwaitApproval,
    /// The caller runs the function, and supplies its result.
    AwaitResult,
    /// A worker claims it from the queue.
    Queue,
    /// Nothing happens. A run also stores the calls that were denied, and those that it answered itself.
    Finished(Result<RawJson, CallError>),
}

pub(crate) struct NewDurableCall {
    pub(super) record: CallRecord,
    pub(super) caller: Caller,
    /// The arguments as they were requested. Those in the ruling take their place.
    requested: Option<RawJson>,
    ruling: Ruling,
    /// `None` for a call that goes to no server.
    permit: Option<Permit>,
    /// Set for a call that has yet to be admitted for the first time.
    is_deferred: bool,
    run_requires_approval: bool,
    plan: Plan,
    /// The worker that holds the call's session, if that is another node.
    worker: Option<NodeId>,
    deferred_by: Option<Error>,
    run_id: Option<RunId>,
    idempotency_key: Option<String>,
    request_digest: Option<String>,
    wants_logs: bool,
    /// Set when a call that this node will send is inserted.
    lease: Option<Lease>,
}

impl NewDurableCall {
    fn new(caller: &Caller, record: CallRecord, requested: Option<RawJson>, plan: Plan) -> Self {
        Self {
            record,
            caller: caller.clone(),
            requested,
            ruling: Ruling::default(),
            permit: None,
            is_deferred: false,
            run_requires_approval: false,
            request_digest: None,
            plan,
            worker: None,
            deferred_by: None,
            run_id: None,
            idempotency_key: None,
            wants_logs: false,
            lease: None,
        }
    }

    /// A call that this node will not send. It waits for its approval, or in the queue.
    pub(super) fn waiting(permit: &Permit, call: &ProposedCall, ruling: Ruling, worker: Option<NodeId>) -> Self {
        call.send_state.mark_stored();
        let record = CallRecord::of(call.id.clone(), permit, &call.tool);
        let plan = if ruling.needs_approval { Plan::AwaitApproval } else { Plan::Queue };
        let requested = Some(call.arguments.as_json().clone());
        Self { ruling, permit: Some(permit.clone()), worker, ..Self::new(permit.caller(), record, requested, plan) }
    }

    fn admitted(admitted: &Admitted) -> Self {
        Self::waiting(&admitted.permit, &admitted.call, admitted.ruling.clone(), None)
    }

    pub(in crate::calls) fn ready_to_send(admitted: Admitted) -> Self {
        let queued = Self::admitted(&admitted);
        Self { plan: Plan::Send(Box::new(admitted)), ..queued }
    }

    pub(in crate::calls) fn awaiting_approval(admitted: &Admitted) -> Self {
        Self { plan: Plan::AwaitApproval, ..Self::admitted(admitted) }
    }

    /// A call that could not be admitted yet. The worker that claims it admits it.
    pub(in crate::calls) fn deferred(permit: &Permit, call: &ProposedCall) -> Self {
        let needs_approval = !is_governed(permit, call) && settings_want_approval(permit, call);
        let approval_timeout = permit.server().settings.action_timeout();
        Self {
            is_deferred: !needs_approval,
            run_requires_approval: call.checks.require_approval,
            ..Self::waiting(permit, call, Ruling { needs_approval, approval_timeout, ..Ruling::default() }, None)
        }
    }

    pub(super) fn denied(permit: &Permit, call: &ProposedCall, error: Error) -> Self {
        let ruling = Ruling { trail: error.trail.clone(), ..Ruling::default() };
        Self { plan: Plan::Finished(Err(CallError::not_sent(error))), ..Self::waiting(permit, call, ruling, None) }
    }

    /// A model's call that goes to no server, because its run has answered or refused it.
    pub(crate) fn finished(
        id: CallId,
        caller: &Caller,
        server: &str,
        tool: &str,
        arguments: Option<RawJson>,
        outcome: Result<RawJson>,
    ) -> Self {
        let record = CallRecord::new(id, caller, server, tool);
        Self::new(caller, record, arguments, Plan::Finished(outcome.map_err(CallError::not_sent)))
    }

    /// A model's call of one of the caller's own functions.
    pub(crate) fn of_function(id: CallId, caller: &Caller, name: &str, arguments: RawJson) -> Self {
        Self::new(caller, CallRecord::new(id, caller, "", name), Some(arguments), Plan::AwaitResult)
    }

    pub(in crate::calls) fn with_key(self, idempotency_key: Option<String>) -> Self {
        let requested = idempotency_key.as_ref().and(self.requested.as_ref());
        let request_digest = requested.map(|arguments| request_digest(&self.caller, arguments));
        Self { idempotency_key, request_digest, ..self }
    }

    /// Asks the server for its log messages too.
    pub(in crate::calls) fn with_logs(self, wants_logs: bool) -> Self {
        Self { wants_logs, ..self }
    }

    pub(super) fn because_of(self, error: Error) -> Self {
        Self { deferred_by: Some(error), ..self }
    }

    /// What kept the call from being admitted, if it has to wait for a login, for its turn or for a worker.
    pub(crate) fn deferred_by(&self) -> Option<&Error> {
        self.deferred_by.as_ref()
    }

    pub(crate) fn set_run(&mut self, run_id: RunId) {
        self.run_id = Some(run_id);
    }

    /// Stores the call as failed, instead of sending it.
    pub(crate) fn refuse(&mut self, error: Error) {
        self.plan = Plan::Finished(Err(CallError::not_sent(error)));
    }

    /// Stores the call as cancelled, instead of sending it.
    pub(crate) fn cancel(&mut self) {
        self.plan = Plan::Finished(Err(CallError::cancelled(Dispatch::NotSent)));
    }

    fn status(&self) -> CallStatus {
        match self.plan {
            Plan::Send(_) => CallStatus::Running,
            Plan::AwaitApproval | Plan::AwaitResult => CallStatus::RequiresAction,
            Plan::Queue | Plan::Finished(_) => CallStatus::Pending,
        }
    }

    pub(super) fn arguments(&self) -> Option<&RawJson> {
        self.ruling.trail.arguments.as_ref().or(self.requested.as_ref())
    }

    /// Whether this node sends the call as soon as it is committed.
    pub(crate) fn is_sent_at_once(&self) -> bool {
        self.status() == CallStatus::Running
    }

    /// The call as it is about to be inserted.
    pub(crate) fn preview(&self) -> Call {
        Call {
            arguments: self.arguments().cloned(),
            rules: self.ruling.trail.rules.clone(),
            run_id: self.run_id.clone(),
            ..self.record.to_call(self.status())
        }
    }

    fn row<'a>(&'a self, status: CallStatus, worker: Option<&'a NodeId>) -> NewRow<'a> {
        NewRow {
            record: &self.record,
            caller: &self.caller,
            status,
            arguments: self.arguments(),
            permit: self.permit.as_ref(),
            rules: &self.ruling.trail.rules,
            is_deferred: self.is_deferred,
            run_requires_approval: self.run_requires_approval,
            request_digest: self.request_digest.as_deref(),
            operation_digest: self.ruling.operation_digest.as_deref(),
            run_id: self.run_id.as_ref(),
            idempotency_key: self.idempotency_key.as_deref(),
            lease: self.lease.as_ref(),
            worker,
        }
    }

    /// Inserts the row of a call that has been sent without one, and returns its lease.
    pub(in crate::calls) async fn insert_in_flight(calls: &Calls, tx: &mut Tx, admitted: &Admitted) -> Result<Lease> {
        let call = Self::admitted(admitted);
        let lease = calls.cluster.leases.draft(&call.record.tenant, call.record.user_column());
        store::insert(tx, &[NewRow { lease: Some(&lease), ..call.row(CallStatus::Running, None) }]).await?;
        Ok(lease)
    }
}

impl Calls {
    /// Inserts the calls' rows, with the approvals that they need. Returns the ids of those that were inserted: the others
    /// have an idempotency key that another call holds. Call [`Calls::launch`] after the commit.
    pub(crate) async fn insert(&self, tx: &mut Tx, calls: &mut [NewDurableCall]) -> Result<Vec<CallId>> {
        if calls.is_empty() {
            return Ok(Vec::new());
        }
        for call in &mut *calls {
            self.draft_lease(call);
        }
        // A waiting call is reserved for the worker that holds its session.
        let this_worker = (self.cluster.takes_work() && !self.cluster.is_standalone()).then(|| self.cluster.node_id());
        let rows = calls.iter().map(|call| {
            let default_worker = if call.lease.is_none() { this_worker } else { None };
            call.row(call.status(), call.worker.as_ref().or(default_worker))
        });
        let inserted = store::insert(tx, &rows.collect::<Vec<_>>()).await?;

        for call in calls.iter().filter(|call| inserted.contains(&call.record.id)) {
            self.insert_what_follows(tx, call).await?;
        }
        Ok(inserted)
    }

    /// A call that this node will send gets a new lease for each attempt to insert it.
    pub(super) fn draft_lease(&self, call: &mut NewDurableCall) {
        call.lease = (call.status() == CallStatus::Running)
            .then(|| self.cluster.leases.draft(&call.record.tenant, call.record.user_column()));
    }

    /// Stores the action or the outcome of a call whose row has just been inserted.
    async fn insert_what_follows(&self, tx: &mut Tx, call: &NewDurableCall) -> Result<()> {
        match &call.plan {
            Plan::AwaitApproval => {
                let approval = NewAction::approval(call.ruling.reason.as_ref(), call.ruling.approval_timeout);
                approval.insert(tx, call.record.as_waiter(call.run_id.as_ref())).await?;
            }
            Plan::AwaitResult => {
                NewAction::function().insert(tx, call.record.as_waiter(call.run_id.as_ref())).await?;
            }
            Plan::Finished(result) => {
                let outcome = result.clone().map(|result| Answer::new(call.record.id.clone(), result, false));
                // Nobody has to be told: only a run stores a finished call, and it is the one that is writing.
                let _ = self.finish(tx, &call.record.id, &outcome).await?;
            }
            _ => {}
        }
        Ok(())
    }

    /// Makes a run's call fail if this node would send it, and has no room for its lease. It must not wait, because its
    /// run holds a lease too: a user whose runs had filled the share would wait for ever.
    pub(crate) fn refuse_without_room(&self, call: &mut NewDurableCall) {
        if call.status() == CallStatus::Running
            && let Err(error) = self.limiter.ensure_room_for_lease(&call.record.tenant, call.record.user_column())
        {
            call.refuse(error);
        }
        // The lease counts against the room of the turn's next call.
        self.draft_lease(call);
    }

    /// Sends the call, or wakes the workers for it. Its row must have been committed.
    pub(crate) fn launch(self: &Arc<Self>, call: NewDurableCall) {
        match (call.plan, call.lease) {
            (Plan::Send(admitted), Some(lease)) => {
                lease.start_renewing();
                Execution::durable(self, call.record, call.run_id, lease).spawn(*admitted, call.wants_logs);
            }
            (Plan::Queue, _) => self.cluster.wake(Wake::Work),
            _ => {}
        }
    }

    /// Commits and launches a call that is not part of a run, and subscribes to it.
    pub(in crate::calls) fn store_and_launch(self: &Arc<Self>, call: NewDurableCall) -> BoxFuture<'_, Started> {
        Box::pin(async move {
            let mut subscription = Subscription::new(self, &call.caller, &call.record.id);
            subscription.poll_row();
            subscription.checks_row_first = call.status() == CallStatus::RequiresAction;
            match self.commit_and_launch(call).await {
                Ok(()) => Started::Running(Updates::Local(subscription)),
                Err(failure) => Started::Finished(Err(failure)),
            }
        })
    }
}
