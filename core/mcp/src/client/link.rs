//! A transport together with its router: writes one request, sends it and waits for the reply.

use std::{
    ops::Deref,
    pin::pin,
    sync::{Arc, OnceLock, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::{StreamExt, stream};
use serde_json::json;
use tokio::{sync::mpsc, time::timeout};
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::lost::Symptom;
use crate::{
    Abilities, CallOptions, Endpoint, Error, ErrorKind, Feature, Options, RawJson, Revision, Transport,
    headers::{self, Headers},
    message,
    revision::Era,
    router::{Call, Outcome, Purpose, Router},
    transport::{Outgoing, Wire},
};

const OUTBOX_CAPACITY: usize = 256;
const OUTBOX_CONCURRENCY: usize = 8;
const OUTBOX_TIMEOUT: Duration = Duration::from_secs(10);

/// A request's method and parameters, before it gets an id and is serialized for an era.
#[derive(Clone)]
pub(crate) struct Draft<'a> {
    pub(crate) method: &'a str,
    pub(crate) params: Vec<(&'a str, RawJson)>,
    /// The caller's own members of `_meta`.
    pub(crate) meta: Vec<(String, RawJson)>,
    /// The `Mcp-Param-*` headers.
    pub(crate) headers: Headers,
}

impl<'a> Draft<'a> {
    pub(crate) fn new(method: &'a str, params: impl Into<Vec<(&'a str, RawJson)>>) -> Self {
        Self { method, params: params.into(), meta: Vec::new(), headers: Vec::new() }
    }
}

pub(crate) struct Link {
    pub(crate) router: Arc<Router>,
    pub(crate) wire: Wire,
    /// The protocol version and client info, which every modern request carries in its `_meta`.
    introduction: RawJson,
    capabilities: RawJson,
    /// The error with which the server refuses every request. It is set once a probe has confirmed that the session is
    /// lost.
    pub(super) symptom: OnceLock<Symptom>,
}

/// Closes the connection when dropped. Background tasks hold a plain `Arc`, so they do not keep it open.
pub(crate) struct OwnedLink(pub(crate) Arc<Link>);

impl Deref for OwnedLink {
    type Target = Arc<Link>;

    fn deref(&self) -> &Arc<Link> {
        &self.0
    }
}

impl Drop for OwnedLink {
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

impl Link {
    pub(crate) async fn open(endpoint: &Endpoint, kind: Transport, options: &Options) -> Result<OwnedLink, Error> {
        let (outbox, queued) = mpsc::channel(OUTBOX_CAPACITY);
        let router = Arc::new(Router::new(options.clone(), outbox));
        let capabilities = with_extensions(options.capabilities(), options);
        let introduction = [
            ("io.modelcontextprotocol/protocolVersion", RawJson::of(Revision::MODERN.as_str())),
            ("io.modelcontextprotocol/clientInfo", client_info()),
        ];
        let introduction = introduction.into_iter().collect();
        let wire = Wire::open(endpoint, kind, &router).await?;
        let link = Arc::new(Self { router, wire, introduction, capabilities, symptom: OnceLock::new() });
        link.router.spawn(link.clone().send_outbox(queued));
        Ok(OwnedLink(link))
    }

    /// Sends the messages that the router queues. A failure is ignored, since nobody waits for them.
    async fn send_outbox(self: Arc<Self>, mut queued: mpsc::Receiver<(RawJson, TaskTrackerToken)>) {
        let messages = stream::poll_fn(move |cx| queued.poll_recv(cx));
        let sending = messages.for_each_concurrent(OUTBOX_CONCURRENCY, |(message, unsent)| {
            let link = self.clone();
            async move {
                let _ = timeout(OUTBOX_TIMEOUT, link.tell(message)).await;
                drop(unsent);
            }
        });
        sending.await;
    }

    pub(crate) fn close(&self) {
        self.router.close(ErrorKind::Closed("the connection was closed".into()));
    }

    /// Sends a message that expects no reply: a notification, or a reply to the server.
    pub(crate) async fn tell(&self, body: RawJson) -> Result<(), Error> {
        self.wire.send(Outgoing { body, id: None, modern_headers: None }, &self.router).await
    }

    pub(crate) fn begin(&self, purpose: Purpose, timeout: Duration, options: CallOptions) -> Arc<Call> {
        Arc::new(Call::new(purpose, self.router.next_id(), timeout, options))
    }

    /// Makes a single round trip with a timeout and no event channel, for a request of the client's own.
    pub(crate) async fn once(&self, draft: &Draft<'_>, era: Era, purpose: Purpose, timeout: Duration) -> Outcome {
        let call = self.begin(purpose, timeout, CallOptions::default());
        let ended = call.in_time(pin!(self.exchange(draft, era, &call))).await;
        ended.unwrap_or_else(|limit| Err(call.timed_out(limit)))
    }

    /// Sends one round of `call` and waits for its reply. If a legacy server fails it, this also checks whether the
    /// session is lost. Dropping the future cancels the request.
    pub(crate) async fn exchange(&self, draft: &Draft<'_>, era: Era, call: &Arc<Call>) -> Outcome {
        let sent_before = call.sent.load(Relaxed);
        let outcome = match self.round_trip(draft, era, call).await {
            Err(error) if era == Era::Legacy && matches!(call.purpose, Purpose::Work | Purpose::Upkeep) => {
                Err(Box::pin(self.check_session(error, call)).await)
            }
            outcome => outcome,
        };
        outcome.map_err(|error| if sent_before { error.into_maybe_sent() } else { error })
    }

    /// Sends one round of `call` and waits for its reply, without checking for a lost session.
    pub(super) async fn round_trip(&self, draft: &Draft<'_>, era: Era, call: &Arc<Call>) -> Outcome {
        let sent_before = call.sent.load(Relaxed);
        let id = if sent_before { self.router.next_id() } else { call.token };
        let is_modern_http = era == Era::Modern && self.wire.is_streamable_http();
        let outgoing = Outgoing {
            body: self.write(draft, id, era, call),
            id: Some(id),
            modern_headers: is_modern_http
                .then(|| headers::request_headers(draft.method, &draft.params, &draft.headers)),
        };
        let reply = self.router.expect(id, call)?;
        // Over modern HTTP a request is cancelled by closing its response, so it needs no notification.
        let by_notice = !is_modern_http && matches!(call.purpose, Purpose::Work | Purpose::Upkeep);
        let _cancel = CancelOnDrop { router: &self.router, id, by_notice };
        let deliver = pin!(async {
            if let Err(error) = self.wire.send(outgoing, &self.router).await {
                self.router.complete(id, Err(error));
            }
            std::future::pending().await
        });
        tokio::select! {
            biased;
            never = deliver => never,
            reply = reply => reply.expect("a pending request is answered before it is dropped"),
        }
    }

    /// The capabilities to declare in a modern request: the call's own if it has any, or else the connection's.
    fn capabilities_for(&self, call: &Call) -> RawJson {
        let differs = |it: &&Abilities| !self.router.options.features.is_empty() || it.0 != RawJson::empty_object();
        let Some(abilities) = call.options.abilities.as_ref().filter(differs) else { return self.capabilities.clone() };
        // Configured roots are always declared, because the router answers `roots/list` from them by itself.
        let own_roots = self.router.options.roots.as_ref().map(|_| Feature::Roots.capability());
        let asked =
            abilities.declared(&Feature::ALL).filter(|(name, _)| own_roots.as_ref().is_none_or(|it| it.0 != *name));
        with_extensions(asked.chain(own_roots.clone()), &self.router.options)
    }

    fn write(&self, draft: &Draft, id: u64, era: Era, call: &Call) -> RawJson {
        let size: usize = draft.params.iter().map(|(_, value)| value.as_bytes().len()).sum();
        let is_work = call.purpose == Purpose::Work;
        let is_modern = era == Era::Modern;
        let mut message = message::envelope(size + 512);
        message.value("id", &id);
        message.value("method", draft.method);
        message.object("params", |params| {
            for (key, value) in &draft.params {
                params.raw(key, value);
            }
            if !is_modern && !is_work {
                return;
            }
            params.object("_meta", |meta| {
                for (key, value) in draft.meta.iter().chain(&call.options.meta) {
                    meta.raw(key, value);
                }
                if is_work {
                    meta.value("progressToken", &call.token);
                }
                if is_modern {
                    meta.splice(&self.introduction);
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
    by_notice: bool,
}

impl Drop for CancelOnDrop<'_> {
    fn drop(&mut self) {
        if self.router.abandon(self.id) && self.by_notice {
            let params = RawJson::of(&json!({"requestId": self.id}));
            self.router.post(message::notification("notifications/cancelled", Some(&params)));
        }
    }
}
