//! Puts a [`Handler`] on Streamable HTTP in both eras, and on HTTP+SSE.
//!
//! - A legacy session, and a modern request that waits for input, belong to the [`Visitor`] who began them. To anyone
//!   else they do not exist.
//! - Both live in memory. Their ids name the [`Server`] that has them, so that several can stand behind one address.
//! - A legacy client that names no session is served without one.
//! - A request is handled once: a retry with input goes on with the same work, and uses its state up.

mod channel;
mod era;
mod legacy;
mod listen;
mod mend;
mod modern;
mod older;
mod reply;
mod request;
mod service;
mod session;
mod waiting;
mod work;

use std::{borrow::Cow, sync::Arc};

use bytes::Bytes;
use http::{HeaderMap, HeaderName, Method, StatusCode};
use tokio_util::sync::CancellationToken;

pub use self::{
    reply::{Body, Reply},
    service::{Service, is_local},
};
use self::{
    request::Request,
    session::{Session, Sessions},
    waiting::Waiting,
};
use crate::{
    Abilities, Handler, RawJson, Revision, RpcError,
    message::Message,
    server::SharedHandler,
    transport::mirror::{PROTOCOL_VERSION, SESSION_ID},
};

/// Whose request it is.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Visitor {
    /// Such as a tenant. When the server is full, the group with the most sessions makes room.
    pub group: String,
    /// Who it is within the group.
    pub member: String,
}

impl Visitor {
    /// A member of a group.
    pub fn new(group: String, member: String) -> Self {
        Self { group, member }
    }
}

/// The sessions and waiting requests of one process. Clones share them.
#[derive(Clone)]
pub struct Server(Arc<Shared>);

struct Shared {
    name: String,
    sessions: Sessions,
    waiting: Waiting,
    closed: CancellationToken,
}

/// One HTTP request, apart from its messages.
struct Visit<'a> {
    server: &'a Server,
    handler: SharedHandler,
    visitor: Visitor,
    headers: &'a HeaderMap,
    /// What the header of the protocol's version says.
    version: Option<&'a str>,
}

impl Server {
    /// `name` is visible ASCII, and begins each id that this server makes.
    pub fn new(name: &str) -> Self {
        let (sessions, waiting, closed) = Default::default();
        Self(Arc::new(Shared { name: name.to_owned(), sessions, waiting, closed }))
    }

    /// A tower service for one handler, whose clients all count as one visitor.
    pub fn service(&self, handler: impl Handler) -> Service {
        Service::new(self.clone(), Arc::new(handler))
    }

    /// Answers a request of Streamable HTTP, whose origin and credentials have been checked.
    pub async fn answer(&self, handler: impl Handler, visitor: Visitor, request: &http::Request<Bytes>) -> Reply {
        Visit::new(self, Arc::new(handler), visitor, request.headers()).answer(request.method(), request.body()).await
    }

    /// The name of the server that has the request's session or state, if that is not this one.
    pub fn other_home(&self, request: &http::Request<Bytes>) -> Option<String> {
        let in_body = || {
            memchr::memmem::find(request.body(), br#""requestState""#)?;
            RawJson::parse(request.body().clone()).ok()?.get("params")?.field::<String>("requestState")
        };
        let id = session_id(request.headers()).map(Cow::Borrowed).or_else(|| in_body().map(Cow::Owned))?;
        id.rsplit_once('.').map(|(home, _)| home).filter(|home| *home != self.0.name).map(str::to_owned)
    }

    /// What the request's client has declared of the MCP Apps extension, in its session or in the request itself.
    pub fn declared_apps(&self, visitor: &Visitor, request: &http::Request<Bytes>) -> Option<RawJson> {
        if let Some(session) = session_id(request.headers()).and_then(|id| self.0.sessions.find(id, visitor).ok()) {
            return session.state().apps.clone();
        }
        // The end of the extension's name, which spares other requests the parsing.
        memchr::memmem::find(request.body(), br#"/ui""#)?;
        let [capabilities, meta] =
            RawJson::parse(request.body().clone()).ok()?.get("params")?.get_all(["capabilities", "_meta"]);
        Abilities(capabilities.or_else(|| meta?.get("io.modelcontextprotocol/clientCapabilities"))?).apps()
    }

    /// How many legacy sessions there are.
    pub fn sessions(&self) -> usize {
        self.0.sessions.count()
    }

    /// Ends every session and stream, and cancels the requests that wait for input.
    pub fn close(&self) {
        self.0.closed.cancel();
        self.0.sessions.end_all();
        self.0.waiting.clear();
    }

    fn new_id(&self) -> String {
        format!("{}.{:032x}", self.0.name, rand::random::<u128>())
    }
}

fn header<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// The value of a header that has only one. A client that sets it twice, in two spellings, sends it as a list.
fn single<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Option<&'a str> {
    let mut values = header(headers, name)?.split(',').map(str::trim);
    let first = values.next()?;
    if values.all(|other| other == first) { Some(first) } else { header(headers, name) }
}

/// The legacy session that a request names. Some clients send the header before they have a value for it.
fn session_id(headers: &HeaderMap) -> Option<&str> {
    let id = single(headers, &SESSION_ID).filter(|id| !matches!(*id, "" | "null" | "undefined" | "None"))?;
    (!is_modern(single(headers, &PROTOCOL_VERSION))).then_some(id)
}

fn is_modern(version: Option<&str>) -> bool {
    version == Some(Revision::MODERN.as_str())
}

/// The messages of a body, or the refusal.
fn read(body: &Bytes) -> Result<Vec<Message>, Reply> {
    Message::parse(body, true).filter(|messages| !messages.is_empty()).ok_or_else(|| {
        let error = match RawJson::parse(body.clone()) {
            Ok(_) => RpcError::new(RpcError::INVALID_REQUEST, "the body is not a JSON-RPC 2.0 message"),
            Err(error) => RpcError::new(RpcError::PARSE_ERROR, format!("the body is not valid JSON: {error}")),
        };
        Reply::refusal(StatusCode::BAD_REQUEST, None, &error)
    })
}

impl<'a> Visit<'a> {
    fn new(server: &'a Server, handler: SharedHandler, visitor: Visitor, headers: &'a HeaderMap) -> Self {
        Self {
            server,
            handler,
            visitor,
            headers,
            version: single(headers, &PROTOCOL_VERSION).filter(|it| !it.is_empty()),
        }
    }

    async fn answer(self, method: &Method, body: &Bytes) -> Reply {
        let has_session = session_id(self.headers).is_some();
        let answered = match *method {
            Method::POST => self.post(body, has_session).await,
            Method::GET if has_session => self.session().map(|session| channel::open(&session, self.handler)),
            Method::DELETE if has_session => self.session().map(|session| {
                self.server.0.sessions.end(&session);
                Reply::empty(StatusCode::OK)
            }),
            _ => Err(Reply::invalid(StatusCode::METHOD_NOT_ALLOWED, "POST a message; GET and DELETE need a session")),
        };
        answered.unwrap_or_else(|refusal| refusal)
    }

    async fn post(self, body: &Bytes, has_session: bool) -> Result<Reply, Reply> {
        let (mut messages, is_batch) = (read(body)?, body.trim_ascii_start().starts_with(b"["));
        let request = match messages.pop_if(|last| !is_batch && matches!(last, Message::Request { .. })) {
            Some(Message::Request { id, method, params }) => Request::read(id, method, params)?,
            _ if is_modern(self.version) && !is_batch => return Ok(Reply::empty(StatusCode::ACCEPTED)),
            _ => return legacy::receive(&self.session()?, &self.handler, messages, self.takes_streams()).await,
        };
        // Before a revision is agreed on, some clients put the newest that they know into the header.
        let is_handshake = request.method == "initialize"
            && request.meta.version.is_none()
            && request.params.get("protocolVersion").is_some();
        if !is_handshake && (is_modern(self.version) || (request.meta.version.is_some() && !has_session)) {
            modern::answer(self, request).await
        } else if request.method == "initialize" {
            Ok(Box::pin(legacy::initialize(self, request)).await)
        } else {
            let streams = self.takes_streams();
            Ok(Reply::of(legacy::run(self.session()?, self.handler, request, streams), streams).await)
        }
    }

    fn session(&self) -> Result<Arc<Session>, Reply> {
        let revision = self.version.map(str::parse::<Revision>).transpose();
        let revision = revision.map_err(|error| Reply::invalid(StatusCode::BAD_REQUEST, error.to_string()))?;
        match (session_id(self.headers), revision) {
            (Some(id), _) => self.server.0.sessions.find(id, &self.visitor),
            (None, Some(Revision::MODERN)) => Err(Reply::invalid(StatusCode::BAD_REQUEST, "2026-07-28 has no batches")),
            // The specification names this revision for a request without the header.
            (None, revision) => Ok(Session::transient(revision.unwrap_or(Revision::V2025_03_26))),
        }
    }

    /// A client that takes only JSON gets no notices and no questions.
    fn takes_streams(&self) -> bool {
        let accepted = self.headers.get_all(http::header::ACCEPT).iter().filter_map(|value| value.to_str().ok());
        let mut types = accepted.flat_map(|list| list.split([',', ';'])).map(str::trim).peekable();
        types.peek().is_none() || types.any(|it| matches!(it, "text/event-stream" | "text/*" | "*/*"))
    }
}
