//! Servers' notifications, as a stream of events.
//!
//! - A listener hears only its own sessions, and keeps them open.
//! - A listener that reads slowly loses notifications and is told so. It never slows a session down, and takes no more
//!   memory than a fast one.
//! - The stream follows servers that are added, edited or lost, and ends when the caller's key or token does.

mod event;
mod listener;
mod session_listener;

use std::{future::ready, sync::Arc, time::Duration};

use futures_util::{StreamExt, TryStreamExt, stream::BoxStream};
use toolway_egress::Budget;

pub use self::event::ServerEvent;
use self::listener::Listener;
pub(crate) use self::{listener::ListenerEvent, session_listener::Listen};
use crate::{
    access::{Access, Caller},
    base::{Error, Lifecycle, Result},
    sessions::Sessions,
    settings::Scope,
    telemetry::Metrics,
};

const MAX_LISTENERS: usize = 8192;
const MAX_RESOURCES: usize = 100;
/// How often a listener checks its caller's rights and servers, and retries a server that it cannot hear.
const RECHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Opens streams of servers' notifications.
pub struct Notifications {
    lifecycle: Arc<Lifecycle>,
    access: Arc<Access>,
    sessions: Arc<Sessions>,
    metrics: Arc<Metrics>,
    listeners: Arc<Budget>,
}

impl Notifications {
    pub(crate) fn new(
        lifecycle: Arc<Lifecycle>,
        access: Arc<Access>,
        sessions: Arc<Sessions>,
        metrics: Arc<Metrics>,
    ) -> Arc<Self> {
        Arc::new(Self { lifecycle, access, sessions, metrics, listeners: Budget::new(MAX_LISTENERS) })
    }

    /// Streams the events of one server or of all. For one server, it can also subscribe to `resources`. An error is
    /// the stream's last item.
    ///
    /// # Errors
    /// The caller lacks `call`, there is no such server, or the server refuses a subscription.
    pub async fn listen(
        self: &Arc<Self>,
        caller: &Caller,
        server: Option<String>,
        resources: Vec<String>,
    ) -> Result<BoxStream<'static, Result<ServerEvent>>> {
        caller.require(Scope::Call)?;
        if (server.is_none() && !resources.is_empty()) || resources.len() > MAX_RESOURCES {
            return Err(Error::invalid(format!("`resource` needs a `server`, and may be given {MAX_RESOURCES} times")));
        }

        let request = Listen { resources, must_subscribe: false, is_for_mcp_client: false };
        let events = Listener::start(self, caller, server, request).await?;
        let of_servers = events.try_filter_map(|event| {
            ready(Ok(match event {
                ListenerEvent::Server(event) => Some(event),
                ListenerEvent::ServersChanged => None,
            }))
        });
        Ok(of_servers.boxed())
    }

    /// Like [`Notifications::listen`], for an MCP client whose scope has been checked. The stream leaves out the
    /// notifications that the client gets with its own requests.
    pub(crate) async fn listen_for_mcp_client(
        self: &Arc<Self>,
        caller: &Caller,
        server: Option<String>,
        resource: Option<String>,
    ) -> Result<BoxStream<'static, Result<ListenerEvent>>> {
        let request = Listen { resources: Vec::from_iter(resource), must_subscribe: false, is_for_mcp_client: true };
        Listener::start(self, caller, server, request).await
    }
}
