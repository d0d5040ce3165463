//! Streams a run's events in order. They come from the feed, and from the journal where the feed has gaps.

use std::{collections::VecDeque, sync::Arc};

use futures_util::{StreamExt, stream};

use super::{
    RunEvent, RunEvents, RunStatus, RunStreamItem, Runs, StoredEvent,
    feed::{Draft, FeedMessage},
    store,
};
use crate::{
    access::Caller,
    base::{Code, Error, Result, RunId, Status},
    cluster::{Signal, Subscription, Wake, Watcher},
};

/// How many stored events one query reads.
const BATCH: usize = 100;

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
    _subscription: Subscription,
    /// The number of the latest stored event that has been queued for the client.
    latest: i64,
    /// How many bytes of the turn after that event have been queued.
    text_length: usize,
    /// Whether the journal has to be read before waiting for the feed.
    is_behind: bool,
    queue: VecDeque<RunStreamItem>,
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
        Self {
            runs: runs.clone(),
            caller: caller.clone(),
            run: run.clone(),
            watcher: runs.feed.watch(run),
            _subscription: runs.cluster.bus.subscribe(run),
            latest: after,
            text_length: 0,
            is_behind: true,
            queue: VecDeque::new(),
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
        access.end_when_revoked(&caller, stream::unfold(Some(self), step).boxed(), std::convert::identity)
    }

    /// `None` means that the client already had the run's last event when it connected.
    async fn next(&mut self) -> Result<Option<RunStreamItem>> {
        loop {
            if let Some(item) = self.queue.pop_front() {
                return Ok(Some(item));
            }

            if std::mem::take(&mut self.is_behind) {
                match self.catch_up().await {
                    Ok(CatchUp::Finished) => return Ok(None),
                    Err(error) if !error.retryable || self.runs.lifecycle.is_draining() => return Err(error),
                    // After a retryable error, the next poll reads the journal again.
                    Ok(CatchUp::MoreToCome) | Err(_) => continue,
                }
            }

            match self.watcher.next().await {
                Signal::Live(message) => self.on_message(&message),
                Signal::Changed => self.is_behind = true,
                Signal::Poll => self.is_behind = !self.runs.feed.is_local(&self.run),
            }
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
            // A gap in another node's text is filled by its draft, which the next poll asks for.
            FeedMessage::Text { after, .. } if !self.runs.feed.is_local(&self.run) => {
                self.is_behind = *after > self.latest;
            }
            FeedMessage::Text { after, offset, .. } => self.is_behind = (*after, *offset) > position,
            FeedMessage::ReadJournal => self.is_behind = true,
            FeedMessage::Draft(draft) => self.queue_draft(draft),
            FeedMessage::Reasoning { after, text } if *after == self.latest => {
                self.queue_live(RunEvent::ReasoningDelta { text: text.clone() });
            }
            FeedMessage::Progress(progress) => self.queue_live(progress.clone().into_event()),
            FeedMessage::Reasoning { .. } | FeedMessage::Released => {}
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

    /// Queues the next batch of stored events, and the turn that the model is writing.
    async fn catch_up(&mut self) -> Result<CatchUp> {
        // The caller is looked up again, so that a deleted key reads nothing more in the second before its stream ends.
        let caller = self.runs.access.restore(&self.caller.stored()).await?;
        let mut tx = self.runs.db.begin(&caller).await?;
        let status = store::status(&mut tx, &self.run, None).await?;
        let events = store::events_after(&mut tx, &self.run, self.latest, BATCH).await?;

        if events.is_empty() && status.is_final() {
            return Ok(CatchUp::Finished);
        }
        if events.is_empty() && self.runs.should_stop_waiting(&self.run, status) {
            let detail = "this node is stopping; resume with GET /v1/runs/{id}/events and Last-Event-ID";
            return Err(Error::new(Code::Unavailable, detail).with_retryable(false));
        }

        self.is_behind = events.len() == BATCH;
        for event in events {
            self.queue_stored(Arc::new(event));
        }

        match self.runs.feed.local_draft(&self.run) {
            Some(draft) => self.queue_draft(&draft),
            None if status == RunStatus::Running => {
                let request = Wake::Draft { run: self.run.clone(), after: self.latest, length: self.text_length };
                self.runs.cluster.bus.announce(&request);
            }
            None => {}
        }
        Ok(CatchUp::MoreToCome)
    }
}
