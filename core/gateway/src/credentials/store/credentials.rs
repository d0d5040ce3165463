//! The SQL for the table `credentials`.
//!
//! A function that takes `version` changes the row only if its `secret` column still has these bytes. Sealing uses a
//! random nonce, so the bytes identify one version of the row.

use std::time::Duration;

use chrono::{DateTime, Utc};

use super::AccountKey;
use crate::{
    base::{BindingId, CredentialId, Result, TenantId},
    store::{Db, Tx, interval, row},
};

/// Counts the servers for which the end user `$1` has a credential.
pub(in crate::credentials) const COUNT_USERS_SERVERS: &str =
    "SELECT count(DISTINCT server) FROM credentials WHERE end_user = $1";

/// The columns of a [`CredentialRow`].
macro_rules! columns {
    () => {
        "*, coalesce(lease_until > clock_timestamp(), false) AS is_leased"
    };
}

row! {
    pub(in crate::credentials) struct CredentialRow {
        pub id: CredentialId,
        pub binding: BindingId,
        pub server: String,
        /// The empty string for the tenant's own credential.
        pub end_user: String,
        /// Sealed with the tenant's key.
        pub secret: Vec<u8>,
        /// Why the credential has stopped working, sealed as a payload.
        pub failure: Option<Vec<u8>>,
        pub scopes: Vec<String>,
        /// The scopes that the server has asked for since the login.
        pub wanted_scopes: Vec<String>,
        pub expires_at: Option<DateTime<Utc>>,
        pub refreshable: bool,
        /// Whether a node is refreshing the grant.
        pub is_leased: bool,
        pub connected_at: DateTime<Utc>,
        pub updated_at: DateTime<Utc>,
    }
}

/// A sealed secret, with the columns that describe it if it is an OAuth grant.
pub(in crate::credentials) struct SecretColumns {
    pub secret: Vec<u8>,
    pub scopes: Vec<String>,
    pub expires_at: Option<DateTime<Utc>>,
    pub refreshable: bool,
}

pub(in crate::credentials) async fn find(tx: &mut Tx, key: AccountKey<'_>) -> Result<Option<CredentialRow>> {
    let sql = concat!("SELECT ", columns!(), " FROM credentials WHERE binding = $1 AND end_user = $2");
    Ok(sqlx::query_as(sql).bind(key.binding).bind(key.owner).fetch_optional(&mut **tx).await?)
}

/// Lists credentials, the newest first.
pub(in crate::credentials) async fn list(
    tx: &mut Tx,
    server: Option<&str>,
    user: Option<&str>,
    cursor: Option<&str>,
    limit: i64,
) -> Result<Vec<CredentialRow>> {
    let sql = concat!(
        "SELECT ",
        columns!(),
        " FROM credentials WHERE ($1::text IS NULL OR id < $1) AND ($2::text IS NULL OR server = $2)
           AND ($3::text IS NULL OR end_user = $3) ORDER BY id DESC LIMIT $4"
    );
    let query = sqlx::query_as(sql).persistent(false).bind(cursor).bind(server).bind(user).bind(limit);
    Ok(query.fetch_all(&mut **tx).await?)
}

/// Whether the account's credential was stored less than `age` ago, by the database's clock.
pub(in crate::credentials) async fn is_newer_than(tx: &mut Tx, key: AccountKey<'_>, age: Duration) -> Result<bool> {
    let sql = "SELECT EXISTS (
                   SELECT FROM credentials WHERE binding = $1 AND end_user = $2 AND connected_at > now() - $3)";
    let age = interval(age);
    Ok(sqlx::query_scalar(sql).bind(key.binding).bind(key.owner).bind(age).fetch_one(&mut **tx).await?)
}

/// Whether the user has a credential for a server of this name, even one that is set aside.
pub(in crate::credentials) async fn any_for_server(tx: &mut Tx, server: &str, user: &str) -> Result<bool> {
    let sql = "SELECT EXISTS (SELECT FROM credentials WHERE server = $1 AND end_user = $2)";
    Ok(sqlx::query_scalar(sql).bind(server).bind(user).fetch_one(&mut **tx).await?)
}

/// Whether the transaction sees any credential under this binding.
pub(crate) async fn any_under_binding(tx: &mut Tx, binding: &BindingId) -> Result<bool> {
    let sql = "SELECT EXISTS (SELECT FROM credentials WHERE binding = $1)";
    Ok(sqlx::query_scalar(sql).bind(binding).fetch_one(&mut **tx).await?)
}

/// The tenants that have a credential under any of these bindings.
pub(in crate::credentials) async fn tenants_using(db: &Db, bindings: &[BindingId]) -> Result<Vec<TenantId>> {
    let mut tx = db.begin_system().await?;
    let sql = "SELECT DISTINCT tenant_id FROM credentials WHERE binding = ANY($1)";
    Ok(sqlx::query_scalar(sql).bind(bindings).fetch_all(&mut *tx).await?)
}

/// Creates or replaces the account's credential. Either way it gets a new id.
pub(in crate::credentials) async fn upsert(
    tx: &mut Tx,
    tenant: &TenantId,
    server: &str,
    key: AccountKey<'_>,
    new: SecretColumns,
) -> Result<CredentialRow> {
    let row = sqlx::query_as(concat!(
        "INSERT INTO credentials (binding, end_user, secret, scopes, expires_at, refreshable, tenant_id, id, server,
                                  connected_at)
         VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, clock_timestamp())
         ON CONFLICT (binding, tenant_id, end_user) DO UPDATE SET secret = $3, scopes = $4, expires_at = $5,
             refreshable = $6, id = $8, failure = NULL, wanted_scopes = '{}', lease_until = NULL,
             connected_at = excluded.connected_at, updated_at = now()
         RETURNING ",
        columns!()
    ))
    .bind(key.binding)
    .bind(key.owner)
    .bind(new.secret)
    .bind(new.scopes)
    .bind(new.expires_at)
    .bind(new.refreshable)
    .bind(tenant)
    .bind(CredentialId::generate())
    .bind(server)
    .fetch_one(&mut **tx)
    .await?;
    Ok(row)
}

/// Stores a refreshed grant and ends the lease. Returns `false` if the row has changed since `version`.
pub(in crate::credentials) async fn replace_secret(
    tx: &mut Tx,
    key: AccountKey<'_>,
    version: &[u8],
    new: SecretColumns,
) -> Result<bool> {
    let done = sqlx::query(
        "UPDATE credentials SET secret = $3, scopes = $4, expires_at = $5, refreshable = $6, failure = NULL,
             lease_until = NULL, updated_at = now()
         WHERE binding = $1 AND end_user = $2 AND secret = $7",
    )
    .bind(key.binding)
    .bind(key.owner)
    .bind(new.secret)
    .bind(new.scopes)
    .bind(new.expires_at)
    .bind(new.refreshable)
    .bind(version)
    .execute(&mut **tx)
    .await?;
    Ok(done.rows_affected() > 0)
}

/// Returns `false` if the row has changed since `version`, or has failed already.
pub(in crate::credentials) async fn set_failure(
    tx: &mut Tx,
    key: AccountKey<'_>,
    version: &[u8],
    sealed_failure: &[u8],
) -> Result<bool> {
    let sql = "UPDATE credentials SET failure = $4, lease_until = NULL, updated_at = now()
               WHERE binding = $1 AND end_user = $2 AND secret = $3 AND failure IS NULL";
    let update = sqlx::query(sql).bind(key.binding).bind(key.owner).bind(version).bind(sealed_failure);
    Ok(update.execute(&mut **tx).await?.rows_affected() > 0)
}

pub(in crate::credentials) async fn add_wanted_scopes(
    tx: &mut Tx,
    key: AccountKey<'_>,
    scopes: &[String],
) -> Result<()> {
    let sql = "UPDATE credentials SET wanted_scopes = ARRAY(SELECT DISTINCT unnest($3 || wanted_scopes) LIMIT 200)
               WHERE binding = $1 AND end_user = $2";
    sqlx::query(sql).bind(key.binding).bind(key.owner).bind(scopes).execute(&mut **tx).await?;
    Ok(())
}

/// Takes the right to refresh the grant. Returns `false` if another node has it, or if the row has changed or failed.
pub(in crate::credentials) async fn take_lease(
    tx: &mut Tx,
    key: AccountKey<'_>,
    version: &[u8],
    duration: Duration,
) -> Result<bool> {
    let sql = "UPDATE credentials SET lease_until = clock_timestamp() + $4 WHERE binding = $1 AND end_user = $2
               AND secret = $3 AND failure IS NULL AND coalesce(lease_until < clock_timestamp(), true)";
    let update = sqlx::query(sql).bind(key.binding).bind(key.owner).bind(version).bind(duration);
    Ok(update.execute(&mut **tx).await?.rows_affected() > 0)
}

pub(in crate::credentials) async fn release_lease(tx: &mut Tx, key: AccountKey<'_>, version: &[u8]) -> Result<()> {
    let sql = "UPDATE credentials SET lease_until = NULL WHERE binding = $1 AND end_user = $2 AND secret = $3";
    sqlx::query(sql).bind(key.binding).bind(key.owner).bind(version).execute(&mut **tx).await?;
    Ok(())
}

/// Which of a tenant's credentials to delete.
#[derive(Clone, Copy)]
pub(in crate::credentials) enum Selection<'a> {
    /// One owner's credentials for a server of this name, under any binding other than `except`.
    Account { server: &'a str, owner: &'a str, except: Option<&'a BindingId> },
    /// All credentials of an end user.
    User(&'a str),
    /// Up to 500 of the credentials under these bindings.
    BatchUnder(&'a [BindingId]),
    /// Up to 500 credentials.
    Batch,
}

/// Deletes credentials, and returns them so that their grants can be revoked.
pub(in crate::credentials) async fn delete(tx: &mut Tx, selection: Selection<'_>) -> Result<Vec<CredentialRow>> {
    macro_rules! delete_where {
        ($condition:literal) => {
            sqlx::query_as(concat!("DELETE FROM credentials WHERE ", $condition, " RETURNING ", columns!()))
        };
    }
    let query = match selection {
        Selection::Account { server, owner, except } => {
            delete_where!("server = $1 AND end_user = $2 AND binding IS DISTINCT FROM $3")
                .bind(server)
                .bind(owner)
                .bind(except)
        }
        Selection::User(user) => delete_where!("end_user = $1").bind(user),
        Selection::BatchUnder(bindings) => {
            delete_where!("id IN (SELECT id FROM credentials WHERE binding = ANY($1) LIMIT 500)").bind(bindings)
        }
        Selection::Batch => delete_where!("id IN (SELECT id FROM credentials LIMIT 500)"),
    };
    Ok(query.fetch_all(&mut **tx).await?)
}

/// Deletes the tenant's own token or headers under this binding. Returns whether there were any.
pub(crate) async fn delete_tenants_own(tx: &mut Tx, binding: &BindingId) -> Result<bool> {
    let sql = "DELETE FROM credentials WHERE binding = $1 AND end_user = ''";
    Ok(sqlx::query(sql).bind(binding).execute(&mut **tx).await?.rows_affected() > 0)
}
