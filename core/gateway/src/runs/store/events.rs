//! A run's journal. Each row of `run_events` has an entry, which the executor replays, and the event that clients get.

use futures_util::TryStreamExt;
use sqlx::{Postgres, postgres::PgArguments, query::QueryAs};
use toolway_mcp::RawJson;

use crate::{
    base::{Frame, Result, RunId},
    cluster::Claim,
    limits::{COPIES, Room},
    runs::{RunStatus, StoredEvent, journal::Journal},
    store::{Tx, column, row},
    vault::{PayloadColumn, PayloadKey},
};

/// A row that has yet to be appended.
pub(in crate::runs) struct NewEvent {
    pub(in crate::runs) event: StoredEvent,
    pub(in crate::runs) entry_json: RawJson,
}

/// Binds the run as `$1`, and the rows' numbers, types, events and entries as `$2` to `$5`.
fn bind_rows<'a, R>(
    query: QueryAs<'a, Postgres, R, PgArguments>,
    key: &PayloadKey,
    run: &'a RunId,
    rows: &'a [NewEvent],
) -> QueryAs<'a, Postgres, R, PgArguments> {
    let seal = |place: PayloadColumn, row: &NewEvent, json: &RawJson| {
        key.seal(place.at(run, row.event.number()), json.as_bytes())
    };
    query
        .bind(run)
        .bind(column(rows, |row| row.event.number()))
        .bind(column(rows, |row| &*row.event.frame.name))
        .bind(column(rows, |row| seal(PayloadColumn::EVENT_DATA, row, &row.event.frame.data)))
        .bind(column(rows, |row| seal(PayloadColumn::EVENT_ENTRY, row, &row.entry_json)))
}

pub(in crate::runs) async fn append(tx: &mut Tx, run: &RunId, rows: &[NewEvent]) -> Result<()> {
    let insert = sqlx::query_as::<_, ()>(
        "INSERT INTO run_events (tenant_id, run_id, end_user, seq, type, data, entry)
         SELECT tenant_id, id, end_user, unnest($2), unnest($3), unnest($4), unnest($5) FROM runs WHERE id = $1",
    );
    bind_rows(insert, &tx.payload_key().await?, run, rows).fetch_all(&mut **tx).await?;
    Ok(())
}

row! {
    pub(in crate::runs) struct SavedStep {
        /// This and `cancel_requested` are the columns that others may change while a worker holds the run's lease.
        pub(in crate::runs) wakes: i32,
        pub(in crate::runs) cancel_requested: bool,
        /// `false` if the journal has the first event already, or if there are no events.
        pub(in crate::runs) is_new: bool,
    }
}

/// Stores the summary, which locks the run, and appends the events. With `ends_as` it also ends the run and its lease.
/// Returns `None`, and stores nothing, if the run no longer has this lease.
pub(in crate::runs) async fn save_step(
    tx: &mut Tx,
    claim: &Claim<RunId>,
    journal: &Journal,
    rows: &[NewEvent],
    ends_as: Option<RunStatus>,
) -> Result<Option<SavedStep>> {
    let key = tx.payload_key().await?;
    let save = sqlx::query_as(
        "WITH run AS (
             UPDATE runs SET summary = $7, latest_event = $8, forgets_reasoning = forgets_reasoning OR $9,
                             status = coalesce($10, status), finished_at = CASE WHEN $10 IS NOT NULL THEN now() END,
                             lease_token = CASE WHEN $10 IS NULL THEN lease_token END,
                             lease_until = CASE WHEN $10 IS NULL THEN lease_until END
             WHERE id = $1 AND lease_token = $6 RETURNING tenant_id, id, end_user, wakes, cancel_requested
         ), appended AS (
             INSERT INTO run_events (tenant_id, run_id, end_user, seq, type, data, entry)
             SELECT tenant_id, id, end_user, unnest($2), unnest($3), unnest($4), unnest($5) FROM run
             ON CONFLICT DO NOTHING RETURNING seq)
         SELECT wakes, cancel_requested, EXISTS (SELECT FROM appended WHERE seq = ($2::bigint[])[1]) AS is_new FROM run",
    );
    let save = bind_rows(save, &key, &claim.id, rows)
        .bind(&claim.lease.token)
        .bind(key.seal_json(PayloadColumn::RUN_SUMMARY.of(&claim.id), &journal.summary))
        .bind(journal.length)
        .bind(journal.forgets_reasoning)
        .bind(ends_as);
    Ok(save.fetch_optional(&mut **tx).await?)
}

/// Reads the JSON of a run's entries, a row at a time.
pub(in crate::runs) async fn for_each_entry(
    tx: &mut Tx,
    run: &RunId,
    mut apply: impl FnMut(RawJson) -> Result<()>,
) -> Result<()> {
    let key = tx.payload_key().await?;
    let query = sqlx::query_as::<_, (i64, Vec<u8>)>("SELECT seq, entry FROM run_events WHERE run_id = $1 ORDER BY seq");
    let mut rows = query.bind(run).fetch(&mut **tx);
    while let Some((seq, sealed)) = rows.try_next().await? {
        apply(key.open_raw(PayloadColumn::EVENT_ENTRY.at(run, seq), &sealed)?)?;
    }
    Ok(())
}

/// The size of the run's `Started` entry, or `None` if the run has not started.
pub(in crate::runs) async fn start_entry_bytes(tx: &mut Tx, run: &RunId) -> Result<Option<usize>> {
    let query = sqlx::query_scalar::<_, i32>(
        "SELECT octet_length(entry) FROM run_events WHERE run_id = $1 AND type = 'run.started' LIMIT 1",
    );
    Ok(query.bind(run).fetch_optional(&mut **tx).await?.map(|bytes| bytes as usize))
}

/// The JSON of the `Started` entry of a run that has one.
pub(in crate::runs) async fn start_entry(tx: &mut Tx, run: &RunId) -> Result<RawJson> {
    let query = sqlx::query_as::<_, (i64, Vec<u8>)>(
        "SELECT seq, entry FROM run_events WHERE run_id = $1 AND type = 'run.started' LIMIT 1",
    );
    let (seq, sealed) = query.bind(run).fetch_one(&mut **tx).await?;
    tx.payload_key().await?.open_raw(PayloadColumn::EVENT_ENTRY.at(run, seq), &sealed)
}

/// The sizes of up to `limit` events, from the one after the number `after`.
pub(in crate::runs) async fn event_sizes(tx: &mut Tx, run: &RunId, after: i64, limit: usize) -> Result<Vec<usize>> {
    let query = sqlx::query_scalar::<_, i32>(
        "SELECT octet_length(data) FROM run_events WHERE run_id = $1 AND seq > $2 ORDER BY seq LIMIT $3",
    );
    let sizes = query.bind(run).bind(after).bind(limit as i64).fetch_all(&mut **tx).await?;
    Ok(sizes.into_iter().map(|bytes| bytes as usize).collect())
}

row! {
    struct EventRow {
        seq: i64,
        name: String,
        data: Vec<u8>,
    }
}

/// The events with numbers above `after`, up to and including `last`.
pub(in crate::runs) async fn events_between(
    tx: &mut Tx,
    run: &RunId,
    after: i64,
    last: i64,
) -> Result<Vec<StoredEvent>> {
    let key = tx.payload_key().await?;
    let query = sqlx::query_as(
        "SELECT seq, type AS name, data FROM run_events WHERE run_id = $1 AND seq > $2 AND seq <= $3 ORDER BY seq",
    );
    let rows: Vec<EventRow> = query.bind(run).bind(after).bind(last).fetch_all(&mut **tx).await?;

    let open = |row: EventRow| {
        let data = key.open_raw(PayloadColumn::EVENT_DATA.at(run, row.seq), &row.data)?;
        Ok(StoredEvent::from_frame(Frame { id: Some(row.seq), name: row.name, data }))
    };
    rows.into_iter().map(open).collect()
}

/// The text of each of the run's turns that has any.
pub(in crate::runs) async fn turn_texts(tx: &mut Tx, run: &RunId, room: &mut Room) -> Result<Vec<String>> {
    let size = sqlx::query_scalar::<_, i64>(
        "SELECT coalesce(sum(octet_length(data)), 0) FROM run_events WHERE run_id = $1 AND type = 'message.completed'",
    );
    room.keep(COPIES * size.bind(run).fetch_one(&mut **tx).await? as usize)?;

    let key = tx.payload_key().await?;
    let query = sqlx::query_as::<_, (i64, Vec<u8>)>(
        "SELECT seq, data FROM run_events WHERE run_id = $1 AND type = 'message.completed' ORDER BY seq",
    );
    let mut texts = Vec::new();
    for (seq, data) in query.bind(run).fetch_all(&mut **tx).await? {
        let event = key.open_raw(PayloadColumn::EVENT_DATA.at(run, seq), &data)?;
        texts.extend(event.field::<String>("text").filter(|text| !text.is_empty()));
    }
    Ok(texts)
}

pub(in crate::runs) async fn has_discarded_turn(tx: &mut Tx, run: &RunId) -> Result<bool> {
    let query =
        sqlx::query_scalar("SELECT EXISTS (SELECT FROM run_events WHERE run_id = $1 AND type = 'message.discarded')");
    Ok(query.bind(run).fetch_one(&mut **tx).await?)
}

pub(in crate::runs) async fn count_events(tx: &mut Tx, run: &RunId) -> Result<i64> {
    let query = sqlx::query_scalar("SELECT count(*) FROM run_events WHERE run_id = $1");
    Ok(query.bind(run).fetch_one(&mut **tx).await?)
}
