//! The address of a server.

use std::{io, process::Command, sync::Arc};

use http::HeaderMap;
use url::Url;

use super::remote::RemoteServer;
use crate::{Handler, Transport, auth::Authorizer, server::SharedHandler};

#[derive(Clone)]
pub(crate) struct Program {
    pub(crate) make_command: Arc<dyn Fn() -> io::Result<Command> + Send + Sync>,
    pub(crate) explain_exit: Arc<dyn Fn() -> Option<String> + Send + Sync>,
}

/// Where a server is and how to reach it: a URL, a command or a handler in this process.
#[derive(Clone)]
pub struct Endpoint(pub(crate) EndpointKind);

#[derive(Clone)]
pub(crate) enum EndpointKind {
    /// The transport is `None` if it has to be detected.
    Url(Box<RemoteServer>, Option<Transport>),
    Command(Program),
    InProcess(SharedHandler),
}

impl Endpoint {
    /// A URL that speaks Streamable HTTP or else HTTP+SSE. `headers` go with every request.
    pub fn url(http: toolway_egress::Client, url: Url, headers: HeaderMap) -> Self {
        Self(EndpointKind::Url(RemoteServer::new(http, url, headers), None))
    }

    /// A URL that speaks Streamable HTTP.
    pub fn streamable_http(http: toolway_egress::Client, url: Url, headers: HeaderMap) -> Self {
        Self(EndpointKind::Url(RemoteServer::new(http, url, headers), Some(Transport::StreamableHttp)))
    }

    /// A URL that speaks HTTP+SSE.
    pub fn sse(http: toolway_egress::Client, url: Url, headers: HeaderMap) -> Self {
        Self(EndpointKind::Url(RemoteServer::new(http, url, headers), Some(Transport::Sse)))
    }

    /// A program that speaks MCP on its standard streams. `make` may be called twice, if negotiation has to restart it.
    /// It runs on a thread that may block.
    pub fn command(make: impl Fn() -> io::Result<Command> + Send + Sync + 'static) -> Self {
        Self(EndpointKind::Command(Program { make_command: Arc::new(make), explain_exit: Arc::new(|| None) }))
    }

    /// A server in this process.
    pub fn in_process(handler: impl Handler) -> Self {
        Self(EndpointKind::InProcess(Arc::new(handler)))
    }

    /// Takes each request's `Authorization` header from `authorizer`. Has no effect unless the endpoint is a URL.
    #[must_use]
    pub fn authorized_by(mut self, authorizer: Arc<dyn Authorizer>) -> Self {
        if let EndpointKind::Url(remote, _) = &mut self.0 {
            remote.authorizer = Some(authorizer);
        }
        self
    }

    /// For a caller that may kill the program itself. If `explain` gives a reason when the program ends, errors show that
    /// in place of the exit status. Has no effect unless the endpoint is a command.
    #[must_use]
    pub fn exit_explained_by(mut self, explain: impl Fn() -> Option<String> + Send + Sync + 'static) -> Self {
        if let EndpointKind::Command(program) = &mut self.0 {
            program.explain_exit = Arc::new(explain);
        }
        self
    }

    pub(crate) fn first_transport(&self) -> Transport {
        match &self.0 {
            EndpointKind::Url(_, transport) => transport.unwrap_or(Transport::StreamableHttp),
            EndpointKind::Command(_) => Transport::Stdio,
            EndpointKind::InProcess(_) => Transport::InProcess,
        }
    }

    pub(crate) fn may_be_sse(&self) -> bool {
        matches!(self.0, EndpointKind::Url(_, None))
    }
}
