//! Deletes what has been kept for long enough, in batches, so that no transaction is long.

use std::sync::Arc;

use sqlx::Row;

use super::{TenantId, set_aside};
use crate::{Gateway, Result, calls, db::Columns, runs};

/// Audit and usage are kept for 400 days, or for the tenant's `retention_days` if those are more.
const OUTDATED: [&str; 6] = [
    "DELETE FROM old_secrets WHERE hash IN (
         SELECT hash FROM old_secrets WHERE expires_at < now() - interval '400 days' LIMIT 10000)",
    "DELETE FROM token_cutoffs WHERE (user_hash, tenant_id) IN (
         SELECT user_hash, tenant_id FROM token_cutoffs WHERE cutoff < now() - interval '400 days' LIMIT 10000)",
    "DELETE FROM logins WHERE (tenant_id, id) IN (SELECT tenant_id, id FROM logins WHERE expires_at < now() LIMIT 10000)",
    "DELETE FROM deliveries WHERE (tenant_id, id) IN (
         SELECT tenant_id, id FROM deliveries JOIN tenants USING (tenant_id)
         WHERE due_at IS NULL AND deliveries.created_at < now() - make_interval(days => retention_days) LIMIT 10000)",
    "DELETE FROM audit WHERE id IN (
         SELECT id FROM audit JOIN tenants USING (tenant_id) WHERE audit.created_at < now() - interval '400 days'
         AND audit.created_at < now() - make_interval(days => retention_days) LIMIT 10000)",
    "DELETE FROM usage WHERE ctid = ANY(ARRAY(
         SELECT usage.ctid FROM usage JOIN tenants USING (tenant_id)
         WHERE is_total AND day < current_date - 400 AND day < current_date - retention_days LIMIT 10000))",
];

pub(crate) async fn sweep(gateway: &Arc<Gateway>) -> Result<()> {
    for statement in OUTDATED {
        gateway.db.in_batches(None, || sqlx::query(statement)).await?;
    }
    sweep_work(gateway).await.and(set_aside::sweep(gateway).await)
}

/// Finished calls and runs are kept for their tenant's `retention_days`.
async fn sweep_work(gateway: &Gateway) -> Result<()> {
    let due = sqlx::query(
        "SELECT tenant_id, retention_days FROM tenants, make_interval(days => retention_days) AS kept
         WHERE (SELECT min(id) FROM calls WHERE calls.tenant_id = tenants.tenant_id) < first_call_id(now() - kept)
            OR EXISTS (SELECT FROM runs WHERE runs.tenant_id = tenants.tenant_id AND finished_at < now() - kept)",
    );
    let due = due.fetch_all(&mut *gateway.db.begin_system().await?).await?;
    for row in due {
        let (tenant, days): (TenantId, i32) = (row.word("tenant_id")?, row.try_get("retention_days")?);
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
