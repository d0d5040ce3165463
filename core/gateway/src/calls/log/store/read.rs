//! Reads calls from the log. A row's id is that of its newest call, so a call is in its own row or in a later one.

use chrono::{DateTime, Utc};
use sqlx::{FromRow, Row, postgres::PgRow};

use crate::{
    actions::{LISTED_BYTES, WHOLE},
    base::{CallId, Result, Status},
    calls::{Call, durable::CallRow, log::packs, query::ListQuery},
    store::{Statement, Tx},
};

/// A query for [`CallRow`]s and their `earlier_calls`. `$1` is the most bytes to read of the arguments or the result.
/// `$2` is the tenant's retention in days: older calls are hidden until their partition is dropped.
macro_rules! select_logged {
    ($rest:literal) => {
        sqlx::query(concat!(
            "SELECT id, end_user, server, tool, status, error, request_id, key_id, trace_id, created_at, finished_at,
                    source_server, source_tool, coalesce(rules, '{}') AS rules, attributes, earlier_calls,
                    NULL::text AS run_id, NULL::integer AS result_bytes, false AS session_reset, false AS has_actions,
                    CASE WHEN opened_length(arguments) <= $1 THEN arguments END AS arguments,
                    CASE WHEN opened_length(result) <= $1 THEN result END AS result
             FROM call_log WHERE id >= first_call_id(now() - make_interval(days => $2)) ",
            $rest
        ))
        .persistent(false)
    };
}

pub(in crate::calls) async fn get(tx: &mut Tx, id: &CallId, retention_days: u32) -> Result<Option<Call>> {
    let retention_days = retention_days.cast_signed();
    let own_row = select_logged!("AND id = $3").bind(WHOLE).bind(retention_days).bind(id);
    let mut found = newest_calls(tx, own_row, |call| call.id == *id, 1).await?;
    if found.is_empty()
        && let Some(time) = id.time()
    {
        let later_rows = select_logged!("AND id > $3 AND id < first_call_id($4) AND strpos(earlier_calls, $3) > 0");
        let later_rows = later_rows.bind(WHOLE).bind(retention_days).bind(id).bind(packs::slot_end(time));
        found = newest_calls(tx, later_rows, |call| call.id == *id, 1).await?;
    }
    Ok(found.pop())
}

/// The newest calls that match. It may return more than the limit, and some twice.
pub(in crate::calls) async fn list(tx: &mut Tx, query: &ListQuery<'_>, retention_days: u32) -> Result<Vec<Call>> {
    let filter = query.filter;
    // Every call here has ended, and none is part of a run.
    if filter.run_id.is_some() || filter.status.is_some_and(|status| !status.is_final()) {
        return Ok(Vec::new());
    }
    let is_in_range = |call: &Call| {
        query.cursor.is_none_or(|cursor| call.id.as_str() < cursor)
            && filter.since.is_none_or(|since| call.created_at.timestamp_micros() >= since.timestamp_micros())
            && filter.until.is_none_or(|until| call.created_at.timestamp_micros() < until.timestamp_micros())
    };
    let limit = query.limit as usize;

    let page = Rows { cursor: query.cursor, since: filter.since, until: filter.until, only_packed: false };
    let mut calls = newest_calls(tx, select(query, retention_days, page), is_in_range, limit).await?;

    // A row just past the end of the range may have calls within it.
    let cursor_time = query.cursor.and_then(|cursor| CallId::from(cursor).time());
    if let Some(end) = cursor_time.into_iter().chain(filter.until).min() {
        let past_end = Rows { cursor: None, since: Some(end), until: Some(packs::slot_end(end)), only_packed: true };
        calls.extend(newest_calls(tx, select(query, retention_days, past_end), is_in_range, limit).await?);
    }
    Ok(calls)
}

/// Which of the rows that match a list's filter to read.
struct Rows<'a> {
    cursor: Option<&'a str>,
    since: Option<DateTime<Utc>>,
    until: Option<DateTime<Utc>>,
    /// Whether to read all rows that have several calls, instead of one page of any rows.
    only_packed: bool,
}

fn select<'a>(query: &ListQuery<'a>, retention_days: u32, rows: Rows<'a>) -> Statement<'a> {
    select_logged!(
        "AND ($3::text IS NULL OR id < $3) AND ($12::text IS NULL OR (rules IS NOT NULL AND $12 = ANY(rules)))
         AND ($4::text IS NULL OR CASE WHEN $11 THEN source_server ELSE server END = $4)
         AND ($5::text IS NULL OR CASE WHEN $11 THEN source_tool ELSE tool END = $5)
         AND ($6::text IS NULL OR end_user = $6) AND ($7::text IS NULL OR status = $7)
         AND ($8::timestamptz IS NULL OR id >= first_call_id($8))
         AND ($9::timestamptz IS NULL OR id < first_call_id($9)) AND (NOT $13 OR earlier_calls IS NOT NULL)
         ORDER BY id DESC LIMIT $10"
    )
    .bind(LISTED_BYTES)
    .bind(retention_days.cast_signed())
    .bind(rows.cursor)
    .bind(&query.filter.server)
    .bind(&query.filter.tool)
    .bind(query.user)
    .bind(query.filter.status)
    .bind(rows.since)
    .bind(rows.until)
    .bind((!rows.only_packed).then_some(query.limit))
    .bind(query.by_source)
    .bind(&query.filter.rule)
    .bind(rows.only_packed)
}

/// Of the calls in a query's rows, the newest `limit` that are wanted. The query sorts its rows newest first.
async fn newest_calls(
    tx: &mut Tx,
    query: Statement<'_>,
    is_wanted: impl Fn(&Call) -> bool,
    limit: usize,
) -> Result<Vec<Call>> {
    let rows: Vec<PgRow> = query.fetch_all(&mut **tx).await?;
    let key = tx.payload_key().await?;
    let mut calls: Vec<Call> = Vec::new();
    for row in rows {
        let newest = CallRow::from_row(&row)?.open(&key)?;
        if calls.len() == limit && calls.last().is_some_and(|oldest| oldest.id > newest.id) {
            break;
        }
        calls.extend(packs::unpack(newest, row.try_get("earlier_calls")?)?.into_iter().filter(&is_wanted));
        calls.sort_by(|a, b| b.id.cmp(&a.id));
        calls.truncate(limit);
    }
    Ok(calls)
}
