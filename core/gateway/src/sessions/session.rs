//! One session: the state that outlasts its connections, and the ways in which it ends.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use chrono::{DateTime, Utc};
use parking_lot::Mutex;
use tokio::{
    sync::{OnceCell, broadcast, watch},
    time::Instant,
};
use tokio_util::sync::CancellationToken;
use toolway_egress::Evictable;
use toolway_mcp::{Notice, StderrTail};

use super::{
    Connection, SessionError,
    circuit_breaker::{CircuitBreaker, StatusBreakers},
    key::SessionKey,
    list_versions::ListVersions,
};
use crate::{
    access::Permit,
    base::{Name, SessionId, TenantId},
    cluster::CredentialChange,
    credentials::ConnectionCredentials,
    health::Tracker,
    masking::Scrubber,
    rpc::Declined,
    settings::StoredServer,
    tenants::TenantSnapshot,
};

const NOTICE_CAPACITY: usize = 64;
/// How soon a session that is overdue, but still in use, is looked at again.
const BUSY_CHECK_INTERVAL: Duration = Duration::from_millis(400);

pub(crate) struct LiveSession {
    pub(crate) id: SessionId,
    pub(super) key: SessionKey,
    /// See [`SessionKey::holder`].
    pub(super) holder: Option<Arc<str>>,
    pub(crate) tenant_name: Name,
    /// The tenant's allowlist when the session was created. A change to it makes the session outdated.
    egress_allow: Vec<String>,
    pub(crate) server: Arc<StoredServer>,
    pub(crate) stderr: StderrTail,
    pub(crate) scrubber: Scrubber,
    pub(super) credentials: Mutex<CredentialState>,
    /// The server's notifications. A listener that falls behind loses the oldest.
    pub(crate) notices: broadcast::Sender<Notice>,
    pub(crate) list_versions: Arc<ListVersions>,
    /// Cancelled when the session takes no new requests.
    pub(crate) retired: CancellationToken,
    /// Cancelled to end the connection. That cancels `retired` too.
    pub(super) closing: CancellationToken,
    pub(super) created_at: DateTime<Utc>,
    pub(super) state: watch::Sender<ConnectionState>,
    /// Consecutive failed attempts to connect.
    pub(super) connect_failures: AtomicU32,
    /// Opens when the server cannot be reached. All of the tenant's sessions with that server share it.
    pub(super) network_breaker: Arc<CircuitBreaker>,
    /// They open when the server answers this session's requests with an HTTP status that says it is unavailable.
    pub(super) status_breakers: StatusBreakers,
    pub(crate) health: Arc<Tracker>,
    /// In a cluster: the outcome of this node's one attempt to become the session's owner.
    pub(super) ownership: OnceCell<Result<(), Declined>>,
    /// Whether a row of `placements` may name this session.
    pub(super) has_placement: AtomicBool,
    pub(super) is_stateless: AtomicBool,
    /// For an OpenAPI service: the serial number of the last description whose tools the session has listed.
    pub(crate) description_seen: AtomicU64,
    /// The number of guards that exist for it.
    pub(super) in_flight: Arc<AtomicUsize>,
    /// How many of those guards only listen.
    pub(super) listeners: AtomicUsize,
    pub(super) last_used: Mutex<Instant>,
}

#[derive(Default)]
pub(super) struct CredentialState {
    /// How often a credential of the session's server has been replaced or deleted.
    pub(super) changes: u64,
    /// The credentials of the latest attempt to connect. `None` while they are being loaded.
    pub(super) in_use: Option<Arc<ConnectionCredentials>>,
}

#[derive(Clone)]
pub(super) enum ConnectionState {
    Unconnected,
    Connecting,
    Open(Arc<Connection>),
    /// Until `retry_at`, requests get this error without a new attempt to connect.
    Failed {
        error: SessionError,
        retry_at: Instant,
    },
}

impl LiveSession {
    pub(super) fn new(
        key: SessionKey,
        permit: &Permit,
        network_breaker: Arc<CircuitBreaker>,
        health: Arc<Tracker>,
        closing: CancellationToken,
    ) -> Self {
        let tenant = &permit.caller().tenant;
        Self {
            id: SessionId::generate(),
            holder: key.holder(permit.caller()),
            is_stateless: AtomicBool::new(key.is_openapi),
            key,
            tenant_name: tenant.name.clone(),
            egress_allow: tenant.settings.egress_allow.clone(),
            server: permit.server().clone(),
            stderr: StderrTail::default(),
            scrubber: permit.server().settings.scrubber(),
            credentials: Mutex::default(),
            notices: broadcast::Sender::new(NOTICE_CAPACITY),
            list_versions: Arc::default(),
            retired: closing.child_token(),
            closing,
            created_at: Utc::now(),
            state: watch::Sender::new(ConnectionState::Unconnected),
            connect_failures: AtomicU32::new(0),
            network_breaker,
            status_breakers: StatusBreakers::default(),
            health,
            ownership: OnceCell::new(),
            has_placement: AtomicBool::new(false),
            description_seen: AtomicU64::new(u64::MAX),
            in_flight: Arc::default(),
            listeners: AtomicUsize::new(0),
            last_used: Mutex::new(Instant::now()),
        }
    }

    pub(crate) fn tenant_id(&self) -> &TenantId {
        &self.key.tenant
    }

    /// The session's end user, unless the tenant's users share it.
    pub(crate) fn user(&self) -> Option<&str> {
        self.key.user.as_deref()
    }

    /// Whether the session declares the MCP Apps extension to its server.
    pub(crate) fn has_apps(&self) -> bool {
        self.key.apps.is_some()
    }

    /// Whether this node has claimed the session in `placements`.
    pub(super) fn is_owned(&self) -> bool {
        matches!(self.ownership.get(), Some(Ok(())))
    }

    /// Whether a node of a cluster may use the session without claiming it first.
    pub(super) fn is_usable(&self) -> bool {
        self.is_owned() || self.is_stateless.load(SeqCst)
    }

    /// Counts a change to a credential of the session's server, and returns whether the session has connected, or
    /// failed to, with the old credential. A session that is loading its credentials sees the count and loads again.
    pub(super) fn note_credential_change(&self, change: &CredentialChange) -> bool {
        let mut credentials = self.credentials.lock();
        credentials.changes += 1;
        credentials.in_use.as_ref().is_some_and(|in_use| in_use.is_outdated_by(change))
    }

    /// The time since the session was last used, or `None` while it is in use.
    pub(super) fn idle_for(&self) -> Option<Duration> {
        (self.in_flight.load(SeqCst) == 0).then(|| self.last_used.lock().elapsed())
    }

    /// The earliest time at which the session can have been unused for its server's idle time.
    pub(super) fn idle_at(&self) -> Instant {
        let idle_time = self.server.settings.idle_time();
        // Read first, because a guard notes the time of its use before it stops counting.
        let is_in_use = self.in_flight.load(SeqCst) > 0;
        let at = *self.last_used.lock() + idle_time;
        // Background work does not restart the idle time, so the session may be overdue as soon as that ends.
        if is_in_use { at.max(Instant::now() + BUSY_CHECK_INTERVAL) } else { at }
    }

    /// Whether the session may be closed to make room for another, given what may be taken from its holder.
    pub(super) fn is_evictable(&self, evictable: Evictable) -> bool {
        let in_flight = self.in_flight.load(SeqCst);
        match evictable {
            Evictable::Nothing => false,
            Evictable::Idle => in_flight == 0,
            Evictable::IdleOrListening => in_flight == 0 || in_flight == self.listeners.load(SeqCst),
        }
    }

    /// Whether the settings that the session was created with are still those of its tenant and server.
    pub(super) fn is_current(&self, tenant: &TenantSnapshot) -> bool {
        let revision = tenant.servers.get(&self.key.server).map(|server| server.session_revision);
        revision == Some(self.key.revision)
            && !tenant.settings.disabled
            && tenant.settings.egress_allow == self.egress_allow
    }

    /// Closes the session at once, which fails its requests in flight.
    pub(super) fn close(&self) {
        self.closing.cancel();
    }

    /// Closes the session once its requests in flight have finished.
    pub(super) fn close_when_idle(&self) {
        self.retired.cancel();
        if self.in_flight.load(SeqCst) == 0 {
            self.close();
        }
    }

    /// Ends an outdated session. Requests on an open connection may finish, but it must make no new connection.
    pub(super) fn retire(&self) {
        if self.open_connection().is_some() { self.close_when_idle() } else { self.close() }
    }

    pub(crate) fn open_connection(&self) -> Option<Arc<Connection>> {
        match &*self.state.borrow() {
            ConnectionState::Open(connection) if !connection.is_closed() => Some(connection.clone()),
            _ => None,
        }
    }

    /// Closes the circuit breakers and ends the back-off, so that the next request is tried without waiting.
    pub(crate) fn forget_failures(&self) {
        self.network_breaker.reset();
        self.status_breakers.reset_all();
        self.health.forget_failed_calls();
        self.state.send_if_modified(|state| {
            if let ConnectionState::Failed { retry_at, .. } = state {
                *retry_at = Instant::now();
            }
            false
        });
    }
}
