//! The client's settings, for a connection and for one request.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use tokio::sync::mpsc;
use toolway_egress::{SentFlag, Share};

use crate::{ClientCapabilities, Dialect, Event, Feature, Notice, RawJson, Revision, StderrTail};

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
    /// What a long line counts against while it is read from a child process. An HTTP client brings its own share.
    pub memory: Option<Share>,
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
            memory: None,
            shared: false,
            on_notice: None,
            stderr: StderrTail::default(),
            mask: None,
        }
    }
}

impl Options {
    /// Applies `mask`, if there is one.
    pub fn masked(&self, json: RawJson) -> RawJson {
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

/// Settings of one request.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CallOptions {
    /// Receives the request's progress, log lines and questions. Notifications are dropped while the channel is full.
    /// Without a channel, questions are declined.
    pub events: Option<mpsc::Sender<Event>>,
    /// Whether to ask the server for log lines.
    pub logs: bool,
    /// More members for the request's `_meta`, such as `traceparent`.
    pub meta: Vec<(String, RawJson)>,
    /// The kinds of question that the reader of `events` can answer. If set, they are declared for this request in
    /// place of the connection's features. Only a modern server can be told this per request.
    pub capabilities: Option<ClientCapabilities>,
    /// If given, it is set to the JSON-RPC id of the request's first round.
    pub request_id: Option<Arc<OnceLock<u64>>>,
    /// If given, it is set when the request leaves. After cancelling a request by dropping its future, the caller can
    /// read here whether the server may have acted on it.
    pub sent: Option<SentFlag>,
}
