//! The in-process transport, which turns each request into a direct call of a [`Handler`](crate::Handler).

use std::{
    collections::HashMap,
    panic::AssertUnwindSafe,
    sync::{Arc, Weak},
};

use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio_util::task::AbortOnDropHandle;

use super::Outgoing;
use crate::{
    APPS_EXTENSION, ClientCapabilities, Error, ErrorKind, Event, Notice, NoticeStream, Peer, RawJson, RpcError,
    message::{Message, Strictness},
    router::{CallResult, Router},
    server::{NoticeSink, RequestContext, SharedHandler},
};

pub(crate) struct InProcess {
    handler: SharedHandler,
    subscriptions: Mutex<HashMap<String, AbortOnDropHandle<Option<()>>>>,
}

impl NoticeSink for Weak<Router> {
    fn notify(&self, notice: Notice) {
        if let Some(router) = self.upgrade() {
            router.route_notice(notice.method, notice.params, None);
        }
    }
}

/// Forwards the handler's notifications to the client until they end.
async fn forward_notices(mut notices: NoticeStream, router: Weak<Router>) {
    while let Some(notice) = notices.next().await {
        router.notify(notice);
    }
}

impl InProcess {
    pub(crate) fn new(handler: SharedHandler) -> Self {
        Self { handler, subscriptions: Mutex::default() }
    }

    pub(crate) async fn listen(&self, router: &Arc<Router>, opened: oneshot::Sender<CallResult>) {
        let Ok(notices) = self.handler.clone().listen(None).await else { return };
        drop(opened);
        forward_notices(notices, Arc::downgrade(router)).await;
    }

    pub(crate) async fn send(&self, message: Outgoing, router: &Arc<Router>) -> Result<(), Error> {
        let Some(id) = message.id else { return Ok(()) };
        if !router.mark_sent(id) {
            return Ok(());
        }

        let parsed =
            Message::parse(message.body.as_bytes(), Strictness::Strict).and_then(|mut messages| messages.pop());
        let Some(Message::Request { method, params, .. }) = parsed else { return Ok(()) };
        let outcome = AssertUnwindSafe(self.answer(id, method, params, router)).catch_unwind().await;
        let outcome = outcome.map_err(|_| ErrorKind::Closed("the in-process server panicked".into()).maybe_sent())?;
        router.complete(id, outcome.map_err(|error| ErrorKind::Rpc(error).maybe_sent()));
        Ok(())
    }

    /// Answers the requests that concern the session itself, and passes all others to the handler.
    async fn answer(
        &self,
        id: u64,
        method: String,
        params: RawJson,
        router: &Arc<Router>,
    ) -> Result<RawJson, RpcError> {
        let handler = self.handler.clone();
        let uri = || params.field::<String>("uri").unwrap_or_default();
        let subscriptions = || self.subscriptions.lock();
        match method.as_str() {
            "initialize" => {
                let revision = params.field::<String>("protocolVersion").and_then(|it| it.parse().ok());
                return Ok(handler.describe().await?.result(revision));
            }
            "resources/subscribe" => {
                let updates = forward_notices(handler.listen(Some(uri())).await?, Arc::downgrade(router));
                let task = tokio::spawn(router.closed.clone().run_until_cancelled_owned(updates));
                subscriptions().insert(uri(), AbortOnDropHandle::new(task));
            }
            "resources/unsubscribe" => drop(subscriptions().remove(&uri())),
            "logging/setLevel" => {}
            _ => return handle(handler, id, method, params, router).await,
        }
        Ok(RawJson::empty_object())
    }
}

/// Runs the handler on one request, forwarding its notifications and questions to the client meanwhile.
async fn handle(
    handler: SharedHandler,
    id: u64,
    method: String,
    params: RawJson,
    router: &Arc<Router>,
) -> Result<RawJson, RpcError> {
    let has_apps = router.options.extensions.iter().any(|(name, _)| name == APPS_EXTENSION);
    let context = RequestContext {
        capabilities: ClientCapabilities(router.options.capabilities().collect()),
        has_apps,
        logs: true,
        ..RequestContext::default()
    };
    let (peer, mut events) = Peer::new(context, Some(Arc::new(Arc::downgrade(router))));
    let report = |event| match event {
        Event::Notice(notice) if notice.method == Notice::PROGRESS => {
            router.route_notice(notice.method, notice.params.with("progressToken", Some(RawJson::of(&id))), Some(id));
        }
        Event::Notice(notice) => router.route_notice(notice.method, notice.params, Some(id)),
        Event::Question(question) => {
            let asking = router.clone();
            router.spawn(async move {
                let method = question.feature.method();
                let params = question.params.clone();
                if let Ok(answer) = asking.ask(method, params, question.key.clone(), asking.pending_call(id)).await {
                    question.answer(answer);
                }
            });
        }
    };

    let mut work = handler.handle(method, params, peer);
    let outcome = loop {
        tokio::select! {
            outcome = &mut work => break outcome,
            Some(event) = events.recv() => report(event),
        }
    };

    events.close();
    while let Ok(event) = events.try_recv() {
        report(event);
    }
    outcome
}
