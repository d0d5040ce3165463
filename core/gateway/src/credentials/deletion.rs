//! Deletes credentials and logins. The transaction that deletes a grant also queues its revocation.

use std::{sync::Arc, time::Duration};

use tokio::time::timeout;
use toolway_mcp::oauth::Grant;

use super::{
    Account, Credentials,
    revocation::QueuedGrant,
    store::{
        self, AccountKey,
        credentials::{CredentialRow, Selection},
        logins::LoginRow,
    },
    stored::CredentialSecret,
};
use crate::{
    access::Caller,
    base::{BindingId, Error, Result, RevocationId},
    store::Tx,
    tenants::TenantSnapshot,
};

/// How long a deletion waits for its revocations to be sent. After that, they continue in the background.
const SEND_TIMEOUT: Duration = Duration::from_secs(3);

impl Credentials {
    /// Deletes the acting user's credential for a server, or the tenant's own if there is no user, and revokes its
    /// tokens.
    ///
    /// # Errors
    /// The caller lacks the scope, or there is no such server or credential.
    pub async fn delete(self: &Arc<Self>, caller: &Caller, server: &str) -> Result<()> {
        let account = self.callers_account(caller, server)?;
        let name = &account.server.name;

        // The owner's credentials that are set aside go too. Otherwise, undoing an edit of the server would reconnect a
        // user who has disconnected. Only the one for a shared server that this server hides is kept.
        let shared = self.tenants.shared_snapshot().await?;
        let hidden_server = if account.server.is_shared { None } else { shared.servers.get(name) };
        let except = hidden_server.map(|server| &server.binding);
        let selection = Selection::Account { server: name, owner: &account.owner, except };

        let mut revocations = self.revocations(&account.tenant).await?;
        let mut tx = self.db.begin(caller).await?;
        if revocations.delete_credentials(&mut tx, selection).await? == 0 {
            return Err(Error::not_found("credential for the server", name));
        }
        caller.audit("credential.deleted", name).write(&mut tx).await?;
        account.commit_change(tx, None).await?;

        revocations.send().await;
        Ok(())
    }

    /// Deletes all logins and credentials of a tenant. The workers send the revocations later.
    pub(crate) async fn delete_all_of_tenant(self: &Arc<Self>, tenant: &Arc<TenantSnapshot>) -> Result<()> {
        let mut revocations = self.revocations(tenant).await?;
        let mut tx = self.db.begin_for(&tenant.id).await?;
        let logins = store::logins::delete_all(&mut tx).await?;
        revocations.queue_parked_grants(&mut tx, &logins).await?;
        tx.commit().await?;

        revocations.delete_in_batches(Selection::Batch).await
    }

    /// Deletes the credentials under these bindings, in every tenant. The workers send the revocations later.
    pub(crate) async fn delete_under_bindings(self: &Arc<Self>, bindings: &[BindingId]) -> Result<()> {
        for id in store::credentials::tenants_using(&self.db, bindings).await? {
            if let Some(tenant) = self.tenants.snapshot_by_id(&id).await? {
                self.revocations(&tenant).await?.delete_in_batches(Selection::BatchUnder(bindings)).await?;
            }
        }
        Ok(())
    }

    /// Prepares to delete credentials of this tenant. It may need a connection, so call it before the transaction
    /// begins.
    pub(crate) async fn revocations(self: &Arc<Self>, tenant: &Arc<TenantSnapshot>) -> Result<Revocations> {
        let shared = self.tenants.shared_snapshot().await?;
        Ok(Revocations { credentials: self.clone(), tenant: tenant.clone(), shared, has_queued: false })
    }
}

impl Account {
    /// Handles a refreshed grant that could not be stored. If the credential was deleted during the refresh, that
    /// deletion did not know of the new tokens, so they are revoked here.
    pub(super) async fn revoke_if_deleted(&self, grant: Grant) -> Result<()> {
        let mut revocations = self.credentials.revocations(&self.tenant).await?;
        let mut tx = self.begin().await?;
        if store::credentials::find(&mut tx, self.key()).await?.is_none() {
            revocations.queue(&mut tx, vec![grant]).await?;
        }
        tx.commit().await
    }
}

/// Deletes credentials of one tenant, and queues the revocation of their grants.
pub(crate) struct Revocations {
    credentials: Arc<Credentials>,
    tenant: Arc<TenantSnapshot>,
    /// Its key seals the queued grants, which can outlast the tenant's key.
    shared: Arc<TenantSnapshot>,
    has_queued: bool,
}

impl Revocations {
    /// Deletes all logins and credentials of an end user.
    pub(crate) async fn delete_user(&mut self, tx: &mut Tx, user: &str) -> Result<()> {
        let logins = store::logins::delete_of_user(tx, user).await?;
        self.queue_parked_grants(tx, &logins).await?;
        self.delete_credentials(tx, Selection::User(user)).await?;
        Ok(())
    }

    /// Makes the first attempt at the queued revocations, and waits briefly for it. Call it after the commit.
    pub(crate) async fn send(self) {
        if self.has_queued {
            let sending = tokio::spawn(async move { self.credentials.revoke_due().await });
            let _ = timeout(SEND_TIMEOUT, sending).await;
        }
    }

    /// Returns how many credentials it has deleted.
    async fn delete_credentials(&mut self, tx: &mut Tx, selection: Selection<'_>) -> Result<usize> {
        let rows = store::credentials::delete(tx, selection).await?;
        let grants = rows.iter().filter_map(|row| self.grant_to_revoke(row)).collect();
        self.queue(tx, grants).await?;
        Ok(rows.len())
    }

    /// Deletes one batch in each transaction, until nothing is left.
    async fn delete_in_batches(&mut self, batch: Selection<'_>) -> Result<()> {
        loop {
            let mut tx = self.credentials.db.begin_for(&self.tenant.id).await?;
            if self.delete_credentials(&mut tx, batch).await? == 0 {
                return Ok(());
            }
            tx.commit().await?;
        }
    }

    /// Returns `None` if the row holds no grant or cannot be read. An unreadable credential can still be deleted.
    fn grant_to_revoke(&self, row: &CredentialRow) -> Option<Grant> {
        let context = AccountKey { binding: &row.binding, owner: &row.end_user }.sealing_context();
        let Ok(CredentialSecret::Grant(mut grant)) = self.tenant.key.open_json(&context, &row.secret) else {
            return None;
        };

        // The client's secret may have been changed in the settings since the login.
        let server = self.tenant.servers.get(row.server.as_str()).filter(|server| server.binding == row.binding);
        if let Some(secret) = server.and_then(|server| server.settings.auth.as_ref()?.client_secret.as_ref()) {
            grant.client_mut().secret = Some(secret.expose().to_owned());
        }
        Some(*grant)
    }

    async fn queue_parked_grants(&mut self, tx: &mut Tx, logins: &[LoginRow]) -> Result<()> {
        let grants = logins.iter().filter_map(|login| login.parked_grant(&self.tenant)).collect();
        self.queue(tx, grants).await
    }

    async fn queue(&mut self, tx: &mut Tx, grants: Vec<Grant>) -> Result<()> {
        if grants.is_empty() {
            return Ok(());
        }
        let mut ids = Vec::new();
        let mut secrets = Vec::new();
        for grant in grants {
            let id = RevocationId::generate();
            let queued = QueuedGrant { grant, egress_allow: self.tenant.settings.egress_allow.clone() };
            secrets.push(self.shared.key.seal_json(&QueuedGrant::sealing_context(&id), &queued));
            ids.push(id);
        }

        store::revocations::insert(tx, &ids, &secrets).await?;
        self.has_queued = true;
        Ok(())
    }
}
