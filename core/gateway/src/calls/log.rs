//! The log of plain calls. It is written behind, in batches; when its queue is full, entries are dropped and counted.

use std::{
    collections::{HashMap, VecDeque},
    mem,
    sync::Arc,
    time::Duration,
};

use chrono::{DateTime, Utc};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, oneshot},
    time::timeout,
};

use super::{Answer, CallStatus, Record, batch::Batch};
use crate::{Gateway, Result, access, db, tenants::TenantId};

const BATCH_SIZE: usize = 8192;
const MAX_BATCHES: usize = 8;
const MAX_DETAIL_BYTES: usize = 2048;
const BATCH_INTERVAL: Duration = Duration::from_millis(200);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(3);
/// Longer than any call.
const ERASURE_MEMORY: Duration = Duration::from_secs(2 * 3600);

#[derive(Default)]
pub(crate) struct Log {
    queue: Mutex<Queue>,
    /// The queue is no longer empty.
    begun: Notify,
    /// A batch is full, or someone waits for it.
    hurry: Notify,
    /// When users were erased, by tenant and the hash of their id.
    erasures: Mutex<HashMap<(String, String), DateTime<Utc>>>,
}

#[derive(Default)]
struct Queue {
    /// Each with those who wait until it is written.
    batches: VecDeque<(Batch, Vec<oneshot::Sender<()>>)>,
    dropped: usize,
}

impl Log {
    pub(super) fn record(&self, record: &Record, outcome: &Result<Answer>) {
        // The log keeps no payloads, and a server's error can be as long as a result.
        let brief = |error: &crate::Error| {
            db::json(&error.clone().with(|it| {
                (it.upstream, it.errors, it.authorization_url) = Default::default();
                it.detail.truncate(it.detail.floor_char_boundary(MAX_DETAIL_BYTES));
            }))
        };
        let error = outcome.as_ref().err().map(brief).unwrap_or_default();
        let mut queue = self.queue.lock();
        if queue.batches.back().is_none_or(|(batch, _)| batch.len() == BATCH_SIZE) {
            match queue.batches.len() {
                0 => self.begun.notify_one(),
                MAX_BATCHES => return queue.dropped += 1,
                _ => self.hurry.notify_one(),
            }
            queue.batches.push_back(Default::default());
        }
        if let Some((batch, _)) = queue.batches.back_mut() {
            batch.push(record, CallStatus::of(outcome), &error);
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
            let batches = &mut self.queue.lock().batches;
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
    let report = |dropped: usize| {
        if dropped > 0 {
            gateway.metrics.log_dropped.inc_by(dropped as u64);
            tracing::warn!(dropped, "calls were dropped from the log");
        }
    };
    loop {
        let next = log.queue.lock().batches.pop_front();
        let Some((batch, waiting)) = next else {
            log.begun.notified().await;
            continue;
        };
        // Each try reports the drops so far, and leaves out a user who has been erased since the last.
        let attempt = || {
            report(mem::take(&mut log.queue.lock().dropped));
            batch.write(&gateway, log.spared())
        };
        if batch.len() > 0 && gateway.persist(attempt).await.is_err() {
            report(batch.len());
        }
        drop((batch, waiting));
        if log.queue.lock().batches.len() < 2 {
            let _ = timeout(BATCH_INTERVAL, log.hurry.notified()).await;
        }
    }
}
