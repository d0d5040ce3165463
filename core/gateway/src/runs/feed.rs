//! Carries a run's events from its worker to its followers: directly on this node, and through Redis to other nodes.
//!
//! Messages may be lost. A follower notices gaps, and fills them from the journal.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use toolway_egress::Share;
use toolway_llm::Delta;
use toolway_mcp::RawJson;

use super::{Run, RunEvent, StoredEvent};
use crate::{
    base::{CallId, Frame, RunId},
    calls::CallProgress,
    cluster::{Bus, Signal, Signals, Wake, Watcher},
};

/// A longer stored event is not sent through the feed. Followers read it from the journal, once they have room for it.
pub(super) const MAX_LIVE_EVENT_BYTES: usize = 64 * 1024;
/// A longer draft is not sent through Redis. Followers on other nodes get that turn once it is complete.
const MAX_SHARED_DRAFT_BYTES: usize = 1024 * 1024;

/// What a run's worker tells the run's followers. `after` is always the number of the latest stored event.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum FeedMessage {
    Stored(Arc<StoredEvent>),
    /// The journal may have events that the feed has not carried.
    #[serde(rename = "journal")]
    ReadJournal,
    /// For a follower on another node that has asked for it.
    Draft(Draft),
    /// More text of the current turn, which begins at the byte `offset`.
    Text {
        after: i64,
        offset: usize,
        text: String,
    },
    Reasoning {
        after: i64,
        text: String,
    },
    Progress(Progress),
    /// The run as its last commit has left it. Only this node's followers get it, and only if the run is short.
    #[serde(skip)]
    Ended(Box<Run>, usize),
    /// No worker holds the run any more: it has ended, waits for an action, or is back in the queue.
    Released,
}

impl FeedMessage {
    /// The size of its payload, or `None` for a message that has none and must not be dropped.
    fn bytes(&self) -> Option<usize> {
        match self {
            Self::Stored(event) => Some(event.bytes()),
            Self::Draft(Draft { text, .. }) | Self::Text { text, .. } | Self::Reasoning { text, .. } => {
                Some(text.len())
            }
            Self::Progress(progress) => Some(progress.params.as_bytes().len()),
            Self::Ended(_, bytes) => Some(*bytes),
            Self::ReadJournal | Self::Released => None,
        }
    }
}

/// The text so far of the turn that the model is writing.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Draft {
    /// The number of the stored event that the turn follows.
    pub(super) after: i64,
    pub(super) text: String,
}

/// A call's progress. Between nodes it has the form of its event's frame.
#[derive(Clone, Serialize, Deserialize)]
#[serde(into = "Frame", try_from = "Frame")]
pub(super) struct Progress {
    call_id: CallId,
    params: RawJson,
}

impl Progress {
    pub(super) fn into_event(self) -> RunEvent {
        RunEvent::CallProgress { call_id: self.call_id, progress: self.params }
    }
}

impl From<Progress> for Frame {
    fn from(progress: Progress) -> Self {
        Self::of(&progress.into_event())
    }
}

impl TryFrom<Frame> for Progress {
    type Error = &'static str;

    fn try_from(frame: Frame) -> Result<Self, Self::Error> {
        Ok(Self {
            call_id: frame.data.field("call_id").ok_or("`call_id` is missing")?,
            params: frame.data.get("progress").ok_or("`progress` is missing")?,
        })
    }
}

pub(super) struct Feed {
    bus: Arc<Bus>,
    followers: Arc<Signals<RunId, Arc<FeedMessage>>>,
    /// Has an entry for each run that this node is executing, from the first event that this node stores for it.
    drafts: Mutex<HashMap<RunId, Draft>>,
}

impl Feed {
    pub(super) fn new(bus: Arc<Bus>) -> Self {
        Self { bus, followers: Arc::default(), drafts: Mutex::default() }
    }

    /// The messages that wait for the watcher count against `memory`, and are dropped if it has no room.
    pub(super) fn watch(&self, run: &RunId, memory: Share) -> Watcher<RunId, Arc<FeedMessage>> {
        self.followers.watch_within(run, memory)
    }

    /// Whether this node is executing the run.
    pub(super) fn is_local(&self, run: &RunId) -> bool {
        self.drafts.lock().contains_key(run)
    }

    /// A copy of the draft of a run that this node executes, if `is_wanted` accepts it.
    pub(super) fn local_draft(&self, run: &RunId, is_wanted: impl FnOnce(&Draft) -> bool) -> Option<Draft> {
        self.drafts.lock().get(run).filter(|draft| is_wanted(draft)).cloned()
    }

    pub(super) fn wake_all_followers(&self) {
        self.followers.notify_all();
    }

    fn send_locally(&self, run: &RunId, message: FeedMessage) {
        match message.bytes() {
            Some(bytes) => self.followers.send_if_room(run, Arc::new(message), bytes),
            None => self.followers.send(run, Signal::Live(Arc::new(message))),
        }
    }

    fn send_everywhere(&self, run: &RunId, message: FeedMessage) {
        self.bus.publish(run, &message);
        self.send_locally(run, message);
    }

    /// Publishes an event that has been committed.
    pub(super) fn publish_stored(&self, run: &RunId, event: StoredEvent) {
        self.drafts.lock().insert(run.clone(), Draft { after: event.number(), text: String::new() });
        let is_live = event.bytes() <= MAX_LIVE_EVENT_BYTES && !event.is_placeholder();
        self.send_everywhere(
            run,
            if is_live { FeedMessage::Stored(Arc::new(event)) } else { FeedMessage::ReadJournal },
        );
    }

    /// Spares whoever waits for the run on this node from reading it again.
    pub(super) fn publish_ended(&self, run: Run, bytes: usize) {
        self.send_locally(&run.id.clone(), FeedMessage::Ended(Box::new(run), bytes));
    }

    pub(super) fn publish_delta(&self, run: &RunId, delta: Delta) {
        let mut drafts = self.drafts.lock();
        let Some(draft) = drafts.get_mut(run) else { return };
        let message = match delta {
            Delta::Text(text) if !text.is_empty() => {
                let offset = draft.text.len();
                draft.text.push_str(text);
                FeedMessage::Text { after: draft.after, offset, text: text.to_owned() }
            }
            Delta::Reasoning(text) if !text.is_empty() => {
                FeedMessage::Reasoning { after: draft.after, text: text.to_owned() }
            }
            _ => return,
        };
        drop(drafts);
        self.send_everywhere(run, message);
    }

    pub(super) fn publish_progress(&self, CallProgress { run, call, params }: CallProgress) {
        self.send_everywhere(&run, FeedMessage::Progress(Progress { call_id: call, params }));
    }

    /// Tells all nodes that this one has stopped executing the run.
    pub(super) fn publish_released(&self, run: &RunId) {
        self.drafts.lock().remove(run);
        self.bus.announce(&Wake::Released(run.clone()));
        self.on_released(run);
    }

    pub(super) fn on_released(&self, run: &RunId) {
        self.send_locally(run, FeedMessage::Released);
    }

    /// A message that this release cannot read is dropped, as if it had been lost.
    pub(super) fn on_remote_message(&self, run: &RunId, json: &[u8]) {
        if let Ok(message) = serde_json::from_slice(json) {
            self.send_locally(run, message);
        }
    }

    /// Makes the followers on other nodes catch up with the turns that are being written here. A follower may have asked
    /// for a draft while this node was not connected. It would not ask again until the model wrote more.
    pub(super) fn on_connected(&self) {
        for (run, _) in self.drafts.lock().iter().filter(|(_, draft)| !draft.text.is_empty()) {
            self.bus.publish(run, &FeedMessage::ReadJournal);
        }
    }

    /// Redis has begun to deliver the run's messages. Its followers here may have missed earlier ones.
    pub(super) fn on_subscribed(&self, run: &RunId) {
        if !self.is_local(run) {
            self.send_locally(run, FeedMessage::ReadJournal);
        }
    }

    /// Sends the draft to a follower on another node that has only its first `length` bytes.
    pub(super) fn on_draft_wanted(&self, run: &RunId, after: i64, length: usize) {
        // The lock is held while publishing, so that no later delta can overtake the draft.
        let drafts = self.drafts.lock();
        if let Some(draft) = drafts.get(run)
            && draft.after == after
            && draft.text.len() > length
            && draft.text.len() < MAX_SHARED_DRAFT_BYTES
        {
            self.bus.publish(run, &FeedMessage::Draft(draft.clone()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::json;

    /// During an upgrade, nodes of two releases exchange these.
    #[test]
    fn messages_keep_their_released_form() {
        for text in [
            r#"{"stored":{"id":2,"name":"round.started","data":{"round":1}}}"#,
            r#""journal""#,
            r#"{"draft":{"after":2,"text":"He"}}"#,
            r#"{"text":{"after":2,"offset":2,"text":"llo"}}"#,
            r#"{"reasoning":{"after":2,"text":"Hm"}}"#,
            r#"{"progress":{"id":null,"name":"tool_call.progress","data":{"call_id":"c","progress":{"total":2}}}}"#,
        ] {
            assert_eq!(json::to_text(&serde_json::from_str::<FeedMessage>(text).unwrap()), text);
        }
    }
}
