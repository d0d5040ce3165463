//! The gateway as an MCP server. An endpoint offers one of a caller's servers under that server's own names, or all of
//! them under their aliases.
//!
//! - Each MCP message is an operation of the gateway like any other, with the rights of its own HTTP request.
//! - A legacy client's session, and a request that waits for the client's input, stay on the node where they began.
//!   Another node that gets a message for them forwards it by RPC.
//! - Both belong to one caller and one endpoint. To anyone else they do not exist.

mod approval;
mod apps;
mod describe;
mod directory;
mod discovery;
mod errors;
mod fetch;
mod forward;
mod handler;
mod listen;
mod lists;
mod login;
mod relay;
mod search;
mod tools;
mod view;

use std::sync::Arc;

use bytes::Bytes;
use http::Request;
use toolway_mcp::{
    RawJson,
    http::{ClientIdentity, Reply, Server},
};

pub use self::discovery::ProtectedResource;
use self::{
    apps::AppToolCache,
    handler::{RequestContext, RequestHandler},
    view::View,
};
pub(crate) use self::{
    describe::Describe,
    forward::ForwardedRequest,
    relay::{AnswerQuestion, Relay},
};
use crate::{
    access::{Access, Caller, Use},
    base::{Lifecycle, NodeId, QuestionId, Result},
    calls::Calls,
    catalog::Catalogs,
    cluster::{Cluster, Signals},
    credentials::Credentials,
    inbox::Inbox,
    limits::Limiter,
    notifications::Notifications,
    rpc::Rpc,
    sessions::Sessions,
    settings::{Config, Scope},
    tenants::Tenants,
};

/// The RPC that relays an MCP client's tool call.
pub(crate) type RelayCall = Relay<crate::calls::ProposedCall>;
/// The RPC that relays an MCP client's request for a resource, a prompt or a completion.
pub(crate) type RelayFetch = Relay<crate::content::Fetch>;

/// Answers the requests of MCP clients.
pub struct Serving {
    config: Arc<Config>,
    lifecycle: Arc<Lifecycle>,
    cluster: Arc<Cluster>,
    tenants: Arc<Tenants>,
    limiter: Arc<Limiter>,
    access: Arc<Access>,
    rpc: Arc<Rpc>,
    credentials: Arc<Credentials>,
    sessions: Arc<Sessions>,
    catalogs: Arc<Catalogs>,
    notifications: Arc<Notifications>,
    calls: Arc<Calls>,
    inbox: Arc<Inbox>,
    /// Speaks Streamable HTTP, and holds the sessions of legacy clients.
    mcp_server: Server,
    /// The answers to servers' questions that were passed to a client on another node. `None` declines.
    answers: Arc<Signals<QuestionId, Option<RawJson>>>,
    app_tools: AppToolCache,
}

/// The identity under which a caller's legacy sessions and waiting requests are kept. It stays the same when the caller
/// gets a new token from the same key, for the same user and with the same tools.
fn identity(caller: &Caller, server: Option<&str>, view: &View) -> ClientIdentity {
    let actor = caller.actor();
    let visibility = caller.visibility_tag();
    let approves = caller.has(Scope::Approve).then_some("approves");
    let view = view.fingerprint();
    let parts = [server, Some(&view), Some(&actor), Some(&visibility), approves, caller.conversation.as_deref()];
    ClientIdentity::new(caller.tenant.id.to_string(), parts.map(Option::unwrap_or_default).join("\0"))
        .of_user(caller.user_column().to_owned())
}

impl Serving {
    #[expect(clippy::too_many_arguments, reason = "each is a part that this one uses")]
    pub(crate) fn new(
        config: Arc<Config>,
        lifecycle: Arc<Lifecycle>,
        cluster: Arc<Cluster>,
        tenants: Arc<Tenants>,
        limiter: Arc<Limiter>,
        access: Arc<Access>,
        rpc: Arc<Rpc>,
        credentials: Arc<Credentials>,
        sessions: Arc<Sessions>,
        catalogs: Arc<Catalogs>,
        notifications: Arc<Notifications>,
        calls: Arc<Calls>,
        inbox: Arc<Inbox>,
    ) -> Arc<Self> {
        Arc::new(Self {
            mcp_server: Server::new(cluster.node_id()),
            answers: Arc::default(),
            app_tools: AppToolCache::new(),
            config,
            lifecycle,
            cluster,
            tenants,
            limiter,
            access,
            rpc,
            credentials,
            sessions,
            catalogs,
            notifications,
            calls,
            inbox,
        })
    }

    /// Answers a Streamable HTTP request for one server or for all. The request's `Origin` must have been checked.
    ///
    /// `request_guard` is kept until the request's work has ended, which can be after its reply.
    ///
    /// # Errors
    /// The caller lacks `call`, the query is not valid, there is no such server, or the node that has the request's
    /// session does not answer.
    pub async fn serve(
        self: &Arc<Self>,
        caller: Caller,
        server: Option<String>,
        request: &Request<Bytes>,
        request_guard: Arc<dyn Send + Sync>,
    ) -> Result<Reply> {
        caller.require(Scope::Call)?;
        let view = View::parse(request.uri().query(), server.as_deref())?;
        for named in server.as_deref().into_iter().chain(view.servers.iter().flatten().map(|name| name.as_str())) {
            caller.permit(named, Use::SomeTools)?;
        }

        if let Some(home) = self.mcp_server.owning_server(request)
            && let Some(reply) = Box::pin(self.forward(&NodeId::from(&*home), &caller, server.clone(), request)).await?
        {
            return Ok(reply);
        }
        Ok(self.serve_locally(caller, server, view, request, request_guard).await)
    }

    async fn serve_locally(
        self: &Arc<Self>,
        mut caller: Caller,
        server: Option<String>,
        view: View,
        request: &Request<Bytes>,
        request_guard: Arc<dyn Send + Sync>,
    ) -> Reply {
        let identity = identity(&caller, server.as_deref(), &view);
        caller.only_servers = view.servers.map(Arc::from);
        caller.apps = self.mcp_server.declared_apps(&identity, request).map(|settings| settings.as_str().into());

        let context = RequestContext { serving: self.clone(), caller, server, is_search: view.is_search };
        let handler = RequestHandler::new(context, request.body(), request_guard);
        self.mcp_server.answer(handler, identity, request).await
    }

    /// The number of legacy clients' sessions on this node.
    pub(crate) fn client_sessions(&self) -> usize {
        self.mcp_server.sessions()
    }

    /// Ends the clients' sessions and streams.
    pub(crate) fn close(&self) {
        self.mcp_server.close();
    }
}
