//! Sends a request to another node, and tells apart the ways in which that can end.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use futures_util::future::join_all;
use http::{Method, StatusCode};
use opentelemetry::{KeyValue, trace::SpanKind};
use serde::Serialize;
use tokio::time::{Instant, timeout};
use toolway_egress::SentFlag;

use super::{
    Broadcast, Declined, Envelope, Incoming, Json, NodeRequest, PATH, Reply, Rpc, STATELESS, WireError,
    incoming::Abort,
    wire::{DECLINED, FAILED},
};
use crate::{
    access::Caller,
    base::{Code, Error, Name, NodeId, Result, json},
    cluster::Peer,
    telemetry::Span,
};

const BROADCAST_TIMEOUT: Duration = Duration::from_secs(5);
const UNREACHABLE: Unanswered = Unanswered::Declined(Declined::Unreachable);

/// A request to send.
pub(crate) struct Outgoing<'a, T> {
    /// The last segment of its path.
    pub(crate) name: &'static str,
    pub(crate) caller: &'a Caller,
    /// For a request that needs a session: the session's server.
    pub(crate) server: Option<&'a Name>,
    /// The toolsets through which the caller uses that server, the outermost first.
    pub(crate) toolsets: Vec<Name>,
    /// Whether the receiver may close another session to make room for that one.
    pub(crate) may_evict: bool,
    pub(crate) request: &'a T,
    /// Set when the request is written.
    pub(crate) sent: SentFlag,
}

impl<'a, T> Outgoing<'a, T> {
    fn without_session(name: &'static str, caller: &'a Caller, request: &'a T) -> Self {
        Self { name, caller, server: None, toolsets: Vec::new(), may_evict: false, request, sent: SentFlag::default() }
    }
}

/// The other node has run the request.
pub(crate) struct Answered<R> {
    pub(crate) outcome: Result<R>,
    /// Whether the reply says that the request's server needs no session.
    pub(crate) is_stateless: bool,
}

/// Why a request has no outcome.
pub(crate) enum Unanswered {
    /// It has certainly not run.
    Declined(Declined),
    /// Its reply was lost, so it may have run.
    Broken,
}

impl Rpc {
    /// Sends a request to the node with this id.
    pub(crate) async fn send_to<R: NodeRequest>(
        &self,
        node: &NodeId,
        caller: &Caller,
        request: &R,
    ) -> Result<Answered<R::Output>, Unanswered> {
        let peer = self.cluster.roster.find(node).await.ok_or(UNREACHABLE)?;
        self.call(&peer, Outgoing::without_session(R::NAME, caller, request)).await
    }

    /// Sends a request to every other node that has an address, and returns their answers.
    ///
    /// A node that refuses connections has no entry: it has stopped, so it holds nothing to ask about.
    pub(crate) async fn broadcast<B: Broadcast>(&self, caller: &Caller, request: &B) -> Vec<Result<B::Output>> {
        let ask = async |peer: &Arc<Peer>| {
            let outgoing = || Outgoing::without_session(B::NAME, caller, request);
            let call_with_one_retry = async {
                match self.call::<_, Json<B::Output>>(peer, outgoing()).await {
                    // A second attempt tells a node that has just stopped from one broken connection or handshake.
                    Err(Unanswered::Broken | Unanswered::Declined(Declined::Unreachable)) => {
                        self.call(peer, outgoing()).await
                    }
                    settled => settled,
                }
            };
            match peer.gone.run_until_cancelled(timeout(BROADCAST_TIMEOUT, call_with_one_retry)).await? {
                Ok(Ok(answered)) => Some(answered.outcome.map(|Json(output)| output)),
                Ok(Err(Unanswered::Declined(Declined::Unreachable))) => None,
                _ => Some(Err(Error::new(Code::Unavailable, format!("{} does not answer; try again", peer.id)))),
            }
        };

        let peers = self.cluster.roster.peers();
        let asked: Vec<_> = peers.iter().filter(|peer| peer.address.is_some()).map(ask).collect();
        join_all(asked).await.into_iter().flatten().collect()
    }

    /// Sends a request once, and records it in a span and a metric.
    pub(crate) async fn call<T: Serialize, R: Reply>(
        &self,
        peer: &Peer,
        outgoing: Outgoing<'_, T>,
    ) -> Result<Answered<R>, Unanswered> {
        let span = Span::under(outgoing.caller.trace.as_ref(), SpanKind::Client, || format!("hop {}", outgoing.name));
        let caller = outgoing.caller;
        let replied = match self.send(peer, outgoing, &span).await {
            Ok(incoming) => {
                let _memory = incoming.wait_for_memory(caller).await;
                read_reply(incoming).await
            }
            Err(unanswered) => Err(unanswered),
        };

        let outcome = match &replied {
            Ok(_) => "answered",
            Err(Unanswered::Declined(Declined::Unreachable)) => "unreachable",
            Err(Unanswered::Declined(_)) => "declined",
            Err(Unanswered::Broken) => "broken",
        };
        self.metrics.hops.with_label_values(&[outcome]).inc();
        span.describe(|| [KeyValue::new("toolway.node", peer.id.to_string()), KeyValue::new("toolway.hop", outcome)]);
        if matches!(outcome, "unreachable" | "broken") {
            span.fail(outcome);
        }
        replied
    }

    /// Sends the request, and waits for the head of the reply.
    async fn send<T: Serialize>(
        &self,
        peer: &Peer,
        outgoing: Outgoing<'_, T>,
        span: &Span,
    ) -> Result<Incoming, Unanswered> {
        let address = peer.address.as_ref().ok_or(UNREACHABLE)?;
        let url = address.url.join(&[PATH, outgoing.name].concat()).map_err(|_| UNREACHABLE)?;
        let body = json::to_text(&Envelope {
            caller: outgoing.caller.stored().within(span.trace()),
            changed_ms_ago: self.cluster.changes.last_change_ago().and_then(|ago| ago.as_millis().try_into().ok()),
            server: outgoing.server.cloned(),
            toolsets: outgoing.toolsets,
            may_evict: outgoing.may_evict,
            request: outgoing.request,
        });

        let abort = Abort { peer_gone: peer.gone.clone(), halting: self.lifecycle.halting.clone() };
        let sent_at = Instant::now();
        let (target, body, sent) = (url.into(), body.into(), outgoing.sent);
        match abort.run(address.client.send_tracked(Method::POST, &target, &[], &body, &sent)).await {
            Some(Ok(response)) => Ok(Incoming { response, max_bytes: self.max_reply_bytes, abort, sent_at }),
            Some(Err(error)) if !error.dispatched() => {
                if !address.has_been_unreachable.swap(true, Ordering::Relaxed) {
                    tracing::warn!(node = peer.id.as_str(), url = %address.url, %error, "cannot reach a node");
                }
                Err(UNREACHABLE)
            }
            // The node left the roster while the connection to it was still being made.
            None if !sent.is_set() && peer.gone.is_cancelled() => Err(UNREACHABLE),
            _ => Err(Unanswered::Broken),
        }
    }
}

async fn read_reply<R: Reply>(incoming: Incoming) -> Result<Answered<R>, Unanswered> {
    let is_stateless = incoming.response.headers().contains_key(STATELESS);
    let sent_at = incoming.sent_at;
    let outcome = match incoming.response.status() {
        StatusCode::OK => Ok(R::read(incoming).await.ok_or(Unanswered::Broken)?),
        FAILED => {
            let Json(error) = Json::<WireError>::read(incoming).await.ok_or(Unanswered::Broken)?;
            Err(error.into_error(sent_at))
        }
        DECLINED => {
            let Json(why) = Json::<Declined>::read(incoming).await.ok_or(UNREACHABLE)?;
            return Err(Unanswered::Declined(why));
        }
        // The other node runs a release that does not know this request.
        StatusCode::NOT_FOUND => return Err(UNREACHABLE),
        _ => return Err(Unanswered::Broken),
    };
    Ok(Answered { outcome, is_stateless })
}
