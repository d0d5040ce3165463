use std::{io, process::Command, sync::Arc, time::Duration};

use http::HeaderMap;
use url::Url;

use crate::{
    Dialect, Feature, Handler, Notice, RawJson, Revision, StderrTail, oauth::Authorizer, server::SharedHandler,
    transport::Remote,
};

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
    /// A [`Handler`] in this process.
    InProcess,
}

pub(crate) type MakeCommand = Arc<dyn Fn() -> io::Result<Command> + Send + Sync>;

/// Where a server is and how to reach it: a URL, a command or a handler in this process.
#[derive(Clone)]
pub struct Endpoint(pub(crate) Place);

#[derive(Clone)]
pub(crate) enum Place {
    /// The transport is `None` if it has to be detected.
    Url(Box<Remote>, Option<Transport>),
    Command(MakeCommand),
    InProcess(SharedHandler),
}

impl Endpoint {
    /// A URL that speaks Streamable HTTP or else HTTP+SSE. `headers` go with every request.
    pub fn url(http: toolway_egress::Client, url: Url, headers: HeaderMap) -> Self {
        Self(Place::Url(Remote::new(http, url, headers), None))
    }

    /// A URL that speaks Streamable HTTP.
    pub fn streamable_http(http: toolway_egress::Client, url: Url, headers: HeaderMap) -> Self {
        Self(Place::Url(Remote::new(http, url, headers), Some(Transport::StreamableHttp)))
    }

    /// A URL that speaks HTTP+SSE.
    pub fn sse(http: toolway_egress::Client, url: Url, headers: HeaderMap) -> Self {
        Self(Place::Url(Remote::new(http, url, headers), Some(Transport::Sse)))
    }

    /// A program that speaks MCP on its standard streams. `make` may be called twice, if negotiation has to restart it.
    pub fn command(make: impl Fn() -> io::Result<Command> + Send + Sync + 'static) -> Self {
        Self(Place::Command(Arc::new(make)))
    }

    /// A server in this process.
    pub fn in_process(handler: impl Handler) -> Self {
        Self(Place::InProcess(Arc::new(handler)))
    }

    /// Takes each request's `Authorization` header from `authorizer`. Has no effect unless the endpoint is a URL.
    #[must_use]
    pub fn authorized_by(mut self, authorizer: Arc<dyn Authorizer>) -> Self {
        if let Place::Url(remote, _) = &mut self.0 {
            remote.authorizer = Some(authorizer);
        }
        self
    }

    pub(crate) fn first_transport(&self) -> Transport {
        match &self.0 {
            Place::Url(_, transport) => transport.unwrap_or(Transport::StreamableHttp),
            Place::Command(_) => Transport::Stdio,
            Place::InProcess(_) => Transport::InProcess,
        }
    }

    pub(crate) fn may_be_sse(&self) -> bool {
        matches!(self.0, Place::Url(_, None))
    }
}

/// Settings of a connection.
#[derive(Clone)]
#[non_exhaustive]
pub struct Options {
    /// The revision to offer. By default the newest is negotiated. A legacy server may still answer with another.
    pub revision: Option<Revision>,
    /// The dialect of an earlier connection to the same endpoint. A legacy one is tried first, which skips the probe
    /// for the modern era.
    pub last_dialect: Option<Dialect>,
    /// The kinds of input that the server may request. No others are declared.
    pub features: Vec<Feature>,
    /// The extensions to declare, each by its name with its settings.
    pub extensions: Vec<(String, RawJson)>,
    /// URIs with which to answer every `roots/list`. Many servers ask only once, right after the handshake, when there
    /// is no request whose caller could answer.
    pub roots: Option<Vec<String>>,
    /// The timeout for connecting and negotiating. One minute by default, since `npx` may have to download the server.
    pub connect_timeout: Duration,
    /// The timeout of a request. Progress restarts it, up to one hour in all. One minute by default.
    pub timeout: Duration,
    /// The size limit of a result. 32 MiB by default.
    pub max_result_bytes: usize,
    /// Whether several users share the connection. If so, a log line or question that cannot be tied to a request is
    /// delivered to nobody, because it could belong to any of them.
    pub shared: bool,
    /// Called with log lines, and with notifications that belong to no request. It runs on the task that reads the
    /// connection, so it must not block.
    pub on_notice: Option<Arc<dyn Fn(Notice) + Send + Sync>>,
    /// Collects the last output of a child process that is not a message.
    pub stderr: StderrTail,
    /// Removes secrets from what the server sends: results, list items, notifications, questions and server info. It is
    /// not applied to errors, nor to values that go back to the server, such as cursors.
    pub mask: Option<Arc<dyn Fn(RawJson) -> RawJson + Send + Sync>>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            revision: None,
            last_dialect: None,
            features: Vec::new(),
            extensions: Vec::new(),
            roots: None,
            connect_timeout: Duration::from_secs(60),
            timeout: Duration::from_secs(60),
            max_result_bytes: 32 * 1024 * 1024,
            shared: false,
            on_notice: None,
            stderr: StderrTail::default(),
            mask: None,
        }
    }
}

impl Options {
    pub(crate) fn masked(&self, json: RawJson) -> RawJson {
        match &self.mask {
            Some(mask) => mask(json),
            None => json,
        }
    }

    pub(crate) fn capabilities(&self) -> impl Iterator<Item = (&'static str, RawJson)> {
        let is_on = |it: &Feature| self.features.contains(it) || (*it == Feature::Roots && self.roots.is_some());
        Feature::ALL.into_iter().filter(is_on).map(Feature::capability)
    }

    /// The size limit of a whole message: that of a result, plus room for the JSON-RPC envelope.
    pub(crate) fn max_message_bytes(&self) -> usize {
        self.max_result_bytes.saturating_add(64 * 1024)
    }
}
