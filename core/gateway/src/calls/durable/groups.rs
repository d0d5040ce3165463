//! Commits the rows of concurrent calls together, and later their outcomes.
//!
//! A call is sent only after its group has committed. If a group fails before its commit, each member is stored on its
//! own, so that one call's lock or error is not another's.

use std::sync::Arc;

use futures_util::{FutureExt, future::BoxFuture};
use tokio::sync::oneshot;

use super::{
    NewDurableCall, Wakeups,
    store::{self, Ending},
};
use crate::{
    base::{CallId, Code, Error, LeaseToken, Result, Tasks},
    calls::{Calls, Outcome, keyed::key_in_use, record::CallRecord},
    cluster::Lease,
    failure::CallError,
    store::GroupCommit,
};

pub(in crate::calls) struct Groups {
    new_calls: GroupCommit<WaitingCall>,
    outcomes: GroupCommit<WaitingOutcome>,
}

type WaitingCall = (NewDurableCall, oneshot::Sender<Result<(), CallError>>);

struct WaitingOutcome {
    call: CallRecord,
    lease: LeaseToken,
    outcome: Outcome,
    /// It is dropped unless the outcome has been stored.
    stored: oneshot::Sender<Wakeups>,
}

impl Groups {
    pub(in crate::calls) fn new(tasks: &Tasks) -> Self {
        Self { new_calls: GroupCommit::new(tasks.clone()), outcomes: GroupCommit::new(tasks.clone()) }
    }
}

impl Calls {
    /// The work goes on if the caller leaves. Otherwise it could leave a row that nobody sends.
    pub(in crate::calls) async fn commit_and_launch(
        self: &Arc<Self>,
        mut call: NewDurableCall,
    ) -> Result<(), CallError> {
        let record = &call.record;
        self.limiter.ensure_room_for_lease(&record.tenant, record.user_column()).map_err(CallError::not_sent)?;
        let owner = (record.tenant.clone(), record.user.clone());
        self.draft_lease(&mut call);

        let bytes = call.arguments().map_or(0, |arguments| arguments.as_bytes().len());
        let (reply, replied) = oneshot::channel();
        let calls = self.clone();
        self.groups.new_calls.add(owner, (call, reply), bytes, move |group| calls.clone().commit_new_calls(group));
        replied.await.map_err(|panic| CallError::maybe_sent(Error::internal(panic)))?
    }

    fn commit_new_calls(self: Arc<Self>, group: Vec<WaitingCall>) -> BoxFuture<'static, ()> {
        async move {
            let (mut calls, replies): (Vec<_>, Vec<_>) = group.into_iter().unzip();
            let caller = &calls[0].caller;
            let is_alone = calls.len() == 1;
            let begun = if is_alone { self.db.begin(caller).await } else { self.db.begin_for_group(caller).await };
            let mut tx = match begun {
                Ok(tx) => tx,
                Err(error) => return fail_all(replies, &CallError::not_sent(error)),
            };

            let inserted = match self.insert(&mut tx, &mut calls).await {
                Ok(inserted) => inserted,
                Err(error) if is_alone => return fail_all(replies, &CallError::not_sent(error)),
                Err(_) => {
                    for member in calls.into_iter().zip(replies) {
                        self.lifecycle.tasks.spawn(self.clone().commit_new_calls(vec![member]));
                    }
                    return;
                }
            };
            if !inserted.is_empty() && tx.commit().await.is_err() {
                // Also for a call that was not inserted: the holder of its key may be in this very group.
                return fail_all(replies, &unconfirmed());
            }

            for (call, reply) in calls.into_iter().zip(replies) {
                if inserted.contains(&call.record.id) {
                    self.launch(call);
                    let _ = reply.send(Ok(()));
                } else {
                    let _ = reply.send(Err(key_in_use()));
                }
            }
        }
        .boxed()
    }

    /// Stores the outcome of a call that is `running` under this lease. Returns `None` if it is not, or if the group has
    /// failed.
    pub(super) async fn finish_in_group(
        self: &Arc<Self>,
        call: &CallRecord,
        lease: &Lease,
        outcome: &Outcome,
    ) -> Option<Wakeups> {
        let bytes = match outcome {
            Ok(answer) => answer.result.as_bytes().len(),
            Err(failure) => failure.error.upstream.as_ref().map_or(0, |error| error.as_bytes().len()),
        };
        let (stored, is_stored) = oneshot::channel();
        let waiting =
            WaitingOutcome { call: call.clone(), lease: lease.token.clone(), outcome: outcome.clone(), stored };
        let calls = self.clone();
        let commit = move |group| calls.clone().commit_outcomes(group).map(drop);
        self.groups.outcomes.add((call.tenant.clone(), call.user.clone()), waiting, bytes, commit);
        is_stored.await.ok()
    }

    async fn commit_outcomes(self: Arc<Self>, mut group: Vec<WaitingOutcome>) -> Result<()> {
        let first = &group[0].call;
        let mut tx = self.db.begin_step_for_group(&first.tenant, first.user_column()).await?;
        let endings = group.iter().map(|it| Ending { id: &it.call.id, outcome: &it.outcome, lease: Some(&it.lease) });
        let mut ended = store::finish(&mut tx, &endings.collect::<Vec<_>>()).await?;

        // Two workers lock the same runs in the same order.
        ended.sort_by(|a, b| a.run_id.cmp(&b.run_id));
        let mut all_wakeups: Vec<(CallId, Wakeups)> = Vec::new();
        for row in ended {
            all_wakeups.push((row.id, self.touch_run(&mut tx, row.run_id).await?));
        }
        tx.commit().await?;

        for (id, wakeups) in all_wakeups {
            if let Some(place) = group.iter().position(|waiting| waiting.call.id == id) {
                let _ = group.swap_remove(place).stored.send(wakeups);
            }
        }
        Ok(())
    }
}

fn fail_all(replies: Vec<oneshot::Sender<Result<(), CallError>>>, failure: &CallError) {
    for reply in replies {
        let _ = reply.send(Err(failure.clone()));
    }
}

/// If the commit did happen, some worker finds the call's row and acts on it.
fn unconfirmed() -> CallError {
    let detail = "the database did not confirm that the call is stored, so it may still run; GET /v1/calls/{id} tells";
    CallError::maybe_sent(Error::new(Code::OutcomeUnknown, detail))
}
