//! Streams a run's events in order. They come from the feed, and from the journal where the feed has gaps.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use tokio::time::{Instant, sleep_until};
use toolway_egress::Share;

use super::{
    RunEvent, RunEvents, RunStatus, RunStreamItem, Runs, StoredEvent,
    feed::{Draft, FeedMessage},
    pages::HeldPage,
    store::RunState,
};
use crate::{
    access::Caller,
    base::{Code, Error, Result, RunId, Status},
    cluster::{PolledRow, Signal, Subscription, Wake, Watcher},
    settings::Scope,
};

/// The least time between a follower's requests for another node's draft.
const DRAFT_REQUEST_PAUSE: Duration = Duration::from_secs(1);

impl Runs {
    /// Whether this node is stopping, and its requests should no longer wait for the run. They do go on waiting while
    /// this node executes the run, and, until this node halts, while another worker can make progress with it.
    pub(super) fn should_stop_waiting(&self, run: &RunId, status: RunStatus) -> bool {
        let is_stuck = || status == RunStatus::RequiresAction || !self.cluster.is_handing_over();
        self.lifecycle.is_draining() && !self.feed.is_local(run) && (self.lifecycle.is_halting() || is_stuck())
    }
}

/// One client's position in a run's events.
pub(super) struct Follower {
    runs: Arc<Runs>,
    caller: Caller,
    run: RunId,
    watcher: Watcher<RunId, Arc<FeedMessage>>,
    row: PolledRow<RunState>,
    memory: Share,
    _subscription: Subscription,
    /// The number of the latest stored event that has been queued for the client.
    latest: i64,
    /// How many bytes of the turn after that event have been queued.
    text_length: usize,
    /// Whether the journal has to be read before waiting for the feed.
    is_behind: bool,
    /// Whether the latest read of the journal has failed, so that the next poll leads to another.
    has_failed_to_read: bool,
    /// Whether the model may have written text that the client lacks.
    needs_draft: bool,
    /// Another node is not asked for its draft before this time.
    next_draft_request: Instant,
    queue: VecDeque<RunStreamItem>,
    /// The page that the queued events are from. It counts their memory until the last of them has been taken.
    page: Option<HeldPage>,
}

/// What reading the journal has shown.
enum CatchUp {
    MoreToCome,
    /// The run has ended, and the client has had its last event.
    Finished,
}

impl Follower {
    /// Follows an existing run, after the stored event with the number `after`.
    pub(super) fn after(runs: &Arc<Runs>, caller: &Caller, run: &RunId, after: i64) -> Self {
        let memory = caller.memory();
        Self {
            runs: runs.clone(),
            caller: caller.clone(),
            run: run.clone(),
            watcher: runs.feed.watch(run, memory.clone()),
            row: runs.polls.watch(&caller.tenant.id, run),
            memory,
            _subscription: runs.cluster.bus.subscribe(run),
            latest: after,
            text_length: 0,
            is_behind: true,
            has_failed_to_read: false,
            needs_draft: false,
            next_draft_request: Instant::now(),
            queue: VecDeque::new(),
            page: None,
        }
    }

    /// Follows a run that is about to be started, and so has no journal to catch up with.
    pub(super) fn of_new_run(runs: &Arc<Runs>, caller: &Caller, run: &RunId) -> Self {
        Self { is_behind: false, ..Self::after(runs, caller, run, 0) }
    }

    /// The stream also ends, with an error, if the caller's key or token is revoked.
    pub(super) fn into_stream(self) -> RunEvents {
        let access = self.runs.access.clone();
        let caller = self.caller.clone();
        let step = async |follower: Option<Self>| {
            let mut follower = follower?;
            let next = follower.next().await.transpose()?;
            let has_more = next.as_ref().is_ok_and(|item| !item.ends_the_run());
            Some((next, has_more.then_some(follower)))
        };
        access.end_when_revoked(&caller, Scope::Run, stream::unfold(Some(self), step).boxed(), std::convert::identity)
    }

    /// `None` means that the client already had the run's last event when it connected.
    async fn next(&mut self) -> Result<Option<RunStreamItem>> {
        loop {
            if let Some(item) = self.queue.pop_front() {
                if self.queue.is_empty() {
                    self.page = None;
                }
                return Ok(Some(item));
            }

            if std::mem::take(&mut self.is_behind) {
                match self.catch_up().await {
                    Ok(CatchUp::Finished) => return Ok(None),
                    Err(error) if !error.retryable || self.runs.lifecycle.is_draining() => return Err(error),
                    outcome => self.has_failed_to_read = outcome.is_err(),
                }
            } else if self.needs_draft && self.runs.feed.is_local(&self.run) {
                self.queue_local_draft();
            } else {
                self.wait().await;
            }
        }
    }

    /// Waits for a message, or for a reason to read the journal.
    async fn wait(&mut self) {
        let (latest, has_failed_to_read) = (self.latest, self.has_failed_to_read);
        let is_news = |state: RunState| has_failed_to_read || state.latest_event > latest || state.status.is_final();
        tokio::select! {
            biased;
            signal = self.watcher.next() => match signal {
                Signal::Live(message) => self.on_message(&message),
                Signal::Changed => self.is_behind = true,
            },
            () = self.row.until(is_news) => self.is_behind = true,
            () = sleep_until(self.next_draft_request), if self.needs_draft => self.request_draft(),
        }
    }

    /// Queues a message that comes next in order. One that comes after a gap makes the follower read the journal.
    fn on_message(&mut self, message: &FeedMessage) {
        let position = (self.latest, self.text_length);
        match message {
            FeedMessage::Stored(event) if event.number() == self.latest + 1 => self.queue_stored(event.clone()),
            FeedMessage::Stored(event) => self.is_behind = event.number() > self.latest,
            FeedMessage::Text { after, offset, text } if (*after, *offset) == position => {
                self.text_length += text.len();
                self.queue_live(RunEvent::TextDelta { text: text.clone() });
            }
            FeedMessage::Text { after, offset, .. } => {
                self.is_behind = *after > self.latest;
                self.needs_draft |= (*after, *offset) > position;
            }
            FeedMessage::ReadJournal => self.is_behind = true,
            FeedMessage::Draft(draft) => self.queue_draft(draft),
            FeedMessage::Reasoning { after, text } if *after == self.latest => {
                self.queue_live(RunEvent::ReasoningDelta { text: text.clone() });
            }
            FeedMessage::Progress(progress) => self.queue_live(progress.clone().into_event()),
            FeedMessage::Reasoning { .. } | FeedMessage::Ended(..) | FeedMessage::Released => {}
        }
    }

    fn queue_stored(&mut self, event: Arc<StoredEvent>) {
        self.latest += 1;
        self.text_length = 0;
        self.queue.push_back(RunStreamItem::Stored(event));
    }

    fn queue_live(&mut self, event: RunEvent) {
        self.queue.push_back(RunStreamItem::Live(event));
    }

    /// Queues the draft as a snapshot, if it has text that the client lacks.
    fn queue_draft(&mut self, draft: &Draft) {
        if draft.after == self.latest && draft.text.len() > self.text_length {
            self.text_length = draft.text.len();
            self.queue_live(RunEvent::TextSnapshot { text: draft.text.clone() });
        }
    }

    /// Without room for a copy, the client gets the turn's text later, at the latest when the turn is complete.
    fn queue_local_draft(&mut self) {
        self.needs_draft = false;
        let is_wanted =
            |draft: &Draft| draft.text.len() > self.text_length && self.memory.ensure_room(draft.text.len()).is_ok();
        if let Some(draft) = self.runs.feed.local_draft(&self.run, is_wanted) {
            self.queue_draft(&draft);
        }
    }

    /// Asks the run's worker for its draft, through Redis.
    fn request_draft(&mut self) {
        self.needs_draft = false;
        self.next_draft_request = Instant::now() + DRAFT_REQUEST_PAUSE;
        let request = Wake::Draft { run: self.run.clone(), after: self.latest, length: self.text_length };
        self.runs.cluster.bus.announce(&request);
    }

    /// Queues the next page of stored events.
    async fn catch_up(&mut self) -> Result<CatchUp> {
        // The caller is looked up again, so that a deleted key reads nothing more in the second before its stream ends.
        let caller = self.runs.access.restore(&self.caller.stored()).await?;
        caller.require(Scope::Run)?;
        let held = self.runs.read_page(caller, &self.run, self.latest).await?;
        let page = &held.page;

        if page.events.is_empty() && page.status.is_final() {
            return Ok(CatchUp::Finished);
        }
        if page.events.is_empty() && self.runs.should_stop_waiting(&self.run, page.status) {
            let detail = "this node is stopping; resume with GET /v1/runs/{id}/events and Last-Event-ID";
            return Err(Error::new(Code::Unavailable, detail).with_retryable(false));
        }

        self.is_behind = page.has_more;
        self.needs_draft = page.status == RunStatus::Running;
        self.next_draft_request = Instant::now();
        for event in &page.events {
            self.queue_stored(event.clone());
        }
        self.page = (!page.events.is_empty()).then_some(held);
        Ok(CatchUp::MoreToCome)
    }
}
