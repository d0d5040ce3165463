//! The server side. A [`Handler`] implements MCP's methods, independent of era and transport.

pub mod http;
mod peer;

use std::sync::Arc;

use futures_util::{
    StreamExt,
    future::BoxFuture,
    stream::{self, BoxStream},
};
use serde::{Deserialize, Serialize};
use serde_json::json;

pub use self::peer::Peer;
pub(crate) use self::peer::{ClientStatus, NoticeSink, RequestContext};
use crate::{Notice, RawJson, Revision, RpcError, ServerInfo};

/// The capabilities that a [`Handler`] can relay from another server. `tasks` is not one, because the
/// [`Client`](crate::Client) follows a task to its result by itself.
const RELAYED: [&str; 5] = ["tools", "resources", "prompts", "completions", "logging"];

/// A stream of notifications that belong to no request.
pub type NoticeStream = BoxStream<'static, Notice>;

/// An MCP server. The crate takes care of handshakes, sessions, pings, log levels, rounds of input and framing.
pub trait Handler: Send + Sync + 'static {
    /// The server's identity, capabilities and instructions.
    fn describe(&self) -> impl Future<Output = Result<Description, RpcError>> + Send;

    /// Answers one request, such as `tools/list`. The future is dropped if the client cancels.
    fn handle(
        &self,
        method: &str,
        params: RawJson,
        peer: Peer,
    ) -> impl Future<Output = Result<RawJson, RpcError>> + Send;

    /// Streams the updates of `resource`. With `None`, streams the notifications that are meant for every client, such
    /// as changes to a list. By default there are no notifications, and no resource can be subscribed to.
    fn listen(&self, resource: Option<&str>) -> impl Future<Output = Result<NoticeStream, RpcError>> + Send {
        std::future::ready(match resource {
            Some(_) => Err(RpcError::method_not_found("resources/subscribe")),
            None => Ok(stream::pending().boxed()),
        })
    }
}

/// What a [`Handler`] reports about itself in the handshake.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Description {
    /// The `serverInfo`: name, version and more.
    pub identity: RawJson,
    /// The MCP capabilities, such as `{"tools": {}}`.
    pub capabilities: RawJson,
    /// Instructions for a model.
    pub instructions: Option<String>,
}

impl Description {
    /// Describes a server.
    pub fn new(name: &str, version: &str, capabilities: RawJson) -> Self {
        Self { identity: RawJson::of(&json!({"name": name, "version": version})), capabilities, instructions: None }
    }

    /// Describes a handler that relays requests to `server`. `name` is used if that server reported no identity.
    pub fn relaying(server: &ServerInfo, name: &str) -> Self {
        let mut capabilities = server.capabilities.members();
        // Some servers declare no capability at all, and still have lists.
        if capabilities.is_empty() {
            capabilities = RELAYED[..3].iter().map(|list| ((*list).to_owned(), RawJson::empty_object())).collect();
        }
        capabilities.retain(|(key, value)| RELAYED.contains(&key.as_str()) && value.is_object());
        let unnamed = Self::new(name, "unknown", capabilities.into_iter().collect());
        let identity = server.identity.clone().filter(RawJson::is_object).unwrap_or(unnamed.identity);
        Self { identity, capabilities: unnamed.capabilities, instructions: server.instructions.clone() }
    }

    /// Builds the result of `initialize` for `revision`. With `None`, builds only the members that `server/discover`
    /// has too.
    pub(crate) fn result(&self, revision: Option<Revision>) -> RawJson {
        let mut members = Vec::new();
        if let Some(revision) = revision {
            members.push(("protocolVersion", RawJson::of(revision.as_str())));
            members.push(("serverInfo", self.identity.clone()));
        }

        members.push(("capabilities", self.capabilities.clone()));
        if let Some(instructions) = &self.instructions {
            members.push(("instructions", RawJson::of(instructions)));
        }
        members.into_iter().collect()
    }
}

type HandlerFuture<T> = BoxFuture<'static, Result<T, RpcError>>;

/// A dyn-compatible form of [`Handler`]. Its futures own the handler, so they can outlive their caller.
pub(crate) trait DynHandler: Send + Sync {
    fn describe(self: Arc<Self>) -> HandlerFuture<Description>;
    fn handle(self: Arc<Self>, method: String, params: RawJson, peer: Peer) -> HandlerFuture<RawJson>;
    fn listen(self: Arc<Self>, resource: Option<String>) -> HandlerFuture<NoticeStream>;
}

pub(crate) type SharedHandler = Arc<dyn DynHandler>;

impl<H: Handler> DynHandler for H {
    fn describe(self: Arc<Self>) -> HandlerFuture<Description> {
        Box::pin(async move { Handler::describe(&*self).await })
    }

    fn handle(self: Arc<Self>, method: String, params: RawJson, peer: Peer) -> HandlerFuture<RawJson> {
        // Allocate first, so that the future, which can be kilobytes, is built in the box instead of being copied
        // there.
        let allocation = Box::new_uninit();
        let work = Box::write(allocation, async move { Handler::handle(&*self, &method, params, peer).await });
        Box::into_pin(work)
    }

    fn listen(self: Arc<Self>, resource: Option<String>) -> HandlerFuture<NoticeStream> {
        Box::pin(async move { Handler::listen(&*self, resource.as_deref()).await })
    }
}
