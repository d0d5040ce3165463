//! Serves a [`Handler`] over Streamable HTTP in both eras, and over HTTP+SSE.
//!
//! - A legacy session, and a modern request that waits for input, belong to the [`ClientIdentity`] that started them.
//!   Any other client is told that they do not exist.
//! - Both are kept in memory. Their ids include the name of the [`Server`] that holds them, so that several servers can
//!   run behind one address.
//! - A legacy client that sends no session id is served without a session.
//! - The handler is called once for each request. When a modern client repeats a request with input, the same call
//!   continues, and that `requestState` cannot be used again.

mod downgrade;
mod invocation;
mod legacy;
mod listen;
mod modern;
mod notifications;
mod parked;
mod repair;
mod reply;
mod request;
mod service;
mod session;
mod translate;

use std::{borrow::Cow, sync::Arc};

use bytes::Bytes;
use http::{HeaderMap, HeaderName, Method, StatusCode};
use tokio_util::sync::CancellationToken;

use self::{
    parked::ParkedRequests,
    reply::Accepts,
    request::Request,
    session::{Session, Sessions},
};
pub use self::{
    reply::{Body, Reply},
    service::{Service, is_local},
};
use crate::{
    ClientCapabilities, Handler, RawJson, Revision, RpcError,
    headers::{PROTOCOL_VERSION, SESSION_ID},
    message::{Message, Strictness},
    server::SharedHandler,
};

/// The identity of the client that sent a request.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ClientIdentity {
    /// The client's group, such as a tenant. A full server evicts the sessions of the group that has the most.
    pub group: String,
    /// The user that the client acts for, if any. Within a group, the user with the most sessions loses them first.
    pub user: String,
    /// The client's identity within its group.
    pub member: String,
}

impl ClientIdentity {
    /// Creates the identity of `member` in `group`, without a user.
    pub fn new(group: String, member: String) -> Self {
        Self { group, user: String::new(), member }
    }

    /// The same identity, acting for this user.
    #[must_use]
    pub fn of_user(self, user: String) -> Self {
        Self { user, ..self }
    }
}

/// The HTTP server's state: the legacy sessions, and the modern requests that wait for input. Clones share it.
#[derive(Clone)]
pub struct Server(Arc<Shared>);

struct Shared {
    name: String,
    sessions: Sessions,
    parked: ParkedRequests,
    closed: CancellationToken,
}

/// The context of one HTTP request: everything except its body.
struct IncomingRequest<'a> {
    server: &'a Server,
    handler: SharedHandler,
    identity: ClientIdentity,
    headers: &'a HeaderMap,
    /// The value of the `MCP-Protocol-Version` header.
    version: Option<&'a str>,
}

impl Server {
    /// Creates a server. `name` must be visible ASCII. It is the prefix of each session id and `requestState` that the
    /// server issues.
    pub fn new(name: &str) -> Self {
        Self(Arc::new(Shared {
            name: name.to_owned(),
            sessions: Sessions::default(),
            parked: ParkedRequests::default(),
            closed: CancellationToken::new(),
        }))
    }

    /// A tower service for one handler, whose clients all count as one identity.
    pub fn service(&self, handler: impl Handler) -> Service {
        Service::new(self.clone(), Arc::new(handler))
    }

    /// Answers a Streamable HTTP request. The caller must already have checked its origin and credentials.
    pub async fn answer(
        &self,
        handler: impl Handler,
        identity: ClientIdentity,
        request: &http::Request<Bytes>,
    ) -> Reply {
        IncomingRequest::new(self, Arc::new(handler), identity, request.headers())
            .answer(request.method(), request.body())
            .await
    }

    /// The name of the server that holds the request's session or `requestState`, if that is not this server.
    pub fn owning_server(&self, request: &http::Request<Bytes>) -> Option<String> {
        let in_body = || {
            memchr::memmem::find(request.body(), br#""requestState""#)?;
            RawJson::parse(request.body().clone()).ok()?.get("params")?.field::<String>("requestState")
        };
        let id = session_id(request.headers()).map(Cow::Borrowed).or_else(|| in_body().map(Cow::Owned))?;
        id.rsplit_once('.').map(|(home, _)| home).filter(|home| *home != self.0.name).map(str::to_owned)
    }

    /// The client's settings for the MCP Apps extension, from its session or else from the request itself. `None` if it
    /// has not declared the extension.
    pub fn declared_apps(&self, identity: &ClientIdentity, request: &http::Request<Bytes>) -> Option<RawJson> {
        if let Some(session) = session_id(request.headers()).and_then(|id| self.0.sessions.find(id, identity).ok()) {
            return session.state().apps.clone();
        }
        // Search for the end of the extension's name first, so that most requests need no parsing.
        memchr::memmem::find(request.body(), br#"/ui""#)?;
        let [capabilities, meta] =
            RawJson::parse(request.body().clone()).ok()?.get("params")?.get_all(["capabilities", "_meta"]);
        ClientCapabilities(capabilities.or_else(|| meta?.get("io.modelcontextprotocol/clientCapabilities"))?).apps()
    }

    /// How many legacy sessions there are.
    pub fn sessions(&self) -> usize {
        self.0.sessions.count()
    }

    /// Ends every session and stream, and cancels the requests that wait for input.
    pub fn close(&self) {
        self.0.closed.cancel();
        self.0.sessions.end_all();
        self.0.parked.clear();
    }

    fn new_id(&self) -> String {
        format!("{}.{:032x}", self.0.name, rand::random::<u128>())
    }
}

fn header<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// Reads a header that should have one value. A client that sets it twice, with different capitalization, sends a list
/// of equal values, which counts as one.
fn single_header<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Option<&'a str> {
    let mut values = header(headers, name)?.split(',').map(str::trim);
    let first = values.next()?;
    if values.all(|other| other == first) { Some(first) } else { header(headers, name) }
}

/// The id of the request's legacy session. Placeholders such as `null` are ignored, since some clients send the header
/// before they have an id.
fn session_id(headers: &HeaderMap) -> Option<&str> {
    let id = single_header(headers, &SESSION_ID).filter(|id| !matches!(*id, "" | "null" | "undefined" | "None"))?;
    (!is_modern(single_header(headers, &PROTOCOL_VERSION))).then_some(id)
}

fn is_modern(version: Option<&str>) -> bool {
    version == Some(Revision::MODERN.as_str())
}

/// Parses a body into messages. The error is the response to send.
fn read(body: &Bytes) -> Result<Vec<Message>, Reply> {
    Message::parse(body, Strictness::Strict).filter(|messages| !messages.is_empty()).ok_or_else(|| {
        let error = match RawJson::parse(body.clone()) {
            Ok(_) => RpcError::new(RpcError::INVALID_REQUEST, "the body is not a JSON-RPC 2.0 message"),
            Err(error) => RpcError::new(RpcError::PARSE_ERROR, format!("the body is not valid JSON: {error}")),
        };
        Reply::refusal(StatusCode::BAD_REQUEST, None, &error)
    })
}

impl<'a> IncomingRequest<'a> {
    fn new(server: &'a Server, handler: SharedHandler, identity: ClientIdentity, headers: &'a HeaderMap) -> Self {
        Self {
            server,
            handler,
            identity,
            headers,
            version: single_header(headers, &PROTOCOL_VERSION).filter(|it| !it.is_empty()),
        }
    }

    async fn answer(self, method: &Method, body: &Bytes) -> Reply {
        let has_session = session_id(self.headers).is_some();
        let answered = match *method {
            Method::POST => self.post(body).await,
            Method::GET if has_session => self.session().map(|session| notifications::open(&session, self.handler)),
            Method::DELETE if has_session => self.session().map(|session| {
                self.server.0.sessions.end(&session);
                Reply::empty(StatusCode::OK)
            }),
            _ => Err(Reply::invalid(StatusCode::METHOD_NOT_ALLOWED, "POST a message; GET and DELETE need a session")),
        };
        answered.unwrap_or_else(|refusal| refusal)
    }

    async fn post(self, body: &Bytes) -> Result<Reply, Reply> {
        let has_session = session_id(self.headers).is_some();
        let mut messages = read(body)?;
        let is_batch = body.trim_ascii_start().starts_with(b"[");
        let request = match messages.pop_if(|last| !is_batch && matches!(last, Message::Request { .. })) {
            Some(Message::Request { id, method, params }) => Request::read(id, method, params)?,
            _ if is_modern(self.version) && !is_batch => return Ok(Reply::empty(StatusCode::ACCEPTED)),
            _ => return legacy::receive(&self.session()?, &self.handler, messages, self.accepts()).await,
        };

        // `initialize` is a legacy handshake even under a modern version header: before negotiating, some clients send
        // the newest revision that they know.
        let is_handshake = request.method == "initialize"
            && request.meta.version.is_none()
            && request.params.get("protocolVersion").is_some();
        if !is_handshake && (is_modern(self.version) || (request.meta.version.is_some() && !has_session)) {
            modern::answer(self, request).await
        } else if request.method == "initialize" {
            Ok(Box::pin(legacy::initialize(self, request)).await)
        } else {
            let accepts = self.accepts();
            Ok(Reply::of(legacy::run(self.session()?, self.handler, request, accepts), accepts).await)
        }
    }

    /// Finds the request's legacy session, or makes a transient one if it names none.
    fn session(&self) -> Result<Arc<Session>, Reply> {
        let revision = self.version.map(str::parse::<Revision>).transpose();
        let revision = revision.map_err(|error| Reply::invalid(StatusCode::BAD_REQUEST, error.to_string()))?;
        match (session_id(self.headers), revision) {
            (Some(id), _) => self.server.0.sessions.find(id, &self.identity),
            (None, Some(Revision::MODERN)) => Err(Reply::invalid(StatusCode::BAD_REQUEST, "2026-07-28 has no batches")),
            // The specification names this revision for a request without the header.
            (None, revision) => Ok(Session::transient(revision.unwrap_or(Revision::V2025_03_26))),
        }
    }

    /// Reads the `Accept` header. A client that sends none accepts anything.
    fn accepts(&self) -> Accepts {
        let accepted = self.headers.get_all(http::header::ACCEPT).iter().filter_map(|value| value.to_str().ok());
        let mut types = accepted.flat_map(|list| list.split([',', ';'])).map(str::trim).peekable();
        if types.peek().is_none() || types.any(|it| matches!(it, "text/event-stream" | "text/*" | "*/*")) {
            Accepts::EventStream
        } else {
            Accepts::JsonOnly
        }
    }
}
