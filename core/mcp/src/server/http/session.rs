//! Legacy sessions: their state, expiry and eviction.

use std::{cmp::Reverse, collections::HashMap, sync::Arc, time::Duration};

use http::StatusCode;
use parking_lot::{Mutex, MutexGuard};
use tokio::{sync::oneshot, time::Instant};
use tokio_util::sync::DropGuard;
use toolway_egress::{Budget, Reservation, Share};

use super::{ClientIdentity, Reply, invocation::LogLevel, notifications::NotificationStream};
use crate::{ClientCapabilities, RawJson, Revision};

const MAX_SESSIONS: usize = 50_000;
/// A session keeps its subscriptions for as long as it lasts, also while it has no request or stream that would count.
const MAX_SUBSCRIPTION_BYTES: usize = 128 << 20;
const IDLE_TIME: Duration = Duration::from_secs(24 * 3600);
const SWEEP_INTERVAL: Duration = Duration::from_secs(60);

pub(super) struct Session {
    pub(super) id: String,
    identity: ClientIdentity,
    /// Its user's share of the memory for subscriptions. A transient session has none, and cannot subscribe.
    pub(super) subscription_memory: Option<Share>,
    state: Mutex<State>,
}

pub(super) struct Subscription {
    /// While a notification stream is open: the guard of the task that forwards the resource's updates.
    pub(super) forwarding: Option<DropGuard>,
    pub(super) _memory: Reservation,
}

pub(super) struct State {
    pub(super) revision: Revision,
    pub(super) capabilities: ClientCapabilities,
    /// The client's settings for the MCP Apps extension, if it has declared that.
    pub(super) apps: Option<RawJson>,
    pub(super) level: LogLevel,
    /// The requests in progress by serial number, each with its JSON-RPC id. Removing one cancels it.
    pub(super) requests: HashMap<u64, (RawJson, oneshot::Sender<()>)>,
    /// The questions that the client has not answered yet, by serial number. Removing one declines it.
    pub(super) questions: HashMap<u64, oneshot::Sender<RawJson>>,
    /// By the resource's URI.
    pub(super) subscriptions: HashMap<String, Subscription>,
    pub(super) notifications: Option<NotificationStream>,
    pub(super) last_used: Instant,
    serial: u64,
}

impl State {
    pub(super) fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    /// How long the session has been idle. `None` while it has a request in progress or an open stream.
    fn idle_for(&self) -> Option<Duration> {
        let is_busy = !self.requests.is_empty() || self.notifications.as_ref().is_some_and(NotificationStream::is_open);
        (!is_busy).then(|| self.last_used.elapsed())
    }
}

impl Session {
    fn new(id: String, identity: ClientIdentity, subscription_memory: Option<Share>, revision: Revision) -> Arc<Self> {
        let state = State {
            revision,
            capabilities: ClientCapabilities::default(),
            apps: None,
            level: LogLevel::Info,
            requests: HashMap::new(),
            questions: HashMap::new(),
            subscriptions: HashMap::new(),
            notifications: None,
            last_used: Instant::now(),
            serial: 0,
        };
        Arc::new(Self { id, identity, subscription_memory, state: Mutex::new(state) })
    }

    /// A session for a single HTTP request that has no session id. It is not stored, and its client cannot be asked for
    /// input.
    pub(super) fn transient(revision: Revision) -> Arc<Self> {
        Self::new(String::new(), ClientIdentity::default(), None, revision)
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    fn end(&self) {
        let mut state = self.state();
        state.requests.clear();
        state.questions.clear();
        state.subscriptions.clear();
        state.notifications = None;
    }
}

pub(super) struct Sessions {
    table: Mutex<Table>,
    subscription_memory: Arc<Budget>,
}

impl Default for Sessions {
    fn default() -> Self {
        Self { table: Mutex::default(), subscription_memory: Budget::new(MAX_SUBSCRIPTION_BYTES) }
    }
}

#[derive(Default)]
struct Table {
    by_id: HashMap<String, Arc<Session>>,
    swept_at: Option<Instant>,
}

impl Sessions {
    pub(super) fn count(&self) -> usize {
        self.table.lock().by_id.len()
    }

    pub(super) fn begin(&self, id: String, identity: ClientIdentity) -> Arc<Session> {
        let memory = self.subscription_memory.share(&identity.group).of_user(&identity.user);
        let session = Session::new(id, identity, Some(memory), Revision::LAST_LEGACY);
        let mut table = self.table.lock();
        table.evict(MAX_SESSIONS);
        table.by_id.insert(session.id.clone(), session.clone());
        session
    }

    /// Looks up a session of `identity` that has not expired, and marks it as used.
    pub(super) fn find(&self, id: &str, identity: &ClientIdentity) -> Result<Arc<Session>, Reply> {
        let session = self.table.lock().by_id.get(id).filter(|session| session.identity == *identity).cloned();
        let ended = || Reply::invalid(StatusCode::NOT_FOUND, "the session has ended; send `initialize` again");
        let session = session.ok_or_else(ended)?;

        let mut state = session.state();
        if state.idle_for().is_some_and(|idle| idle >= IDLE_TIME) {
            return Err(ended());
        }

        state.last_used = Instant::now();
        drop(state);
        Ok(session)
    }

    pub(super) fn end(&self, session: &Session) {
        self.table.lock().by_id.remove(&session.id);
        session.end();
    }

    pub(super) fn end_all(&self) {
        self.table.lock().by_id.drain().for_each(|(_, session)| session.end());
    }
}

impl Table {
    /// Removes expired sessions. If the table still has `most` or more, evicts some of the largest group: idle
    /// ones before busy ones, those of the largest user first, and among equals the longest idle.
    ///
    /// Most clients never end their sessions, so a full table is no reason to refuse a new one.
    fn evict(&mut self, most: usize) {
        if self.swept_at.is_none_or(|at| at.elapsed() > SWEEP_INTERVAL) {
            self.swept_at = Some(Instant::now());
            self.by_id.retain(|_, session| session.state().idle_for().is_none_or(|idle| idle < IDLE_TIME));
        }

        if self.by_id.len() < most {
            return;
        }

        let mut groups = HashMap::<&str, Vec<_>>::new();
        for session in self.by_id.values() {
            groups.entry(&session.identity.group).or_default().push((session.state().idle_for(), session.clone()));
        }

        let mut largest = groups.into_values().max_by_key(Vec::len).unwrap_or_default();
        let mut by_user = HashMap::<String, usize>::new();
        for (_, session) in &largest {
            *by_user.entry(session.identity.user.clone()).or_default() += 1;
        }
        largest.sort_by_cached_key(|(idle, session)| Reverse((idle.is_some(), by_user[&session.identity.user], *idle)));
        // Evict a tenth of the group at once, so that this scan of all sessions is rare.
        for (_, session) in &largest[..largest.len().div_ceil(10)] {
            self.by_id.remove(&session.id);
            session.end();
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    fn of(group: &str) -> ClientIdentity {
        ClientIdentity::new(group.into(), String::new())
    }

    #[tokio::test(start_paused = true)]
    async fn the_largest_group_makes_room_with_its_longest_idle_session() {
        let sessions = Sessions::default();
        for (id, group) in [("oldest", "small"), ("old", "large"), ("new", "large")] {
            sessions.begin(id.into(), of(group));
            advance(Duration::from_secs(1)).await;
        }
        sessions.table.lock().evict(3);
        let mut left: Vec<_> = sessions.table.lock().by_id.keys().cloned().collect();
        left.sort();
        assert_eq!(left, ["new", "oldest"]);
    }

    #[tokio::test(start_paused = true)]
    async fn within_a_group_the_largest_user_makes_room() {
        let sessions = Sessions::default();
        for (id, user) in [("oldest", "quiet"), ("old", "greedy"), ("new", "greedy")] {
            sessions.begin(id.into(), of("tenant").of_user(user.into()));
            advance(Duration::from_secs(1)).await;
        }
        sessions.table.lock().evict(3);
        assert!(!sessions.table.lock().by_id.contains_key("old") && sessions.count() == 2);
    }

    #[tokio::test(start_paused = true)]
    async fn a_session_ends_after_a_day_without_use() {
        let sessions = Sessions::default();
        sessions.begin("s".into(), of(""));
        for (pause, is_found) in [(IDLE_TIME / 2, true), (IDLE_TIME * 3 / 4, true), (IDLE_TIME, false)] {
            advance(pause).await;
            assert_eq!(sessions.find("s", &of("")).is_ok(), is_found);
        }
        sessions.begin("another".into(), of(""));
        assert_eq!(sessions.count(), 1);
    }
}
