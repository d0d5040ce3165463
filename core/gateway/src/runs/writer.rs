//! Writes a run's journal, under its lease.
//!
//! Entries take effect in memory at once, and are committed together just before the run next waits for anything. A
//! round with one call therefore takes three commits: the turn with the call's intent, the call's result, and that
//! result with the start of the next round.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};

use super::{
    RunEvent, RunStatus, Usage,
    journal::{Entry, Journal},
    store,
};
use crate::{
    Code, Error, Frame, Gateway, Result,
    actions::Opening,
    calls::Intent,
    cluster::{Claim, Wake},
    credentials::Need,
    db::{self, Tx},
    usage,
    webhooks::{Outbox, WebhookEvent},
};

/// What becomes of the run with a commit.
#[derive(Clone, Copy)]
pub(super) enum Then {
    GoOn,
    /// Let go of it until an action is answered, unless it has been woken since it had this many wakes.
    Park(i32),
    /// Give it back to the queue.
    Yield,
    End(RunStatus),
}

pub(super) struct Writer {
    pub(super) gateway: Arc<Gateway>,
    pub(super) claim: Claim,
    pub(super) journal: Journal,
    events: Vec<(Frame, String)>,
    intents: Vec<Intent>,
    /// Each with its server.
    logins: Vec<(Opening, String)>,
    /// The model, and what its turns have cost since the last commit.
    tokens: Option<(String, Usage)>,
    /// The time that earlier workers have spent on the run, and when this one began.
    spent_before: Duration,
    since: Instant,
}

impl Writer {
    pub(super) fn new(gateway: Arc<Gateway>, claim: Claim, journal: Journal, spent_before: Duration) -> Self {
        Self {
            gateway,
            claim,
            journal,
            events: Vec::new(),
            intents: Vec::new(),
            logins: Vec::new(),
            tokens: None,
            spent_before,
            since: Instant::now(),
        }
    }

    pub(super) fn spent(&self) -> Duration {
        self.spent_before + self.since.elapsed()
    }

    pub(super) fn record(&mut self, entry: Entry, event: &RunEvent) {
        self.events.push((Frame { id: Some(self.journal.length + 1), ..Frame::of(event) }, db::json(&entry)));
        self.journal.apply(entry);
    }

    pub(super) fn count_tokens(&mut self, model: &str, usage: toolway_llm::Usage) {
        if usage != toolway_llm::Usage::default() {
            self.tokens.get_or_insert_with(|| (model.to_owned(), Usage::default())).1.add(usage);
        }
    }

    pub(super) fn start_call(&mut self, mut intent: Intent) {
        intent.run_id = Some(self.claim.id.clone());
        let call = intent.shown();
        self.record(Entry::CallStarted { call_id: call.id.clone() }, &RunEvent::CallStarted(Box::new(call)));
        self.intents.push(intent);
    }

    pub(super) fn require_login(&mut self, user: Option<&str>, server: &str, need: &Arc<Need>) {
        let opening = Opening::login(need);
        let action = opening.shown(&self.claim.id, user, server);
        self.record(Entry::LoginRequired { id: action.id.clone() }, &RunEvent::ActionRequired(Box::new(action)));
        self.logins.push((opening, server.to_owned()));
    }

    /// Commits what has been recorded, and sends its calls. `false` means that the run is no longer this worker's.
    pub(super) async fn commit(&mut self, then: Then) -> Result<bool> {
        if self.events.is_empty() && matches!(then, Then::GoOn) {
            return Ok(true);
        }
        let mut is_retry = false;
        let is_ours = loop {
            match self.try_commit(then, is_retry).await {
                Err(error) if error.code == Code::Unavailable && !self.gateway.halting.is_cancelled() => {}
                settled => break settled?,
            }
            is_retry = true;
            sleep(Duration::from_millis(500)).await;
        };
        self.events.drain(..).for_each(|(frame, _)| self.gateway.runs.report_stored(&self.claim.id, frame));
        self.intents.drain(..).for_each(|intent| intent.launch(&self.gateway));
        (self.tokens, self.logins) = Default::default();
        match then {
            Then::Yield => self.gateway.wake(Wake::Work),
            Then::End(status) => self.gateway.metrics.runs_ended.with_label_values(&[db::word(status)]).inc(),
            Then::GoOn | Then::Park(_) => {}
        }
        Ok(is_ours)
    }

    async fn try_commit(&mut self, then: Then, is_retry: bool) -> Result<bool> {
        let (id, mut tx) = (self.claim.id.clone(), self.gateway.db.begin_step(&self.claim.tenant).await?);
        self.journal.summary.active_ms = self.spent().as_millis().try_into().unwrap_or(u64::MAX);
        let held = store::save_summary(&mut tx, &id, &self.claim.lease, &self.journal.summary).await?;
        let held = held.ok_or_else(|| Error::new(Code::Conflict, "another worker has taken the run over"))?;
        // A cancellation on another node would otherwise be heard of only at the next renewal, or never if it parks.
        let is_cancelled = held.cancel_requested;
        if is_cancelled {
            self.claim.lease.cancel_requested().cancel();
        }
        // A commit that reported an error may still have happened.
        let before = self.journal.length - self.events.len() as i64;
        let is_written = is_retry && !store::events_after(&mut tx, &id, before, 1).await?.is_empty();
        if !is_written {
            for intent in &mut self.intents {
                if is_cancelled {
                    intent.cancel();
                }
                intent.insert(&self.gateway, &mut tx).await?;
            }
            for (login, server) in &self.logins {
                login.insert(&mut tx, &id, server).await?;
            }
            store::append(&mut tx, &id, &self.events).await?;
            if let Some((model, usage)) = &self.tokens {
                usage::add_tokens(&mut tx, &id, model, *usage).await?;
            }
        }
        let status = match then {
            Then::Park(wakes) if held.wakes == wakes && !is_cancelled => RunStatus::RequiresAction,
            Then::GoOn | Then::Park(_) => return tx.commit().await.map(|()| true),
            Then::Yield => RunStatus::Queued,
            Then::End(status) => status,
        };
        store::release(&mut tx, &id, status).await?;
        let last = if let Then::End(_) = then { Some(self.append_last_event(&mut tx).await?) } else { None };
        tx.commit().await?;
        self.events.extend(last);
        Ok(false)
    }

    /// The last event is the run itself, as this transaction leaves it.
    async fn append_last_event(&self, tx: &mut Tx) -> Result<(Frame, String)> {
        let id = &self.claim.id;
        let run = Box::new(store::get(tx, id, None).await?.ok_or_else(|| Error::not_found("run", id))?);
        let news =
            if run.status == RunStatus::Completed { WebhookEvent::RunCompleted } else { WebhookEvent::RunFailed };
        if run.status != RunStatus::Cancelled
            && let Some(outbox) = Outbox::of(tx, news).await?
        {
            outbox.queue(tx, run.user.as_deref(), (&*run).into()).await?;
        }
        let event = match run.status {
            RunStatus::Completed => RunEvent::Completed(run),
            RunStatus::Cancelled => RunEvent::Cancelled(run),
            _ => RunEvent::Failed(run),
        };
        let last = [(Frame { id: Some(self.journal.length + 1), ..Frame::of(&event) }, db::json(&Entry::Ended))];
        store::append(tx, id, &last).await?;
        let [last] = last;
        Ok(last)
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.gateway.runs.let_go(&self.claim.id);
    }
}
