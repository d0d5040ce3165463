//! This node's sessions, and the caps on their number.

use std::{
    collections::HashMap,
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use moka::sync::Cache;
use parking_lot::{Mutex, MutexGuard};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use toolway_mcp::Dialect;

use super::{
    Hold,
    backoff::Backoff,
    key::{Group, Key},
    placement::Releases,
    session::LiveSession,
};
use crate::{Code, Error, Gateway, Result, access::Permit, counts::Counts, limits::Limit, tenants::TenantId};

const MAX_PER_USER: usize = 100;
const MEMORY_ENTRIES: u64 = 100_000;
pub(super) const MEMORY_TIME: Duration = Duration::from_secs(86_400);

#[derive(Default)]
pub(super) struct Sessions {
    by_key: HashMap<Key, Arc<LiveSession>>,
    counts: Counts<Group>,
}

pub(crate) struct Pool {
    sessions: Mutex<Sessions>,
    /// How each server revision was last reached.
    pub(super) dialects: Cache<i64, Dialect>,
    /// The revisions that are known to need no session.
    stateless: Cache<i64, ()>,
    /// The keys, whatever their revision, whose callers have left state at a server.
    pub(super) with_state: Cache<Key, ()>,
    /// The node that last had each session that this one has asked for.
    pub(super) owners: Cache<Key, Arc<str>>,
    /// For each tenant and server revision: whether the server can be reached at all.
    reachability: Cache<(TenantId, i64), Arc<Backoff>>,
    pub(crate) releases: Releases,
    /// One task for each connection, which ends when its processes have.
    pub(super) connections: TaskTracker,
    closing: CancellationToken,
}

fn memory<K, V>() -> Cache<K, V>
where
    K: std::hash::Hash + Eq + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
{
    Cache::builder().max_capacity(MEMORY_ENTRIES).time_to_idle(MEMORY_TIME).build()
}

impl Pool {
    pub(crate) fn new() -> Self {
        Self {
            sessions: Mutex::default(),
            dialects: Cache::builder().max_capacity(MEMORY_ENTRIES).time_to_live(MEMORY_TIME).build(),
            stateless: memory(),
            with_state: memory(),
            owners: memory(),
            reachability: memory(),
            releases: Releases::default(),
            connections: TaskTracker::new(),
            closing: CancellationToken::new(),
        }
    }

    pub(super) fn sessions(&self) -> MutexGuard<'_, Sessions> {
        self.sessions.lock()
    }

    pub(crate) fn count(&self) -> usize {
        self.sessions().by_key.len()
    }

    pub(crate) fn is_stateless(&self, revision: i64) -> bool {
        self.stateless.get(&revision).is_some()
    }

    pub(crate) fn note_stateless(&self, revision: i64, is_stateless: bool) {
        if is_stateless { self.stateless.insert(revision, ()) } else { self.stateless.invalidate(&revision) }
    }

    pub(super) fn find(&self, wanted: impl Fn(&LiveSession) -> bool) -> Vec<Arc<LiveSession>> {
        self.sessions().by_key.values().filter(|session| wanted(session)).cloned().collect()
    }

    pub(super) fn remove(&self, unwanted: impl Fn(&LiveSession) -> bool) -> Vec<Arc<LiveSession>> {
        let mut sessions = self.sessions();
        let found: Vec<_> = sessions.by_key.values().filter(|session| unwanted(session)).cloned().collect();
        found.iter().for_each(|session| self.take_out(&mut sessions, session));
        found
    }

    pub(super) fn remove_one(&self, session: &LiveSession) {
        self.take_out(&mut self.sessions(), session);
    }

    fn take_out(&self, sessions: &mut Sessions, session: &LiveSession) {
        if sessions.by_key.get(&session.key).is_none_or(|present| present.id != session.id) {
            return;
        }
        sessions.by_key.remove(&session.key);
        session.key.groups().for_each(|group| sessions.counts.remove(group));
        if session.has_row.load(SeqCst) {
            self.releases.add(&session.id, self.with_state.contains_key(&session.key.of_any_revision()));
        }
    }

    pub(crate) fn close_idle(&self) {
        let is_overdue =
            |session: &LiveSession| session.idle_for().is_some_and(|idle| idle >= session.server.settings.idle_time());
        self.remove(is_overdue).iter().for_each(|session| session.close());
    }

    pub(crate) async fn close_all(&self) {
        self.closing.cancel();
        self.remove(|_| true);
        self.connections.close();
        self.connections.wait().await;
    }

    /// Brings a group down to `most` sessions, and says whether it could. It closes idle ones: first those that have no
    /// connection, then the least recently used.
    pub(super) fn trim(&self, sessions: &mut Sessions, group: &Group, most: usize, may_evict: bool) -> bool {
        while sessions.counts.of(group) > most {
            let members = sessions.by_key.values().filter(|session| may_evict && group.has(&session.key));
            let idle = members.filter_map(|it| Some(((it.open_connection().is_none(), it.idle_for()?), it)));
            let Some(oldest) = idle.max_by_key(|(rank, _)| *rank).map(|(_, it)| it.clone()) else { return false };
            self.take_out(sessions, &oldest);
            oldest.close();
        }
        true
    }
}

impl Gateway {
    /// The session that this node has for `key`, if it is one that `suits`.
    pub(super) fn hold_present(
        self: &Arc<Self>,
        key: &Key,
        permit: &Permit,
        suits: impl Fn(&LiveSession) -> bool,
    ) -> Option<Result<Hold>> {
        let sessions = self.sessions.sessions();
        sessions.by_key.get(key).filter(|it| suits(it)).map(|it| Hold::new(self, it, permit.caller().trace.clone()))
    }

    /// This node's session for `key`, which is made if there is none. It stays open at least as long as the hold.
    pub(super) fn hold_session(self: &Arc<Self>, key: &Key, permit: &Permit, may_evict: bool) -> Result<Hold> {
        let (pool, trace) = (&self.sessions, permit.caller().trace.clone());
        let mut sessions = pool.sessions();
        if let Some(session) = sessions.by_key.get(key) {
            return Hold::new(self, session, trace);
        }
        for cap in permit.caller().tenant.settings.limits.caps(Limit::Sessions, key.user.as_ref()) {
            if !pool.trim(
                &mut sessions,
                &key.group(cap.user.as_ref()),
                (cap.most as usize).saturating_sub(1),
                may_evict,
            ) {
                return Err(self.lacks_room(&cap, may_evict));
            }
        }
        for group in key.groups() {
            let (owner, cap) = match group {
                Group::User(..) => ("this user", MAX_PER_USER),
                Group::Tenant(_) => ("this tenant", self.config.max_sessions.div_ceil(2)),
                Group::Node => ("this node", self.config.max_sessions),
            };
            if !pool.trim(&mut sessions, &group, cap.saturating_sub(1), may_evict) {
                return Err(Error::new(Code::Overloaded, format!("all {cap} sessions that {owner} may have are busy")));
            }
        }
        let reachability = pool.reachability.get_with((key.tenant.clone(), key.revision), Arc::default);
        let session = Arc::new(LiveSession::new(key.clone(), permit, reachability, pool.closing.child_token()));
        key.groups().for_each(|group| sessions.counts.add(group));
        Hold::new(self, sessions.by_key.entry(key.clone()).or_insert(session), trace)
    }

    /// A node that may not evict has refused nothing yet: the request goes on to the next.
    pub(super) fn lacks_room(&self, cap: &crate::limits::Cap, may_evict: bool) -> Error {
        if may_evict { self.refuse(cap) } else { Error::new(Code::RateLimited, "there is no room for a session") }
    }
}
