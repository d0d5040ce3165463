//! The rows of calls. Whoever changes a call locks it first, then its actions, then its run.

use std::{collections::HashMap, sync::Arc};

use futures_util::TryStreamExt;
use sqlx::{Row, postgres::PgRow};
use toolway_mcp::RawJson;

use super::{Answer, Call, CallStatus, own, reason};
use crate::{
    Failure, Gateway, Result, actions,
    cluster::Wake,
    db::{self, Columns, Tx},
    runs,
    vault::{PayloadColumn, PayloadKey},
};

/// The most that a list shows of arguments or a result.
pub(crate) const LISTED_BYTES: i32 = 64 * 1024;
pub(crate) const WHOLE: i32 = i32::MAX;
const MAX_LOGINS: i64 = 3;
const PART_BYTES: usize = 1024 * 1024;

/// A query for calls, whose `$1` is the most bytes to read of arguments or a result.
macro_rules! select_calls {
    ($from:expr, $rest:literal) => {
        sqlx::query(concat!(
            "SELECT id, end_user, server, tool, status, error, created_at, finished_at, run_id, session_reset,
                    request_id, key_id, trace_id, result_bytes,
                    CASE WHEN opened_length(arguments) <= $1 THEN arguments END AS arguments,
                    CASE WHEN opened_length(result) <= $1 THEN result END AS result FROM ",
            $from,
            " AS calls ",
            $rest
        ))
    };
}
pub(super) use select_calls;

fn read(key: &PayloadKey, row: &PgRow) -> Result<Call> {
    let id: &str = row.try_get("id")?;
    Ok(Call {
        id: id.to_owned(),
        server: row.try_get("server")?,
        tool: row.try_get("tool")?,
        user: row.user()?,
        run_id: row.try_get("run_id")?,
        status: row.word("status")?,
        arguments: key.raw(row, PayloadColumn::CALL_ARGUMENTS.of(id))?,
        result: key.raw(row, PayloadColumn::CALL_RESULT.of(id))?,
        error: key.json(row, PayloadColumn::CALL_ERROR.of(id))?,
        actions: Vec::new(),
        request_id: row.try_get("request_id")?,
        key_id: row.try_get("key_id")?,
        trace_id: row.try_get("trace_id")?,
        created_at: row.try_get("created_at")?,
        finished_at: row.try_get("finished_at")?,
        session_reset: row.try_get("session_reset")?,
    })
}

pub(super) async fn with_actions(tx: &mut Tx, rows: Vec<PgRow>, max_bytes: i32) -> Result<Vec<Call>> {
    let (key, mut calls) = (tx.payload_key().await?, Vec::new());
    for row in rows {
        let mut call = read(&key, &row)?;
        if let Some(bytes) =
            row.try_get::<Option<i32>, _>("result_bytes")?.filter(|it| call.result.is_none() && *it <= max_bytes)
        {
            call.result = Some(read_parts(tx, &call.id, bytes as usize).await?);
        }
        calls.push(call);
    }
    let places: HashMap<_, _> = calls.iter().enumerate().map(|(place, call)| (call.id.clone(), place)).collect();
    for action in actions::of_calls(tx, &places.keys().cloned().collect::<Vec<_>>(), max_bytes).await? {
        if let Some(call_id) = &action.call_id {
            calls[places[call_id]].actions.push(action);
        }
    }
    Ok(calls)
}

async fn read_parts(tx: &mut Tx, id: &str, bytes: usize) -> Result<RawJson> {
    let key = tx.payload_key().await?;
    let mut parts =
        sqlx::query("SELECT place, part FROM result_parts WHERE call_id = $1 ORDER BY place").bind(id).fetch(&mut **tx);
    let mut result = Vec::with_capacity(bytes);
    while let Some(row) = parts.try_next().await? {
        let field = PayloadColumn::RESULT_PART.at(id, row.try_get::<i32, _>("place")?.into());
        result.extend_from_slice(&key.bytes(&row, field)?.unwrap_or_default());
    }
    RawJson::parse_stored(result).map_err(db::unreadable("result"))
}

async fn write_parts(tx: &mut Tx, id: &str, result: &RawJson) -> Result<()> {
    let key = tx.payload_key().await?;
    for (place, part) in (0..).zip(result.as_bytes().chunks(PART_BYTES)) {
        let part = key.seal(PayloadColumn::RESULT_PART.at(id, i64::from(place)), part);
        let insert = "INSERT INTO result_parts SELECT tenant_id, id, $2, end_user, $3 FROM calls WHERE id = $1";
        sqlx::query(insert).bind(id).bind::<i32>(place).bind(part).execute(&mut **tx).await?;
    }
    Ok(())
}

pub(crate) async fn by_ids(tx: &mut Tx, ids: &[String]) -> Result<Vec<Call>> {
    let query = select_calls!(db::rows_by!("calls", "id"), "ORDER BY id").bind(WHOLE).bind(ids);
    let rows = query.fetch_all(&mut **tx).await?;
    with_actions(tx, rows, WHOLE).await
}

pub(super) async fn get(tx: &mut Tx, id: &str) -> Result<Option<Call>> {
    Ok(by_ids(tx, &[id.to_owned()]).await?.pop())
}

pub(crate) async fn of_runs(tx: &mut Tx, runs: &[String], max_bytes: i32) -> Result<Vec<Call>> {
    let query = select_calls!(db::rows_by!("calls", "run_id"), "ORDER BY id").bind(max_bytes).bind(runs);
    let rows = query.fetch_all(&mut **tx).await?;
    with_actions(tx, rows, max_bytes).await
}

/// Why a call did not succeed, if it has ended so.
pub(crate) async fn error_of(tx: &mut Tx, id: &str) -> Result<Option<Failure>> {
    let row = sqlx::query("SELECT error FROM calls WHERE id = $1").bind(id).fetch_optional(&mut **tx).await?;
    let key = tx.payload_key().await?;
    row.map_or(Ok(None), |row| key.json(&row, PayloadColumn::CALL_ERROR.of(id)))
}

/// Leaves of a run's calls what the log has of any call: all but the payloads. They then outlast the run.
pub(crate) async fn detach_from_run(tx: &mut Tx, run_id: &str) -> Result<()> {
    let key = tx.payload_key().await?;
    let failed = sqlx::query_scalar("SELECT id FROM calls WHERE run_id = $1 AND status <> 'succeeded'").bind(run_id);
    let failed: Vec<String> = failed.fetch_all(&mut **tx).await?;
    for id in failed {
        let reason = get(tx, &id).await?.and_then(Call::outcome).and_then(|outcome| reason(&id, &outcome));
        let sealed = reason.map(|reason| key.seal_json(PayloadColumn::CALL_ERROR.of(&id), &reason));
        sqlx::query("UPDATE calls SET error = $2 WHERE id = $1").bind(&id).bind(sealed).execute(&mut **tx).await?;
    }
    let detach = sqlx::query(
        "WITH detached AS (
             UPDATE calls SET run_id = NULL, caller = NULL, arguments = NULL, result = NULL, result_bytes = NULL
             WHERE run_id = $1 RETURNING id)
         DELETE FROM result_parts WHERE call_id IN (SELECT id FROM detached)",
    );
    detach.bind(run_id).execute(&mut **tx).await?;
    Ok(())
}

/// Locks a call, and gives its lease's token if it has one.
pub(crate) async fn lock(tx: &mut Tx, id: &str) -> Result<Option<String>> {
    let lock = sqlx::query_scalar("SELECT lease_token FROM calls WHERE id = $1 FOR NO KEY UPDATE").bind(id);
    Ok(lock.fetch_optional(&mut **tx).await?.flatten())
}

/// Locks a call, and says whether this is still its lease.
pub(super) async fn lock_own(tx: &mut Tx, id: &str, lease: &crate::cluster::Lease) -> Result<bool> {
    Ok(lock(tx, id).await?.as_ref() == Some(&lease.token))
}

/// A change to a call, which others are told of once it is committed.
#[must_use]
pub(crate) struct Moved {
    call_id: String,
    run_id: Option<String>,
    /// Whether the call or its run now waits for a worker.
    needs_worker: bool,
}

impl Moved {
    pub(crate) async fn new(tx: &mut Tx, call_id: &str, run_id: Option<String>, is_pending: bool) -> Result<Self> {
        let was_parked = match &run_id {
            Some(run) => runs::wake(tx, run).await?,
            None => false,
        };
        Ok(Self { call_id: call_id.to_owned(), run_id, needs_worker: is_pending || was_parked })
    }

    pub(super) fn announce_to_run(&self, gateway: &Gateway) {
        if let Some(run) = &self.run_id {
            gateway.wake(Wake::Run(run.clone()));
        }
        if self.needs_worker {
            gateway.wake(Wake::Work);
        }
    }

    pub(crate) async fn commit(self, gateway: &Arc<Gateway>, tx: Tx) -> Result<()> {
        tx.commit().await?;
        gateway.wake(Wake::Call(self.call_id.clone()));
        self.announce_to_run(gateway);
        Ok(())
    }
}

/// Sets the status of a locked call that has not ended.
pub(super) async fn set_status(tx: &mut Tx, id: &str, status: CallStatus) -> Result<Moved> {
    let update = sqlx::query_scalar(
        "UPDATE calls SET status = $2, dispatched = dispatched OR $2 = 'running'
         WHERE id = $1 AND finished_at IS NULL RETURNING run_id",
    );
    let run_id = update.bind(id).bind(db::word(status)).fetch_optional(&mut **tx).await?.flatten();
    Moved::new(tx, id, run_id, status == CallStatus::Pending).await
}

/// Lets go of a locked call that was not executed. `false` means that it has been cancelled, or has asked often enough.
pub(super) async fn release_for_login(tx: &mut Tx, id: &str) -> Result<bool> {
    let update = sqlx::query(
        "UPDATE calls SET lease_token = NULL, lease_until = NULL, dispatched = false, attempts = 0
         WHERE id = $1 AND NOT cancel_requested
           AND (SELECT count(*) FROM actions WHERE call_id = $1 AND kind = 'authorization') < $2",
    );
    let is_released = update.bind(id).bind(MAX_LOGINS).execute(&mut **tx).await?.rows_affected() == 1;
    actions::withdraw_all(tx, id).await.map(|()| is_released)
}

/// Lets a locked call go on after one of its actions has been settled.
pub(crate) async fn resume(tx: &mut Tx, id: &str, is_held: bool) -> Result<Moved> {
    let status = match (actions::any_pending(tx, id).await?, is_held) {
        (true, _) => CallStatus::RequiresAction,
        (false, true) => CallStatus::Running,
        (false, false) => CallStatus::Pending,
    };
    set_status(tx, id, status).await
}

/// Ends a locked call, unless it has ended. A failure that was not dispatched frees its idempotency key.
pub(crate) async fn finish(tx: &mut Tx, id: &str, outcome: &Result<Answer>) -> Result<Moved> {
    let status = CallStatus::of(outcome);
    let error = match outcome {
        Ok(_) => reason(id, outcome),
        Err(error) => Some(own(id, error.clone())),
    };
    let frees_key = status == CallStatus::Failed && error.as_ref().is_some_and(|error| error.dispatched == Some(false));
    let update = sqlx::query_scalar(
        "WITH ended AS (
             UPDATE calls SET status = $2, result = $3, error = $4, session_reset = $5, result_bytes = $7,
                 finished_at = now(), lease_token = NULL, lease_until = NULL,
                 idempotency_key = CASE WHEN $6 THEN NULL ELSE idempotency_key END
             WHERE id = $1 AND finished_at IS NULL RETURNING tenant_id, end_user, server, run_id
         ), counted AS (
             INSERT INTO usage (tenant_id, end_user, server, calls, failed_calls)
             SELECT tenant_id, end_user, server, 1, ($2 <> 'succeeded')::integer FROM ended WHERE server <> '')
         SELECT run_id FROM ended",
    );
    let answer = outcome.as_ref().ok();
    let (result, is_long) = (answer.map(|answer| &answer.result), |it: &RawJson| it.as_bytes().len() > PART_BYTES);
    let key = tx.payload_key().await?;
    let sealed_result =
        result.filter(|it| !is_long(it)).map(|it| key.seal(PayloadColumn::CALL_RESULT.of(id), it.as_bytes()));
    let sealed_error = error.map(|error| key.seal_json(PayloadColumn::CALL_ERROR.of(id), &error));
    let update = update.bind(id).bind(db::word(status)).bind(sealed_result).bind(sealed_error);
    let update = update.bind(answer.is_some_and(|answer| answer.session_reset));
    let ended =
        update.bind(frees_key).bind(result.map(|it| it.as_bytes().len() as i32)).fetch_optional(&mut **tx).await?;
    if let Some(result) = result.filter(|it| ended.is_some() && is_long(it)) {
        write_parts(tx, id, result).await?;
    }
    actions::withdraw_all(tx, id).await?;
    Moved::new(tx, id, ended.flatten(), false).await
}

/// Deletes a batch of calls that ended more than `days` ago. A run's calls go with their run.
pub(crate) async fn delete_older(tx: &mut Tx, days: i32) -> Result<u64> {
    let delete = sqlx::query(
        "DELETE FROM calls WHERE id = ANY(ARRAY(
             SELECT id FROM calls WHERE id < first_call_id(now() - make_interval(days => $1))
             AND finished_at < now() - make_interval(days => $1) AND run_id IS NULL ORDER BY id LIMIT 10000))",
    );
    Ok(delete.bind(days).execute(&mut **tx).await?.rows_affected())
}
