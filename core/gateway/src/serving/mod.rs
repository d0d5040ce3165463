//! The gateway as an MCP server: one of a caller's servers under its own names, or all of them under their aliases.
//!
//! - Each message is an operation of the gateway like any other, with the rights that its own request has.
//! - A legacy session, and a request that waits for input, stay on the node where they began. A message for them that
//!   comes to another node crosses the hop.
//! - Both belong to one caller and one endpoint. To anyone else they do not exist.

mod approval;
mod apps;
mod describe;
mod directory;
mod discovery;
mod failure;
mod forward;
mod front;
mod listen;
mod lists;
mod login;
mod relay;
mod remote;
mod tools;

use std::sync::Arc;

use bytes::Bytes;
use http::Request;
use toolway_mcp::{
    RawJson,
    http::{Reply, Server, Visitor},
};

pub use self::discovery::ProtectedResource;
use self::front::{Front, Guest};
pub(crate) use self::{describe::Describe, forward::Forwarded, relay::Relay, remote::Respond};
use crate::{
    Gateway, Result,
    access::{Caller, Scope, Use},
    cluster::Signals,
};

/// This node's state for serving MCP.
pub(crate) struct Serving {
    pub(crate) server: Server,
    /// The answers to questions that were put to a client of another node. `None` declines.
    answers: Arc<Signals<Option<RawJson>>>,
    app_tools: apps::AppTools,
}

impl Serving {
    pub(crate) fn new(node: &str) -> Self {
        Self { server: Server::new(node), answers: Arc::default(), app_tools: apps::AppTools::new() }
    }
}

/// A new token from the same maker, for the same user and with the same reach, is the same visitor.
fn visitor(caller: &Caller, server: Option<&str>) -> Visitor {
    let (actor, mark, approves) = (caller.actor(), caller.mark(), caller.has(Scope::Approve).then_some("approves"));
    let parts = [server, Some(&actor), Some(&mark), approves, caller.user.as_deref(), caller.conversation.as_deref()];
    let parts = parts.map(Option::unwrap_or_default).join("\0");
    Visitor::new(caller.tenant.id.to_string(), parts)
}

impl Gateway {
    /// Answers a request of Streamable HTTP for one server or for all. Its `Origin` must have been checked. `visit` is
    /// kept until the request's work has ended, which can be after its reply.
    ///
    /// # Errors
    /// The caller lacks `call`, there is no such server, or the node that has the request's session broke off.
    pub async fn serve_mcp(
        self: &Arc<Self>,
        caller: Caller,
        server: Option<String>,
        request: &Request<Bytes>,
        visit: Arc<dyn Send + Sync>,
    ) -> Result<Reply> {
        caller.require(Scope::Call)?;
        server.as_deref().map(|server| caller.permit(server, Use::SomeTools)).transpose()?;
        if let Some(home) = self.serving.server.other_home(request)
            && let Some(reply) = Box::pin(forward::send(self, &home, &caller, server.clone(), request)).await?
        {
            return Ok(reply);
        }
        Ok(self.answer_mcp(caller, server, request, visit).await)
    }

    async fn answer_mcp(
        self: &Arc<Self>,
        mut caller: Caller,
        server: Option<String>,
        request: &Request<Bytes>,
        visit: Arc<dyn Send + Sync>,
    ) -> Reply {
        let visitor = visitor(&caller, server.as_deref());
        caller.apps = self.serving.server.declared_apps(&visitor, request).map(|settings| settings.as_str().into());
        let front = Front::new(Guest { gateway: self.clone(), caller, server }, request.body(), visit);
        self.serving.server.answer(front, visitor, request).await
    }
}
