//! Keeps every node's caches current.
//!
//! A transaction that changes something that nodes cache also adds a row to the table `changes`. Every node polls that
//! table, and publishes an [`Invalidation`] for each row that it has not seen.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{sync::Notify, time::Instant};

use super::{
    Bus, Wake,
    store::{self, NewChanges},
};
use crate::{
    base::{AsyncPublisher, BindingId, Code, CredentialId, Error, Lifecycle, Name, NodeId, Result, TenantId, json},
    store::{Db, Tx},
};

/// How long a node that cannot poll still trusts its caches.
const MAX_STALENESS: Duration = Duration::from_secs(60);
/// A longer pause between two polls counts as an outage.
const MAX_GAP: Duration = Duration::from_secs(5);

/// Something that has changed in the database, and that nodes may have cached.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Change {
    /// A tenant's settings, servers, providers, pins or webhooks.
    Tenant(Name),
    /// What the operator shares with all tenants.
    Shared,
    /// The API key with this hash.
    Key(String),
    /// The cutoff time of a user's tokens. The text is its key in the cache of cutoffs.
    TokenCutoff(String),
    Credential(CredentialChange),
    Health(HealthChange),
    /// An end user has been erased. The row outlasts the erasure, so it holds only a hash of the user's id.
    UserErased {
        tenant: TenantId,
        user_hash: String,
    },
}

/// A stored credential has been replaced or deleted.
#[derive(Serialize, Deserialize)]
pub(crate) struct CredentialChange {
    pub(crate) tenant: TenantId,
    pub(crate) binding: BindingId,
    /// A hash of the end user who owns the credential.
    pub(crate) owner_hash: String,
    /// The new credential, or `None` if there is none any more.
    pub(crate) id: Option<CredentialId>,
}

/// A tenant's server has begun to fail, or has recovered.
#[derive(Serialize, Deserialize)]
pub(crate) struct HealthChange {
    pub(crate) tenant: TenantId,
    pub(crate) session_revision: i64,
    pub(crate) is_failing: bool,
}

/// What this node's caches have to drop.
pub(crate) enum Invalidation {
    One(Change),
    /// Changes may have been missed, so nothing that is cached can be trusted.
    All,
}

pub(crate) struct Changes {
    pub(crate) events: AsyncPublisher<Invalidation>,
    /// Asks the background loop for a poll now.
    pub(crate) poll_wanted: Notify,
    last_poll: Mutex<LastPoll>,
    /// When this node last applied a change.
    changed_at: Mutex<Option<Instant>>,
    /// When the latest poll began, whether or not it succeeded. It is locked for the whole of a poll.
    poll_began_at: tokio::sync::Mutex<Instant>,
    node: NodeId,
    lifecycle: Arc<Lifecycle>,
    db: Arc<Db>,
    bus: Arc<Bus>,
}

/// The last poll that succeeded.
struct LastPoll {
    /// Which transactions it could see. The next poll looks for all others, however late they commit.
    snapshot: Option<String>,
    began_at: Instant,
    ended_at: Instant,
    /// Whether a poll has failed since.
    has_failed_since: bool,
    /// When the last outage ended.
    recovered_at: Option<Instant>,
}

impl Changes {
    pub(super) fn new(node: NodeId, lifecycle: Arc<Lifecycle>, db: Arc<Db>, bus: Arc<Bus>) -> Arc<Self> {
        let now = Instant::now();
        let last_poll =
            LastPoll { snapshot: None, began_at: now, ended_at: now, has_failed_since: false, recovered_at: None };
        Arc::new(Self {
            events: AsyncPublisher::new(),
            poll_wanted: Notify::new(),
            last_poll: Mutex::new(last_poll),
            changed_at: Mutex::default(),
            poll_began_at: tokio::sync::Mutex::new(now),
            node,
            lifecycle,
            db,
            bus,
        })
    }

    /// How long ago this node last applied a change. `None` if every node that can poll must have seen it by now.
    pub(crate) fn last_change_ago(&self) -> Option<Duration> {
        self.changed_at.lock().map(|at| at.elapsed()).filter(|ago| *ago < MAX_GAP)
    }

    /// Whether the database answers polls.
    pub(crate) fn is_reachable(&self) -> bool {
        self.has_been_steady_for(Duration::ZERO)
    }

    /// Fails if the last successful poll is too old for the caches to be trusted.
    pub(crate) fn ensure_current(&self) -> Result<()> {
        if self.last_poll.lock().ended_at.elapsed() > MAX_STALENESS {
            return Err(Error::new(Code::Unavailable, "this node has not reached the database for a minute"));
        }
        Ok(())
    }

    /// Whether the database has been reachable for this long, so that other nodes have had the time to renew leases.
    pub(crate) fn has_been_steady_for(&self, time: Duration) -> bool {
        let last = self.last_poll.lock();
        !last.has_failed_since
            && last.ended_at.elapsed() < MAX_GAP
            && last.recovered_at.is_none_or(|at| at.elapsed() > time)
    }

    /// Commits `tx` together with its changes. They have been applied on this node when this returns, and are applied
    /// even if the future is dropped during the commit.
    pub(crate) async fn commit(self: &Arc<Self>, mut tx: Tx, changes: impl IntoIterator<Item = Change>) -> Result<()> {
        let changes: Vec<_> = changes.into_iter().collect();
        let texts: Vec<_> = changes.iter().map(json::to_text).collect();
        store::insert_changes(&mut tx, &self.node, &texts).await?;

        let this = self.clone();
        let committing = self.lifecycle.tasks.spawn(async move {
            // A commit that reports an error may still have happened, so the changes are applied either way.
            let committed = tx.commit().await;
            for change in changes {
                this.apply(change).await;
            }
            this.bus.announce(&Wake::Changes);
            committed
        });
        committing.await.map_err(Error::internal)?
    }

    async fn apply(&self, change: Change) {
        *self.changed_at.lock() = Some(Instant::now());
        self.events.publish(Invalidation::One(change)).await;
    }

    /// Applies every change that was committed at least `ago`, if the database answers. Work that comes from another
    /// node calls this first, so that it finds the servers, keys and credentials under which it was accepted.
    pub(crate) async fn catch_up(self: &Arc<Self>, ago: Duration) {
        let Some(wanted) = Instant::now().checked_sub(ago) else { return };
        let is_behind = self.last_poll.lock().began_at < wanted;
        if is_behind && self.is_reachable() {
            // The poll gets a task of its own, because cancelling it would leave its changes half applied.
            let this = self.clone();
            let _ = tokio::spawn(async move { this.poll(wanted).await }).await;
        }
    }

    /// Reads and applies the other nodes' changes. It does nothing if another poll has begun after `wanted`.
    pub(crate) async fn poll(&self, wanted: Instant) -> Result<()> {
        let mut began_at = self.poll_began_at.lock().await;
        if *began_at > wanted {
            return Ok(());
        }
        *began_at = Instant::now();

        let new = self.fetch().await.inspect_err(|_| self.last_poll.lock().has_failed_since = true)?;
        let was_outage = {
            let last = self.last_poll.lock();
            last.has_failed_since || last.ended_at.elapsed() > MAX_GAP
        };
        if was_outage {
            tracing::info!("the database answers again; reloading all caches");
        }

        let known: Vec<Change> = new.changes.iter().filter_map(|change| serde_json::from_str(change).ok()).collect();
        // A failover may have undone commits, and a later release may have written a change that this one cannot read.
        if was_outage || known.len() < new.changes.len() {
            self.events.publish(Invalidation::All).await;
        }
        for change in known {
            self.apply(change).await;
        }

        let mut last = self.last_poll.lock();
        let now = Instant::now();
        *last = LastPoll {
            snapshot: Some(new.snapshot),
            began_at: *began_at,
            ended_at: now,
            has_failed_since: false,
            recovered_at: if was_outage { Some(now) } else { last.recovered_at },
        };
        Ok(())
    }

    async fn fetch(&self) -> Result<NewChanges> {
        let snapshot = self.last_poll.lock().snapshot.clone();
        store::changes_since(&mut self.db.begin_vital().await?, &self.node, snapshot.as_deref()).await
    }

    /// Deletes the changes that are more than an hour old.
    pub(crate) async fn prune(&self) -> Result<()> {
        let mut tx = self.db.begin_system().await?;
        store::delete_old_changes(&mut tx).await?;
        tx.commit().await
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;
    use crate::cluster::Cluster;

    #[tokio::test(start_paused = true)]
    async fn a_node_that_cannot_poll_serves_for_a_minute() {
        let changes = Cluster::for_test().changes.clone();
        advance(Duration::from_secs(59)).await;
        assert!(changes.ensure_current().is_ok());
        advance(Duration::from_secs(2)).await;
        assert_eq!(changes.ensure_current().unwrap_err().code, Code::Unavailable);
    }

    #[tokio::test(start_paused = true)]
    async fn the_database_is_not_steady_just_after_an_outage() {
        let changes = Cluster::for_test().changes.clone();
        changes.last_poll.lock().recovered_at = Some(Instant::now());
        advance(Duration::from_secs(2)).await;

        assert!(changes.has_been_steady_for(Duration::from_secs(1)));
        assert!(!changes.has_been_steady_for(Duration::from_secs(3)));
    }

    #[tokio::test(start_paused = true)]
    async fn a_change_is_reported_until_every_node_has_polled() {
        let changes = Cluster::for_test().changes.clone();
        changes.apply(Change::Shared).await;
        advance(MAX_GAP / 2).await;
        assert_eq!(changes.last_change_ago(), Some(MAX_GAP / 2));
        advance(MAX_GAP / 2).await;
        assert_eq!(changes.last_change_ago(), None);
    }
}
