//! A handler's view of the client that sent a request.

use std::sync::Arc;

use tokio::sync::{mpsc, watch};

use crate::{CallOptions, ClientCapabilities, Event, Feature, McpParamHeaders, Notice, Question, RawJson, RpcError};

const EVENT_CAPACITY: usize = 256;

/// What is known about a request's client: its capabilities, its `_meta` and headers, and whether it is still
/// connected.
#[derive(Clone, Default)]
pub(crate) struct RequestContext {
    pub(crate) capabilities: ClientCapabilities,
    pub(crate) has_apps: bool,
    pub(crate) logs: bool,
    /// The members of `_meta` that are not the protocol's own.
    pub(crate) meta: Vec<(String, RawJson)>,
    pub(crate) mirrored: Option<McpParamHeaders>,
    /// `None` for an in-process client, which is always reading.
    pub(crate) client_status: Option<watch::Receiver<ClientStatus>>,
}

/// Whether a response would reach the client.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ClientStatus {
    Reading,
    /// The client was sent `input_required`, and may still return with the input.
    AskedForInput,
    Disconnected,
}

/// Receives the notifications that belong to no request, or that a handler sends after its request was answered.
pub(crate) trait NoticeSink: Send + Sync {
    fn notify(&self, notice: Notice);
}

/// A handle to the client of one request. A handler may keep it, to send notifications after it has answered.
#[derive(Clone)]
pub struct Peer {
    events: mpsc::Sender<Event>,
    sink: Option<Arc<dyn NoticeSink>>,
    context: RequestContext,
}

impl Peer {
    pub(crate) fn new(context: RequestContext, sink: Option<Arc<dyn NoticeSink>>) -> (Self, mpsc::Receiver<Event>) {
        let (events, received) = mpsc::channel(EVENT_CAPACITY);
        (Self { events, sink, context }, received)
    }

    /// Sends a notification, or drops it if the client reads too slowly. A modern client gets only progress and log
    /// lines this way. Other notifications reach it only from [`Handler::listen`](crate::Handler::listen).
    pub fn notify(&self, method: &str, params: RawJson) {
        let notice = Notice::new(method, params);
        if method == Notice::PROGRESS || (method == Notice::LOG && !self.events.is_closed()) {
            let _ = self.events.try_send(Event::Notice(notice));
        } else if let Some(sink) = &self.sink {
            sink.notify(notice);
        }
    }

    /// Reports the request's progress.
    pub fn progress(&self, progress: f64, total: Option<f64>) {
        let total = total.map(|total| ("total", RawJson::of(&total)));
        self.notify(Notice::PROGRESS, [("progress", RawJson::of(&progress))].into_iter().chain(total).collect());
    }

    /// Asks the client for input. If the client does not support `feature` or has disconnected, it counts as declining.
    ///
    /// # Errors
    /// Sampling was declined, for which the protocol has no result.
    pub async fn ask(&self, feature: Feature, params: RawJson) -> Result<RawJson, RpcError> {
        self.ask_with_key(None, feature, params).await.map_or_else(|| feature.refusal(), Ok)
    }

    /// Like [`Peer::ask`], with `key` as the question's key in `inputRequests`. Returns `None` if no answer came.
    /// Questions that are asked concurrently reach a modern client in one round.
    pub async fn ask_with_key(&self, key: Option<String>, feature: Feature, params: RawJson) -> Option<RawJson> {
        if !self.context.capabilities.allow(feature, &params) {
            return None;
        }
        Question::ask(&self.events, key, feature, params).await
    }

    /// Whether the client was sent `input_required` and has not returned yet. If the handler's future is dropped in
    /// that state, the request has timed out, and was not cancelled.
    pub fn is_gathering_input(&self) -> bool {
        self.context
            .client_status
            .as_ref()
            .is_some_and(|client_status| *client_status.borrow() == ClientStatus::AskedForInput)
    }

    /// Waits while the client [is away](Peer::is_gathering_input), and then returns whether a response would reach it.
    pub async fn will_read_response(&self) -> bool {
        let Some(mut client_status) = self.context.client_status.clone() else { return true };
        client_status
            .wait_for(|it| *it != ClientStatus::AskedForInput)
            .await
            .is_ok_and(|it| *it == ClientStatus::Reading)
    }

    /// The kinds of input that the client can be asked for.
    pub fn capabilities(&self) -> &ClientCapabilities {
        &self.context.capabilities
    }

    /// Whether the client has declared the MCP Apps extension. Such a client hides app-only tools from its model.
    pub fn has_apps(&self) -> bool {
        self.context.has_apps
    }

    /// The request's `Mcp-Param-*` headers, where its revision has them.
    pub fn mirrored(&self) -> Option<&McpParamHeaders> {
        self.context.mirrored.as_ref()
    }

    /// Options for relaying this request to another server, so that its progress, log lines and questions reach this
    /// client.
    pub fn call_options(&self) -> CallOptions {
        let RequestContext { capabilities, logs, meta, .. } = &self.context;
        let events = Some(self.events.clone());
        let capabilities = Some(capabilities.clone());
        CallOptions { events, logs: *logs, meta: meta.clone(), capabilities, request_id: None, sent: None }
    }
}
