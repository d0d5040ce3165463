//! An open connection, to an MCP server or to an OpenAPI service.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use toolway_mcp::{Client, Dialect, ErrorKind, Transport};
use toolway_openapi::Service;

use super::Instructions;

static NEXT_SERIAL: AtomicU64 = AtomicU64::new(0);

pub(crate) struct Connection {
    pub(super) upstream: Upstream,
    /// A number that no other connection of this node has. The catalog caches lists under it.
    pub(crate) serial: u64,
    pub(crate) instructions: Mutex<Arc<Instructions>>,
    /// Whether a tool call has been sent on it.
    pub(super) has_carried_calls: AtomicBool,
}

#[derive(Clone)]
pub(super) enum Upstream {
    Mcp(Client),
    /// A service holds nothing open, so it ends only when its session cancels the token.
    OpenApi(Arc<Service>, CancellationToken),
}

impl Connection {
    pub(super) fn new(upstream: Upstream) -> Self {
        let instructions = match &upstream {
            Upstream::Mcp(client) => client.info().instructions.clone(),
            Upstream::OpenApi(..) => None,
        };
        Self {
            upstream,
            serial: NEXT_SERIAL.fetch_add(1, SeqCst),
            instructions: Mutex::new(Instructions::new(instructions)),
            has_carried_calls: AtomicBool::new(false),
        }
    }

    /// The client, for the requests that only an MCP server takes.
    pub(crate) fn mcp(&self) -> Result<&Client, toolway_mcp::Error> {
        match &self.upstream {
            Upstream::Mcp(client) => Ok(client),
            Upstream::OpenApi(..) => Err(ErrorKind::Unsupported("an OpenAPI service has only tools".into()).not_sent()),
        }
    }

    pub(crate) fn service(&self) -> Option<&Arc<Service>> {
        if let Upstream::OpenApi(service, _) = &self.upstream { Some(service) } else { None }
    }

    /// `None` for an OpenAPI service.
    pub(crate) fn dialect(&self) -> Option<Dialect> {
        if let Upstream::Mcp(client) = &self.upstream { Some(client.info().dialect) } else { None }
    }

    /// Whether the server keeps no state between requests, which is so for modern MCP over HTTP.
    pub(super) fn is_stateless(&self) -> bool {
        self.dialect().is_none_or(|it| it.revision.is_modern() && it.transport == Transport::StreamableHttp)
    }

    pub(super) fn is_closed(&self) -> bool {
        match &self.upstream {
            Upstream::Mcp(client) => client.is_closed(),
            Upstream::OpenApi(_, closing) => closing.is_cancelled(),
        }
    }

    /// Resolves when the connection ends, from either side.
    pub(crate) async fn closed(&self) {
        match &self.upstream {
            Upstream::Mcp(client) => client.closed().await,
            Upstream::OpenApi(_, closing) => closing.cancelled().await,
        }
    }
}
