use std::{io, process::Command, sync::Arc, time::Duration};

use http::HeaderMap;
use url::Url;

use crate::{
    Dialect, Feature, Handler, Notice, RawJson, Revision, StderrTail, oauth::Authorizer, server::SharedHandler,
    transport::Remote,
};

/// A way to carry messages.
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

/// Where a server is.
#[derive(Clone)]
pub struct Endpoint(pub(crate) Place);

#[derive(Clone)]
pub(crate) enum Place {
    /// With the transport, if it is known.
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

    /// A program that speaks on its standard streams. Negotiation may have to start it twice.
    pub fn command(make: impl Fn() -> io::Result<Command> + Send + Sync + 'static) -> Self {
        Self(Place::Command(Arc::new(make)))
    }

    /// A server in this process.
    pub fn in_process(handler: impl Handler) -> Self {
        Self(Place::InProcess(Arc::new(handler)))
    }

    /// Has `authorizer` give each request to a URL its `Authorization` header.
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
    /// The revision to offer, in place of finding the newest. A legacy server may still answer with another.
    pub revision: Option<Revision>,
    /// How the same endpoint was reached before. It is tried first, which spares a legacy server the probe.
    pub last_dialect: Option<Dialect>,
    /// What the server may ask of us. Nothing else is advertised.
    pub features: Vec<Feature>,
    /// The extensions to declare, each by its name with its settings.
    pub extensions: Vec<(String, RawJson)>,
    /// URIs that answer every `roots/list`. Many servers ask only once, before there is a request to put it to.
    pub roots: Option<Vec<String>>,
    /// The time for connecting and negotiating. One minute by default, since `npx` may have to download the server.
    pub connect_timeout: Duration,
    /// The time for a request, restarted by progress, up to one hour in all. One minute by default.
    pub timeout: Duration,
    /// The longest result. 32 MiB by default.
    pub max_result_bytes: usize,
    /// Whether several users share the connection. A message that names no request is then given to none of them.
    pub shared: bool,
    /// Gets log lines, and the notifications that belong to no request. It runs on the connection's reader, so it
    /// must not block.
    pub on_notice: Option<Arc<dyn Fn(Notice) + Send + Sync>>,
    /// Keeps the end of what a command writes beside its messages.
    pub stderr: StderrTail,
    /// Takes secrets out of what the server sends: results, the items of lists, notifications, questions and its
    /// description of itself. What goes back to the server, such as a cursor, is left alone, and so are errors.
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

    /// The longest message: a result with room for its envelope.
    pub(crate) fn max_message_bytes(&self) -> usize {
        self.max_result_bytes.saturating_add(64 * 1024)
    }
}
