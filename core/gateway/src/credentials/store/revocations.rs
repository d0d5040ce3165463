//! The SQL for the table `revocations`, the queue of OAuth grants to revoke. Its rows belong to no tenant.

use std::time::Duration;

use crate::{
    base::{Result, RevocationId},
    store::{Db, Tx, row},
};

row! {
    pub(in crate::credentials) struct RevocationRow {
        pub id: RevocationId,
        /// Sealed with the key of the shared row of `tenants`.
        pub secret: Vec<u8>,
        /// How many attempts had been made when the row was read.
        pub attempts: i32,
    }
}

pub(in crate::credentials) async fn insert(tx: &mut Tx, ids: &[RevocationId], secrets: &[Vec<u8>]) -> Result<()> {
    let sql = "INSERT INTO revocations (id, secret) SELECT * FROM unnest($1::text[], $2::bytea[])";
    sqlx::query(sql).bind(ids).bind(secrets).execute(&mut **tx).await?;
    Ok(())
}

/// Locks revocations that are due and that no other node has locked. Those with the fewest attempts come first.
pub(in crate::credentials) async fn lock_due(tx: &mut Tx, limit: i64) -> Result<Vec<RevocationRow>> {
    let sql = "SELECT id, secret, attempts FROM revocations WHERE due_at <= now()
               ORDER BY attempts, id DESC LIMIT $1 FOR UPDATE SKIP LOCKED";
    Ok(sqlx::query_as(sql).bind(limit).fetch_all(&mut **tx).await?)
}

/// Counts one more attempt for each revocation, and makes it due again after its delay.
pub(in crate::credentials) async fn postpone(tx: &mut Tx, ids: &[RevocationId], delays: &[Duration]) -> Result<()> {
    let sql = "UPDATE revocations SET attempts = attempts + 1, due_at = now() + next.delay
               FROM unnest($1::text[], $2::interval[]) AS next (id, delay) WHERE revocations.id = next.id";
    sqlx::query(sql).bind(ids).bind(delays).execute(&mut **tx).await?;
    Ok(())
}

pub(in crate::credentials) async fn delete(db: &Db, id: &RevocationId) -> Result<()> {
    let mut tx = db.begin_system().await?;
    sqlx::query("DELETE FROM revocations WHERE id = $1").bind(id).execute(&mut *tx).await?;
    tx.commit().await
}
