//! Seals the payloads that release 0.1.0 stored as plain text.
//!
//! It works in short transactions and waits for no lock, so nodes serve meanwhile. It can be interrupted at any point,
//! and several workers can do it at once.

use std::time::Duration;

use sqlx::AssertSqlSafe;
use tokio::time::sleep;

use super::PayloadColumn;
use crate::{Result, db::Db, tenants::TenantId};

/// How many rows one statement looks at. Most rows of the call log have no payload.
const WINDOW_ROWS: i64 = 2000;
/// A batch ends with the payload that takes it over this size.
const BATCH_BYTES: i64 = 4 * 1024 * 1024;
const LOCK_PAUSE: Duration = Duration::from_millis(200);

/// A tenant that may still have plain payloads. The choice is random, so that workers take different ones.
pub(crate) async fn next_tenant(db: &Db) -> Result<Option<TenantId>> {
    let next = sqlx::query_scalar("SELECT tenant_id FROM tenants WHERE has_plain_payloads ORDER BY random() LIMIT 1");
    Ok(next.fetch_optional(&mut *db.begin_system().await?).await?.map(TenantId::from_stored))
}

pub(crate) async fn seal_tenant(db: &Db, tenant: &TenantId) -> Result<()> {
    for column in PayloadColumn::ALL {
        let mut after = String::new();
        while let Some(last) = end_of_window(db, tenant, column, &after).await? {
            while seal_batch(db, tenant, column, &after, &last).await? {}
            after = last;
        }
    }
    let mut tx = db.begin_system().await?;
    let done = sqlx::query("UPDATE tenants SET has_plain_payloads = false WHERE tenant_id = $1");
    done.bind(&**tenant).execute(&mut *tx).await?;
    tx.commit().await
}

async fn end_of_window(db: &Db, tenant: &TenantId, column: PayloadColumn, after: &str) -> Result<Option<String>> {
    let PayloadColumn { table, id, .. } = column;
    let last =
        format!("SELECT max(id) FROM (SELECT {id} AS id FROM {table} WHERE {id} > $1 ORDER BY 1 LIMIT $2) AS ids");
    let last = sqlx::query_scalar(AssertSqlSafe(last)).bind(after).bind(WINDOW_ROWS);
    Ok(last.fetch_one(&mut *db.begin_for(tenant).await?).await?)
}

/// Seals some of the plain payloads between two ids. `false` means that none was left.
async fn seal_batch(db: &Db, tenant: &TenantId, column: PayloadColumn, after: &str, last: &str) -> Result<bool> {
    let PayloadColumn { table, name, id, position } = column;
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
    let plain: Vec<(String, i64, Vec<u8>)> = select.fetch_all(&mut *tx).await?;
    if plain.is_empty() {
        return Ok(false);
    }
    let key = tx.payload_key().await?;
    let (ids, positions, sealed): (Vec<&str>, Vec<i64>, Vec<Vec<u8>>) = plain
        .iter()
        .map(|(id, position, payload)| (&**id, *position, key.seal(column.at(id, *position), payload)))
        .collect();
    // Whatever has been written since the select is sealed already, and so is left alone.
    let update = format!(
        "WITH free AS MATERIALIZED (
             SELECT {id} AS free_id, {position}::bigint AS free_number FROM {table}
             WHERE {id} = ANY($1) AND is_plain({name}) FOR NO KEY UPDATE SKIP LOCKED)
         UPDATE {table} SET {name} = new_payload
         FROM free JOIN unnest($1::text[], $2::bigint[], $3::bytea[]) AS new (new_id, new_number, new_payload)
             ON (new_id, new_number) = (free_id, free_number)
         WHERE {id} = free_id AND {position} = free_number"
    );
    let update = sqlx::query(AssertSqlSafe(update)).persistent(false).bind(ids).bind(positions).bind(sealed);
    let updated = update.execute(&mut *tx).await?.rows_affected();
    tx.commit().await?;
    if updated == 0 {
        sleep(LOCK_PAUSE).await;
    }
    Ok(true)
}
