//! One session: a connection that is made when needed, and made again when it is lost.

use std::{
    ops::Deref,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use chrono::{DateTime, Utc};
use tokio::{
    sync::{broadcast, watch},
    time::{Instant, timeout},
};
use tokio_util::sync::CancellationToken;
use toolway_mcp::{Client, ErrorKind, Notice, StderrTail, Transport};

use super::{Session, pool::Key, transport_name};
use crate::{
    Code, Error, Gateway, Name, Result,
    access::Permit,
    catalog::Generations,
    names,
    servers::{
        LiveServer,
        endpoint::{self, Target},
    },
    tenants::Snapshot,
};

const MAX_IN_FLIGHT: usize = 4096;
const NOTICE_CAPACITY: usize = 64;
const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(10);

static NEXT_SERIAL: AtomicU64 = AtomicU64::new(0);

pub(crate) struct LiveSession {
    pub(super) id: String,
    pub(super) key: Key,
    pub(super) tenant_name: Name,
    egress_allow: Vec<String>,
    pub(crate) server: Arc<LiveServer>,
    pub(crate) stderr: StderrTail,
    /// A listener that falls behind loses the oldest.
    pub(crate) notices: broadcast::Sender<Notice>,
    pub(crate) generations: Arc<Generations>,
    /// Fires when the session takes no new users.
    pub(crate) retired: CancellationToken,
    closing: CancellationToken,
    created_at: DateTime<Utc>,
    state: watch::Sender<State>,
    failures: AtomicUsize,
    in_flight: AtomicUsize,
    last_used: Mutex<Instant>,
}

#[derive(Clone)]
enum State {
    Unconnected,
    Connecting,
    Open(Arc<Connection>),
    /// Until when the next attempt is put off.
    Failed(Fault, Instant),
}

pub(crate) struct Connection {
    pub(crate) client: Client,
    /// Unique on this node.
    pub(crate) serial: u64,
    has_carried_calls: AtomicBool,
}

/// A failure, with its cause where that lies with the server.
#[derive(Clone)]
pub(crate) struct Fault {
    pub(crate) error: Error,
    pub(crate) cause: Option<toolway_mcp::Error>,
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self { error, cause: None }
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        fault.error
    }
}

fn closed_meanwhile() -> Fault {
    Error::new(Code::UpstreamUnavailable, "the server was changed or disconnected meanwhile; try again").into()
}

impl LiveSession {
    pub(super) fn new(key: Key, permit: &Permit, closing: CancellationToken) -> Self {
        let tenant = &permit.caller().tenant;
        Self {
            id: names::new_id("ses"),
            key,
            tenant_name: tenant.name.clone(),
            egress_allow: tenant.settings.egress_allow.clone(),
            server: permit.server().clone(),
            stderr: StderrTail::default(),
            notices: broadcast::Sender::new(NOTICE_CAPACITY),
            generations: Arc::default(),
            retired: closing.child_token(),
            closing,
            created_at: Utc::now(),
            state: watch::Sender::new(State::Unconnected),
            failures: AtomicUsize::new(0),
            in_flight: AtomicUsize::new(0),
            last_used: Mutex::new(Instant::now()),
        }
    }

    fn last_used(&self) -> MutexGuard<'_, Instant> {
        self.last_used.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `None` while it is in use.
    pub(super) fn idle_for(&self) -> Option<Duration> {
        (self.in_flight.load(SeqCst) == 0).then(|| self.last_used().elapsed())
    }

    pub(super) fn is_current(&self, tenant: Option<&Snapshot>) -> bool {
        tenant.is_some_and(|tenant| {
            let revision = tenant.servers.get(&self.key.server).map(|server| server.revision);
            revision == Some(self.key.revision)
                && !tenant.settings.disabled
                && tenant.settings.egress_allow == self.egress_allow
        })
    }

    pub(super) fn close(&self) {
        self.closing.cancel();
    }

    /// Closes once the requests under way have finished.
    pub(super) fn retire(&self) {
        self.retired.cancel();
        if self.in_flight.load(SeqCst) == 0 || self.open_connection().is_none() {
            self.close();
        }
    }

    pub(crate) fn open_connection(&self) -> Option<Arc<Connection>> {
        match &*self.state.borrow() {
            State::Open(connection) if !connection.client.is_closed() => Some(connection.clone()),
            _ => None,
        }
    }

    /// Lets the next caller try again without waiting.
    pub(crate) fn forget_failure(&self) {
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
            status: if dialect.is_some() { "open" } else { "connecting" },
            transport: dialect.map(|dialect| transport_name(dialect.transport)),
            protocol_version: dialect.map(|dialect| dialect.revision.as_str()),
            created_at: self.created_at,
            age_seconds: (Utc::now() - self.created_at).num_seconds().max(0).unsigned_abs(),
            idle_seconds: self.idle_for().unwrap_or_default().as_secs(),
            in_flight: self.in_flight.load(SeqCst),
        })
    }

    /// Makes one connection and sees it to its end. It is a task of its own, so that it outlasts an impatient caller.
    async fn run_connection(self: Arc<Self>, gateway: Arc<Gateway>) {
        let connected = self.closing.run_until_cancelled(self.dial(&gateway)).await;
        let (client, _target) = match connected.unwrap_or_else(|| Err(closed_meanwhile())) {
            Ok(connected) => connected,
            Err(fault) => {
                let backoff = FIRST_BACKOFF * (1 << self.failures.fetch_add(1, SeqCst).min(8));
                self.state.send_replace(State::Failed(fault, Instant::now() + backoff.min(MAX_BACKOFF)));
                return;
            }
        };
        self.failures.store(0, SeqCst);
        gateway.sessions.dialects.insert(self.key.revision, client.info().dialect);
        let serial = NEXT_SERIAL.fetch_add(1, SeqCst);
        let connection = Connection { client: client.clone(), serial, has_carried_calls: AtomicBool::new(false) };
        self.state.send_replace(State::Open(Arc::new(connection)));
        self.closing.run_until_cancelled(client.closed()).await;
        client.close().await;
        gateway.catalogs.forget(serial).await;
    }

    async fn dial(&self, gateway: &Gateway) -> Result<(Client, Target), Fault> {
        // The caller may have read its tenant just before a change, and made this session just after its clean-up.
        let tenant = gateway.snapshot(&self.tenant_name).await?;
        let Some(tenant) = tenant.filter(|tenant| self.is_current(Some(tenant))) else {
            gateway.sessions.remove(|other| other.id == self.id);
            return Err(closed_meanwhile());
        };
        let mut target = endpoint::target(&self.server.settings, &tenant, &gateway.config)?;
        let (notices, generations) = (self.notices.clone(), self.generations.clone());
        target.options.last_dialect = gateway.sessions.dialects.get(&self.key.revision);
        target.options.stderr = self.stderr.clone();
        target.options.on_notice = Some(Arc::new(move |notice| {
            generations.notice(&notice.method);
            let _ = notices.send(notice);
        }));
        let client = Client::connect(&target.endpoint, &target.options).await.map_err(|cause| self.fault(cause))?;
        Ok((client, target))
    }

    fn fault(&self, cause: toolway_mcp::Error) -> Fault {
        Fault { error: self.server.failure(&cause), cause: Some(cause) }
    }
}

/// A session that is in use.
pub(crate) struct Hold {
    gateway: Arc<Gateway>,
    session: Arc<LiveSession>,
}

impl Hold {
    pub(super) fn new(gateway: &Arc<Gateway>, session: &Arc<LiveSession>) -> Result<Self> {
        let others = session.in_flight.fetch_add(1, SeqCst);
        let hold = Self { gateway: gateway.clone(), session: session.clone() };
        if others >= MAX_IN_FLIGHT {
            return Err(Error::new(Code::Overloaded, format!("this session is carrying {MAX_IN_FLIGHT} requests")));
        }
        Ok(hold)
    }

    /// The connection, which is made first if there is none. The wait for it ends with the server's timeout.
    pub(crate) async fn connect(&self) -> Result<Arc<Connection>, Fault> {
        match self.open_connection() {
            Some(connection) => Ok(connection),
            None => Box::pin(self.await_connection()).await,
        }
    }

    async fn await_connection(&self) -> Result<Arc<Connection>, Fault> {
        let is_first = self.state.send_if_modified(|state| {
            let is_due = match state {
                State::Unconnected => true,
                State::Connecting => false,
                State::Open(connection) => connection.client.is_closed(),
                State::Failed(_, until) => *until <= Instant::now(),
            };
            if is_due {
                *state = State::Connecting;
            }
            is_due
        });
        if is_first {
            self.gateway.sessions.connections.spawn(self.session.clone().run_connection(self.gateway.clone()));
        }
        let (mut state, limit) = (self.state.subscribe(), self.server.settings.timeout());
        let settled = timeout(limit, state.wait_for(|state| !matches!(state, State::Connecting))).await;
        match settled.ok().and_then(Result::ok).as_deref() {
            Some(State::Open(connection)) => Ok(connection.clone()),
            Some(State::Failed(fault, _)) => Err(fault.clone()),
            _ => {
                let detail = format!("server `{}`: it did not finish connecting within {limit:?}", self.server.name);
                Err(Error::new(Code::Timeout, detail).into())
            }
        }
    }

    /// Runs a request that changes nothing, and so is made once more if the connection was lost.
    pub(crate) async fn read<T, F>(&self, request: impl Fn(Arc<Connection>) -> F) -> Result<T, Fault>
    where
        F: Future<Output = Result<T, toolway_mcp::Error>>,
    {
        use ErrorKind::{Closed, Network, SessionLost};
        match request(self.connect().await?).await {
            Err(error)
                if matches!(error.kind(), SessionLost | Closed(_) | Network(toolway_egress::Error::Interrupted(_))) =>
            {
                request(self.connect().await?).await
            }
            first => first,
        }
        .map_err(|cause| self.fault(cause))
    }

    /// Notes that a tool call is going out on `connection`. `true` means that it is the first, and that the state
    /// which earlier calls left at the server was lost with their connection.
    pub(crate) fn note_call(&self, connection: &Connection) -> bool {
        let dialect = connection.client.info().dialect;
        let is_stateless = dialect.revision.is_modern() && dialect.transport == Transport::StreamableHttp;
        if is_stateless || connection.has_carried_calls.swap(true, SeqCst) {
            return false;
        }
        !self.gateway.sessions.with_state.entry(Key { revision: 0, ..self.key.clone() }).or_insert(()).is_fresh()
    }
}

impl Deref for Hold {
    type Target = LiveSession;

    fn deref(&self) -> &LiveSession {
        &self.session
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        *self.last_used() = Instant::now();
        if self.in_flight.fetch_sub(1, SeqCst) == 1 && self.retired.is_cancelled() {
            self.close();
        }
    }
}
