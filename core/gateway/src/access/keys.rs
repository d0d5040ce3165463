//! A tenant's keys. Only the hash of a secret is stored.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use sqlx::{Row, postgres::PgRow};
use utoipa::ToSchema;

use super::{Caller, Patterns, Rights, Scope, ToolPatterns, hash, rights::Wish};
use crate::{
    Code, Error, Gateway, Name, Page, Paging, Result, Secret,
    actions::{self, Revoked},
    audit,
    cluster::Change,
    db::{self, Columns, Db, Tx},
    names,
    tenants::TenantId,
};

pub(super) const PREFIX: &str = "tw_";
const MAX_KEYS: i64 = 100_000;

/// A key to make. It never has more than its maker.
#[derive(Debug, Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct NewKey {
    /// A label for people.
    pub name: Option<String>,
    /// By default its maker's; for a key bound to a user, only `call` and `run`.
    pub scopes: Option<Vec<Scope>>,
    /// The only tools that it may use. A server's resources and prompts need `server.*`.
    pub allowed_tools: Option<ToolPatterns>,
    /// The only models that it may use, as `provider/model`.
    pub allowed_models: Option<Patterns>,
    /// The end user to bind it to.
    pub user: Option<String>,
    /// When it stops working.
    pub expires_at: Option<DateTime<Utc>>,
}

/// A tenant's key.
#[derive(Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct Key {
    /// Its id.
    pub id: String,
    /// The bearer token. It is shown once, when the key is made or rotated.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub secret: Option<Secret>,
    /// Its label.
    pub name: Option<String>,
    /// Its scopes.
    #[schema(value_type = Vec<String>)]
    pub scopes: Vec<Scope>,
    /// Its own restriction on tools, or else its maker's. Both apply.
    pub allowed_tools: Option<ToolPatterns>,
    /// Its own restriction on models, or else its maker's. Both apply.
    pub allowed_models: Option<Patterns>,
    /// The end user that it is bound to.
    pub user: Option<String>,
    /// When it stops working.
    pub expires_at: Option<DateTime<Utc>>,
    /// When it was made.
    pub created_at: DateTime<Utc>,
}

impl Key {
    pub(super) fn read(row: &PgRow) -> Result<Self> {
        let mut rights: Rights = row.json("rights")?;
        Ok(Self {
            id: row.try_get("id")?,
            secret: None,
            name: row.try_get("name")?,
            scopes: rights.scopes,
            allowed_tools: rights.tools.pop(),
            allowed_models: rights.models.pop(),
            user: row.user()?,
            expires_at: row.try_get("expires_at")?,
            created_at: row.try_get("created_at")?,
        })
    }
}

/// A key under one of its secrets, as authentication needs it.
pub(crate) struct KnownKey {
    pub(super) id: Arc<str>,
    pub(super) hash: String,
    /// There for a secret that a rotation has replaced.
    pub(super) secret_expires_at: Option<DateTime<Utc>>,
    pub(super) tenant: Name,
    pub(super) tenant_id: TenantId,
    pub(super) user: Option<Arc<str>>,
    pub(super) rights: Rights,
    pub(super) expires_at: Option<DateTime<Utc>>,
    pub(crate) bytes: usize,
}

pub(super) async fn find(db: &Db, hash: &str) -> Result<Option<KnownKey>> {
    let query = sqlx::query(
        "SELECT id, tenant_id, tenants.name, end_user, rights, expires_at, secret_expires_at
         FROM (SELECT tenant_id, id, NULL AS secret_expires_at FROM keys WHERE hash = $1
               UNION ALL SELECT tenant_id, key_id, expires_at FROM old_secrets WHERE hash = $1) AS secret
         JOIN keys USING (tenant_id, id) JOIN tenants USING (tenant_id)",
    );
    let Some(row) = query.bind(hash).fetch_optional(&mut *db.begin_system().await?).await? else { return Ok(None) };
    Ok(Some(KnownKey {
        id: row.try_get::<&str, _>("id")?.into(),
        hash: hash.to_owned(),
        secret_expires_at: row.try_get("secret_expires_at")?,
        tenant: row.word("name")?,
        tenant_id: row.word("tenant_id")?,
        user: row.user()?.map(Arc::from),
        rights: row.json("rights")?,
        expires_at: row.try_get("expires_at")?,
        bytes: 512 + 2 * row.try_get::<&str, _>("rights")?.len(),
    }))
}

/// The hashes of a key's secrets that still work, the current one first.
pub(super) async fn working_hashes(db: &Db, tenant: &TenantId, id: &str) -> Result<Vec<String>> {
    let query = sqlx::query_scalar(
        "SELECT hash FROM keys WHERE id = $1 UNION ALL SELECT hash FROM old_secrets WHERE key_id = $1 AND expires_at > now()",
    );
    Ok(query.bind(id).fetch_all(&mut *db.begin_for(tenant).await?).await?)
}

/// Gives what nodes must drop from their caches: each secret that these deleted keys have had.
async fn delete_keys(tx: &mut Tx, ids: &[String]) -> Result<Vec<Change>> {
    let delete = sqlx::query_scalar(
        "WITH deleted AS (DELETE FROM keys WHERE id = ANY($1) RETURNING hash)
         SELECT hash FROM deleted UNION ALL SELECT hash FROM old_secrets WHERE key_id = ANY($1)",
    );
    Ok(delete.bind(ids).fetch_all(&mut **tx).await?.into_iter().map(Change::Key).collect())
}

pub(crate) async fn delete_keys_of_user(tx: &mut Tx, user: &str) -> Result<Vec<Change>> {
    let ids = sqlx::query_scalar("SELECT id FROM keys WHERE end_user = $1 FOR UPDATE").bind(user);
    let ids: Vec<String> = ids.fetch_all(&mut **tx).await?;
    delete_keys(tx, &ids).await
}

impl NewKey {
    fn expires_at(&self, maker: &Caller) -> Result<Option<DateTime<Utc>>> {
        match (self.expires_at, maker.expires_at()) {
            (Some(end), _) if end <= Utc::now() => Err(Error::invalid("`expires_at` is in the past")),
            (Some(end), Some(makers)) if end > makers => Err(Error::forbidden("a key cannot outlive its maker")),
            (end, makers) => Ok(end.or(makers)),
        }
    }
}

impl Gateway {
    /// Makes a key.
    ///
    /// # Errors
    /// The caller lacks `manage`, or asks for more than it has.
    pub async fn create_key(&self, caller: &Caller, key: NewKey) -> Result<Key> {
        caller.require(Scope::Manage)?;
        key.name.as_deref().map(|name| names::label("`name`", name)).transpose()?;
        let expires_at = key.expires_at(caller)?;
        let wish = Wish { user: key.user, scopes: key.scopes, tools: key.allowed_tools, models: key.allowed_models };
        let (user, rights) = caller.grant(wish, caller.key.as_ref().map(|maker| &maker.rights))?;
        let (id, secret, user) = (names::new_id("key"), names::new_secret(PREFIX), user.as_deref().unwrap_or_default());
        let insert = sqlx::query(
            "INSERT INTO keys (tenant_id, id, end_user, hash, name, rights, expires_at)
             SELECT $1, $2, $3, $4, $5, $6, $7 WHERE (SELECT count(*) FROM keys) < $8 RETURNING *",
        );
        let insert = insert.bind(&*caller.tenant.id).bind(&id).bind(user);
        let insert = insert.bind(hash(&secret)).bind(key.name).bind(db::json(&rights)).bind(expires_at).bind(MAX_KEYS);
        let mut tx = self.db.begin(caller).await?;
        let row = insert.fetch_optional(&mut *tx).await?.ok_or_else(|| {
            Error::new(Code::QuotaExceeded, format!("a tenant may have {MAX_KEYS} keys; delete some"))
        })?;
        audit::Change::by(caller, "key.created", &id).about(user).write(&mut tx).await?;
        tx.commit().await?;
        Ok(Key { secret: Some(secret.into()), ..Key::read(&row)? })
    }

    /// Lists keys, the newest first.
    ///
    /// # Errors
    /// The caller lacks `manage`.
    pub async fn list_keys(&self, caller: &Caller, user: Option<&str>, paging: &Paging) -> Result<Page<Key>> {
        caller.require(Scope::Manage)?;
        let query = sqlx::query(
            "SELECT * FROM keys WHERE ($1::text IS NULL OR id < $1) AND ($2::text IS NULL OR end_user = $2)
             ORDER BY id DESC LIMIT $3",
        );
        let query = query.bind(&paging.cursor).bind(user).bind(paging.fetch()?);
        let rows = query.fetch_all(&mut *self.db.begin(caller).await?).await?;
        paging.page(rows.iter().map(Key::read).collect::<Result<Vec<_>>>()?, |key| key.id.clone())
    }

    /// Deletes a key. Its tokens die with it, its streams end, and work that it started stops at its next step.
    ///
    /// # Errors
    /// The caller lacks `manage`, or there is no such key.
    pub async fn delete_key(self: &Arc<Self>, caller: &Caller, id: &str) -> Result<()> {
        caller.require(Scope::Manage)?;
        let mut tx = self.db.begin(caller).await?;
        // The lock waits for a rotation, whose new secret must be dropped from the caches too.
        let user = sqlx::query_scalar::<_, String>("SELECT end_user FROM keys WHERE id = $1 FOR UPDATE").bind(id);
        let user = user.fetch_optional(&mut *tx).await?.ok_or_else(|| Error::not_found("key", id))?;
        let changes = delete_keys(&mut tx, &[id.to_owned()]).await?;
        audit::Change::by(caller, "key.deleted", id).about(&user).write(&mut tx).await?;
        self.commit_changes(tx, changes).await?;
        actions::cancel_impossible_approvals(self, &caller.tenant.id, Revoked::Key(id)).await;
        Ok(())
    }
}
