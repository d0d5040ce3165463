//! A transport together with its router: writes one request, sends it and waits for the reply.

use std::{
    ops::Deref,
    pin::pin,
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures_util::{StreamExt, stream};
use serde_json::json;
use tokio::{sync::mpsc, time::timeout};
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::session_loss::ErrorSignature;
use crate::{
    CallOptions, Endpoint, Error, ErrorKind, Feature, Options, RawJson, Revision, Transport,
    headers::{self, Headers},
    message,
    revision::Era,
    router::{Call, CallResult, Purpose, Router},
    transport::{OpenTransport, Outgoing, Sent},
};

const OUTBOX_CAPACITY: usize = 256;
const OUTBOX_CONCURRENCY: usize = 8;
const OUTBOX_TIMEOUT: Duration = Duration::from_secs(10);

/// A request's method and parameters, before it gets an id and is serialized for an era.
#[derive(Clone)]
pub(crate) struct RequestParts<'a> {
    pub(crate) method: &'a str,
    pub(crate) params: Vec<(&'a str, RawJson)>,
    /// The caller's own members of `_meta`.
    pub(crate) meta: Vec<(String, RawJson)>,
    /// The `Mcp-Param-*` headers.
    pub(crate) headers: Headers,
}

impl<'a> RequestParts<'a> {
    pub(crate) fn new(method: &'a str, params: impl Into<Vec<(&'a str, RawJson)>>) -> Self {
        Self { method, params: params.into(), meta: Vec::new(), headers: Vec::new() }
    }
}

pub(crate) struct Connection {
    pub(crate) router: Arc<Router>,
    pub(crate) transport: OpenTransport,
    /// The protocol version and client info, which every modern request carries in its `_meta`.
    identity_meta: RawJson,
    capabilities: RawJson,
    /// The error with which the server refuses every request. It is set once a probe has confirmed that the session is
    /// lost.
    pub(super) lost_session_error: OnceLock<ErrorSignature>,
}

/// Closes the connection when dropped. Background tasks hold a plain `Arc`, so they do not keep it open.
pub(crate) struct ConnectionGuard(pub(crate) Arc<Connection>);

impl Deref for ConnectionGuard {
    type Target = Arc<Connection>;

    fn deref(&self) -> &Arc<Connection> {
        &self.0
    }
}

impl Drop for ConnectionGuard {
    fn drop(&mut self) {
        self.0.close();
    }
}

pub(crate) fn client_info() -> RawJson {
    RawJson::of(&json!({"name": "toolway", "version": env!("CARGO_PKG_VERSION")}))
}

/// Builds a modern `capabilities` object from `capabilities`, the configured extensions and the tasks extension.
fn with_extensions(capabilities: impl Iterator<Item = (&'static str, RawJson)>, options: &Options) -> RawJson {
    let tasks = ("io.modelcontextprotocol/tasks".to_owned(), RawJson::empty_object());
    capabilities.chain([("extensions", options.extensions.iter().cloned().chain([tasks]).collect())]).collect()
}

impl Connection {
    pub(crate) async fn open(
        endpoint: &Endpoint,
        kind: Transport,
        options: &Options,
    ) -> Result<ConnectionGuard, Error> {
        let (outbox, queued) = mpsc::channel(OUTBOX_CAPACITY);
        let router = Arc::new(Router::new(options.clone(), outbox));
        let capabilities = with_extensions(options.capabilities(), options);
        let identity_meta = [
            ("io.modelcontextprotocol/protocolVersion", RawJson::of(Revision::MODERN.as_str())),
            ("io.modelcontextprotocol/clientInfo", client_info()),
        ];
        let identity_meta = identity_meta.into_iter().collect();
        let transport = OpenTransport::open(endpoint, kind, &router).await?;
        let connection =
            Arc::new(Self { router, transport, identity_meta, capabilities, lost_session_error: OnceLock::new() });
        connection.router.spawn(connection.clone().send_outbox(queued));
        Ok(ConnectionGuard(connection))
    }

    /// Sends the messages that the router queues. A failure is ignored, since nobody waits for them.
    async fn send_outbox(self: Arc<Self>, mut queued: mpsc::Receiver<(RawJson, TaskTrackerToken)>) {
        let messages = stream::poll_fn(move |cx| queued.poll_recv(cx));
        let sending = messages.for_each_concurrent(OUTBOX_CONCURRENCY, |(message, unsent)| {
            let connection = self.clone();
            async move {
                let _ = timeout(OUTBOX_TIMEOUT, connection.send_one_way(message)).await;
                drop(unsent);
            }
        });
        sending.await;
    }

    pub(crate) fn close(&self) {
        self.router.close(ErrorKind::Closed("the connection was closed".into()));
    }

    /// Sends a message that expects no reply: a notification, or a reply to the server.
    pub(crate) async fn send_one_way(&self, body: RawJson) -> Result<(), Error> {
        self.transport.send(Outgoing { body, id: None, modern_headers: None }, &self.router).await.map(drop)
    }

    pub(crate) fn new_call(&self, purpose: Purpose, timeout: Duration, options: CallOptions) -> Arc<Call> {
        Arc::new(Call::new(purpose, self.router.next_id(), timeout, options))
    }

    /// Makes a single round trip with a timeout and no event channel, for a request of the client's own.
    pub(crate) async fn request_once(
        &self,
        request: &RequestParts<'_>,
        era: Era,
        purpose: Purpose,
        timeout: Duration,
    ) -> CallResult {
        let call = self.new_call(purpose, timeout, CallOptions::default());
        let ended = call.with_timeout(pin!(self.exchange(request, era, &call))).await;
        ended.unwrap_or_else(|limit| Err(call.timed_out(limit)))
    }

    /// Sends one round of `call` and waits for its reply. If a legacy server fails it, this also checks whether the
    /// session is lost. Dropping the future cancels the request.
    pub(crate) async fn exchange(&self, request: &RequestParts<'_>, era: Era, call: &Arc<Call>) -> CallResult {
        let sent_before = call.is_sent();
        let outcome = match self.round_trip(request, era, call).await {
            Err(error) if era == Era::Legacy && matches!(call.purpose, Purpose::Caller | Purpose::Internal) => {
                Err(self.check_session(error, call).await)
            }
            outcome => outcome,
        };
        outcome.map_err(|error| if sent_before { error.into_maybe_sent() } else { error })
    }

    /// Sends one round of `call` and waits for its reply, without checking for a lost session.
    pub(super) async fn round_trip(&self, request: &RequestParts<'_>, era: Era, call: &Arc<Call>) -> CallResult {
        let sent_before = call.is_sent();
        let id = if sent_before { self.router.next_id() } else { call.token };
        let is_modern_http = era == Era::Modern && self.transport.is_streamable_http();
        let outgoing = Outgoing {
            body: self.serialize(request, id, era, call),
            id: Some(id),
            modern_headers: is_modern_http
                .then(|| headers::request_headers(request.method, &request.params, &request.headers)),
        };

        let reply = self.router.register(id, call)?;
        // Over modern HTTP a request is cancelled by closing its response, so it needs no notification.
        let sends_cancellation = !is_modern_http && matches!(call.purpose, Purpose::Caller | Purpose::Internal);
        let cancel = CancelOnDrop { router: &self.router, id, sends_cancellation };
        let deliver = pin!(async {
            match self.transport.send(outgoing, &self.router).await {
                Ok(Sent::Answered(result)) => return result,
                Ok(Sent::Routed) => {}
                Err(error) => self.router.complete(id, Err(error)),
            }
            std::future::pending().await
        });

        // This drops the receiver before the router drops its sender, which would wake the task for nothing.
        let result = tokio::select! {
            biased;
            result = deliver => result,
            reply = reply => return reply.expect("a pending request is answered before it is dropped"),
        };
        cancel.disarm();
        self.router.complete_directly(id, result)
    }

    /// The capabilities to declare in a modern request: the call's own if it has any, or else the connection's.
    fn capabilities_for(&self, call: &Call) -> RawJson {
        let options = &self.router.options;
        let Some(capabilities) = &call.options.capabilities else { return self.capabilities.clone() };
        if options.features.is_empty() && capabilities.0 == RawJson::empty_object() {
            // Neither declares a feature, so the object that is already built is the right one.
            return self.capabilities.clone();
        }

        let mut declared: Vec<_> = capabilities.declared(&Feature::ALL).collect();
        // Configured roots are always declared, because the router answers `roots/list` from them by itself.
        if options.roots.is_some() {
            declared.retain(|(name, _)| *name != Feature::Roots.name());
            declared.push(Feature::Roots.capability());
        }
        with_extensions(declared.into_iter(), options)
    }

    fn serialize(&self, request: &RequestParts, id: u64, era: Era, call: &Call) -> RawJson {
        let size: usize = request.params.iter().map(|(_, value)| value.as_bytes().len()).sum();
        let is_for_caller = call.purpose == Purpose::Caller;
        let is_modern = era == Era::Modern;
        let mut message = message::envelope(size + 512);
        message.value("id", &id);
        message.value("method", request.method);
        message.object("params", |params| {
            for (key, value) in &request.params {
                params.raw(key, value);
            }
            if !is_modern && !is_for_caller {
                return;
            }
            params.object("_meta", |meta| {
                for (key, value) in request.meta.iter().chain(&call.options.meta) {
                    meta.raw(key, value);
                }
                if is_for_caller {
                    meta.value("progressToken", &call.token);
                }
                if is_modern {
                    meta.splice(&self.identity_meta);
                    meta.raw("io.modelcontextprotocol/clientCapabilities", &self.capabilities_for(call));
                }
                if is_modern && call.options.logs {
                    meta.value("io.modelcontextprotocol/logLevel", "debug");
                }
            });
        });
        message.finish()
    }
}

/// Stops waiting for a request when dropped, and tells the server if it may still be working on it.
struct CancelOnDrop<'a> {
    router: &'a Router,
    id: u64,
    sends_cancellation: bool,
}

impl CancelOnDrop<'_> {
    fn disarm(self) {
        std::mem::forget(self);
    }
}

impl Drop for CancelOnDrop<'_> {
    fn drop(&mut self) {
        if self.router.abandon(self.id) && self.sends_cancellation {
            let params = RawJson::of(&json!({"requestId": self.id}));
            self.router.send_later(message::notification("notifications/cancelled", Some(&params)));
        }
    }
}
