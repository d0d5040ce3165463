//! Live connections to MCP servers.
//!
//! - Two requests share a session only if they have the same tenant, server, server revision, end user,
//!   `Toolway-Session` value and MCP Apps settings.
//! - A session connects on first use, once however many callers wait, and carries their requests concurrently.
//! - In a cluster a session lives on one worker, and the other nodes send their requests there by RPC. A modern HTTP
//!   server keeps no state between requests, so every node calls it directly. The same goes for an OpenAPI service.
//! - A session closes when it is idle or outdated. Where room is needed, the largest holder's least recently used one
//!   closes. Its child processes end with it.
//!
//! To use a session, implement [`SessionRequest`] and pass it to [`Sessions::run`].

mod acquire;
mod child;
mod circuit_breaker;
mod connection;
mod error;
mod guard;
mod instructions;
mod key;
mod list_versions;
mod listing;
mod placement;
mod pool;
mod remote_attempt;
mod retire;
mod route;
mod session;
mod store;
mod tool_call;
mod upstream;

use std::sync::Arc;

use tokio::sync::Notify;
use tokio_util::sync::DropGuard;
use toolway_mcp::List;

pub use self::listing::{Session, SessionFilter};
use self::pool::Pool;
pub(crate) use self::{
    error::SessionError,
    guard::SessionGuard,
    instructions::Instructions,
    listing::{Disconnect, ListSessions, transport_name},
    remote_attempt::RemoteAttempt,
    route::{Routed, SessionRequest},
    upstream::Connection,
};
use crate::{
    base::{Lifecycle, Publisher},
    children::Children,
    cluster::Cluster,
    credentials::Credentials,
    health::Health,
    limits::Limiter,
    rpc::Rpc,
    settings::{Config, StoredServer},
    store::Db,
    telemetry::Metrics,
    tenants::Tenants,
};

/// This node's sessions, and the routing of requests to the sessions of other nodes.
pub struct Sessions {
    config: Arc<Config>,
    lifecycle: Arc<Lifecycle>,
    db: Arc<Db>,
    metrics: Arc<Metrics>,
    cluster: Arc<Cluster>,
    tenants: Arc<Tenants>,
    limiter: Arc<Limiter>,
    rpc: Arc<Rpc>,
    credentials: Arc<Credentials>,
    health: Arc<Health>,
    children: Arc<Children>,
    pool: Pool,
    pub(crate) events: Publisher<SessionEvent>,
}

/// What the catalog needs to hear about sessions.
pub(crate) enum SessionEvent {
    /// The connection with this [serial number](Connection::serial) has ended.
    ConnectionClosed(u64),
    /// The session's server has said that its tools have changed. The guard does not reset the session's idle time.
    /// The session's next such event waits until the `DropGuard` is dropped.
    ToolsChanged(SessionGuard, DropGuard),
}

impl Sessions {
    #[expect(clippy::too_many_arguments, reason = "each is a part that this one uses")]
    pub(crate) fn new(
        config: Arc<Config>,
        lifecycle: Arc<Lifecycle>,
        db: Arc<Db>,
        metrics: Arc<Metrics>,
        cluster: Arc<Cluster>,
        tenants: Arc<Tenants>,
        limiter: Arc<Limiter>,
        rpc: Arc<Rpc>,
        credentials: Arc<Credentials>,
        health: Arc<Health>,
        children: Arc<Children>,
    ) -> Arc<Self> {
        Arc::new(Self {
            pool: Pool::new(config.max_sessions),
            config,
            lifecycle,
            db,
            metrics,
            cluster,
            tenants,
            limiter,
            rpc,
            credentials,
            health,
            children,
            events: Publisher::new(),
        })
    }

    /// Notified when [`Sessions::release_placements`] has work to do.
    pub(crate) fn release_wanted(&self) -> &Notify {
        &self.pool.release_wanted
    }

    /// Tells all that listen to a server on this node that its tools have changed.
    pub(crate) fn announce_changed_tools(&self, server: &StoredServer) {
        for session in self.pool.find(|session| session.key.revision == server.session_revision) {
            let _ = session.notices.send(List::Tools.change());
        }
    }

    /// The number of sessions on this node.
    pub(crate) fn count(&self) -> usize {
        self.pool.lock().count_live()
    }

    /// Whether this server revision is known to keep no state between requests, so that any node may call it.
    pub(crate) fn is_stateless(&self, revision: i64) -> bool {
        self.pool.is_stateless(revision)
    }
}
