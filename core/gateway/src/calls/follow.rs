//! Follows a call to its end, on whichever node it runs.

use std::{collections::HashSet, sync::Arc, time::Duration};

use futures_util::{
    StreamExt,
    future::BoxFuture,
    stream::{self, BoxStream},
};
use serde::Serialize;
use tokio::time::{Instant, timeout_at};
use toolway_mcp::RawJson;
use utoipa::ToSchema;

use super::{
    CallStatus, Calls, LogGuard, Outcome,
    log::LogEntry,
    updates::{Subscription, Update, Updates},
};
use crate::{
    access::Caller,
    actions::{Action, ActionKind},
    base::{ActionId, CallId, Code, Error},
    failure::{CallError, Dispatch, Failure},
    limits::ROOM_PATIENCE,
};

/// How long a stream whose call has ended waits for the events that are still on their way from another node.
const LATE_EVENTS_WAIT: Duration = Duration::from_millis(250);

/// The events of a call. The last item is a [`CallEvent::Result`] or an error.
pub type CallEvents = BoxStream<'static, Result<CallEvent, CallError>>;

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
    /// The state that earlier calls left at the server was lost before this call. The result follows.
    #[serde(rename = "session.reset")]
    SessionReset {},
    /// The MCP result. It is the last event.
    #[schema(value_type = Object)]
    Result(RawJson),
    /// Why the call has no result. It is the last event.
    Error(Box<Failure>),
}

/// What a follower passes on.
enum Step {
    Event(CallEvent),
    /// All of the call's pending actions, of which at least one has not been announced yet.
    Actions(Vec<Action>),
    Ended(Outcome),
    /// The call's row says that it has ended. Reading the row may have overtaken the call's last updates.
    EndedInRow(Outcome),
}

/// Reads a call's updates, and its row whenever an update asks for that.
pub(super) struct Follower {
    calls: Arc<Calls>,
    caller: Caller,
    id: CallId,
    local: Subscription,
    /// Set if another node has started the call.
    remote: Option<Remote>,
    announced: HashSet<ActionId>,
}

struct Remote {
    /// `None` once the connection has broken. The follower then polls the row.
    updates: Option<BoxStream<'static, Update>>,
    /// If that node dies while the call has no row, this node has to log the call.
    log_entry: LogEntry,
}

impl Calls {
    /// The events of a durable call from now on, starting with its pending actions.
    pub(crate) fn follow(self: &Arc<Self>, caller: &Caller, id: &CallId) -> CallEvents {
        Follower::of_durable(self, caller, id).events()
    }
}

impl Follower {
    /// For a call that this request has started.
    pub(super) fn new(calls: &Arc<Calls>, caller: &Caller, log: LogGuard<'_>, updates: Updates) -> Box<Self> {
        let id = updates.id().clone();
        let log_entry = log.into_entry();
        let (local, remote) = match updates {
            Updates::Local(subscription) => (subscription, None),
            Updates::Remote { stream, .. } => {
                (Subscription::new(calls, caller, &id), Some(Remote { updates: Some(stream), log_entry }))
            }
        };
        Box::new(Self { calls: calls.clone(), caller: caller.clone(), id, local, remote, announced: HashSet::new() })
    }

    /// For a call that has a row already.
    pub(super) fn of_durable(calls: &Arc<Calls>, caller: &Caller, id: &CallId) -> Box<Self> {
        let mut local = Subscription::new(calls, caller, id);
        local.poll_row();
        local.checks_row_first = true;
        let announced = HashSet::new();
        Box::new(Self { calls: calls.clone(), caller: caller.clone(), id: id.clone(), local, remote: None, announced })
    }

    pub(super) fn id(&self) -> &CallId {
        &self.id
    }

    /// Waits for the result, or until the call needs an action.
    pub(super) fn answer(mut self: Box<Self>) -> BoxFuture<'static, Outcome> {
        Box::pin(async move {
            loop {
                match self.next_step().await {
                    Step::Event(_) => {}
                    Step::Ended(outcome) | Step::EndedInRow(outcome) => return outcome,
                    Step::Actions(actions) => return Err(action_required(actions).for_call(&self.id)),
                }
            }
        })
    }

    pub(super) fn events(self: Box<Self>) -> CallEvents {
        let batches = stream::unfold(Some(self), async |follower| {
            let mut follower = follower?;
            let events = match follower.next_step().await {
                Step::Ended(outcome) => return Some((final_events(outcome), None)),
                Step::EndedInRow(outcome) => {
                    let late = stream::iter(follower.late_events().await).map(Ok);
                    return Some((late.chain(final_events(outcome)).boxed(), None));
                }
                Step::Event(event) => vec![event],
                Step::Actions(mut actions) => {
                    actions.retain(|action| follower.announced.insert(action.id.clone()));
                    actions.into_iter().map(|action| CallEvent::ActionRequired(Box::new(action))).collect()
                }
            };
            Some((stream::iter(events).map(Ok).boxed(), Some(follower)))
        });
        batches.flatten().boxed()
    }

    async fn next_step(&mut self) -> Step {
        loop {
            match self.next_update().await {
                Update::Progress(params) => return Step::Event(CallEvent::Progress(params)),
                Update::Log(params) => return Step::Event(CallEvent::Log(params)),
                Update::Ended(outcome) => return Step::Ended(outcome),
                Update::CheckRow => match self.check_row().await {
                    Ok(Some(step)) => return step,
                    Ok(None) => {}
                    Err(failure) => return Step::Ended(Err(failure.for_call(&self.id))),
                },
            }
        }
    }

    /// The progress and log messages that were sent before the call ended, and have not been passed on yet.
    async fn late_events(&mut self) -> Vec<CallEvent> {
        let is_connected = self.remote.as_ref().is_some_and(|remote| remote.updates.is_some());
        let deadline = Instant::now() + if is_connected { LATE_EVENTS_WAIT } else { Duration::ZERO };
        let mut events = Vec::new();
        loop {
            match timeout_at(deadline, self.next_update()).await {
                Ok(Update::Progress(params)) => events.push(CallEvent::Progress(params)),
                Ok(Update::Log(params)) => events.push(CallEvent::Log(params)),
                Ok(Update::CheckRow) => {}
                Ok(Update::Ended(_)) | Err(_) => return events,
            }
        }
    }

    async fn next_update(&mut self) -> Update {
        if let Some(remote) = &mut self.remote
            && let Some(updates) = &mut remote.updates
        {
            // The poll is for a read that has failed, and for noticing that this node is stopping.
            let update = tokio::select! {
                biased;
                update = updates.next() => update,
                () = self.local.until_polled_change() => Some(Update::CheckRow),
            };
            if update.is_none() {
                remote.updates = None;
            }
            return update.unwrap_or(Update::CheckRow);
        }
        self.local.next().await
    }

    /// `None` means that there is nothing new.
    async fn check_row(&mut self) -> Result<Option<Step>, CallError> {
        let lifecycle = &self.calls.lifecycle;
        let read = match self.calls.read_row(&self.caller, &self.id, ROOM_PATIENCE).await {
            Ok(read) => read,
            // The call goes on during an outage of the database, and the next poll looks again.
            Err(error) if error.retryable && !lifecycle.is_draining() => {
                self.local.known_state = None;
                self.local.poll_row();
                return Ok(None);
            }
            Err(error) => return Err(CallError::maybe_sent(error)),
        };
        let Some(call) = &read.call else { return self.ensure_running_without_row().map(|()| None) };
        self.local.known_state = read.state;
        self.local.poll_row();

        let open = call.open_actions();
        if open.iter().any(|action| !self.announced.contains(&action.id)) {
            return Ok(Some(Step::Actions(open)));
        }

        let outlasts_this_node = self.remote.is_some() && lifecycle.is_halting() && call.finished_at.is_none();
        if outlasts_this_node || (call.status == CallStatus::RequiresAction && lifecycle.is_draining()) {
            let detail = "this node is stopping; GET /v1/calls/{id} follows the call from any node";
            return Err(CallError::maybe_sent(Error::new(Code::Unavailable, detail)));
        }
        Ok(call.clone().into_outcome().map(Step::EndedInRow))
    }

    /// A call without a row is still running only if its task is, on this node or on the one that started it.
    fn ensure_running_without_row(&self) -> Result<(), CallError> {
        match &self.remote {
            Some(Remote { updates: None, log_entry }) => {
                self.calls.log.record(log_entry, &Err(CallError::interrupted()));
                Err(CallError::interrupted())
            }
            None if self.local.has_row() && self.local.cancel_on_drop.is_none() => {
                Err(CallError::maybe_sent(Error::not_found("call", &self.id)))
            }
            _ => Ok(()),
        }
    }
}

/// The events that end a call's stream.
pub(super) fn final_events(outcome: Outcome) -> CallEvents {
    let events = match outcome {
        Ok(answer) if answer.session_reset => {
            vec![Ok(CallEvent::SessionReset {}), Ok(CallEvent::Result(answer.result))]
        }
        Ok(answer) => vec![Ok(CallEvent::Result(answer.result))],
        Err(failure) => vec![Err(failure)],
    };
    stream::iter(events).boxed()
}

/// A call that waits for the answer to a question has been sent. One that waits for an approval has not.
fn action_required(actions: Vec<Action>) -> CallError {
    let has_question = actions.iter().any(|action| action.kind == ActionKind::Input);
    let dispatch = if has_question { Dispatch::MaybeSent } else { Dispatch::NotSent };
    let detail = "the call waits for its actions: answer them, then GET /v1/calls/{id}?wait=30";
    CallError { actions, ..CallError::new(Error::new(Code::ActionRequired, detail), dispatch) }
}
