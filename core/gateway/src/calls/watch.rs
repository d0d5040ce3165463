//! Follows a call to its end, wherever it runs.

use std::{
    collections::{HashSet, VecDeque},
    sync::Arc,
};

use futures_util::{StreamExt, stream};
use serde::Serialize;
use tokio_util::sync::DropGuard;
use toolway_mcp::RawJson;
use utoipa::ToSchema;

use super::{Answer, Call, CallStatus, interrupted, log::LogEntry, own, store};
use crate::{
    Code, Error, Failure, Frame, Frames, Gateway, Result,
    access::Caller,
    actions::{Action, ActionStatus},
    cluster::{Signal, Watcher},
};

/// An event of a streamed call.
#[derive(Debug, Serialize, ToSchema)]
#[serde(tag = "event", content = "data", rename_all = "snake_case")]
#[non_exhaustive]
pub enum CallEvent {
    /// The parameters of the server's `notifications/progress`.
    #[schema(value_type = Object)]
    Progress(RawJson),
    /// The parameters of the server's `notifications/message`.
    #[schema(value_type = Object)]
    Log(RawJson),
    /// The call waits for this action. The stream stays open.
    #[serde(rename = "action.required")]
    ActionRequired(Box<Action>),
    /// The state that earlier calls left at the server was lost before this one. It precedes the result.
    #[serde(rename = "session.reset")]
    SessionReset {},
    /// The MCP result. It is the last event.
    #[schema(value_type = Object)]
    Result(RawJson),
    /// The problem. It is the last event.
    Error(Box<Failure>),
}

pub(super) enum Live {
    Frame(Frame),
    Ended(Result<Answer>),
}

/// What a watch hears. These cross the hop, from a watch on the call's worker to one where its caller is.
enum Cue {
    Live(Arc<Live>),
    /// The row is to be read.
    Behind,
}

const BEHIND: &str = "behind";
const FAILED: &str = "failed";

impl Cue {
    fn write(&self) -> Frame {
        let Self::Live(live) = self else { return Frame::new(BEHIND, RawJson::empty_object()) };
        match &**live {
            Live::Frame(frame) => frame.clone(),
            Live::Ended(Ok(answer)) => answer.to_frame(),
            Live::Ended(Err(error)) => Frame::new(FAILED, RawJson::of(error)),
        }
    }

    fn read(frame: Frame, call_id: &str) -> Self {
        Self::Live(Arc::new(match &*frame.name {
            BEHIND => return Self::Behind,
            FAILED => Live::Ended(Err(frame.data.read().unwrap_or_else(Error::internal))),
            _ => Answer::from_frame(call_id, &frame).map_or(Live::Frame(frame), |answer| Live::Ended(Ok(answer))),
        }))
    }
}

enum Update {
    Frame(Frame),
    /// The open actions, of which at least one is new.
    Actions(Vec<Action>),
    Ended(Result<Answer>),
}

pub(super) struct Watch {
    gateway: Arc<Gateway>,
    caller: Caller,
    pub(super) id: String,
    watcher: Watcher<Arc<Live>>,
    /// Whether the call is known to have a row. Until then, waiting makes no query.
    pub(super) is_durable: bool,
    /// Whether the row is to be read before waiting.
    pub(super) is_behind: bool,
    announced: HashSet<String>,
    /// Cancels a call that has no row when its watcher leaves.
    pub(super) cancel_on_drop: Option<DropGuard>,
    /// For a call that another node has started: its entry for the log, and the cues from there until they break off.
    relayed: Option<LogEntry>,
    relay: Option<Frames>,
}

impl Call {
    /// How a durable call has ended.
    pub(super) fn outcome(self) -> Option<Result<Answer>> {
        match (self.result, self.error) {
            (Some(result), _) => Some(Ok(Answer::new(self.id, result, self.session_reset))),
            (None, error) => error.map(|failure| Err(failure.into())),
        }
    }

    pub(crate) fn open_actions(&self) -> Vec<Action> {
        self.actions.iter().filter(|action| action.status == ActionStatus::Pending).cloned().collect()
    }
}

impl Watch {
    pub(super) fn new(gateway: &Arc<Gateway>, caller: &Caller, id: &str) -> Self {
        Self {
            gateway: gateway.clone(),
            caller: caller.clone(),
            id: id.to_owned(),
            watcher: gateway.calls.signals.watch(id),
            is_durable: false,
            is_behind: false,
            announced: HashSet::new(),
            cancel_on_drop: None,
            relayed: None,
            relay: None,
        }
    }

    pub(super) fn relayed(gateway: &Arc<Gateway>, caller: &Caller, entry: LogEntry, cues: Frames) -> Self {
        let watch = Self::new(gateway, caller, &entry.record.id);
        Self { relayed: Some(entry), relay: Some(cues), ..watch }
    }

    /// The cues, for a watch on another node.
    pub(super) fn cues(self) -> Frames {
        let step = async |watch: Option<Self>| {
            let mut watch = watch?;
            let cue = watch.cue().await;
            watch.is_durable |= matches!(cue, Cue::Behind);
            let goes_on = !matches!(&cue, Cue::Live(live) if matches!(**live, Live::Ended(_)));
            Some((Ok(cue.write()), goes_on.then_some(watch)))
        };
        stream::unfold(Some(self), step).boxed()
    }

    async fn cue(&mut self) -> Cue {
        if std::mem::take(&mut self.is_behind) {
            return Cue::Behind;
        }
        if let Some(relay) = &mut self.relay {
            if let Some(Ok(frame)) = relay.next().await {
                return Cue::read(frame, &self.id);
            }
            self.relay = None;
            return Cue::Behind;
        }
        loop {
            match self.watcher.next().await {
                Signal::Live(live) => return Cue::Live(live),
                Signal::Poll if !self.is_durable => {}
                Signal::Changed | Signal::Poll => return Cue::Behind,
            }
        }
    }

    async fn next(&mut self) -> Update {
        loop {
            let caught_up = match self.cue().await {
                Cue::Live(live) => match &*live {
                    Live::Frame(frame) => return Update::Frame(frame.clone()),
                    Live::Ended(outcome) => return Update::Ended(outcome.clone()),
                },
                Cue::Behind => self.catch_up().await,
            };
            match caught_up {
                Ok(Some(update)) => return update,
                Ok(None) => {}
                // The call goes on without the database, and the next poll looks again.
                Err(error) if error.retryable && !self.gateway.is_stopping() => self.is_durable = true,
                Err(error) => return Update::Ended(Err(error.with(|it| it.call_id = Some(self.id.clone())))),
            }
        }
    }

    /// Whether a call that has no row is over.
    fn without_row(&self) -> Result<Option<Update>> {
        match &self.relayed {
            Some(entry) if self.relay.is_none() => {
                self.gateway.calls.log.record(entry, &Err(entry.record.own(interrupted())));
                Err(interrupted())
            }
            None if self.is_durable && self.cancel_on_drop.is_none() => Err(Error::not_found("call", &self.id)),
            _ => Ok(None),
        }
    }

    async fn catch_up(&mut self) -> Result<Option<Update>> {
        let call = store::get(&mut self.gateway.db.begin(&self.caller).await?, &self.id).await?;
        let Some(call) = call.filter(|call| call.arguments.is_some()) else { return self.without_row() };
        self.is_durable = true;
        let open = call.open_actions();
        if open.iter().any(|action| !self.announced.contains(&action.id)) {
            return Ok(Some(Update::Actions(open)));
        }
        let is_left = self.relayed.is_some() && self.gateway.halting.is_cancelled() && call.finished_at.is_none();
        if is_left || (call.status == CallStatus::RequiresAction && self.gateway.is_stopping()) {
            let detail = "this node is stopping; GET /v1/calls/{id} follows the call from any node";
            return Err(Error::new(Code::Unavailable, detail).with(|failure| failure.retryable = false));
        }
        Ok(call.outcome().map(Update::Ended))
    }

    /// Waits for the result, or until the call needs an action.
    pub(super) async fn answer(mut self) -> Result<Answer> {
        loop {
            match self.next().await {
                Update::Frame(_) => {}
                Update::Ended(outcome) => return outcome,
                Update::Actions(actions) => {
                    let is_sent = actions.iter().any(|action| action.request.is_some());
                    let detail = "the call waits for its actions: answer them, then GET /v1/calls/{id}?wait=30";
                    let error = Error::new(Code::ActionRequired, detail).dispatched(is_sent);
                    return Err(own(&self.id, error.with(|failure| failure.actions = actions)));
                }
            }
        }
    }

    pub(super) fn frames(self) -> Frames {
        let step = async |watch: Option<Self>| {
            let mut watch = watch?;
            let frames: VecDeque<_> = match watch.next().await {
                Update::Frame(frame) => [Ok(frame)].into(),
                Update::Actions(actions) => (actions.into_iter())
                    .filter(|action| watch.announced.insert(action.id.clone()))
                    .map(|action| Ok(Frame::of(&CallEvent::ActionRequired(Box::new(action)))))
                    .collect(),
                Update::Ended(outcome) => {
                    let reset = outcome
                        .as_ref()
                        .is_ok_and(|it| it.session_reset)
                        .then(|| Ok(Frame::of(&CallEvent::SessionReset {})));
                    return Some((
                        reset.into_iter().chain([outcome.map(|it| Frame::new("result", it.result))]).collect(),
                        None,
                    ));
                }
            };
            Some((frames, Some(watch)))
        };
        stream::unfold(Some(self), step).flat_map(stream::iter).boxed()
    }
}
