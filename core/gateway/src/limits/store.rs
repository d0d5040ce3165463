//! The SQL for the table `limit_notices`.

use chrono::NaiveDate;

use super::Cap;
use crate::{
    base::{Result, TenantId, sha256_hex},
    store::Tx,
};

/// Returns `false` if this notice has been given already. It deletes the tenant's notices of earlier months.
pub(super) async fn insert_notice(
    tx: &mut Tx,
    tenant: &TenantId,
    month: NaiveDate,
    cap: &Cap,
    percent: u8,
) -> Result<bool> {
    let inserted = sqlx::query(
        "WITH pruned AS (DELETE FROM limit_notices WHERE tenant_id = $1 AND month < $2)
         INSERT INTO limit_notices VALUES ($1, $2, $3, $4, $5::text::numeric, $6) ON CONFLICT DO NOTHING",
    )
    .bind(tenant)
    .bind(month)
    .bind(cap.user.as_deref().map(sha256_hex).unwrap_or_default())
    .bind(cap.limit.name())
    .bind(cap.max.to_string())
    .bind(i16::from(percent))
    .execute(&mut **tx)
    .await?;
    Ok(inserted.rows_affected() == 1)
}
