//! Tracks a connection's pending requests, and routes each incoming message to the request that it belongs to.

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
    message::{self, Message, Strictness},
};

/// Larger notifications are dropped, because their receivers queue them in memory.
const MAX_NOTICE_BYTES: usize = 256 * 1024;
const MAX_QUESTION_BYTES: usize = 1024 * 1024;
const MAX_SERVER_REQUESTS: usize = 256;
/// The most JSON values that a result may have. `structuredContent` is not counted, because it is never split into
/// values.
pub(super) const MAX_VALUES: usize = 2_000_000;
/// For this long, a connection that has served no request is considered new. A server that refuses so new a session is
/// unlikely to have restarted and lost it.
const YOUNG: Duration = Duration::from_secs(10);

pub(crate) type Outcome = Result<RawJson, Error>;

/// The state that a connection's requests and its transport share.
pub(crate) struct Router {
    pub(crate) options: Options,
    pub(crate) closed: CancellationToken,
    /// The queue of messages that are sent in the background: replies to the server, and cancellations.
    outbox: mpsc::Sender<(RawJson, TaskTrackerToken)>,
    /// Tracks the background messages that have not been sent yet, so that closing can wait for them.
    pub(crate) unsent: TaskTracker,
    next_id: AtomicU64,
    opened_at: Instant,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    pending: HashMap<u64, Pending>,
    /// The calls that have become tasks, by progress token. Between two polls such a call has no entry in `pending`.
    tasks: HashMap<u64, Arc<Call>>,
    /// The Tokio tasks that are answering the server's own requests, by request id.
    questions: HashMap<String, AbortHandle>,
    cause_of_close: Option<ErrorKind>,
    /// Whether a request after the handshake has succeeded.
    has_served: bool,
    /// When the server first refused a request since the last one that succeeded.
    failing_since: Option<Instant>,
}

/// A request that is waiting for its reply.
struct Pending {
    call: Arc<Call>,
    reply: oneshot::Sender<Outcome>,
    sent: bool,
}

impl Router {
    pub(crate) fn new(options: Options, outbox: mpsc::Sender<(RawJson, TaskTrackerToken)>) -> Self {
        Self {
            options,
            closed: CancellationToken::new(),
            outbox,
            unsent: TaskTracker::new(),
            next_id: AtomicU64::new(1),
            opened_at: Instant::now(),
            state: Mutex::default(),
        }
    }

    /// Runs `task` until it or the connection ends.
    pub(crate) fn spawn(&self, task: impl Future<Output: Send> + Send + 'static) -> AbortHandle {
        tokio::spawn(self.closed.clone().run_until_cancelled_owned(task)).abort_handle()
    }

    pub(crate) fn next_id(&self) -> u64 {
        self.next_id.fetch_add(1, Relaxed)
    }

    /// Queues a message to be sent in the background.
    pub(crate) fn post(&self, message: RawJson) {
        // Drop the message if the queue is full: such a server is not reading anyway.
        let _ = self.outbox.try_send((message, self.unsent.token()));
    }

    /// Registers a request as pending, and returns the receiver of its reply. Fails if the connection is closing.
    pub(crate) fn expect(&self, id: u64, call: &Arc<Call>) -> Result<oneshot::Receiver<Outcome>, Error> {
        let mut state = self.state.lock();
        if let Some(cause) = &state.cause_of_close {
            return Err(cause.clone().not_sent());
        }
        let (reply, replied) = oneshot::channel();
        state.pending.insert(id, Pending { call: call.clone(), reply, sent: false });
        Ok(replied)
    }

    /// Records that a request is about to be sent. Returns `false` if it is no longer pending, and must not be sent.
    pub(crate) fn mark_sent(&self, id: u64) -> bool {
        let mut state = self.state.lock();
        let Some(pending) = state.pending.get_mut(&id) else { return false };
        pending.sent = true;
        pending.call.sent.store(true, Relaxed);
        true
    }

    /// Undoes `mark_sent` for a request of which no byte was written.
    pub(crate) fn mark_unsent(&self, id: u64) {
        if let Some(pending) = self.state.lock().pending.get_mut(&id) {
            pending.sent = false;
        }
    }

    fn is_sent(&self, id: u64) -> bool {
        self.state.lock().pending.get(&id).is_some_and(|pending| pending.sent)
    }

    /// Stops waiting for a request. Returns whether the server may still be working on it.
    pub(crate) fn abandon(&self, id: u64) -> bool {
        let mut state = self.state.lock();
        let pending = state.pending.remove(&id);
        self.end_if_retired(&mut state);
        pending.is_some_and(|pending| pending.sent)
    }

    pub(crate) fn call(&self, id: u64) -> Option<Arc<Call>> {
        self.state.lock().pending.get(&id).map(|pending| pending.call.clone())
    }

    /// Delivers a pending request's outcome. A result that is over the limits becomes an error.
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
            Ok(result) if result.as_bytes().len() > limit => Err(ErrorKind::TooLarge(limit).maybe_sent()),
            Ok(result) if is_too_dense(&result) => {
                Err(ErrorKind::Unsupported(format!("the answer has more than {MAX_VALUES} JSON values")).maybe_sent())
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

    /// Stops accepting requests because the server has lost the session. Callers' requests in flight are left to
    /// finish, since only their own responses can tell whether they ran. The connection closes after the last of them.
    pub(crate) fn retire(&self) {
        let mut state = self.state.lock();
        state.cause_of_close.get_or_insert(ErrorKind::SessionLost);
        self.end_if_retired(&mut state);
    }

    /// Drains the connection, and returns the error for a request that the server refused because its session is lost.
    pub(crate) fn lose_session(&self) -> Error {
        self.retire();
        ErrorKind::SessionLost.not_sent()
    }

    /// Whether the session has served a request or is no longer new. Only then is an error that blames the session
    /// believed. On a new session it means something else, such as a login that the server also calls a session.
    pub(crate) fn is_established(&self) -> bool {
        self.state.lock().has_served || self.opened_at.elapsed() > YOUNG
    }

    /// Records a failed request. Returns how long requests have been failing, or `None` if this is the first failure
    /// since a success.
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
            let _ = pending.reply.send(Err(cause.clone().maybe_sent_if(pending.sent)));
        }
        self.closed.cancel();
    }

    /// Closes the connection because of an oversized message whose request cannot be identified. If only one caller's
    /// request is in flight, that one fails as too large.
    pub(crate) fn close_over_size(&self) {
        let limit = self.options.max_result_bytes;
        let cause = ErrorKind::Closed(format!("the server sent a message of more than {limit} bytes"));
        // Mark the connection as closing first, so that the caller who gets this error does not reuse it.
        self.state.lock().cause_of_close.get_or_insert_with(|| cause.clone());
        if let Some(id) = self.only_pending(|call| call.purpose == Purpose::Work) {
            self.complete(id, Err(ErrorKind::TooLarge(limit).maybe_sent()));
        }
        self.close(cause);
    }

    /// The id of the only sent request for which `counts` holds. `None` if there is none, or more than one.
    fn only_pending(&self, counts: impl Fn(&Call) -> bool) -> Option<u64> {
        let state = self.state.lock();
        let mut candidates = state.pending.iter().filter(|(_, pending)| pending.sent && counts(&pending.call));
        match (candidates.next(), candidates.next()) {
            (Some((id, _)), None) => Some(*id),
            _ => None,
        }
    }

    /// Finds the request that caused a message without an id: `origin`, or else the only caller's request in flight. A
    /// shared connection never guesses, because the message may stem from another user's request that has ended.
    fn source(&self, origin: Option<u64>) -> Option<u64> {
        if origin.is_some() || self.options.shared {
            return origin;
        }
        self.only_pending(|call| call.purpose == Purpose::Work)
    }

    /// Parses and routes bytes from the server. `origin` is the request in whose HTTP response they came, or `None` on
    /// a stream that all requests share. Returns `false` if the bytes are not JSON-RPC.
    pub(crate) fn receive(self: &Arc<Self>, bytes: &Bytes, origin: Option<u64>) -> bool {
        let bytes =
            bytes.strip_prefix("\u{feff}".as_bytes()).map_or_else(|| bytes.clone(), |rest| bytes.slice_ref(rest));
        let strictness = if origin.is_some() { Strictness::Lenient } else { Strictness::Strict };
        let Some(messages) = Message::parse(&bytes, strictness).or_else(|| self.mended_list(&bytes, strictness)) else {
            return false;
        };
        for message in messages {
            match message {
                Message::Reply { id, outcome } => self.receive_reply(id, outcome, origin),
                Message::Notification { method, params } => self.notice(method, params, origin),
                Message::Request { id, method, params } => self.serve(id, method, params, origin),
            }
        }
        true
    }

    fn receive_reply(&self, id: Option<u64>, outcome: Result<RawJson, RpcError>, origin: Option<u64>) {
        let id = match (id, &outcome) {
            (None, Err(error)) => self.request_failed_by(error, origin),
            _ => id,
        };
        let Some(id) = id else { return };

        // A reply in one request's HTTP response must not answer another request, and no reply may answer a request
        // that has not been sent.
        let may_answer = match origin {
            Some(origin) => origin == id,
            None => self.is_sent(id),
        };
        if may_answer {
            self.complete(id, outcome.map_err(|error| ErrorKind::Rpc(error).maybe_sent()));
        }
    }

    /// Finds the request that an error without an id belongs to.
    fn request_failed_by(&self, error: &RpcError, origin: Option<u64>) -> Option<u64> {
        // A server that could not parse a request does not know its id.
        let is_unparsed = matches!(error.code(), RpcError::PARSE_ERROR | RpcError::INVALID_REQUEST);
        let source = if is_unparsed { self.source(origin) } else { origin };
        source.or_else(|| self.only_pending(|call| call.purpose == Purpose::Probe))
    }

    /// Repairs and parses a list reply that is not valid JSON, so that one bad value does not lose every tool. The
    /// result of a caller's request is never repaired.
    fn mended_list(&self, bytes: &[u8], strictness: Strictness) -> Option<Vec<Message>> {
        // A child process's log lines also end up here. Skip the second parse unless a list may be pending.
        if self.state.lock().pending.values().all(|pending| pending.call.purpose != Purpose::Upkeep) {
            return None;
        }
        let is_listing = |id: &u64| self.call(*id).is_some_and(|call| call.purpose == Purpose::Upkeep);
        let messages = Message::parse(&message::as_valid_json(bytes).into(), strictness)?;
        matches!(&messages[..], [Message::Reply { id: Some(id), .. }] if is_listing(id)).then_some(messages)
    }

    /// Routes a notification to the request that it belongs to, to `Options::on_notice`, or to both.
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
        // On a shared connection a log line may reveal any user's call, so it never goes to `on_notice`.
        let for_everyone = if is_log { !self.options.shared } else { owner.is_none() };
        if for_everyone && let Some(listener) = &self.options.on_notice {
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

    /// Keeps routing progress to `call` between the polls of its task, until the returned guard is dropped.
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

    /// Handles `notifications/cancelled`, by which the server withdraws a question or ends a subscription.
    fn withdraw(&self, params: &RawJson) {
        let Some(id) = params.get("requestId") else { return };
        let question = self.state.lock().questions.remove(id.as_str());
        if let Some(question) = question {
            return question.abort();
        }
        let is_upkeep = |id: &u64| self.call(*id).is_some_and(|call| call.purpose == Purpose::Upkeep);
        if let Some(id) = message::our_id(id.as_str()).filter(is_upkeep) {
            self.complete(id, Err(ErrorKind::Closed("the server ended the request".into()).maybe_sent()));
        }
    }

    /// Answers a request from a legacy server, in the background.
    fn serve(self: &Arc<Self>, id: RawJson, method: String, params: RawJson, origin: Option<u64>) {
        if method == "ping" {
            return self.post(message::reply(&id, &Ok(RawJson::empty_object())));
        }
        let call = self.source(origin).and_then(|id| self.call(id));

        let mut state = self.state.lock();
        if state.questions.len() >= MAX_SERVER_REQUESTS || state.questions.contains_key(id.as_str()) {
            return self.post(message::reply(&id, &Err(RpcError::new(RpcError::INTERNAL, "too many open requests"))));
        }
        let router = self.clone();
        let key = id.to_string();
        let task = self.spawn(async move {
            let outcome = router.ask(&method, params, None, call).await;
            router.state.lock().questions.remove(id.as_str());
            router.post(message::reply(&id, &outcome));
        });
        state.questions.insert(key, task);
    }

    /// Answers a server's request for input, from the configured roots or by asking the caller of `call`. Declines it
    /// if nobody can answer.
    pub(crate) async fn ask(
        &self,
        method: &str,
        params: RawJson,
        key: Option<String>,
        call: Option<Arc<Call>>,
    ) -> Result<RawJson, RpcError> {
        if method == Feature::Roots.method()
            && let Some(roots) = &self.options.roots
        {
            return Ok(RawJson::of(&json!({"roots": roots.iter().map(|uri| json!({"uri": uri})).collect::<Vec<_>>()})));
        }
        let abilities = call.as_ref().and_then(|call| call.options.abilities.as_ref());
        let is_offered = |feature: &Feature| {
            self.options.features.contains(feature) || abilities.is_some_and(|it| it.allow(*feature, &params))
        };
        let feature =
            Feature::of_method(method).filter(is_offered).ok_or_else(|| RpcError::method_not_found(method))?;
        let answer = match call {
            Some(call) if params.as_bytes().len() <= MAX_QUESTION_BYTES => {
                call.ask(key, feature, self.options.masked(params)).await
            }
            _ => None,
        };
        answer.map_or_else(|| feature.refusal(), Ok)
    }
}

/// Whether a result has more than [`MAX_VALUES`] values. Each takes at least two bytes, so a short result is not
/// counted.
fn is_too_dense(result: &RawJson) -> bool {
    let untouched = || result.get("structuredContent").map_or(0, |content| content.count());
    result.as_bytes().len() > 2 * MAX_VALUES && result.count() - untouched() > MAX_VALUES
}
