//! Claims the runs that wait for a worker, or whose worker has stopped.

use std::{sync::Arc, time::Duration};

use sqlx::Row;

use super::{
    RunStatus, conversation,
    executor::Executor,
    journal::Journal,
    store,
    writer::{Then, Writer},
};
use crate::{
    Code, Error, Gateway, Result,
    calls::{self, Call},
    cluster::Claim,
    db::Columns,
};

/// A run that keeps killing its workers must not get through all of them.
const MAX_RECOVERIES: i32 = 20;
/// Each tenant's oldest run comes before any tenant's second.
pub(crate) const CLAIM: &str = "
    WITH waiting AS MATERIALIZED (
        SELECT tenant_id, id, row_number() OVER (PARTITION BY tenant_id ORDER BY id) AS place FROM runs
        WHERE (status = 'queued' OR (status = 'running' AND $2 AND lease_until < now())) AND tenant_id <> ALL($5)
    ), due AS MATERIALIZED (
        SELECT tenant_id, id FROM runs JOIN waiting USING (tenant_id, id)
        WHERE status = 'queued' OR (status = 'running' AND lease_until < now())
        ORDER BY place, id LIMIT $3 FOR NO KEY UPDATE OF runs SKIP LOCKED)
    UPDATE runs SET status = 'running', lease_token = gen_random_uuid(), lease_until = now() + $1,
                    attempts = attempts + (status = 'running')::integer
    FROM due WHERE (runs.tenant_id, runs.id) = (due.tenant_id, due.id)
    RETURNING runs.tenant_id, runs.id, attempts, lease_token";

pub(crate) async fn take_up(gateway: Arc<Gateway>, claim: Claim) -> Result<()> {
    let mut tx = gateway.db.begin_for(&claim.tenant).await?;
    let row = sqlx::query("SELECT id, caller, summary, cancel_requested FROM runs WHERE id = $1").bind(&claim.id);
    let Some(row) = row.fetch_optional(&mut *tx).await? else { return Ok(()) };
    let summary = store::summary(&tx.payload_key().await?, &row)?;
    if claim.attempts > MAX_RECOVERIES {
        let length = sqlx::query_scalar("SELECT count(*) FROM run_events WHERE run_id = $1").bind(&claim.id);
        let mut journal = Journal::default();
        (journal.length, journal.summary) = (length.fetch_one(&mut *tx).await?, summary);
        let calls = calls::of_runs(&mut tx, std::slice::from_ref(&claim.id), 0).await?;
        drop(tx);
        return give_up(Writer::new(gateway, claim, journal, Duration::ZERO), &calls).await;
    }
    let (request, mut journal, earlier) = conversation::load(&mut tx, &claim.id).await?;
    drop(tx);
    if row.try_get("cancel_requested")? {
        claim.lease.cancel_requested().cancel();
    }
    journal.summary.result_bytes = summary.result_bytes;
    let spent = Duration::from_millis(summary.active_ms);
    let mut executor =
        Executor::new(Writer::new(gateway, claim, journal, spent), request, row.json("caller")?, earlier);
    drop(row);
    executor.discard_turn("the worker that was asking the model has stopped");
    executor.run().await
}

/// Fails a run without reading its journal, which may be what stops its workers.
async fn give_up(mut writer: Writer, calls: &[Call]) -> Result<()> {
    for call in calls {
        writer.gateway.request_cancel(&writer.claim.tenant, &call.id).await?;
    }
    let error = Error::new(Code::Internal, format!("the run was given up after {MAX_RECOVERIES} recoveries"));
    writer.journal.summary.error = Some(error.into_failure());
    writer.commit(Then::End(RunStatus::Failed)).await.map(drop)
}
