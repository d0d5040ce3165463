//! Claims, leases, wake-ups and cancellations.
//!
//! `'queued'` and `'running'` are spelled out in conditions, so that Postgres can use the partial indexes on them.

use crate::{
    access::StoredCaller,
    base::{Error, LeaseToken, Result, RunId, Status, json},
    cluster::renew_leases,
    runs::{RunStatus, journal::Summary},
    store::{EmptyAsNone, Tx, row},
    vault::PayloadColumn,
};

/// Leases the queued runs, and those whose lease has run out. `Leases::claim` supplies the parameters.
///
/// Each tenant's oldest run comes before any tenant's second. `attempts` counts only the leases that have run out.
/// The `|| ''` keeps Postgres from reading the whole primary key for the sake of its order.
pub(crate) const CLAIM: &str = "
    WITH waiting AS MATERIALIZED (
        SELECT tenant_id, id, row_number() OVER (PARTITION BY tenant_id || '' ORDER BY id) AS place FROM runs
        WHERE (status = 'queued' OR (status = 'running' AND $2 AND lease_until < now()
                   AND lease_token NOT IN (SELECT lease_token FROM lease_extensions WHERE lease_until > now())))
          AND tenant_id <> ALL($5) AND tenant_id || '/' || end_user <> ALL($5)
    ), due AS MATERIALIZED (
        SELECT tenant_id, id, status = 'running' AS lease_had_expired FROM runs JOIN waiting USING (tenant_id, id)
        WHERE status = 'queued' OR (status = 'running' AND lease_until < now())
        ORDER BY place, id LIMIT $3 FOR NO KEY UPDATE OF runs SKIP LOCKED)
    UPDATE runs SET status = 'running', lease_token = gen_random_uuid(), lease_until = now() + $1,
                    attempts = attempts + (status = 'running')::integer
    FROM due WHERE (runs.tenant_id, runs.id) = (due.tenant_id, due.id)
    RETURNING runs.tenant_id, end_user, runs.id, attempts, lease_token, lease_had_expired";

pub(crate) const RENEW_LEASES: &str = renew_leases!("runs");

/// Counts the runs that `concurrent_runs` limits: those of the end user `$1`, or the whole tenant's if `$1` is `NULL`.
pub(in crate::runs) const COUNT_UNDER_WAY: &str =
    "SELECT count(*) FROM runs WHERE status IN ('queued', 'running') AND ($1::text IS NULL OR end_user = $1)";

row! {
    struct ClaimedRow {
        end_user: EmptyAsNone,
        caller: String,
        cancel_requested: bool,
    }
}

/// What a worker needs, besides the journal, to continue a run that it has claimed.
pub(in crate::runs) struct ClaimedRun {
    pub(in crate::runs) user: Option<String>,
    pub(in crate::runs) cancel_requested: bool,
    caller_json: String,
}

impl ClaimedRun {
    /// The caller is read only on demand, so that a run whose caller is unreadable can still be given up.
    pub(in crate::runs) fn caller(&self) -> Result<StoredCaller> {
        json::from_stored(self.caller_json.as_bytes(), "caller")
    }
}

/// `None` if the run has been deleted since it was claimed.
pub(in crate::runs) async fn claimed(tx: &mut Tx, id: &RunId) -> Result<Option<ClaimedRun>> {
    let query = sqlx::query_as::<_, ClaimedRow>("SELECT end_user, caller, cancel_requested FROM runs WHERE id = $1");
    let Some(row) = query.bind(id).fetch_optional(&mut **tx).await? else { return Ok(None) };
    Ok(Some(ClaimedRun {
        user: row.end_user.into_string(),
        cancel_requested: row.cancel_requested,
        caller_json: row.caller,
    }))
}

pub(in crate::runs) async fn summary(tx: &mut Tx, id: &RunId) -> Result<Summary> {
    let query = sqlx::query_scalar("SELECT summary FROM runs WHERE id = $1").bind(id);
    let sealed: Vec<u8> = query.fetch_optional(&mut **tx).await?.ok_or_else(|| Error::not_found("run", id))?;
    tx.payload_key().await?.open_json(PayloadColumn::RUN_SUMMARY.of(id), &sealed)
}

/// Records that one of a run's calls or actions has changed, and queues the run if it was waiting for an action.
/// Returns whether the run now waits for a worker.
pub(crate) async fn wake(tx: &mut Tx, id: &RunId) -> Result<bool> {
    let is_queued = sqlx::query_scalar(
        "UPDATE runs SET wakes = wakes + 1, status = CASE status WHEN $2 THEN $3 ELSE status END
         WHERE id = $1 RETURNING status = $3",
    )
    .bind(id)
    .bind(RunStatus::RequiresAction)
    .bind(RunStatus::Queued)
    .fetch_optional(&mut **tx)
    .await?;
    Ok(is_queued.unwrap_or(false))
}

/// How often [`wake`] has been called for the run.
pub(in crate::runs) async fn wake_count(tx: &mut Tx, id: &RunId) -> Result<i32> {
    let query = sqlx::query_scalar("SELECT wakes FROM runs WHERE id = $1");
    query.bind(id).fetch_optional(&mut **tx).await?.ok_or_else(|| Error::not_found("run", id))
}

/// Ends the lease of a locked run, and leaves the run in `status`, which is not final.
pub(in crate::runs) async fn release(tx: &mut Tx, id: &RunId, status: RunStatus) -> Result<()> {
    let updated = sqlx::query(
        "UPDATE runs SET status = $2, lease_token = NULL, lease_until = NULL WHERE id = $1 AND status = ANY($3)",
    )
    .bind(id)
    .bind(status)
    .bind(status.predecessors())
    .execute(&mut **tx)
    .await?;
    if updated.rows_affected() == 0 {
        return Err(Error::internal(format!("the run {id} cannot change its status to {status}")));
    }
    Ok(())
}

/// Asks for a run to be cancelled. Returns the token of its lease, if a worker holds one.
pub(in crate::runs) async fn request_cancel(tx: &mut Tx, id: &RunId) -> Result<Option<LeaseToken>> {
    let update = sqlx::query_scalar("UPDATE runs SET cancel_requested = true WHERE id = $1 RETURNING lease_token");
    Ok(update.bind(id).fetch_optional(&mut **tx).await?.flatten())
}

/// Asks for an end user's queued and running runs to be cancelled. Returns the tokens of those that have a lease.
pub(in crate::runs) async fn request_cancel_of_user(tx: &mut Tx, user: &str) -> Result<Vec<LeaseToken>> {
    let tokens: Vec<Option<LeaseToken>> = sqlx::query_scalar(
        "UPDATE runs SET cancel_requested = true WHERE end_user = $1 AND status IN ('queued', 'running')
         RETURNING lease_token",
    )
    .bind(user)
    .fetch_all(&mut **tx)
    .await?;
    Ok(tokens.into_iter().flatten().collect())
}
