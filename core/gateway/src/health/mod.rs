//! Knows whether each tenant's servers work, from the requests that are made to them.
//!
//! - A node counts failures in memory, and writes only when a server's status seems to have changed. A request never
//!   waits for that.
//! - The node whose write changes the stored status queues the webhook, so there is one however many nodes notice.
//!
//! This part owns the table `server_health`.

mod store;
mod tracker;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::Notify;
use utoipa::ToSchema;

pub(crate) use self::{
    store::delete,
    tracker::{RequestKind, Tracker},
};
use crate::{
    access::Caller,
    base::{Code, Result, TenantId},
    cluster::{Change, Cluster, HealthChange},
    records::outbox::{Outbox, WebhookEvent},
    settings::{HealthError, HealthStatus, ServerHealth, StoredServer},
    store::Db,
    tenants::TenantSnapshot,
};

/// The data of the webhooks `server.failing` and `server.recovered`.
#[derive(Serialize, ToSchema)]
#[non_exhaustive]
pub struct HealthChanged {
    /// The name of the server.
    pub server: String,
    /// Its health after the change.
    pub health: ServerHealth,
}

/// A tenant, and the `session_revision` of one of its servers.
type Key = (TenantId, i64);

/// Each session holds a reference to its server's tracker.
fn has_session(tracker: &Arc<Tracker>) -> bool {
    Arc::strong_count(tracker) > 1
}

pub(crate) struct Health {
    db: Arc<Db>,
    cluster: Arc<Cluster>,
    trackers: Mutex<HashMap<Key, Arc<Tracker>>>,
    /// Notified when a tracker has something to write.
    pub(crate) write_wanted: Arc<Notify>,
}

impl Health {
    pub(crate) fn new(db: Arc<Db>, cluster: Arc<Cluster>) -> Arc<Self> {
        Arc::new(Self { db, cluster, trackers: Mutex::default(), write_wanted: Arc::default() })
    }

    /// The tracker that all of this node's sessions of a tenant with a server report to.
    pub(crate) fn tracker(&self, tenant: &TenantSnapshot, server: &StoredServer) -> Arc<Tracker> {
        let new = || Arc::new(Tracker::new(tenant, server, self.write_wanted.clone()));
        self.trackers.lock().entry((tenant.id.clone(), server.session_revision)).or_insert_with(new).clone()
    }

    /// The stored health of these servers, in their order. For the operator's view of a shared server, it is the latest
    /// change that any tenant has seen.
    pub(crate) async fn read(&self, caller: &Caller, servers: &[&StoredServer]) -> Result<Vec<ServerHealth>> {
        let revisions: Vec<_> = servers.iter().map(|server| server.session_revision).collect();
        let mut tx =
            if caller.tenant.id.is_shared() { self.db.begin_system().await? } else { self.db.begin(caller).await? };
        let mut found = store::latest(&mut tx, &revisions).await?;
        Ok(revisions.iter().map(|revision| found.remove(revision).unwrap_or_default()).collect())
    }

    /// Takes note of a change that any node has stored.
    pub(crate) fn on_change(&self, change: &HealthChange) {
        if let Some(tracker) = self.trackers.lock().get(&(change.tenant.clone(), change.session_revision)) {
            tracker.set_stored(if change.is_failing { HealthStatus::Failing } else { HealthStatus::Ok });
        }
    }

    /// Changes may have been missed, so each server's next request compares its outcome with the stored status.
    pub(crate) fn invalidate_all(&self) {
        self.trackers.lock().values().for_each(|tracker| tracker.set_stored(HealthStatus::Unknown));
    }

    /// How many of the tenants' own servers, and how many shared ones, have been failing lately on this node. A server
    /// without a session does not count, because it may have been edited or deleted.
    pub(crate) fn failing_counts(&self) -> (usize, usize) {
        let trackers = self.trackers.lock();
        let failing = trackers.values().filter(|tracker| has_session(tracker) && tracker.has_been_failing_lately());
        let (shared, own): (Vec<_>, Vec<_>) = failing.partition(|tracker| tracker.is_shared);
        // Each tenant has a tracker of its own for a shared server.
        let shared: HashSet<_> = shared.iter().map(|tracker| tracker.session_revision).collect();
        (own.len(), shared.len())
    }

    /// Forgets the servers that have no session here any more.
    pub(crate) fn forget_unused(&self) {
        let is_needed = |tracker: &Arc<Tracker>| {
            has_session(tracker) || tracker.unwritten().is_some() || tracker.has_been_failing_lately()
        };
        self.trackers.lock().retain(|_, tracker| is_needed(tracker));
    }

    /// One step of the background loop: stores what the trackers have noticed, with one transaction for each tenant.
    pub(crate) async fn write_changes(&self) {
        let mut by_tenant = HashMap::<_, Vec<_>>::new();
        for tracker in self.trackers.lock().values() {
            if let Some(observed) = tracker.unwritten() {
                by_tenant.entry(tracker.tenant.clone()).or_default().push((tracker.clone(), observed));
            }
        }

        for (tenant, changes) in by_tenant {
            match self.write(&tenant, &changes).await {
                // The next step tries again.
                Err(error) if error.code == Code::Unavailable => {}
                // After any other error, such as that of a deleted tenant, trying again would not help.
                _ => changes.iter().for_each(|(tracker, observed)| tracker.mark_written(observed)),
            }
        }
    }

    async fn write(&self, tenant: &TenantId, observations: &[(Arc<Tracker>, Observed)]) -> Result<()> {
        let mut tx = self.db.begin_skipping_locks(Some(tenant)).await?;
        let mut changes = Vec::new();
        for (tracker, observed) in observations {
            let Some(replaced) = store::replace(&mut tx, tracker, observed).await? else { continue };
            let event = match observed {
                Observed::Failing(_) => WebhookEvent::ServerFailing,
                Observed::Ok if replaced.was_failing => WebhookEvent::ServerRecovered,
                Observed::Ok => continue,
            };
            if let Some(outbox) = Outbox::of(&mut tx, event).await? {
                let data = HealthChanged { server: tracker.server.to_string(), health: replaced.health };
                outbox.queue(&mut tx, None, &data).await?;
            }
            changes.push((tracker, observed));
        }
        if changes.is_empty() {
            return tx.commit().await;
        }

        let announcements = changes.iter().map(|(tracker, observed)| {
            let is_failing = matches!(observed, Observed::Failing(_));
            Change::Health(HealthChange {
                tenant: tenant.clone(),
                session_revision: tracker.session_revision,
                is_failing,
            })
        });
        self.cluster.changes.commit(tx, announcements.collect::<Vec<_>>()).await?;
        for (tracker, observed) in changes {
            let (tenant, server) = (&*tracker.tenant_name, &*tracker.server);
            match observed {
                Observed::Failing(error) => tracing::warn!(tenant, server, cause = error.detail, "a server is failing"),
                Observed::Ok => tracing::info!(tenant, server, "a server has recovered"),
            }
        }
        Ok(())
    }
}

/// What a node has seen of a server.
#[derive(Clone, Debug, PartialEq)]
enum Observed {
    Ok,
    Failing(HealthError),
}
