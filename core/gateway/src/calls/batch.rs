//! Calls that wait to be logged, and the statement that writes them.

use std::ops::Range;

use chrono::{DateTime, Utc};

use super::{CallStatus, Record};
use crate::{Gateway, Result, db};

/// The text columns, in the statement's order.
const TEXTS: usize = 7;
const TENANT: usize = 0;
const USER: usize = 2;

/// All texts share one buffer. Thousands of small allocations, kept for a while and then freed by another thread,
/// would make every other allocation miss the processor's cache.
#[derive(Default)]
pub(super) struct Batch {
    text: String,
    rows: Vec<Row>,
}

struct Row {
    texts: [Range<usize>; TEXTS],
    created_at: DateTime<Utc>,
    finished_at: DateTime<Utc>,
}

impl Batch {
    pub(super) fn len(&self) -> usize {
        self.rows.len()
    }

    /// `error` is empty where there is none.
    pub(super) fn push(&mut self, record: &Record, status: CallStatus, error: &str) {
        let (user, status) = (record.user.as_deref().unwrap_or_default(), db::word(status));
        let texts = [&record.tenant, &*record.id, user, &record.server, &record.tool, &status, error].map(|text| {
            self.text.push_str(text);
            self.text.len() - text.len()..self.text.len()
        });
        self.rows.push(Row { texts, created_at: record.created_at, finished_at: Utc::now() });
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
                 INSERT INTO calls (tenant_id, id, end_user, server, tool, status, error, created_at, finished_at)
                 SELECT * FROM unnest($1::text[], $2::text[], $3::text[], $4::text[], $5::text[], $6::text[],
                                      array_replace($7::text[], '', NULL), $8::timestamptz[], $9::timestamptz[])
                     AS entry (tenant_id)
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
        let insert = insert.bind(column(&rows, |row| row.created_at)).bind(column(&rows, |row| row.finished_at));
        let mut tx = gateway.db.begin_system().await?;
        insert.execute(&mut *tx).await?;
        tx.commit().await
    }
}

fn column<T>(rows: &[&Row], value: impl Fn(&Row) -> T) -> Vec<T> {
    rows.iter().copied().map(value).collect()
}
