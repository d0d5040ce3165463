//! The SQL for the table `call_log`.
//!
//! The table is partitioned by ranges of ids, and an id begins with its call's time. Queries are planned anew each
//! time, so that Postgres opens only the partitions that they need.

use std::collections::HashMap;

use chrono::NaiveDate;

use super::batch::LoggedCall;
use crate::{
    actions::{LISTED_BYTES, WHOLE},
    base::{CallId, Result, Status, TenantId},
    calls::{Call, durable::CallRow, query::ListQuery},
    records::usage::{self, CallCount},
    store::{Db, Tx},
};

/// Whether a tenant's calls can be written now.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum TenantState {
    Writable,
    /// Someone holds a lock on its row, for which an insert would have to wait.
    Locked,
    Deleted,
}

/// Keeps the rows of these tenants from being deleted until the transaction ends. Deleted tenants are left out.
pub(super) async fn lock_tenants(tx: &mut Tx, tenants: Vec<&TenantId>) -> Result<HashMap<TenantId, TenantState>> {
    let rows: Vec<(TenantId, bool)> = sqlx::query_as(
        "WITH free AS MATERIALIZED (SELECT tenant_id FROM tenants WHERE tenant_id = ANY($1) FOR KEY SHARE SKIP LOCKED)
         SELECT tenant_id, tenant_id IN (TABLE free) FROM tenants WHERE tenant_id = ANY($1) AND deleted_at IS NULL",
    )
    .bind(tenants)
    .fetch_all(&mut **tx)
    .await?;
    let state = |is_free| if is_free { TenantState::Writable } else { TenantState::Locked };
    Ok(rows.into_iter().map(|(tenant, is_free)| (tenant, state(is_free))).collect())
}

/// Appends calls to the log and counts them in usage. A call that is there already is not counted again.
pub(super) async fn insert<'a>(tx: &mut Tx, calls: &'a [LoggedCall<'a>]) -> Result<()> {
    let texts = |text: fn(&'a LoggedCall<'a>) -> &'a str| calls.iter().map(text).collect::<Vec<_>>();
    let payloads = |payload: fn(&'a LoggedCall<'a>) -> Option<&'a [u8]>| calls.iter().map(payload).collect::<Vec<_>>();

    // A request that broke off is queued as failed, although its call may have become durable. It is left out if
    // `calls` has a row for it.
    let insert = sqlx::query_as::<_, CallCount>(
        "WITH logged AS (
             INSERT INTO call_log (tenant_id, id, status, end_user, server, tool, request_id, key_id, trace_id,
                                   created_at, finished_at, error, arguments, result, attributes, source_server,
                                   source_tool, rules)
             SELECT tenant_id, id, status, end_user, server, tool, request_id, key_id, trace_id, created_at,
                    finished_at, error, arguments, result, attributes, nullif(source_server, ''),
                    nullif(source_tool, ''), string_to_array(nullif(rules, ''), ',')
             FROM unnest($1::text[], $2::text[], $3::text[], $4::text[], $5::text[], $6::text[],
                         array_replace($7::text[], '', NULL), array_replace($8::text[], '', NULL),
                         array_replace($9::text[], '', NULL), $10::timestamptz[], $11::timestamptz[], $12::bytea[],
                         $13::bytea[], $14::bytea[], $15::bytea[], $16::text[], $17::text[], $18::text[])
                  AS entry (tenant_id, id, status, end_user, server, tool, request_id, key_id, trace_id, created_at,
                            finished_at, error, arguments, result, attributes, source_server, source_tool, rules)
             WHERE status = 'succeeded' OR NOT EXISTS (
                 SELECT FROM calls WHERE calls.tenant_id = entry.tenant_id AND calls.id = entry.id OFFSET 0)
             ON CONFLICT DO NOTHING RETURNING tenant_id, end_user, server, status, finished_at)
         SELECT tenant_id AS tenant, (finished_at AT TIME ZONE 'UTC')::date AS day, end_user AS user, server,
                count(*) AS calls, count(*) FILTER (WHERE status <> 'succeeded') AS failed_calls
         FROM logged GROUP BY 1, 2, 3, 4",
    )
    .bind(texts(|call| call.tenant))
    .bind(texts(|call| call.id))
    .bind(texts(|call| call.status.as_str()))
    .bind(texts(|call| call.user))
    .bind(texts(|call| call.server))
    .bind(texts(|call| call.tool))
    .bind(texts(|call| call.request_id))
    .bind(texts(|call| call.key_id))
    .bind(texts(|call| call.trace_id))
    .bind(calls.iter().map(|call| call.created_at).collect::<Vec<_>>())
    .bind(calls.iter().map(|call| call.finished_at).collect::<Vec<_>>())
    .bind(payloads(|call| call.payloads?.error.as_deref()))
    .bind(payloads(|call| call.payloads?.arguments.as_deref()))
    .bind(payloads(|call| call.payloads?.result.as_deref()))
    .bind(payloads(|call| call.payloads?.attributes.as_deref()))
    .bind(texts(|call| call.source_server))
    .bind(texts(|call| call.source_tool))
    .bind(texts(|call| call.rules));

    let counts = insert.fetch_all(&mut **tx).await?;
    usage::add_calls(tx, &counts).await
}

/// A query for [`CallRow`]s. `$1` is the most bytes to read of the arguments or the result. `$2` is the tenant's
/// retention in days: older calls are hidden until their partition is dropped.
macro_rules! select_logged {
    ($rest:literal) => {
        sqlx::query_as::<_, CallRow>(concat!(
            "SELECT id, end_user, server, tool, status, error, request_id, key_id, trace_id, created_at, finished_at,
                    source_server, source_tool, coalesce(rules, '{}') AS rules, attributes,
                    NULL::text AS run_id, NULL::integer AS result_bytes, false AS session_reset,
                    CASE WHEN opened_length(arguments) <= $1 THEN arguments END AS arguments,
                    CASE WHEN opened_length(result) <= $1 THEN result END AS result
             FROM call_log WHERE id >= first_call_id(now() - make_interval(days => $2)) ",
            $rest
        ))
        .persistent(false)
    };
}

pub(in crate::calls) async fn get(tx: &mut Tx, id: &CallId, retention_days: u32) -> Result<Option<Call>> {
    let query = select_logged!("AND id = $3").bind(WHOLE).bind(retention_days.cast_signed()).bind(id);
    let Some(row) = query.fetch_optional(&mut **tx).await? else { return Ok(None) };
    row.open(&tx.payload_key().await?).map(Some)
}

pub(in crate::calls) async fn list(tx: &mut Tx, query: &ListQuery<'_>, retention_days: u32) -> Result<Vec<Call>> {
    // Every call here has ended, and none is part of a run.
    if query.filter.run_id.is_some() || query.filter.status.is_some_and(|status| !status.is_final()) {
        return Ok(Vec::new());
    }
    let rows = select_logged!(
        "AND ($3::text IS NULL OR id < $3) AND ($12::text IS NULL OR (rules IS NOT NULL AND $12 = ANY(rules)))
         AND ($4::text IS NULL OR CASE WHEN $11 THEN source_server ELSE server END = $4)
         AND ($5::text IS NULL OR CASE WHEN $11 THEN source_tool ELSE tool END = $5)
         AND ($6::text IS NULL OR end_user = $6) AND ($7::text IS NULL OR status = $7)
         AND ($8::timestamptz IS NULL OR id >= first_call_id($8))
         AND ($9::timestamptz IS NULL OR id < first_call_id($9))
         ORDER BY id DESC LIMIT $10"
    )
    .bind(LISTED_BYTES)
    .bind(retention_days.cast_signed())
    .bind(query.cursor)
    .bind(&query.filter.server)
    .bind(&query.filter.tool)
    .bind(query.user)
    .bind(query.filter.status)
    .bind(query.filter.since)
    .bind(query.filter.until)
    .bind(query.limit)
    .bind(query.by_source)
    .bind(&query.filter.rule)
    .fetch_all(&mut **tx)
    .await?;

    let key = tx.payload_key().await?;
    rows.into_iter().map(|row| row.open(&key)).collect()
}

pub(in crate::calls) async fn delete_user(db: &Db, tenant: &TenantId, user: &str) -> Result<()> {
    let delete = "DELETE FROM call_log WHERE id = ANY(ARRAY(SELECT id FROM call_log WHERE end_user = $1 LIMIT 10000))";
    db.in_batches(Some(tenant), || sqlx::query(delete).persistent(false).bind(user)).await
}

pub(in crate::calls) async fn delete_tenant(db: &Db, tenant: &TenantId) -> Result<()> {
    let delete = "DELETE FROM call_log
                  WHERE id = ANY(ARRAY(SELECT id FROM call_log ORDER BY id LIMIT 10000 FOR UPDATE SKIP LOCKED))";
    db.in_batches(Some(tenant), || sqlx::query(delete).persistent(false)).await
}

/// Deletes, row by row, the calls that expired more than `grace_hours` ago and whose partitions could not be dropped.
pub(super) async fn delete_expired(db: &Db, retentions: &[(TenantId, i32)], grace_hours: i32) -> Result<()> {
    let (tenants, days): (Vec<_>, Vec<_>) = retentions.iter().cloned().unzip();
    let due: Vec<(TenantId, CallId)> = sqlx::query_as(
        "SELECT tenant, cutoff FROM unnest($1::text[], $2::integer[]) AS retention (tenant, days),
                                    first_call_id(now() - make_interval(days => days, hours => $3)) AS cutoff
         WHERE EXISTS (SELECT FROM call_log WHERE tenant_id = tenant AND id < cutoff OFFSET 0)",
    )
    .persistent(false)
    .bind(tenants)
    .bind(days)
    .bind(grace_hours)
    .fetch_all(&mut *db.begin_long(None).await?)
    .await?;

    let delete = "DELETE FROM call_log
                  WHERE id < $1 AND id = ANY(ARRAY(SELECT id FROM call_log WHERE id < $1 ORDER BY id LIMIT 10000))";
    for (tenant, cutoff) in due {
        db.in_batches(Some(&tenant), || sqlx::query(delete).persistent(false).bind(&cutoff)).await?;
    }
    Ok(())
}

/// The database's date, in UTC.
pub(super) async fn today(tx: &mut Tx) -> Result<NaiveDate> {
    Ok(sqlx::query_scalar("SELECT (now() AT TIME ZONE 'UTC')::date").fetch_one(&mut **tx).await?)
}

/// The day on which each partition ends, the oldest first. A partition holds the calls from before that day.
pub(super) async fn partition_ends(tx: &mut Tx) -> Result<Vec<NaiveDate>> {
    let ends = sqlx::query_scalar(
        "SELECT to_date(right(relname, 8), 'YYYYMMDD') FROM pg_inherits JOIN pg_class ON pg_class.oid = inhrelid
         WHERE inhparent = 'call_log'::regclass AND relname ~ '^call_log_until_[0-9]{8}$' ORDER BY 1",
    );
    Ok(ends.fetch_all(&mut **tx).await?)
}

/// Whether any of these tenants has a call from before this day.
pub(super) async fn any_call_before(tx: &mut Tx, tenants: &[&TenantId], day: NaiveDate) -> Result<bool> {
    let any = sqlx::query_scalar(
        "SELECT EXISTS (SELECT FROM unnest($1::text[]) AS tenant WHERE EXISTS (
             SELECT FROM call_log
             WHERE tenant_id = tenant AND id < first_call_id($2::date::timestamp AT TIME ZONE 'UTC') OFFSET 0))",
    );
    Ok(any.persistent(false).bind(tenants).bind(day).fetch_one(&mut **tx).await?)
}

/// Returns `false` if the table is busy, or if another worker got there first.
pub(super) async fn add_partition(db: &Db, first_day: NaiveDate, end_day: NaiveDate) -> Result<bool> {
    let mut tx = db.begin_system().await?;
    let add = sqlx::query_scalar("SELECT add_call_log_partition($1, $2)").bind(first_day).bind(end_day);
    let is_added = add.fetch_one(&mut *tx).await?;
    tx.commit().await?;
    Ok(is_added)
}

/// Returns `false` if the table is busy, or if another worker got there first.
pub(super) async fn drop_partition(db: &Db, end_day: NaiveDate) -> Result<bool> {
    let mut tx = db.begin_system().await?;
    let is_dropped = sqlx::query_scalar("SELECT drop_call_log_partition($1)").bind(end_day).fetch_one(&mut *tx).await?;
    tx.commit().await?;
    Ok(is_dropped)
}
