//! Takes an errand to its session, on this node or across the hop.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::{Hold, key::Key};
use crate::{
    Code, Error, Gateway, Result, Role,
    access::{self, Permit},
    cluster::hop::{Errand, Miss},
};

/// How long a request waits for a worker to appear, and for a dead one's removal once its lease has run out.
const PATIENCE: Duration = Duration::from_secs(4);
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const MAX_PAUSE: Duration = Duration::from_secs(1);

pub(crate) enum Routed<T> {
    Here(Hold),
    /// Another node has run the errand.
    There(T),
}

/// Why a node has not run an errand.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Declined {
    /// The session is this other node's, or is just changing hands.
    Owned(Option<Arc<str>>),
    /// It has no room, or cannot reach the database.
    Refused(Error),
    Draining,
    Unreachable,
}

/// Why no worker has run an errand.
enum Setback {
    /// A node that does not answer has the session, or may have it.
    Awaiting(Option<Arc<str>>),
    Refused(Error),
    NoWorker,
}

impl Gateway {
    /// Whether this node holds a session of its own for each of its callers, as a single node does.
    pub(crate) fn keeps_to_itself(&self) -> bool {
        self.config.role == Role::All && self.config.advertise_url.is_none()
    }

    /// The longest that it takes for another worker to get a session once its owner has stopped answering.
    pub(crate) fn failover_time(&self) -> Duration {
        self.leases.duration + 2 * PATIENCE
    }

    /// Whether a session with this server is nobody's to own.
    fn needs_no_owner(&self, key: &Key) -> bool {
        self.keeps_to_itself() || self.sessions.is_stateless(key.revision)
    }

    pub(crate) async fn on_session<E: Errand>(self: &Arc<Self>, permit: Permit, errand: E) -> Result<E::Output> {
        match self.route(&permit, &errand).await? {
            Routed::Here(session) => errand.run(permit, session).await,
            Routed::There(output) => Ok(output),
        }
    }

    pub(crate) async fn route<E: Errand>(self: &Arc<Self>, permit: &Permit, errand: &E) -> Result<Routed<E::Output>> {
        let key = Key::of(permit, &self.config);
        let may_stay = !E::NEEDS_WORKER || self.keeps_to_itself() || (self.takes_work() && !self.is_handing_over());
        if may_stay {
            if let Some(held) = self.hold_present(&key, permit, |it| it.is_usable() || self.keeps_to_itself()) {
                return held.map(Routed::Here);
            }
            if self.needs_no_owner(&key) {
                return self.hold_session(&key, permit, true).map(Routed::Here);
            }
        }
        Box::pin(self.seek(&key, permit, errand)).await
    }

    /// This node's session, if it is or can become the owner.
    pub(crate) async fn take_session(self: &Arc<Self>, permit: &Permit, may_evict: bool) -> Result<Hold, Declined> {
        let key = Key::of(permit, &self.config);
        let session = self.hold_session(&key, permit, may_evict).map_err(Declined::Refused)?;
        if session.is_usable() || self.needs_no_owner(&key) {
            return Ok(session);
        }
        let claim = || async {
            let claimed = self.claim_session(&session, permit, may_evict).await;
            let declined = claimed.unwrap_or_else(|error| Some(Declined::Refused(error)));
            declined.inspect(|_| {
                self.sessions.remove_one(&session);
                session.finish();
            })
        };
        match Box::pin(session.claim.get_or_init(claim)).await {
            None => Ok(session),
            Some(declined) => Err(declined.clone()),
        }
    }

    async fn seek<E: Errand>(self: &Arc<Self>, key: &Key, permit: &Permit, errand: &E) -> Result<Routed<E::Output>> {
        let (since, mut pause) = (Instant::now(), FIRST_PAUSE);
        loop {
            // A worker with room comes before one that would have to close a session.
            let setback = match self.ask_workers(key, permit, errand, false).await {
                Err(Setback::Refused(_)) => self.ask_workers(key, permit, errand, true).await,
                first => first,
            };
            let (awaited, patience, detail) = match setback {
                Ok(done) => return done,
                Err(Setback::Refused(error)) => return Err(error),
                Err(Setback::NoWorker) => (None, PATIENCE, "no worker is running; start `toolway serve --role worker`"),
                Err(Setback::Awaiting(node)) => (
                    node.and_then(|node| self.roster.peer(&node)),
                    self.leases.duration + PATIENCE,
                    "a worker cannot be reached at its TOOLWAY_ADVERTISE_URL; try again",
                ),
            };
            if since.elapsed() > patience || self.halting.is_cancelled() {
                return Err(Error::new(Code::Unavailable, detail));
            }
            if pause == FIRST_PAUSE {
                self.roster.prompt.notify_one();
            }
            awaited.map(|peer| peer.gone.clone()).unwrap_or_default().run_until_cancelled(sleep(pause)).await;
            pause = MAX_PAUSE.min(2 * pause);
        }
    }

    /// Asks the last known owner, and then each worker once.
    async fn ask_workers<E: Errand>(
        self: &Arc<Self>,
        key: &Key,
        permit: &Permit,
        errand: &E,
        may_evict: bool,
    ) -> Result<Result<Routed<E::Output>>, Setback> {
        // Not one that drains, since it may be closing the connection that the errand would be written to.
        let known = self.sessions.owners.get(key).filter(|node| self.roster.peer(node).is_some_and(|it| it.takes_work));
        let (mut queue, mut asked, mut is_ranked) = (VecDeque::from_iter(known.clone()), Vec::new(), false);
        let mut setback = Setback::NoWorker;
        loop {
            if queue.is_empty() && !std::mem::replace(&mut is_ranked, true) {
                queue.extend(self.ranked_workers(key).filter(|node| !asked.contains(node)));
            }
            let Some(node) = queue.pop_front() else { return Err(setback) };
            let missed = match self.ask(&node, permit, errand, may_evict).await {
                Ok(done) => {
                    if known.as_ref() != Some(&node) && node != self.roster.id {
                        self.sessions.owners.insert(key.clone(), node);
                    }
                    return Ok(done);
                }
                Err(missed) => missed,
            };
            match (missed, &setback) {
                (Miss::Broken, _) if !E::IS_REPEATABLE => return Ok(Err(crate::calls::interrupted())),
                (Miss::Declined(Declined::Owned(Some(owner))), _) if !asked.contains(&owner) => {
                    queue.retain(|other| *other != owner);
                    queue.push_front(owner);
                }
                (Miss::Declined(Declined::Owned(owner)), _) => return Err(Setback::Awaiting(owner)),
                (Miss::Declined(Declined::Refused(error)), _) => setback = Setback::Refused(error),
                (_, Setback::Refused(_)) => {}
                _ if self.roster.peer(&node).is_some() => setback = Setback::Awaiting(Some(node.clone())),
                _ => {}
            }
            asked.push(node);
        }
    }

    async fn ask<E: Errand>(
        self: &Arc<Self>,
        node: &str,
        permit: &Permit,
        errand: &E,
        may_evict: bool,
    ) -> Result<Result<Routed<E::Output>>, Miss> {
        if *node != *self.roster.id {
            let peer = self.roster.peer(node).ok_or(Miss::Declined(Declined::Unreachable))?;
            return Ok(self.forward(&peer, permit, errand, may_evict).await?.map(Routed::There));
        }
        if self.is_handing_over() {
            return Err(Miss::Declined(Declined::Draining));
        }
        Ok(Ok(Routed::Here(self.take_session(permit, may_evict).await.map_err(Miss::Declined)?)))
    }

    /// This node first, which spares the hop. Then the others, in an order that every node agrees on and that spreads
    /// sessions evenly.
    fn ranked_workers(&self, key: &Key) -> impl Iterator<Item = Arc<str>> + use<> {
        let mut others: Vec<_> =
            self.roster.workers().filter(|it| it.address.is_some()).map(|it| it.id.clone()).collect();
        let digest = key.digest();
        others.sort_by_cached_key(|node| access::hash(&format!("{digest}{node}")));
        self.takes_work().then(|| self.roster.id.clone()).into_iter().chain(others)
    }
}
