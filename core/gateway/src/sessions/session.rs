//! One session: a connection that is made when needed, and made again when it is lost.

use std::{
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use chrono::{DateTime, Utc};
use tokio::{
    sync::{OnceCell, broadcast, watch},
    task::JoinHandle,
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;
use toolway_mcp::{Client, ErrorKind, Notice, StderrTail, Transport};

use super::{Declined, Hold, Session, backoff::Backoff, pool::Key, transport_name};
use crate::{
    Code, Error, Gateway, Name, Result,
    access::Permit,
    catalog::{Age, Generations},
    credentials::{Account, Replacement, Supply},
    names,
    servers::{LiveServer, Scrubber, endpoint::Target},
    tenants::Snapshot,
};

const NOTICE_CAPACITY: usize = 64;
const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(10);
/// A server that keeps changing its tools is listed no more often than this, unless a caller asks.
const RELIST_PAUSE: Duration = Duration::from_secs(1);

static NEXT_SERIAL: AtomicU64 = AtomicU64::new(0);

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
    closing: CancellationToken,
    created_at: DateTime<Utc>,
    pub(super) state: watch::Sender<State>,
    failures: AtomicUsize,
    /// For a server that cannot be reached, which holds for all of its tenant's sessions.
    pub(super) reachability: Arc<Backoff>,
    /// For one that turns this session's requests away.
    pub(super) willingness: Backoff,
    /// In a cluster: why this node is not its owner, once it has tried to be.
    pub(super) claim: OnceCell<Option<Declined>>,
    /// Whether `placements` may name it.
    pub(super) has_row: AtomicBool,
    is_stateless: AtomicBool,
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

pub(crate) struct Connection {
    pub(crate) client: Client,
    /// Unique on this node.
    pub(crate) serial: u64,
    pub(super) has_carried_calls: AtomicBool,
}

impl Connection {
    pub(super) fn is_stateless(&self) -> bool {
        let dialect = self.client.info().dialect;
        dialect.revision.is_modern() && dialect.transport == Transport::StreamableHttp
    }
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

    pub(super) fn is_owned(&self) -> bool {
        matches!(self.claim.get(), Some(None))
    }

    /// Whether a node of a cluster may use it without asking anyone.
    pub(super) fn is_usable(&self) -> bool {
        self.is_owned() || self.is_stateless.load(SeqCst)
    }

    fn supply(&self) -> MutexGuard<'_, (u64, Option<Arc<Supply>>)> {
        self.supply.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether it has connected, or failed to, with another credential. One that is reading its own reads it again.
    pub(super) fn is_outdated_by(&self, replacement: &Replacement) -> bool {
        let (replacements, supply) = &mut *self.supply();
        *replacements += 1;
        supply.as_ref().is_some_and(|supply| supply.is_outdated_by(replacement))
    }

    async fn read_supply(&self, account: Account) -> Result<Arc<Supply>> {
        loop {
            let before = {
                let (replacements, supply) = &mut *self.supply();
                *supply = None;
                *replacements
            };
            let read = account.clone().supply().await?;
            let (replacements, supply) = &mut *self.supply();
            if *replacements == before {
                return Ok(supply.insert(Arc::new(read)).clone());
            }
        }
    }

    pub(super) fn last_used(&self) -> MutexGuard<'_, Instant> {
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

    /// Makes one connection and sees it to its end. It is a task of its own, so that it outlasts an impatient caller.
    pub(super) async fn run_connection(self: Arc<Self>, gateway: Arc<Gateway>) {
        if let Err(error) = self.reachability.admit() {
            return drop(self.state.send_replace(State::Failed(error.into(), Instant::now())));
        }
        // Boxed, or the task would keep the room for it for as long as the connection lasts.
        let connected = Box::pin(self.closing.run_until_cancelled(self.dial(&gateway))).await;
        let (client, _target) = match connected.unwrap_or_else(|| Err(closed_meanwhile())) {
            Ok(connected) => connected,
            // The credential may come at any moment, by way of another node.
            Err(fault) if fault.cause.is_none() && fault.error.need.is_some() => {
                return drop(self.state.send_replace(State::Failed(fault, Instant::now())));
            }
            Err(fault) => {
                let backoff = FIRST_BACKOFF * (1 << self.failures.fetch_add(1, SeqCst).min(8));
                self.state.send_replace(State::Failed(fault, Instant::now() + backoff.min(MAX_BACKOFF)));
                return;
            }
        };
        self.failures.store(0, SeqCst);
        self.reachability.reset();
        gateway.sessions.dialects.insert(self.key.revision, client.info().dialect);
        let serial = NEXT_SERIAL.fetch_add(1, SeqCst);
        let connection = Connection { client: client.clone(), serial, has_carried_calls: AtomicBool::new(false) };
        self.is_stateless.store(connection.is_stateless(), SeqCst);
        gateway.sessions.note_stateless(self.key.revision, connection.is_stateless());
        self.state.send_replace(State::Open(Arc::new(connection)));
        tokio::select! {
            () = self.closing.cancelled() => {}
            () = client.closed() => {}
            () = self.relist_when_told(&gateway) => {}
        }
        Box::pin(async {
            client.close().await;
            gateway.catalogs.forget(serial).await;
        })
        .await;
    }

    /// Lists the tools whenever the server says that they have changed, if a webhook is to hear of that.
    async fn relist_when_told(self: &Arc<Self>, gateway: &Arc<Gateway>) {
        loop {
            self.generations.tools_changed.notified().await;
            sleep(RELIST_PAUSE).await;
            let _ = self.clone().relist(gateway.clone()).await;
        }
    }

    /// A task, since others may be waiting for the same list when the connection ends.
    fn relist(self: Arc<Self>, gateway: Arc<Gateway>) -> JoinHandle<Option<()>> {
        tokio::spawn(async move {
            gateway.snapshot(&self.tenant_name).await.ok()?.filter(|tenant| tenant.watches_tools)?;
            let mut hold = Hold::new(&gateway, &self, None).ok()?;
            hold.is_use = false;
            gateway.catalogs.tools(&hold, Age::Any).await.ok().map(drop)
        })
    }

    async fn dial(&self, gateway: &Arc<Gateway>) -> Result<(Client, Target), Fault> {
        // The caller may have read its tenant just before a change, and made this session just after its clean-up.
        let tenant = gateway.snapshot(&self.tenant_name).await?;
        let Some(tenant) = tenant.filter(|tenant| self.is_current(Some(tenant))) else {
            gateway.sessions.remove_one(self);
            return Err(closed_meanwhile());
        };
        let supply = self.read_supply(Account::new(gateway, &tenant, &self.server, self.user())).await?;
        let mut target = supply.target(&self.scrubber)?;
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

    /// Words a failure, and backs off if it is one of those that come in rows.
    pub(super) fn fault(&self, cause: toolway_mcp::Error) -> Fault {
        let refused = cause.challenge().filter(|challenge| !challenge.lacks_scope).and(self.supply().1.clone());
        let refused = refused.and_then(|supply| supply.refused(&self.scrubber.scrub(&cause.to_string())));
        let error = refused.unwrap_or_else(|| self.server.failure(&cause, &self.scrubber));
        match cause.kind() {
            _ if error.code != Code::UpstreamUnavailable => {}
            ErrorKind::Network(network) if !network.dispatched() => self.reachability.note_failure(&error.detail, None),
            ErrorKind::Status(status, _) => {
                let refusal = format!("server `{}`: it answered HTTP {status}", self.server.name);
                self.willingness.note_failure(&refusal, cause.retry_after());
            }
            _ => {}
        }
        Fault { error: cause.retry_after().into_iter().fold(error, Error::retry_after), cause: Some(cause) }
    }
}
