//! Seals the payloads that release 0.1.0 stored as plain text, in the tables of all parts.
//!
//! It works in short transactions and waits for no lock, so nodes keep serving. It can be interrupted at any point, and
//! several workers can run it at once.

use std::time::Duration;

use sqlx::AssertSqlSafe;
use tokio::time::sleep;

use crate::{
    base::{Result, TenantId},
    store::{Db, row},
    vault::PayloadColumn,
};

/// How many rows one statement looks at. Most rows of the call log have no payload.
const WINDOW_ROWS: i64 = 2000;
/// A batch ends with the payload that takes it over this size.
const BATCH_BYTES: i64 = 4 * 1024 * 1024;
/// How long to wait when every row of a batch was locked.
const LOCK_PAUSE: Duration = Duration::from_millis(200);

row! {
    struct PlainPayload {
        id: String,
        /// Which of the rows with this id it is in. It is 0 where an id has only one row.
        number: i64,
        payload: Vec<u8>,
    }
}

pub(super) async fn seal_tenant(db: &Db, tenant: &TenantId) -> Result<()> {
    for column in PayloadColumn::ALL {
        let mut after = String::new();
        while let Some(last) = end_of_window(db, tenant, column, &after).await? {
            while seal_batch(db, tenant, column, &after, &last).await? {}
            after = last;
        }
    }
    Ok(())
}

/// The last id of the next [`WINDOW_ROWS`] rows after the id `after`.
async fn end_of_window(db: &Db, tenant: &TenantId, column: PayloadColumn, after: &str) -> Result<Option<String>> {
    let PayloadColumn { table, id, .. } = column;
    let sql =
        format!("SELECT max(id) FROM (SELECT {id} AS id FROM {table} WHERE {id} > $1 ORDER BY 1 LIMIT $2) AS ids");
    let query = sqlx::query_scalar(AssertSqlSafe(sql)).bind(after).bind(WINDOW_ROWS);
    Ok(query.fetch_one(&mut *db.begin_for(tenant).await?).await?)
}

/// Seals some of the plain payloads between two ids. Returns `false` if there were none left.
async fn seal_batch(db: &Db, tenant: &TenantId, column: PayloadColumn, after: &str, last: &str) -> Result<bool> {
    let PayloadColumn { table, name, id, position, .. } = column;
    let position = position.unwrap_or("0");
    let mut tx = db.begin_for(tenant).await?;

    let select = format!(
        "SELECT id, number, payload FROM (
             SELECT {id} AS id, {position}::bigint AS number, {name} AS payload,
                    sum(octet_length({name})) OVER (ROWS UNBOUNDED PRECEDING) - octet_length({name}) AS bytes_before
             FROM {table} WHERE {id} > $1 AND {id} <= $2 AND is_plain({name})) AS plain
         WHERE bytes_before < $3"
    );
    let select = sqlx::query_as(AssertSqlSafe(select)).bind(after).bind(last).bind(BATCH_BYTES);
    let plain: Vec<PlainPayload> = select.fetch_all(&mut *tx).await?;
    if plain.is_empty() {
        return Ok(false);
    }

    let key = tx.payload_key().await?;
    // A payload that has been rewritten since the select is sealed already, and so is left alone.
    let update = format!(
        "WITH free AS MATERIALIZED (
             SELECT {id} AS free_id, {position}::bigint AS free_number FROM {table}
             WHERE {id} = ANY($1) AND is_plain({name}) FOR NO KEY UPDATE SKIP LOCKED)
         UPDATE {table} SET {name} = new_payload
         FROM free JOIN unnest($1::text[], $2::bigint[], $3::bytea[]) AS new (new_id, new_number, new_payload)
             ON (new_id, new_number) = (free_id, free_number)
         WHERE {id} = free_id AND {position} = free_number"
    );
    let updated = sqlx::query(AssertSqlSafe(update))
        .persistent(false)
        .bind(plain.iter().map(|row| row.id.as_str()).collect::<Vec<_>>())
        .bind(plain.iter().map(|row| row.number).collect::<Vec<_>>())
        .bind(plain.iter().map(|row| key.seal(column.at(&row.id, row.number), &row.payload)).collect::<Vec<_>>())
        .execute(&mut *tx)
        .await?;
    tx.commit().await?;

    if updated.rows_affected() == 0 {
        sleep(LOCK_PAUSE).await;
    }
    Ok(true)
}
