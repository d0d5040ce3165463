//! Keeps every node's caches current.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{sync::Notify, time::Instant};

use super::Wake;
use crate::{
    Code, Error, Gateway, Name, Result,
    credentials::Replacement,
    db::{self, Tx},
    tenants::{Snapshot, TenantId},
};

/// How long a node that cannot poll still trusts its caches.
const MAX_STALENESS: Duration = Duration::from_secs(60);
/// A longer pause between two polls counts as an outage.
const MAX_GAP: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Change {
    /// A tenant's settings, servers, providers, pins or webhooks.
    Tenant(Name),
    /// What the operator shares with all tenants.
    Shared,
    /// The key with this hash.
    Key(String),
    /// The cutoff of a user's tokens, by its key in the cache.
    TokenCutoff(String),
    Credential(Replacement),
    /// By its hash, since this row outlasts the erasure.
    UserErased {
        tenant: TenantId,
        user_hash: String,
    },
}

impl Change {
    pub(crate) fn of(tenant: &Snapshot) -> Self {
        if tenant.id.is_shared() { Self::Shared } else { Self::Tenant(tenant.name.clone()) }
    }
}

pub(crate) struct Changes {
    state: Mutex<State>,
    /// When this node last applied a change.
    changed_at: Mutex<Option<Instant>>,
    /// Held during a poll. It has the time at which the last one began.
    turn: tokio::sync::Mutex<Instant>,
    /// Asks for a poll now.
    pub(crate) prompt: Notify,
}

struct State {
    /// Which transactions the last poll could see. The next looks for all others, however late they commit.
    snapshot: Option<String>,
    /// When that poll began, and when it ended.
    current_at: Instant,
    polled_at: Instant,
    has_failed: bool,
    /// When the last outage ended.
    recovered_at: Option<Instant>,
}

impl Changes {
    pub(crate) fn new() -> Self {
        let state = State {
            snapshot: None,
            current_at: Instant::now(),
            polled_at: Instant::now(),
            has_failed: false,
            recovered_at: None,
        };
        Self { state: state.into(), changed_at: Mutex::default(), turn: Instant::now().into(), prompt: Notify::new() }
    }

    /// `None` once every node that can has polled since.
    pub(crate) fn last_change_ago(&self) -> Option<Duration> {
        self.changed_at.lock().map(|at| at.elapsed()).filter(|ago| *ago < MAX_GAP)
    }

    pub(crate) fn is_reachable(&self) -> bool {
        self.has_been_steady_for(Duration::ZERO)
    }

    pub(crate) fn ensure_current(&self) -> Result<()> {
        if self.state.lock().polled_at.elapsed() > MAX_STALENESS {
            return Err(Error::new(Code::Unavailable, "this node has not reached the database for a minute"));
        }
        Ok(())
    }

    /// Whether the database has been reachable for this long, so that others have had the time to renew their leases.
    pub(crate) fn has_been_steady_for(&self, time: Duration) -> bool {
        let state = self.state.lock();
        !state.has_failed
            && state.polled_at.elapsed() < MAX_GAP
            && state.recovered_at.is_none_or(|at| at.elapsed() > time)
    }
}

impl Gateway {
    /// Commits changes. They have taken effect on this node when this returns, and do so even if the caller leaves.
    pub(crate) async fn commit_changes(
        self: &Arc<Self>,
        mut tx: Tx,
        changes: impl IntoIterator<Item = Change>,
    ) -> Result<()> {
        let changes: Vec<_> = changes.into_iter().collect();
        let insert = sqlx::query("INSERT INTO changes (node, change) SELECT $1, unnest($2::text[])");
        let texts: Vec<_> = changes.iter().map(db::json).collect();
        insert.bind(&*self.roster.id).bind(texts).execute(&mut *tx).await?;
        let gateway = self.clone();
        let committing = self.tasks.spawn(async move {
            // A commit that reports an error may still have happened.
            let committed = tx.commit().await;
            for change in changes {
                gateway.apply(change).await;
            }
            gateway.bus.announce(&Wake::Changes);
            committed
        });
        committing.await.map_err(Error::internal)?
    }

    async fn apply(self: &Arc<Self>, change: Change) {
        *self.changes.changed_at.lock() = Some(Instant::now());
        match change {
            Change::Key(hash) => self.keys.invalidate(&hash),
            Change::TokenCutoff(key) => self.tokens.cutoffs.invalidate(&key),
            Change::Tenant(name) => {
                self.tenants.invalidate(&name);
                if self.retire_outdated_sessions(Some(&name)).await.is_err() {
                    self.forget_tenants();
                }
            }
            Change::Shared => self.forget_tenants(),
            Change::Credential(replacement) => self.retire_sessions_of(&replacement),
            Change::UserErased { tenant, user_hash } => {
                self.calls.log.forget_user(&tenant, &user_hash);
                self.close_sessions_of(&tenant, &user_hash);
            }
        }
    }

    fn forget_tenants(self: &Arc<Self>) {
        // First, so that no tenant is loaded anew on top of the old shared definitions.
        self.tenants.invalidate(&Name::shared());
        self.tenants.invalidate_all();
        // It reads every tenant that has a session, and other changes must not wait for that.
        let gateway = self.clone();
        tokio::spawn(async move { gateway.persist(|| gateway.retire_outdated_sessions(None)).await });
    }

    /// Applies every change that was committed `ago`, if the database answers. So work that another node hands to this
    /// one meets the servers, keys and credentials that it was accepted under.
    pub(crate) async fn catch_up(self: &Arc<Self>, ago: Duration) {
        let Some(wanted) = Instant::now().checked_sub(ago) else { return };
        if self.changes.state.lock().current_at < wanted && self.changes.is_reachable() {
            // A task, since a poll that is cut short would leave its changes half applied.
            let gateway = self.clone();
            let _ = tokio::spawn(async move { gateway.poll_changes(wanted).await }).await;
        }
    }

    /// Polls, unless a poll that began after `wanted` has ended meanwhile.
    pub(crate) async fn poll_changes(self: &Arc<Self>, wanted: Instant) -> Result<()> {
        let mut begun_at = self.changes.turn.lock().await;
        if *begun_at > wanted {
            return Ok(());
        }
        *begun_at = Instant::now();
        let query = sqlx::query_as::<_, (String, Vec<String>)>(
            "SELECT pg_current_snapshot()::text, ARRAY(
                 SELECT DISTINCT change FROM changes WHERE node <> $2 AND xid >= pg_snapshot_xmin($1::text::pg_snapshot)
                 AND NOT pg_visible_in_snapshot(xid, $1::text::pg_snapshot))",
        );
        let query = query.bind(self.changes.state.lock().snapshot.clone()).bind(&*self.roster.id);
        let polled = async { Ok::<_, Error>(query.fetch_one(&mut *self.db.begin_system().await?).await?) };
        let polled = tokio::time::timeout(MAX_GAP, polled).await;
        let polled = polled.unwrap_or_else(|_| Err(Error::new(Code::Unavailable, "the database does not answer")));
        let (snapshot, changes) = polled.inspect_err(|_| self.changes.state.lock().has_failed = true)?;

        let was_outage = {
            let state = self.changes.state.lock();
            state.has_failed || state.polled_at.elapsed() > MAX_GAP
        };
        let known: Vec<Change> = changes.iter().filter_map(|change| serde_json::from_str(change).ok()).collect();
        // A failover may have taken commits back, or a later release has written a change that we do not know.
        if was_outage || known.len() < changes.len() {
            self.keys.invalidate_all();
            self.tokens.cutoffs.invalidate_all();
            self.forget_tenants();
        }
        for change in known {
            self.apply(change).await;
        }
        let mut state = self.changes.state.lock();
        let recovered_at = if was_outage { Some(Instant::now()) } else { state.recovered_at };
        *state = State {
            snapshot: Some(snapshot),
            current_at: *begun_at,
            polled_at: Instant::now(),
            has_failed: false,
            recovered_at,
        };
        Ok(())
    }

    pub(crate) async fn prune_changes(&self) -> Result<()> {
        let mut tx = self.db.begin_system().await?;
        sqlx::query("DELETE FROM changes WHERE created_at < now() - interval '1 hour'").execute(&mut *tx).await?;
        tx.commit().await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_node_that_cannot_poll_serves_for_a_minute() {
        let changes = Changes::new();
        tokio::time::advance(Duration::from_secs(59)).await;
        assert!(changes.ensure_current().is_ok());
        tokio::time::advance(Duration::from_secs(2)).await;
        assert_eq!(changes.ensure_current().unwrap_err().code, Code::Unavailable);
    }
}
