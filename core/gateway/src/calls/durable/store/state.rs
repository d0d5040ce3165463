//! The columns that tell whether a call has changed.

use crate::{
    base::{CallId, Result, TenantId},
    calls::CallStatus,
    store::Tx,
};

/// It differs after every change to a call's status or to its actions.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct CallState {
    status: CallStatus,
    changes: i32,
}

pub(in crate::calls) async fn state(tx: &mut Tx, id: &CallId) -> Result<Option<CallState>> {
    let query = sqlx::query_as("SELECT status, changes FROM calls WHERE id = $1").bind(id);
    Ok(query.fetch_optional(&mut **tx).await?.map(|(status, changes)| CallState { status, changes }))
}

/// The states of calls in any tenants. `OFFSET 0` makes Postgres look each call up by its key.
pub(in crate::calls) async fn states(
    tx: &mut Tx,
    tenants: Vec<TenantId>,
    ids: Vec<CallId>,
) -> Result<Vec<(TenantId, CallId, CallState)>> {
    let query = sqlx::query_as(
        "SELECT wanted.*, found.* FROM unnest($1::text[], $2::text[]) AS wanted (tenant, call_id),
             LATERAL (SELECT status, changes FROM calls WHERE tenant_id = tenant AND id = call_id OFFSET 0) AS found",
    );
    let rows = query.bind(tenants).bind(ids).fetch_all(&mut **tx).await?;
    Ok(rows.into_iter().map(|(tenant, id, status, changes)| (tenant, id, CallState { status, changes })).collect())
}
