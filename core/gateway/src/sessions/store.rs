//! The SQL of the table `placements`, which says for each session in a cluster which worker owns it.

use std::time::Duration;

use super::key::SessionKey;
use crate::{
    base::{NodeId, Result, SessionId, TenantId, sha256_hex},
    store::{Db, Tx, row},
};

row! {
    /// The outcome of an attempt to claim a session.
    pub(super) struct ClaimRow {
        /// `None` if another claim was committed while this one ran, or if the claiming node has been taken for dead.
        pub(super) owner: Option<NodeId>,
        /// Whether an earlier session with this key, which the claiming node does not hold, may have had state.
        pub(super) had_state: bool,
    }
}

/// Makes `node` the owner, unless another node is. A draining node does not count as an owner.
pub(super) async fn claim(tx: &mut Tx, key: &SessionKey, node: &NodeId, session: &SessionId) -> Result<ClaimRow> {
    let claim = sqlx::query_as(
        "WITH taken AS (
             INSERT INTO placements AS old (tenant_id, key, revision, user_hash, node, session)
             SELECT $1, $2, $3, $4, id, $6 FROM nodes WHERE id = $5
             ON CONFLICT (tenant_id, key, revision) DO UPDATE SET node = $5, session = $6, has_state = true
             WHERE old.node IS NULL OR old.node = $5 OR old.node IN (SELECT id FROM nodes WHERE is_draining)
             RETURNING node
         ), earlier AS (SELECT * FROM placements WHERE tenant_id = $1 AND key = $2)
         SELECT
             coalesce((SELECT node FROM taken), (SELECT node FROM earlier WHERE revision = $3 AND node <> $5)) AS owner,
             EXISTS (SELECT FROM earlier WHERE has_state AND node IS DISTINCT FROM $5) AS had_state",
    )
    .bind(&key.tenant)
    .bind(key.digest())
    .bind(key.revision)
    .bind(key.user.as_deref().map(sha256_hex))
    .bind(node)
    .bind(session);
    Ok(claim.fetch_one(&mut **tx).await?)
}

/// Counts the sessions of a tenant, or of one of its users, on the nodes other than `node` that are not draining.
pub(super) async fn count_elsewhere(tx: &mut Tx, tenant: &TenantId, user: Option<&str>, node: &NodeId) -> Result<u64> {
    let count = sqlx::query_scalar::<_, i64>(
        "SELECT count(*) FROM placements JOIN nodes ON id = node
         WHERE tenant_id = $1 AND node <> $2 AND NOT is_draining AND ($3::text IS NULL OR user_hash = $3)",
    )
    .bind(tenant)
    .bind(node)
    .bind(user.map(sha256_hex));
    Ok(count.fetch_one(&mut **tx).await?.unsigned_abs())
}

/// Deletes the rows of sessions without state, and keeps the others without an owner. A session that is in both lists
/// counts as having state.
pub(super) async fn release(tx: &mut Tx, without_state: &[SessionId], with_state: &[SessionId]) -> Result<()> {
    sqlx::query(
        "WITH forgotten AS (DELETE FROM placements WHERE session = ANY($1) AND session <> ALL($2))
         UPDATE placements SET node = NULL WHERE session = ANY($2)",
    )
    .bind(without_state)
    .bind(with_state)
    .execute(&mut **tx)
    .await?;
    Ok(())
}

/// Makes `node` the owner of those of the sessions that have none, and returns them.
pub(super) async fn reclaim(tx: &mut Tx, node: &NodeId, sessions: &[SessionId]) -> Result<Vec<SessionId>> {
    let reclaim = sqlx::query_scalar(
        "UPDATE placements SET node = $1 WHERE session = ANY($2) AND node IS NULL RETURNING session",
    )
    .bind(node)
    .bind(sessions);
    Ok(reclaim.fetch_all(&mut **tx).await?)
}

/// Deletes the rows without an owner that have not changed for `age`.
pub(super) async fn prune(db: &Db, age: Duration) -> Result<()> {
    let delete = "DELETE FROM placements WHERE ctid = ANY(ARRAY(
                      SELECT ctid FROM placements WHERE node IS NULL AND changed_at < now() - $1 LIMIT 10000))";
    db.in_batches(None, || sqlx::query(delete).bind(age)).await
}
