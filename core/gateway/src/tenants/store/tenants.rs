//! The SQL for the table `tenants`.

use std::{collections::HashMap, future::ready};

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

/// Finds neither the shared row nor a tenant that is being deleted.
pub(in crate::tenants) async fn find(tx: &mut Tx, name: &str) -> Result<Option<Tenant>> {
    let row: Option<TenantRow> =
        sqlx::query_as("SELECT * FROM tenants WHERE name = $1 AND tenant_id <> $2 AND deleted_at IS NULL")
            .bind(name)
            .bind(TenantId::shared())
            .fetch_optional(&mut **tx)
            .await?;
    Ok(row.map(Tenant::from))
}

/// The ids of the tenants with these names, the shared row included. Those that are being deleted are left out.
pub(in crate::tenants) async fn ids_by_name(db: &Db, names: Vec<String>) -> Result<HashMap<String, TenantId>> {
    let query = sqlx::query_as("SELECT name, tenant_id FROM tenants WHERE name = ANY($1) AND deleted_at IS NULL");
    Ok(query.bind(names).fetch_all(&mut *db.begin_system().await?).await?.into_iter().collect())
}

/// The row of the transaction's tenant.
pub(in crate::tenants) async fn own_row(tx: &mut Tx) -> Result<Option<TenantRow>> {
    Ok(sqlx::query_as("SELECT * FROM tenants").fetch_optional(&mut **tx).await?)
}

pub(in crate::tenants) async fn name_of(db: &Db, id: &TenantId) -> Result<Option<Name>> {
    let mut tx = db.begin_system().await?;
    Ok(sqlx::query_scalar("SELECT name FROM tenants WHERE tenant_id = $1").bind(id).fetch_optional(&mut *tx).await?)
}

/// What an unverified token says about its tenant.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Audiences {
    pub(crate) issuer: String,
    /// Each [lookup key](Jwt::lookup_key) that the tenant could have.
    pub(crate) lookup_keys: Vec<String>,
}

/// For each token, the names of the tenants whose identity provider it fits. A token that fits none is left out.
pub(crate) async fn names_by_audience(db: &Db, tokens: Vec<Audiences>) -> Result<HashMap<Audiences, Vec<Name>>> {
    let mut tx = db.begin_system().await?;
    let sql = "SELECT DISTINCT wanted FROM unnest($1::text[]) AS wanted
               WHERE EXISTS (SELECT FROM tenants WHERE issuer = wanted OFFSET 0)";
    let issuers: Vec<_> = tokens.iter().map(|token| token.issuer.as_str()).collect();
    let known_issuers: Vec<String> = sqlx::query_scalar(sql).bind(issuers).fetch_all(&mut *tx).await?;

    let mut found = HashMap::new();
    let tokens: Vec<_> = tokens.into_iter().filter(|token| known_issuers.contains(&token.issuer)).collect();
    if tokens.is_empty() {
        return Ok(found);
    }
    let lookup_keys: Vec<_> = tokens.iter().flat_map(|token| &token.lookup_keys).map(String::as_str).collect();
    let sql = "SELECT issuer, audience, name FROM tenants WHERE issuer = ANY($1) AND audience = ANY($2)";
    let rows: Vec<(String, String, Name)> =
        sqlx::query_as(sql).bind(&known_issuers).bind(lookup_keys).fetch_all(&mut *tx).await?;

    for token in tokens {
        let fitting = rows.iter().filter(|(issuer, key, _)| *issuer == token.issuer && token.lookup_keys.contains(key));
        let names: Vec<_> = fitting.map(|(.., name)| name.clone()).collect();
        if !names.is_empty() {
            found.insert(token, names);
        }
    }
    Ok(found)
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
    let sql = "SELECT * FROM tenants WHERE name > coalesce($1, '') AND tenant_id <> $2 AND deleted_at IS NULL
               ORDER BY name LIMIT $3";
    let mut tx = db.begin_long(None).await?;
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

/// Begins the deletion of a tenant, and frees its issuer for another. Its name stays taken until its row is gone.
pub(in crate::tenants) async fn mark_deleted(tx: &mut Tx, name: &str) -> Result<TenantId> {
    let sql =
        "UPDATE tenants SET deleted_at = now(), issuer = NULL, audience = NULL WHERE name = $1 RETURNING tenant_id";
    Ok(sqlx::query_scalar(sql).bind(name).fetch_one(&mut **tx).await?)
}

/// The tenants whose deletion has begun and not ended. With a name, it looks only for that one.
pub(in crate::tenants) async fn being_deleted(tx: &mut Tx, name: Option<&str>) -> Result<Vec<TenantId>> {
    let sql = "SELECT tenant_id FROM tenants WHERE deleted_at IS NOT NULL AND ($1::text IS NULL OR name = $1)";
    Ok(sqlx::query_scalar(sql).bind(name).fetch_all(&mut **tx).await?)
}

/// Deletes a tenant's row, and by cascade all that is left of it. Returns its name, if the row still existed.
pub(in crate::tenants) async fn delete(db: &Db, id: &TenantId) -> Result<Option<Name>> {
    let mut tx = db.begin_long(None).await?;
    let sql = "DELETE FROM tenants WHERE tenant_id = $1 AND deleted_at IS NOT NULL RETURNING name";
    let name = sqlx::query_scalar(sql).bind(id).fetch_optional(&mut *tx).await?;
    tx.commit().await?;
    Ok(name)
}

/// Every tenant's id, with the number of days for which its finished calls and runs are kept.
pub(crate) async fn retentions(db: &Db) -> Result<Vec<(TenantId, i32)>> {
    let mut tx = db.begin_system().await?;
    Ok(sqlx::query_as("SELECT tenant_id, retention_days FROM tenants").fetch_all(&mut *tx).await?)
}

/// A condition for a transaction of one tenant: its `retention_days` are still no more than this parameter.
///
/// A deletion can go on for hours after [`retentions`]. With this in each batch, it stops when the retention is raised.
macro_rules! retention_is_at_most {
    ($days:literal) => {
        concat!("(SELECT retention_days FROM tenants) <= ", $days)
    };
}
pub(crate) use retention_is_at_most;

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
