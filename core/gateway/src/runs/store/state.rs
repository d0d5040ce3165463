//! The columns that tell whether a run has changed.

use crate::{
    base::{Result, RunId, TenantId},
    runs::RunStatus,
    store::Tx,
};

/// What a poll finds out about a run.
#[derive(Clone, Copy)]
pub(crate) struct RunState {
    pub(in crate::runs) status: RunStatus,
    /// The number of the latest stored event. It is 0 if release 0.1.0 has stored that event.
    pub(in crate::runs) latest_event: i64,
    pub(in crate::runs) wakes: i32,
}

/// The states of runs in any tenants. `OFFSET 0` makes Postgres look each run up by its key.
pub(in crate::runs) async fn states(
    tx: &mut Tx,
    tenants: Vec<TenantId>,
    ids: Vec<RunId>,
) -> Result<Vec<(TenantId, RunId, RunState)>> {
    let query = sqlx::query_as(
        "SELECT wanted.*, found.* FROM unnest($1::text[], $2::text[]) AS wanted (tenant, run),
             LATERAL (SELECT status, latest_event, wakes FROM runs WHERE tenant_id = tenant AND id = run OFFSET 0) AS found",
    );
    let rows = query.bind(tenants).bind(ids).fetch_all(&mut **tx).await?;
    let state = |(tenant, id, status, latest_event, wakes)| (tenant, id, RunState { status, latest_event, wakes });
    Ok(rows.into_iter().map(state).collect())
}
