//! Starts a turn's calls, and records what happens to them and to the run's actions.

use futures_util::FutureExt;
use toolway_llm::ToolCall;

use super::{Executor, Exit};
use crate::{
    actions::{self, Action, ActionStatus},
    base::{Error, Result},
    calls::{self, Call, CallStatus},
    runs::{
        RunEvent,
        content::result_for_model,
        journal::Entry,
        store,
        tools::CallResolver,
        writer::{AfterCommit, Ownership, Writer},
    },
};

/// The stored state of all that a run waits for, at one moment.
struct Awaited {
    /// The run's wake count at that moment.
    wakes: i32,
    calls: Vec<Call>,
    start_logins: Vec<Action>,
}

impl Executor {
    pub(super) async fn start_calls(&mut self, calls: &[ToolCall]) -> Result<(), Exit> {
        let prepare = async {
            let caller = self.current_caller().await?;
            let Writer { runs, journal, .. } = &self.writer;
            let toolbox = journal.tools.as_ref().ok_or_else(|| Error::internal("a run has calls before its start"))?;
            let resolver =
                CallResolver { runs, caller: &caller, request: &self.request, toolbox, repairs: &journal.repairs };
            Ok(resolver.prepare_all(calls).await)
        };
        for call in self.unless_interrupted(Box::pin(prepare)).await? {
            self.writer.record_call(call);
        }
        Ok(())
    }

    /// Waits until the turn's calls, or the logins before the start, have all ended. If all that are left wait for
    /// actions, it parks the run.
    pub(super) async fn await_calls(&mut self) -> Result<Option<Exit>> {
        let mut changes = self.writer.runs.call_changes.watch(&self.writer.claim.id);
        self.writer.commit(AfterCommit::Continue).await?;
        loop {
            let after_commit = self.record_changes().await?;
            if !self.writer.journal.is_waiting() {
                return Ok(None);
            }
            if self.writer.commit(after_commit).await? == Ownership::Released {
                return Ok(Some(Exit::Released));
            }
            if let Err(exit) = self.unless_interrupted(changes.next().map(Ok)).await {
                return Ok(Some(exit));
            }
        }
    }

    /// Cancels the calls and logins that the run still waits for, and waits until they have ended. A run never ends
    /// before its calls have.
    pub(super) async fn cancel_calls(&mut self) -> Result<()> {
        let runs = self.writer.runs.clone();
        let tenant = self.writer.claim.tenant.clone();
        let mut changes = runs.call_changes.watch(&self.writer.claim.id);

        for call in self.writer.journal.unfinished_calls() {
            runs.lifecycle.retry_during_outage(|| runs.calls.request_cancel(&tenant, &call)).await?;
        }
        for login in self.writer.journal.pending_logins() {
            runs.lifecycle.retry_during_outage(|| runs.inbox.withdraw(&tenant, &login)).await?;
        }

        while self.writer.journal.is_waiting() {
            self.record_changes().await?;
            if self.writer.journal.is_waiting() {
                runs.lifecycle.halting.run_until_cancelled(changes.next()).await.ok_or_else(Error::stopping)?;
            }
        }
        Ok(())
    }

    /// Records what has happened to all that the run waits for. Returns whether the run can be parked.
    async fn record_changes(&mut self) -> Result<AfterCommit> {
        let awaited = self.writer.runs.lifecycle.retry_during_outage(|| self.read_awaited()).await?;
        let has_active_call =
            awaited.calls.iter().any(|call| matches!(call.status, CallStatus::Pending | CallStatus::Running));

        self.record_actions(&awaited.start_logins);
        for call in awaited.calls {
            self.record_actions(&call.actions);
            self.record_result(call);
        }
        Ok(if has_active_call { AfterCommit::Continue } else { AfterCommit::Park { wakes_seen: awaited.wakes } })
    }

    async fn read_awaited(&self) -> Result<Awaited> {
        let Writer { runs, claim, journal, .. } = &self.writer;
        let call_ids = journal.unfinished_calls();
        let mut tx = runs.db.begin_step(&claim.tenant).await?;

        // Every change to a call raises the wake count in the same commit. If the count is the same before and after
        // reading the calls, it therefore belongs to what was read.
        loop {
            let wakes = store::wake_count(&mut tx, &claim.id).await?;
            let calls = calls::by_ids(&mut tx, &call_ids).await?;
            let start_logins = match journal.tools {
                None => actions::start_logins_of_runs(&mut tx, std::slice::from_ref(&claim.id)).await?,
                Some(_) => Vec::new(),
            };
            if store::wake_count(&mut tx, &claim.id).await? == wakes {
                return Ok(Awaited { wakes, calls, start_logins });
            }
        }
    }

    /// Records the actions, and the answers to them, that the journal does not have yet.
    fn record_actions(&mut self, actions: &[Action]) {
        for action in actions {
            if !self.writer.journal.actions.contains_key(&action.id) {
                let event = RunEvent::ActionRequired(Box::new(action.clone()));
                self.writer.record(Entry::ActionRequired { id: action.id.clone() }, &event);
            }
            if action.status != ActionStatus::Pending && self.writer.journal.is_pending(&action.id) {
                let event = RunEvent::ActionAnswered(Box::new(action.clone()));
                self.writer.record(Entry::ActionAnswered { id: action.id.clone() }, &event);
            }
        }
    }

    /// Records the call's result, if the call has ended.
    fn record_result(&mut self, call: Call) {
        if call.finished_at.is_none() {
            return;
        }
        let journal = &mut self.writer.journal;
        let Some(turn_call) = journal.calls.iter().find(|turn_call| turn_call.call_id == call.id) else { return };

        let result = result_for_model(turn_call.tool_call_id.clone(), &call);
        journal.summary.result_bytes += call.result.as_ref().map_or(0, |result| result.as_bytes().len());
        let entry = Entry::CallCompleted { call_id: call.id.clone(), result };
        self.writer.record(entry, &RunEvent::CallCompleted(Box::new(call)));
    }
}
