//! The changes to a durable call's status, and who is told of them. The caller of each must have locked the call.

use std::sync::Arc;

use super::store::{self, Ending};
use crate::{
    actions::{self, ActionKind, NewAction, Waiter},
    base::{CallId, LeaseToken, Result, RunId, TenantId},
    calls::{CallStatus, Calls, Outcome, record::CallRecord, updates::Update},
    cluster::{Lease, Wake},
    failure::{CallError, Dispatch},
    store::Tx,
};

/// How many logins one call may wait for, before it fails.
const MAX_LOGINS: i64 = 3;

/// Who has to be woken once a transaction has committed.
#[must_use]
pub(crate) struct Wakeups {
    call: Option<CallId>,
    run: Option<RunId>,
    /// Whether the call or its run now waits in the queue.
    workers: bool,
}

/// What a worker has recorded at the end of its attempt.
enum Recorded {
    Ended(Wakeups),
    WaitsForLogin,
    /// Another worker has taken the call over.
    Nothing,
}

impl Calls {
    /// Records in `tx` that something which a run waits for has changed.
    pub(crate) async fn touch_run(&self, tx: &mut Tx, run: Option<RunId>) -> Result<Wakeups> {
        let is_queued = match &run {
            Some(run) => (self.wake_run)(tx, run).await?,
            None => false,
        };
        Ok(Wakeups { call: None, run, workers: is_queued })
    }

    pub(crate) async fn commit_change(&self, tx: Tx, wakeups: Wakeups) -> Result<()> {
        tx.commit().await?;
        if let Some(call) = &wakeups.call {
            self.cluster.wake(Wake::Call(call.clone()));
        }
        self.wake_run_and_workers(wakeups);
        Ok(())
    }

    fn wake_run_and_workers(&self, wakeups: Wakeups) {
        if let Some(run) = wakeups.run {
            self.cluster.wake(Wake::Run(run));
        }
        if wakeups.workers {
            self.cluster.wake(Wake::Work);
        }
    }

    /// Sets a status that is not final. A call that has ended stays as it is.
    pub(in crate::calls) async fn set_status(&self, tx: &mut Tx, id: &CallId, status: CallStatus) -> Result<Wakeups> {
        let run = store::set_status(tx, id, status).await?;
        let of_run = self.touch_run(tx, run).await?;
        Ok(Wakeups { call: Some(id.clone()), workers: of_run.workers || status == CallStatus::Pending, ..of_run })
    }

    /// Lets a call go on after one of its actions has been settled. `lease` is the one in the call's row.
    pub(crate) async fn resume(&self, tx: &mut Tx, id: &CallId, lease: Option<&LeaseToken>) -> Result<Wakeups> {
        let status = if actions::any_pending(tx, id).await? {
            CallStatus::RequiresAction
        } else if lease.is_some() {
            CallStatus::Running
        } else {
            CallStatus::Pending
        };
        self.set_status(tx, id, status).await
    }

    /// Ends a call and cancels its pending actions. A call that has ended stays as it is.
    pub(crate) async fn finish(&self, tx: &mut Tx, id: &CallId, outcome: &Outcome) -> Result<Wakeups> {
        let ended = store::finish(tx, &[Ending { id, outcome, lease: None }]).await?.pop();
        if ended.is_none() {
            store::ensure_ended(tx, id, CallStatus::of(outcome)).await?;
        }
        let run = ended.and_then(|row| row.run_id);
        actions::withdraw_all(tx, id).await?;
        Ok(Wakeups { call: Some(id.clone()), ..self.touch_run(tx, run).await? })
    }

    /// Records how this worker's attempt ended. It waits out an outage of the database, so that the result is not lost.
    pub(in crate::calls) async fn record_end(
        self: &Arc<Self>,
        call: &CallRecord,
        run: Option<&RunId>,
        lease: &Lease,
        outcome: Outcome,
    ) {
        let needs_login = outcome.as_ref().is_err_and(|failure| failure.error.login.is_some());
        let recorded = if !needs_login && let Some(wakeups) = self.finish_in_group(call, lease, &outcome).await {
            Ok(Recorded::Ended(wakeups))
        } else {
            Box::pin(self.lifecycle.retry_during_outage(|| self.try_record_end(call, run, lease, &outcome))).await
        };
        match recorded {
            Ok(Recorded::Ended(wakeups)) => {
                // Followers on this node get the outcome itself, which spares them a query.
                self.publish(&call.id, Update::Ended(outcome));
                self.cluster.bus.announce(&Wake::Call(call.id.clone()));
                self.wake_run_and_workers(wakeups);
            }
            Ok(Recorded::WaitsForLogin | Recorded::Nothing) | Err(_) => self.cluster.wake(Wake::Call(call.id.clone())),
        }
    }

    async fn try_record_end(
        &self,
        call: &CallRecord,
        run: Option<&RunId>,
        lease: &Lease,
        outcome: &Outcome,
    ) -> Result<Recorded> {
        let id = &call.id;
        let mut tx = self.db.begin_step(&call.tenant, call.user_column()).await?;
        if !store::lock_own(&mut tx, id, lease).await? {
            return Ok(Recorded::Nothing);
        }

        // Only a run's call waits for a login. Any other call has a caller who can be told.
        if let Err(failure) = outcome
            && let Some(login) = &failure.error.login
            && run.is_some()
            && !failure.may_have_been_sent()
            && actions::count(&mut tx, id, ActionKind::Authorization).await? < MAX_LOGINS
            && store::release_unsent(&mut tx, id).await?
        {
            actions::withdraw_all(&mut tx, id).await?;
            NewAction::login(login).insert(&mut tx, Waiter { server: call.target().0, ..call.as_waiter(run) }).await?;
            let wakeups = self.set_status(&mut tx, id, CallStatus::RequiresAction).await?;
            self.commit_change(tx, wakeups).await?;
            return Ok(Recorded::WaitsForLogin);
        }

        let wakeups = self.finish(&mut tx, id, outcome).await?;
        tx.commit().await?;
        Ok(Recorded::Ended(wakeups))
    }

    /// Ends a durable call that no worker holds, or tells the worker that holds it to cancel it.
    pub(crate) async fn request_cancel(&self, tenant: &TenantId, id: &CallId) -> Result<()> {
        let mut tx = self.db.begin_for(tenant).await?;
        let Some(token) = store::lock(&mut tx, id).await? else {
            let wakeups = self.finish(&mut tx, id, &Err(CallError::cancelled(Dispatch::NotSent))).await?;
            return self.commit_change(tx, wakeups).await;
        };
        store::request_cancel(&mut tx, id).await?;
        tx.commit().await?;
        self.cluster.wake(Wake::Cancel(token));
        Ok(())
    }
}
