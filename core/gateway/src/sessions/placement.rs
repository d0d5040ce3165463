//! Which worker of a cluster owns a session.
//!
//! A worker claims the session's row in `placements` before it connects, and releases the row once the session takes
//! no new requests.

use std::{collections::HashSet, sync::atomic::Ordering::SeqCst};

use super::{
    Sessions,
    acquire::tenant_caps,
    pool::{PendingRelease, REMEMBER_FOR},
    session::LiveSession,
    store,
};
use crate::{
    access::Permit,
    base::{NodeId, Result, SessionId},
    rpc::Declined,
    store::Tx,
};

enum Owner {
    ThisNode,
    /// `None` if the session is just changing hands.
    Other(Option<NodeId>),
}

impl Sessions {
    /// Makes this node the session's owner, unless another node is or a limit on sessions has been reached.
    pub(super) async fn claim(&self, session: &LiveSession, permit: &Permit, may_evict: bool) -> Result<(), Declined> {
        match self.write_claim(session, permit, may_evict).await {
            Ok(Owner::ThisNode) => Ok(()),
            Ok(Owner::Other(owner)) => Err(Declined::Owned(owner)),
            Err(error) => Err(Declined::Refused(error.into())),
        }
    }

    async fn write_claim(&self, session: &LiveSession, permit: &Permit, may_evict: bool) -> Result<Owner> {
        let key = &session.key;
        let node = self.cluster.node_id();
        let caps = tenant_caps(key, permit);

        let mut tx = self.db.begin_system_for(permit.caller()).await?;
        if !caps.is_empty() {
            tx.lock_named(&format!("sessions/{}", key.tenant)).await?;
        }
        let claim = store::claim(&mut tx, key, node, &session.id).await?;
        if claim.owner.as_ref() != Some(node) {
            return Ok(Owner::Other(claim.owner));
        }

        for cap in caps {
            let elsewhere = store::count_elsewhere(&mut tx, &key.tenant, cap.user.as_deref(), node).await?;
            let max_here = cap.max.saturating_sub(elsewhere) as usize;
            let group = key.group_of(cap.user.as_ref());
            if !self.pool.shrink(&mut self.pool.lock(), &group, max_here, may_evict && max_here > 0) {
                // Removed while the tenant's lock is still held, so that the next claim does not count this session.
                self.pool.remove(session);
                return Err(self.no_room(&cap, may_evict));
            }
        }

        // If this node knew of the state already, the row is that of one of its own earlier sessions.
        let is_takeover = claim.had_state && !self.pool.mark_has_state(key);
        // Set before the commit, which may take effect even if it fails.
        session.has_placement.store(true, SeqCst);
        let committed = tx.commit().await;
        // A session that was removed meanwhile may have been released before its row existed, or not at all.
        if session.retired.is_cancelled() {
            self.pool.queue_release(PendingRelease { session: session.id.clone(), has_state: true });
        }
        committed?;

        if is_takeover {
            tracing::info!(
                tenant = &*session.tenant_name,
                server = &*key.server,
                session = &*session.id,
                node = &**node,
                "took over a session from another node; its state at the server is lost"
            );
        }
        Ok(Owner::ThisNode)
    }

    /// Gives up the rows of the sessions that have closed. After a failure they stay queued.
    pub(crate) async fn release_placements(&self) -> Result<()> {
        let pending = std::mem::take(&mut *self.pool.pending_releases.lock());
        if pending.is_empty() {
            return Ok(());
        }

        let mut with_state = Vec::new();
        let mut without_state = Vec::new();
        for release in &pending {
            let list = if release.has_state { &mut with_state } else { &mut without_state };
            list.push(release.session.clone());
        }
        let release = async {
            let mut tx = self.db.begin_system().await?;
            store::release(&mut tx, &without_state, &with_state).await?;
            tx.commit().await
        };
        release.await.inspect_err(|_| self.pool.pending_releases.lock().extend(pending))
    }

    /// For a node that had been taken for dead: keeps the sessions that no other node has claimed since, and ends
    /// the rest.
    pub(crate) async fn reclaim(&self, tx: &mut Tx) -> Result<()> {
        let owned = self.pool.find(LiveSession::is_owned);
        let ids: Vec<SessionId> = owned.iter().map(|session| session.id.clone()).collect();
        let kept: HashSet<_> = store::reclaim(tx, self.cluster.node_id(), &ids).await?.into_iter().collect();

        for lost in owned.iter().filter(|session| !kept.contains(&session.id)) {
            self.pool.remove(lost);
            lost.close_when_idle();
        }
        Ok(())
    }

    /// If this node is handing its work over, lets other workers have its sessions. Each closes once its requests
    /// have finished.
    pub(crate) fn hand_over(&self) {
        if !self.cluster.is_handing_over() {
            return;
        }
        let has_placement = |session: &LiveSession| session.has_placement.load(SeqCst);

        // A call in flight may be about to leave the session's first state at the server.
        for busy in self.pool.find(|session| has_placement(session) && session.idle_for().is_none()) {
            self.pool.mark_has_state(&busy.key);
        }
        self.pool.remove_where(has_placement).iter().for_each(|session| session.close_when_idle());
    }

    /// Frees what this node remembers of sessions that closed long ago.
    pub(crate) fn forget_expired(&self) {
        self.pool.forget_expired();
    }

    /// Deletes the rows of sessions that closed long ago.
    pub(crate) async fn prune_placements(&self) -> Result<()> {
        store::prune(&self.db, REMEMBER_FOR).await
    }
}
