//! Gives each incoming message to the request that it belongs to, and never to another.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use parking_lot::Mutex;
use serde_json::json;
use tokio::{
    sync::{mpsc, oneshot},
    task::AbortHandle,
    time::Instant,
};
use tokio_util::{
    sync::CancellationToken,
    task::{TaskTracker, task_tracker::TaskTrackerToken},
};

use super::call::{Call, Purpose};
use crate::{
    Error, ErrorKind, Feature, Notice, Options, RawJson, RpcError,
    message::{self, Message},
};

/// A longer notification is dropped: listeners queue them.
const MAX_NOTICE_BYTES: usize = 256 * 1024;
const MAX_QUESTION_BYTES: usize = 1024 * 1024;
const MAX_SERVER_REQUESTS: usize = 256;
/// In a result, apart from its `structuredContent`, which is never taken apart.
pub(super) const MAX_VALUES: usize = 2_000_000;
/// A server that refuses a connection this young, before it has served anything, has hardly restarted.
const YOUNG: Duration = Duration::from_secs(10);

pub(crate) type Outcome = Result<RawJson, Error>;

pub(crate) struct Router {
    pub(crate) options: Options,
    pub(crate) closed: CancellationToken,
    /// Replies and cancellations, which nobody waits for.
    outbox: mpsc::Sender<(RawJson, TaskTrackerToken)>,
    /// Counts those until they have left, so that closing can let them.
    pub(crate) unsent: TaskTracker,
    next_id: AtomicU64,
    opened_at: Instant,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    pending: HashMap<u64, Pending>,
    /// The calls that have become tasks, by their token. Between two polls they have nothing pending.
    tasks: HashMap<u64, Arc<Call>>,
    /// The server's open requests, by their id.
    questions: HashMap<String, AbortHandle>,
    cause_of_close: Option<ErrorKind>,
    /// Whether a request after the handshake has succeeded.
    has_served: bool,
    /// When the server first refused a request since the last one that succeeded.
    failing_since: Option<Instant>,
}

struct Pending {
    call: Arc<Call>,
    reply: oneshot::Sender<Outcome>,
    sent: bool,
}

impl Router {
    pub(crate) fn new(options: Options, outbox: mpsc::Sender<(RawJson, TaskTrackerToken)>) -> Self {
        let (closed, unsent, state) = Default::default();
        Self { options, closed, outbox, unsent, next_id: AtomicU64::new(1), opened_at: Instant::now(), state }
    }

    /// Runs `task` until it or the connection ends.
    pub(crate) fn spawn(&self, task: impl Future<Output: Send> + Send + 'static) -> AbortHandle {
        tokio::spawn(self.closed.clone().run_until_cancelled_owned(task)).abort_handle()
    }

    pub(crate) fn next_id(&self) -> u64 {
        self.next_id.fetch_add(1, Relaxed)
    }

    pub(crate) fn post(&self, message: RawJson) {
        // A server that lets the queue fill up is not reading anyway.
        let _ = self.outbox.try_send((message, self.unsent.token()));
    }

    pub(crate) fn expect(&self, id: u64, call: &Arc<Call>) -> Result<oneshot::Receiver<Outcome>, Error> {
        let mut state = self.state.lock();
        if let Some(cause) = &state.cause_of_close {
            return Err(cause.clone().dispatched(false));
        }
        let (reply, replied) = oneshot::channel();
        state.pending.insert(id, Pending { call: call.clone(), reply, sent: false });
        Ok(replied)
    }

    /// Notes that a request is about to leave. `false` means that it has ended and must not.
    pub(crate) fn mark_sent(&self, id: u64) -> bool {
        let mut state = self.state.lock();
        let Some(pending) = state.pending.get_mut(&id) else { return false };
        pending.sent = true;
        pending.call.sent.store(true, Relaxed);
        true
    }

    /// Notes that not one byte of a request has left after all.
    pub(crate) fn mark_unsent(&self, id: u64) {
        if let Some(pending) = self.state.lock().pending.get_mut(&id) {
            pending.sent = false;
        }
    }

    fn is_sent(&self, id: u64) -> bool {
        self.state.lock().pending.get(&id).is_some_and(|pending| pending.sent)
    }

    /// Stops waiting for a request. `true` means that the server may still be working on it.
    pub(crate) fn abandon(&self, id: u64) -> bool {
        let mut state = self.state.lock();
        let pending = state.pending.remove(&id);
        self.end_if_retired(&mut state);
        pending.is_some_and(|pending| pending.sent)
    }

    pub(crate) fn call(&self, id: u64) -> Option<Arc<Call>> {
        self.state.lock().pending.get(&id).map(|pending| pending.call.clone())
    }

    pub(crate) fn complete(&self, id: u64, outcome: Outcome) {
        let mut state = self.state.lock();
        let Some(pending) = state.pending.remove(&id) else { return };
        state.has_served |= outcome.is_ok() && matches!(pending.call.purpose, Purpose::Work | Purpose::Upkeep);
        if outcome.is_ok() {
            state.failing_since = None;
        }
        drop(state);
        let limit = self.options.max_result_bytes;
        let outcome = match outcome {
            Ok(result) if result.as_bytes().len() > limit => Err(ErrorKind::TooLarge(limit).dispatched(true)),
            Ok(result) if is_too_dense(&result) => {
                Err(ErrorKind::Unsupported(format!("the answer has more than {MAX_VALUES} JSON values"))
                    .dispatched(true))
            }
            other => other,
        };
        let _ = pending.reply.send(outcome);
    }

    /// Ends the connection and every request on it.
    pub(crate) fn close(&self, cause: ErrorKind) {
        let mut state = self.state.lock();
        state.cause_of_close.get_or_insert_with(|| cause.clone());
        self.end(&mut state, &cause);
    }

    /// Takes no more requests, because the server has forgotten the session. Those on their way are left to learn
    /// from their own responses whether they were refused; the connection ends with the last of them.
    pub(crate) fn retire(&self) {
        let mut state = self.state.lock();
        state.cause_of_close.get_or_insert(ErrorKind::SessionLost);
        self.end_if_retired(&mut state);
    }

    /// Retires the connection, and gives the error of a request that the server has refused for that reason.
    pub(crate) fn lose_session(&self) -> Error {
        self.retire();
        ErrorKind::SessionLost.dispatched(false)
    }

    /// Whether the session has worked, or lasted, so that a refusal which blames it can be believed. A new session's
    /// refusal is about something else, such as a login that the server also calls a session.
    pub(crate) fn is_established(&self) -> bool {
        self.state.lock().has_served || self.opened_at.elapsed() > YOUNG
    }

    /// Notes a refusal. Gives how long requests have been failing, or `None` if this is the first since a success.
    pub(crate) fn note_failure(&self) -> Option<Duration> {
        let mut state = self.state.lock();
        let earlier = state.failing_since.map(|since| since.elapsed());
        state.failing_since.get_or_insert_with(Instant::now);
        earlier
    }

    pub(crate) fn is_open(&self) -> bool {
        self.state.lock().cause_of_close.is_none()
    }

    fn end_if_retired(&self, state: &mut State) {
        if let Some(cause) = state.cause_of_close.clone()
            && state.pending.values().all(|pending| pending.call.purpose != Purpose::Work)
        {
            self.end(state, &cause);
        }
    }

    fn end(&self, state: &mut State, cause: &ErrorKind) {
        for (_, pending) in state.pending.drain() {
            let _ = pending.reply.send(Err(cause.clone().dispatched(pending.sent)));
        }
        self.closed.cancel();
    }

    /// Ends the connection over a message that is too long to read and cannot be told apart.
    pub(crate) fn close_over_size(&self) {
        let limit = self.options.max_result_bytes;
        let cause = ErrorKind::Closed(format!("the server sent a message of more than {limit} bytes"));
        // First, so that the caller who is told does not find the connection open for its next call.
        self.state.lock().cause_of_close.get_or_insert_with(|| cause.clone());
        if let Some(id) = self.only_pending(|call| call.purpose == Purpose::Work) {
            self.complete(id, Err(ErrorKind::TooLarge(limit).dispatched(true)));
        }
        self.close(cause);
    }

    fn only_pending(&self, counts: impl Fn(&Call) -> bool) -> Option<u64> {
        let state = self.state.lock();
        let mut candidates = state.pending.iter().filter(|(_, pending)| pending.sent && counts(&pending.call));
        candidates.next().filter(|_| candidates.next().is_none()).map(|(id, _)| *id)
    }

    /// The request behind a message that names none. Where users share the connection, even the only one in flight
    /// will not do: the message may follow from another user's request that has ended.
    fn source(&self, origin: Option<u64>) -> Option<u64> {
        origin.or_else(|| self.only_pending(|call| call.purpose == Purpose::Work).filter(|_| !self.options.shared))
    }

    /// Takes bytes from the server, which came in answer to the request `origin` or on a shared channel.
    /// `false` means that they are not JSON-RPC.
    pub(crate) fn receive(self: &Arc<Self>, bytes: &Bytes, origin: Option<u64>) -> bool {
        let bytes =
            bytes.strip_prefix("\u{feff}".as_bytes()).map_or_else(|| bytes.clone(), |rest| bytes.slice_ref(rest));
        let Some(messages) = Message::parse(&bytes, origin.is_none()).or_else(|| self.mended_list(&bytes, origin))
        else {
            return false;
        };
        for message in messages {
            match message {
                Message::Reply { id, outcome } => {
                    let refused_probe = || self.only_pending(|call| call.purpose == Purpose::Probe);
                    // A server that could not read a request cannot name it.
                    let is_unread = outcome
                        .as_ref()
                        .is_err_and(|error| matches!(error.code(), RpcError::PARSE_ERROR | RpcError::INVALID_REQUEST));
                    let source = || if is_unread { self.source(origin) } else { origin };
                    let unnamed = || source().or_else(refused_probe).filter(|_| outcome.is_err());
                    // One request's response cannot answer another, and nothing can answer one that has not left.
                    let may_answer = |id: &u64| origin.map_or_else(|| self.is_sent(*id), |origin| origin == *id);
                    if let Some(id) = id.or_else(unnamed).filter(may_answer) {
                        self.complete(id, outcome.map_err(Error::from));
                    }
                }
                Message::Notification { method, params } => self.notice(method, params, origin),
                Message::Request { id, method, params } => self.serve(id, method, params, origin),
            }
        }
        true
    }

    /// Reads a list that is not valid JSON, so that one odd value does not cost every tool. A call's result is never mended.
    fn mended_list(&self, bytes: &[u8], origin: Option<u64>) -> Option<Vec<Message>> {
        // A child's log lines come here too, and are not worth a second parse.
        if self.state.lock().pending.values().all(|pending| pending.call.purpose != Purpose::Upkeep) {
            return None;
        }
        let is_listing = |id: &u64| self.call(*id).is_some_and(|call| call.purpose == Purpose::Upkeep);
        let messages = Message::parse(&message::as_valid_json(bytes).into(), origin.is_none())?;
        matches!(&messages[..], [Message::Reply { id: Some(id), .. }] if is_listing(id)).then_some(messages)
    }

    pub(crate) fn notice(&self, method: String, params: RawJson, origin: Option<u64>) {
        if params.as_bytes().len() > MAX_NOTICE_BYTES {
            return;
        }
        let id_in = |object: &RawJson, key| message::our_id(object.get(key)?.as_str());
        let owner = match method.as_str() {
            Notice::PROGRESS => {
                let Some(call) = id_in(&params, "progressToken").and_then(|token| self.call_by_token(token)) else {
                    return;
                };
                call.restart_clock();
                Some(call)
            }
            "notifications/cancelled" => return self.withdraw(&params),
            "notifications/subscriptions/acknowledged" => {
                let named = params.get("_meta").and_then(|meta| id_in(&meta, "io.modelcontextprotocol/subscriptionId"));
                let Some(call) = origin.or(named).and_then(|id| self.call(id)) else { return };
                Some(call)
            }
            Notice::LOG => self.source(origin).and_then(|id| self.call(id)),
            _ => None,
        };
        let params = self.options.masked(params);
        let notice =
            Notice { method, params, is_claimed: owner.as_ref().is_some_and(|it| it.options.events.is_some()) };
        let is_log = notice.method == Notice::LOG;
        // On a shared connection a log line may tell of any user's call.
        let for_everyone = if is_log { !self.options.shared } else { owner.is_none() };
        if let Some(listener) = self.options.on_notice.as_ref().filter(|_| for_everyone) {
            listener(notice.clone());
        }
        if let Some(call) = owner {
            call.notify(notice);
        }
    }

    fn call_by_token(&self, token: u64) -> Option<Arc<Call>> {
        let state = self.state.lock();
        let later_round = || state.pending.values().find(|pending| pending.call.token == token);
        state.pending.get(&token).or_else(later_round).map(|it| &it.call).or(state.tasks.get(&token)).cloned()
    }

    /// Takes a task's progress until what it gives is dropped.
    pub(crate) fn hear_progress_of(&self, call: &Arc<Call>) -> impl Sized {
        struct Hearing<'a>(&'a Router, u64);
        impl Drop for Hearing<'_> {
            fn drop(&mut self) {
                self.0.state.lock().tasks.remove(&self.1);
            }
        }
        self.state.lock().tasks.insert(call.token, call.clone());
        Hearing(self, call.token)
    }

    /// The server takes back a question of its own, or ends one of our subscriptions.
    fn withdraw(&self, params: &RawJson) {
        let Some(id) = params.get("requestId") else { return };
        let question = self.state.lock().questions.remove(id.as_str());
        if let Some(question) = question {
            return question.abort();
        }
        let is_upkeep = |id: &u64| self.call(*id).is_some_and(|call| call.purpose == Purpose::Upkeep);
        if let Some(id) = message::our_id(id.as_str()).filter(is_upkeep) {
            self.complete(id, Err(ErrorKind::Closed("the server ended the request".into()).dispatched(true)));
        }
    }

    fn serve(self: &Arc<Self>, id: RawJson, method: String, params: RawJson, origin: Option<u64>) {
        if method == "ping" {
            return self.post(message::reply(&id, &Ok(RawJson::empty_object())));
        }
        let call = self.source(origin).and_then(|id| self.call(id));

        let mut state = self.state.lock();
        if state.questions.len() >= MAX_SERVER_REQUESTS || state.questions.contains_key(id.as_str()) {
            return self.post(message::reply(&id, &Err(RpcError::new(RpcError::INTERNAL, "too many open requests"))));
        }
        let (router, key) = (self.clone(), id.to_string());
        let task = self.spawn(async move {
            let outcome = router.ask(&method, params, None, call).await;
            router.state.lock().questions.remove(id.as_str());
            router.post(message::reply(&id, &outcome));
        });
        state.questions.insert(key, task);
    }

    /// Gets the answer to a question from the listener of `call`, or else a refusal.
    pub(crate) async fn ask(
        &self,
        method: &str,
        params: RawJson,
        key: Option<String>,
        call: Option<Arc<Call>>,
    ) -> Result<RawJson, RpcError> {
        if let Some(roots) = self.options.roots.as_ref().filter(|_| method == Feature::Roots.method()) {
            return Ok(RawJson::of(&json!({"roots": roots.iter().map(|uri| json!({"uri": uri})).collect::<Vec<_>>()})));
        }
        let abilities = call.as_ref().and_then(|call| call.options.abilities.as_ref());
        let is_offered = |feature: &Feature| {
            self.options.features.contains(feature) || abilities.is_some_and(|it| it.allow(*feature, &params))
        };
        let feature =
            Feature::of_method(method).filter(is_offered).ok_or_else(|| RpcError::method_not_found(method))?;
        let answer = match call.filter(|_| params.as_bytes().len() <= MAX_QUESTION_BYTES) {
            Some(call) => call.ask(key, feature, self.options.masked(params)).await,
            None => None,
        };
        answer.map_or_else(|| feature.refusal(), Ok)
    }
}

fn is_too_dense(result: &RawJson) -> bool {
    let untouched = || result.get("structuredContent").map_or(0, |content| content.count());
    result.as_bytes().len() > 2 * MAX_VALUES && result.count() - untouched() > MAX_VALUES
}
