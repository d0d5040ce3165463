//! Carries a run's events from its worker to those who follow it, on this node and by way of Redis.

use std::{collections::HashMap, sync::Arc};

use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};
use toolway_llm::Delta;
use toolway_mcp::RawJson;

use super::RunEvent;
use crate::{
    Frame,
    cluster::{Bus, Signal, Signals, Wake},
};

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

    pub(super) fn drafts(&self) -> MutexGuard<'_, Drafts> {
        self.drafts.lock()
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
