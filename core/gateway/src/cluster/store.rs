//! The SQL for the tables `nodes`, `changes` and `lease_extensions`, and for running the statements that lease other parts' rows.

use std::time::Duration;

use super::ClaimOptions;
use crate::{
    base::{LeaseToken, NodeId, Result, TenantId},
    store::{Tx, row},
};

row! {
    pub(super) struct NodeRow {
        pub(super) id: NodeId,
        pub(super) url: Option<String>,
        pub(super) takes_requests: bool,
        pub(super) takes_work: bool,
        pub(super) is_draining: bool,
    }
}

/// Marks a node as alive for another `lease`. Returns whether its row had to be created.
pub(super) async fn upsert_node(tx: &mut Tx, node: &NodeRow, lease: Duration) -> Result<bool> {
    let is_new = sqlx::query_scalar(
        "INSERT INTO nodes VALUES ($1, $2, $3, $4, $5, clock_timestamp() + $6, $7)
         ON CONFLICT (id) DO UPDATE SET is_draining = $5, alive_until = excluded.alive_until RETURNING xmax = 0",
    )
    .bind(&node.id)
    .bind(&node.url)
    .bind(node.takes_requests)
    .bind(node.takes_work)
    .bind(node.is_draining)
    .bind(lease)
    .bind(env!("CARGO_PKG_VERSION"))
    .fetch_one(&mut **tx)
    .await?;
    Ok(is_new)
}

/// Which other nodes count as dead.
#[derive(Clone, Copy)]
pub(super) struct DeadNodes<'a> {
    /// Those that advertise this URL.
    pub(super) at_url: Option<&'a str>,
    /// Those that have not renewed their rows in time.
    pub(super) expired: bool,
}

pub(super) async fn any_dead_node(tx: &mut Tx, this_node: &NodeId, dead: DeadNodes<'_>) -> Result<bool> {
    let sql = "SELECT EXISTS (SELECT FROM nodes WHERE id <> $1 AND (url = $2 OR ($3 AND alive_until < now())))";
    Ok(sqlx::query_scalar(sql).bind(this_node).bind(dead.at_url).bind(dead.expired).fetch_one(&mut **tx).await?)
}

pub(super) async fn delete_dead_nodes(tx: &mut Tx, this_node: &NodeId, dead: DeadNodes<'_>) -> Result<Vec<NodeId>> {
    let deleted = sqlx::query_scalar(
        "DELETE FROM nodes WHERE id IN (
             SELECT id FROM nodes WHERE id <> $1 AND (url = $2 OR ($3 AND alive_until < now()))
             FOR UPDATE SKIP LOCKED)
         RETURNING id",
    )
    .bind(this_node)
    .bind(dead.at_url)
    .bind(dead.expired)
    .fetch_all(&mut **tx)
    .await?;
    Ok(deleted)
}

pub(super) async fn other_nodes(tx: &mut Tx, this_node: &NodeId) -> Result<Vec<NodeRow>> {
    Ok(sqlx::query_as("SELECT * FROM nodes WHERE id <> $1").bind(this_node).fetch_all(&mut **tx).await?)
}

pub(super) async fn delete_node(tx: &mut Tx, node: &NodeId) -> Result<()> {
    sqlx::query("DELETE FROM nodes WHERE id = $1").bind(node).execute(&mut **tx).await?;
    Ok(())
}

pub(super) async fn insert_changes(tx: &mut Tx, this_node: &NodeId, changes: &[String]) -> Result<()> {
    sqlx::query("INSERT INTO changes (node, change) SELECT $1, unnest($2::text[])")
        .bind(this_node)
        .bind(changes)
        .execute(&mut **tx)
        .await?;
    Ok(())
}

row! {
    pub(super) struct NewChanges {
        /// The Postgres snapshot in which the changes were read.
        pub(super) snapshot: String,
        pub(super) changes: Vec<String>,
    }
}

/// The other nodes' changes that were not visible in `snapshot`. Without a snapshot there are none. The
/// oldest is first, so that a server that has failed and recovered ends up as recovered.
pub(super) async fn changes_since(tx: &mut Tx, this_node: &NodeId, snapshot: Option<&str>) -> Result<NewChanges> {
    let changes = sqlx::query_as(
        "SELECT pg_current_snapshot()::text AS snapshot, ARRAY(
             SELECT change FROM changes WHERE node <> $2 AND xid >= pg_snapshot_xmin($1::text::pg_snapshot)
             AND NOT pg_visible_in_snapshot(xid, $1::text::pg_snapshot) GROUP BY change ORDER BY max(xid)) AS changes",
    )
    .bind(snapshot)
    .bind(this_node)
    .fetch_one(&mut **tx)
    .await?;
    Ok(changes)
}

pub(super) async fn delete_old_changes(tx: &mut Tx) -> Result<()> {
    sqlx::query("DELETE FROM changes WHERE created_at < now() - interval '1 hour'").execute(&mut **tx).await?;
    Ok(())
}

row! {
    pub(super) struct ClaimedRow {
        pub(super) tenant_id: TenantId,
        pub(super) end_user: String,
        pub(super) id: String,
        pub(super) attempts: i32,
        pub(super) lease_had_expired: bool,
        pub(super) lease_token: LeaseToken,
    }
}

pub(super) async fn claim(
    tx: &mut Tx,
    statement: &'static str,
    duration: Duration,
    options: ClaimOptions<'_>,
    full_holders: &[String],
) -> Result<Vec<ClaimedRow>> {
    let rows = sqlx::query_as(statement)
        .bind(duration)
        .bind(options.may_take_over)
        .bind(options.limit as i64)
        .bind(options.node)
        .bind(full_holders)
        .fetch_all(&mut **tx)
        .await?;
    Ok(rows)
}

/// The statement that renews the leases in a table, for [`Leases::renew`](super::leases::Leases::renew). It skips the
/// rows that are locked, but reports them too.
macro_rules! renew_leases {
    ($table:literal) => {
        concat!(
            "WITH free AS MATERIALIZED (SELECT lease_token FROM ",
            $table,
            " WHERE lease_token = ANY($1) FOR NO KEY UPDATE SKIP LOCKED), renewed AS (UPDATE ",
            $table,
            " SET lease_until = now() + $2 WHERE lease_token = ANY(ARRAY(TABLE free)) RETURNING lease_token)
             SELECT lease_token, cancel_requested, lease_token IN (TABLE renewed) AS is_renewed FROM ",
            $table,
            " WHERE lease_token = ANY($1)"
        )
    };
}
pub(crate) use renew_leases;

row! {
    pub(super) struct RenewedRow {
        pub(super) lease_token: LeaseToken,
        pub(super) cancel_requested: bool,
        /// `false` if the row was locked.
        pub(super) is_renewed: bool,
    }
}

pub(super) async fn renew(
    tx: &mut Tx,
    statement: &'static str,
    tokens: &[&LeaseToken],
    duration: Duration,
) -> Result<Vec<RenewedRow>> {
    Ok(sqlx::query_as(statement).bind(tokens).bind(duration).fetch_all(&mut **tx).await?)
}

/// Renews leases without touching their rows. A claim leaves such a row alone until the extension has run out too.
pub(super) async fn extend(tx: &mut Tx, tokens: &[&LeaseToken], duration: Duration) -> Result<()> {
    sqlx::query(
        "INSERT INTO lease_extensions SELECT unnest($1::text[]), now() + $2
         ON CONFLICT (lease_token) DO UPDATE SET lease_until = excluded.lease_until",
    )
    .bind(tokens)
    .bind(duration)
    .execute(&mut **tx)
    .await?;
    Ok(())
}

pub(super) async fn delete_old_extensions(tx: &mut Tx) -> Result<()> {
    sqlx::query("DELETE FROM lease_extensions WHERE lease_until < now() - interval '1 minute'")
        .execute(&mut **tx)
        .await?;
    Ok(())
}
