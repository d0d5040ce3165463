//! The rows of runs and of their journals.

use std::collections::HashMap;

use serde::de::DeserializeOwned;
use sqlx::{Row, postgres::PgRow};

use super::{
    Run, RunStatus,
    journal::{Entry, Summary},
};
use crate::{
    Error, Frame, Result,
    access::Caller,
    actions::{self, Action, ActionStatus},
    calls::{self, Call, WHOLE},
    cluster::Lease,
    db::{self, Columns, Tx},
    vault::{PayloadColumn, PayloadKey},
};

/// A query for runs, whose `$1` is the most bytes to read of the request.
macro_rules! select_runs {
    ($rest:literal) => {
        sqlx::query(concat!(
            "SELECT id, conversation, end_user, status, summary, created_at, finished_at,
                    CASE WHEN opened_length(request) <= $1 THEN request END AS request FROM runs ",
            $rest
        ))
    };
}
pub(super) use select_runs;

/// Reads the request of a row that has the columns `id` and `request`.
pub(super) fn request<T: DeserializeOwned>(key: &PayloadKey, row: &PgRow) -> Result<T> {
    key.json(row, PayloadColumn::RUN_REQUEST.of(row.try_get("id")?))
}

pub(super) fn summary(key: &PayloadKey, row: &PgRow) -> Result<Summary> {
    key.json(row, PayloadColumn::RUN_SUMMARY.of(row.try_get("id")?))
}

fn read(key: &PayloadKey, row: &PgRow, tool_calls: Vec<Call>, logins: Vec<Action>) -> Result<Run> {
    let summary = summary(key, row)?;
    Ok(Run {
        id: row.try_get("id")?,
        conversation: row.try_get("conversation")?,
        status: row.word("status")?,
        stop_reason: summary.stop_reason,
        output_text: summary.output_text,
        rounds: summary.rounds,
        actions: logins.into_iter().chain(tool_calls.iter().flat_map(Call::open_actions)).collect(),
        tool_calls,
        server_errors: summary.server_errors,
        tool_errors: summary.tool_errors,
        unmatched_patterns: summary.unmatched_patterns,
        usage: summary.usage,
        error: summary.error,
        // One that a later release wrote must not hide the run, or its whole list.
        request: request(key, row).unwrap_or_default(),
        user: row.user()?,
        created_at: row.try_get("created_at")?,
        finished_at: row.try_get("finished_at")?,
    })
}

pub(super) async fn with_calls(tx: &mut Tx, rows: &[PgRow], max_bytes: i32) -> Result<Vec<Run>> {
    let ids = rows.iter().map(|row| row.try_get("id")).collect::<Result<Vec<String>, _>>()?;
    let mut by_run = HashMap::<_, Vec<_>>::new();
    for call in calls::of_runs(tx, &ids, max_bytes).await? {
        by_run.entry(call.run_id.clone().unwrap_or_default()).or_default().push(call);
    }
    let mut logins = actions::of_starts(tx, &ids).await?;
    logins.retain(|login| login.status == ActionStatus::Pending);
    let mut logins_of = |id| logins.extract_if(.., |login| login.run_id.as_ref() == Some(id)).collect();
    let key = tx.payload_key().await?;
    rows.iter()
        .zip(&ids)
        .map(|(row, id)| read(&key, row, by_run.remove(id).unwrap_or_default(), logins_of(id)))
        .collect()
}

/// Another's run may show tools and models that a restricted caller must not see, so it sees only those with its mark.
pub(super) fn only_mark(caller: &Caller) -> Option<String> {
    caller.is_restricted().then(|| caller.mark().into_owned())
}

/// With `mark`, only a run whose own mark begins with it.
pub(super) async fn get(tx: &mut Tx, id: &str, mark: Option<String>) -> Result<Option<Run>> {
    let query =
        select_runs!("WHERE id = $2 AND ($3::text IS NULL OR starts_with(mark, $3))").bind(WHOLE).bind(id).bind(mark);
    let rows = query.fetch_all(&mut **tx).await?;
    Ok(with_calls(tx, &rows, WHOLE).await?.pop())
}

pub(super) async fn status(tx: &mut Tx, id: &str, mark: Option<String>) -> Result<Option<RunStatus>> {
    let query = sqlx::query("SELECT status FROM runs WHERE id = $1 AND ($2::text IS NULL OR starts_with(mark, $2))")
        .bind(id)
        .bind(mark);
    query.fetch_optional(&mut **tx).await?.map(|row| row.word("status")).transpose()
}

/// Notes that one of a run's calls has changed. `true` means that the run now waits for a worker.
pub(crate) async fn wake(tx: &mut Tx, id: &str) -> Result<bool> {
    let update = sqlx::query_scalar(
        "UPDATE runs SET wakes = wakes + 1, status = CASE status WHEN 'requires_action' THEN 'queued' ELSE status END
         WHERE id = $1 RETURNING status = 'queued'",
    );
    Ok(update.bind(id).fetch_optional(&mut **tx).await?.unwrap_or(false))
}

pub(super) async fn wakes(tx: &mut Tx, id: &str) -> Result<i32> {
    let wakes = sqlx::query_scalar("SELECT wakes FROM runs WHERE id = $1").bind(id);
    wakes.fetch_optional(&mut **tx).await?.ok_or_else(|| Error::not_found("run", id))
}

pub(super) async fn entries(tx: &mut Tx, id: &str) -> Result<Vec<Entry>> {
    let key = tx.payload_key().await?;
    let query = sqlx::query("SELECT seq, entry FROM run_events WHERE run_id = $1 ORDER BY seq").bind(id);
    let entry = |row: &PgRow| key.json(row, PayloadColumn::EVENT_ENTRY.at(id, row.try_get("seq")?));
    query.fetch_all(&mut **tx).await?.iter().map(entry).collect()
}

pub(super) async fn events_after(tx: &mut Tx, id: &str, after: i64, limit: usize) -> Result<Vec<Frame>> {
    let query =
        sqlx::query("SELECT seq, type, data FROM run_events WHERE run_id = $1 AND seq > $2 ORDER BY seq LIMIT $3");
    let key = tx.payload_key().await?;
    let frame = |row: &PgRow| {
        let seq = row.try_get("seq")?;
        let data = key.json(row, PayloadColumn::EVENT_DATA.at(id, seq))?;
        Ok(Frame { id: Some(seq), name: row.try_get("type")?, data })
    };
    query.bind(id).bind(after).bind(limit as i64).fetch_all(&mut **tx).await?.iter().map(frame).collect()
}

/// Appends events, each with its entry's JSON.
pub(super) async fn append(tx: &mut Tx, id: &str, events: &[(Frame, String)]) -> Result<()> {
    let key = tx.payload_key().await?;
    let seal = |(frame, entry): &(Frame, String)| {
        let seq = frame.id.unwrap_or_default();
        let data = key.seal(PayloadColumn::EVENT_DATA.at(id, seq), frame.data.as_bytes());
        (data, key.seal(PayloadColumn::EVENT_ENTRY.at(id, seq), entry.as_bytes()))
    };
    let (data, entries): (Vec<_>, Vec<_>) = events.iter().map(seal).unzip();
    let insert = sqlx::query(
        "INSERT INTO run_events (tenant_id, run_id, end_user, seq, type, data, entry)
         SELECT tenant_id, id, end_user, new.*
         FROM runs, unnest($2::bigint[], $3::text[], $4::bytea[], $5::bytea[]) AS new WHERE id = $1",
    )
    .bind(id)
    .bind(events.iter().map(|(frame, _)| frame.id).collect::<Vec<_>>())
    .bind(events.iter().map(|(frame, _)| &*frame.name).collect::<Vec<_>>())
    .bind(data)
    .bind(entries);
    insert.execute(&mut **tx).await?;
    Ok(())
}

/// What others have done to a run that a worker holds.
pub(super) struct Held {
    pub(super) wakes: i32,
    pub(super) cancel_requested: bool,
}

/// Stores the summary and locks the run. `None` means that the run no longer has this lease.
pub(super) async fn save_summary(tx: &mut Tx, id: &str, lease: &Lease, summary: &Summary) -> Result<Option<Held>> {
    let update = sqlx::query_as(
        "UPDATE runs SET summary = $3 WHERE id = $1 AND lease_token = $2 RETURNING wakes, cancel_requested",
    );
    let summary = tx.payload_key().await?.seal_json(PayloadColumn::RUN_SUMMARY.of(id), summary);
    let row = update.bind(id).bind(&lease.token).bind(summary).fetch_optional(&mut **tx).await?;
    Ok(row.map(|(wakes, cancel_requested)| Held { wakes, cancel_requested }))
}

/// Gives up the lease of a locked run, and sets the status that it is left in.
pub(super) async fn release(tx: &mut Tx, id: &str, status: RunStatus) -> Result<()> {
    let update = sqlx::query(
        "UPDATE runs SET status = $2, lease_token = NULL, lease_until = NULL,
             finished_at = CASE WHEN $2 NOT IN ('queued', 'requires_action') THEN now() END
         WHERE id = $1",
    );
    update.bind(id).bind(db::word(status)).execute(&mut **tx).await?;
    Ok(())
}

/// Deletes a batch of runs that ended more than `days` ago, and that no run continues.
pub(crate) async fn delete_older(tx: &mut Tx, days: i32) -> Result<u64> {
    let delete = sqlx::query(
        "DELETE FROM runs WHERE id IN (
             SELECT id FROM runs WHERE finished_at < now() - make_interval(days => $1)
             AND NOT EXISTS (SELECT FROM runs AS later WHERE later.previous_run = runs.id) LIMIT 200)",
    );
    Ok(delete.bind(days).execute(&mut **tx).await?.rows_affected())
}
