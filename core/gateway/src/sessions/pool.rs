//! The table of this node's sessions, and what the node remembers about sessions that have closed.

use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use ahash::HashMap;
use parking_lot::{Mutex, MutexGuard};
use tokio::{sync::Notify, time::Instant};
use tokio_util::sync::CancellationToken;
use toolway_egress::{Budget, Reservation, Share};
use toolway_mcp::Dialect;

use super::{
    circuit_breaker::CircuitBreaker,
    key::{CapGroup, SessionKey},
    session::LiveSession,
};
use crate::{
    access::{Caller, Permit},
    base::{Counts, ExpiringMap, Expiry, NodeId, SessionId, Tasks, TenantId},
    health::Tracker,
};

/// The capacity of each map of remembered facts.
const MAX_REMEMBERED: u64 = 100_000;
/// How many pairs of an OpenAPI service and a user a node keeps ready.
const MAX_OPENAPI_ACCOUNTS: usize = 10_000;
/// How long facts about a closed session are kept, in memory and in `placements`.
pub(super) const REMEMBER_FOR: Duration = Duration::from_secs(86_400);

#[derive(Default)]
pub(super) struct SessionTable {
    by_key: HashMap<SessionKey, Entry>,
    counts: Counts<CapGroup>,
    /// No session reaches its idle time before this. It is `None` if there is no session.
    next_idle_check: Option<Instant>,
}

struct Entry {
    session: Arc<LiveSession>,
    /// The session's place in the node's budget of sessions.
    slot: Reservation,
}

impl SessionTable {
    pub(super) fn get(&self, key: &SessionKey) -> Option<&Arc<LiveSession>> {
        self.by_key.get(key).map(|entry| &entry.session)
    }

    pub(super) fn count_live(&self) -> usize {
        self.by_key.keys().filter(|key| !key.is_openapi).count()
    }

    fn find(&self, is_wanted: impl Fn(&LiveSession) -> bool) -> Vec<Arc<LiveSession>> {
        self.by_key.values().map(|entry| &entry.session).filter(|session| is_wanted(session)).cloned().collect()
    }

    /// The session to close first, among those that `is_eligible` accepts. It belongs to the largest holder, and is one
    /// without a connection, or else the least recently used. Sessions with listeners come last.
    fn eviction_candidate(&self, is_eligible: impl Fn(&Entry) -> bool) -> Option<Arc<LiveSession>> {
        let eligible = self.by_key.values().filter(|entry| is_eligible(entry));
        let entry = eligible.max_by_key(|Entry { session, slot }| {
            let idle = session.idle_for().map(|idle_for| (session.open_connection().is_none(), idle_for));
            (slot.share().holding(), idle)
        })?;
        Some(entry.session.clone())
    }
}

/// A closed session whose row in `placements` still names this node.
pub(super) struct PendingRelease {
    pub(super) session: SessionId,
    /// Whether its calls may have left state at the server. The row is then kept, so that the next session with the
    /// same key can report the reset.
    pub(super) has_state: bool,
}

pub(super) struct Pool {
    table: Mutex<SessionTable>,
    /// Shares the places in the table among tenants and their users.
    budget: Arc<Budget>,
    /// The same for OpenAPI services, which so never take the place of a live session.
    openapi_budget: Arc<Budget>,
    /// For each server revision, the protocol version and transport that last worked.
    pub(super) dialects: ExpiringMap<i64, Dialect>,
    /// The server revisions that are known to keep no state between requests.
    stateless: ExpiringMap<i64, ()>,
    /// The keys, without their revision, whose calls have left state at a server.
    with_state: ExpiringMap<SessionKey, ()>,
    /// For sessions on other nodes, the node that last answered.
    pub(super) last_owners: ExpiringMap<SessionKey, NodeId>,
    /// One for each tenant and server revision.
    network_breakers: ExpiringMap<(TenantId, i64), Arc<CircuitBreaker>>,
    pub(super) pending_releases: Mutex<Vec<PendingRelease>>,
    pub(super) release_wanted: Notify,
    /// One task for each connection. A task ends only when its child processes have.
    pub(super) connections: Tasks,
    /// The parent of every session's `closing` token.
    closing: CancellationToken,
}

impl Pool {
    pub(super) fn new(max_sessions: usize) -> Self {
        let after_use = Expiry::AfterUse(REMEMBER_FOR);
        Self {
            table: Mutex::default(),
            budget: Budget::new(max_sessions),
            openapi_budget: Budget::new(MAX_OPENAPI_ACCOUNTS),
            dialects: ExpiringMap::new(MAX_REMEMBERED, Expiry::AfterWrite(REMEMBER_FOR)),
            stateless: ExpiringMap::new(MAX_REMEMBERED, after_use),
            with_state: ExpiringMap::new(MAX_REMEMBERED, after_use),
            last_owners: ExpiringMap::new(MAX_REMEMBERED, after_use),
            network_breakers: ExpiringMap::new(MAX_REMEMBERED, after_use),
            pending_releases: Mutex::default(),
            release_wanted: Notify::new(),
            connections: Tasks::default(),
            closing: CancellationToken::new(),
        }
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, SessionTable> {
        self.table.lock()
    }

    /// The share that a session with this key counts towards, if `caller` opens it.
    pub(super) fn share_of(&self, key: &SessionKey, caller: &Caller) -> Share {
        let budget = if key.is_openapi { &self.openapi_budget } else { &self.budget };
        budget.share(&key.tenant).of_user(key.holder(caller).as_deref().unwrap_or_default())
    }

    /// Adds an unconnected session for a key that has none.
    pub(super) fn insert(
        &self,
        table: &mut SessionTable,
        key: &SessionKey,
        permit: &Permit,
        health: Arc<Tracker>,
        slot: Reservation,
    ) -> Arc<LiveSession> {
        let breaker = self.network_breakers.get_or_insert_with((key.tenant.clone(), key.revision), Arc::default);
        let session = Arc::new(LiveSession::new(key.clone(), permit, breaker, health, self.closing.child_token()));
        key.groups().for_each(|group| table.counts.add(group));
        table.next_idle_check = table.next_idle_check.into_iter().chain([session.idle_at()]).min();
        table.by_key.insert(key.clone(), Entry { session: session.clone(), slot });
        session
    }

    pub(super) fn find(&self, is_wanted: impl Fn(&LiveSession) -> bool) -> Vec<Arc<LiveSession>> {
        self.lock().find(is_wanted)
    }

    /// Takes a session out of the table, so that no new request finds it. The caller closes it.
    pub(super) fn remove(&self, session: &LiveSession) {
        self.remove_from(&mut self.lock(), session);
    }

    /// Takes the matching sessions out of the table, and returns them for the caller to close.
    pub(super) fn remove_where(&self, is_unwanted: impl Fn(&LiveSession) -> bool) -> Vec<Arc<LiveSession>> {
        let mut table = self.lock();
        let found = table.find(is_unwanted);
        found.iter().for_each(|session| self.remove_from(&mut table, session));
        found
    }

    /// Takes out the sessions that have been unused for their server's idle time, and returns them.
    pub(super) fn remove_idle(&self) -> Vec<Arc<LiveSession>> {
        let mut table = self.lock();
        let now = Instant::now();
        if table.next_idle_check.is_none_or(|time| time > now) {
            return Vec::new();
        }
        let idle = table.find(|session| session.idle_at() <= now);
        idle.iter().for_each(|session| self.remove_from(&mut table, session));
        table.next_idle_check = table.by_key.values().map(|entry| entry.session.idle_at()).min();
        idle
    }

    fn remove_from(&self, table: &mut SessionTable, session: &LiveSession) {
        // The key may belong to a newer session by now.
        if table.get(&session.key).is_none_or(|present| present.id != session.id) {
            return;
        }
        table.by_key.remove(&session.key);
        session.key.groups().for_each(|group| table.counts.remove(group));

        if session.has_placement.load(SeqCst) {
            let has_state = self.with_state.get(&session.key.without_revision()).is_some();
            self.queue_release(PendingRelease { session: session.id.clone(), has_state });
        }
    }

    pub(super) fn queue_release(&self, release: PendingRelease) {
        self.pending_releases.lock().push(release);
        self.release_wanted.notify_one();
    }

    /// Returns whether a group has at most `max` sessions. With `may_evict`, it closes idle ones to get there.
    pub(super) fn shrink(&self, table: &mut SessionTable, group: &CapGroup, max: usize, may_evict: bool) -> bool {
        let is_eligible = |entry: &Entry| group.contains(&entry.session.key) && entry.session.idle_for().is_some();
        while table.counts.of(group) > max {
            if !(may_evict && self.evict(table, is_eligible)) {
                return false;
            }
        }
        true
    }

    /// Closes a session to make room for the holder of `share`. Returns whether there was one to close.
    pub(super) fn evict_for(&self, table: &mut SessionTable, key: &SessionKey, share: &Share) -> bool {
        self.evict(table, |Entry { session, slot }| {
            session.key.is_openapi == key.is_openapi && session.is_evictable(slot.share().evictable_for(share))
        })
    }

    fn evict(&self, table: &mut SessionTable, is_eligible: impl Fn(&Entry) -> bool) -> bool {
        let Some(evicted) = table.eviction_candidate(is_eligible) else { return false };
        self.remove_from(table, &evicted);
        evicted.close();
        true
    }

    pub(super) async fn close_all(&self) {
        self.closing.cancel();
        self.remove_where(|_| true);
        self.connections.ended().await;
    }

    pub(super) fn is_stateless(&self, revision: i64) -> bool {
        self.stateless.get(&revision).is_some()
    }

    pub(super) fn set_stateless(&self, revision: i64, is_stateless: bool) {
        if is_stateless { self.stateless.insert(revision, ()) } else { self.stateless.remove(&revision) }
    }

    /// Remembers that calls with this key have left state at their server. Returns whether that was already known.
    pub(super) fn mark_has_state(&self, key: &SessionKey) -> bool {
        let mut was_known = true;
        self.with_state.get_or_insert_with(key.without_revision(), || was_known = false);
        was_known
    }

    /// Frees the memory of the facts that have expired.
    pub(super) fn forget_expired(&self) {
        self.dialects.remove_expired();
        self.stateless.remove_expired();
        self.with_state.remove_expired();
        self.last_owners.remove_expired();
        self.network_breakers.remove_expired();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(revision: i64) -> SessionKey {
        let server = "files".parse().unwrap();
        SessionKey {
            tenant: "ten_a".into(),
            server,
            revision,
            user: None,
            conversation: None,
            apps: None,
            attributes: Default::default(),
            is_openapi: false,
        }
    }

    #[tokio::test(start_paused = true)]
    async fn state_is_remembered_across_an_edit_of_the_server() {
        let pool = Pool::new(1);
        assert_eq!([pool.mark_has_state(&key(1)), pool.mark_has_state(&key(2))], [false, true]);
    }

    #[tokio::test(start_paused = true)]
    async fn state_is_forgotten_after_a_day_without_use() {
        let pool = Pool::new(1);
        pool.mark_has_state(&key(1));
        tokio::time::advance(REMEMBER_FOR).await;
        assert!(!pool.mark_has_state(&key(1)));
    }
}
