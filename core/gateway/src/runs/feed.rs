//! Carries a run's events to those who follow it: straight from its worker, on this node or by way of Redis, and
//! otherwise from the journal.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use toolway_llm::Delta;
use toolway_mcp::RawJson;

use super::{RunEvent, RunStatus, event::is_last, store};
use crate::{
    Code, Error, Frame, Frames, Gateway, Result,
    access::Caller,
    cluster::{Bus, Signal, Signals, Subscription, Wake, Watcher},
};

const BATCH: usize = 100;
/// Other nodes read a longer event from the journal.
const MAX_SHARED_EVENT: usize = 64 * 1024;
/// Their readers get a longer turn only once it is complete.
const MAX_SHARED_DRAFT: usize = 1024 * 1024;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Live {
    Stored(Frame),
    /// There is more in the journal.
    Journal,
    /// The turn so far, for a reader on another node that has asked.
    Draft {
        after: i64,
        text: String,
    },
    /// Follows the stored event `after`, and `offset` bytes of the turn's text.
    Text {
        after: i64,
        offset: usize,
        text: String,
    },
    Reasoning {
        after: i64,
        text: String,
    },
    Progress(Frame),
    /// The worker has let go of the run.
    Released,
}

/// The turn that is being written: the stored event that it follows, and its text so far.
type Drafts = HashMap<String, (i64, String)>;

/// This node's state for runs.
pub(crate) struct Runs {
    bus: Arc<Bus>,
    /// Tells a run's worker that one of its calls has changed.
    pub(crate) wakes: Arc<Signals<()>>,
    pub(super) feed: Arc<Signals<Arc<Live>>>,
    /// Has each run that this node is working on.
    drafts: Mutex<Drafts>,
}

impl Runs {
    pub(crate) fn new(bus: Arc<Bus>) -> Self {
        Self { bus, wakes: Arc::default(), feed: Arc::default(), drafts: Mutex::default() }
    }

    fn drafts(&self) -> MutexGuard<'_, Drafts> {
        self.drafts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// To the readers on this node.
    pub(crate) fn deliver(&self, run: &str, live: Live) {
        self.feed.send(run, Signal::Live(Arc::new(live)));
    }

    fn send(&self, run: &str, live: Live) {
        let is_long = matches!(&live, Live::Stored(frame) if frame.data.as_bytes().len() > MAX_SHARED_EVENT);
        self.bus.publish(run, if is_long { &Live::Journal } else { &live });
        self.deliver(run, live);
    }

    /// Its readers may have missed what came before.
    pub(crate) fn report_subscribed(&self, run: &str) {
        if !self.is_here(run) {
            self.deliver(run, Live::Journal);
        }
    }

    /// It is published under the lock, so that no later delta can overtake it.
    pub(crate) fn offer_draft(&self, run: &str, after: i64, length: usize) {
        let drafts = self.drafts();
        let is_wanted =
            |draft: &&(i64, String)| draft.0 == after && (length + 1..MAX_SHARED_DRAFT).contains(&draft.1.len());
        if let Some((_, text)) = drafts.get(run).filter(is_wanted) {
            self.bus.publish(run, &Live::Draft { after, text: text.clone() });
        }
    }

    pub(crate) fn report_halt(&self) {
        self.feed.stir();
    }

    pub(super) fn report_stored(&self, run: &str, frame: Frame) {
        self.drafts().insert(run.to_owned(), (frame.id.unwrap_or_default(), String::new()));
        self.send(run, Live::Stored(frame));
    }

    pub(super) fn report_delta(&self, run: &str, delta: Delta) {
        let mut drafts = self.drafts();
        let Some((after, draft)) = drafts.get_mut(run) else { return };
        let live = match delta {
            Delta::Text(text) if !text.is_empty() => {
                draft.push_str(text);
                Live::Text { after: *after, offset: draft.len() - text.len(), text: text.to_owned() }
            }
            Delta::Reasoning(text) if !text.is_empty() => Live::Reasoning { after: *after, text: text.to_owned() },
            _ => return,
        };
        drop(drafts);
        self.send(run, live);
    }

    pub(crate) fn report_progress(&self, run: &str, call_id: &str, progress: RawJson) {
        self.send(run, Live::Progress(Frame::of(&RunEvent::CallProgress { call_id: call_id.to_owned(), progress })));
    }

    pub(super) fn let_go(&self, run: &str) {
        self.drafts().remove(run);
        self.bus.announce(&Wake::Released(run.to_owned()));
        self.report_released(run);
    }

    pub(crate) fn report_released(&self, run: &str) {
        self.deliver(run, Live::Released);
    }

    pub(super) fn is_here(&self, run: &str) -> bool {
        self.drafts().contains_key(run)
    }
}

impl Gateway {
    /// Whether a node that is stopping should wait no longer for a run. It waits for one that some worker is busy with.
    pub(super) fn gives_up_on(&self, run: &str, status: RunStatus) -> bool {
        let is_stuck = || status == RunStatus::RequiresAction || !self.is_handing_over();
        self.is_stopping() && !self.runs.is_here(run) && (self.halting.is_cancelled() || is_stuck())
    }
}

/// One reader's place in a run's events.
pub(super) struct Follower {
    gateway: Arc<Gateway>,
    caller: Caller,
    id: String,
    watcher: Watcher<Arc<Live>>,
    _subscription: Subscription,
    /// The latest stored event that it has, and how much text of the turn after that.
    latest: i64,
    text_length: usize,
    /// Whether the journal is to be read before waiting.
    pub(super) is_behind: bool,
    ready: VecDeque<Frame>,
}

impl Follower {
    pub(super) fn new(gateway: &Arc<Gateway>, caller: &Caller, id: &str, after: i64) -> Self {
        Self {
            gateway: gateway.clone(),
            caller: caller.clone(),
            id: id.to_owned(),
            watcher: gateway.runs.feed.watch(id),
            _subscription: gateway.bus.subscribe(id),
            latest: after,
            text_length: 0,
            is_behind: true,
            ready: VecDeque::new(),
        }
    }

    pub(super) fn frames(self) -> Frames {
        let step = async |follower: Option<Self>| {
            let mut follower = follower?;
            let next = follower.next().await.transpose()?;
            let goes_on = next.as_ref().is_ok_and(|frame| !is_last(&frame.name));
            Some((next, goes_on.then_some(follower)))
        };
        stream::unfold(Some(self), step).boxed()
    }

    /// `None` means that the reader had the run's last event already.
    async fn next(&mut self) -> Result<Option<Frame>> {
        loop {
            if let Some(frame) = self.ready.pop_front() {
                return Ok(Some(frame));
            }
            if std::mem::take(&mut self.is_behind) {
                match self.catch_up().await {
                    Ok(false) => return Ok(None),
                    Err(error) if !error.retryable || self.gateway.draining.is_cancelled() => return Err(error),
                    Ok(true) | Err(_) => continue,
                }
            }
            match self.watcher.next().await {
                Signal::Live(live) => self.take(&live),
                Signal::Changed => self.is_behind = true,
                Signal::Poll => self.is_behind = !self.gateway.runs.is_here(&self.id),
            }
        }
    }

    fn push_stored(&mut self, frame: Frame) {
        (self.latest, self.text_length) = (self.latest + 1, 0);
        self.ready.push_back(frame);
    }

    fn take(&mut self, live: &Live) {
        match live {
            Live::Stored(frame) if frame.id == Some(self.latest + 1) => self.push_stored(frame.clone()),
            Live::Stored(frame) => self.is_behind = frame.id > Some(self.latest),
            Live::Text { after, offset, text } if (*after, *offset) == (self.latest, self.text_length) => {
                self.text_length += text.len();
                self.ready.push_back(Frame::of(&RunEvent::TextDelta { text: text.clone() }));
            }
            // The rest of another node's turn comes with the draft, which the next poll asks for.
            Live::Text { after, .. } if !self.gateway.runs.is_here(&self.id) => self.is_behind = *after > self.latest,
            Live::Text { after, offset, .. } => self.is_behind = (*after, *offset) > (self.latest, self.text_length),
            Live::Journal => self.is_behind = true,
            Live::Draft { after, text } => self.take_draft(*after, text),
            Live::Reasoning { after, text } if *after == self.latest => {
                self.ready.push_back(Frame::of(&RunEvent::ReasoningDelta { text: text.clone() }));
            }
            Live::Progress(frame) => self.ready.push_back(frame.clone()),
            Live::Reasoning { .. } | Live::Released => {}
        }
    }

    fn take_draft(&mut self, after: i64, text: &str) {
        if after == self.latest && text.len() > self.text_length {
            self.text_length = text.len();
            self.ready.push_back(Frame::of(&RunEvent::TextSnapshot { text: text.to_owned() }));
        }
    }

    /// `false` means that there is nothing more to come.
    async fn catch_up(&mut self) -> Result<bool> {
        // A key that has been deleted reads nothing more, not even in the second before its stream ends.
        let caller = self.gateway.restore(&self.caller.stored()).await?;
        let mut tx = self.gateway.db.begin(&caller).await?;
        let status = store::status(&mut tx, &self.id, None).await?.ok_or_else(|| Error::not_found("run", &self.id))?;
        let frames = store::events_after(&mut tx, &self.id, self.latest, BATCH).await?;
        if frames.is_empty() && !matches!(status, RunStatus::Queued | RunStatus::Running | RunStatus::RequiresAction) {
            return Ok(false);
        }
        if frames.is_empty() && self.gateway.gives_up_on(&self.id, status) {
            let detail = "this node is stopping; resume with GET /v1/runs/{id}/events and Last-Event-ID";
            return Err(Error::new(Code::Unavailable, detail).with(|failure| failure.retryable = false));
        }
        self.is_behind = frames.len() == BATCH;
        frames.into_iter().for_each(|frame| self.push_stored(frame));
        let draft = self.gateway.runs.drafts().get(&self.id).cloned();
        match draft {
            Some((after, text)) => self.take_draft(after, &text),
            None if status == RunStatus::Running => {
                let (run, after, length) = (self.id.clone(), self.latest, self.text_length);
                self.gateway.bus.announce(&Wake::Draft { run, after, length });
            }
            None => {}
        }
        Ok(true)
    }
}
