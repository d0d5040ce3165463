//! The SQL of the table `seen_tools`. It has the digest of the last tool list that any node has seen, for each server
//! and each owner of a credential.

use crate::{
    base::{BindingId, Result, TenantId},
    store::{Db, Tx},
};

/// Stores the digest unless there is one already. `owner` is an end user, or the empty string for the tenant.
pub(super) async fn insert_if_absent(
    tx: &mut Tx,
    tenant: &TenantId,
    binding: &BindingId,
    owner: &str,
    digest: &str,
) -> Result<()> {
    sqlx::query("INSERT INTO seen_tools VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING")
        .bind(tenant)
        .bind(binding)
        .bind(owner)
        .bind(digest)
        .execute(&mut **tx)
        .await?;
    Ok(())
}

/// Replaces the stored digest, and returns whether it was a different one.
pub(super) async fn replace(tx: &mut Tx, binding: &BindingId, owner: &str, digest: &str) -> Result<bool> {
    let updated =
        sqlx::query("UPDATE seen_tools SET digest = $3 WHERE binding = $1 AND end_user = $2 AND digest <> $3")
            .bind(binding)
            .bind(owner)
            .bind(digest)
            .execute(&mut **tx)
            .await?;
    Ok(updated.rows_affected() > 0)
}

pub(super) async fn delete_user(db: &Db, tenant: &TenantId, user: &str) -> Result<()> {
    let delete = || sqlx::query("DELETE FROM seen_tools WHERE end_user = $1").persistent(false).bind(user);
    db.in_batches(Some(tenant), delete).await
}
