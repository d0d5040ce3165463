//! Finds out whether a plain call had been sent when its client hung up, and which rules had matched it.
//!
//! The node that got the request logs the call. If it has passed the call on to a worker, only the worker knows whether
//! the call was sent. The worker writes that down in a note when the RPC breaks off, and the logging node asks for it.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use tokio::time::timeout;
use toolway_egress::{SendTracker, SentFlag};

use super::{Calls, Outcome, ProposedCall, call::with_trail, log::LogEntry};
use crate::{
    access::Caller,
    base::{CallId, ExpiringMap, Expiry, Result, Trail},
    failure::{CallError, Dispatch},
    rpc::{Json, NodeRequest},
    sessions::RemoteAttempt,
};

/// How long a worker that is asked waits for the note. The question can arrive before it has noticed the broken RPC.
const WAIT_FOR_NOTE: Duration = Duration::from_secs(1);
/// How long to wait for the worker's answer. Without one, the call is logged as possibly sent.
const WAIT_FOR_ANSWER: Duration = Duration::from_secs(2);
const MAX_NOTES: u64 = 10_000;

/// How far a call has got from this node. Clones share the record.
#[derive(Clone, Default)]
pub(crate) struct SendState {
    /// Set once the call may reach its server from this node.
    pub(super) sent: SentFlag,
    pub(crate) remote_attempt: RemoteAttempt,
    /// The rules that have matched, once the call has been admitted on this node.
    pub(super) rules: Arc<OnceLock<Vec<String>>>,
}

/// How far a call had got when its client hung up.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct HangUpNote {
    dispatch: Dispatch,
    rules: Vec<String>,
}

impl HangUpNote {
    /// For a call of which nothing is known.
    const MAYBE_SENT: Self = Self { dispatch: Dispatch::MaybeSent, rules: Vec::new() };

    fn into_outcome(self) -> Outcome {
        with_trail(Err(CallError::cancelled(self.dispatch)), Trail { rules: self.rules, arguments: None })
    }
}

impl SendState {
    /// Call this only after the future that sends the call has been dropped. Until then the call can still leave.
    fn note(&self) -> HangUpNote {
        let dispatch = if self.sent.is_set() { Dispatch::MaybeSent } else { Dispatch::NotSent };
        HangUpNote { dispatch, rules: self.rules.get().cloned().unwrap_or_default() }
    }

    /// The call is about to be stored. That goes on without its client, and so the call may still be sent.
    pub(super) fn mark_stored(&self) {
        self.sent.mark_sent();
    }
}

/// For each call whose request has just broken off on this node, how far it had got.
pub(super) struct HangUpNotes(ExpiringMap<CallId, HangUpNote>);

impl HangUpNotes {
    pub(super) fn new() -> Self {
        Self(ExpiringMap::new(MAX_NOTES, Expiry::AfterWrite(2 * WAIT_FOR_ANSWER)))
    }
}

/// Writes the note for a call if it is dropped before [`HangUpGuard::dismiss`].
pub(crate) struct HangUpGuard<'a> {
    calls: &'a Calls,
    /// `None` if no other node will ask.
    call: Option<(CallId, SendState)>,
}

impl HangUpGuard<'_> {
    pub(crate) fn dismiss(mut self) {
        self.call = None;
    }
}

impl Drop for HangUpGuard<'_> {
    fn drop(&mut self) {
        if let Some((id, send_state)) = &self.call {
            self.calls.hang_ups.0.insert(id.clone(), send_state.note());
            self.calls.report_changed(id);
        }
    }
}

impl Calls {
    /// For the node that holds the call's session. Keep the guard for as long as the call may be sent.
    pub(crate) fn watch_for_hang_up(&self, call: &ProposedCall) -> HangUpGuard<'_> {
        let call = (!self.cluster.is_standalone()).then(|| (call.id.clone(), call.send_state.clone()));
        HangUpGuard { calls: self, call }
    }

    /// Logs a call whose client has hung up, as cancelled.
    pub(super) fn log_abandoned(self: &Arc<Self>, caller: &Caller, entry: LogEntry, send_state: &SendState) {
        let Some(node) = send_state.remote_attempt.node() else {
            return self.log.record(&entry, &send_state.note().into_outcome());
        };

        let (calls, caller) = (self.clone(), caller.clone());
        self.lifecycle.tasks.spawn(async move {
            let _queued = entry.count_as_queued();
            let question = AskIfSent { id: entry.id().clone() };
            let reply = timeout(WAIT_FOR_ANSWER, calls.rpc.send_to(&node, &caller, &question)).await;
            let answer = reply.ok().and_then(|reply| reply.ok()?.outcome.ok());
            let note = answer.map_or(HangUpNote::MAYBE_SENT, |Json(note)| note);
            calls.log.record(&entry, &note.into_outcome());
        });
    }
}

/// Asks whether a call had been sent when its request broke off.
#[derive(Serialize, Deserialize)]
pub(crate) struct AskIfSent {
    id: CallId,
}

impl NodeRequest for AskIfSent {
    const NAME: &str = "ask_if_sent";
    type Handler = Calls;
    type Output = Json<HangUpNote>;

    async fn run(self, calls: Arc<Calls>, _: Caller) -> Result<Json<HangUpNote>> {
        let mut changes = calls.signals.watch(&self.id);
        let noted = async {
            loop {
                match calls.hang_ups.0.get(&self.id) {
                    Some(note) => return note,
                    None => changes.next().await,
                };
            }
        };
        // A call that had ended before its request broke off has no note.
        Ok(Json(timeout(WAIT_FOR_NOTE, noted).await.unwrap_or(HangUpNote::MAYBE_SENT)))
    }
}
