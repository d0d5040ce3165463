//! The client side: one interface for every revision and transport.

mod connection;
mod list;
mod listen;
mod negotiate;
mod rounds;
mod session_loss;

use std::{pin::pin, sync::Arc, time::Duration};

use tokio::{sync::OnceCell, time::timeout};

use self::{
    connection::{ConnectionGuard, RequestParts},
    listen::Subscriptions,
};
pub use self::{
    list::{Listing, Tool},
    listen::Subscription,
};
use crate::{
    Arguments, CallOptions, Endpoint, Error, ErrorKind, Options, RawJson, ServerInfo, revision::Era, router::Purpose,
};

/// How long closing waits for queued cancellations and replies to be sent.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// A connection to one server. It carries any number of requests at once. Clones share it, and it closes when the
/// last one is dropped.
///
/// Dropping a request's future cancels the request at the server. No request is ever sent twice: an [`Error`] says
/// whether that would be safe.
#[derive(Clone)]
pub struct Client(Arc<ClientInner>);

struct ClientInner {
    connection: ConnectionGuard,
    info: ServerInfo,
    logs_enabled: OnceCell<()>,
    subscriptions: Arc<Subscriptions>,
}

impl Client {
    /// Connects, and negotiates the newest revision that both sides speak.
    ///
    /// # Errors
    /// The server cannot be reached or does not speak MCP. Such an error is never `dispatched`.
    pub async fn connect(endpoint: &Endpoint, options: &Options) -> Result<Self, Error> {
        let limit = options.connect_timeout;
        let (connection, info) = match timeout(limit, Box::pin(negotiate::connect(endpoint, options))).await {
            Ok(connected) => connected.map_err(Error::into_not_sent)?,
            Err(_) => return Err(ErrorKind::Timeout(limit).not_sent()),
        };

        listen::start(&connection, &info).await;
        Ok(Self(Arc::new(ClientInner {
            connection,
            info,
            logs_enabled: OnceCell::new(),
            subscriptions: Arc::default(),
        })))
    }

    /// The server's identity, capabilities and instructions, as of the handshake.
    pub fn info(&self) -> &ServerInfo {
        &self.0.info
    }

    /// The server's current instructions. On a connection with a session, these are the instructions from the
    /// handshake. A server without sessions can be replaced while the connection stays open, so it is asked again.
    ///
    /// # Errors
    /// The server was asked again, and that request failed.
    pub async fn current_instructions(&self) -> Result<Option<String>, Error> {
        let connection = &self.0.connection;
        let request = match self.info().dialect.revision {
            revision if revision.is_modern() => RequestParts::new("server/discover", []),
            revision if connection.transport.is_sessionless() => {
                negotiate::initialize_request(revision, &connection.router.options)
            }
            _ => return Ok(self.info().instructions.clone()),
        };

        let result =
            connection.request_once(&request, self.era(), Purpose::Handshake, connection.router.options.timeout).await;
        match result {
            Ok(result) => {
                Ok(connection.router.options.masked(result).get("instructions").and_then(|text| text.read_lossy()))
            }
            // Some servers accept only one `initialize`, although they issue no session id.
            Err(error) if !self.is_modern() && negotiate::is_refusal(&error) => Ok(self.info().instructions.clone()),
            Err(error) => Err(error),
        }
    }

    /// Calls a tool, and follows it through requests for input and tasks to its result.
    ///
    /// # Errors
    /// The call produced no result. A result with `isError` is returned as `Ok`.
    pub async fn call_tool(&self, tool: &Tool, arguments: &Arguments, options: CallOptions) -> Result<RawJson, Error> {
        let params = [("name", RawJson::of(tool.name())), ("arguments", arguments.as_json().clone())];
        let mut request = RequestParts::new("tools/call", params);
        request.headers = tool.header_annotations.headers(arguments);
        if tool.needs_task {
            request.params.push(("task", RawJson::empty_object()));
        }
        self.run(&request, options).await
    }

    /// Sends any request, such as `resources/read`. `params` is an object.
    ///
    /// # Errors
    /// The request produced no result.
    pub async fn request(&self, method: &str, params: &RawJson, options: CallOptions) -> Result<RawJson, Error> {
        let members = params.members();
        let own = members.iter().filter(|(key, _)| key != "_meta").map(|(key, value)| (key.as_str(), value.clone()));
        let mut request = RequestParts::new(method, own.collect::<Vec<_>>());
        request.meta = params.get("_meta").map(|meta| meta.members()).unwrap_or_default();
        request.meta.retain(|(key, _)| {
            key != "progressToken"
                && options.meta.iter().all(|(own, _)| own != key)
                && !key.starts_with("io.modelcontextprotocol/")
        });
        self.run(&request, options).await
    }

    /// Runs a caller's request through all of its rounds, under its timeout.
    async fn run(&self, request: &RequestParts<'_>, options: CallOptions) -> Result<RawJson, Error> {
        if options.logs {
            Box::pin(self.enable_logs()).await;
        }

        let connection = &self.0.connection;
        let call = connection.new_call(Purpose::Caller, connection.router.options.timeout, options);
        let ended = if self.is_modern() {
            call.with_timeout(pin!(rounds::modern(connection, request, &call))).await
        } else {
            call.with_timeout(pin!(rounds::legacy(connection, request, &call))).await
        };
        ended.unwrap_or_else(|limit| Err(call.timed_out(limit))).map(|result| connection.router.options.masked(result))
    }

    /// Asks a legacy server to send its log lines from now on. Does nothing for a modern server, where each request
    /// asks for its own.
    pub async fn enable_logs(&self) {
        if self.is_modern() || !self.info().offers(&["logging"]) {
            return;
        }
        let request = RequestParts::new("logging/setLevel", [("level", RawJson::of("debug"))]);
        // Ignore a refusal: the server can still serve other requests.
        self.0.logs_enabled.get_or_init(async || drop(self.send_internal(&request).await)).await;
    }

    /// Sends a request of the client's own, such as for one page of a list.
    async fn send_internal(&self, request: &RequestParts<'_>) -> Result<RawJson, Error> {
        let connection = &self.0.connection;
        connection.request_once(request, self.era(), Purpose::Internal, connection.router.options.timeout).await
    }

    fn era(&self) -> Era {
        self.0.info.dialect.revision.era()
    }

    fn is_modern(&self) -> bool {
        self.0.info.dialect.revision.is_modern()
    }

    /// Whether the connection takes no more requests.
    pub fn is_closed(&self) -> bool {
        !self.0.connection.router.is_open()
    }

    /// Resolves when the connection ends, from either side.
    pub async fn closed(&self) {
        self.0.connection.router.closed.cancelled().await;
    }

    /// Closes the connection for every clone. Returns once the server's session has been ended or its processes have
    /// exited. Queued cancellations get up to a second to be sent first.
    pub async fn close(&self) {
        let unsent = &self.0.connection.router.unsent;
        unsent.close();
        let _ = timeout(FLUSH_TIMEOUT, unsent.wait()).await;
        self.0.connection.close();
        self.0.connection.transport.released().await;
    }
}
