//! Erases a tenant, or one of its end users.

use std::{sync::Arc, time::Duration};

use tokio::time::sleep;

use super::{SHARED, TenantId, lock};
use crate::{
    EditOptions, Error, Gateway, Result,
    access::{self, Caller, Operator},
    audit,
    cluster::Change,
    credentials::{self, Revocations},
};

/// Long enough for every node to hear of an erasure, and to stop logging that user's calls.
const SETTLING_TIME: Duration = Duration::from_millis(1500);
/// Each is repeated until it finds nothing. A conversation goes as a whole, since its runs refer to each other.
const USERS_ROWS: [&str; 6] = [
    "DELETE FROM runs WHERE conversation IN (SELECT conversation FROM runs WHERE end_user = $1 LIMIT 50)",
    "DELETE FROM calls WHERE id IN (SELECT id FROM calls WHERE end_user = $1 LIMIT 10000)",
    "DELETE FROM deliveries WHERE id IN (SELECT id FROM deliveries WHERE end_user = $1 LIMIT 10000)",
    "DELETE FROM seen_tools WHERE end_user = $1",
    // The tenant's totals and history stay whole.
    "UPDATE usage SET end_user = '(erased)', is_total = false WHERE end_user = $1 AND $1 <> '(erased)'",
    "UPDATE audit SET end_user = '(erased)'
     WHERE id IN (SELECT id FROM audit WHERE end_user = $1 AND $1 <> '(erased)' LIMIT 10000)",
];

impl Gateway {
    /// Erases a tenant and everything that it has stored, closes its sessions, and revokes its OAuth tokens.
    ///
    /// # Errors
    /// There is no such tenant.
    pub async fn delete_tenant(self: &Arc<Self>, _: &Operator, name: &str, options: &EditOptions) -> Result<()> {
        lock(&mut self.db.begin_system().await?, name, options)
            .await?
            .ok_or_else(|| Error::not_found("tenant", name))?;
        if options.dry_run {
            return Ok(());
        }
        // First, since nothing opens its tokens once its key has gone. One whose key is damaged can still be deleted.
        match self.snapshot(name).await {
            Ok(Some(tenant)) => credentials::delete_all(self, &tenant).await?,
            Err(error) if error.retryable => return Err(error),
            _ => {}
        }
        let mut tx = self.db.begin_system().await?;
        // The cascade takes as long as the tenant's call log is.
        sqlx::query("SET LOCAL statement_timeout = 0").execute(&mut *tx).await?;
        let delete = sqlx::query("DELETE FROM tenants WHERE name = $1 AND tenant_id <> $2").bind(name).bind(SHARED);
        if delete.execute(&mut *tx).await?.rows_affected() == 0 {
            return Err(Error::not_found("tenant", name));
        }
        audit::Change::by_operator(SHARED, "tenant.deleted", name).write(&mut tx).await?;
        self.commit_changes(tx, [Change::Tenant(name.parse()?)]).await
    }

    /// Erases an end user's keys, credentials, sessions, calls and runs, ends their tokens, and takes their id out of
    /// audit and usage.
    ///
    /// A user of whom nothing is stored is no error, so an erasure that broke off can be asked for again.
    ///
    /// # Errors
    /// The caller lacks `manage`, or acts as another user.
    pub async fn delete_user(self: &Arc<Self>, caller: &Caller, user: &str) -> Result<()> {
        let user = caller.manageable_user(user)?;
        let (tenant, user_hash) = (caller.tenant.id.clone(), access::hash(&user));
        let mut revocations = Revocations::new(self, &caller.tenant).await?;
        let mut tx = self.db.begin_for(&tenant).await?;
        let delete = sqlx::query("DELETE FROM logins WHERE end_user = $1 RETURNING *");
        revocations.delete_logins(&mut tx, delete.bind(&*user)).await?;
        let delete = sqlx::query("DELETE FROM credentials WHERE end_user = $1 RETURNING *");
        revocations.delete(&mut tx, delete.bind(&*user)).await?;
        let mut changes = access::delete_keys_of_user(&mut tx, &user).await?;
        changes.push(access::end_tokens(&mut tx, &tenant, &user).await?);
        audit::Change::by(caller, "user.erased", &user_hash).about("").write(&mut tx).await?;
        let (gateway, erased) = (self.clone(), Change::UserErased { tenant: tenant.clone(), user_hash });
        let erase = async move {
            gateway.commit_changes(tx, changes.into_iter().chain([erased])).await?;
            tokio::join!(gateway.erase_work(&tenant, &user), revocations.send()).0
        };
        self.tasks.spawn(erase).await.map_err(Error::internal)?
    }

    async fn erase_work(&self, tenant: &TenantId, user: &str) -> Result<()> {
        sleep(SETTLING_TIME).await;
        // A run counts the tokens of its last turn as it ends, which it cannot do once its row has gone.
        self.stop_runs_of(tenant, user).await?;
        for statement in USERS_ROWS {
            self.db.in_batches(Some(tenant), || sqlx::query(statement).persistent(false).bind(user)).await?;
        }
        Ok(())
    }
}
