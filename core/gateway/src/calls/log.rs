//! The log of plain calls. It is written behind, in batches; when its queue is full, entries are dropped and counted.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use chrono::{DateTime, Utc};
use tokio::{
    sync::{Notify, mpsc, oneshot},
    time::timeout,
};

use super::{Answer, CallStatus, Record};
use crate::{Gateway, Result, access, db, tenants::TenantId};

const QUEUE_CAPACITY: usize = 65_536;
const BATCH_SIZE: usize = 8192;
const BATCH_INTERVAL: Duration = Duration::from_millis(200);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(3);
/// Longer than any call.
const ERASURE_MEMORY: Duration = Duration::from_secs(2 * 3600);

struct Entry {
    record: Record,
    status: CallStatus,
    error: Option<String>,
    finished_at: DateTime<Utc>,
}

enum Item {
    Entry(Entry),
    Flush(oneshot::Sender<()>),
}

#[derive(Default)]
struct Shared {
    dropped: AtomicU64,
    hurry: Notify,
    erasures: Mutex<Erasures>,
}

/// When users were erased, by tenant and the hash of their id.
type Erasures = HashMap<(TenantId, String), DateTime<Utc>>;

impl Shared {
    fn erasures(&self) -> MutexGuard<'_, Erasures> {
        self.erasures.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn drop_erased(&self, entries: &mut Vec<Entry>) {
        let mut erasures = self.erasures();
        erasures.retain(|_, at| *at + ERASURE_MEMORY > Utc::now());
        if !erasures.is_empty() {
            entries.retain(|Entry { record, .. }| {
                let erased_at =
                    record.user.as_ref().and_then(|it| erasures.get(&(record.tenant.clone(), access::hash(it))));
                erased_at.is_none_or(|at| record.created_at > *at)
            });
        }
    }
}

pub(crate) struct Log {
    queue: mpsc::Sender<Item>,
    shared: Arc<Shared>,
}

pub(crate) struct Writer {
    queue: mpsc::Receiver<Item>,
    shared: Arc<Shared>,
}

impl Log {
    pub(super) fn new() -> (Self, Writer) {
        let ((sender, receiver), shared) = (mpsc::channel(QUEUE_CAPACITY), Arc::<Shared>::default());
        (Self { queue: sender, shared: shared.clone() }, Writer { queue: receiver, shared })
    }

    pub(super) fn record(&self, record: Record, outcome: &Result<Answer>) {
        // The log keeps no payloads, and a server's error can be as long as a result.
        let brief = |error: &crate::Error| {
            db::json(&error.clone().with(|it| (it.upstream, it.errors, it.authorization_url) = Default::default()))
        };
        let error = outcome.as_ref().err().map(brief);
        let entry = Entry { record, status: CallStatus::of(outcome), error, finished_at: Utc::now() };
        if self.queue.try_send(Item::Entry(entry)).is_err() {
            self.shared.dropped.fetch_add(1, Relaxed);
        }
    }

    /// Keeps the calls that an erased user has made so far from being logged after the erasure.
    pub(crate) fn forget_user(&self, tenant: &TenantId, user_hash: &str) {
        self.shared.erasures().insert((tenant.clone(), user_hash.to_owned()), Utc::now());
    }

    /// Waits, for a moment at most, until what has been recorded so far is written.
    pub(crate) async fn flush(&self) {
        let (done, is_done) = oneshot::channel();
        let flush = async {
            self.queue.send(Item::Flush(done)).await.ok()?;
            self.shared.hurry.notify_one();
            is_done.await.ok()
        };
        let _ = timeout(FLUSH_TIMEOUT, flush).await;
    }
}

impl Writer {
    pub(crate) async fn run(mut self, gateway: Arc<Gateway>) {
        loop {
            let mut items = Vec::new();
            if self.queue.recv_many(&mut items, BATCH_SIZE).await == 0 {
                return;
            }
            let (mut entries, mut waiting) = (Vec::with_capacity(items.len()), Vec::new());
            for item in items {
                match item {
                    Item::Entry(entry) => entries.push(entry),
                    Item::Flush(done) => waiting.push(done),
                }
            }
            self.shared.drop_erased(&mut entries);
            if !entries.is_empty() && gateway.persist(|| write(&gateway, &entries)).await.is_err() {
                self.shared.dropped.fetch_add(entries.len() as u64, Relaxed);
            }
            if let dropped @ 1.. = self.shared.dropped.swap(0, Relaxed) {
                gateway.metrics.log_dropped.inc_by(dropped);
                tracing::warn!(dropped, "calls were dropped from the log");
            }
            drop((waiting, entries));
            if self.queue.len() < BATCH_SIZE {
                let _ = timeout(BATCH_INTERVAL, self.shared.hurry.notified()).await;
            }
        }
    }
}

async fn write(gateway: &Gateway, entries: &[Entry]) -> Result<()> {
    fn column<'a, T>(entries: &'a [Entry], value: impl Fn(&'a Entry) -> T) -> Vec<T> {
        entries.iter().map(value).collect()
    }
    // The join drops the calls of a tenant that has been deleted, and its lock keeps one from being deleted now.
    let insert = sqlx::query(
        "WITH logged AS (
             INSERT INTO calls (tenant_id, id, end_user, server, tool, status, error, created_at, finished_at)
             SELECT * FROM unnest($1::text[], $2::text[], $3::text[], $4::text[], $5::text[], $6::text[], $7::text[],
                                  $8::timestamptz[], $9::timestamptz[]) AS entry (tenant_id)
             WHERE tenant_id IN (SELECT tenant_id FROM tenants WHERE tenant_id = ANY($1) FOR KEY SHARE SKIP LOCKED)
             ON CONFLICT DO NOTHING RETURNING tenant_id, end_user, server, status, finished_at)
         INSERT INTO usage (tenant_id, day, end_user, server, calls, failed_calls)
         SELECT tenant_id, (finished_at AT TIME ZONE 'UTC')::date, end_user, server, count(*),
                count(*) FILTER (WHERE status <> 'succeeded')
         FROM logged GROUP BY 1, 2, 3, 4",
    )
    .bind(column(entries, |entry| &*entry.record.tenant))
    .bind(column(entries, |entry| &*entry.record.id))
    .bind(column(entries, |entry| entry.record.user.as_deref().unwrap_or_default()))
    .bind(column(entries, |entry| &*entry.record.server))
    .bind(column(entries, |entry| &*entry.record.tool))
    .bind(column(entries, |entry| db::word(entry.status)))
    .bind(column(entries, |entry| entry.error.as_deref()))
    .bind(column(entries, |entry| entry.record.created_at))
    .bind(column(entries, |entry| entry.finished_at));
    let mut tx = gateway.db.begin_system().await?;
    insert.execute(&mut *tx).await?;
    tx.commit().await
}
