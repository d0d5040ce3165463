//! Erases a tenant or one of its end users, across all parts.

use std::{sync::Arc, time::Duration};

use tokio::time::sleep;

use crate::{
    access::{Access, Caller},
    base::{EditOptions, Error, Lifecycle, Result, TenantId, sha256_hex},
    calls::Calls,
    catalog::Catalogs,
    cluster::{Change, Cluster},
    credentials::Credentials,
    records::{audit, outbox, usage},
    runs::Runs,
    store::Db,
    tenants::{Operator, Tenants},
};

/// Long enough for every node to hear of an erasure, and to stop logging that user's calls.
const PROPAGATION_TIME: Duration = Duration::from_millis(1500);

/// Deletes everything that is stored about a tenant or an end user.
pub struct Erasure {
    pub(super) lifecycle: Arc<Lifecycle>,
    pub(super) db: Arc<Db>,
    pub(super) cluster: Arc<Cluster>,
    pub(super) tenants: Arc<Tenants>,
    pub(super) access: Arc<Access>,
    pub(super) credentials: Arc<Credentials>,
    pub(super) catalogs: Arc<Catalogs>,
    pub(super) calls: Arc<Calls>,
    pub(super) runs: Arc<Runs>,
}

impl Erasure {
    /// Erases a tenant and everything that it has stored, closes its sessions, and revokes its OAuth tokens.
    ///
    /// The tenant is refused at once. If deleting its rows breaks off, a worker finishes that later.
    ///
    /// # Errors
    /// There is no such tenant, or a condition in `options` does not hold.
    pub async fn delete_tenant(self: &Arc<Self>, _: &Operator, name: &str, options: &EditOptions) -> Result<()> {
        let Some(tenant) = self.tenants.begin_deletion(name, options).await? else { return Ok(()) };
        // A task goes on if the caller leaves. A stopping node does not wait for it.
        let erasure = self.clone();
        let task = tokio::spawn(async move { erasure.delete_rows_of(&tenant).await });
        let deleted = task.await.map_err(Error::internal)?;
        deleted.map_err(|error| error.append(". The tenant is already refused, and a worker will finish deleting it"))
    }

    /// Finishes the deletions of tenants that have broken off.
    pub(super) async fn resume_deletions(&self) -> Result<()> {
        let mut outcome = Ok(());
        for tenant in self.tenants.being_deleted().await? {
            outcome = outcome.and(self.delete_rows_of(&tenant).await);
        }
        outcome
    }

    /// The large tables are emptied in batches, so that no transaction is long. Two nodes can do this at once.
    async fn delete_rows_of(&self, tenant: &TenantId) -> Result<()> {
        // The tokens are revoked first, because nothing can open them once the tenant's key is gone.
        match self.tenants.load_uncached(tenant.clone()).await {
            Ok(Some(snapshot)) => self.credentials.delete_all_of_tenant(&Arc::new(snapshot)).await?,
            Err(error) if error.retryable => return Err(error),
            // A tenant whose key is damaged can still be deleted.
            Ok(None) | Err(_) => {}
        }

        self.runs.delete_tenant(tenant).await?;
        self.calls.delete_tenant(tenant).await?;
        outbox::delete_tenant(&self.db, tenant).await?;
        usage::delete_tenant(&self.db, tenant).await?;
        audit::delete_tenant(&self.db, tenant).await?;
        self.tenants.finish_deletion(tenant).await
    }

    /// Erases an end user's keys, credentials, sessions, calls and runs, ends their tokens, and removes their id from
    /// the audit log and from usage.
    ///
    /// A user about whom nothing is stored is not an error, so an erasure that broke off can be repeated.
    ///
    /// # Errors
    /// The caller lacks the scope `manage`, or acts as another user.
    pub async fn delete_user(self: &Arc<Self>, caller: &Caller, user: &str) -> Result<()> {
        let user = caller.manageable_user(user)?;
        let tenant = caller.tenant.id.clone();
        let user_hash = sha256_hex(user.as_bytes());

        // One transaction cuts off the user's access.
        let mut revocations = self.credentials.revocations(&caller.tenant).await?;
        let mut tx = self.db.begin_for(&tenant).await?;
        revocations.delete_user(&mut tx, &user).await?;
        let mut changes = self.access.revoke_user(&mut tx, &tenant, &user).await?;
        caller.audit("user.erased", &user_hash).about("").write(&mut tx).await?;
        changes.push(Change::UserErased { tenant: tenant.clone(), user_hash });

        // The rest runs in a task, so that it is finished even if the caller leaves.
        let erasure = self.clone();
        let task = self.lifecycle.tasks.spawn(async move {
            erasure.cluster.changes.commit(tx, changes).await?;
            let (deleted, ()) = tokio::join!(erasure.delete_history(&tenant, &user), revocations.send());
            deleted
        });
        task.await.map_err(Error::internal)?
    }

    async fn delete_history(&self, tenant: &TenantId, user: &str) -> Result<()> {
        sleep(PROPAGATION_TIME).await;
        // A run counts the tokens of its last turn as it ends, which it cannot do once its row is gone.
        self.runs.stop_runs_of_user(tenant, user).await?;

        self.runs.delete_user(tenant, user).await?;
        self.calls.delete_user(tenant, user).await?;
        outbox::delete_user(&self.db, tenant, user).await?;
        self.catalogs.delete_user(tenant, user).await?;
        // The tenant's totals and its audit log stay complete.
        usage::anonymize_user(&self.db, tenant, user).await?;
        audit::anonymize_user(&self.db, tenant, user).await
    }
}
