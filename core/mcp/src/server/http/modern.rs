//! Serves a request of the modern era.

use futures_util::{StreamExt, stream};
use http::{HeaderName, StatusCode};
use serde_json::json;

use super::{
    Reply, Server, Visit, Visitor, era, header, listen, mend,
    reply::{Accepts, Out},
    request::Request,
    waiting::Asked,
    work::{Filter, Level, Step, Work},
};
use crate::{
    Abilities, Mirrored, Question, RawJson, Revision, RpcError,
    headers::{self, PROTOCOL_VERSION},
    server::{Presence, Wishes},
};

/// The legacy methods that the modern revision has removed.
const REMOVED: [&str; 5] = ["initialize", "ping", "logging/setLevel", "resources/subscribe", "resources/unsubscribe"];

pub(super) async fn answer(visit: Visit<'_>, mut request: Request) -> Result<Reply, Reply> {
    let id = request.id.clone();
    let refuse = |error| Reply::refusal(StatusCode::BAD_REQUEST, Some(&id), &error);
    let abilities = check(&visit, &request).map_err(refuse)?;
    let level = request.meta.log_level.as_ref().map(|level| Level::read(Some(level))).transpose().map_err(refuse)?;
    let accepts = visit.accepts();
    let filter = match accepts {
        Accepts::EventStream => Filter { progress_token: request.meta.progress_token.take(), level },
        Accepts::JsonOnly => Filter::default(),
    };
    let settled = match request.method.as_str() {
        "server/discover" => visit.handler.describe().await.map(mend::description).map(|description| {
            let meta = [("io.modelcontextprotocol/serverInfo", description.identity.clone())].into_iter().collect();
            let versions = RawJson::of(&[Revision::MODERN.as_str()]);
            description.result(None).with_all([("supportedVersions", Some(versions)), ("_meta", Some(meta))])
        }),
        "subscriptions/listen" => match Box::pin(listen::open(&visit, &request)).await {
            Ok(stream) => return Ok(stream),
            Err(error) => Err(error),
        },
        method if REMOVED.contains(&method) => Err(RpcError::method_not_found(method)),
        _ => {
            let round = Round::begin(visit, request, abilities, filter).map_err(refuse)?;
            let outs = stream::unfold(Some(round), async |round| Some(round?.next().await));
            return Ok(Reply::of(outs.boxed(), accepts).await);
        }
    };
    let response = era::modern_response(&id, &request.method, settled);
    Ok(Reply::of(stream::iter([response]).boxed(), Accepts::JsonOnly).await)
}

/// Checks that the request's `_meta` has a supported version and the client's capabilities, and that its headers match
/// its body. Returns those capabilities.
fn check(visit: &Visit, request: &Request) -> Result<Abilities, RpcError> {
    let (Some(version), Some(capabilities)) = (&request.meta.version, &request.meta.capabilities) else {
        return Err(RpcError::invalid_params(
            "`_meta` needs io.modelcontextprotocol/protocolVersion and io.modelcontextprotocol/clientCapabilities",
        ));
    };
    let mirrors = |name: HeaderName, value| headers::expect(name.as_str(), header(visit.headers, &name), value);
    headers::expect(PROTOCOL_VERSION.as_str(), visit.version, Some(version))?;
    if version != Revision::MODERN.as_str() {
        let detail = "a request without a session must be of 2026-07-28; earlier revisions begin with `initialize`";
        let data = RawJson::of(&json!({"supported": [Revision::MODERN.as_str()], "requested": version}));
        return Err(RpcError::new(RpcError::UNSUPPORTED_VERSION, detail).with_data(data));
    }
    mirrors(headers::METHOD, Some(&request.method))?;
    if request.may_ask() {
        mirrors(headers::NAME, request.subject.as_deref())?;
    }
    Ok(Abilities(capabilities.clone()))
}

/// One HTTP request's share of a handler invocation. It ends with the result, or with `input_required`.
struct Round {
    server: Server,
    visitor: Visitor,
    request: Request,
    work: Work,
    /// The questions that the client has yet to answer, by their keys.
    open: Vec<(String, Question)>,
    /// The answers that came with this request. The handler may not have asked all of their questions yet.
    answers: Vec<(String, RawJson)>,
}

impl Round {
    /// Starts the handler, or resumes the parked invocation that the request's `requestState` names.
    fn begin(visit: Visit, mut request: Request, abilities: Abilities, filter: Filter) -> Result<Self, RpcError> {
        let answers = request.responses.as_ref().map(RawJson::members).unwrap_or_default();
        if !request.responses.iter().chain(answers.iter().map(|(_, answer)| answer)).all(RawJson::is_object) {
            return Err(RpcError::invalid_params("`inputResponses` must be an object of objects"));
        }
        let Visit { server, handler, visitor, headers, .. } = visit;
        let (work, asked) = match &request.state {
            Some(state) => {
                let Asked { mut work, questions, .. } = server.0.waiting.take(state, &visitor, &request)?;
                work.filter = filter;
                work.presence.send_replace(Presence::Reading);
                (work, questions)
            }
            None => {
                let wishes = Wishes {
                    has_apps: abilities.apps().is_some(),
                    abilities: if request.may_ask() { abilities } else { Abilities::default() },
                    meta: std::mem::take(&mut request.meta.others),
                    mirrored: Some(Mirrored::of(headers)),
                    ..Wishes::default()
                };
                (Work::start(handler, &request, wishes, filter, None), Vec::new())
            }
        };
        let mut round = Self { server: server.clone(), visitor, request, work, open: Vec::new(), answers };
        for (key, question) in asked {
            round.hear(key, question);
        }
        Ok(round)
    }

    /// Answers a question from the answers at hand, or else keeps it to send to the client.
    fn hear(&mut self, key: String, question: Question) {
        match self.answers.iter().position(|(answered, _)| *answered == key) {
            Some(place) => question.answer(self.answers.swap_remove(place).1),
            None if question.answer.is_closed() => {}
            None => self.open.push((key, question)),
        }
    }

    /// Returns the next message for the client, and the round itself unless that message is the last.
    async fn next(mut self) -> (Out, Option<Self>) {
        let outcome = loop {
            // Once there is an open question, take only what is ready, so that questions asked together are sent
            // together.
            let step = if self.open.is_empty() { Some(self.work.next().await) } else { self.work.ready() };
            match step {
                Some(Step::Notification(message)) => return (Out::Interim(message), Some(self)),
                Some(Step::Question(question)) => {
                    let is_free = |key: &String| self.open.iter().all(|(taken, _)| taken != key);
                    let key = question.key.clone().filter(is_free);
                    self.hear(key.unwrap_or_else(|| format!("input-{:08x}", rand::random::<u32>())), question);
                }
                Some(Step::Done(outcome)) => break outcome,
                None => return (self.wait_for_input(), None),
            }
        };
        (era::modern_response(&self.request.id, &self.request.method, outcome), None)
    }

    /// Parks the invocation, and builds the `input_required` response with its open questions.
    fn wait_for_input(self) -> Out {
        let Self { server, visitor, request, work, open: questions, .. } = self;
        let as_request = |(key, question): &(String, Question)| {
            let request = [("method", RawJson::of(question.feature().method())), ("params", question.params().clone())];
            (key.clone(), request.into_iter().collect())
        };
        let id = request.id.clone();
        let requests = questions.iter().map(as_request).collect();
        let result = server.hold(Asked { visitor, request, work, questions }).map(|state| {
            let kind = ("resultType", RawJson::of("input_required"));
            [kind, ("inputRequests", requests), ("requestState", RawJson::of(&state))].into_iter().collect()
        });
        Out::Last(StatusCode::OK, crate::message::reply(&id, &result))
    }
}
