//! Deletes durable calls, or only their payloads.

use super::read::get;
use crate::{
    base::{CallId, Result, RunId, TenantId},
    calls::{Call, CallStatus, call::short_reason},
    store::{Db, Pace, Tx},
    tenants::retention_is_at_most,
    vault::PayloadColumn,
};

/// Takes a run's calls out of the run, so that they outlast it. They keep what a plain call keeps: all but the
/// payloads.
pub(crate) async fn detach_from_run(tx: &mut Tx, run: &RunId) -> Result<()> {
    let key = tx.payload_key().await?;
    let failed: Vec<CallId> = sqlx::query_scalar("SELECT id FROM calls WHERE run_id = $1 AND status <> $2")
        .bind(run)
        .bind(CallStatus::Succeeded)
        .fetch_all(&mut **tx)
        .await?;
    for id in failed {
        let outcome = get(tx, &id).await?.and_then(Call::into_outcome);
        let reason = outcome.and_then(|outcome| short_reason(&id, &outcome));
        let sealed = reason.map(|reason| key.seal_json(PayloadColumn::CALL_ERROR.of(&id), &reason));
        sqlx::query("UPDATE calls SET error = $2 WHERE id = $1").bind(&id).bind(sealed).execute(&mut **tx).await?;
    }

    sqlx::query(
        "WITH detached AS (
             UPDATE calls SET run_id = NULL, caller = NULL, arguments = NULL, attributes = NULL, result = NULL,
                              result_bytes = NULL
             WHERE run_id = $1 RETURNING id)
         DELETE FROM result_parts WHERE call_id IN (SELECT id FROM detached)",
    )
    .bind(run)
    .execute(&mut **tx)
    .await?;
    Ok(())
}

pub(in crate::calls) async fn delete_user(db: &Db, tenant: &TenantId, user: &str) -> Result<()> {
    let delete = "DELETE FROM calls WHERE id IN (SELECT id FROM calls WHERE end_user = $1 LIMIT 1000)";
    db.in_batches(Some(tenant), || sqlx::query(delete).persistent(false).bind(user)).await
}

pub(in crate::calls) async fn delete_tenant(db: &Db, tenant: &TenantId) -> Result<()> {
    let delete =
        "DELETE FROM calls WHERE id = ANY(ARRAY(SELECT id FROM calls ORDER BY id LIMIT 1000 FOR UPDATE SKIP LOCKED))";
    db.in_batches(Some(tenant), || sqlx::query(delete).persistent(false)).await
}

/// Deletes the calls that ended longer ago than their tenant's retention. A run's calls are deleted with their run.
pub(in crate::calls) async fn delete_expired(db: &Db, retentions: &[(TenantId, i32)], pace: &mut Pace) -> Result<()> {
    let (tenants, days): (Vec<_>, Vec<_>) = retentions.iter().cloned().unzip();
    let due: Vec<(TenantId, i32)> = sqlx::query_as(
        "SELECT * FROM unnest($1::text[], $2::integer[]) AS retention (tenant, days)
         WHERE (SELECT min(id) FROM calls WHERE tenant_id = tenant) < first_call_id(now() - make_interval(days => days))",
    )
    .bind(tenants)
    .bind(days)
    .fetch_all(&mut *db.begin_long(None).await?)
    .await?;

    let delete = concat!(
        "DELETE FROM calls WHERE id = ANY(ARRAY(
             SELECT id FROM calls WHERE id < first_call_id(now() - make_interval(days => $1))
                 AND finished_at < now() - make_interval(days => $1) AND run_id IS NULL ORDER BY id LIMIT 1000))
         AND ",
        retention_is_at_most!("$1")
    );
    for (tenant, days) in due {
        db.in_paced_batches(&tenant, pace, || sqlx::query(delete).bind(days)).await?;
    }
    Ok(())
}
