//! Tool calls.
//!
//! - Every call, from REST, a run or an MCP client, passes the one step in `admission`. That step decides whether the
//!   call is denied, waits for approval, or is sent.
//! - A call is sent again only if it certainly was not executed, or if its server lists the tool as `retry_safe`.
//! - A *plain* call touches no database. It is written to the call log afterwards, in a batch (`log`).
//! - A *durable* call has an idempotency key, is asynchronous, waits for an action, or is part of a run. Its row is
//!   committed under a lease before it is sent, so a crash leaves `outcome_unknown` and never a second execution
//!   (`durable`).
//!
//! To follow a call, read `start`, `admission` and `send`, in that order.

mod admission;
mod call;
mod durable;
mod execution;
mod follow;
mod hang_up;
mod keyed;
mod log;
mod log_guard;
mod query;
mod reading;
mod record;
mod send;
mod start;
mod updates;
mod wire;

use std::{collections::HashMap, sync::Arc};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use toolway_egress::{Budget, Share};
use toolway_mcp::RawJson;

pub(crate) use self::{
    admission::{Admitted, Checks, Decision, HistoryScope, PlaceInRun, ProposedCall},
    call::Outcome,
    durable::{
        AdmitCall, CLAIM, CallSize, NewDurableCall, RENEW_LEASES, Wakeups, amend, by_ids, bytes_of_runs, can_wait_for,
        detach_from_run, error_of, fill_in_targets, lock, of_runs, sizes, unfinished_of_run,
    },
    hang_up::AskIfSent,
    log_guard::LogGuard,
    query::FindCall,
    query::check_wait,
    start::StartCall,
    wire::{outcome_from_frame, outcome_to_frame},
};
pub use self::{
    call::{Answer, Call, CallStatus},
    follow::{CallEvent, CallEvents},
    query::CallFilter,
    start::CallRequest,
};
use self::{
    durable::{CallState, Groups, TurnQueues},
    execution::UnstoredCall,
    hang_up::HangUpNotes,
    keyed::KeysInAdmission,
    log::CallLog,
    reading::RowReads,
    updates::Update,
};
use crate::{
    access::Access,
    base::{CallId, Lifecycle, Publisher, Result, RunId, TenantId},
    catalog::Catalogs,
    cluster::{Cluster, Polls, Signal, Signals},
    limits::Limiter,
    rpc::Rpc,
    sessions::Sessions,
    store::{Db, Pace, Tx},
    telemetry::Metrics,
    tenants,
};

/// Records in a transaction that one of a run's calls has changed. Returns whether the run now waits for a worker.
///
/// `node` supplies this function, so that `calls` does not depend on `runs`. It is not an event, because it has to
/// commit together with the call's change.
pub(crate) type WakeRun = for<'a> fn(&'a mut Tx, &'a RunId) -> BoxFuture<'a, Result<bool>>;

/// A progress notification for a call that is part of a run.
pub(crate) struct CallProgress {
    pub(crate) run: RunId,
    pub(crate) call: CallId,
    pub(crate) params: RawJson,
}

/// Makes, lists and cancels tool calls.
pub struct Calls {
    lifecycle: Arc<Lifecycle>,
    db: Arc<Db>,
    cluster: Arc<Cluster>,
    limiter: Arc<Limiter>,
    access: Arc<Access>,
    rpc: Arc<Rpc>,
    sessions: Arc<Sessions>,
    catalogs: Arc<Catalogs>,
    wake_run: WakeRun,
    pub(crate) log: CallLog,
    pub(crate) progress: Publisher<CallProgress>,
    /// Tells whoever follows a call on this node what happens to it.
    signals: Arc<Signals<CallId, Arc<Update>>>,
    pub(crate) polls: Polls<CallId, CallState>,
    row_reads: RowReads,
    /// The calls that run as tasks on this node and have no row, so that they can be looked up and cancelled too.
    unstored: Mutex<HashMap<CallId, UnstoredCall>>,
    hang_ups: HangUpNotes,
    turn_queues: TurnQueues,
    groups: Groups,
    keys_in_admission: KeysInAdmission,
    memory: Arc<Budget>,
}

/// The parts that [`Calls`] uses.
pub(crate) struct CallsParts {
    pub(crate) lifecycle: Arc<Lifecycle>,
    pub(crate) db: Arc<Db>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) limiter: Arc<Limiter>,
    pub(crate) access: Arc<Access>,
    pub(crate) rpc: Arc<Rpc>,
    pub(crate) sessions: Arc<Sessions>,
    pub(crate) catalogs: Arc<Catalogs>,
    pub(crate) wake_run: WakeRun,
    /// The bytes that callers may make this node hold.
    pub(crate) memory: Arc<Budget>,
}

impl Calls {
    pub(crate) fn new(parts: CallsParts) -> Arc<Self> {
        Arc::new(Self {
            log: CallLog::new(parts.db.clone(), parts.metrics),
            groups: Groups::new(&parts.lifecycle.tasks),
            lifecycle: parts.lifecycle,
            db: parts.db,
            cluster: parts.cluster,
            limiter: parts.limiter,
            access: parts.access,
            rpc: parts.rpc,
            sessions: parts.sessions,
            catalogs: parts.catalogs,
            wake_run: parts.wake_run,
            progress: Publisher::new(),
            signals: Arc::default(),
            polls: Polls::default(),
            row_reads: RowReads::default(),
            unstored: Mutex::default(),
            hang_ups: HangUpNotes::new(),
            keys_in_admission: KeysInAdmission::default(),
            turn_queues: TurnQueues::new(),
            memory: parts.memory,
        })
    }

    /// Tells this node's followers of a call that its row has changed.
    pub(crate) fn report_changed(&self, id: &CallId) {
        self.signals.send(id, Signal::Changed);
    }

    /// Tells this node's followers the state of their calls' rows. `tx` is a transaction across tenants.
    pub(crate) async fn poll(&self, tx: &mut Tx) -> Result<()> {
        self.polls.poll(|tenants, ids| durable::states(tx, tenants, ids)).await
    }

    /// Deletes an end user's durable calls and their entries in the call log.
    pub(crate) async fn delete_user(&self, tenant: &TenantId, user: &str) -> Result<()> {
        durable::delete_user(&self.db, tenant, user).await?;
        log::delete_user(&self.db, tenant, user).await
    }

    /// Deletes all of a tenant's durable calls and its call log.
    pub(crate) async fn delete_tenant(&self, tenant: &TenantId) -> Result<()> {
        durable::delete_tenant(&self.db, tenant).await?;
        log::delete_tenant(&self.db, tenant).await
    }

    /// The share of the node's memory that a call's payloads count against, while no request holds them.
    fn memory_of(&self, tenant: &TenantId, user: &str) -> Share {
        self.memory.share(tenant).of_user(user)
    }

    /// Deletes the calls that have outlived their tenant's `retention_days`, and prepares the log's next partition.
    pub(crate) async fn apply_retention(&self, pace: &mut Pace) -> Result<()> {
        let retentions = tenants::retentions(&self.db).await?;
        let of_log = log::maintain_partitions(&self.db, &retentions, pace).await;
        let of_durable = durable::delete_expired(&self.db, &retentions, pace).await;
        of_log.and(of_durable)
    }
}
