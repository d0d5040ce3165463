//! One node of Toolway: it builds the parts, connects them, and starts and stops them.
//!
//! This is the only module that knows every part. Work that spans parts, such as erasure and retention, is here too.

mod background;
mod erasure;
mod events;
mod internal_port;
mod metrics;
mod request;
mod retention;
mod rpc_routes;
mod seal_backlog;
mod upgrade;
mod watchdog;
mod wiring;

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};

use self::watchdog::Watchdog;
pub use self::{erasure::Erasure, request::RequestGuard};
use crate::{
    access::Access,
    agents::Agents,
    base::{Error, Lifecycle, Result, StartError},
    calls::Calls,
    catalog::Catalogs,
    children::Children,
    cluster::{Cluster, Role},
    content::Content,
    credentials::Credentials,
    definitions::Definitions,
    health::Health,
    inbox::Inbox,
    limits::Limiter,
    notifications::Notifications,
    providers::Providers,
    reports::Reports,
    rules::Rules,
    runs::Runs,
    servers::Servers,
    serving::Serving,
    sessions::Sessions,
    settings::Config,
    store::Db,
    telemetry::Metrics,
    tenants::Tenants,
    webhooks::Webhooks,
};

/// How long each step of a stop may take: ending the work that is left, closing sessions, and signing off.
const STOP_STEP_TIMEOUT: Duration = Duration::from_secs(4);
/// How long a worker that drains goes on declining RPCs, so that every node has read the roster again before it exits.
/// A call that was sent into a closing connection would have an unknown outcome.
const DRAIN_LINGER: Duration = Duration::from_millis(1500);

/// One node of Toolway. Its public fields are the parts that an HTTP interface calls.
pub struct Gateway {
    /// Tenants, which only the operator manages.
    pub tenants: Arc<Tenants>,
    /// Authentication, keys and tokens.
    pub access: Arc<Access>,
    /// Stored credentials for servers, and OAuth logins.
    pub credentials: Arc<Credentials>,
    /// The settings of MCP servers.
    pub servers: Arc<Servers>,
    /// The settings of model providers.
    pub providers: Arc<Providers>,
    /// Webhooks.
    pub webhooks: Arc<Webhooks>,
    /// Live sessions with servers.
    pub sessions: Arc<Sessions>,
    /// Servers' lists of tools, resources and prompts, and pins.
    pub catalogs: Arc<Catalogs>,
    /// The content of resources and prompts.
    pub content: Arc<Content>,
    /// Servers' notifications.
    pub notifications: Arc<Notifications>,
    /// Tool calls.
    pub calls: Arc<Calls>,
    /// The actions that calls and runs wait for.
    pub inbox: Arc<Inbox>,
    /// The audit log and usage.
    pub reports: Arc<Reports>,
    /// The rules that govern calls.
    pub rules: Arc<Rules>,
    /// Tool loops with a model.
    pub runs: Arc<Runs>,
    /// The stored agents that runs start from.
    pub agents: Arc<Agents>,
    /// The MCP endpoints.
    pub serving: Arc<Serving>,
    /// The deletion of a whole tenant or end user.
    pub erasure: Arc<Erasure>,

    config: Arc<Config>,
    lifecycle: Arc<Lifecycle>,
    db: Arc<Db>,
    metrics: Arc<Metrics>,
    cluster: Arc<Cluster>,
    limiter: Arc<Limiter>,
    definitions: Arc<Definitions>,
    health: Arc<Health>,
    children: Arc<Children>,
    /// Wakes the loop that claims calls and runs.
    work_waiting: Notify,
    watchdog: Watchdog,
}

impl Gateway {
    /// Checks the settings and the database, and starts the background work.
    ///
    /// # Errors
    /// A setting is unusable, or the database is unreachable, not migrated, or not bound by row-level security.
    pub async fn start(config: Config) -> Result<Arc<Self>, StartError> {
        let gateway = Arc::new(wiring::build(config).await?);
        events::connect(&gateway);

        gateway.cluster.changes.poll(Instant::now()).await.map_err(StartError::new)?;
        background::heartbeat(gateway.clone()).await.map_err(StartError::new)?;
        background::start(&gateway);
        Ok(gateway)
    }

    /// What this node does.
    pub fn role(&self) -> Role {
        self.cluster.role()
    }

    /// Whether this node should be sent requests. During a short outage of the database it should, because it serves
    /// warm calls from its caches.
    ///
    /// # Errors
    /// The node is stopping, has not reached the database for a minute, or has a loop that makes no progress.
    pub fn ready(&self) -> Result<()> {
        if self.is_stopping() {
            return Err(Error::stopping());
        }
        self.cluster.changes.ensure_current()?;
        self.watchdog.ensure_ready()
    }

    /// Whether this node should be left running.
    ///
    /// # Errors
    /// One of its loops has been stuck for three minutes.
    pub fn alive(&self) -> Result<()> {
        self.watchdog.ensure_alive()
    }

    /// Whether the node has begun to [leave](Gateway::leave).
    pub fn is_stopping(&self) -> bool {
        self.lifecycle.is_draining()
    }

    /// The first stage of a stop. The node fails readiness, claims no new work, and ends the streams that would never
    /// end. Other workers take over its sessions and runs. It still answers requests.
    pub fn leave(&self) {
        if self.is_stopping() {
            return;
        }
        self.lifecycle.draining.cancel();
        self.sessions.hand_over();
        self.cluster.roster.heartbeat_wanted.notify_one();

        let gets_rpcs = self.cluster.takes_work() && !self.cluster.is_standalone();
        if gets_rpcs && !self.cluster.roster.peers().is_empty() {
            self.lifecycle.tasks.spawn(self.lifecycle.halting.clone().run_until_cancelled_owned(sleep(DRAIN_LINGER)));
        }
    }

    /// The second stage: [leaves](Gateway::leave), and resolves once the work under way has finished and is in the call
    /// log.
    pub async fn drain(&self) {
        self.finish_tasks().await;
        self.calls.log.written(None).await;
    }

    async fn finish_tasks(&self) {
        self.leave();
        self.lifecycle.tasks.ended().await;
    }

    /// The last stage. Calls that are still in flight end as `outcome_unknown`, and runs go back to the queue. Sessions
    /// close, their processes end, and the call log is written.
    pub async fn stop(&self) {
        self.lifecycle.halting.cancel();
        self.runs.report_halt();
        let _ = timeout(STOP_STEP_TIMEOUT, self.finish_tasks()).await;

        self.serving.close();
        let _ = timeout(STOP_STEP_TIMEOUT, self.sessions.close_all()).await;

        let sign_off = async {
            let _ = self.sessions.release_placements().await;
            let _ = self.cluster.sign_off().await;
            let _ = self.access.write_key_uses().await;
        };
        let last_steps = async { tokio::join!(self.calls.log.written(None), sign_off, self.children.stop()) };
        let _ = timeout(STOP_STEP_TIMEOUT, last_steps).await;
        let calls = self.calls.log.queued_calls();
        if calls > 0 {
            tracing::error!(
                calls,
                "stopping with calls that the database has not taken; the call log and usage lack them"
            );
        }

        self.lifecycle.stopped.cancel();
        self.db.close().await;
    }
}
