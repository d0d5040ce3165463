//! Finishes the upgrade of what release 0.1.0 stored. These steps need the tenants' keys, so they cannot be migrations.

use std::sync::Arc;

use super::{Gateway, seal_backlog};
use crate::{base::Result, calls, tenants};

pub(super) async fn finish(gateway: Arc<Gateway>) -> Result<()> {
    let db = &gateway.db;
    let mut next = tenants::next_with_plain_payloads(db).await?;
    while let Some(id) = next {
        if !id.is_shared()
            && let Some(tenant) = gateway.tenants.snapshot_by_id(&id).await?
        {
            calls::fill_in_targets(db, &tenant).await?;
        }
        seal_backlog::seal_tenant(db, &id).await?;
        tenants::mark_payloads_sealed(db, &id).await?;

        next = tenants::next_with_plain_payloads(db).await?;
        if next.is_none() {
            tracing::info!("all stored payloads are sealed");
        }
    }
    Ok(())
}
