//! Reads durable calls, with their results and actions.

use std::collections::HashMap;

use chrono::{DateTime, Utc};
use futures_util::TryStreamExt;
use toolway_mcp::RawJson;

use crate::{
    actions::{self, LISTED_BYTES, WHOLE, has_actions},
    base::{CallId, KeyId, Result, RunId, Source, json},
    calls::{Call, CallStatus, query::ListQuery},
    failure::{Failure, StoredFailure},
    store::{
        EmptyAsNone, Tx,
        idempotency::{self, find_key_holder_sql},
        row, rows_by,
    },
    vault::{PayloadColumn, PayloadKey},
};

row! {
    /// The columns that the API shows. The call log is read into this type too.
    pub(in crate::calls) struct CallRow {
        id: CallId,
        end_user: EmptyAsNone,
        server: String,
        tool: String,
        source_server: Option<String>,
        source_tool: Option<String>,
        rules: Vec<String>,
        attributes: Option<Vec<u8>>,
        status: CallStatus,
        run_id: Option<RunId>,
        arguments: Option<Vec<u8>>,
        /// `None` also if the result is in `result_parts`, or is longer than was asked for.
        result: Option<Vec<u8>>,
        result_bytes: Option<i32>,
        error: Option<Vec<u8>>,
        session_reset: bool,
        request_id: Option<String>,
        key_id: Option<KeyId>,
        trace_id: Option<String>,
        created_at: DateTime<Utc>,
        finished_at: Option<DateTime<Utc>>,
        has_actions: bool,
    }
}

impl CallRow {
    /// The call without its actions.
    pub(in crate::calls) fn open(self, key: &PayloadKey) -> Result<Call> {
        let id = &self.id;
        let error: Option<StoredFailure> =
            key.open_optional_json(PayloadColumn::CALL_ERROR.of(id), self.error.as_deref())?;
        Ok(Call {
            arguments: key.open_optional_raw(PayloadColumn::CALL_ARGUMENTS.of(id), self.arguments.as_deref())?,
            result: key.open_optional_raw(PayloadColumn::CALL_RESULT.of(id), self.result.as_deref())?,
            error: error.map(Failure::from),
            actions: Vec::new(),
            attributes: key
                .open_optional_json(PayloadColumn::CALL_ATTRIBUTES.of(id), self.attributes.as_deref())?
                .unwrap_or_default(),
            source: Source::of(self.source_server, self.source_tool),
            rules: self.rules,
            id: self.id,
            server: self.server,
            tool: self.tool,
            user: self.end_user.into_string(),
            run_id: self.run_id,
            status: self.status,
            request_id: self.request_id,
            key_id: self.key_id,
            trace_id: self.trace_id,
            created_at: self.created_at,
            finished_at: self.finished_at,
            session_reset: self.session_reset,
        })
    }
}

/// A query for [`CallRow`]s. `$1` is the most bytes to read of the arguments or the result.
macro_rules! select_calls {
    ($from:expr, $rest:literal) => {
        sqlx::query_as(concat!(
            "SELECT id, end_user, server, tool, status, run_id, result_bytes, error, session_reset, request_id, key_id,
                    trace_id, created_at, finished_at, source_server, source_tool, rules, attributes,
                    CASE WHEN opened_length(arguments) <= $1 THEN arguments END AS arguments,
                    CASE WHEN opened_length(result) <= $1 THEN result END AS result, ",
            has_actions!("call_id", "calls.id"),
            " AS has_actions FROM ",
            $from,
            " AS calls ",
            $rest
        ))
    };
}

/// Opens the rows, and adds each call's actions and its long result.
async fn complete(tx: &mut Tx, rows: Vec<CallRow>, max_bytes: i32) -> Result<Vec<Call>> {
    if rows.is_empty() {
        return Ok(Vec::new());
    }
    let ids: Vec<_> = rows.iter().filter(|row| row.has_actions).map(|row| row.id.clone()).collect();
    let mut actions_by_call = HashMap::<_, Vec<_>>::new();
    for action in actions::of_calls(tx, &ids, max_bytes).await? {
        actions_by_call.entry(action.call_id.clone()).or_default().push(action);
    }

    let key = tx.payload_key().await?;
    let mut calls = Vec::with_capacity(rows.len());
    for row in rows {
        let result_bytes = row.result_bytes;
        let mut call = row.open(&key)?;
        if call.result.is_none()
            && let Some(bytes) = result_bytes.filter(|bytes| *bytes <= max_bytes)
        {
            call.result = Some(read_parts(tx, &call.id, bytes as usize).await?);
        }
        call.actions = actions_by_call.remove(&Some(call.id.clone())).unwrap_or_default();
        calls.push(call);
    }
    Ok(calls)
}

async fn read_parts(tx: &mut Tx, id: &CallId, bytes: usize) -> Result<RawJson> {
    let key = tx.payload_key().await?;
    let query =
        sqlx::query_as::<_, (i32, Vec<u8>)>("SELECT place, part FROM result_parts WHERE call_id = $1 ORDER BY place");
    let mut parts = query.bind(id).fetch(&mut **tx);

    let mut result = Vec::with_capacity(bytes);
    while let Some((place, sealed)) = parts.try_next().await? {
        result.extend_from_slice(&key.open(PayloadColumn::RESULT_PART.at(id, place.into()), &sealed)?);
    }
    RawJson::parse_stored(result).map_err(json::unreadable("result"))
}

pub(in crate::calls) async fn get(tx: &mut Tx, id: &CallId) -> Result<Option<Call>> {
    Ok(by_ids(tx, std::slice::from_ref(id)).await?.pop())
}

/// Like [`get`], but longer payloads than `max_bytes` are left out.
pub(in crate::calls) async fn get_within(tx: &mut Tx, id: &CallId, max_bytes: i32) -> Result<Option<Call>> {
    let rows = select_calls!("calls", "WHERE id = $2").bind(max_bytes).bind(id).fetch_all(&mut **tx).await?;
    Ok(complete(tx, rows, max_bytes).await?.pop())
}

pub(crate) async fn by_ids(tx: &mut Tx, ids: &[CallId]) -> Result<Vec<Call>> {
    let query = select_calls!(rows_by!("calls", "id"), "ORDER BY id").bind(WHOLE).bind(ids);
    let rows = query.fetch_all(&mut **tx).await?;
    complete(tx, rows, WHOLE).await
}

pub(crate) async fn of_runs(tx: &mut Tx, runs: &[RunId], max_bytes: i32) -> Result<Vec<Call>> {
    let query = select_calls!(rows_by!("calls", "run_id"), "ORDER BY id").bind(max_bytes).bind(runs);
    let rows = query.fetch_all(&mut **tx).await?;
    complete(tx, rows, max_bytes).await
}

pub(crate) async fn unfinished_of_run(tx: &mut Tx, run: &RunId) -> Result<Vec<CallId>> {
    let query = sqlx::query_scalar("SELECT id FROM calls WHERE run_id = $1 AND finished_at IS NULL");
    Ok(query.bind(run).fetch_all(&mut **tx).await?)
}

/// The planner expects two filters to match few rows, and would collect all of those with a bitmap scan. An index scan
/// in the order of the ids can stop as soon as it has a page.
pub(in crate::calls) async fn prefer_ordered_scans(tx: &mut Tx) -> Result<()> {
    sqlx::raw_sql("SET LOCAL enable_bitmapscan = off").execute(&mut **tx).await?;
    Ok(())
}

pub(in crate::calls) async fn list(tx: &mut Tx, query: &ListQuery<'_>) -> Result<Vec<Call>> {
    let rows = select_calls!(
        "calls",
        "WHERE ($2::text IS NULL OR id < $2) AND ($12::text IS NULL OR (rules <> '{}' AND $12 = ANY(rules)))
           AND ($3::text IS NULL OR CASE WHEN $11 THEN source_server ELSE server END = $3)
           AND ($4::text IS NULL OR CASE WHEN $11 THEN source_tool ELSE tool END = $4)
           AND ($5::text IS NULL OR end_user = $5)
           AND ($6::text IS NULL OR status = $6) AND ($7::text IS NULL OR run_id = $7)
           AND ($8::timestamptz IS NULL OR id >= first_call_id($8))
           AND ($9::timestamptz IS NULL OR id < first_call_id($9))
         ORDER BY id DESC LIMIT $10"
    )
    // It is planned anew each time, so that the filters which are set can use their indexes.
    .persistent(false)
    .bind(LISTED_BYTES)
    .bind(query.cursor)
    .bind(&query.filter.server)
    .bind(&query.filter.tool)
    .bind(query.user)
    .bind(query.filter.status)
    .bind(&query.filter.run_id)
    .bind(query.filter.since)
    .bind(query.filter.until)
    .bind(query.limit)
    .bind(query.by_source)
    .bind(&query.filter.rule)
    .fetch_all(&mut **tx)
    .await?;
    complete(tx, rows, LISTED_BYTES).await
}

/// Why a call did not succeed. It is `None` for a call that succeeded or has not ended.
pub(crate) async fn error_of(tx: &mut Tx, id: &CallId) -> Result<Option<StoredFailure>> {
    let query = sqlx::query_scalar::<_, Option<Vec<u8>>>("SELECT error FROM calls WHERE id = $1");
    let sealed = query.bind(id).fetch_optional(&mut **tx).await?.flatten();
    tx.payload_key().await?.open_optional_json(PayloadColumn::CALL_ERROR.of(id), sealed.as_deref())
}

/// The call that holds an idempotency key.
pub(in crate::calls) struct KeyHolder {
    pub(in crate::calls) id: CallId,
    pub(in crate::calls) server: String,
    pub(in crate::calls) tool: String,
    pub(in crate::calls) source: Option<Source>,
    pub(in crate::calls) arguments: Option<RawJson>,
    pub(in crate::calls) request_digest: Option<String>,
    pub(in crate::calls) status: CallStatus,
}

row! {
    struct KeyHolderRow {
        server: String,
        tool: String,
        source_server: Option<String>,
        source_tool: Option<String>,
        request_digest: Option<String>,
        arguments: Option<Vec<u8>>,
        status: CallStatus,
    }
}

/// A key that has run out is freed instead, once `tx` commits.
pub(in crate::calls) async fn key_holder(tx: &mut Tx, user: &str, key: &str) -> Result<Option<KeyHolder>> {
    let holder: Option<CallId> = idempotency::find_holder(tx, find_key_holder_sql!("calls"), user, key).await?;
    let Some(id) = holder else { return Ok(None) };
    let query = sqlx::query_as::<_, KeyHolderRow>(
        "SELECT server, tool, source_server, source_tool, request_digest, arguments, status FROM calls WHERE id = $1",
    );
    let Some(row) = query.bind(&id).fetch_optional(&mut **tx).await? else { return Ok(None) };

    let payload_key = tx.payload_key().await?;
    let arguments = payload_key.open_optional_raw(PayloadColumn::CALL_ARGUMENTS.of(&id), row.arguments.as_deref())?;
    Ok(Some(KeyHolder {
        id,
        server: row.server,
        tool: row.tool,
        source: Source::of(row.source_server, row.source_tool),
        request_digest: row.request_digest,
        arguments,
        status: row.status,
    }))
}
