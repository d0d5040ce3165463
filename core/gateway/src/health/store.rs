//! The SQL for the table `server_health`.

use std::collections::HashMap;

use chrono::{DateTime, Utc};

use super::{Observed, Tracker};
use crate::{
    base::{Result, json},
    settings::{HealthError, HealthStatus, ServerHealth},
    store::{JsonText, Tx, row},
};

row! {
    struct HealthRow {
        session_revision: i64,
        status: HealthStatus,
        since: DateTime<Utc>,
        error: Option<JsonText<HealthError>>,
    }
}

impl From<HealthRow> for ServerHealth {
    fn from(row: HealthRow) -> Self {
        Self { status: row.status, since: Some(row.since), error: row.error.map(|error| error.0) }
    }
}

/// For each of these session revisions, the latest of the rows that the transaction sees.
pub(super) async fn latest(tx: &mut Tx, revisions: &[i64]) -> Result<HashMap<i64, ServerHealth>> {
    let sql = "SELECT latest.* FROM unnest($1::bigint[]) AS wanted, LATERAL (
                   SELECT * FROM server_health WHERE session_revision = wanted ORDER BY since DESC LIMIT 1) AS latest";
    let rows: Vec<HealthRow> = sqlx::query_as(sql).bind(revisions).fetch_all(&mut **tx).await?;
    Ok(rows.into_iter().map(|row| (row.session_revision, row.into())).collect())
}

pub(super) struct Replaced {
    pub(super) health: ServerHealth,
    /// Whether the server was failing before, also if that was before an edit.
    pub(super) was_failing: bool,
}

/// Stores a server's status. Returns `None` if it had that status already, or has been edited since.
pub(super) async fn replace(tx: &mut Tx, tracker: &Tracker, observed: &Observed) -> Result<Option<Replaced>> {
    let lock = sqlx::query_scalar("SELECT status FROM server_health WHERE server = $1 FOR UPDATE");
    let before: Option<HealthStatus> = lock.bind(&tracker.server).fetch_optional(&mut **tx).await?;

    let (status, error) = match observed {
        Observed::Ok => (HealthStatus::Ok, None),
        Observed::Failing(error) => (HealthStatus::Failing, Some(json::to_text(error))),
    };
    // A shared server's revision can be lower than that of the tenant's own server that has hidden it, but deleting that
    // server has deleted its row.
    let row: Option<HealthRow> = sqlx::query_as(
        "INSERT INTO server_health AS old (tenant_id, server, session_revision, status, error) VALUES ($1, $2, $3, $4, $5)
         ON CONFLICT (tenant_id, server) DO UPDATE SET session_revision = $3, status = $4, error = $5, since = DEFAULT
         WHERE old.session_revision < $3 OR (old.session_revision = $3 AND old.status <> $4)
         RETURNING *",
    )
    .bind(&tracker.tenant)
    .bind(&tracker.server)
    .bind(tracker.session_revision)
    .bind(status)
    .bind(error)
    .fetch_optional(&mut **tx)
    .await?;
    Ok(row.map(|row| Replaced { health: row.into(), was_failing: before == Some(HealthStatus::Failing) }))
}

pub(crate) async fn delete(tx: &mut Tx, server: &str) -> Result<()> {
    sqlx::query("DELETE FROM server_health WHERE server = $1").bind(server).execute(&mut **tx).await?;
    Ok(())
}
