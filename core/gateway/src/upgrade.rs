//! Brings what release 0.1.0 stored up to date, where that needs the tenants' keys and so cannot be a migration.

use std::sync::Arc;

use crate::{Gateway, Result, calls, vault::backlog};

pub(crate) async fn finish(gateway: Arc<Gateway>) -> Result<()> {
    while let Some(id) = backlog::next_tenant(&gateway.db).await? {
        if let Some(tenant) = gateway.snapshot_by_id(&id).await?.filter(|_| !id.is_shared()) {
            calls::fill_in_targets(&gateway.db, &tenant).await?;
        }
        backlog::seal_tenant(&gateway.db, &id).await?;
        if backlog::next_tenant(&gateway.db).await?.is_none() {
            tracing::info!("all stored payloads are sealed");
        }
    }
    Ok(())
}
