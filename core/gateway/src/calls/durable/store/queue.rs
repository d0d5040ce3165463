//! Claims, leases and locks.

use chrono::{DateTime, Utc};

use crate::{
    access::StoredCaller,
    base::{CallId, KeyId, LeaseToken, NodeId, Result, RunId},
    cluster::{Lease, renew_leases},
    store::{EmptyAsNone, JsonText, Tx, row},
};

/// Leases the pending calls, and those whose lease has run out. `Leases::claim` supplies the parameters.
///
/// A call whose row names a worker is left to that worker for as long as it takes work. `'pending'` is spelled out so
/// that Postgres can use the partial index on that status.
pub(crate) const CLAIM: &str = "
    WITH due AS MATERIALIZED (
        SELECT tenant_id, id, lease_token IS NOT NULL AS lease_had_expired FROM calls
        WHERE ((status = 'pending' AND lease_token IS NULL)
               OR (($2 OR worker = $4) AND lease_token IS NOT NULL AND lease_until < now()
                   AND lease_token NOT IN (SELECT lease_token FROM lease_extensions WHERE lease_until > now())))
          AND (worker IS NULL OR worker = $4 OR worker NOT IN (SELECT id FROM nodes WHERE NOT is_draining))
          AND tenant_id <> ALL($5) AND tenant_id || '/' || end_user <> ALL($5)
        LIMIT $3 FOR NO KEY UPDATE SKIP LOCKED)
    UPDATE calls SET lease_token = gen_random_uuid(), lease_until = now() + $1, attempts = attempts + 1, worker = NULL
    FROM due WHERE (calls.tenant_id, calls.id) = (due.tenant_id, due.id)
    RETURNING calls.tenant_id, end_user, calls.id, attempts, lease_token, lease_had_expired";

pub(crate) const RENEW_LEASES: &str = renew_leases!("calls");

/// Locks a call, and returns the token of its lease if it has one.
pub(crate) async fn lock(tx: &mut Tx, id: &CallId) -> Result<Option<LeaseToken>> {
    let lock = sqlx::query_scalar("SELECT lease_token FROM calls WHERE id = $1 FOR NO KEY UPDATE").bind(id);
    Ok(lock.fetch_optional(&mut **tx).await?.flatten())
}

/// Locks a call, and returns whether `lease` still holds it.
pub(in crate::calls) async fn lock_own(tx: &mut Tx, id: &CallId, lease: &Lease) -> Result<bool> {
    Ok(lock(tx, id).await?.as_ref() == Some(&lease.token))
}

row! {
    /// All that is needed to send a call that has waited.
    pub(in crate::calls) struct UnfinishedRow {
        pub(in crate::calls) end_user: EmptyAsNone,
        pub(in crate::calls) server: String,
        pub(in crate::calls) tool: String,
        pub(in crate::calls) source_server: Option<String>,
        pub(in crate::calls) source_tool: Option<String>,
        pub(in crate::calls) toolsets: Vec<String>,
        pub(in crate::calls) rules: Vec<String>,
        pub(in crate::calls) is_deferred: bool,
        pub(in crate::calls) run_requires_approval: bool,
        pub(in crate::calls) created_at: DateTime<Utc>,
        pub(in crate::calls) request_id: Option<String>,
        pub(in crate::calls) key_id: Option<KeyId>,
        pub(in crate::calls) trace_id: Option<String>,
        pub(in crate::calls) run_id: Option<RunId>,
        pub(in crate::calls) dispatched: bool,
        pub(in crate::calls) retry_safe: bool,
        pub(in crate::calls) cancel_requested: bool,
        pub(in crate::calls) caller: JsonText<StoredCaller>,
        pub(in crate::calls) arguments: Option<Vec<u8>>,
        pub(in crate::calls) server_revision: Option<i64>,
        pub(in crate::calls) server_target: Option<String>,
        pub(in crate::calls) operation_digest: Option<String>,
    }
}

pub(in crate::calls) async fn unfinished(tx: &mut Tx, id: &CallId) -> Result<Option<UnfinishedRow>> {
    let query = sqlx::query_as("SELECT * FROM calls WHERE id = $1 AND finished_at IS NULL");
    Ok(query.bind(id).fetch_optional(&mut **tx).await?)
}

pub(in crate::calls) async fn arguments_length(tx: &mut Tx, id: &CallId) -> Result<usize> {
    let query = sqlx::query_scalar::<_, i32>("SELECT coalesce(octet_length(arguments), 0) FROM calls WHERE id = $1");
    Ok(query.bind(id).fetch_optional(&mut **tx).await?.unwrap_or(0) as usize)
}

/// Ends the lease of a call that was not sent. Returns `false`, and keeps the lease, if the call is to be cancelled.
pub(in crate::calls) async fn release_unsent(tx: &mut Tx, id: &CallId) -> Result<bool> {
    let release = sqlx::query(
        "UPDATE calls SET lease_token = NULL, lease_until = NULL, dispatched = false, attempts = 0
         WHERE id = $1 AND NOT cancel_requested",
    );
    Ok(release.bind(id).execute(&mut **tx).await?.rows_affected() == 1)
}

/// Lets a lease run out now, so that `worker`, or any worker, can claim the call. The attempt is not counted.
pub(in crate::calls) async fn hand_over(
    tx: &mut Tx,
    id: &CallId,
    token: &LeaseToken,
    worker: Option<&NodeId>,
) -> Result<()> {
    // The token is replaced, so that a renewal which is already under way does not find the row.
    sqlx::query(
        "UPDATE calls SET worker = $3, lease_token = gen_random_uuid(), lease_until = now(), attempts = attempts - 1
         WHERE id = $1 AND lease_token = $2",
    )
    .bind(id)
    .bind(token)
    .bind(worker)
    .execute(&mut **tx)
    .await?;
    Ok(())
}

pub(in crate::calls) async fn request_cancel(tx: &mut Tx, id: &CallId) -> Result<()> {
    sqlx::query("UPDATE calls SET cancel_requested = true WHERE id = $1").bind(id).execute(&mut **tx).await?;
    Ok(())
}
