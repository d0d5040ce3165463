//! The SQL for the table `call_log`.
//!
//! The table is partitioned by ranges of ids, and an id begins with its call's time. Queries are planned anew each
//! time, so that Postgres opens only the partitions that they need.

mod read;

use std::collections::HashMap;

use chrono::NaiveDate;

pub(in crate::calls) use self::read::{get, list};
use super::packs::PackedRow;
use crate::{
    base::{CallId, Result, TenantId},
    records::usage::{self, CallCount},
    store::{Db, Pace, Tx, column},
    tenants::retention_is_at_most,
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
pub(super) async fn insert(tx: &mut Tx, rows: &[PackedRow<'_>]) -> Result<()> {
    // A request that broke off is queued as failed, although its call may have become durable. It is left out if
    // `calls` has a row for it.
    let insert = sqlx::query_as::<_, CallCount>(
        "WITH logged AS (
             INSERT INTO call_log (tenant_id, id, status, end_user, server, tool, request_id, key_id, trace_id,
                                   created_at, finished_at, error, arguments, result, attributes, source_server,
                                   source_tool, rules, call_count, earlier_calls)
             SELECT tenant_id, id, status, end_user, server, tool, request_id, key_id, trace_id, created_at,
                    finished_at, error, arguments, result, attributes, nullif(source_server, ''),
                    nullif(source_tool, ''), string_to_array(nullif(rules, ''), ','), call_count, earlier_calls
             FROM unnest($1::text[], $2::text[], $3::text[], $4::text[], $5::text[], $6::text[],
                         array_replace($7::text[], '', NULL), array_replace($8::text[], '', NULL),
                         array_replace($9::text[], '', NULL), $10::timestamptz[], $11::timestamptz[], $12::bytea[],
                         $13::bytea[], $14::bytea[], $15::bytea[], $16::text[], $17::text[], $18::text[],
                         $19::smallint[], $20::text[])
                  AS entry (tenant_id, id, status, end_user, server, tool, request_id, key_id, trace_id, created_at,
                            finished_at, error, arguments, result, attributes, source_server, source_tool, rules,
                            call_count, earlier_calls)
             WHERE status = 'succeeded' OR NOT EXISTS (
                 SELECT FROM calls WHERE calls.tenant_id = entry.tenant_id AND calls.id = entry.id OFFSET 0)
             ON CONFLICT DO NOTHING RETURNING tenant_id, end_user, server, status, finished_at, call_count)
         SELECT tenant_id AS tenant, (finished_at AT TIME ZONE 'UTC')::date AS day, end_user AS user, server,
                sum(call_count) AS calls, count(*) FILTER (WHERE status <> 'succeeded') AS failed_calls
         FROM logged GROUP BY 1, 2, 3, 4",
    )
    .bind(column(rows, |row| row.call.tenant.as_str()))
    .bind(column(rows, |row| row.call.id))
    .bind(column(rows, |row| row.call.status.as_str()))
    .bind(column(rows, |row| row.call.user))
    .bind(column(rows, |row| row.call.server))
    .bind(column(rows, |row| row.call.tool))
    .bind(column(rows, |row| row.call.request_id))
    .bind(column(rows, |row| row.call.key_id))
    .bind(column(rows, |row| row.call.trace_id))
    .bind(column(rows, |row| row.call.created_at))
    .bind(column(rows, |row| row.call.finished_at))
    .bind(column(rows, |row| row.call.payloads?.error.as_deref()))
    .bind(column(rows, |row| row.call.payloads?.arguments.as_deref()))
    .bind(column(rows, |row| row.call.payloads?.result.as_deref()))
    .bind(column(rows, |row| row.call.payloads?.attributes.as_deref()))
    .bind(column(rows, |row| row.call.source_server))
    .bind(column(rows, |row| row.call.source_tool))
    .bind(column(rows, |row| row.call.rules))
    .bind(column(rows, |row| row.call_count))
    .bind(column(rows, |row| row.earlier_calls.as_deref()));

    let counts = insert.fetch_all(&mut **tx).await?;
    usage::add_calls(tx, &counts).await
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
pub(super) async fn delete_expired(
    db: &Db,
    retentions: &[(TenantId, i32)],
    grace_hours: i32,
    pace: &mut Pace,
) -> Result<()> {
    let (tenants, days): (Vec<_>, Vec<_>) = retentions.iter().cloned().unzip();
    let due: Vec<(TenantId, i32, CallId)> = sqlx::query_as(
        "SELECT tenant, days, cutoff FROM unnest($1::text[], $2::integer[]) AS retention (tenant, days),
                                          first_call_id(now() - make_interval(days => days, hours => $3)) AS cutoff
         WHERE EXISTS (SELECT FROM call_log WHERE tenant_id = tenant AND id < cutoff OFFSET 0)",
    )
    .persistent(false)
    .bind(tenants)
    .bind(days)
    .bind(grace_hours)
    .fetch_all(&mut *db.begin_long(None).await?)
    .await?;

    for (tenant, days, cutoff) in due {
        delete_before(db, &tenant, days, &cutoff, pace).await?;
    }
    Ok(())
}

/// Each batch starts where the last one ended, and not at the entries that the earlier ones have left in the index.
async fn delete_before(db: &Db, tenant: &TenantId, days: i32, cutoff: &CallId, pace: &mut Pace) -> Result<()> {
    const DELETE: &str = concat!(
        "WITH batch AS (SELECT id FROM call_log WHERE id > $1 AND id < $2 ORDER BY id LIMIT 2000),
              last AS (SELECT max(id) AS id FROM batch WHERE ",
        retention_is_at_most!("$3"),
        "), deleted AS (DELETE FROM call_log WHERE id > $1 AND id < $2 AND id <= (TABLE last))
         TABLE last"
    );

    let mut after = CallId::from("");
    loop {
        let mut tx = db.begin_long(Some(tenant)).await?;
        let delete = sqlx::query_scalar(DELETE).persistent(false).bind(&after).bind(cutoff).bind(days);
        let Some(last) = delete.fetch_one(&mut *tx).await? else { return Ok(()) };
        tx.commit().await?;
        after = last;
        pace.pause().await;
    }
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
