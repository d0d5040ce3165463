//! Calls that wait to be logged, and the statement that writes them.

use std::{collections::HashMap, ops::Range};

use chrono::{DateTime, Utc};

use super::{CallStatus, Record};
use crate::{Gateway, Result, db, tenants::TenantId};

/// The text columns, in the statement's order.
const TEXTS: usize = 9;
const TENANT: usize = 0;
const USER: usize = 2;
const MAX_ROWS: usize = 8192;
const MAX_BYTES: usize = 4 * 1024 * 1024;

/// All texts share one buffer. Thousands of small allocations, kept for a while and then freed by another thread,
/// would make every other allocation miss the processor's cache.
#[derive(Default)]
pub(super) struct Batch {
    text: String,
    rows: Vec<Row>,
    /// The memory that it holds, in all and for each tenant.
    pub(super) bytes: usize,
    bytes_by_tenant: HashMap<TenantId, usize>,
}

struct Row {
    texts: [Range<usize>; TEXTS],
    created_at: DateTime<Utc>,
    finished_at: DateTime<Utc>,
    payloads: Option<Box<SealedPayloads>>,
}

/// What is stored of a call beside its record.
pub(super) struct SealedPayloads {
    pub(super) error: Option<Vec<u8>>,
    pub(super) arguments: Option<Vec<u8>>,
    pub(super) result: Option<Vec<u8>>,
}

impl SealedPayloads {
    fn bytes(&self) -> usize {
        [&self.error, &self.arguments, &self.result].into_iter().flatten().map(Vec::len).sum()
    }
}

impl Batch {
    pub(super) fn len(&self) -> usize {
        self.rows.len()
    }

    pub(super) fn is_full(&self) -> bool {
        self.rows.len() >= MAX_ROWS || self.bytes >= MAX_BYTES
    }

    pub(super) fn bytes_by_tenant(&self) -> impl Iterator<Item = (&TenantId, usize)> {
        self.bytes_by_tenant.iter().map(|(tenant, bytes)| (tenant, *bytes))
    }

    /// Adds a call, and gives the memory that it takes.
    pub(super) fn push(&mut self, record: &Record, status: CallStatus, payloads: Option<SealedPayloads>) -> usize {
        let (text_before, status) = (self.text.len(), db::word(status));
        let [user, request_id, key_id] =
            [&record.user, &record.request_id, &record.key_id].map(|text| text.as_deref().unwrap_or_default());
        let trace_id = record.trace_id.as_deref().unwrap_or_default();
        let texts =
            [&record.tenant, &*record.id, user, &record.server, &record.tool, &status, request_id, key_id, trace_id];
        let texts = texts.map(|text| {
            self.text.push_str(text);
            self.text.len() - text.len()..self.text.len()
        });
        let bytes =
            size_of::<Row>() + self.text.len() - text_before + payloads.as_ref().map_or(0, SealedPayloads::bytes);
        let payloads = payloads.map(Box::new);
        self.rows.push(Row { texts, created_at: record.created_at, finished_at: Utc::now(), payloads });
        self.bytes += bytes;
        *self.bytes_by_tenant.entry(record.tenant.clone()).or_default() += bytes;
        bytes
    }

    /// Writes the calls that pass a test of their tenant, their user and when they were made.
    pub(super) async fn write(
        &self,
        gateway: &Gateway,
        is_kept: impl Fn(&str, &str, DateTime<Utc>) -> bool,
    ) -> Result<()> {
        let text = |row: &Row, place: usize| &self.text[row.texts[place].clone()];
        let rows: Vec<_> =
            self.rows.iter().filter(|row| is_kept(text(row, TENANT), text(row, USER), row.created_at)).collect();
        // The subquery leaves out a tenant that is deleted or being deleted, and keeps the others from that meanwhile.
        let mut insert = sqlx::query(
            "WITH logged AS (
                 INSERT INTO calls (tenant_id, id, end_user, server, tool, status, request_id, key_id, trace_id,
                                    created_at, finished_at, error, arguments, result)
                 SELECT * FROM unnest($1::text[], $2::text[], $3::text[], $4::text[], $5::text[], $6::text[],
                                      array_replace($7::text[], '', NULL), array_replace($8::text[], '', NULL),
                                      array_replace($9::text[], '', NULL), $10::timestamptz[], $11::timestamptz[],
                                      $12::bytea[], $13::bytea[], $14::bytea[]) AS entry (tenant_id)
                 WHERE tenant_id IN (SELECT tenant_id FROM tenants WHERE tenant_id = ANY($1) FOR KEY SHARE SKIP LOCKED)
                 ON CONFLICT DO NOTHING RETURNING tenant_id, end_user, server, status, finished_at)
             INSERT INTO usage (tenant_id, day, end_user, server, calls, failed_calls)
             SELECT tenant_id, (finished_at AT TIME ZONE 'UTC')::date, end_user, server, count(*),
                    count(*) FILTER (WHERE status <> 'succeeded')
             FROM logged GROUP BY 1, 2, 3, 4",
        );
        for place in 0..TEXTS {
            insert = insert.bind(column(&rows, |row| text(row, place)));
        }
        let insert = insert
            .bind(column(&rows, |row| row.created_at))
            .bind(column(&rows, |row| row.finished_at))
            .bind(column(&rows, |row| row.payloads.as_ref()?.error.as_deref()))
            .bind(column(&rows, |row| row.payloads.as_ref()?.arguments.as_deref()))
            .bind(column(&rows, |row| row.payloads.as_ref()?.result.as_deref()));
        let mut tx = gateway.db.begin_system().await?;
        insert.execute(&mut *tx).await?;
        tx.commit().await
    }
}

fn column<'a, T>(rows: &[&'a Row], value: impl Fn(&'a Row) -> T) -> Vec<T> {
    rows.iter().copied().map(value).collect()
}
