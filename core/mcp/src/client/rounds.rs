//! Follows a request through `input_required` rounds and tasks to its result.

use std::{borrow::Cow, collections::HashSet, sync::Arc, time::Duration};

use futures_util::future::try_join_all;
use tokio::time::sleep;
use toolway_egress::Backoff;

use super::connection::{Connection, RequestParts};
use crate::{
    Error, ErrorKind, RawJson, RpcError,
    error::excerpt,
    revision::Era,
    router::{Call, CallResult, Purpose},
};

const MAX_ROUNDS: u32 = 100;
const MAX_QUESTIONS_PER_ROUND: usize = 16;
/// The delay before a request is repeated, when the server answers `input_required` without asking anything.
const ROUND_BACKOFF: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_millis(2500));
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(50);
const CANCEL_TIMEOUT: Duration = Duration::from_secs(30);

/// Sends a modern request, and repeats it with the requested input until the server returns a result or a task.
pub(crate) async fn modern(connection: &Arc<Connection>, first: &RequestParts<'_>, call: &Arc<Call>) -> CallResult {
    let mut request = Cow::Borrowed(first);
    for round in 0..MAX_ROUNDS {
        let result = connection.exchange(&request, Era::Modern, call).await?;
        let kind = result.get("resultType");
        match kind.as_ref().and_then(RawJson::text).as_deref() {
            None | Some("complete") => return Ok(result),
            Some("task") => {
                return Box::pin(Task::new(connection, Era::Modern, &result)?.follow(result.clone(), call)).await;
            }
            Some("input_required") => {}
            Some(other) => {
                let detail = format!("the result has the unknown type `{}`", excerpt(other));
                return Err(ErrorKind::Protocol(detail).maybe_sent());
            }
        }

        let mut retry = first.clone();
        retry.params.extend(result.get("requestState").map(|state| ("requestState", state)));
        let questions = questions_in(&result);
        if questions.is_empty() {
            // With no questions, the server just wants the request repeated later.
            sleep(ROUND_BACKOFF.delay(round)).await;
        } else {
            retry.params.push(("inputResponses", Box::pin(answers(connection, questions, call)).await?));
        }
        request = Cow::Owned(retry);
    }
    Err(ErrorKind::Protocol(format!("the server still asks for input after {MAX_ROUNDS} rounds")).maybe_sent())
}

/// Sends a legacy request, and follows its task if it has one. A legacy server creates a task only when the request
/// asks for one.
pub(crate) async fn legacy(connection: &Arc<Connection>, request: &RequestParts<'_>, call: &Arc<Call>) -> CallResult {
    let result = connection.exchange(request, Era::Legacy, call).await?;
    let asked_for_task = request.params.iter().any(|(key, _)| *key == "task");
    if asked_for_task && let Some(state) = result.get("task") {
        return Box::pin(Task::new(connection, Era::Legacy, &state)?.follow(state.clone(), call)).await;
    }
    Ok(result)
}

fn questions_in(result: &RawJson) -> Vec<(String, RawJson)> {
    result.get("inputRequests").map(|requests| requests.members()).unwrap_or_default()
}

/// Collects the answers to one round's questions, as an `inputResponses` object.
async fn answers(connection: &Connection, questions: Vec<(String, RawJson)>, call: &Arc<Call>) -> CallResult {
    if questions.len() > MAX_QUESTIONS_PER_ROUND {
        let detail = format!("the server asks more than {MAX_QUESTIONS_PER_ROUND} questions at once");
        return Err(ErrorKind::Protocol(detail).maybe_sent());
    }

    let answers = questions.into_iter().map(async |(key, request)| {
        let method: String = request.field("method").unwrap_or_default();
        let params = request.get("params").unwrap_or(RawJson::empty_object());
        // `inputResponses` cannot hold an error, so a question that is declined with one fails the whole request.
        let answer =
            connection.router.ask(&method, params, Some(key.clone()), Some(call.clone())).await.map_err(|error| {
                let why =
                    if error.code() == RpcError::METHOD_NOT_FOUND { "is not switched on" } else { "was declined" };
                ErrorKind::Unsupported(format!("the server needs `{}`, which {why}", excerpt(&method))).maybe_sent()
            })?;
        Ok::<_, Error>((key, answer))
    });
    Ok(try_join_all(answers).await?.into_iter().collect())
}

/// A task that the server is working on. Dropping it unfinished cancels it.
struct Task {
    connection: Arc<Connection>,
    era: Era,
    id: RawJson,
    finished: bool,
}

impl Task {
    fn new(connection: &Arc<Connection>, era: Era, state: &RawJson) -> Result<Self, Error> {
        let id = state
            .get("taskId")
            .ok_or_else(|| ErrorKind::Protocol("the server answered with a task that has no id".into()).maybe_sent())?;
        Ok(Self { connection: connection.clone(), era, id, finished: false })
    }

    async fn send(&self, method: &str, extra: Option<(&str, RawJson)>, call: &Arc<Call>) -> CallResult {
        let params: Vec<_> = [("taskId", self.id.clone())].into_iter().chain(extra).collect();
        self.connection.exchange(&RequestParts::new(method, params), self.era, call).await
    }

    /// Polls the task, starting from `state`, and answers its questions until it ends.
    async fn follow(mut self, mut state: RawJson, call: &Arc<Call>) -> CallResult {
        let router = self.connection.router.clone();
        let mut answered = HashSet::new();
        let _progress_guard = router.track_task(call);
        let mut is_first = true;
        let outcome = loop {
            let status: String = state.field("status").unwrap_or_default();
            match (status.as_str(), state.get("result"), state.get("error")) {
                ("cancelled", ..) => {
                    let error = RpcError::new(RpcError::INTERNAL, "the task was cancelled");
                    break Err(ErrorKind::Rpc(error).maybe_sent());
                }
                // The legacy `tasks/result` blocks until the task ends, and the server sends the task's questions while
                // it does.
                (status, ..) if self.era == Era::Legacy && status != "working" => {
                    let _pause = (status == "input_required").then(|| call.pause());
                    break self.send("tasks/result", None, call).await;
                }
                ("completed", Some(result), _) => break Ok(result),
                ("failed", _, Some(error)) => break Err(ErrorKind::Rpc(RpcError(error)).maybe_sent()),
                ("completed" | "failed", ..) if !is_first => {
                    break Err(ErrorKind::Protocol("the task ended without result".into()).maybe_sent());
                }
                _ => {}
            }
            let mut questions = questions_in(&state);
            questions.retain(|(key, _)| answered.insert(key.clone()));
            if !questions.is_empty() {
                let responses = answers(&self.connection, questions, call).await?;
                self.send("tasks/update", Some(("inputResponses", responses)), call).await?;
            }
            let interval_key = match self.era {
                Era::Modern => "pollIntervalMs",
                Era::Legacy => "pollInterval",
            };
            let hint = state.field(interval_key).unwrap_or(1000);
            call.sleep_paused(Duration::from_millis(hint).max(MIN_POLL_INTERVAL)).await;
            state = self.poll(call).await?;
            is_first = false;
        };

        self.finished = true;
        outcome
    }

    /// Fetches the task's state. Polling has no side effects, so transient failures are retried until the request times
    /// out.
    async fn poll(&self, call: &Arc<Call>) -> CallResult {
        loop {
            match self.send("tasks/get", None, call).await {
                Err(error) if self.is_transient(&error) => {
                    sleep(error.retry_after().unwrap_or_default().max(Duration::from_secs(1))).await;
                }
                polled => return polled,
            }
        }
    }

    fn is_transient(&self, error: &Error) -> bool {
        match error.kind() {
            ErrorKind::Status(status, _) => status.is_server_error() || status.as_u16() == 429,
            ErrorKind::Closed(_) => self.connection.router.is_open(),
            kind => matches!(kind, ErrorKind::Network(_)),
        }
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        if self.finished {
            return;
        }
        let connection = self.connection.clone();
        let era = self.era;
        let request = RequestParts::new("tasks/cancel", [("taskId", self.id.clone())]);
        let cancel = async move { connection.request_once(&request, era, Purpose::Internal, CANCEL_TIMEOUT).await };
        self.connection.router.spawn(self.connection.router.unsent.track_future(cancel));
    }
}
