//! The client side: one interface for every revision and transport.

mod link;
mod list;
mod listen;
mod lost;
mod negotiate;
mod rounds;

use std::{pin::pin, sync::Arc, time::Duration};

use tokio::{sync::OnceCell, time::timeout};

use self::{
    link::{Draft, OwnedLink},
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
const LAST_MESSAGES: Duration = Duration::from_secs(1);

/// A connection to one server. It carries any number of requests at once. Clones share it, and it closes when the
/// last one is dropped.
///
/// Dropping a request's future cancels the request at the server. No request is ever sent twice: an [`Error`] says
/// whether that would be safe.
#[derive(Clone)]
pub struct Client(Arc<Connection>);

struct Connection {
    link: OwnedLink,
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
        let (link, info) = match timeout(limit, Box::pin(negotiate::connect(endpoint, options))).await {
            Ok(connected) => connected.map_err(Error::into_not_sent)?,
            Err(_) => return Err(ErrorKind::Timeout(limit).not_sent()),
        };
        listen::start(&link, &info).await;
        Ok(Self(Arc::new(Connection { link, info, logs_enabled: OnceCell::new(), subscriptions: Arc::default() })))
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
        let link = &self.0.link;
        let draft = match self.info().dialect.revision {
            revision if revision.is_modern() => Draft::new("server/discover", []),
            revision if link.wire.is_sessionless() => negotiate::greeting(revision, &link.router.options),
            _ => return Ok(self.info().instructions.clone()),
        };
        let result = link.once(&draft, self.era(), Purpose::Handshake, link.router.options.timeout).await;
        match result {
            Ok(result) => Ok(link.router.options.masked(result).get("instructions").and_then(|text| text.read_lossy())),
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
        let mut draft = Draft::new("tools/call", params);
        draft.headers = tool.mirrors.headers(arguments);
        if tool.needs_task {
            draft.params.push(("task", RawJson::empty_object()));
        }
        self.run(&draft, options).await
    }

    /// Sends any request, such as `resources/read`. `params` is an object.
    ///
    /// # Errors
    /// The request produced no result.
    pub async fn request(&self, method: &str, params: &RawJson, options: CallOptions) -> Result<RawJson, Error> {
        let members = params.members();
        let own = members.iter().filter(|(key, _)| key != "_meta").map(|(key, value)| (key.as_str(), value.clone()));
        let mut draft = Draft::new(method, own.collect::<Vec<_>>());
        draft.meta = params.get("_meta").map(|meta| meta.members()).unwrap_or_default();
        draft.meta.retain(|(key, _)| {
            key != "progressToken"
                && options.meta.iter().all(|(own, _)| own != key)
                && !key.starts_with("io.modelcontextprotocol/")
        });
        self.run(&draft, options).await
    }

    /// Runs a caller's request through all of its rounds, under its timeout.
    async fn run(&self, draft: &Draft<'_>, options: CallOptions) -> Result<RawJson, Error> {
        if options.logs {
            Box::pin(self.enable_logs()).await;
        }
        let link = &self.0.link;
        let call = link.begin(Purpose::Work, link.router.options.timeout, options);
        let ended = if self.is_modern() {
            call.in_time(pin!(rounds::modern(link, draft, &call))).await
        } else {
            call.in_time(pin!(rounds::legacy(link, draft, &call))).await
        };
        ended.unwrap_or_else(|limit| Err(call.timed_out(limit))).map(|result| link.router.options.masked(result))
    }

    /// Asks a legacy server to send its log lines from now on. Does nothing for a modern server, where each request
    /// asks for its own.
    pub async fn enable_logs(&self) {
        if self.is_modern() || !self.info().offers(&["logging"]) {
            return;
        }
        let draft = Draft::new("logging/setLevel", [("level", RawJson::of("debug"))]);
        // Ignore a refusal: the server can still serve other requests.
        self.0.logs_enabled.get_or_init(async || drop(self.upkeep(&draft).await)).await;
    }

    /// Sends a request of the client's own, such as for one page of a list.
    async fn upkeep(&self, draft: &Draft<'_>) -> Result<RawJson, Error> {
        let link = &self.0.link;
        link.once(draft, self.era(), Purpose::Upkeep, link.router.options.timeout).await
    }

    fn era(&self) -> Era {
        self.0.info.dialect.revision.era()
    }

    fn is_modern(&self) -> bool {
        self.0.info.dialect.revision.is_modern()
    }

    /// Whether the connection takes no more requests.
    pub fn is_closed(&self) -> bool {
        !self.0.link.router.is_open()
    }

    /// Resolves when the connection ends, from either side.
    pub async fn closed(&self) {
        self.0.link.router.closed.cancelled().await;
    }

    /// Closes the connection for every clone. Returns once the server's session has been ended or its processes have
    /// exited. Queued cancellations get up to a second to be sent first.
    pub async fn close(&self) {
        let unsent = &self.0.link.router.unsent;
        unsent.close();
        let _ = timeout(LAST_MESSAGES, unsent.wait()).await;
        self.0.link.close();
        self.0.link.wire.released().await;
    }
}
