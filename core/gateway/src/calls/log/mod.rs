//! The call log: the history of plain calls, in the append-only table `call_log`.
//!
//! - A call is queued in memory when it ends, and one task writes the queue in batches, together with usage.
//!   Under load, calls that are alike share a row (`packs`).
//! - A call that has been made is always queued, and stays queued until it has been written.
//! - When the queue fills up, the largest holders' new calls are refused before they are sent.

mod batch;
mod entry;
mod erasures;
mod packs;
mod partitions;
mod queue;
mod store;

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};
use toolway_egress::Share;
use toolway_mcp::Arguments;

use self::{
    batch::{Batch, GroupSize, LoggedCall},
    erasures::Erasures,
    queue::Queue,
    store::TenantState,
};
pub(super) use self::{
    entry::LogEntry,
    partitions::maintain_partitions,
    store::{delete_tenant, delete_user, get, list},
};
use super::{CallStatus, Outcome, call::trail_of, record::CallRecord};
use crate::{
    access::Caller,
    base::{Code, Error, OUTAGE_RETRY_PAUSE, Result, TenantId},
    store::Db,
    telemetry::{Metrics, NodeLimit},
};

const BATCH_INTERVAL: Duration = Duration::from_millis(200);
/// How long a reader waits for the calls that are still queued.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) struct CallLog {
    db: Arc<Db>,
    metrics: Arc<Metrics>,
    queue: Mutex<Queue>,
    /// A batch is full, or someone waits for it to be written.
    write_now: Notify,
    erasures: Mutex<Erasures>,
}

impl CallLog {
    pub(super) fn new(db: Arc<Db>, metrics: Arc<Metrics>) -> Self {
        Self { db, metrics, queue: Mutex::default(), write_now: Notify::new(), erasures: Mutex::default() }
    }

    /// The entry for a new call, unless its caller has no room in the queue. It has to be recorded when the call ends.
    pub(super) fn begin(&self, record: CallRecord, caller: &Caller, arguments: &Arguments) -> Result<LogEntry> {
        let entry = LogEntry::new(record, caller, arguments);
        if let Err(exceeded) = entry.share.ensure_room(0) {
            self.metrics.count_node_refusal(NodeLimit::CallLog);
            return Err(Error::no_room(exceeded, "bytes of calls that wait to be written to the call log"));
        }
        Ok(entry)
    }

    pub(super) fn record(&self, entry: &LogEntry, outcome: &Outcome) {
        let payloads = match entry.sealed_payloads(outcome) {
            Some(payloads) if has_room_for_payloads(&entry.share, payloads.bytes()) => Some(payloads),
            Some(_) => {
                self.metrics.log_dropped.inc();
                entry.sealed_reason(outcome)
            }
            None => entry.sealed_reason(outcome),
        };

        let status = CallStatus::of(outcome);
        let may_be_packed = status == CallStatus::Succeeded && payloads.is_none() && !entry.may_be_logged_twice;

        let mut queue = self.queue.lock();
        let batch = queue.open_batch(&entry.record.tenant);
        batch.push(&entry.record, &entry.share, status, &trail_of(outcome).rules, payloads, may_be_packed);
        if batch.is_full() {
            self.write_now.notify_one();
        }
    }

    /// Keeps the calls that an erased user has made so far from being written after the erasure.
    pub(crate) fn forget_user(&self, tenant: &TenantId, user_hash: &str) {
        let queue = self.queue.lock();
        let mut erasures = self.erasures.lock();
        erasures.forget_old(|tenant| !queue.written_tokens(Some(tenant)).is_empty());
        erasures.add(tenant, user_hash);
    }

    /// The number of calls that have not been written yet.
    pub(crate) fn queued_calls(&self) -> usize {
        self.queue.lock().call_count()
    }

    /// Lets a reader see the calls that have just ended, of one tenant or of all. It gives up after [`FLUSH_TIMEOUT`].
    pub(crate) async fn flush(&self, tenant: Option<&TenantId>) {
        let _ = timeout(FLUSH_TIMEOUT, self.written(tenant)).await;
    }

    /// Resolves when all that is queued now has been written, for one tenant or for all.
    pub(crate) async fn written(&self, tenant: Option<&TenantId>) {
        let tokens = self.queue.lock().written_tokens(tenant);
        for token in tokens {
            while !token.is_cancelled() {
                self.write_now.notify_one();
                let _ = timeout(BATCH_INTERVAL / 10, token.cancelled()).await;
            }
        }
    }

    /// One step of the background loop: writes the next batches, and waits until it is worth writing again.
    pub(crate) async fn write_next(&self) {
        let group = self.queue.lock().next_group();
        if !group.is_empty() {
            match self.write(&group).await {
                Ok(()) => {}
                Err(error) if error.code == Code::Unavailable => return sleep(OUTAGE_RETRY_PAUSE).await,
                Err(_) => self.queue.lock().retry_later(&group),
            }
        }

        let mut size = GroupSize::default();
        group.into_iter().for_each(|batch| size.add(&batch));
        let may_have_backlog = size.is_full();
        if !may_have_backlog {
            let _ = timeout(BATCH_INTERVAL, self.write_now.notified()).await;
        }
    }

    /// Writing a batch twice does no harm, so a commit that was not confirmed is simply repeated.
    async fn write(&self, group: &[Arc<Batch>]) -> Result<()> {
        let mut tx = self.db.begin_system().await?;
        let states = store::lock_tenants(&mut tx, group.iter().map(|batch| &batch.tenant).collect()).await?;
        let in_state = |state| {
            let states = &states;
            group
                .iter()
                .filter(move |batch| states.get(&batch.tenant).copied().unwrap_or(TenantState::Deleted) == state)
        };

        let erasures = self.erasures.lock().clone();
        let is_erased = |call: &LoggedCall| erasures.covers(call.tenant, call.user, call.created_at);
        let mut rows = Vec::new();
        for batch in in_state(TenantState::Writable) {
            rows.extend(packs::pack(batch.calls().collect(), is_erased));
        }
        store::insert(&mut tx, &rows).await?;
        // A user may have been erased while the insert waited for a lock. The next step writes the rest.
        if *self.erasures.lock() != erasures {
            return Ok(());
        }
        tx.commit().await?;

        let mut queue = self.queue.lock();
        queue.retry_later(in_state(TenantState::Locked));
        queue.remove(in_state(TenantState::Writable).chain(in_state(TenantState::Deleted)));
        Ok(())
    }
}

/// The calls in flight were admitted before their results were known. When their caller's share fills up, they may use
/// half of what is kept for small holders. Beyond that, they are logged without their payloads.
fn has_room_for_payloads(share: &Share, bytes: usize) -> bool {
    let budget = share.budget();
    budget.used() + bytes <= budget.limit() / 8 * 7 || share.ensure_room(bytes).is_ok()
}
