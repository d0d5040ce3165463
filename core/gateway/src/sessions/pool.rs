//! This node's sessions, and the caps on their number.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use moka::sync::Cache;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use toolway_mcp::Dialect;

use super::{Hold, session::LiveSession};
use crate::{Code, Error, Gateway, Name, Result, access::Permit, servers::SessionScope, tenants::TenantId};

const MAX_PER_USER: usize = 100;
const MEMORY_ENTRIES: u64 = 100_000;
const MEMORY_TIME: Duration = Duration::from_secs(86_400);

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Key {
    pub(super) tenant: TenantId,
    pub(super) server: Name,
    pub(super) revision: i64,
    pub(super) user: Option<Arc<str>>,
    pub(super) conversation: Option<Arc<str>>,
}

type Sessions = HashMap<Key, Arc<LiveSession>>;

pub(crate) struct Pool {
    sessions: Mutex<Sessions>,
    max_sessions: usize,
    /// How each server revision was last reached.
    pub(super) dialects: Cache<i64, Dialect>,
    /// The keys, whatever their revision, whose callers have left state at a server.
    pub(super) with_state: Cache<Key, ()>,
    /// One task for each connection, which ends when its processes have.
    pub(super) connections: TaskTracker,
    pub(super) closing: CancellationToken,
}

impl Pool {
    pub(crate) fn new(max_sessions: usize) -> Self {
        Self {
            sessions: Mutex::default(),
            max_sessions,
            dialects: Cache::builder().max_capacity(MEMORY_ENTRIES).time_to_live(MEMORY_TIME).build(),
            with_state: Cache::builder().max_capacity(MEMORY_ENTRIES).time_to_idle(MEMORY_TIME).build(),
            connections: TaskTracker::new(),
            closing: CancellationToken::new(),
        }
    }

    fn sessions(&self) -> MutexGuard<'_, Sessions> {
        self.sessions.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn find(&self, wanted: impl Fn(&LiveSession) -> bool) -> Vec<Arc<LiveSession>> {
        self.sessions().values().filter(|session| wanted(session)).cloned().collect()
    }

    pub(super) fn remove(&self, unwanted: impl Fn(&LiveSession) -> bool) -> Vec<Arc<LiveSession>> {
        self.sessions().extract_if(|_, session| unwanted(session)).map(|(_, session)| session).collect()
    }

    pub(crate) fn close_idle(&self) {
        let is_overdue =
            |session: &LiveSession| session.idle_for().is_some_and(|idle| idle >= session.server.settings.idle_time());
        self.remove(is_overdue).iter().for_each(|session| session.close());
    }

    pub(crate) async fn close_all(&self) {
        self.closing.cancel();
        self.sessions().clear();
        self.connections.close();
        self.connections.wait().await;
    }

    /// Closes an idle session wherever one more would exceed a cap: one that has no connection, or else the least
    /// recently used.
    fn make_room(&self, sessions: &mut Sessions, new: &Key) -> Result<()> {
        let is_tenants = |key: &Key| key.tenant == new.tenant;
        let is_users = |key: &Key| is_tenants(key) && key.user.is_some() && key.user == new.user;
        let caps = [
            ("this user", MAX_PER_USER, &is_users as &dyn Fn(&Key) -> bool),
            ("this tenant", self.max_sessions.div_ceil(2), &is_tenants),
            ("this node", self.max_sessions, &|_| true),
        ];
        for (owner, cap, counts) in caps {
            if sessions.keys().filter(|key| counts(key)).count() < cap {
                continue;
            }
            let idle = sessions
                .iter()
                .filter(|(key, _)| counts(key))
                .filter_map(|(key, it)| Some(((it.open_connection().is_none(), it.idle_for()?), key)));
            let Some((_, oldest)) = idle.max_by_key(|(rank, _)| *rank) else {
                return Err(Error::new(Code::Overloaded, format!("all {cap} sessions that {owner} may have are busy")));
            };
            sessions.remove(&oldest.clone()).inspect(|session| session.close());
        }
        Ok(())
    }
}

impl Gateway {
    /// The caller's session with the permit's server. It stays open at least as long as the hold.
    pub(crate) fn hold_session(self: &Arc<Self>, permit: &Permit) -> Result<Hold> {
        let (caller, server) = (permit.caller(), permit.server());
        // A template can have become `per_user` since the server was saved.
        let is_users = server.settings.session_scope == SessionScope::User || server.settings.is_per_user(&self.config);
        let key = Key {
            tenant: caller.tenant.id.clone(),
            server: server.name.clone(),
            revision: server.revision,
            user: caller.user.clone().filter(|_| is_users),
            conversation: caller.conversation.clone(),
        };
        let mut sessions = self.sessions.sessions();
        if let Some(session) = sessions.get(&key) {
            return Hold::new(self, session);
        }
        self.sessions.make_room(&mut sessions, &key)?;
        let session = Arc::new(LiveSession::new(key.clone(), permit, self.sessions.closing.child_token()));
        Hold::new(self, sessions.entry(key).or_insert(session))
    }
}
