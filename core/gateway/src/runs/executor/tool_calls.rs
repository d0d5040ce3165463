//! Starts a turn's calls, and records what happens to them and to the run's actions.

use futures_util::FutureExt;
use tokio::time::sleep;
use toolway_llm::ToolCall;

use super::{Executor, Exit};
use crate::{
    actions::{self, Action, ActionKind, ActionStatus, WHOLE},
    base::{CallId, Code, Error, OUTAGE_RETRY_PAUSE, Result, RunId, Status, TenantId},
    calls::{self, Call, CallSize, CallStatus},
    cluster::{PolledRow, Watcher},
    limits::count_within,
    runs::{
        RunEvent, Runs,
        content::result_for_model,
        journal::Entry,
        store::{self, RunState},
        tools::{CallResolver, PreparedCall},
        writer::{AfterCommit, Ownership, Writer},
    },
};

/// The calls of a turn are read and recorded in pages of this size, or one by one if they are larger.
const PAGE_BYTES: usize = 4 * 1024 * 1024;
/// A result that is being recorded is held as it was read, as its event, sealed, and twice by the driver. The rest is
/// for what the model gets of it.
const COPIES_WHILE_RECORDING: usize = 6;

/// Tells when one of a run's calls or actions has changed.
pub(in crate::runs) struct CallChanges {
    signals: Watcher<RunId, ()>,
    row: PolledRow<RunState>,
}

impl Runs {
    pub(in crate::runs) fn watch_calls(&self, tenant: &TenantId, run: &RunId) -> CallChanges {
        CallChanges { signals: self.call_changes.watch(run), row: self.polls.watch(tenant, run) }
    }
}

impl CallChanges {
    /// Waits until the run's wake count may no longer be `wakes`.
    pub(in crate::runs) async fn since(&mut self, wakes: i32) {
        tokio::select! {
            _ = self.signals.next() => {}
            () = self.row.until(|state| state.wakes > wakes) => {}
        }
    }
}

/// What is stored about some of the things that a run waits for.
struct Page {
    /// The run's wake count, from before the rest was read.
    wakes: i32,
    /// The calls that the page covers.
    sizes: Vec<CallSize>,
    /// Those of them that have ended.
    ended: Vec<Call>,
    /// The actions of the others, and the logins that the run needs before it can start.
    actions: Vec<Action>,
    is_last: bool,
}

/// What a run has seen when it last read all that it waits for.
struct Seen {
    wakes: i32,
    has_active_call: bool,
}

impl Executor {
    pub(super) async fn start_calls(&mut self, calls: &[ToolCall]) -> Result<(), Exit> {
        let prepare = async {
            let caller = self.current_caller().await?;
            let Writer { runs, claim, journal, .. } = &self.writer;
            let toolbox = journal.tools.as_ref().ok_or_else(|| Error::internal("a run has calls before its start"))?;
            let resolver = CallResolver {
                runs,
                run_id: &claim.id,
                caller: &caller,
                request: &self.request,
                toolbox,
                repairs: &journal.repairs,
            };
            Ok(resolver.prepare_all(calls).await)
        };
        for call in self.unless_interrupted(Box::pin(prepare)).await? {
            match call {
                PreparedCall::Durable(call) => self.writer.record_call(*call),
                PreparedCall::Returned(call) => {
                    self.writer.record(Entry::CallReturned(call.clone()), &RunEvent::CallReturned(call));
                }
            }
        }
        Ok(())
    }

    /// Waits until the turn's calls, or the logins before the start, have all ended. If all that are left wait for
    /// actions, it parks the run.
    pub(super) async fn await_calls(&mut self) -> Result<Option<Exit>> {
        let mut changes = self.writer.runs.watch_calls(&self.writer.claim.tenant, &self.writer.claim.id);
        self.writer.commit(AfterCommit::Continue).await?;
        // Calls that have only just been sent have nothing to read yet.
        if let Some(wakes) = self.writer.wakes_at_launch.take() {
            self.writer.room.trim();
            if let Err(exit) = self.unless_interrupted(changes.since(wakes).map(Ok)).await {
                return Ok(Some(exit));
            }
        }
        loop {
            let Seen { wakes, has_active_call } = match self.record_changes().await {
                Err(_) if self.writer.room.is_lacking() => return Ok(Some(Exit::NoRoom)),
                seen => seen?,
            };
            let after_commit =
                if has_active_call { AfterCommit::Continue } else { AfterCommit::Park { wakes_seen: wakes } };
            if !self.writer.journal.is_waiting() {
                return Ok(None);
            }
            if self.writer.commit(after_commit).await? == Ownership::Released {
                return Ok(Some(Exit::Released));
            }
            self.writer.room.trim();
            if let Err(exit) = self.unless_interrupted(changes.since(wakes).map(Ok)).await {
                return Ok(Some(exit));
            }
        }
    }

    /// Cancels the calls and logins that the run still waits for, and waits until they have ended. A run never ends
    /// before its calls have.
    pub(super) async fn cancel_calls(&mut self) -> Result<()> {
        let runs = self.writer.runs.clone();
        let tenant = self.writer.claim.tenant.clone();
        let mut changes = runs.watch_calls(&tenant, &self.writer.claim.id);

        for call in self.writer.journal.unfinished_calls() {
            runs.lifecycle.retry_during_outage(|| runs.calls.request_cancel(&tenant, &call)).await?;
        }
        for login in self.writer.journal.pending_logins() {
            runs.lifecycle.retry_during_outage(|| runs.inbox.withdraw(&tenant, &login)).await?;
        }

        while self.writer.journal.is_waiting() {
            let Seen { wakes, .. } = self.record_changes().await?;
            if self.writer.journal.is_waiting() {
                self.writer.commit(AfterCommit::Continue).await?;
                runs.lifecycle.halting.run_until_cancelled(changes.since(wakes)).await.ok_or_else(Error::stopping)?;
            }
        }
        Ok(())
    }

    /// Records what has happened to all that the run waits for. It fails if the run's room cannot grow enough.
    ///
    /// Every change to a call raises the wake count in the same commit. The count is read first, so a change that has
    /// not been seen makes the run's count higher than the returned one.
    async fn record_changes(&mut self) -> Result<Seen> {
        let mut unread = self.writer.journal.unfinished_calls();
        let mut seen = Seen { wakes: i32::MAX, has_active_call: false };
        loop {
            let page = match self.read_page(&unread).await {
                Err(error) if error.code == Code::Unavailable && !self.writer.runs.lifecycle.is_halting() => {
                    sleep(OUTAGE_RETRY_PAUSE).await;
                    continue;
                }
                page => page?,
            };
            seen.wakes = seen.wakes.min(page.wakes);
            for size in &page.sizes {
                seen.has_active_call |= matches!(size.status, CallStatus::Pending | CallStatus::Running);
                unread.retain(|id| *id != size.id);
            }

            self.record_actions(&page.actions);
            for call in page.ended {
                self.record_actions(&call.actions);
                self.record_result(call);
            }
            if page.is_last {
                return Ok(seen);
            }
            self.writer.commit(AfterCommit::Continue).await?;
        }
    }

    /// Reads the first of these calls, as many as a page has room for.
    async fn read_page(&mut self, ids: &[CallId]) -> Result<Page> {
        let Writer { runs, claim, journal, room, .. } = &mut self.writer;
        let mut tx = runs.db.begin_step(&claim.tenant, &claim.user).await?;
        let wakes = store::wake_count(&mut tx, &claim.id).await?;

        let mut sizes = calls::sizes(&mut tx, ids).await?;
        let (count, bytes) = count_within(sizes.iter().map(|size| size.bytes as usize), PAGE_BYTES);
        let is_last = sizes.drain(count..).count() == 0;
        room.ensure_spare(COPIES_WHILE_RECORDING * bytes)?;

        let ids_where = |has_status: fn(CallStatus) -> bool| -> Vec<_> {
            sizes.iter().filter(|size| has_status(size.status)).map(|size| size.id.clone()).collect()
        };
        let (ended, under_way) = (ids_where(CallStatus::is_final), ids_where(|status| !status.is_final()));
        let ended = if ended.is_empty() { Vec::new() } else { calls::by_ids(&mut tx, &ended).await? };
        let mut actions = match journal.tools {
            None => actions::start_logins_of_runs(&mut tx, std::slice::from_ref(&claim.id)).await?,
            Some(_) if under_way.is_empty() => Vec::new(),
            Some(_) => actions::of_calls(&mut tx, &under_way, WHOLE).await?,
        };
        // After a change between these reads, the run cannot be parked yet, and a client that heard of an action would
        // find it still `running`. So the actions are left for the next read, which the change brings on at once.
        if !actions.is_empty() && store::wake_count(&mut tx, &claim.id).await? != wakes {
            actions.clear();
        }
        Ok(Page { wakes, sizes, ended, actions, is_last })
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
                let is_abandoned = action.kind == ActionKind::Tool && action.status == ActionStatus::Expired;
                self.writer.record(Entry::ActionAnswered { id: action.id.clone(), is_abandoned }, &event);
            }
        }
    }

    fn record_result(&mut self, call: Call) {
        let journal = &mut self.writer.journal;
        let Some(turn_call) = journal.calls.iter().find(|turn_call| turn_call.call_id == call.id) else { return };

        let (result, is_cut) = result_for_model(turn_call.tool_call_id.clone(), &call);
        journal.summary.result_bytes += call.result.as_ref().map_or(0, |result| result.as_bytes().len());
        let entry = Entry::CallCompleted { call_id: call.id.clone(), result, is_cut };
        self.writer.record(entry, &RunEvent::CallCompleted(Box::new(call)));
    }
}
