//! The SQL for the table `signing_keys`.

use crate::{
    base::{Result, TenantId},
    store::Tx,
};

/// The sealed key of the transaction's tenant.
pub(in crate::credentials) async fn find(tx: &mut Tx) -> Result<Option<Vec<u8>>> {
    Ok(sqlx::query_scalar("SELECT private_key FROM signing_keys").fetch_optional(&mut **tx).await?)
}

/// Does nothing if another node has stored a key first.
pub(in crate::credentials) async fn insert(tx: &mut Tx, tenant: &TenantId, sealed: &[u8]) -> Result<()> {
    let insert =
        sqlx::query("INSERT INTO signing_keys (tenant_id, private_key) VALUES ($1, $2) ON CONFLICT DO NOTHING");
    insert.bind(tenant).bind(sealed).execute(&mut **tx).await?;
    Ok(())
}
