//! The sending end.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{FutureExt, Stream, StreamExt, future::join_all, stream};
use http::{HeaderMap, Method, StatusCode};
use opentelemetry::{KeyValue, trace::SpanKind};
use serde::Serialize;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{
    Envelope, Errand, Inquiry, Json, Message, Reply, STATELESS,
    reply::{DECLINED, FAILED, Failed},
};
use crate::{
    Code, Error, Gateway, Name, Result,
    access::{Caller, Permit},
    cluster::Peer,
    db,
    sessions::Declined,
    telemetry::Span,
};

/// A node that stops leaves the roster just before its last replies.
const LAST_REPLIES: Duration = Duration::from_secs(1);
const INQUIRY_TIMEOUT: Duration = Duration::from_secs(5);

/// Why a hop has no answer.
pub(crate) enum Miss {
    /// It surely has not run.
    Declined(Declined),
    /// It may have.
    Broken,
}

/// The body of a reply, which is read only for as long as its node lives and this one does not halt.
pub(crate) struct Incoming {
    response: toolway_egress::Response,
    limit: usize,
    watch: Watch,
}

#[derive(Clone)]
struct Watch {
    gone: CancellationToken,
    halting: CancellationToken,
}

impl Watch {
    async fn gives_up(self) {
        self.halting.run_until_cancelled(self.gone.cancelled().then(|()| sleep(LAST_REPLIES))).await;
    }

    async fn wait_for<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            done = work => Some(done),
            () = self.clone().gives_up() => None,
        }
    }
}

impl Incoming {
    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        self.response.header(name)
    }

    pub(crate) async fn bytes(self) -> Option<Bytes> {
        self.watch.wait_for(self.response.bytes(self.limit)).await?.ok()
    }

    pub(super) fn events(self) -> impl Stream<Item = toolway_egress::Event> + Send {
        let next = async |mut events: toolway_egress::Events| Some((events.next().await.ok()??, events));
        stream::unfold(self.response.events(self.limit), next).take_until(self.watch.gives_up())
    }
}

struct Letter<'a, T> {
    name: &'static str,
    caller: &'a Caller,
    server: Option<(&'a Name, i64)>,
    may_evict: bool,
    request: &'a T,
}

impl Gateway {
    pub(crate) async fn forward<E: Errand>(
        &self,
        peer: &Peer,
        permit: &Permit,
        errand: &E,
        may_evict: bool,
    ) -> Result<Result<E::Output>, Miss> {
        let server = Some((&permit.server().name, permit.server().session_revision));
        self.post(peer, Letter { name: E::NAME, caller: permit.caller(), server, may_evict, request: errand }).await
    }

    pub(crate) async fn deliver<M: Message>(
        &self,
        node: &str,
        caller: &Caller,
        message: &M,
    ) -> Result<Result<M::Output>, Miss> {
        let peer = self.roster.find(node).await.ok_or(Miss::Declined(Declined::Unreachable))?;
        self.post(&peer, Letter { name: M::NAME, caller, server: None, may_evict: false, request: message }).await
    }

    /// The other nodes' answers. One that refuses connections has gone, with all that it held.
    pub(crate) async fn ask_peers<I: Inquiry>(&self, caller: &Caller, inquiry: &I) -> Vec<Result<I::Output>> {
        let ask = async |peer: &Arc<Peer>| {
            let letter = || Letter { name: I::NAME, caller, server: None, may_evict: false, request: inquiry };
            let post = async {
                match self.post::<_, Json<I::Output>>(peer, letter()).await {
                    // It may just have stopped, or only this connection or its handshake has broken.
                    Err(Miss::Broken | Miss::Declined(Declined::Unreachable)) => self.post(peer, letter()).await,
                    settled => settled,
                }
            };
            match peer.gone.run_until_cancelled(timeout(INQUIRY_TIMEOUT, post)).await? {
                Ok(Ok(answer)) => Some(answer.map(|Json(answer)| answer)),
                Ok(Err(Miss::Declined(Declined::Unreachable))) => None,
                _ => Some(Err(Error::new(Code::Unavailable, format!("{} does not answer; try again", peer.id)))),
            }
        };
        let peers = self.roster.peers();
        let asked: Vec<_> = peers.iter().filter(|peer| peer.address.is_some()).map(ask).collect();
        join_all(asked).await.into_iter().flatten().collect()
    }

    async fn post<T: Serialize, R: Reply>(&self, peer: &Peer, letter: Letter<'_, T>) -> Result<Result<R>, Miss> {
        let span = Span::under(letter.caller.trace.as_ref(), SpanKind::Client, || format!("hop {}", letter.name));
        let replied = self.exchange(peer, letter, &span).await;
        let outcome = match &replied {
            Ok(_) => "answered",
            Err(Miss::Declined(Declined::Unreachable)) => "unreachable",
            Err(Miss::Declined(_)) => "declined",
            Err(Miss::Broken) => "broken",
        };
        self.metrics.hops.with_label_values(&[outcome]).inc();
        span.describe(|| {
            [("toolway.node", &*peer.id), ("toolway.hop", outcome)].map(|(k, v)| KeyValue::new(k, v.to_owned()))
        });
        if matches!(outcome, "unreachable" | "broken") {
            span.fail(outcome);
        }
        replied
    }

    async fn exchange<T: Serialize, R: Reply>(
        &self,
        peer: &Peer,
        letter: Letter<'_, T>,
        span: &Span,
    ) -> Result<Result<R>, Miss> {
        const UNREACHABLE: Miss = Miss::Declined(Declined::Unreachable);
        let address = peer.address.as_ref().ok_or(UNREACHABLE)?;
        let body = db::json(&Envelope {
            caller: letter.caller.stored().within(span.trace()),
            changed_ms_ago: self.changes.last_change_ago().and_then(|ago| ago.as_millis().try_into().ok()),
            server: letter.server.map(|(name, _)| name.clone()),
            may_evict: letter.may_evict,
            request: letter.request,
        });
        let url = address.url.join(letter.name).map_err(|_| UNREACHABLE)?;
        let (watch, sent_at) = (Watch { gone: peer.gone.clone(), halting: self.halting.clone() }, Instant::now());
        let response = match watch.wait_for(address.client.send(Method::POST, url, HeaderMap::new(), body.into())).await
        {
            Some(Ok(response)) => response,
            Some(Err(error)) if !error.dispatched() => {
                if !address.has_been_unreachable.swap(true, Ordering::Relaxed) {
                    tracing::warn!(node = &*peer.id, url = %address.url, %error, "cannot reach a node");
                }
                return Err(UNREACHABLE);
            }
            _ => return Err(Miss::Broken),
        };
        if let Some((_, revision)) = letter.server.filter(|_| response.headers().contains_key(STATELESS)) {
            self.sessions.note_stateless(revision, true);
        }
        // A list has the names and aliases of its items beside what the server sent.
        let (status, limit) = (response.status(), 4 * self.config.max_result_bytes + (64 << 20));
        let incoming = Incoming { response, limit, watch };
        match status {
            StatusCode::OK => R::read(incoming).await.map(Ok).ok_or(Miss::Broken),
            FAILED => Json::<Failed>::read(incoming).await.map(|it| Err(it.0.into_error(sent_at))).ok_or(Miss::Broken),
            DECLINED => Err(Json::read(incoming).await.map_or(UNREACHABLE, |Json(why)| Miss::Declined(why))),
            // The node's release does not have this errand.
            StatusCode::NOT_FOUND => Err(UNREACHABLE),
            _ => Err(Miss::Broken),
        }
    }
}
