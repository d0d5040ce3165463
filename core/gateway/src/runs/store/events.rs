//! A run's journal. Each row of `run_events` has an entry, which the executor replays, and the event that clients get.

use crate::{
    base::{Frame, Result, RunId, json},
    runs::{RunEvent, StoredEvent, journal::Entry},
    store::{Tx, row},
    vault::PayloadColumn,
};

/// A row that has yet to be appended.
pub(in crate::runs) struct NewEvent {
    pub(in crate::runs) event: StoredEvent,
    entry_json: String,
}

impl NewEvent {
    pub(in crate::runs) fn new(number: i64, entry: &Entry, event: &RunEvent) -> Self {
        Self { event: StoredEvent::new(number, event), entry_json: json::to_text(entry) }
    }
}

pub(in crate::runs) async fn append(tx: &mut Tx, run: &RunId, rows: &[NewEvent]) -> Result<()> {
    let key = tx.payload_key().await?;
    let seal = |NewEvent { event, entry_json }: &NewEvent| {
        let data = key.seal(PayloadColumn::EVENT_DATA.at(run, event.number()), event.frame.data.as_bytes());
        let entry = key.seal(PayloadColumn::EVENT_ENTRY.at(run, event.number()), entry_json.as_bytes());
        (data, entry)
    };
    let (data, entries): (Vec<_>, Vec<_>) = rows.iter().map(seal).unzip();

    sqlx::query(
        "INSERT INTO run_events (tenant_id, run_id, end_user, seq, type, data, entry)
         SELECT tenant_id, id, end_user, new.*
         FROM runs, unnest($2::bigint[], $3::text[], $4::bytea[], $5::bytea[]) AS new WHERE id = $1",
    )
    .bind(run)
    .bind(rows.iter().map(|row| row.event.number()).collect::<Vec<_>>())
    .bind(rows.iter().map(|row| &*row.event.frame.name).collect::<Vec<_>>())
    .bind(data)
    .bind(entries)
    .execute(&mut **tx)
    .await?;
    Ok(())
}

row! {
    struct EntryRow {
        seq: i64,
        entry: Vec<u8>,
    }
}

pub(in crate::runs) async fn entries(tx: &mut Tx, run: &RunId) -> Result<Vec<Entry>> {
    let key = tx.payload_key().await?;
    let query = sqlx::query_as("SELECT seq, entry FROM run_events WHERE run_id = $1 ORDER BY seq");
    let rows: Vec<EntryRow> = query.bind(run).fetch_all(&mut **tx).await?;
    rows.into_iter().map(|row| key.open_json(PayloadColumn::EVENT_ENTRY.at(run, row.seq), &row.entry)).collect()
}

row! {
    struct EventRow {
        seq: i64,
        name: String,
        data: Vec<u8>,
    }
}

pub(in crate::runs) async fn events_after(
    tx: &mut Tx,
    run: &RunId,
    after: i64,
    limit: usize,
) -> Result<Vec<StoredEvent>> {
    let key = tx.payload_key().await?;
    let rows: Vec<EventRow> = sqlx::query_as(
        "SELECT seq, type AS name, data FROM run_events WHERE run_id = $1 AND seq > $2 ORDER BY seq LIMIT $3",
    )
    .bind(run)
    .bind(after)
    .bind(limit as i64)
    .fetch_all(&mut **tx)
    .await?;

    let open = |row: EventRow| {
        let data = key.open_json(PayloadColumn::EVENT_DATA.at(run, row.seq), &row.data)?;
        Ok(StoredEvent::from_frame(Frame { id: Some(row.seq), name: row.name, data }))
    };
    rows.into_iter().map(open).collect()
}

pub(in crate::runs) async fn count_events(tx: &mut Tx, run: &RunId) -> Result<i64> {
    let query = sqlx::query_scalar("SELECT count(*) FROM run_events WHERE run_id = $1");
    Ok(query.bind(run).fetch_one(&mut **tx).await?)
}
