//! Reads and writes the credential of one account.

use chrono::DateTime;
use serde::{Deserialize, Serialize};
use toolway_mcp::oauth::Grant;

use super::{
    Account, Credential, CredentialFailed, CredentialStored,
    store::{
        self,
        credentials::{COUNT_USERS_SERVERS, CredentialRow, SecretColumns},
    },
};
use crate::{
    access::Caller,
    base::{CredentialId, Result, Saved, Secret, json, sha256_hex},
    cluster::{Change, CredentialChange},
    limits::Quota,
    records::{
        audit::NewEntry,
        outbox::{Outbox, WebhookEvent},
    },
    settings::Secrets,
    store::Tx,
    vault::PayloadColumn,
};

/// The part of a credential that is sealed. Its serde form is stored, so it must not change.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum CredentialSecret {
    Token(Secret),
    Headers(Secrets),
    Variables(Secrets),
    Grant(Box<Grant>),
}

/// A credential that has been read and unsealed.
pub(super) struct StoredCredential {
    pub(super) id: CredentialId,
    pub(super) secret: CredentialSecret,
    /// The secret as it is sealed in the row. An update compares it, and so changes only the version that it has read.
    pub(super) version: Vec<u8>,
    /// Why the credential has stopped working, if it has.
    pub(super) failure: Option<String>,
    /// The scopes that the server has asked for since the login. The next login requests them.
    pub(super) wanted_scopes: Vec<String>,
    /// Whether a node is refreshing the grant.
    pub(super) is_leased: bool,
}

impl Account {
    pub(super) async fn read(&self) -> Result<Option<StoredCredential>> {
        let mut tx = self.begin().await?;
        let row = store::credentials::find(&mut tx, self.key()).await?;
        row.map(|row| self.open(&row)).transpose()
    }

    fn open(&self, row: &CredentialRow) -> Result<StoredCredential> {
        Ok(StoredCredential {
            id: row.id.clone(),
            secret: self.tenant.key.open_json(&self.key().sealing_context(), &row.secret)?,
            version: row.secret.clone(),
            failure: row.open_failure(&self.tenant.payload_key)?,
            wanted_scopes: row.wanted_scopes.clone(),
            is_leased: row.is_leased,
        })
    }

    pub(super) fn seal(&self, secret: &CredentialSecret) -> SecretColumns {
        let sealed = self.tenant.key.seal_json(&self.key().sealing_context(), secret);
        let CredentialSecret::Grant(grant) = secret else {
            return SecretColumns { secret: sealed, scopes: Vec::new(), expires_at: None, refreshable: false };
        };
        SecretColumns {
            secret: sealed,
            scopes: grant.scopes().to_vec(),
            expires_at: grant.expires_at().map(DateTime::from),
            refreshable: grant.is_refreshable(),
        }
    }

    /// Stores a credential and commits `tx`. Sessions that use the old credential are retired, and whatever waits for a
    /// new one continues. Saving the same secret again changes nothing, unless the credential has failed.
    pub(super) async fn save(
        &self,
        mut tx: Tx,
        caller: &Caller,
        secret: &CredentialSecret,
    ) -> Result<Saved<Credential>> {
        let old = store::credentials::find(&mut tx, self.key()).await?;
        let created = old.is_none();
        if let Some(unchanged) = old.filter(|row| self.works_with(row, secret)) {
            let value = unchanged.into_shown(&self.tenant.payload_key)?;
            tx.commit().await?;
            return Ok(Saved { value, created: false });
        }

        // The quota counts servers. A server for which the user has a credential, even one set aside, counts already.
        let server = &self.server.name;
        if !self.is_tenants() && !store::credentials::any_for_server(&mut tx, server, &self.owner).await? {
            let limiter = &self.credentials.limiter;
            limiter.ensure_quota(&mut tx, caller, Quota::UsersCredentials, COUNT_USERS_SERVERS).await?;
        }

        let row = store::credentials::upsert(&mut tx, &self.tenant.id, server, self.key(), self.seal(secret)).await?;
        let value = row.into_shown(&self.tenant.payload_key)?;
        caller.audit("credential.stored", server).write(&mut tx).await?;
        self.commit_change(tx, Some(value.id.clone())).await?;

        self.credentials.events.publish(CredentialStored(self.tenant.id.clone())).await;
        Ok(Saved { value, created })
    }

    /// Whether the row holds this secret and has not failed.
    fn works_with(&self, row: &CredentialRow, secret: &CredentialSecret) -> bool {
        self.open(row).is_ok_and(|old| old.failure.is_none() && json::to_text(&old.secret) == json::to_text(secret))
    }

    /// Commits `tx`, and tells every node that the account now has the credential `id`, or none.
    pub(super) async fn commit_change(&self, tx: Tx, id: Option<CredentialId>) -> Result<()> {
        let change = CredentialChange {
            tenant: self.tenant.id.clone(),
            binding: self.server.binding.clone(),
            owner_hash: sha256_hex(&self.owner),
            id,
        };
        self.credentials.cluster.changes.commit(tx, [Change::Credential(change)]).await
    }

    /// Records that this version of the credential has been refused. The audit entry, the webhook and the log line are
    /// written once, however many nodes report it. `detail` must have been scrubbed.
    pub(super) async fn mark_failed(&self, id: &CredentialId, version: &[u8], detail: &str) -> Result<()> {
        let server = &self.server.name;
        let sealed = self.tenant.payload_key.seal(PayloadColumn::CREDENTIAL_FAILURE.of(id), detail.as_bytes());
        let mut tx = self.begin().await?;
        if !store::credentials::set_failure(&mut tx, self.key(), version, &sealed).await? {
            return Ok(());
        }

        NewEntry::by_gateway(&self.tenant.id, "credential.failed", server).about(&self.owner).write(&mut tx).await?;
        if let Some(outbox) = Outbox::of(&mut tx, WebhookEvent::CredentialFailed).await? {
            let user = (!self.is_tenants()).then(|| self.owner.clone());
            let failed = CredentialFailed { server: server.to_string(), user, detail: detail.to_owned() };
            outbox.queue(&mut tx, Some(&self.owner), &failed).await?;
        }
        tx.commit().await?;

        tracing::warn!(tenant = %self.tenant.name, %server, credential = %id, "a credential is marked as failed");
        Ok(())
    }
}
