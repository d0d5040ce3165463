//! A call that runs as a task of its own. The task reports progress, turns the server's questions into actions, and
//! records how the call ended.

use std::{sync::Arc, time::Duration};

use tokio::{sync::mpsc, task::JoinSet, time::sleep};
use tokio_util::sync::CancellationToken;
use toolway_egress::{Reservation, SentFlag};
use toolway_mcp::{CallOptions, Event, Notice, Question, RawJson};

use super::{
    Admitted, CallProgress, CallStatus, Calls, NewDurableCall, Outcome, durable,
    log::LogEntry,
    record::CallRecord,
    start::Started,
    updates::{Subscription, Update, Updates},
};
use crate::{
    actions::{NewAction, Waiter},
    base::{ActionId, Code, Result, RunId},
    cluster::Lease,
    failure::{CallError, Dispatch},
};

const EVENT_CAPACITY: usize = 256;
/// While a question waits, its request stays open at the server and its session stays open here.
const MAX_QUESTION_TIME: Duration = Duration::from_secs(600);
const LEASE_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// A call that runs as a task and has no row.
#[derive(Clone)]
pub(super) struct UnstoredCall {
    pub(super) record: CallRecord,
    pub(super) cancel: CancellationToken,
}

/// Where a call's end is recorded.
enum Storage {
    /// In the call log. The call gets a row only if its server asks a question.
    Log(Box<LogEntry>),
    /// In the call's row, for as long as this lease holds it.
    Row(Lease),
}

pub(super) struct Execution {
    calls: Arc<Calls>,
    record: CallRecord,
    run_id: Option<RunId>,
    storage: Storage,
    cancel: CancellationToken,
    /// Whether a worker that held the call before may have sent it.
    may_have_run: bool,
}

impl Calls {
    /// Sends a call that needs no row yet, but whose events someone follows. It is cancelled if that follower leaves.
    pub(super) fn spawn_unstored(self: &Arc<Self>, admitted: Admitted, wants_logs: bool) -> Started {
        let caller = admitted.permit.caller();
        let record = admitted.record();
        let mut log_entry = match self.log.begin(record.clone(), caller, &admitted.arguments) {
            Ok(entry) => entry,
            Err(error) => return Started::Finished(Err(CallError::not_sent(error))),
        };

        log_entry.may_be_logged_twice = true;

        let cancel = CancellationToken::new();
        let mut subscription = Subscription::new(self, caller, &record.id);
        subscription.cancel_on_drop = Some(cancel.clone().drop_guard());
        self.unstored.lock().insert(record.id.clone(), UnstoredCall { record: record.clone(), cancel: cancel.clone() });

        let execution = Execution {
            calls: self.clone(),
            record,
            run_id: None,
            storage: Storage::Log(Box::new(log_entry)),
            cancel,
            may_have_run: false,
        };
        execution.spawn(admitted, wants_logs);
        Started::Running(Updates::Local(subscription))
    }
}

impl Admitted {
    pub(super) fn record(&self) -> CallRecord {
        CallRecord::of(self.call.id.clone(), &self.permit, &self.call.tool)
    }
}

impl Execution {
    pub(super) fn durable(calls: &Arc<Calls>, record: CallRecord, run_id: Option<RunId>, lease: Lease) -> Self {
        Self {
            calls: calls.clone(),
            record,
            run_id,
            cancel: lease.cancel_requested(),
            storage: Storage::Row(lease),
            may_have_run: false,
        }
    }

    pub(super) fn after_takeover(self, may_have_run: bool) -> Self {
        Self { may_have_run, ..self }
    }

    /// Runs a call that came with a request. The task can outlast that request, so it counts the arguments itself.
    pub(super) fn spawn(self, admitted: Admitted, wants_logs: bool) {
        let memory = self.count_memory(admitted.arguments.as_json());
        self.calls.clone().lifecycle.tasks.spawn(async move {
            self.run(admitted, wants_logs).await;
            drop(memory);
        });
    }

    fn count_memory(&self, payload: &RawJson) -> Reservation {
        let memory = self.calls.memory_of(&self.record.tenant, self.record.user_column()).reserve();
        memory.force(payload.as_bytes().len());
        memory
    }

    pub(super) async fn run(mut self, admitted: Admitted, wants_logs: bool) {
        if !self.holds_lease().await {
            return;
        }
        let outcome = if self.cancel.is_cancelled() {
            Some(admitted.cancelled(Dispatch::NotSent))
        } else {
            self.send(&admitted, wants_logs).await
        };

        let can_be_resent = matches!(self.storage, Storage::Row(_)) && admitted.is_retry_safe();
        // This frees the session and the call's slot before the database is written.
        drop(admitted);
        match outcome {
            Some(Err(failure)) if self.may_have_run => self.finish(Err(after_earlier_attempt(failure))).await,
            Some(outcome) => self.finish(outcome).await,
            // Another worker sends it again when the lease runs out.
            None if can_be_resent => {}
            None => self.finish(Err(CallError::interrupted())).await,
        }
    }

    /// The node may have stalled since the commit, and another may have taken the call over. If the lease looks
    /// expired, this waits until the next renewal shows which it is.
    async fn holds_lease(&self) -> bool {
        let Storage::Row(lease) = &self.storage else { return true };
        while !lease.is_live() {
            if lease.lost().is_cancelled() || self.calls.lifecycle.is_halting() {
                return false;
            }
            sleep(LEASE_POLL_INTERVAL).await;
        }
        true
    }

    /// Returns `None` if the node halts first.
    async fn send(&mut self, admitted: &Admitted, wants_logs: bool) -> Option<Outcome> {
        let calls = self.calls.clone();
        let (sender, mut events) = mpsc::channel(EVENT_CAPACITY);
        let mut options = CallOptions::default();
        options.events = Some(sender);
        options.logs = wants_logs;
        let sent = options.sent.insert(SentFlag::default()).clone();

        let mut sending = Box::pin(admitted.send(options));
        let mut open_questions = JoinSet::new();
        loop {
            let mut batch = Vec::new();
            let outcome = tokio::select! {
                biased;
                () = self.cancel.cancelled() => {
                    // The request can still leave until its future has been dropped.
                    drop(sending);
                    let dispatch = if sent.is_set() { Dispatch::MaybeSent } else { Dispatch::NotSent };
                    return Some(admitted.cancelled(dispatch));
                }
                () = calls.lifecycle.halting.cancelled() => return None,
                outcome = &mut sending => Some(outcome),
                Some(event) = events.recv() => {
                    batch.push(event);
                    None
                }
            };

            // The questions of one round arrive together, and become actions in one transaction.
            batch.extend(std::iter::from_fn(|| events.try_recv().ok()).take(EVENT_CAPACITY));
            let mut questions = Vec::new();
            for event in batch {
                match event {
                    Event::Notice(notice) => self.report(&notice),
                    Event::Question(question) => questions.push(question),
                    _ => {}
                }
            }
            if outcome.is_some() {
                return outcome;
            }
            if questions.is_empty() {
                continue;
            }

            // If the actions cannot be stored, the questions are dropped, which declines them.
            let actions = self.open_actions(admitted, &questions).await.unwrap_or_default();
            for (action, question) in actions.into_iter().zip(questions) {
                let updates = Subscription::new(&calls, admitted.permit.caller(), &self.record.id);
                open_questions.spawn(calls.clone().relay_answer(self.record.clone(), action, question, updates));
            }
        }
    }

    fn report(&self, notice: &Notice) {
        // The progress token is Toolway's own, and means nothing to the caller.
        let params = notice.params.with("progressToken", None);
        if notice.method != Notice::PROGRESS {
            return self.calls.publish(&self.record.id, Update::Log(params));
        }
        if let Some(run) = &self.run_id {
            let progress = CallProgress { run: run.clone(), call: self.record.id.clone(), params: params.clone() };
            self.calls.progress.publish(progress);
        }
        self.calls.publish(&self.record.id, Update::Progress(params));
    }

    /// Stores an action for each question, and returns their ids. From here on the call is durable. It stores none if
    /// another node has taken the call over.
    async fn open_actions(&mut self, admitted: &Admitted, questions: &[Question]) -> Result<Vec<ActionId>> {
        let calls = &self.calls;
        let id = &self.record.id;
        let mut tx = calls.db.begin_step(&self.record.tenant, self.record.user_column()).await?;
        let new_lease = match &self.storage {
            Storage::Row(lease) if durable::lock_own(&mut tx, id, lease).await? => None,
            Storage::Row(_) => return Ok(Vec::new()),
            Storage::Log(_) => Some(NewDurableCall::insert_in_flight(calls, &mut tx, admitted).await?),
        };

        let timeout = admitted.permit.server().settings.action_timeout().min(MAX_QUESTION_TIME);
        let mut action_ids = Vec::new();
        for question in questions {
            let request =
                [("method", RawJson::of(&question.feature().method())), ("params", question.params().clone())];
            let action = NewAction::question(request.into_iter().collect(), timeout);
            action_ids.push(action.insert(&mut tx, self.record.as_waiter(self.run_id.as_ref())).await?);
        }
        let change = calls.set_status(&mut tx, id, CallStatus::RequiresAction).await?;
        calls.commit_change(tx, change).await?;

        if let Some(lease) = new_lease {
            lease.start_renewing();
            calls.unstored.lock().remove(id);
            self.cancel = lease.cancel_requested();
            self.storage = Storage::Row(lease);
        }
        Ok(action_ids)
    }

    pub(super) async fn finish(self, outcome: Outcome) {
        let id = &self.record.id;
        let outcome = outcome.map_err(|failure| failure.for_call(id));
        match &self.storage {
            Storage::Log(entry) => {
                self.calls.log.record(entry, &outcome);
                self.calls.unstored.lock().remove(id);
                self.calls.publish(id, Update::Ended(outcome));
            }
            Storage::Row(lease) => {
                // During an outage of the database, the result can wait here for a long time.
                let _memory = outcome.as_ref().ok().map(|answer| self.count_memory(&answer.result));
                self.calls.record_end(&self.record, self.run_id.as_ref(), lease, outcome).await;
            }
        }
    }
}

/// The failure to report when an earlier attempt may have run the tool, even if this one was not sent.
fn after_earlier_attempt(failure: CallError) -> CallError {
    match failure.error.code {
        _ if failure.may_have_been_sent() => failure,
        Code::Cancelled => CallError::cancelled(Dispatch::MaybeSent),
        _ => CallError::interrupted(),
    }
}

impl CallRecord {
    pub(super) fn as_waiter<'a>(&'a self, run: Option<&'a RunId>) -> Waiter<'a> {
        Waiter { tenant: &self.tenant, user: self.user_column(), server: &self.server, call: Some(&self.id), run }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::Error;

    #[test]
    fn an_unsent_attempt_does_not_hide_an_earlier_one_that_may_have_run() {
        for (code, reported) in [(Code::Timeout, Code::OutcomeUnknown), (Code::Cancelled, Code::Cancelled)] {
            let failure = after_earlier_attempt(CallError::not_sent(Error::new(code, "")));
            assert_eq!((failure.error.code, failure.dispatch), (reported, Dispatch::MaybeSent));
        }
    }
}
