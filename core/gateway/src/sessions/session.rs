//! One session: what outlasts its connections, and when it ends.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use chrono::{DateTime, Utc};
use parking_lot::{Mutex, MutexGuard};
use tokio::{
    sync::{OnceCell, broadcast, watch},
    time::Instant,
};
use tokio_util::sync::CancellationToken;
use toolway_mcp::{Notice, StderrTail};

use super::{Connection, Declined, Fault, Session, backoff::Backoff, key::Key, transport_name};
use crate::{
    Name,
    access::Permit,
    catalog::Generations,
    credentials::{Replacement, Supply},
    names,
    servers::{LiveServer, Scrubber},
    tenants::Snapshot,
};

const NOTICE_CAPACITY: usize = 64;

pub(crate) struct LiveSession {
    pub(super) id: String,
    pub(super) key: Key,
    pub(crate) tenant_name: Name,
    egress_allow: Vec<String>,
    pub(crate) server: Arc<LiveServer>,
    pub(crate) stderr: StderrTail,
    pub(crate) scrubber: Scrubber,
    /// How often a credential of its server has been replaced, and the ones that it has last connected with.
    supply: Mutex<(u64, Option<Arc<Supply>>)>,
    /// A listener that falls behind loses the oldest.
    pub(crate) notices: broadcast::Sender<Notice>,
    pub(crate) generations: Arc<Generations>,
    /// Fires when the session takes no new users.
    pub(crate) retired: CancellationToken,
    pub(super) closing: CancellationToken,
    created_at: DateTime<Utc>,
    pub(super) state: watch::Sender<State>,
    pub(super) failures: AtomicUsize,
    /// For a server that cannot be reached, which holds for all of its tenant's sessions.
    pub(super) reachability: Arc<Backoff>,
    /// For one that turns this session's requests away.
    pub(super) willingness: Backoff,
    /// In a cluster: why this node is not its owner, once it has tried to be.
    pub(super) claim: OnceCell<Option<Declined>>,
    /// Whether `placements` may name it.
    pub(super) has_row: AtomicBool,
    pub(super) is_stateless: AtomicBool,
    pub(super) in_flight: AtomicUsize,
    last_used: Mutex<Instant>,
}

#[derive(Clone)]
pub(super) enum State {
    Unconnected,
    Connecting,
    Open(Arc<Connection>),
    /// Until when the next attempt is put off.
    Failed(Fault, Instant),
}

impl LiveSession {
    pub(super) fn new(key: Key, permit: &Permit, reachability: Arc<Backoff>, closing: CancellationToken) -> Self {
        let tenant = &permit.caller().tenant;
        Self {
            id: names::new_id("ses"),
            key,
            tenant_name: tenant.name.clone(),
            egress_allow: tenant.settings.egress_allow.clone(),
            server: permit.server().clone(),
            stderr: StderrTail::default(),
            scrubber: permit.server().settings.scrubber(),
            supply: Mutex::default(),
            notices: broadcast::Sender::new(NOTICE_CAPACITY),
            generations: Arc::default(),
            retired: closing.child_token(),
            closing,
            created_at: Utc::now(),
            state: watch::Sender::new(State::Unconnected),
            failures: AtomicUsize::new(0),
            reachability,
            willingness: Backoff::default(),
            claim: OnceCell::new(),
            has_row: AtomicBool::new(false),
            is_stateless: AtomicBool::new(false),
            in_flight: AtomicUsize::new(0),
            last_used: Mutex::new(Instant::now()),
        }
    }

    pub(crate) fn user(&self) -> Option<&str> {
        self.key.user.as_deref()
    }

    /// Whether its server has been told of the MCP Apps extension.
    pub(crate) fn has_apps(&self) -> bool {
        self.key.apps.is_some()
    }

    pub(super) fn is_owned(&self) -> bool {
        matches!(self.claim.get(), Some(None))
    }

    /// Whether a node of a cluster may use it without asking anyone.
    pub(super) fn is_usable(&self) -> bool {
        self.is_owned() || self.is_stateless.load(SeqCst)
    }

    pub(super) fn supply(&self) -> MutexGuard<'_, (u64, Option<Arc<Supply>>)> {
        self.supply.lock()
    }

    /// Whether it has connected, or failed to, with another credential. One that is reading its own reads it again.
    pub(super) fn is_outdated_by(&self, replacement: &Replacement) -> bool {
        let (replacements, supply) = &mut *self.supply();
        *replacements += 1;
        supply.as_ref().is_some_and(|supply| supply.is_outdated_by(replacement))
    }

    pub(super) fn last_used(&self) -> MutexGuard<'_, Instant> {
        self.last_used.lock()
    }

    /// `None` while it is in use.
    pub(super) fn idle_for(&self) -> Option<Duration> {
        (self.in_flight.load(SeqCst) == 0).then(|| self.last_used().elapsed())
    }

    pub(super) fn is_current(&self, tenant: Option<&Snapshot>) -> bool {
        tenant.is_some_and(|tenant| {
            let revision = tenant.servers.get(&self.key.server).map(|server| server.session_revision);
            revision == Some(self.key.revision)
                && !tenant.settings.disabled
                && tenant.settings.egress_allow == self.egress_allow
        })
    }

    pub(super) fn close(&self) {
        self.closing.cancel();
    }

    /// Closes once the requests under way have finished.
    pub(super) fn finish(&self) {
        self.retired.cancel();
        if self.in_flight.load(SeqCst) == 0 {
            self.close();
        }
    }

    /// For an outdated one, which must make no new connection.
    pub(super) fn retire(&self) {
        if self.open_connection().is_some() { self.finish() } else { self.close() }
    }

    pub(crate) fn open_connection(&self) -> Option<Arc<Connection>> {
        match &*self.state.borrow() {
            State::Open(connection) if !connection.client.is_closed() => Some(connection.clone()),
            _ => None,
        }
    }

    /// Lets the next caller try again without waiting.
    pub(crate) fn forget_failure(&self) {
        self.reachability.reset();
        self.willingness.reset();
        self.state.send_if_modified(|state| {
            if let State::Failed(_, until) = state {
                *until = Instant::now();
            }
            false
        });
    }

    pub(super) fn shown(&self, worker: &str) -> Option<Session> {
        let dialect = self.open_connection().map(|connection| connection.client.info().dialect);
        (dialect.is_some() || matches!(*self.state.borrow(), State::Connecting)).then(|| Session {
            id: self.id.clone(),
            server: self.key.server.to_string(),
            user: self.key.user.as_deref().map(str::to_owned),
            session: self.key.conversation.as_deref().map(str::to_owned),
            worker: worker.to_owned(),
            status: String::from(if dialect.is_some() { "open" } else { "connecting" }),
            transport: dialect.map(|dialect| transport_name(dialect.transport)),
            protocol_version: dialect.map(|dialect| dialect.revision.as_str().to_owned()),
            created_at: self.created_at,
            age_seconds: (Utc::now() - self.created_at).num_seconds().max(0).unsigned_abs(),
            idle_seconds: self.idle_for().unwrap_or_default().as_secs(),
            in_flight: self.in_flight.load(SeqCst),
        })
    }
}
