//! Serves the messages of a legacy session.

use std::sync::Arc;

use futures_util::{
    FutureExt, StreamExt,
    future::BoxFuture,
    stream::{self, FuturesUnordered},
};
use http::StatusCode;
use serde_json::json;
use tokio::{sync::oneshot, time::sleep};

use super::{
    IncomingRequest, Reply,
    invocation::{HandlerResult, Invocation, LogLevel, MAX_QUESTION_TIME, NoticeFilter, Step},
    notifications, repair,
    reply::{Accepts, ResponseMessage, ResponseStream},
    request::Request,
    session::Session,
    translate,
};
use crate::{
    ClientCapabilities, Feature, Question, RawJson, Revision, RpcError,
    message::{self, Message},
    server::{ClientStatus, RequestContext, SharedHandler},
};

const MAX_BATCH: usize = 100;
/// The size limit of a client's capabilities, which its session keeps in memory for up to a day.
const MAX_CAPABILITIES_BYTES: usize = 1024;
/// The most requests that one session may have in progress.
pub(super) const MAX_REQUESTS: usize = 1000;

pub(super) async fn initialize(incoming: IncomingRequest<'_>, request: Request) -> Reply {
    let session = incoming.server.0.sessions.begin(incoming.server.new_id(), incoming.identity);
    let outcome = answer_session_request(&session, incoming.handler, &request).await;
    if outcome.is_err() {
        incoming.server.0.sessions.end(&session);
    }
    let message = Some(message::reply(&request.id, &outcome));
    Reply::Whole { status: StatusCode::OK, session: outcome.is_ok().then(|| session.id.clone()), message }
}

/// Handles a body that is not a single request: a notification, the answer to a question, or a batch as 2025-03-26
/// allows.
pub(super) async fn receive(
    session: &Arc<Session>,
    handler: &SharedHandler,
    messages: Vec<Message>,
    accepts: Accepts,
) -> Result<Reply, Reply> {
    let requests = start_all(session, handler, messages, accepts)?;
    if requests.is_empty() {
        return Ok(Reply::empty(StatusCode::ACCEPTED));
    }
    let messages = stream::select_all(requests).map(ResponseMessage::message);
    Ok(match accepts {
        Accepts::EventStream => Reply::Stream(messages.boxed()),
        Accepts::JsonOnly => Reply::json(StatusCode::OK, RawJson::array(messages.collect::<Vec<_>>().await)),
    })
}

/// Applies the cancellations and answers among `messages`, and starts the requests. Returns one response stream for
/// each request.
pub(super) fn start_all(
    session: &Arc<Session>,
    handler: &SharedHandler,
    messages: Vec<Message>,
    accepts: Accepts,
) -> Result<Vec<ResponseStream>, Reply> {
    if messages.len() > MAX_BATCH {
        return Err(Reply::invalid(StatusCode::BAD_REQUEST, format!("a batch may have {MAX_BATCH} messages")));
    }

    let mut requests = Vec::new();
    for message in messages {
        match message {
            Message::Request { id, method, params } => requests.push(Request::read(id, method, params)?),
            Message::Notification { method, params } if method == "notifications/cancelled" => {
                let cancelled = params.get("requestId");
                session.state().requests.retain(|_, (id, _)| Some(&*id) != cancelled.as_ref());
            }
            Message::Notification { .. } => {}
            Message::Reply { id, outcome } => {
                let answer_sender = id.and_then(|id| session.state().questions.remove(&id));
                // Any other reply drops the sender, which declines the question.
                if let Some(answer_sender) = answer_sender
                    && let Ok(answer) = outcome
                    && answer.is_object()
                {
                    let _ = answer_sender.send(answer);
                }
            }
        }
    }
    Ok(requests.into_iter().map(|request| run(session.clone(), handler.clone(), request, accepts)).collect())
}

/// Starts one request, and returns the stream of its messages.
pub(super) fn run(
    session: Arc<Session>,
    handler: SharedHandler,
    mut request: Request,
    accepts: Accepts,
) -> ResponseStream {
    if matches!(
        &*request.method,
        "initialize" | "ping" | "logging/setLevel" | "resources/subscribe" | "resources/unsubscribe"
            // This is a notification, but some hand-written clients send it with an id.
            | "notifications/initialized"
    ) {
        let response = async move {
            let outcome = answer_session_request(&session, handler, &request).await;
            translate::legacy_response(&request.id, &request.method, session.state().revision, outcome)
        };
        return response.into_stream().boxed();
    }

    let (cancel, cancelled) = oneshot::channel();
    let (serial, capabilities, has_apps, level, revision) = {
        let mut state = session.state();
        if state.requests.len() >= MAX_REQUESTS {
            let error =
                RpcError::new(RpcError::INTERNAL, format!("this session has {MAX_REQUESTS} requests under way"));
            let response = translate::legacy_response(&request.id, &request.method, state.revision, Err(error));
            return stream::iter([response]).boxed();
        }
        let serial = state.next_serial();
        state.requests.insert(serial, (request.id.clone(), cancel));
        (serial, state.capabilities.clone(), state.apps.is_some(), state.level, state.revision)
    };

    let mut context =
        RequestContext { has_apps, meta: std::mem::take(&mut request.meta.others), ..RequestContext::default() };
    let mut filter = NoticeFilter::default();
    if accepts == Accepts::EventStream {
        context.capabilities = capabilities;
        filter.level = Some(level);
        filter.progress_token = request.meta.progress_token.take();
    }

    let invocation = Invocation::start(handler, &request, context, filter, Some(session.clone()));
    let active = Some(ActiveRequest { invocation, cancelled, session, serial });
    let questions = FuturesUnordered::new();
    let messages = RequestStream { active, outcome: None, id: request.id, method: request.method, revision, questions };
    stream::unfold(messages, async |mut messages| Some((messages.next().await?, messages))).boxed()
}

/// Answers a request that concerns the session itself, such as `initialize` or `ping`.
async fn answer_session_request(session: &Arc<Session>, handler: SharedHandler, request: &Request) -> HandlerResult {
    let params = &request.params;
    let uri = || params.field::<String>("uri").ok_or_else(|| RpcError::invalid_params("`uri` is missing"));
    match request.method.as_str() {
        "initialize" => {
            let offered = params.field::<String>("protocolVersion");
            let offered = offered.ok_or_else(|| RpcError::invalid_params("`protocolVersion` is missing"))?;
            let declared = ClientCapabilities(params.get("capabilities").unwrap_or(RawJson::empty_object()));
            let capabilities = declared.within(&Feature::ALL);
            if capabilities.0.as_bytes().len() > MAX_CAPABILITIES_BYTES {
                let detail = format!(
                    "elicitation, sampling and roots may have {MAX_CAPABILITIES_BYTES} bytes in `capabilities`"
                );
                return Err(RpcError::invalid_params(detail));
            }
            session.state().capabilities = capabilities;
            session.state().apps = declared.apps();
            let revision = offered.parse().unwrap_or(Revision::LAST_LEGACY).min(Revision::LAST_LEGACY);
            session.state().revision = revision;
            return Ok(repair::description(handler.describe().await?).result(Some(revision)));
        }
        "logging/setLevel" => session.state().level = LogLevel::read(params.get("level").as_ref())?,
        "resources/subscribe" => notifications::subscribe(session, handler, uri()?).await?,
        "resources/unsubscribe" => drop(session.state().subscriptions.remove(&uri()?)),
        _ => {}
    }
    Ok(RawJson::empty_object())
}

/// A request in progress. Dropping it removes it from its session's table of requests.
struct ActiveRequest {
    invocation: Invocation,
    cancelled: oneshot::Receiver<()>,
    session: Arc<Session>,
    serial: u64,
}

impl ActiveRequest {
    /// The handler's next step, or `None` if the client has cancelled the request.
    async fn next(&mut self) -> Option<Step> {
        tokio::select! {
            biased;
            _ = &mut self.cancelled => None,
            step = self.invocation.next() => Some(step),
        }
    }
}

impl Drop for ActiveRequest {
    fn drop(&mut self) {
        self.session.state().requests.remove(&self.serial);
    }
}

/// Produces the messages of one request for as long as its client reads them.
struct RequestStream {
    /// `None` once the request has ended.
    active: Option<ActiveRequest>,
    /// What the handler has returned, until it is sent.
    outcome: Option<HandlerResult>,
    id: RawJson,
    method: String,
    revision: Revision,
    /// One future for each open question. It yields a cancellation to send if the question is withdrawn or times out.
    questions: FuturesUnordered<BoxFuture<'static, Option<RawJson>>>,
}

impl RequestStream {
    async fn next(&mut self) -> Option<ResponseMessage> {
        loop {
            let Some(active) = &mut self.active else { return self.next_after_end() };
            let step = tokio::select! {
                biased;
                Some(ended) = self.questions.next() => match ended {
                    Some(withdrawal) => return Some(ResponseMessage::Interim(withdrawal)),
                    None => continue,
                },
                step = active.next() => step,
            };
            self.outcome = match step {
                Some(Step::Notification(message)) => return Some(ResponseMessage::Interim(message)),
                Some(Step::Question(question)) => {
                    let (request, answered) = register_question(&active.session, question);
                    self.questions.push(answered);
                    return Some(ResponseMessage::Interim(request));
                }
                Some(Step::Done(outcome)) => Some(outcome),
                None => None,
            };
            self.active = None;
        }
    }

    /// A handler may withdraw a question and return in the same step. The client hears of that before the response.
    fn next_after_end(&mut self) -> Option<ResponseMessage> {
        self.outcome.as_ref()?;
        while let Some(Some(ended)) = self.questions.next().now_or_never() {
            if let Some(withdrawal) = ended {
                return Some(ResponseMessage::Interim(withdrawal));
            }
        }
        Some(translate::legacy_response(&self.id, &self.method, self.revision, self.outcome.take()?))
    }
}

/// In the legacy era, a lost connection does not cancel a request. The handler runs on in the background, and its
/// questions are declined.
impl Drop for RequestStream {
    fn drop(&mut self) {
        let Some(mut active) = self.active.take() else { return };
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };

        active.invocation.client_status.send_replace(ClientStatus::Disconnected);
        runtime.spawn(async move {
            while let Some(step) = active.next().await {
                if matches!(step, Step::Done(_)) {
                    break;
                }
            }
        });
    }
}

/// Registers a question in the session. Returns the request to send, and a future that waits for the client's answer.
fn register_question(session: &Arc<Session>, mut question: Question) -> (RawJson, BoxFuture<'static, Option<RawJson>>) {
    let (answer_sender, answered) = oneshot::channel();
    let mut state = session.state();
    let id = state.next_serial();
    state.questions.retain(|_, answer_sender| !answer_sender.is_closed());
    state.questions.insert(id, answer_sender);
    let request = translate::legacy_request(id, &question);
    let wait = async move {
        tokio::select! {
            answer = answered => {
                question.answer(answer.ok()?);
                return None;
            }
            () = question.withdrawn() => {}
            () = sleep(MAX_QUESTION_TIME) => {}
        }
        Some(message::notification("notifications/cancelled", Some(&RawJson::of(&json!({"requestId": id})))))
    };
    (request, wait.boxed())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use bytes::Bytes;
    use serde_json::Value;
    use tokio::time::timeout;

    use super::*;
    use crate::{
        Description, Handler, Peer,
        http::{ClientIdentity, Server},
    };

    /// Asks a question, gives up on it, and returns without waiting for anything else.
    struct Impatient;

    impl Handler for Impatient {
        async fn describe(&self) -> Result<Description, RpcError> {
            Ok(Description::new("impatient", "1", RawJson::empty_object()))
        }

        async fn handle(&self, _: &str, _: RawJson, peer: Peer) -> Result<RawJson, RpcError> {
            let _ = timeout(Duration::from_secs(1), peer.ask(Feature::Roots, RawJson::empty_object())).await;
            Ok(RawJson::of(&json!({"content": []})))
        }
    }

    async fn post(server: &Server, session: Option<&str>, method: &str, params: Value) -> Reply {
        let mut request = http::Request::post("/").header("accept", "application/json, text/event-stream");
        if let Some(session) = session {
            request = request.header("mcp-session-id", session);
        }
        let body = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params});
        server.answer(Impatient, ClientIdentity::default(), &request.body(Bytes::from(body.to_string())).unwrap()).await
    }

    #[tokio::test(start_paused = true)]
    async fn a_question_that_is_withdrawn_as_its_handler_returns_is_cancelled_before_the_response() {
        let server = Server::new("s");
        let hello = json!({"protocolVersion": "2025-11-25", "capabilities": {"roots": {}}});
        let Reply::Whole { session, .. } = post(&server, None, "initialize", hello).await else { panic!("a stream") };

        let reply = post(&server, session.as_deref(), "tools/call", json!({"name": "t"})).await;
        let Reply::Stream(messages) = reply else { panic!("no stream") };
        let methods: Vec<Option<String>> = messages.map(|message| message.field("method")).collect().await;
        assert_eq!(methods, [Some("roots/list".into()), Some("notifications/cancelled".into()), None]);
    }
}
