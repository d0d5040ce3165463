//! The SQL for the columns of `tenants` that hold each tenant's sealed key.

use crate::{
    base::{Name, Result, TenantId},
    store::{Db, Tx, row},
    tenants::keyring::SealedKey,
};

const ROTATION_BATCH_ROWS: i64 = 200;

row! {
    pub(in crate::tenants) struct KeyRow {
        pub(in crate::tenants) tenant_id: TenantId,
        /// The tenant's key, sealed by a master key.
        pub(in crate::tenants) data_key: Vec<u8>,
    }
}

row! {
    pub(in crate::tenants) struct KeyCounts {
        /// The keys that are sealed by none of the given master keys.
        pub(in crate::tenants) unreadable: i64,
        pub(in crate::tenants) total: i64,
    }
}

/// Which rows of `tenants` a step of a rotation works on.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::tenants) enum Rows {
    Shared,
    Tenants,
}

/// Does nothing if the shared row exists.
pub(in crate::tenants) async fn insert_shared_row(tx: &mut Tx, key: SealedKey<'_>) -> Result<()> {
    sqlx::query(
        "INSERT INTO tenants (tenant_id, name, settings, retention_days, data_key, master_key_id)
         VALUES ($1, $2, '{}', 30, $3, $4) ON CONFLICT DO NOTHING",
    )
    .bind(TenantId::shared())
    .bind(Name::shared())
    .bind(key.sealed)
    .bind(key.master_key_id)
    .execute(&mut **tx)
    .await?;
    Ok(())
}

pub(in crate::tenants) async fn count(tx: &mut Tx, master_key_ids: &[&str]) -> Result<KeyCounts> {
    let sql = "SELECT count(*) FILTER (WHERE master_key_id <> ALL($1)) AS unreadable, count(*) AS total FROM tenants";
    Ok(sqlx::query_as(sql).bind(master_key_ids).fetch_one(&mut **tx).await?)
}

pub(in crate::tenants) async fn sealed_shared_key(db: &Db) -> Result<Vec<u8>> {
    let mut tx = db.begin_system().await?;
    let sql = "SELECT data_key FROM tenants WHERE tenant_id = $1";
    Ok(sqlx::query_scalar(sql).bind(TenantId::shared()).fetch_one(&mut *tx).await?)
}

/// The id of the master key that seals the shared row's key. It cannot change until `tx` ends.
pub(in crate::tenants) async fn lock_shared_master_key_id(tx: &mut Tx) -> Result<String> {
    let sql = "SELECT master_key_id FROM tenants WHERE tenant_id = $1 FOR SHARE";
    Ok(sqlx::query_scalar(sql).bind(TenantId::shared()).fetch_one(&mut **tx).await?)
}

/// Whether a connected node lacks a master key. Each node lists its keys' ids in its `application_name`.
pub(in crate::tenants) async fn any_node_lacks(tx: &mut Tx, master_key_id: &str) -> Result<bool> {
    let sql = "SELECT EXISTS (SELECT FROM pg_stat_activity WHERE datname = current_database()
                              AND application_name LIKE 'toolway %' AND strpos(application_name, $1) = 0)";
    Ok(sqlx::query_scalar(sql).bind(master_key_id).fetch_one(&mut **tx).await?)
}

pub(in crate::tenants) async fn lock_batch_not_sealed_by(
    tx: &mut Tx,
    master_key_id: &str,
    rows: Rows,
) -> Result<Vec<KeyRow>> {
    Ok(sqlx::query_as(
        "SELECT tenant_id, data_key FROM tenants WHERE master_key_id <> $1 AND (tenant_id = $2) = $3
         ORDER BY tenant_id LIMIT $4 FOR NO KEY UPDATE",
    )
    .bind(master_key_id)
    .bind(TenantId::shared())
    .bind(rows == Rows::Shared)
    .bind(ROTATION_BATCH_ROWS)
    .fetch_all(&mut **tx)
    .await?)
}

/// Stores keys that have been resealed with this master key. Returns how many rows it changed.
pub(in crate::tenants) async fn replace(tx: &mut Tx, master_key_id: &str, rows: Vec<KeyRow>) -> Result<u64> {
    let (tenants, sealed_keys): (Vec<_>, Vec<_>) = rows.into_iter().map(|row| (row.tenant_id, row.data_key)).unzip();
    let done = sqlx::query(
        "UPDATE tenants SET data_key = new.data_key, master_key_id = $1
         FROM unnest($2::text[], $3::bytea[]) AS new (tenant_id, data_key) WHERE tenants.tenant_id = new.tenant_id",
    )
    .bind(master_key_id)
    .bind(tenants)
    .bind(sealed_keys)
    .execute(&mut **tx)
    .await?;
    Ok(done.rows_affected())
}
