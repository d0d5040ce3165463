//! Reads the audit log and usage, for one tenant or for the operator across all of them.

use std::sync::Arc;

use crate::{
    access::Viewer,
    base::{Page, Paging, Result},
    calls::Calls,
    records::{
        audit::{self, AuditEntry, AuditFilter},
        usage::{self, UsageFilter, UsageTotal},
    },
    settings::Scope,
    store::{Db, Tx},
};

/// The audit log and usage.
pub struct Reports {
    db: Arc<Db>,
    calls: Arc<Calls>,
}

impl Reports {
    pub(crate) fn new(db: Arc<Db>, calls: Arc<Calls>) -> Arc<Self> {
        Arc::new(Self { db, calls })
    }

    /// Lists the entries of the audit log, the newest first.
    ///
    /// # Errors
    /// The caller lacks the scope `manage`.
    pub async fn audit(&self, viewer: &Viewer, filter: &AuditFilter, paging: &Paging) -> Result<Page<AuditEntry>> {
        audit::list(&mut self.begin(viewer).await?, filter, paging).await
    }

    /// Lists usage totals, the latest day first.
    ///
    /// # Errors
    /// The caller lacks the scope `manage`, or the filter is not valid.
    pub async fn usage(&self, viewer: &Viewer, filter: &UsageFilter, paging: &Paging) -> Result<Page<UsageTotal>> {
        // Plain calls are counted when the call log is written.
        self.calls.log.flush(viewer.caller().map(|caller| &caller.tenant.id)).await;
        usage::list(&mut self.begin(viewer).await?, filter, paging).await
    }

    /// A transaction that sees the rows that `viewer` may see.
    async fn begin(&self, viewer: &Viewer) -> Result<Tx> {
        let Some(caller) = viewer.caller() else { return self.db.begin_long(None).await };
        caller.require(Scope::Manage)?;
        self.db.begin_list(caller, &caller.memory()).await
    }
}
