//! The rows of credentials.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use sqlx::{Row, postgres::PgRow};
use toolway_mcp::oauth::Grant;

use super::{Account, Credential, Revocations};
use crate::{
    Error, Result, Saved, Secret,
    access::{self, Caller},
    actions, audit,
    cluster::Change,
    db::{self, Statement, Tx},
    names,
    servers::Secrets,
    tenants::TenantId,
    vault::PayloadColumn,
    webhooks::{CredentialFailed, Outbox, WebhookData, WebhookEvent},
};

/// What is sealed of a credential. Its serde form is a released format.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Material {
    Token(Secret),
    Headers(Secrets),
    Variables(Secrets),
    Grant(Box<Grant>),
}

pub(super) struct Stored {
    pub(super) id: String,
    pub(super) material: Material,
    /// As it is in the row. A write names it, and so changes only the version that it has read.
    pub(super) sealed: Vec<u8>,
    pub(super) failure: Option<String>,
    pub(super) wanted_scopes: Vec<String>,
    pub(super) is_leased: bool,
}

/// Tells every node that a credential is now the one with this id, or is gone.
#[derive(Serialize, Deserialize)]
pub(crate) struct Replacement {
    pub(crate) tenant: TenantId,
    pub(crate) binding: String,
    pub(crate) owner_hash: String,
    pub(crate) id: Option<String>,
}

/// Deletes the tenant's own credential, in favour of the one that its server's settings now have.
pub(crate) async fn supersede(tx: &mut Tx, caller: &Caller, server: &str, binding: &str) -> Result<()> {
    let delete = sqlx::query("DELETE FROM credentials WHERE binding = $1 AND end_user = ''").bind(binding);
    if delete.execute(&mut **tx).await?.rows_affected() == 0 {
        return Ok(());
    }
    audit::Change::by(caller, "credential.deleted", server).write(tx).await
}

/// Notes that an edit is about to set a server's credentials aside. The operator and a user cannot see them all.
pub(crate) async fn audit_loss(tx: &mut Tx, caller: &Caller, server: &str, binding: &str) -> Result<()> {
    let any = sqlx::query_scalar("SELECT EXISTS (SELECT FROM credentials WHERE binding = $1)").bind(binding);
    if caller.tenant.id.is_shared() || caller.user.is_some() || any.fetch_one(&mut **tx).await? {
        audit::Change::by(caller, "server.credentials_dropped", server).write(tx).await?;
    }
    Ok(())
}

/// What a credential's secret is sealed for.
pub(super) fn place<'a>(binding: &'a str, owner: &'a str) -> [&'a str; 3] {
    ["credential", binding, owner]
}

impl Account {
    /// A statement about this account's row, whose `$1` and `$2` are its binding and its owner.
    pub(super) fn query(&self, statement: &'static str) -> Statement<'_> {
        sqlx::query(statement).bind(&self.server.binding).bind(&self.owner)
    }

    /// Binds the next four: `secret`, `scopes`, `expires_at` and `refreshable`.
    fn with_material<'a>(&self, statement: Statement<'a>, material: &Material) -> Statement<'a> {
        let grant = if let Material::Grant(grant) = material { Some(grant) } else { None };
        statement
            .bind(self.tenant.key.seal_json(&self.place(), material))
            .bind(grant.map(|grant| grant.scopes().to_vec()).unwrap_or_default())
            .bind(grant.and_then(|grant| grant.expires_at()).map(DateTime::<Utc>::from))
            .bind(grant.is_some_and(|grant| grant.is_refreshable()))
    }

    fn place(&self) -> [&str; 3] {
        place(&self.server.binding, &self.owner)
    }

    pub(super) async fn begin(&self) -> Result<Tx> {
        self.gateway.db.begin_for(&self.tenant.id).await
    }

    pub(super) async fn row(&self, tx: &mut Tx) -> Result<Option<PgRow>> {
        let query = self.query(
            "SELECT *, coalesce(lease_until > clock_timestamp(), false) AS is_leased FROM credentials
             WHERE binding = $1 AND end_user = $2",
        );
        Ok(query.fetch_optional(&mut **tx).await?)
    }

    fn open(&self, row: &PgRow) -> Result<Stored> {
        Ok(Stored {
            id: row.try_get("id")?,
            material: self.tenant.key.open_json(&self.place(), row.try_get("secret")?)?,
            sealed: row.try_get("secret")?,
            failure: self.tenant.payload_key.text(row, PayloadColumn::CREDENTIAL_FAILURE.of(row.try_get("id")?))?,
            wanted_scopes: row.try_get("wanted_scopes")?,
            is_leased: row.try_get("is_leased")?,
        })
    }

    pub(super) async fn read(&self) -> Result<Option<Stored>> {
        self.row(&mut self.begin().await?).await?.map(|row| self.open(&row)).transpose()
    }

    /// Stores a credential in `tx` and commits. Sessions with another are retired, and runs that wait for it go on.
    pub(super) async fn store(&self, mut tx: Tx, caller: &Caller, material: &Material) -> Result<Saved<Credential>> {
        let old = self.row(&mut tx).await?;
        let is_same = |old: Stored| old.failure.is_none() && db::json(&old.material) == db::json(material);
        if let Some(unchanged) = old.as_ref().filter(|row| self.open(row).is_ok_and(is_same)) {
            let value = Credential::read(&self.tenant.payload_key, unchanged)?;
            return tx.commit().await.map(|()| Saved { value, created: false });
        }
        // A credential that is set aside has the user's place at this server already.
        let has_place = sqlx::query_scalar::<_, bool>(
            "SELECT EXISTS (SELECT FROM credentials WHERE server = $1 AND end_user = $2)",
        );
        if !self.owner.is_empty() && !has_place.bind(&*self.server.name).bind(&self.owner).fetch_one(&mut *tx).await? {
            self.gateway.admit_credential(&mut tx, caller).await?;
        }
        let upsert = self.query(
            "INSERT INTO credentials (binding, end_user, secret, scopes, expires_at, refreshable, tenant_id, id, server,
                                      connected_at)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, clock_timestamp())
             ON CONFLICT (binding, tenant_id, end_user) DO UPDATE SET secret = $3, scopes = $4, expires_at = $5,
                 refreshable = $6, id = $8, failure = NULL, wanted_scopes = '{}', lease_until = NULL,
                 connected_at = excluded.connected_at, updated_at = now()
             RETURNING *",
        );
        let upsert = self.with_material(upsert, material).bind(&*self.tenant.id).bind(names::new_id("cred"));
        let row = upsert.bind(&*self.server.name).fetch_one(&mut *tx).await?;
        let value = Credential::read(&self.tenant.payload_key, &row)?;
        self.commit(tx, caller, "credential.stored", Some(value.id.clone())).await?;
        // If this fails, the next sweep does it.
        let _ = actions::settle_logins(&self.gateway, Some(&self.tenant.id)).await;
        Ok(Saved { value, created: old.is_none() })
    }

    /// Those that are set aside go too, or undoing an edit would connect a user who has disconnected.
    pub(super) async fn delete(&self, caller: &Caller) -> Result<()> {
        let (name, shared) = (&self.server.name, self.gateway.shared_snapshot().await?);
        let hidden = shared.servers.get(name).filter(|_| !self.server.is_shared).map(|server| &server.binding);
        let mut revocations = Revocations::new(&self.gateway, &self.tenant).await?;
        let mut tx = self.gateway.db.begin(caller).await?;
        let delete = sqlx::query(
            "DELETE FROM credentials WHERE server = $1 AND end_user = $2 AND binding IS DISTINCT FROM $3 RETURNING *",
        );
        if revocations.delete(&mut tx, delete.bind(&**name).bind(&self.owner).bind(hidden)).await? == 0 {
            return Err(Error::not_found("credential for the server", name));
        }
        self.commit(tx, caller, "credential.deleted", None).await?;
        revocations.send().await;
        Ok(())
    }

    /// For a refreshed grant that could not be stored. If that is because the credential was deleted, nobody else knows
    /// of these tokens.
    pub(super) async fn revoke_if_deleted(&self, grant: Grant) -> Result<()> {
        let mut revocations = Revocations::new(&self.gateway, &self.tenant).await?;
        let mut tx = self.begin().await?;
        if self.row(&mut tx).await?.is_none() {
            revocations.queue(&mut tx, vec![grant]).await?;
        }
        tx.commit().await
    }

    async fn commit(&self, mut tx: Tx, caller: &Caller, action: &str, id: Option<String>) -> Result<()> {
        audit::Change::by(caller, action, &self.server.name).write(&mut tx).await?;
        let (tenant, binding) = (self.tenant.id.clone(), self.server.binding.clone());
        let replacement = Replacement { tenant, binding, owner_hash: access::hash(&self.owner), id };
        self.gateway.commit_changes(tx, [Change::Credential(replacement)]).await
    }

    /// Puts a refreshed grant in place of the version `sealed`. `false` means that the row has changed meanwhile.
    pub(super) async fn replace(&self, sealed: &[u8], grant: &Grant) -> Result<bool> {
        let update = self.query(
            "UPDATE credentials SET secret = $3, scopes = $4, expires_at = $5, refreshable = $6, failure = NULL,
                 lease_until = NULL, updated_at = now()
             WHERE binding = $1 AND end_user = $2 AND secret = $7",
        );
        self.update(self.with_material(update, &Material::Grant(Box::new(grant.clone()))).bind(sealed)).await
    }

    /// Commits one statement, and says whether it found its row.
    pub(super) async fn update(&self, statement: Statement<'_>) -> Result<bool> {
        let mut tx = self.begin().await?;
        let is_found = statement.execute(&mut *tx).await?.rows_affected() > 0;
        tx.commit().await.map(|()| is_found)
    }

    /// Records that the version `sealed` of the credential `id` has been refused, and tells of that once.
    pub(super) async fn mark_failed(&self, id: &str, sealed: &[u8], detail: &str) -> Result<()> {
        let (mut tx, server) = (self.begin().await?, &self.server.name);
        let update = self.query(
            "UPDATE credentials SET failure = $4, lease_until = NULL, updated_at = now()
             WHERE binding = $1 AND end_user = $2 AND secret = $3 AND failure IS NULL",
        );
        let failure = self.tenant.payload_key.seal(PayloadColumn::CREDENTIAL_FAILURE.of(id), detail.as_bytes());
        if update.bind(sealed).bind(failure).execute(&mut *tx).await?.rows_affected() == 0 {
            return Ok(());
        }
        audit::Change::by_gateway(&self.tenant.id, "credential.failed", server)
            .about(&self.owner)
            .write(&mut tx)
            .await?;
        if let Some(outbox) = Outbox::of(&mut tx, WebhookEvent::CredentialFailed).await? {
            let user = Some(self.owner.clone()).filter(|user| !user.is_empty());
            let failed = CredentialFailed { server: server.to_string(), user, detail: detail.to_owned() };
            outbox.queue(&mut tx, Some(&self.owner), WebhookData::Credential(failed)).await?;
        }
        tx.commit().await
    }
}
