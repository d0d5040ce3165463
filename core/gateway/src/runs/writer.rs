//! Writes a run's journal, under the run's lease.
//!
//! An entry takes effect in memory at once. The entries are committed together, just before the run next waits for
//! something. A round with one call therefore takes three commits: the turn with the call's row, the call's result, and
//! the entry for that result with the start of the next round.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};
use toolway_mcp::RawJson;

use super::{
    Run, RunEnded, RunEvent, RunStatus, Runs, StoredEvent,
    feed::MAX_LIVE_EVENT_BYTES,
    journal::{Entry, Journal},
    store::{self, NewEvent},
};
use crate::{
    access::Caller,
    actions::{NewAction, WHOLE, Waiter},
    base::{Code, Error, LoginNeeded, OUTAGE_RETRY_PAUSE, Result, RunId},
    calls::NewDurableCall,
    cluster::{Claim, Wake},
    limits::{Room, parsed_size},
    records::{
        outbox::{Outbox, WebhookEvent},
        usage::{self, Usage},
    },
    store::Tx,
};

/// What a commit does with the run, besides storing what has been recorded.
#[derive(Clone, Copy)]
pub(super) enum AfterCommit {
    /// This worker keeps the run.
    Continue,
    /// The run is released until an action is answered. If its wake count is no longer `wakes_seen`, something has
    /// happened that this worker has not seen, and the worker keeps the run instead.
    Park {
        wakes_seen: i32,
    },
    /// The run goes back to the queue, for another worker.
    Requeue,
    End(RunStatus),
}

/// Whether this worker still holds the run after a commit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Ownership {
    Kept,
    Released,
}

/// What has been recorded since the last commit.
#[derive(Default)]
struct Uncommitted {
    events: Vec<NewEvent>,
    calls: Vec<NewDurableCall>,
    /// Each login with the name of its server.
    logins: Vec<(NewAction, String)>,
    /// Each model, and the tokens that it has used.
    tokens: Vec<(String, Usage)>,
    /// Whose monthly limits those tokens count towards.
    payer: Option<Caller>,
    /// The whole run and its size, if this commit ends it and it is short.
    ended: Option<(Run, usize)>,
}

pub(super) struct Writer {
    pub(super) runs: Arc<Runs>,
    pub(super) claim: Claim<RunId>,
    pub(super) journal: Journal,
    /// The run's part of the node's memory. It keeps as much as the journal and the prompts that come from it take.
    pub(super) room: Room,
    /// The run's end user.
    user: Option<String>,
    uncommitted: Uncommitted,
    /// The time that was spent on the run before `active_since`.
    earlier_active_time: Duration,
    active_since: Instant,
    /// The run's wake count at the last commit, if that commit has launched all of its calls, and there were any.
    pub(super) wakes_at_launch: Option<i32>,
}

impl Writer {
    /// It has no journal until [`Writer::resume_with`].
    pub(super) fn new(runs: Arc<Runs>, claim: Claim<RunId>, user: Option<String>, room: Room) -> Self {
        Self {
            runs,
            claim,
            journal: Journal::default(),
            room,
            user,
            uncommitted: Uncommitted::default(),
            earlier_active_time: Duration::ZERO,
            active_since: Instant::now(),
            wakes_at_launch: None,
        }
    }

    /// The run's time counts again from here on.
    pub(super) fn resume_with(&mut self, journal: Journal) {
        self.earlier_active_time = self.earlier_active_time.max(Duration::from_millis(journal.summary.active_ms));
        self.active_since = Instant::now();
        self.journal = journal;
    }

    /// All that has been recorded must have been committed. The time until [`Writer::resume_with`] does not count.
    pub(super) fn drop_journal(&mut self) {
        self.earlier_active_time = self.active_time();
        self.journal = Journal::default();
    }

    /// The time that all workers have spent on the run.
    pub(super) fn active_time(&self) -> Duration {
        self.earlier_active_time + self.active_since.elapsed()
    }

    pub(super) fn record(&mut self, entry: Entry, event: &RunEvent) {
        let entry_json = RawJson::of(&entry);
        self.room.keep_anyway(parsed_size(&entry_json));
        self.uncommitted.events.push(NewEvent { event: StoredEvent::new(self.journal.length + 1, event), entry_json });
        self.journal.apply(entry);
    }

    /// Adds to the tenant's usage. The run's own total comes from its entries.
    pub(super) fn count_tokens(&mut self, model: String, usage: toolway_llm::Usage, payer: Option<&Caller>) {
        self.uncommitted.tokens.push((model, usage.into()));
        self.uncommitted.payer = payer.cloned();
    }

    /// The call is sent after the next commit.
    pub(super) fn record_call(&mut self, mut call: NewDurableCall) {
        call.set_run(self.claim.id.clone());
        let preview = call.preview();
        self.record(Entry::CallStarted { call_id: preview.id.clone() }, &RunEvent::CallStarted(Box::new(preview)));
        self.uncommitted.calls.push(call);
    }

    /// Records a login that the run needs before it can start.
    pub(super) fn record_login(&mut self, server: &str, login: &Arc<LoginNeeded>) {
        let action = NewAction::login(login);
        let preview = action.preview(&self.claim.id, self.user.as_deref(), server);
        self.record(Entry::LoginRequired { id: preview.id.clone() }, &RunEvent::ActionRequired(Box::new(preview)));
        self.uncommitted.logins.push((action, server.to_owned()));
    }

    /// Commits what has been recorded, publishes its events, and launches its calls. It waits out a database outage.
    pub(super) async fn commit(&mut self, after: AfterCommit) -> Result<Ownership> {
        if self.uncommitted.events.is_empty() && matches!(after, AfterCommit::Continue) {
            return Ok(Ownership::Kept);
        }

        let mut is_retry = false;
        let ownership = loop {
            match self.try_commit(after, is_retry).await {
                Err(error) if error.code == Code::Unavailable && !self.runs.lifecycle.is_halting() => {}
                outcome => break outcome?,
            }
            is_retry = true;
            sleep(OUTAGE_RETRY_PAUSE).await;
        };

        let committed = std::mem::take(&mut self.uncommitted);
        if !committed.events.is_empty() {
            self.room.trim();
        }
        for row in committed.events {
            self.runs.feed.publish_stored(&self.claim.id, row.event);
        }
        if let Some((run, bytes)) = committed.ended {
            self.runs.feed.publish_ended(run, bytes);
        }
        for call in committed.calls {
            self.runs.calls.launch(call);
        }
        match after {
            AfterCommit::Requeue => self.runs.cluster.wake(Wake::Work),
            AfterCommit::End(status) => self.runs.metrics.runs_ended.with_label_values(&[status.as_str()]).inc(),
            AfterCommit::Continue | AfterCommit::Park { .. } => {}
        }
        if let Some(payer) = &committed.payer {
            self.runs.limiter.report_reached_limits(payer).await;
        }
        Ok(ownership)
    }

    async fn try_commit(&mut self, after: AfterCommit, is_retry: bool) -> Result<Ownership> {
        let id = self.claim.id.clone();
        let mut tx = self.runs.db.begin_step(&self.claim.tenant, &self.claim.user).await?;
        self.journal.summary.active_ms = self.active_time().as_millis().try_into().unwrap_or(u64::MAX);
        let ends_as = if let AfterCommit::End(status) = after { Some(status) } else { None };
        let locked = store::save_step(&mut tx, &self.claim, &self.journal, &self.uncommitted.events, ends_as).await?;
        let locked = locked.ok_or_else(|| Error::new(Code::Conflict, "another worker has taken the run over"))?;

        // Without this, a cancellation from another node would be noticed only when the lease is next renewed, and
        // never if the run parks now.
        if locked.cancel_requested {
            self.claim.lease.cancel_requested().cancel();
        }

        // A commit that reported an error may still have happened.
        let is_written = !locked.is_new && !self.uncommitted.events.is_empty();
        if is_written && !is_retry {
            return Err(Error::internal(format!("the journal of the run {id} has these events already")));
        }
        if !is_written {
            if locked.cancel_requested {
                self.uncommitted.calls.iter_mut().for_each(NewDurableCall::cancel);
            }
            self.insert_uncommitted(&mut tx).await?;
        }

        let calls = &self.uncommitted.calls;
        let launches_all = !calls.is_empty() && calls.iter().all(NewDurableCall::is_sent_at_once);
        self.wakes_at_launch = (launches_all && !is_retry).then_some(locked.wakes);

        let mut last_event = None;
        match after {
            AfterCommit::Park { wakes_seen } if locked.wakes == wakes_seen && !locked.cancel_requested => {
                store::release(&mut tx, &id, RunStatus::RequiresAction).await?;
            }
            AfterCommit::Continue | AfterCommit::Park { .. } => {
                tx.commit().await?;
                return Ok(Ownership::Kept);
            }
            AfterCommit::Requeue => store::release(&mut tx, &id, RunStatus::Queued).await?,
            AfterCommit::End(_) => last_event = Some(self.append_last_event(&mut tx).await?),
        }
        tx.commit().await?;
        self.uncommitted.events.extend(last_event);
        Ok(Ownership::Released)
    }

    /// Stores what has been recorded besides the events.
    async fn insert_uncommitted(&mut self, tx: &mut Tx) -> Result<()> {
        let Claim { tenant, id, .. } = &self.claim;
        let user = self.user.as_deref().unwrap_or_default();

        for call in &mut self.uncommitted.calls {
            self.runs.calls.refuse_without_room(call);
        }
        self.runs.calls.insert(tx, &mut self.uncommitted.calls).await?;
        for (login, server) in &self.uncommitted.logins {
            login.insert(tx, Waiter { tenant, user, server, call: None, run: Some(id) }).await?;
        }
        for (model, tokens) in &self.uncommitted.tokens {
            usage::add_tokens(tx, tenant, user, model, *tokens).await?;
        }
        Ok(())
    }

    /// The last event shows the whole run, as this transaction leaves it. A long run is not stored once more in it, and
    /// nor are an earlier run's instructions. Followers then read the run itself.
    async fn append_last_event(&mut self, tx: &mut Tx) -> Result<NewEvent> {
        let id = &self.claim.id;
        // A run that has done its work is never kept from ending.
        let mut room = self.room.unrefusable();
        let size = store::size(tx, id, None).await?;
        let is_stored_whole = size.bytes as usize <= MAX_LIVE_EVENT_BYTES && !size.shares_instructions;
        let run = if is_stored_whole {
            let runs = store::read(tx, std::slice::from_ref(id), WHOLE, &mut room).await?;
            runs.into_iter().next().ok_or_else(|| Error::not_found("run", id))?
        } else {
            store::without_payloads(tx, id).await?
        };
        queue_webhook(tx, &run, &mut room).await?;

        self.uncommitted.ended = is_stored_whole.then(|| (run.clone(), size.bytes as usize));
        let event = StoredEvent::new(self.journal.length + 1, &RunEvent::ended(run));
        let event = if is_stored_whole { event } else { event.into_placeholder() };
        let row = NewEvent { event, entry_json: RawJson::of(&Entry::Ended) };
        store::append(tx, &self.claim.id, std::slice::from_ref(&row)).await?;
        Ok(row)
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.runs.feed.publish_released(&self.claim.id);
    }
}

/// There is no webhook for a cancelled run.
async fn queue_webhook(tx: &mut Tx, run: &Run, room: &mut Room) -> Result<()> {
    let event = match run.status {
        RunStatus::Completed => WebhookEvent::RunCompleted,
        RunStatus::Failed => WebhookEvent::RunFailed,
        _ => return Ok(()),
    };
    let Some(outbox) = Outbox::of(tx, event).await? else { return Ok(()) };
    let mut ended = RunEnded::from(run);
    if run.request.is_none() {
        ended.metadata = store::request(tx, &run.id, room).await?.json.field("metadata").unwrap_or_default();
    }
    outbox.queue(tx, run.user.as_deref(), &ended).await
}
