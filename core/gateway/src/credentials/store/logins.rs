//! The SQL for the table `logins`. A row has a `state_hash` until its callback arrives, and a `code_hash` once its
//! grant has been parked.

use std::time::Duration;

use super::AccountKey;
use crate::{
    base::{BindingId, LoginId, Result, TenantId},
    store::{Db, Tx, row},
};

/// How long a user has to sign in.
const SIGN_IN_TIME: Duration = Duration::from_secs(1800);
/// How long the application then has to complete the login.
const COMPLETION_TIME: Duration = Duration::from_secs(600);
/// How many logins of one account can wait for their callback. A new one pushes out the oldest.
const MAX_OPEN: i64 = 16;

row! {
    pub(in crate::credentials) struct LoginRow {
        pub id: LoginId,
        pub binding: BindingId,
        /// The empty string for a login of the tenant itself.
        pub end_user: String,
        pub code_hash: Option<String>,
        /// Sealed with the tenant's key: the pending login at first, and the grant once there is a `code_hash`.
        pub secret: Vec<u8>,
    }
}

pub(in crate::credentials) async fn insert(
    tx: &mut Tx,
    tenant: &TenantId,
    key: AccountKey<'_>,
    id: &LoginId,
    state_hash: &str,
    sealed_login: &[u8],
) -> Result<()> {
    sqlx::query(
        "WITH oldest AS (DELETE FROM logins WHERE id IN (
             SELECT id FROM logins WHERE binding = $1 AND end_user = $2 AND code_hash IS NULL
             ORDER BY id DESC OFFSET $3))
         INSERT INTO logins (binding, end_user, tenant_id, id, state_hash, secret, expires_at)
         VALUES ($1, $2, $4, $5, $6, $7, now() + $8)",
    )
    .bind(key.binding)
    .bind(key.owner)
    .bind(MAX_OPEN - 1)
    .bind(tenant)
    .bind(id)
    .bind(state_hash)
    .bind(sealed_login)
    .bind(SIGN_IN_TIME)
    .execute(&mut **tx)
    .await?;
    Ok(())
}

pub(in crate::credentials) async fn tenant_of_state(db: &Db, state_hash: &str) -> Result<Option<TenantId>> {
    let mut tx = db.begin_anonymous().await?;
    let sql = "SELECT tenant_id FROM logins WHERE state_hash = $1";
    Ok(sqlx::query_scalar(sql).bind(state_hash).fetch_optional(&mut *tx).await?)
}

/// Returns the login that has this state, and clears the state so that it works only once.
pub(in crate::credentials) async fn take_by_state(tx: &mut Tx, state_hash: &str) -> Result<Option<LoginRow>> {
    let sql = "UPDATE logins SET state_hash = NULL WHERE state_hash = $1 AND expires_at > now() RETURNING *";
    Ok(sqlx::query_as(sql).bind(state_hash).fetch_optional(&mut **tx).await?)
}

pub(in crate::credentials) async fn park_grant(
    tx: &mut Tx,
    id: &LoginId,
    code_hash: &str,
    sealed_grant: &[u8],
) -> Result<()> {
    let sql = "UPDATE logins SET code_hash = $2, secret = $3, expires_at = now() + $4 WHERE id = $1";
    sqlx::query(sql).bind(id).bind(code_hash).bind(sealed_grant).bind(COMPLETION_TIME).execute(&mut **tx).await?;
    Ok(())
}

/// Deletes and returns the account's login that has this code.
pub(in crate::credentials) async fn take_by_code(
    tx: &mut Tx,
    key: AccountKey<'_>,
    code_hash: &str,
) -> Result<Option<LoginRow>> {
    let sql = "DELETE FROM logins WHERE binding = $1 AND end_user = $2 AND code_hash = $3 AND expires_at > now()
               RETURNING *";
    Ok(sqlx::query_as(sql).bind(key.binding).bind(key.owner).bind(code_hash).fetch_optional(&mut **tx).await?)
}

pub(in crate::credentials) async fn delete_of_user(tx: &mut Tx, user: &str) -> Result<Vec<LoginRow>> {
    Ok(sqlx::query_as("DELETE FROM logins WHERE end_user = $1 RETURNING *").bind(user).fetch_all(&mut **tx).await?)
}

/// Deletes all logins of the transaction's tenant.
pub(in crate::credentials) async fn delete_all(tx: &mut Tx) -> Result<Vec<LoginRow>> {
    Ok(sqlx::query_as("DELETE FROM logins RETURNING *").fetch_all(&mut **tx).await?)
}

/// Deletes the expired logins of all tenants.
pub(in crate::credentials) async fn prune(db: &Db) -> Result<()> {
    let sql = "DELETE FROM logins WHERE (tenant_id, id) IN (
                   SELECT tenant_id, id FROM logins WHERE expires_at < now() LIMIT 10000)";
    db.in_batches(None, || sqlx::query(sql)).await
}
