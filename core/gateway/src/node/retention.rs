//! Deletes what has been kept for long enough. Each part deletes its own rows, in batches, so no transaction is long.

use std::sync::Arc;

use super::Gateway;
use crate::{
    base::Result,
    records::{audit, outbox, usage},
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
        gateway.calls.apply_retention().await,
        gateway.runs.delete_expired().await,
        gateway.definitions.sweep().await,
    ];
    outcomes.into_iter().collect()
}
