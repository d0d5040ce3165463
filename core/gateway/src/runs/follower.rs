//! Reads a run's events in their order: from the feed, and from the journal whatever the feed has not brought.

use std::{collections::VecDeque, sync::Arc};

use futures_util::{StreamExt, stream};

use super::{RunEvent, RunStatus, event::is_last, feed::Live, store};
use crate::{
    Code, Error, Frame, Frames, Gateway, Result,
    access::Caller,
    cluster::{Signal, Subscription, Wake, Watcher},
};

const BATCH: usize = 100;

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
                    Err(error) if !error.retryable || self.gateway.is_stopping() => return Err(error),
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
        if frames.is_empty() && status.has_ended() {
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
