//! Tracks a connection's pending requests, and routes each incoming message to the request that it belongs to.

mod call;
mod incoming;

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use ahash::HashMap;
use parking_lot::Mutex;
use tokio::{
    sync::{mpsc, oneshot},
    task::AbortHandle,
    time::Instant,
};
use tokio_util::{
    sync::CancellationToken,
    task::{TaskTracker, task_tracker::TaskTrackerToken},
};
use toolway_egress::SendTracker;

pub(crate) use self::call::{Call, Purpose};
use crate::{Error, ErrorKind, Options, RawJson};

/// The most JSON values that a result may have. `structuredContent` is not counted, because it is never split into
/// values.
pub(crate) const MAX_VALUES: usize = 2_000_000;
/// For this long, a connection that has served no request is considered new. A server that refuses so new a session is
/// unlikely to have restarted and lost it.
const NEW_CONNECTION_AGE: Duration = Duration::from_secs(10);

pub(crate) type CallResult = Result<RawJson, Error>;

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
    pending: HashMap<u64, PendingRequest>,
    /// The calls that have become tasks, by progress token. Between two polls such a call has no entry in `pending`.
    tasks: HashMap<u64, Arc<Call>>,
    /// The Tokio tasks that are answering the server's own requests, by request id.
    questions: HashMap<String, AbortHandle>,
    close_cause: Option<ErrorKind>,
    /// Whether a request after the handshake has succeeded.
    has_served: bool,
    /// When the server first refused a request since the last one that succeeded.
    failing_since: Option<Instant>,
}

impl State {
    fn remove_answered(&mut self, id: u64, has_succeeded: bool) -> Option<PendingRequest> {
        let pending = self.pending.remove(&id)?;
        if has_succeeded {
            self.has_served |= matches!(pending.call.purpose, Purpose::Caller | Purpose::Internal);
            self.failing_since = None;
        }
        Some(pending)
    }
}

/// A request that is waiting for its reply.
struct PendingRequest {
    call: Arc<Call>,
    reply: oneshot::Sender<CallResult>,
    /// How often it has been sent. That is more than once after a redirect, or a challenge for a new token.
    times_sent: u32,
}

impl PendingRequest {
    fn is_sent(&self) -> bool {
        self.times_sent > 0
    }
}

/// Marks a message as sent at the moment when the HTTP client writes it. `id` is `None` unless it is a request.
pub(crate) struct MessageTracker<'a> {
    pub(crate) router: &'a Router,
    pub(crate) id: Option<u64>,
}

impl SendTracker for MessageTracker<'_> {
    fn mark_sent(&self) -> bool {
        self.id.is_none_or(|id| self.router.mark_sent(id))
    }

    fn mark_unsent(&self) {
        if let Some(id) = self.id {
            self.router.mark_unsent(id);
        }
    }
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
    pub(crate) fn send_later(&self, message: RawJson) {
        // Drop the message if the queue is full: such a server is not reading anyway.
        let _ = self.outbox.try_send((message, self.unsent.token()));
    }

    /// Registers a request as pending, and returns the receiver of its reply. Fails if the connection is closing.
    pub(crate) fn register(&self, id: u64, call: &Arc<Call>) -> Result<oneshot::Receiver<CallResult>, Error> {
        let mut state = self.state.lock();
        if let Some(cause) = &state.close_cause {
            return Err(cause.clone().not_sent());
        }
        let (reply, replied) = oneshot::channel();
        state.pending.insert(id, PendingRequest { call: call.clone(), reply, times_sent: 0 });
        Ok(replied)
    }

    /// Records that a request is about to be sent. Returns `false` if it is no longer pending, and must not be sent.
    pub(crate) fn mark_sent(&self, id: u64) -> bool {
        let mut state = self.state.lock();
        let Some(pending) = state.pending.get_mut(&id) else { return false };
        pending.times_sent += 1;
        pending.call.mark_round_sent();
        true
    }

    /// Undoes one `mark_sent`, for a request of which no byte was written, or which an HTTP/2 server has declined.
    pub(crate) fn mark_unsent(&self, id: u64) {
        if let Some(pending) = self.state.lock().pending.get_mut(&id) {
            pending.times_sent -= 1;
            pending.call.mark_round_unsent();
        }
    }

    fn is_sent(&self, id: u64) -> bool {
        self.state.lock().pending.get(&id).is_some_and(PendingRequest::is_sent)
    }

    /// Stops waiting for a request. Returns whether the server may still be working on it.
    pub(crate) fn abandon(&self, id: u64) -> bool {
        let mut state = self.state.lock();
        let pending = state.pending.remove(&id);
        self.end_if_drained(&mut state);
        pending.is_some_and(|pending| pending.is_sent())
    }

    pub(crate) fn pending_call(&self, id: u64) -> Option<Arc<Call>> {
        self.state.lock().pending.get(&id).map(|pending| pending.call.clone())
    }

    /// Delivers a pending request's outcome.
    pub(crate) fn complete(&self, id: u64, outcome: CallResult) {
        let pending = self.state.lock().remove_answered(id, outcome.is_ok());
        if let Some(pending) = pending {
            let _ = pending.reply.send(outcome.and_then(|result| self.within_limits(result)));
        }
    }

    /// Like [`Router::complete`], for a request that has read its own result. It returns the outcome.
    pub(crate) fn complete_directly(&self, id: u64, result: RawJson) -> CallResult {
        let mut state = self.state.lock();
        state.remove_answered(id, true);
        self.end_if_drained(&mut state);
        drop(state);
        self.within_limits(result)
    }

    fn within_limits(&self, result: RawJson) -> CallResult {
        let limit = self.options.max_result_bytes;
        if result.as_bytes().len() > limit {
            return Err(ErrorKind::TooLarge(limit).maybe_sent());
        }
        if has_too_many_values(&result) {
            return Err(
                ErrorKind::Unsupported(format!("the answer has more than {MAX_VALUES} JSON values")).maybe_sent()
            );
        }
        Ok(result)
    }

    /// Ends the connection and every request on it.
    pub(crate) fn close(&self, cause: ErrorKind) {
        let mut state = self.state.lock();
        state.close_cause.get_or_insert_with(|| cause.clone());
        self.end(&mut state, &cause);
    }

    /// Stops accepting requests because the server has lost the session. Callers' requests in flight are left to
    /// finish, since only their own responses can tell whether they ran. The connection closes after the last of them.
    pub(crate) fn drain(&self) {
        let mut state = self.state.lock();
        state.close_cause.get_or_insert(ErrorKind::SessionLost);
        self.end_if_drained(&mut state);
    }

    /// Drains the connection, and returns the error for a request that the server refused because its session is lost.
    pub(crate) fn session_lost(&self) -> Error {
        self.drain();
        ErrorKind::SessionLost.not_sent()
    }

    /// Whether the session has served a request or is no longer new. Only then is an error that blames the session
    /// believed. On a new session it means something else, such as a login that the server also calls a session.
    pub(crate) fn is_established(&self) -> bool {
        self.state.lock().has_served || self.opened_at.elapsed() > NEW_CONNECTION_AGE
    }

    /// Records a failed request. Returns how long requests have been failing, or `None` if this is the first failure
    /// since a success.
    pub(crate) fn record_failure(&self) -> Option<Duration> {
        let mut state = self.state.lock();
        let earlier = state.failing_since.map(|since| since.elapsed());
        state.failing_since.get_or_insert_with(Instant::now);
        earlier
    }

    pub(crate) fn is_open(&self) -> bool {
        self.state.lock().close_cause.is_none()
    }

    fn end_if_drained(&self, state: &mut State) {
        if let Some(cause) = state.close_cause.clone()
            && state.pending.values().all(|pending| pending.call.purpose != Purpose::Caller)
        {
            self.end(state, &cause);
        }
    }

    fn end(&self, state: &mut State, cause: &ErrorKind) {
        for (_, pending) in state.pending.drain() {
            let error = cause.clone().maybe_sent_if(pending.is_sent());
            let _ = pending.reply.send(Err(error));
        }
        self.closed.cancel();
    }

    /// Closes the connection because of an oversized message whose request cannot be identified. If only one caller's
    /// request is in flight, that one fails as too large.
    pub(crate) fn close_for_oversized_message(&self) {
        let limit = self.options.max_result_bytes;
        let cause = ErrorKind::Closed(format!("the server sent a message of more than {limit} bytes"));
        // Mark the connection as closing first, so that the caller who gets this error does not reuse it.
        self.state.lock().close_cause.get_or_insert_with(|| cause.clone());
        if let Some(id) = self.only_pending(|call| call.purpose == Purpose::Caller) {
            self.complete(id, Err(ErrorKind::TooLarge(limit).maybe_sent()));
        }
        self.close(cause);
    }

    /// The id of the only sent request for which `counts` holds. `None` if there is none, or more than one.
    fn only_pending(&self, counts: impl Fn(&Call) -> bool) -> Option<u64> {
        let state = self.state.lock();
        let mut candidates = state.pending.iter().filter(|(_, pending)| pending.is_sent() && counts(&pending.call));
        match (candidates.next(), candidates.next()) {
            (Some((id, _)), None) => Some(*id),
            _ => None,
        }
    }

    /// Keeps routing progress to `call` between the polls of its task, until the returned guard is dropped.
    pub(crate) fn track_task(&self, call: &Arc<Call>) -> TaskGuard<'_> {
        self.state.lock().tasks.insert(call.token, call.clone());
        TaskGuard { router: self, token: call.token }
    }
}

/// Stops routing progress to a task's call when dropped.
pub(crate) struct TaskGuard<'a> {
    router: &'a Router,
    token: u64,
}

impl Drop for TaskGuard<'_> {
    fn drop(&mut self) {
        self.router.state.lock().tasks.remove(&self.token);
    }
}

/// Whether a result has more than [`MAX_VALUES`] values. Each takes at least two bytes, so a short result is not
/// counted.
fn has_too_many_values(result: &RawJson) -> bool {
    let untouched = || result.get("structuredContent").map_or(0, |content| content.count());
    result.as_bytes().len() > 2 * MAX_VALUES && result.count() - untouched() > MAX_VALUES
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::CallOptions;

    #[tokio::test]
    async fn closing_reports_only_the_requests_that_left_as_dispatched() {
        let (outbox, _queued) = mpsc::channel(1);
        let router = Router::new(Options::default(), outbox);
        let [sent, queued, unwritten] = [1, 2, 3].map(|id| {
            let call = Arc::new(Call::new(Purpose::Caller, id, Duration::MAX, CallOptions::default()));
            router.register(id, &call).unwrap()
        });
        assert!(router.mark_sent(1));
        assert!(router.mark_sent(3));
        router.mark_unsent(3);

        router.close(ErrorKind::Closed("the server has gone".into()));

        assert!(sent.await.unwrap().unwrap_err().dispatched());
        assert!(!queued.await.unwrap().unwrap_err().dispatched());
        assert!(!unwritten.await.unwrap().unwrap_err().dispatched());
        assert!(!router.mark_sent(2), "a request that was reported as not sent must never leave");
    }

    #[tokio::test]
    async fn a_round_that_is_not_written_does_not_hide_an_earlier_one_that_was() {
        let (outbox, _queued) = mpsc::channel(1);
        let router = Router::new(Options::default(), outbox);
        let flag = toolway_egress::SentFlag::default();
        let options = CallOptions { sent: Some(flag.clone()), ..CallOptions::default() };
        let call = Arc::new(Call::new(Purpose::Caller, 1, Duration::MAX, options));
        let _replies = [1, 2].map(|id| router.register(id, &call).unwrap());
        let reported = || [call.timed_out(Duration::MAX).dispatched(), flag.is_set()];

        router.mark_sent(1);
        router.mark_unsent(1);
        assert_eq!(reported(), [false; 2]);

        router.mark_sent(1);
        router.mark_sent(2);
        router.mark_unsent(2);
        assert_eq!(reported(), [true; 2]);
    }
}
