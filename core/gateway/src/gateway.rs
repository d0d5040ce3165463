//! A node's shared state, its start and its end.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use toolway_egress::Allowlist;

use crate::{
    Config, Error, Result, Role, Secret, StartError,
    access::{self, KnownKey, Tokens},
    cache::{Cache, RowCache},
    calls::{self, Calls},
    catalog::Catalogs,
    cluster::{Bus, Changes, Leases, Roster, hop::Hop, worker},
    credentials::MachineTokens,
    db::Db,
    events::Listeners,
    limits::{Load, Meters},
    runs::Runs,
    serving::Serving,
    sessions::Pool,
    telemetry::Metrics,
    tenants::Snapshot,
    vault::MasterKeys,
    webhooks::Couriers,
};

const MIB: u64 = 1024 * 1024;
const MIN_ADMIN_TOKEN_LENGTH: usize = 16;
/// How long halted work gets to record how it ended, and sessions get to close.
const WIND_DOWN: Duration = Duration::from_secs(4);
/// How long a worker that stops goes on declining hops, until every node has read the roster again. A hop that met a
/// closing connection would have an unknown outcome.
const LINGER: Duration = Duration::from_millis(1500);

/// One node of Toolway. Every operation takes the [`Caller`](access::Caller) or [`Operator`](access::Operator) that
/// authentication gave.
pub struct Gateway {
    pub(crate) config: Config,
    pub(crate) admin_hash: String,
    pub(crate) master_keys: Arc<MasterKeys>,
    pub(crate) db: Db,
    pub(crate) keys: RowCache<KnownKey>,
    pub(crate) tokens: Tokens,
    pub(crate) tenants: RowCache<Snapshot>,
    pub(crate) changes: Changes,
    pub(crate) roster: Roster,
    pub(crate) hop: Hop,
    pub(crate) bus: Arc<Bus>,
    pub(crate) meters: Meters,
    pub(crate) load: Load,
    pub(crate) metrics: Metrics,
    pub(crate) http: toolway_egress::Client,
    pub(crate) tenant_http: Cache<Allowlist, toolway_egress::Client>,
    pub(crate) sessions: Pool,
    pub(crate) machine_tokens: MachineTokens,
    pub(crate) couriers: Couriers,
    pub(crate) catalogs: Catalogs,
    pub(crate) calls: Calls,
    pub(crate) runs: Runs,
    pub(crate) listeners: Listeners,
    pub(crate) serving: Serving,
    pub(crate) leases: Arc<Leases>,
    /// Wakes the loop that claims calls and runs.
    pub(crate) work_waiting: Notify,
    /// Work that outlives its request, and that stopping waits for.
    pub(crate) tasks: TaskTracker,
    /// Take no new work.
    pub(crate) draining: CancellationToken,
    /// End the work that is left.
    pub(crate) halting: CancellationToken,
    /// End the background loops.
    pub(crate) stopped: CancellationToken,
}

impl Gateway {
    /// Checks the database and starts the background work.
    ///
    /// # Errors
    /// A setting is unusable, or the database is unreachable, unmigrated or not bound by row-level security.
    pub async fn start(config: Config) -> Result<Arc<Self>, StartError> {
        let admin_token = config.admin_token.expose().trim();
        if admin_token.len() < MIN_ADMIN_TOKEN_LENGTH {
            return Err(StartError::new(
                "TOOLWAY_ADMIN_TOKEN must have at least 16 characters; make one with `openssl rand -hex 24`",
            ));
        }
        if config.role == Role::Worker && config.advertise_url.is_none() {
            return Err(StartError::new(
                "a worker needs TOOLWAY_ADVERTISE_URL: where other nodes reach its internal port, such as \
                 http://10.0.0.7:8081",
            ));
        }
        let http = toolway_egress::Client::new(&config.egress)
            .map_err(|error| StartError::new(format!("TOOLWAY_EGRESS_CA or TOOLWAY_EGRESS_PROXY: {error}")))?;
        let calls = Calls::new();
        let master_keys = Arc::new(MasterKeys::new(config.master_key.clone(), config.previous_master_key.clone()));
        let db = Db::open(config.database_url.expose(), master_keys.clone(), config.database_connections, config.lease)
            .await?;
        master_keys.check(&db).await?;
        let (roster, key) = (Roster::new(), master_keys.cluster_key(&db).await.map_err(StartError::new)?);
        let (bus, link) = Bus::new(config.redis_url.as_ref().map(Secret::expose), key.clone(), roster.id.clone())?;
        let bus = Arc::new(bus);
        let gateway = Arc::new(Self {
            admin_hash: access::hash(admin_token),
            master_keys,
            db,
            tokens: Tokens::new(),
            keys: RowCache::new(32 * MIB, |key| key.bytes),
            tenants: RowCache::new(512 * MIB, |tenant| tenant.bytes),
            changes: Changes::new(),
            hop: Hop::new(key, &roster.id)?,
            serving: Serving::new(&roster.id),
            roster,
            meters: Meters::default(),
            load: Load::new(&config),
            metrics: Metrics::new(),
            http,
            tenant_http: Cache::new(128 * MIB, |_| MIB as usize / 2),
            sessions: Pool::new(),
            machine_tokens: Cache::new(32 * MIB, |_| 4096),
            couriers: Couriers::default(),
            catalogs: Catalogs::new(),
            calls,
            runs: Runs::new(bus.clone()),
            bus,
            listeners: Listeners::default(),
            leases: Arc::new(Leases::new(config.lease)),
            work_waiting: Notify::new(),
            tasks: TaskTracker::new(),
            draining: CancellationToken::new(),
            halting: CancellationToken::new(),
            stopped: CancellationToken::new(),
            config,
        });
        gateway.poll_changes(tokio::time::Instant::now()).await.map_err(StartError::new)?;
        gateway.beat().await.map_err(StartError::new)?;
        worker::start(&gateway);
        if let Some(link) = link {
            tokio::spawn(gateway.stopped.clone().run_until_cancelled_owned(link.run(gateway.clone())));
        }
        tokio::spawn(gateway.stopped.clone().run_until_cancelled_owned(calls::log::write(gateway.clone())));
        Ok(gateway)
    }

    /// Whether this node should be sent requests. It still should while it serves warm calls from its caches.
    ///
    /// # Errors
    /// It is stopping, or has not reached the database for a minute.
    pub fn ready(&self) -> Result<()> {
        if self.is_stopping() { Err(Error::stopping()) } else { self.changes.ensure_current() }
    }

    /// Whether it has begun to [leave](Gateway::leave).
    pub fn is_stopping(&self) -> bool {
        self.draining.is_cancelled()
    }

    /// Fails readiness, claims no new work, and ends streams that would never end. Where there are other workers, they
    /// take over its sessions and runs. It still answers requests.
    pub fn leave(&self) {
        if self.is_stopping() {
            return;
        }
        self.draining.cancel();
        self.hand_over_sessions();
        self.roster.prompt.notify_one();
        if self.takes_work() && !self.keeps_to_itself() && !self.roster.peers().is_empty() {
            self.tasks.spawn(self.halting.clone().run_until_cancelled_owned(sleep(LINGER)));
        }
    }

    /// [Leaves](Gateway::leave), and resolves once the work under way has finished.
    pub async fn drain(&self) {
        self.leave();
        self.tasks.close();
        self.tasks.wait().await;
    }

    /// Stops. Calls still in flight end as `outcome_unknown`, and runs go back to the queue. Sessions close, their
    /// processes end, and the call log is written.
    pub async fn stop(&self) {
        self.halting.cancel();
        self.runs.report_halt();
        let _ = timeout(WIND_DOWN, self.drain()).await;
        self.serving.server.close();
        let _ = timeout(WIND_DOWN, self.sessions.close_all()).await;
        let sign_off = async { self.release_sessions().await.and(self.sign_off().await) };
        let _ = timeout(WIND_DOWN, async { tokio::join!(self.calls.log.flush(), sign_off) }).await;
        self.stopped.cancel();
        self.db.close().await;
    }
}
