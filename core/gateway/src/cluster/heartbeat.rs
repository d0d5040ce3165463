//! The heartbeat: a node renews its own row in `nodes`, removes the rows of dead nodes, and reads the others.
//!
//! It has three steps, so that the caller can hand over or reclaim sessions in between:
//! [`Cluster::begin_heartbeat`], [`Heartbeat::renew`] and [`Heartbeat::finish`].

use tokio::sync::MutexGuard;
use url::Url;

use super::{
    Cluster, Role, Wake,
    store::{self, DeadNodes, NodeRow},
};
use crate::{
    base::{NodeId, Result},
    store::Tx,
};

/// What this node has told the others about itself.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum AnnouncedState {
    /// It has not finished a heartbeat yet.
    New,
    Ready,
    Draining,
    /// It has removed its row, and must not write it again.
    SignedOff,
}

/// What a node finds when it renews its row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Renewal {
    Routine,
    /// Another node had removed the row, which freed this node's sessions.
    WasTakenForDead,
}

/// A heartbeat in progress. There is one at a time.
pub(crate) struct Heartbeat<'a> {
    cluster: &'a Cluster,
    /// The state that the previous heartbeat announced.
    previous: MutexGuard<'a, AnnouncedState>,
    /// The state that this heartbeat announces.
    announced: AnnouncedState,
    has_created_row: bool,
}

impl Cluster {
    /// Returns `None` once the node has signed off.
    ///
    /// Whether the heartbeat reports the node as draining is decided here. Other nodes may take a draining node's
    /// sessions, so the caller has to hand them over after this call and before [`Heartbeat::renew`].
    pub(crate) async fn begin_heartbeat(&self) -> Option<Heartbeat<'_>> {
        let previous = self.announced.lock().await;
        if *previous == AnnouncedState::SignedOff {
            return None;
        }
        let announced = if self.lifecycle.is_draining() { AnnouncedState::Draining } else { AnnouncedState::Ready };
        Some(Heartbeat { cluster: self, previous, announced, has_created_row: false })
    }

    /// Removes this node's row for good, which frees its sessions.
    pub(crate) async fn sign_off(&self) -> Result<()> {
        *self.announced.lock().await = AnnouncedState::SignedOff;

        let mut tx = self.db.begin_system().await?;
        store::delete_node(&mut tx, &self.node_id).await?;
        tx.commit().await?;
        self.bus.announce(&Wake::Roster);
        Ok(())
    }

    async fn remove_dead_nodes(&self, dead: DeadNodes<'_>) -> Result<Vec<NodeId>> {
        let mut tx = self.db.begin_vital().await?;
        let removed = store::delete_dead_nodes(&mut tx, &self.node_id, dead).await?;
        tx.commit().await?;
        Ok(removed)
    }

    fn update_roster(&self, peers: Vec<NodeRow>) {
        let has_peers = !peers.is_empty();
        let was_alone = self.roster.peers().is_empty();
        self.bus.set_has_peers(has_peers);
        self.roster.update(peers, &self.tls);

        if was_alone && has_peers && self.is_standalone() {
            tracing::warn!("there are other nodes, and without TOOLWAY_ADVERTISE_URL this one shares no session");
        }
    }
}

impl Heartbeat<'_> {
    /// Writes this node's row, in a transaction that [`Heartbeat::finish`] commits.
    pub(crate) async fn renew(&mut self) -> Result<(Tx, Renewal)> {
        let cluster = self.cluster;
        let row = NodeRow {
            id: cluster.node_id.clone(),
            url: cluster.advertise_url.as_ref().map(Url::to_string),
            takes_requests: cluster.role != Role::Worker,
            takes_work: cluster.takes_work(),
            is_draining: self.announced == AnnouncedState::Draining,
        };
        let mut tx = cluster.db.begin_vital().await?;
        self.has_created_row = store::upsert_node(&mut tx, &row, cluster.leases.duration).await?;

        if self.has_created_row && *self.previous != AnnouncedState::New {
            tracing::warn!(node = %cluster.node_id, "the other nodes had taken this one for dead");
            return Ok((tx, Renewal::WasTakenForDead));
        }
        Ok((tx, Renewal::Routine))
    }

    /// Commits, removes dead nodes, and updates the roster.
    pub(crate) async fn finish(mut self, mut tx: Tx) -> Result<()> {
        let cluster = self.cluster;
        let is_first = *self.previous == AnnouncedState::New;
        let dead = DeadNodes {
            // A node that had this address before this one started cannot be running any more.
            at_url: if is_first { cluster.advertise_url.as_ref().map(Url::as_str) } else { None },
            // After an outage every row looks expired, until its node has had the time to renew it.
            expired: cluster.changes.has_been_steady_for(cluster.leases.duration),
        };
        let mut peers = store::other_nodes(&mut tx, &cluster.node_id).await?;
        let has_dead_peers = store::any_dead_node(&mut tx, &cluster.node_id, dead).await?;
        tx.commit().await?;

        // Removing a node frees its sessions, whose rows may be locked. The next heartbeat then tries again.
        let removed =
            if has_dead_peers { cluster.remove_dead_nodes(dead).await.unwrap_or_default() } else { Vec::new() };
        peers.retain(|peer| !removed.contains(&peer.id));
        for node in &removed {
            tracing::warn!(%node, "removed a dead node from the cluster; other nodes take over its work");
        }
        cluster.update_roster(peers);

        let state_has_changed = *self.previous != self.announced;
        *self.previous = self.announced;
        if state_has_changed || self.has_created_row || !removed.is_empty() {
            cluster.bus.announce(&Wake::Roster);
        }
        Ok(())
    }
}
