//! The SQL for the tables `keys`, `old_secrets` and `token_cutoffs`.

use std::{collections::HashMap, sync::Arc};

use chrono::{DateTime, Utc};

use super::{keys::KnownKey, rights::Rights};
use crate::{
    base::{KeyId, Name, Result, TenantId, json},
    store::{Db, EmptyAsNone, JsonText, Tx, row},
};

row! {
    pub(super) struct KeyRow {
        pub(super) id: KeyId,
        pub(super) end_user: EmptyAsNone,
        /// The hash of the current secret.
        pub(super) hash: String,
        pub(super) name: Option<String>,
        pub(super) rights: JsonText<Rights>,
        pub(super) expires_at: Option<DateTime<Utc>>,
        pub(super) last_used_at: Option<DateTime<Utc>>,
        pub(super) created_at: DateTime<Utc>,
    }
}

row! {
    pub(super) struct SecretRow {
        secret_hash: String,
        id: KeyId,
        tenant_id: TenantId,
        tenant_name: Name,
        end_user: EmptyAsNone,
        rights: String,
        expires_at: Option<DateTime<Utc>>,
        secret_expires_at: Option<DateTime<Utc>>,
    }
}

pub(super) struct NewKeyRow<'a> {
    pub(super) tenant: &'a TenantId,
    pub(super) id: KeyId,
    /// The empty string for a key that is not bound to a user.
    pub(super) user: &'a str,
    pub(super) secret_hash: String,
    pub(super) name: Option<String>,
    pub(super) rights: Rights,
    pub(super) expires_at: Option<DateTime<Utc>>,
}

/// Finds keys, in any tenant, by the hashes of their current secrets or of ones that they had before a rotation.
pub(super) async fn find_by_secrets(db: &Db, hashes: Vec<String>) -> Result<HashMap<String, Arc<SecretRow>>> {
    let rows: Vec<SecretRow> = sqlx::query_as(
        "SELECT secret_hash, id, tenant_id, tenants.name AS tenant_name, end_user, rights, expires_at, secret_expires_at
         FROM (SELECT hash AS secret_hash, tenant_id, id, NULL AS secret_expires_at FROM keys WHERE hash = ANY($1)
               UNION ALL SELECT hash, tenant_id, key_id, expires_at FROM old_secrets WHERE hash = ANY($1)) AS secret
         JOIN keys USING (tenant_id, id) JOIN tenants USING (tenant_id)",
    )
    .bind(hashes)
    .fetch_all(&mut *db.begin_system().await?)
    .await?;
    Ok(rows.into_iter().map(|row| (row.secret_hash.clone(), Arc::new(row))).collect())
}

impl SecretRow {
    pub(super) fn to_key(&self) -> Result<KnownKey> {
        Ok(KnownKey {
            id: self.id.clone(),
            secret_hash: self.secret_hash.clone(),
            secret_expires_at: self.secret_expires_at,
            tenant: self.tenant_name.clone(),
            tenant_id: self.tenant_id.clone(),
            user: self.end_user.0.clone(),
            rights: json::from_stored(self.rights.as_bytes(), "rights")?,
            expires_at: self.expires_at,
            is_use_noted: false.into(),
            bytes: 512 + 2 * self.rights.len(),
        })
    }
}

/// For each key that exists, the hashes of those of its secrets that still work, the current one first.
pub(super) async fn working_hashes(
    db: &Db,
    keys: Vec<(TenantId, KeyId)>,
) -> Result<HashMap<(TenantId, KeyId), Vec<String>>> {
    let (tenants, ids): (Vec<_>, Vec<_>) = keys.into_iter().unzip();
    let rows: Vec<(TenantId, KeyId, Vec<String>)> = sqlx::query_as(
        "SELECT tenant_id, id, hash || ARRAY(SELECT hash FROM old_secrets AS old
                                             WHERE (old.tenant_id, key_id) = (key.tenant_id, key.id) AND expires_at > now())
         FROM unnest($1::text[], $2::text[]) AS wanted (tenant, key_wanted),
              LATERAL (SELECT tenant_id, id, hash FROM keys WHERE tenant_id = tenant AND id = key_wanted OFFSET 0) AS key",
    )
    .bind(tenants)
    .bind(ids)
    .fetch_all(&mut *db.begin_system().await?)
    .await?;
    Ok(rows.into_iter().map(|(tenant, id, hashes)| ((tenant, id), hashes)).collect())
}

/// Returns `None` if there are `max_keys` already.
pub(super) async fn insert_key(tx: &mut Tx, key: NewKeyRow<'_>, max_keys: i64) -> Result<Option<KeyRow>> {
    Ok(sqlx::query_as(
        "INSERT INTO keys (tenant_id, id, end_user, hash, name, rights, expires_at)
         SELECT $1, $2, $3, $4, $5, $6, $7 WHERE (SELECT count(*) FROM keys) < $8 RETURNING *",
    )
    .bind(key.tenant)
    .bind(key.id)
    .bind(key.user)
    .bind(key.secret_hash)
    .bind(key.name)
    .bind(json::to_text(&key.rights))
    .bind(key.expires_at)
    .bind(max_keys)
    .fetch_optional(&mut **tx)
    .await?)
}

/// The keys whose ids come before `cursor`, the newest first.
pub(super) async fn list_keys(
    tx: &mut Tx,
    user: Option<&str>,
    cursor: Option<&str>,
    limit: i64,
) -> Result<Vec<KeyRow>> {
    let sql = "SELECT * FROM keys WHERE ($1::text IS NULL OR id < $1) AND ($2::text IS NULL OR end_user = $2)
               ORDER BY id DESC LIMIT $3";
    Ok(sqlx::query_as(sql).bind(cursor).bind(user).bind(limit).fetch_all(&mut **tx).await?)
}

pub(super) async fn lock_key(tx: &mut Tx, id: &KeyId) -> Result<Option<KeyRow>> {
    Ok(sqlx::query_as("SELECT * FROM keys WHERE id = $1 FOR UPDATE").bind(id).fetch_optional(&mut **tx).await?)
}

pub(super) async fn update_key(
    tx: &mut Tx,
    id: &KeyId,
    name: Option<&str>,
    rights: &Rights,
    expires_at: Option<DateTime<Utc>>,
) -> Result<KeyRow> {
    let update = sqlx::query_as("UPDATE keys SET name = $2, rights = $3, expires_at = $4 WHERE id = $1 RETURNING *");
    Ok(update.bind(id).bind(name).bind(json::to_text(rights)).bind(expires_at).fetch_one(&mut **tx).await?)
}

/// The hash of every secret that a key has had.
pub(super) async fn hashes_of_key(tx: &mut Tx, id: &KeyId) -> Result<Vec<String>> {
    let sql = "SELECT hash FROM keys WHERE id = $1 UNION ALL SELECT hash FROM old_secrets WHERE key_id = $1";
    Ok(sqlx::query_scalar(sql).bind(id).fetch_all(&mut **tx).await?)
}

/// A key that is locked is skipped.
pub(super) async fn set_last_uses(db: &Db, uses: &[(Arc<KnownKey>, DateTime<Utc>)]) -> Result<()> {
    let mut tx = db.begin_system().await?;
    sqlx::query(
        "UPDATE keys SET last_used_at = greatest(last_used_at, used_at)
         FROM (SELECT tenant, key_used, max(used_at) AS used_at
               FROM unnest($1::text[], $2::text[], $3::timestamptz[]) AS uses (tenant, key_used, used_at)
               GROUP BY 1, 2) AS uses,
              LATERAL (SELECT FROM keys WHERE tenant_id = tenant AND id = key_used
                      FOR NO KEY UPDATE SKIP LOCKED) AS free
         WHERE tenant_id = tenant AND id = key_used",
    )
    .persistent(false)
    .bind(uses.iter().map(|(key, _)| &key.tenant_id).collect::<Vec<_>>())
    .bind(uses.iter().map(|(key, _)| &key.id).collect::<Vec<_>>())
    .bind(uses.iter().map(|(_, used_at)| *used_at).collect::<Vec<_>>())
    .execute(&mut *tx)
    .await?;
    tx.commit().await
}

/// Locks a key and returns only its `end_user`, so that a key whose rights cannot be read can still be deleted.
pub(super) async fn lock_key_owner(tx: &mut Tx, id: &KeyId) -> Result<Option<String>> {
    let sql = "SELECT end_user FROM keys WHERE id = $1 FOR UPDATE";
    Ok(sqlx::query_scalar(sql).bind(id).fetch_optional(&mut **tx).await?)
}

pub(super) async fn lock_keys_of_user(tx: &mut Tx, user: &str) -> Result<Vec<KeyId>> {
    let sql = "SELECT id FROM keys WHERE end_user = $1 FOR UPDATE";
    Ok(sqlx::query_scalar(sql).bind(user).fetch_all(&mut **tx).await?)
}

/// Returns the hash of every secret that the deleted keys have had.
pub(super) async fn delete_keys(tx: &mut Tx, ids: &[KeyId]) -> Result<Vec<String>> {
    let sql = "WITH deleted AS (DELETE FROM keys WHERE id = ANY($1) RETURNING hash)
               SELECT hash FROM deleted UNION ALL SELECT hash FROM old_secrets WHERE key_id = ANY($1)";
    Ok(sqlx::query_scalar(sql).bind(ids).fetch_all(&mut **tx).await?)
}

/// Makes each old secret of a key that still works expire by `end` at the latest. Returns their hashes.
pub(super) async fn shorten_old_secrets(tx: &mut Tx, id: &KeyId, end: DateTime<Utc>) -> Result<Vec<String>> {
    let sql = "UPDATE old_secrets SET expires_at = least(expires_at, $2) WHERE key_id = $1 AND expires_at > now()
               RETURNING hash";
    Ok(sqlx::query_scalar(sql).bind(id).bind(end).fetch_all(&mut **tx).await?)
}

/// Gives a key a new secret. Its current one becomes an old secret that works until `end`.
pub(super) async fn replace_secret(tx: &mut Tx, id: &KeyId, new_hash: &str, end: DateTime<Utc>) -> Result<()> {
    let sql = "WITH kept AS (INSERT INTO old_secrets SELECT tenant_id, id, end_user, hash, $3 FROM keys WHERE id = $1)
               UPDATE keys SET hash = $2 WHERE id = $1";
    sqlx::query(sql).bind(id).bind(new_hash).bind(end).execute(&mut **tx).await?;
    Ok(())
}

/// The time on the database's clock, which is the one that cutoffs use.
pub(super) async fn now(tx: &mut Tx) -> Result<DateTime<Utc>> {
    Ok(sqlx::query_scalar("SELECT clock_timestamp()").fetch_one(&mut **tx).await?)
}

pub(super) async fn find_cutoff(db: &Db, tenant: &TenantId, user_hash: &str) -> Result<Option<DateTime<Utc>>> {
    let mut tx = db.begin_for(tenant).await?;
    let sql = "SELECT cutoff FROM token_cutoffs WHERE user_hash = $1";
    Ok(sqlx::query_scalar(sql).bind(user_hash).fetch_optional(&mut *tx).await?)
}

pub(super) async fn set_cutoff_to_now(tx: &mut Tx, tenant: &TenantId, user_hash: &str) -> Result<()> {
    let sql = "INSERT INTO token_cutoffs VALUES ($1, $2, clock_timestamp())
               ON CONFLICT (user_hash, tenant_id) DO UPDATE SET cutoff = clock_timestamp()";
    sqlx::query(sql).bind(tenant).bind(user_hash).execute(&mut **tx).await?;
    Ok(())
}

pub(super) async fn prune(db: &Db) -> Result<()> {
    const OLD_SECRETS: &str = "DELETE FROM old_secrets WHERE hash IN (
        SELECT hash FROM old_secrets WHERE expires_at < now() - interval '400 days' LIMIT 10000)";
    const CUTOFFS: &str = "DELETE FROM token_cutoffs WHERE (user_hash, tenant_id) IN (
        SELECT user_hash, tenant_id FROM token_cutoffs WHERE cutoff < now() - interval '400 days' LIMIT 10000)";
    db.in_batches(None, || sqlx::query(OLD_SECRETS)).await?;
    db.in_batches(None, || sqlx::query(CUTOFFS)).await
}
