//! The call log: the history of plain calls, in the append-only table `call_log`.
//!
//! A call is queued in memory when it ends, and one task writes the queue in batches. A call that has been made is
//! always queued. When the queue is full, new calls are refused before they are sent.

mod batch;
mod entry;
mod partitions;
mod store;

use std::{
    collections::{HashMap, VecDeque},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use chrono::{DateTime, Utc};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, oneshot},
    time::timeout,
};
use toolway_mcp::Arguments;

use self::batch::Batch;
pub(crate) use self::entry::LogGuard;
pub(super) use self::{
    entry::LogEntry,
    partitions::maintain_partitions,
    store::{delete_user, get, list},
};
use super::{CallStatus, Outcome, record::CallRecord};
use crate::{
    access::Caller,
    base::{Code, Error, Lifecycle, Result, TenantId, sha256_hex},
    store::Db,
    telemetry::Metrics,
};

/// Above this, the tenants that hold more of the queue than the average are refused. At twice this, all are.
const FULL_BYTES: usize = 64 * 1024 * 1024;
const BATCH_INTERVAL: Duration = Duration::from_millis(200);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(3);
/// How long an erasure is remembered. It is longer than any call.
const ERASURE_MEMORY: Duration = Duration::from_secs(2 * 3600);

pub(crate) struct CallLog {
    lifecycle: Arc<Lifecycle>,
    db: Arc<Db>,
    metrics: Arc<Metrics>,
    queue: Mutex<VecDeque<QueuedBatch>>,
    /// The memory that the queue holds, including the batch that is being written.
    bytes: AtomicUsize,
    no_longer_empty: Notify,
    /// A batch is full, or someone waits for it to be written.
    write_now: Notify,
    erasures: Mutex<Erasures>,
}

#[derive(Default)]
struct QueuedBatch {
    batch: Batch,
    /// Dropped once the batch is written, which wakes the callers of `flush`.
    waiters: Vec<oneshot::Sender<()>>,
}

/// When users were erased, by the id of their tenant and the hash of their own.
#[derive(Clone, Default)]
struct Erasures(HashMap<(TenantId, String), DateTime<Utc>>);

impl Erasures {
    /// Whether a call was made before its user was erased, and so must not be logged.
    fn covers(&self, tenant: &str, user: &str, made_at: DateTime<Utc>) -> bool {
        if self.0.is_empty() || user.is_empty() {
            return false;
        }
        self.0.get(&(tenant.into(), sha256_hex(user))).is_some_and(|erased_at| made_at <= *erased_at)
    }
}

impl CallLog {
    pub(super) fn new(lifecycle: Arc<Lifecycle>, db: Arc<Db>, metrics: Arc<Metrics>) -> Self {
        Self {
            lifecycle,
            db,
            metrics,
            queue: Mutex::default(),
            bytes: AtomicUsize::new(0),
            no_longer_empty: Notify::new(),
            write_now: Notify::new(),
            erasures: Mutex::default(),
        }
    }

    /// Starts tracking a call, unless the queue would have no room for it.
    pub(super) fn begin(&self, record: CallRecord, caller: &Caller, arguments: &Arguments) -> Result<LogGuard<'_>> {
        let bytes = self.bytes.load(Relaxed);
        if bytes >= 2 * FULL_BYTES || (bytes >= FULL_BYTES && self.holds_its_share(&record.tenant)) {
            let detail =
                "this node's call log is waiting for the database, and has no room for another call; try again";
            return Err(Error::new(Code::Overloaded, detail));
        }
        Ok(LogGuard::new(self, LogEntry::new(record, caller, arguments)))
    }

    /// Whether a tenant has at least as much in the queue as the average of the tenants that have anything there.
    fn holds_its_share(&self, tenant: &TenantId) -> bool {
        let queue = self.queue.lock();
        let mut totals = HashMap::<_, usize>::new();
        for (tenant, bytes) in queue.iter().flat_map(|queued| queued.batch.bytes_by_tenant()) {
            *totals.entry(tenant).or_default() += bytes;
        }
        totals.get(tenant).is_some_and(|own| own * totals.len() >= totals.values().sum())
    }

    pub(super) fn record(&self, entry: &LogEntry, outcome: &Outcome) {
        let payloads = entry.sealed_payloads(outcome);
        let mut queue = self.queue.lock();
        match queue.back() {
            Some(last) if !last.batch.is_full() => {}
            Some(_) => {
                self.write_now.notify_one();
                queue.push_back(QueuedBatch::default());
            }
            None => {
                self.no_longer_empty.notify_one();
                queue.push_back(QueuedBatch::default());
            }
        }
        if let Some(last) = queue.back_mut() {
            self.bytes.fetch_add(last.batch.push(&entry.record, CallStatus::of(outcome), payloads), Relaxed);
        }
    }

    /// Keeps the calls that an erased user has made so far from being written after the erasure.
    pub(crate) fn forget_user(&self, tenant: &TenantId, user_hash: &str) {
        self.erasures.lock().0.insert((tenant.clone(), user_hash.to_owned()), Utc::now());
    }

    /// Waits until everything that is queued now has been written, or until [`FLUSH_TIMEOUT`].
    pub(crate) async fn flush(&self) {
        let (waiter, written) = oneshot::channel();
        {
            let mut queue = self.queue.lock();
            match queue.back_mut() {
                Some(last) => {
                    last.waiters.retain(|waiter| !waiter.is_closed());
                    last.waiters.push(waiter);
                }
                // The last batch may still be on its way, so this waits behind it with an empty one.
                None => queue.push_back(QueuedBatch { batch: Batch::default(), waiters: vec![waiter] }),
            }
        }
        self.no_longer_empty.notify_one();
        self.write_now.notify_one();
        let _ = timeout(FLUSH_TIMEOUT, written).await;
    }

    /// Writes the queue for as long as the node runs.
    pub(crate) async fn write_batches(&self) {
        loop {
            let next = self.queue.lock().pop_front();
            let Some(queued) = next else {
                self.no_longer_empty.notified().await;
                continue;
            };
            self.write(&queued.batch).await;
            self.bytes.fetch_sub(queued.batch.bytes(), Relaxed);
            drop(queued);

            let is_behind = self.queue.lock().len() > 1;
            if !is_behind {
                let _ = timeout(BATCH_INTERVAL, self.write_now.notified()).await;
            }
        }
    }

    async fn write(&self, batch: &Batch) {
        if batch.is_empty() {
            return;
        }
        // Each attempt looks at the erasures again, since a user may be erased during an outage.
        let attempt = || async {
            let erasures = self.recent_erasures();
            let mut calls = batch.calls();
            calls.retain(|call| !erasures.covers(call.tenant, call.user, call.created_at));
            store::insert(&self.db, &calls).await
        };
        if self.lifecycle.retry_during_outage(attempt).await.is_err() {
            self.metrics.log_dropped.inc_by(batch.len() as u64);
            tracing::warn!(dropped = batch.len(), "calls could not be written to the log");
        }
    }

    fn recent_erasures(&self) -> Erasures {
        let mut erasures = self.erasures.lock();
        erasures.0.retain(|_, erased_at| *erased_at + ERASURE_MEMORY > Utc::now());
        erasures.clone()
    }
}

#[cfg(test)]
mod tests {
    use chrono::TimeDelta;

    use super::*;

    #[test]
    fn an_erasure_covers_only_that_users_earlier_calls() {
        let now = Utc::now();
        let erasures = Erasures(HashMap::from([(("ten_1".into(), sha256_hex("alice")), now)]));
        let before = now - TimeDelta::seconds(1);
        assert!(erasures.covers("ten_1", "alice", before));
        assert!(!erasures.covers("ten_1", "alice", now + TimeDelta::seconds(1)));
        assert!(!erasures.covers("ten_1", "bob", before));
        assert!(!erasures.covers("ten_2", "alice", before));
    }
}
