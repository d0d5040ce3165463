//! The serving side.

use std::sync::{Arc, Weak};

use futures_util::future::BoxFuture;
use serde_json::json;

use crate::{Feature, RawJson, RpcError, client::router::Router};

/// An MCP server. The handshake and the framing are done for it.
pub trait Handler: Send + Sync + 'static {
    /// Who the server is and what it offers.
    fn describe(&self) -> Description;

    /// Answers one request, such as `tools/list`. The future is dropped if the client cancels.
    fn handle(
        &self,
        method: &str,
        params: RawJson,
        peer: Peer,
    ) -> impl Future<Output = Result<RawJson, RpcError>> + Send;
}

/// What a [`Handler`] says about itself.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Description {
    /// The server's name.
    pub name: String,
    /// Its version.
    pub version: String,
    /// Its MCP capabilities, such as `{"tools": {}}`.
    pub capabilities: RawJson,
}

impl Description {
    /// Describes a server.
    pub fn new(name: impl Into<String>, version: impl Into<String>, capabilities: RawJson) -> Self {
        Self { name: name.into(), version: version.into(), capabilities }
    }
}

/// The client of one request. It can be kept, to send notifications after the request has been answered.
#[derive(Clone)]
pub struct Peer {
    pub(crate) router: Weak<Router>,
    pub(crate) request: u64,
    pub(crate) progress_token: Option<RawJson>,
}

impl Peer {
    /// Sends a notification, such as `notifications/tools/list_changed`.
    pub fn notify(&self, method: &str, params: RawJson) {
        if let Some(router) = self.router.upgrade() {
            router.notice(method.to_owned(), params, Some(self.request));
        }
    }

    /// Reports how far the request has come.
    pub fn progress(&self, progress: f64, total: Option<f64>) {
        let Some(token) = self.progress_token.clone() else { return };
        let members = [("progressToken", token), ("progress", RawJson::of(&progress))];
        let total = total.map(|total| ("total", RawJson::of(&total)));
        self.notify("notifications/progress", members.into_iter().chain(total).collect());
    }

    /// Asks the client for input.
    ///
    /// # Errors
    /// The client does not offer the feature, refuses, or has gone.
    pub async fn ask(&self, feature: Feature, params: RawJson) -> Result<RawJson, RpcError> {
        match self.router.upgrade() {
            Some(router) => router.ask(feature.method(), params, router.call(self.request)).await,
            None => feature.refusal(),
        }
    }
}

/// [`Handler`] in a form that can stand behind a pointer, with the handshake added.
pub(crate) trait Serve: Send + Sync {
    fn serve<'a>(&'a self, method: &'a str, params: RawJson, peer: Peer) -> BoxFuture<'a, Result<RawJson, RpcError>>;
}

pub(crate) type SharedHandler = Arc<dyn Serve>;

impl<H: Handler> Serve for H {
    fn serve<'a>(&'a self, method: &'a str, params: RawJson, peer: Peer) -> BoxFuture<'a, Result<RawJson, RpcError>> {
        Box::pin(async move {
            if method != "initialize" {
                return self.handle(method, params, peer).await;
            }
            let Description { name, version, capabilities } = self.describe();
            let identity = RawJson::of(&json!({"name": name, "version": version}));
            let revision = params.get("protocolVersion").map(|revision| ("protocolVersion", revision));
            Ok(revision.into_iter().chain([("capabilities", capabilities), ("serverInfo", identity)]).collect())
        })
    }
}
