//! A session's connection, which is made when it is needed, and made again when it is lost.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    task::JoinHandle,
    time::{Instant, sleep},
};
use toolway_mcp::{APPS_EXTENSION, Client, ErrorKind, RawJson, Transport};

use super::{
    Hold,
    session::{LiveSession, State},
};
use crate::{
    Code, Error, Gateway, Result,
    catalog::{Age, Instructions},
    credentials::{Account, Supply},
    servers::endpoint::Target,
};

const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(10);
/// A server that keeps changing its tools is listed no more often than this, unless a caller asks.
const RELIST_PAUSE: Duration = Duration::from_secs(1);

static NEXT_SERIAL: AtomicU64 = AtomicU64::new(0);

pub(crate) struct Connection {
    pub(crate) client: Client,
    /// Unique on this node.
    pub(crate) serial: u64,
    pub(crate) instructions: Mutex<Arc<Instructions>>,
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
        let instructions = Mutex::new(Instructions::new(client.info().instructions.clone()));
        let connection =
            Connection { client: client.clone(), serial, instructions, has_carried_calls: AtomicBool::new(false) };
        self.is_stateless.store(connection.is_stateless(), SeqCst);
        gateway.sessions.note_stateless(self.key.revision, connection.is_stateless());
        self.state.send_replace(State::Open(Arc::new(connection)));
        tokio::select! {
            () = self.closing.cancelled() => {}
            () = client.closed() => {}
            () = self.relist_when_told(&gateway) => {}
        }
        Box::pin(client.close()).await;
        gateway.catalogs.forget(serial);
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
        if let Some(apps) = &self.key.apps {
            let settings = RawJson::parse(apps.to_string()).map_err(Error::internal)?;
            target.options.extensions.push((APPS_EXTENSION.into(), settings));
        }
        let scrubber = self.scrubber.clone();
        target.options.mask = Some(Arc::new(move |json| scrubber.mask_result(json)));
        target.options.on_notice = Some(Arc::new(move |notice| {
            generations.notice(&notice.method);
            let _ = notices.send(notice);
        }));
        let client = Client::connect(&target.endpoint, &target.options).await.map_err(|cause| self.fault(cause))?;
        Ok((client, target))
    }

    /// Words a failure, and backs off if it is one of those that come in rows.
    pub(crate) fn fault(&self, cause: toolway_mcp::Error) -> Fault {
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
