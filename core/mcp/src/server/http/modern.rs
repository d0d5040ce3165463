//! Serves a request of the modern era.

use futures_util::{StreamExt, stream};
use http::{HeaderName, StatusCode};
use serde_json::json;

use super::{
    ClientIdentity, IncomingRequest, Reply, Server, header,
    invocation::{Invocation, LogLevel, NoticeFilter, Step},
    listen,
    parked::ParkedRequest,
    repair,
    reply::{Accepts, ResponseMessage},
    request::Request,
    translate,
};
use crate::{
    ClientCapabilities, McpParamHeaders, Question, RawJson, Revision, RpcError,
    headers::{self, PROTOCOL_VERSION},
    server::{ClientStatus, RequestContext},
};

/// The legacy methods that the modern revision has removed.
const REMOVED: [&str; 5] = ["initialize", "ping", "logging/setLevel", "resources/subscribe", "resources/unsubscribe"];

pub(super) async fn answer(incoming: IncomingRequest<'_>, mut request: Request) -> Result<Reply, Reply> {
    let id = request.id.clone();
    let refuse = |error| Reply::refusal(StatusCode::BAD_REQUEST, Some(&id), &error);
    let capabilities = check(&incoming, &request).map_err(refuse)?;
    let level = request.meta.log_level.as_ref().map(|level| LogLevel::read(Some(level))).transpose().map_err(refuse)?;
    let accepts = incoming.accepts();
    let filter = match accepts {
        Accepts::EventStream => NoticeFilter { progress_token: request.meta.progress_token.take(), level },
        Accepts::JsonOnly => NoticeFilter::default(),
    };

    let outcome = match request.method.as_str() {
        "server/discover" => incoming.handler.describe().await.map(repair::description).map(|description| {
            let meta = [("io.modelcontextprotocol/serverInfo", description.identity.clone())].into_iter().collect();
            let versions = RawJson::of(&[Revision::MODERN.as_str()]);
            description.result(None).with_all([("supportedVersions", Some(versions)), ("_meta", Some(meta))])
        }),
        "subscriptions/listen" => match Box::pin(listen::open(&incoming, &request)).await {
            Ok(stream) => return Ok(stream),
            Err(error) => Err(error),
        },
        method if REMOVED.contains(&method) => Err(RpcError::method_not_found(method)),
        _ => {
            let round = Round::begin(incoming, request, capabilities, filter).map_err(refuse)?;
            let messages = stream::unfold(Some(round), async |round| Some(round?.next().await));
            return Ok(Reply::of(messages.boxed(), accepts).await);
        }
    };

    let response = translate::modern_response(&id, &request.method, outcome);
    Ok(Reply::of(stream::iter([response]).boxed(), Accepts::JsonOnly).await)
}

/// Checks that the request's `_meta` has a supported version and the client's capabilities, and that its headers match
/// its body. Returns those capabilities.
fn check(incoming: &IncomingRequest, request: &Request) -> Result<ClientCapabilities, RpcError> {
    let (Some(version), Some(capabilities)) = (&request.meta.version, &request.meta.capabilities) else {
        return Err(RpcError::invalid_params(
            "`_meta` needs io.modelcontextprotocol/protocolVersion and io.modelcontextprotocol/clientCapabilities",
        ));
    };

    let check_header =
        |name: HeaderName, value| headers::check_matches(name.as_str(), header(incoming.headers, &name), value);
    headers::check_matches(PROTOCOL_VERSION.as_str(), incoming.version, Some(version))?;
    if version != Revision::MODERN.as_str() {
        let detail = "a request without a session must be of 2026-07-28; earlier revisions begin with `initialize`";
        let data = RawJson::of(&json!({"supported": [Revision::MODERN.as_str()], "requested": version}));
        return Err(RpcError::new(RpcError::UNSUPPORTED_VERSION, detail).with_data(data));
    }

    check_header(headers::METHOD, Some(&request.method))?;
    if request.may_ask() {
        check_header(headers::NAME, request.subject.as_deref())?;
    }
    Ok(ClientCapabilities(capabilities.clone()))
}

/// One HTTP request's share of a handler invocation. It ends with the result, or with `input_required`.
struct Round {
    server: Server,
    identity: ClientIdentity,
    request: Request,
    invocation: Invocation,
    /// The questions that the client has yet to answer, by their keys.
    open: Vec<(String, Question)>,
    /// The answers that came with this request. The handler may not have asked all of their questions yet.
    answers: Vec<(String, RawJson)>,
}

impl Round {
    /// Starts the handler, or resumes the parked invocation that the request's `requestState` names.
    fn begin(
        incoming: IncomingRequest,
        mut request: Request,
        capabilities: ClientCapabilities,
        filter: NoticeFilter,
    ) -> Result<Self, RpcError> {
        let answers = request.responses.as_ref().map(RawJson::members).unwrap_or_default();
        if !request.responses.iter().chain(answers.iter().map(|(_, answer)| answer)).all(RawJson::is_object) {
            return Err(RpcError::invalid_params("`inputResponses` must be an object of objects"));
        }

        let IncomingRequest { server, handler, identity, headers, .. } = incoming;
        let (invocation, asked) = match &request.state {
            Some(state) => {
                let ParkedRequest { mut invocation, questions, .. } =
                    server.0.parked.take(state, &identity, &request)?;
                invocation.filter = filter;
                invocation.client_status.send_replace(ClientStatus::Reading);
                (invocation, questions)
            }
            None => {
                let context = RequestContext {
                    has_apps: capabilities.apps().is_some(),
                    capabilities: if request.may_ask() { capabilities } else { ClientCapabilities::default() },
                    meta: std::mem::take(&mut request.meta.others),
                    mirrored: Some(McpParamHeaders::of(headers)),
                    ..RequestContext::default()
                };
                (Invocation::start(handler, &request, context, filter, None), Vec::new())
            }
        };

        let mut round = Self { server: server.clone(), identity, request, invocation, open: Vec::new(), answers };
        for (key, question) in asked {
            round.take_question(key, question);
        }
        Ok(round)
    }

    /// Answers a question from the answers at hand, or else keeps it to send to the client.
    fn take_question(&mut self, key: String, question: Question) {
        match self.answers.iter().position(|(answered, _)| *answered == key) {
            Some(place) => question.answer(self.answers.swap_remove(place).1),
            None if question.answer.is_closed() => {}
            None => self.open.push((key, question)),
        }
    }

    /// Returns the next message for the client, and the round itself unless that message is the last.
    async fn next(mut self) -> (ResponseMessage, Option<Self>) {
        let outcome = loop {
            // Once there is an open question, take only what is ready, so that questions asked together are sent
            // together.
            let step = if self.open.is_empty() { Some(self.invocation.next().await) } else { self.invocation.ready() };
            match step {
                Some(Step::Notification(message)) => return (ResponseMessage::Interim(message), Some(self)),
                Some(Step::Question(question)) => {
                    let is_free = |key: &String| self.open.iter().all(|(taken, _)| taken != key);
                    let key = question.key.clone().filter(is_free);
                    self.take_question(key.unwrap_or_else(|| format!("input-{:08x}", rand::random::<u32>())), question);
                }
                Some(Step::Done(outcome)) => break outcome,
                None => return (self.wait_for_input(), None),
            }
        };
        (translate::modern_response(&self.request.id, &self.request.method, outcome), None)
    }

    /// Parks the invocation, and builds the `input_required` response with its open questions.
    fn wait_for_input(self) -> ResponseMessage {
        let Self { server, identity, request, invocation, open: questions, .. } = self;
        let as_request = |(key, question): &(String, Question)| {
            let request = [("method", RawJson::of(question.feature().method())), ("params", question.params().clone())];
            (key.clone(), request.into_iter().collect())
        };

        let id = request.id.clone();
        let requests = questions.iter().map(as_request).collect();
        let result = server.park(ParkedRequest { identity, request, invocation, questions }).map(|state| {
            let kind = ("resultType", RawJson::of("input_required"));
            [kind, ("inputRequests", requests), ("requestState", RawJson::of(&state))].into_iter().collect()
        });
        ResponseMessage::Final(StatusCode::OK, crate::message::reply(&id, &result))
    }
}
