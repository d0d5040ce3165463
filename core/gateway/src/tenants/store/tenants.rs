//! The SQL for the table `tenants`.

use std::future::ready;

use chrono::{DateTime, Utc};
use futures_util::{StreamExt, TryStreamExt};

use crate::{
    base::{Name, Result, TenantId, json},
    settings::{Jwt, Tenant},
    store::{Db, JsonText, Tx, row},
    tenants::{TenantFilter, keyring::SealedKey},
};

row! {
    pub(in crate::tenants) struct TenantRow {
        pub(in crate::tenants) tenant_id: TenantId,
        pub(in crate::tenants) name: Name,
        /// The tenant's key, sealed by a master key.
        pub(in crate::tenants) data_key: Vec<u8>,
        settings: JsonText<Tenant>,
        created_at: DateTime<Utc>,
        updated_at: DateTime<Utc>,
    }
}

impl From<TenantRow> for Tenant {
    fn from(row: TenantRow) -> Self {
        Self {
            name: row.name.to_string(),
            created_at: Some(row.created_at),
            updated_at: Some(row.updated_at),
            ..row.settings.0
        }
    }
}

/// Never finds the shared row.
pub(in crate::tenants) async fn find(tx: &mut Tx, name: &str) -> Result<Option<Tenant>> {
    let row: Option<TenantRow> = sqlx::query_as("SELECT * FROM tenants WHERE name = $1 AND tenant_id <> $2")
        .bind(name)
        .bind(TenantId::shared())
        .fetch_optional(&mut **tx)
        .await?;
    Ok(row.map(Tenant::from))
}

pub(in crate::tenants) async fn find_including_shared(db: &Db, name: &str) -> Result<Option<TenantRow>> {
    let mut tx = db.begin_system().await?;
    Ok(sqlx::query_as("SELECT * FROM tenants WHERE name = $1").bind(name).fetch_optional(&mut *tx).await?)
}

pub(in crate::tenants) async fn name_of(db: &Db, id: &TenantId) -> Result<Option<Name>> {
    let mut tx = db.begin_system().await?;
    Ok(sqlx::query_scalar("SELECT name FROM tenants WHERE tenant_id = $1").bind(id).fetch_optional(&mut *tx).await?)
}

/// The names of the tenants whose identity provider has this issuer and one of these [lookup keys](Jwt::lookup_key). It
/// returns at most two, which is enough to tell that the answer is ambiguous.
pub(crate) async fn names_by_audience(db: &Db, issuer: Option<&str>, lookup_keys: &[String]) -> Result<Vec<Name>> {
    let mut tx = db.begin_system().await?;
    let sql = "SELECT name FROM tenants WHERE issuer = $1 AND audience = ANY($2) LIMIT 2";
    Ok(sqlx::query_scalar(sql).bind(issuer).bind(lookup_keys).fetch_all(&mut *tx).await?)
}

/// Up to `limit` tenants whose names come after `after`.
pub(in crate::tenants) async fn list(
    db: &Db,
    filter: &TenantFilter,
    after: Option<&str>,
    limit: i64,
) -> Result<Vec<Tenant>> {
    // Postgres sees the settings only as text. So with a filter the query has no limit, and reading stops
    // once the page is full.
    let query_limit = if filter.disabled.is_some() { None } else { Some(limit) };
    let sql = "SELECT * FROM tenants WHERE name > coalesce($1, '') AND tenant_id <> $2 ORDER BY name LIMIT $3";
    let mut tx = db.begin_system().await?;
    let tenants = sqlx::query_as::<_, TenantRow>(sql)
        .bind(after)
        .bind(TenantId::shared())
        .bind(query_limit)
        .fetch(&mut *tx)
        .map_ok(Tenant::from)
        .try_filter(|tenant| ready(filter.disabled.is_none_or(|disabled| disabled == tenant.disabled)))
        .take(limit as usize)
        .try_collect()
        .await?;
    Ok(tenants)
}

/// `new_id` and `new_key` are used only if no tenant has this name yet.
pub(in crate::tenants) async fn upsert(
    tx: &mut Tx,
    new_id: &TenantId,
    name: &Name,
    settings: &Tenant,
    new_key: SealedKey<'_>,
) -> Result<TenantRow> {
    Ok(sqlx::query_as(
        "INSERT INTO tenants (tenant_id, name, settings, retention_days, issuer, audience, data_key, master_key_id)
         VALUES ($1, $2, $3, $4, $5, $6, $7, $8)
         ON CONFLICT (name) DO UPDATE SET settings = $3, retention_days = $4, issuer = $5, audience = $6,
             updated_at = clock_timestamp()
         RETURNING *",
    )
    .bind(new_id)
    .bind(name)
    .bind(json::to_text(settings))
    .bind(settings.retention_days().cast_signed())
    .bind(settings.jwt.as_ref().map(|jwt| &jwt.issuer))
    .bind(settings.jwt.as_ref().map(Jwt::lookup_key))
    .bind(new_key.sealed)
    .bind(new_key.master_key_id)
    .fetch_one(&mut **tx)
    .await?)
}

/// Deletes a tenant, and by cascade all of its rows. Returns whether it existed.
pub(in crate::tenants) async fn delete(tx: &mut Tx, name: &str) -> Result<bool> {
    // The longer the tenant's call log is, the longer the cascade takes.
    sqlx::query("SET LOCAL statement_timeout = 0").execute(&mut **tx).await?;
    let sql = "DELETE FROM tenants WHERE name = $1 AND tenant_id <> $2";
    let done = sqlx::query(sql).bind(name).bind(TenantId::shared()).execute(&mut **tx).await?;
    Ok(done.rows_affected() > 0)
}

/// Every tenant's id, with the number of days for which its finished calls and runs are kept.
pub(crate) async fn retentions(db: &Db) -> Result<Vec<(TenantId, i32)>> {
    let mut tx = db.begin_system().await?;
    Ok(sqlx::query_as("SELECT tenant_id, retention_days FROM tenants").fetch_all(&mut *tx).await?)
}

/// A tenant that may still have payloads which release 0.1.0 stored unsealed. The choice is random, so that several
/// workers take different tenants.
pub(crate) async fn next_with_plain_payloads(db: &Db) -> Result<Option<TenantId>> {
    let mut tx = db.begin_system().await?;
    let sql = "SELECT tenant_id FROM tenants WHERE has_plain_payloads ORDER BY random() LIMIT 1";
    Ok(sqlx::query_scalar(sql).fetch_optional(&mut *tx).await?)
}

pub(crate) async fn mark_payloads_sealed(db: &Db, id: &TenantId) -> Result<()> {
    let mut tx = db.begin_system().await?;
    let sql = "UPDATE tenants SET has_plain_payloads = false WHERE tenant_id = $1";
    sqlx::query(sql).bind(id).execute(&mut *tx).await?;
    tx.commit().await
}
