//! Takes a request to its session, which is on this node or on another.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use serde::{Serialize, de::DeserializeOwned};
use tokio::time::{Instant, sleep};
use toolway_egress::Backoff;

use super::{RemoteAttempt, SessionGuard, Sessions, key::SessionKey};
use crate::{
    access::{Permit, Use},
    base::{Code, Error, NodeId, Result, sha256_hex},
    rpc::{Answered, Declined, Outgoing, Reply, Unanswered},
};

/// How long a request waits for a worker to appear, and for a dead worker's removal once its lease has run out.
const WORKER_WAIT: Duration = Duration::from_secs(4);
const ROUTING_BACKOFF: Backoff = Backoff::new(Duration::from_millis(20), Duration::from_secs(1));

/// Work that needs a session. It runs on the node that holds the session, and gets there by RPC if need be.
pub(crate) trait SessionRequest: Serialize + DeserializeOwned + Send + Sync + 'static {
    /// The last segment of the RPC's path.
    const NAME: &str;
    /// The part that serves the request.
    type Handler: Send + Sync + 'static;
    type Output: Reply;

    /// What the caller needs a permit for. A node that gets the request by RPC checks it again.
    fn wanted(&self) -> Use<'_>;

    /// Whether the request must run on a worker even if its server is stateless, because it may start durable work.
    fn needs_worker(&self) -> bool {
        false
    }

    /// What to report if the request was sent to another node and its reply was lost. `None` means that it is safe to
    /// send the request again.
    fn on_lost_reply(&self) -> Option<Self::Output> {
        None
    }

    /// Where to record which node has the request, if its sender needs to know that after it has stopped waiting.
    fn remote_attempt(&self) -> Option<&RemoteAttempt> {
        None
    }

    fn run(
        self,
        handler: &Arc<Self::Handler>,
        permit: Permit,
        session: SessionGuard,
    ) -> impl Future<Output = Result<Self::Output>> + Send;
}

/// Where a request's session was found.
pub(crate) enum Routed<T> {
    /// The session is on this node. The request has not run yet.
    Local(SessionGuard),
    /// Another node has run the request, with this output.
    Remote(T),
}

/// Why one round of asking the workers has brought no output.
enum RoundError {
    /// A node has run the request, and it failed.
    Failed(Error),
    /// A node that does not answer has the session, or may have it.
    OwnerUnreachable(Option<NodeId>),
    /// A worker has no room for the session, or cannot reach the database.
    Refused(Error),
    NoWorker,
}

impl Sessions {
    /// Runs a request on the node that holds its session.
    pub(crate) async fn run<R: SessionRequest>(
        self: &Arc<Self>,
        handler: &Arc<R::Handler>,
        permit: Permit,
        request: R,
    ) -> Result<R::Output> {
        match self.route(&permit, &request).await? {
            Routed::Local(session) => request.run(handler, permit, session).await,
            Routed::Remote(output) => Ok(output),
        }
    }

    /// Returns the session if it is, or can be, on this node. Otherwise has the request run on the session's node.
    pub(crate) async fn route<R: SessionRequest>(
        self: &Arc<Self>,
        permit: &Permit,
        request: &R,
    ) -> Result<Routed<R::Output>> {
        if permit.toolset().is_some() {
            permit.server().ensure_has_content()?;
        }

        let key = SessionKey::of(permit, &self.config);
        let may_run_here = !request.needs_worker()
            || self.cluster.is_standalone()
            || (self.cluster.takes_work() && !self.cluster.is_handing_over());

        if may_run_here {
            if let Some(session) = self.get_usable(&key, permit) {
                return Ok(Routed::Local(session));
            }
            if self.needs_no_owner(&key) {
                let may_evict = true;
                return self.get_or_create(&key, permit, may_evict).map(Routed::Local);
            }
        }
        Box::pin(self.find_owner(&key, permit, request)).await
    }

    /// The longest that it takes for another worker to get a session once its owner has stopped answering.
    pub(crate) fn failover_time(&self) -> Duration {
        self.cluster.leases.duration + 2 * WORKER_WAIT
    }

    /// Asks the workers in rounds, until one takes the request or it is time to give up.
    async fn find_owner<R: SessionRequest>(
        self: &Arc<Self>,
        key: &SessionKey,
        permit: &Permit,
        request: &R,
    ) -> Result<Routed<R::Output>> {
        let started = Instant::now();
        let mut attempt = 0;
        loop {
            // A worker with room is preferred to one that would have to close a session.
            let ask = |may_evict| self.ask_workers(key, permit, request, may_evict);
            let round = match ask(false).await {
                Err(RoundError::Refused(_)) => ask(true).await,
                without_eviction => without_eviction,
            };
            let (silent_owner, max_wait, detail) = match round {
                Ok(routed) => return Ok(routed),
                Err(RoundError::Failed(error) | RoundError::Refused(error)) => return Err(error),
                Err(RoundError::NoWorker) => {
                    (None, WORKER_WAIT, "no worker is running; start `toolway serve --role worker`")
                }
                Err(RoundError::OwnerUnreachable(node)) => (
                    node.and_then(|node| self.cluster.roster.peer(&node)),
                    self.cluster.leases.duration + WORKER_WAIT,
                    "a worker cannot be reached at its TOOLWAY_ADVERTISE_URL; try again",
                ),
            };
            if started.elapsed() > max_wait || self.lifecycle.is_halting() {
                return Err(Error::new(Code::Unavailable, detail));
            }

            if attempt == 0 {
                // The roster may be out of date, and a heartbeat reads it again.
                self.cluster.roster.heartbeat_wanted.notify_one();
            }
            let owner_gone = silent_owner.map(|peer| peer.gone.clone()).unwrap_or_default();
            owner_gone.run_until_cancelled(sleep(ROUTING_BACKOFF.delay(attempt))).await;
            attempt += 1;
        }
    }

    /// One round: asks the last known owner, and then each worker once. A worker that names the owner sends the
    /// request there next.
    async fn ask_workers<R: SessionRequest>(
        self: &Arc<Self>,
        key: &SessionKey,
        permit: &Permit,
        request: &R,
        may_evict: bool,
    ) -> Result<Routed<R::Output>, RoundError> {
        // A draining owner is not asked, since it may be closing the connection that the request would be written to.
        let takes_work = |node: &NodeId| self.cluster.roster.peer(node).is_some_and(|peer| peer.takes_work);
        let last_owner = self.pool.last_owners.get(key).filter(takes_work);

        let mut queue = VecDeque::from_iter(last_owner.clone());
        let mut has_queued_all = false;
        let mut asked = Vec::new();
        let mut failure = RoundError::NoWorker;
        loop {
            if queue.is_empty() && !has_queued_all {
                has_queued_all = true;
                queue.extend(self.ranked_workers(key).filter(|node| !asked.contains(node)));
            }
            let Some(node) = queue.pop_front() else { return Err(failure) };

            match self.ask_node(&node, permit, request, may_evict).await {
                Ok(answered) => {
                    if answered.is_stateless {
                        self.pool.set_stateless(key.revision, true);
                    }
                    if last_owner.as_ref() != Some(&node) && node != *self.cluster.node_id() {
                        self.pool.last_owners.insert(key.clone(), node);
                    }
                    return answered.outcome.map_err(RoundError::Failed);
                }
                Err(Unanswered::Declined(Declined::Owned(Some(owner)))) if !asked.contains(&owner) => {
                    queue.retain(|other| *other != owner);
                    queue.push_front(owner);
                }
                Err(Unanswered::Declined(Declined::Owned(owner))) => return Err(RoundError::OwnerUnreachable(owner)),
                Err(Unanswered::Declined(Declined::Refused(error))) => {
                    failure = RoundError::Refused(error.into_error(Instant::now()));
                }
                Err(unanswered) => {
                    if matches!(unanswered, Unanswered::Broken)
                        && let Some(output) = request.on_lost_reply()
                    {
                        return Ok(Routed::Remote(output));
                    }
                    if !matches!(failure, RoundError::Refused(_)) && self.cluster.roster.peer(&node).is_some() {
                        failure = RoundError::OwnerUnreachable(Some(node.clone()));
                    }
                }
            }
            asked.push(node);
        }
    }

    /// Sends the request to another node, or acquires the session if `node` is this one.
    async fn ask_node<R: SessionRequest>(
        self: &Arc<Self>,
        node: &NodeId,
        permit: &Permit,
        request: &R,
        may_evict: bool,
    ) -> Result<Answered<Routed<R::Output>>, Unanswered> {
        if node == self.cluster.node_id() {
            if self.cluster.is_handing_over() {
                return Err(Unanswered::Declined(Declined::Draining));
            }
            let session = self.acquire(permit, may_evict).await.map_err(Unanswered::Declined)?;
            // This node's own connection records whether the server is stateless.
            return Ok(Answered { outcome: Ok(Routed::Local(session)), is_stateless: false });
        }

        let peer = self.cluster.roster.peer(node).ok_or(Unanswered::Declined(Declined::Unreachable))?;
        let server = Some(&permit.server().name);
        let remote_attempt = request.remote_attempt().cloned().unwrap_or_default();
        let sent = remote_attempt.begin(node);
        let toolsets = permit.toolset_names();
        let outgoing = Outgoing { name: R::NAME, caller: permit.caller(), server, toolsets, may_evict, request, sent };
        let answered = self.rpc.call(&peer, outgoing).await;
        if matches!(answered, Err(Unanswered::Declined(_))) {
            remote_attempt.mark_declined();
        }
        let Answered { outcome, is_stateless } = answered?;
        Ok(Answered { outcome: outcome.map(Routed::Remote), is_stateless })
    }

    /// The workers in the order in which to ask them. This node comes first, which saves an RPC. The others follow by
    /// rendezvous hashing, so that all nodes agree on their order and sessions are spread evenly.
    fn ranked_workers(&self, key: &SessionKey) -> impl Iterator<Item = NodeId> + use<> {
        let reachable = self.cluster.roster.workers().filter(|peer| peer.address.is_some());
        let mut others: Vec<_> = reachable.map(|peer| peer.id.clone()).collect();
        let digest = key.digest();
        others.sort_by_cached_key(|node| sha256_hex(&format!("{digest}{node}")));

        let this_node = self.cluster.takes_work().then(|| self.cluster.node_id().clone());
        this_node.into_iter().chain(others)
    }
}
