//! Deletes what has been kept for long enough. Each part deletes its own rows, in batches, so no transaction is long.

use std::sync::Arc;

use super::Gateway;
use crate::{
    base::Result,
    records::{audit, outbox, usage},
    store::Pace,
};

/// The steps run one after another, so that they take one connection. A step that fails does not stop the others.
pub(super) async fn sweep(gateway: Arc<Gateway>) -> Result<()> {
    let db = &gateway.db;
    let outcomes = [
        gateway.cluster.changes.prune().await,
        gateway.cluster.leases.prune().await,
        gateway.sessions.prune_placements().await,
        usage::fold(db).await,
        usage::prune(db).await,
        audit::prune(db).await,
        outbox::prune(db).await,
        gateway.access.prune().await,
        gateway.credentials.prune().await,
        gateway.definitions.sweep().await,
    ];
    outcomes.into_iter().collect()
}

/// Calls and runs can expire by the million, so they are deleted slowly, in a loop that holds up no other step.
pub(super) async fn delete_calls_and_runs(gateway: Arc<Gateway>) -> Result<()> {
    let other_workers = gateway.cluster.roster.workers().count();
    let pace = &mut Pace::shared_by(other_workers + 1);
    let of_calls = gateway.calls.apply_retention(pace).await;
    let of_runs = gateway.runs.delete_expired(pace).await;
    of_calls.and(of_runs)
}
