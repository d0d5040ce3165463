//! Deletes finished calls and runs once their tenant's `retention_days` have passed.

use sqlx::Row;

use super::TenantId;
use crate::{Gateway, Result, calls, db::Columns, runs};

pub(crate) async fn sweep(gateway: &Gateway) -> Result<()> {
    let due = sqlx::query(
        "SELECT tenant_id, retention_days FROM tenants, make_interval(days => retention_days) AS kept
         WHERE EXISTS (SELECT FROM calls WHERE calls.tenant_id = tenants.tenant_id AND finished_at < now() - kept)
            OR EXISTS (SELECT FROM runs WHERE runs.tenant_id = tenants.tenant_id AND finished_at < now() - kept)",
    );
    let due = due.fetch_all(&mut *gateway.db.begin_system().await?).await?;
    for row in due {
        let (tenant, days): (TenantId, i32) = (row.word("tenant_id")?, row.try_get("retention_days")?);
        // In batches, so that no transaction is long.
        loop {
            let mut tx = gateway.db.begin_for(&tenant).await?;
            let deleted = calls::delete_older(&mut tx, days).await? + runs::delete_older(&mut tx, days).await?;
            tx.commit().await?;
            if deleted == 0 {
                break;
            }
        }
    }
    Ok(())
}
