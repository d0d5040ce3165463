//! What a handshake finds out about a server.

use crate::{RawJson, Revision};

/// A kind of MCP transport.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// One URL that takes every message by POST.
    StreamableHttp,
    /// The HTTP+SSE transport of 2024-11-05.
    Sse,
    /// A child process.
    Stdio,
    /// A [`Handler`](crate::Handler) in this process.
    InProcess,
}

/// The revision and transport that a connection has negotiated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Dialect {
    /// The revision in use.
    pub revision: Revision,
    /// The transport in use.
    pub transport: Transport,
}

/// What a server reported about itself in the handshake.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ServerInfo {
    /// The negotiated revision and transport.
    pub dialect: Dialect,
    /// The server's `serverInfo`: name, version and more.
    pub identity: Option<RawJson>,
    /// The server's `capabilities` object.
    pub capabilities: RawJson,
    /// The server's instructions for a model.
    pub instructions: Option<String>,
}

impl ServerInfo {
    /// Whether the capability at this path, such as `["resources", "subscribe"]`, is declared and not `false`.
    pub fn offers(&self, path: &[&str]) -> bool {
        let found = path.iter().try_fold(self.capabilities.clone(), |object, key| object.get(key));
        found.is_some_and(|value| value.as_str() != "false")
    }
}
