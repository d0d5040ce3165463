//! The SQL for the table `oauth_clients`, which records the issuer that knows each server's OAuth client.
//!
//! A row has a `registration` if Toolway has registered the client itself, and none if the client is in the server's
//! settings. It belongs to the tenant that has defined the server.

use crate::{
    base::{BindingId, Result, TenantId},
    store::Tx,
};

/// Records `issuer` unless the binding has one already. Returns the issuer that is on record.
pub(in crate::credentials) async fn bind_issuer(
    tx: &mut Tx,
    tenant: &TenantId,
    binding: &BindingId,
    issuer: &str,
) -> Result<String> {
    let sql = "INSERT INTO oauth_clients AS old (tenant_id, binding, issuer) VALUES ($1, $2, $3)
               ON CONFLICT (binding) DO UPDATE SET issuer = old.issuer RETURNING issuer";
    Ok(sqlx::query_scalar(sql).bind(tenant).bind(binding).bind(issuer).fetch_one(&mut **tx).await?)
}

/// Lets the client in a server's settings be used with another issuer.
pub(crate) async fn unbind_issuer(tx: &mut Tx, binding: &BindingId) -> Result<()> {
    let sql = "DELETE FROM oauth_clients WHERE binding = $1 AND registration IS NULL";
    sqlx::query(sql).bind(binding).execute(&mut **tx).await?;
    Ok(())
}

/// The sealed registration with this issuer, if it is less than a day old.
pub(in crate::credentials) async fn find_recent_registration(
    tx: &mut Tx,
    binding: &BindingId,
    issuer: &str,
) -> Result<Option<Vec<u8>>> {
    let sql = "SELECT registration FROM oauth_clients
               WHERE binding = $1 AND issuer = $2 AND created_at > now() - interval '1 day'";
    Ok(sqlx::query_scalar(sql).bind(binding).bind(issuer).fetch_optional(&mut **tx).await?)
}

pub(in crate::credentials) async fn upsert_registration(
    tx: &mut Tx,
    tenant: &TenantId,
    binding: &BindingId,
    issuer: &str,
    sealed_registration: &[u8],
) -> Result<()> {
    let sql = "INSERT INTO oauth_clients (tenant_id, binding, issuer, registration) VALUES ($1, $2, $3, $4)
               ON CONFLICT (binding) DO UPDATE SET issuer = $3, registration = $4, created_at = now()";
    sqlx::query(sql).bind(tenant).bind(binding).bind(issuer).bind(sealed_registration).execute(&mut **tx).await?;
    Ok(())
}

pub(in crate::credentials) async fn delete_registration(tx: &mut Tx, binding: &BindingId) -> Result<()> {
    let sql = "DELETE FROM oauth_clients WHERE binding = $1 AND registration IS NOT NULL";
    sqlx::query(sql).bind(binding).execute(&mut **tx).await?;
    Ok(())
}
