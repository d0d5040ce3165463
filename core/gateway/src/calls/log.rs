//! The log of plain calls. It is written behind, in batches.
//!
//! A call that has been made is always queued. When the queue is full, new calls are refused before they are sent.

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
use toolway_mcp::{Arguments, RawJson};

use super::{
    Answer, CallStatus, Record,
    batch::{Batch, SealedPayloads},
    reason,
};
use crate::{
    Code, Error, Gateway, Result, access,
    access::Caller,
    tenants::{LogPayloads, Snapshot, TenantId},
    vault::PayloadColumn,
};

/// Above this, the tenants that hold more of the queue than the average are refused. At twice this, all are.
const FULL_BYTES: usize = 64 * 1024 * 1024;
const BATCH_INTERVAL: Duration = Duration::from_millis(200);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(3);
/// Longer than any call.
const ERASURE_MEMORY: Duration = Duration::from_secs(2 * 3600);

#[derive(Default)]
pub(crate) struct Log {
    /// Each batch with those who wait until it is written.
    queue: Mutex<VecDeque<(Batch, Vec<oneshot::Sender<()>>)>>,
    /// The memory of the queue, and of the batch that is being written.
    bytes: AtomicUsize,
    /// The queue is no longer empty.
    begun: Notify,
    /// A batch is full, or someone waits for it.
    hurry: Notify,
    /// When users were erased, by tenant and the hash of their id.
    erasures: Mutex<HashMap<(String, String), DateTime<Utc>>>,
}

/// A plain call that is under way, with all that the log needs but its outcome.
#[derive(Clone)]
pub(super) struct LogEntry {
    pub(super) record: Record,
    tenant: Arc<Snapshot>,
    /// There if the tenant's `log_payloads` may want them.
    arguments: Option<RawJson>,
}

impl LogEntry {
    pub(super) fn new(record: Record, caller: &Caller, arguments: &Arguments) -> Self {
        let is_wanted = caller.tenant.settings.log_payloads != LogPayloads::None;
        Self { record, tenant: caller.tenant.clone(), arguments: is_wanted.then(|| arguments.as_json().clone()) }
    }

    /// `None` for a call that has succeeded and keeps no payloads.
    fn sealed_payloads(&self, outcome: &Result<Answer>) -> Option<SealedPayloads> {
        let (id, key) = (&self.record.id, &self.tenant.payload_key);
        let reason = reason(id, outcome);
        let keeps_payloads = match self.tenant.settings.log_payloads {
            LogPayloads::None => false,
            LogPayloads::Failed => reason.is_some(),
            LogPayloads::All => true,
        };
        let seal_error = |error: &Error| key.seal_json(PayloadColumn::CALL_ERROR.of(id), error);
        if !keeps_payloads {
            return Some(SealedPayloads { error: Some(seal_error(&reason?)), arguments: None, result: None });
        }
        Some(SealedPayloads {
            error: outcome.as_ref().err().or(reason.as_ref()).map(seal_error),
            arguments: self.arguments.as_ref().map(|it| key.seal(PayloadColumn::CALL_ARGUMENTS.of(id), it.as_bytes())),
            result: outcome.as_ref().ok().map(|it| key.seal(PayloadColumn::CALL_RESULT.of(id), it.result.as_bytes())),
        })
    }
}

impl Log {
    /// Refuses a call that there would be no room to log.
    pub(super) fn ensure_room(&self, tenant: &TenantId) -> Result<()> {
        let bytes = self.bytes.load(Relaxed);
        if bytes < FULL_BYTES || (bytes < 2 * FULL_BYTES && !self.holds_its_share(tenant)) {
            return Ok(());
        }
        let detail = "this node's call log is waiting for the database, and has no room for another call; try again";
        Err(Error::new(Code::Overloaded, detail).dispatched(false))
    }

    /// Whether a tenant has at least as much in the queue as the average of those that have any.
    fn holds_its_share(&self, tenant: &TenantId) -> bool {
        let (queue, mut totals) = (self.queue.lock(), HashMap::<_, usize>::new());
        for (tenant, bytes) in queue.iter().flat_map(|(batch, _)| batch.bytes_by_tenant()) {
            *totals.entry(tenant).or_default() += bytes;
        }
        totals.get(tenant).is_some_and(|own| own * totals.len() >= totals.values().sum())
    }

    pub(super) fn record(&self, entry: &LogEntry, outcome: &Result<Answer>) {
        let payloads = entry.sealed_payloads(outcome);
        let mut queue = self.queue.lock();
        if queue.back().is_none_or(|(batch, _)| batch.is_full()) {
            if queue.is_empty() { &self.begun } else { &self.hurry }.notify_one();
            queue.push_back(Default::default());
        }
        if let Some((batch, _)) = queue.back_mut() {
            self.bytes.fetch_add(batch.push(&entry.record, CallStatus::of(outcome), payloads), Relaxed);
        }
    }

    /// Keeps the calls that an erased user has made so far from being logged after the erasure.
    pub(crate) fn forget_user(&self, tenant: &TenantId, user_hash: &str) {
        self.erasures.lock().insert((tenant.to_string(), user_hash.to_owned()), Utc::now());
    }

    /// Waits, for a moment at most, until what has been recorded so far is written.
    pub(crate) async fn flush(&self) {
        let (done, is_done) = oneshot::channel();
        {
            let batches = &mut *self.queue.lock();
            match batches.back_mut() {
                Some((_, waiting)) => {
                    waiting.retain(|it| !it.is_closed());
                    waiting.push(done);
                }
                // The last batch may still be on its way.
                None => batches.push_back((Batch::default(), vec![done])),
            }
        }
        self.begun.notify_one();
        self.hurry.notify_one();
        let _ = timeout(FLUSH_TIMEOUT, is_done).await;
    }

    /// Tells from a call's tenant, user and time that no erasure so far covers it.
    fn spared(&self) -> impl Fn(&str, &str, DateTime<Utc>) -> bool + use<> {
        let mut erasures = self.erasures.lock();
        erasures.retain(|_, at| *at + ERASURE_MEMORY > Utc::now());
        let erasures = erasures.clone();
        move |tenant, user, made_at| {
            let erased_at = || erasures.get(&(tenant.to_owned(), access::hash(user)));
            erasures.is_empty() || user.is_empty() || erased_at().is_none_or(|at| made_at > *at)
        }
    }
}

/// Writes the log, for as long as the node runs.
pub(crate) async fn write(gateway: Arc<Gateway>) {
    let log = &gateway.calls.log;
    loop {
        let next = log.queue.lock().pop_front();
        let Some((batch, waiting)) = next else {
            log.begun.notified().await;
            continue;
        };
        // Each try leaves out a user who has been erased since the last.
        if batch.len() > 0 && gateway.persist(|| batch.write(&gateway, log.spared())).await.is_err() {
            gateway.metrics.log_dropped.inc_by(batch.len() as u64);
            tracing::warn!(dropped = batch.len(), "calls could not be written to the log");
        }
        log.bytes.fetch_sub(batch.bytes, Relaxed);
        drop((batch, waiting));
        if log.queue.lock().len() < 2 {
            let _ = timeout(BATCH_INTERVAL, log.hurry.notified()).await;
        }
    }
}
