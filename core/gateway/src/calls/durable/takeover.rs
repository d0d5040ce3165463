//! Runs the durable calls that a worker has claimed: approved ones, deferred ones, and those whose worker has died.

use std::{sync::Arc, time::Duration};

use tokio::{sync::Mutex, time::sleep};
use toolway_egress::{Backoff, Reservation};

use super::{placement::Placed, store, waiting::WaitingCall};
use crate::{
    actions::{self, NewAction},
    base::{CallId, Code, Error, ExpiringMap, Expiry, NodeId, Result, TenantId},
    calls::{Admitted, CallStatus, Calls, admission::Ruling, execution::Execution},
    cluster::{Claim, Wake},
    failure::{CallError, Dispatch},
    tenants,
};

/// A call that keeps killing its workers must not get through all of them.
const MAX_ATTEMPTS: i32 = 5;
/// How often the first call in a queue asks for a slot.
const TURN_BACKOFF: Backoff = Backoff::new(Duration::from_millis(10), Duration::from_millis(500));

/// For each tenant and user, the claimed calls that wait for a slot under `concurrent_calls`. Only the first in each
/// queue asks for one.
pub(in crate::calls) struct TurnQueues(ExpiringMap<TenantAndUser, Arc<Mutex<()>>>);

type TenantAndUser = (TenantId, Option<Arc<str>>);

impl TurnQueues {
    pub(in crate::calls) fn new() -> Self {
        Self(ExpiringMap::new(10_000, Expiry::AfterUse(Duration::from_secs(3600))))
    }
}

/// What to do with a claimed call.
enum Next {
    Send(Box<Admitted>),
    /// Admission wants an approval that nobody has been asked for yet.
    AwaitApproval(Ruling),
    /// Leave it to the worker that has just admitted it, or to any.
    HandOver(Option<(NodeId, Ruling)>),
    Fail(CallError),
}

/// The facts about a claimed call that can rule out another attempt.
#[derive(Clone, Copy)]
struct History {
    may_have_run: bool,
    is_retry_safe: bool,
    cancel_requested: bool,
    attempts: i32,
}

impl History {
    fn reason_not_to_send(self) -> Option<CallError> {
        if self.cancel_requested {
            Some(self.cancelled())
        } else if self.may_have_run && !self.is_retry_safe {
            Some(CallError::interrupted())
        } else if self.attempts > MAX_ATTEMPTS {
            let detail = format!("the call was given up because {MAX_ATTEMPTS} workers stopped while they held it");
            Some(self.denied(Error::new(Code::Internal, detail)))
        } else {
            None
        }
    }

    fn cancelled(self) -> CallError {
        CallError::cancelled(if self.may_have_run { Dispatch::MaybeSent } else { Dispatch::NotSent })
    }

    /// If an earlier attempt may have run the tool, that is reported instead of why this attempt was not made.
    fn denied(self, error: Error) -> CallError {
        if self.may_have_run { CallError::interrupted() } else { CallError::not_sent(error) }
    }
}

impl Calls {
    /// After an error the row keeps its lease, and the call is claimed again when that runs out.
    pub(crate) async fn take_over(self: Arc<Self>, claim: Claim<CallId>) -> Result<()> {
        let Some(_memory) = self.wait_for_memory(&claim).await? else { return self.hand_over(claim, None).await };
        let Some(call) = self.read_waiting(&claim.tenant, &claim.id).await? else { return Ok(()) };
        let history = History {
            may_have_run: call.may_have_run,
            is_retry_safe: call.is_retry_safe,
            cancel_requested: call.cancel_requested,
            attempts: claim.attempts,
        };
        let next = match history.reason_not_to_send() {
            Some(failure) => Next::Fail(failure),
            None => self.admit_claimed(&call, &claim, history).await?,
        };
        if call.may_have_run && !matches!(next, Next::HandOver(_)) {
            let resent = matches!(next, Next::Send(_));
            let tenant = tenants::name_for_log(&self.db, &claim.tenant).await;
            tracing::warn!(tenant, call = %claim.id, resent, "took over a call whose worker had stopped");
        }

        match next {
            Next::Send(admitted) => {
                if self.mark_running(&call, &claim, &admitted.ruling).await? {
                    let execution = Execution::durable(&self, call.record, call.run_id, claim.lease);
                    execution.after_takeover(history.may_have_run).run(*admitted, true).await;
                }
            }
            Next::AwaitApproval(ruling) => self.put_up_for_approval(&call, &claim, &ruling).await?,
            Next::Fail(failure) => {
                Execution::durable(&self, call.record, call.run_id, claim.lease).finish(Err(failure)).await;
            }
            Next::HandOver(admission) => self.hand_over(claim, admission).await?,
        }
        Ok(())
    }

    /// Reserves the memory for a call's arguments before they are read. `None` means that this node began to hand its
    /// work over first.
    async fn wait_for_memory(&self, claim: &Claim<CallId>) -> Result<Option<Reservation>> {
        let bytes =
            store::arguments_length(&mut self.db.begin_step(&claim.tenant, &claim.user).await?, &claim.id).await?;
        let share = self.memory_of(&claim.tenant, &claim.user);
        let cancel = claim.lease.cancel_requested();
        Ok(tokio::select! {
            biased;
            memory = share.take(bytes.min(share.budget().limit())) => Some(memory),
            () = cancel.cancelled() => Some(share.reserve()),
            () = self.node_hands_over() => None,
        })
    }

    /// Resolves when this node stops, or as soon as it drains if another worker can take its work.
    async fn node_hands_over(&self) {
        self.lifecycle.draining.cancelled().await;
        if !self.cluster.is_handing_over() {
            self.lifecycle.halting.cancelled().await;
        }
    }

    async fn admit_claimed(&self, call: &WaitingCall, claim: &Claim<CallId>, history: History) -> Result<Next> {
        let cancel = claim.lease.cancel_requested();
        let Some(admitted) = cancel.run_until_cancelled(self.admit_in_turn(call)).await else {
            return Ok(Next::Fail(history.cancelled()));
        };
        match admitted {
            Ok(Some(placed)) if placed.ruling().needs_approval => Ok(Next::AwaitApproval(placed.ruling().clone())),
            Ok(Some(Placed::Here(admitted))) => Ok(Next::Send(admitted)),
            Ok(Some(Placed::OnWorker(worker, ruling))) => Ok(Next::HandOver(Some((worker, ruling)))),
            Ok(None) => Ok(Next::HandOver(None)),
            Err(error) if error.code == Code::Unavailable => Err(error),
            Err(error) => Ok(Next::Fail(history.denied(error))),
        }
    }

    /// A call that has been accepted is not refused over a limit on concurrency. It waits for its turn instead. `None`
    /// means that this node stopped first.
    async fn admit_in_turn(&self, call: &WaitingCall) -> Result<Option<Placed>> {
        let is_over_limit =
            |admitted: &Result<Placed>| matches!(admitted, Err(error) if error.code == Code::RateLimited);
        let admitted = self.readmit(call).await;
        if !is_over_limit(&admitted) {
            return admitted.map(Some);
        }

        let owner = (call.record.tenant.clone(), call.record.user.clone());
        let queue = self.turn_queues.0.get_or_insert_with(owner, Arc::default);
        let wait_for_turn = async {
            let _first_in_queue = queue.lock().await;
            let mut attempt = 0;
            loop {
                let admitted = self.readmit(call).await;
                if !is_over_limit(&admitted) {
                    return admitted;
                }
                sleep(TURN_BACKOFF.delay(attempt)).await;
                attempt = attempt.saturating_add(1);
            }
        };
        tokio::select! {
            admitted = wait_for_turn => admitted.map(Some),
            () = self.node_hands_over() => Ok(None),
        }
    }

    async fn hand_over(&self, claim: Claim<CallId>, admission: Option<(NodeId, Ruling)>) -> Result<()> {
        let token = claim.lease.token.clone();
        // This stops the renewals.
        drop(claim.lease);

        let mut tx = self.db.begin_step(&claim.tenant, &claim.user).await?;
        if let Some((_, ruling)) = &admission
            && store::lock(&mut tx, &claim.id).await?.as_ref() == Some(&token)
        {
            store::amend(&mut tx, &claim.id, &ruling.trail, ruling.operation_digest.as_deref()).await?;
        }
        store::hand_over(&mut tx, &claim.id, &token, admission.as_ref().map(|(worker, _)| worker)).await?;
        tx.commit().await?;
        self.cluster.wake(Wake::Work);
        Ok(())
    }

    /// Commits that the call may be sent from now on. Returns `false` if another worker has taken it over.
    async fn mark_running(&self, call: &WaitingCall, claim: &Claim<CallId>, ruling: &Ruling) -> Result<bool> {
        let mut tx = self.db.begin_step(&claim.tenant, &claim.user).await?;
        if !store::lock_own(&mut tx, &claim.id, &claim.lease).await? {
            return Ok(false);
        }
        if !call.row_has(&ruling.trail) {
            store::amend(&mut tx, &claim.id, &ruling.trail, ruling.operation_digest.as_deref()).await?;
        }
        // Nobody waits for the answers to an earlier attempt's questions.
        actions::withdraw_all(&mut tx, &claim.id).await?;
        let wakeups = self.set_status(&mut tx, &claim.id, CallStatus::Running).await?;
        self.commit_change(tx, wakeups).await?;
        Ok(true)
    }

    /// Gives the lease up. The approval puts the call back in the queue.
    async fn put_up_for_approval(&self, call: &WaitingCall, claim: &Claim<CallId>, ruling: &Ruling) -> Result<()> {
        let mut tx = self.db.begin_step(&claim.tenant, &claim.user).await?;
        if !store::lock_own(&mut tx, &claim.id, &claim.lease).await? {
            return Ok(());
        }
        let wakeups = if store::release_unsent(&mut tx, &claim.id).await? {
            store::amend(&mut tx, &claim.id, &ruling.trail, ruling.operation_digest.as_deref()).await?;
            NewAction::approval(ruling.reason.as_ref(), ruling.approval_timeout)
                .insert(&mut tx, call.record.as_waiter(call.run_id.as_ref()))
                .await?;
            self.set_status(&mut tx, &claim.id, CallStatus::RequiresAction).await?
        } else {
            self.finish(&mut tx, &claim.id, &Err(CallError::cancelled(Dispatch::NotSent))).await?
        };
        self.commit_change(tx, wakeups).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const UNSENT: History = History { may_have_run: false, is_retry_safe: false, cancel_requested: false, attempts: 1 };
    const MAYBE_SENT: History = History { may_have_run: true, ..UNSENT };

    fn refusal(history: History) -> Option<(Code, Dispatch)> {
        history.reason_not_to_send().map(|failure| (failure.error.code, failure.dispatch))
    }

    #[test]
    fn a_call_that_was_never_sent_is_sent() {
        assert_eq!(refusal(UNSENT), None);
    }

    #[test]
    fn a_call_that_may_have_run_is_sent_again_only_if_it_is_retry_safe() {
        assert_eq!(refusal(MAYBE_SENT), Some((Code::OutcomeUnknown, Dispatch::MaybeSent)));
        assert_eq!(refusal(History { is_retry_safe: true, ..MAYBE_SENT }), None);
    }

    #[test]
    fn a_cancelled_call_says_whether_it_may_have_run() {
        let cancelled = |history| refusal(History { cancel_requested: true, ..history });
        assert_eq!(cancelled(UNSENT), Some((Code::Cancelled, Dispatch::NotSent)));
        assert_eq!(cancelled(MAYBE_SENT), Some((Code::Cancelled, Dispatch::MaybeSent)));
    }

    #[test]
    fn a_call_is_given_up_after_its_last_attempt() {
        assert_eq!(refusal(History { attempts: MAX_ATTEMPTS, ..UNSENT }), None);
        assert_eq!(
            refusal(History { attempts: MAX_ATTEMPTS + 1, ..UNSENT }),
            Some((Code::Internal, Dispatch::NotSent))
        );
    }

    #[test]
    fn a_later_denial_does_not_hide_that_the_tool_may_have_run() {
        let failure = MAYBE_SENT.denied(Error::not_found("server", "crm"));
        assert_eq!((failure.error.code, failure.dispatch), (Code::OutcomeUnknown, Dispatch::MaybeSent));
    }
}
