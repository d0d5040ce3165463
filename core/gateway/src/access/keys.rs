//! A tenant's API keys. Only the hash of a key's secret is stored.

use std::sync::{Arc, atomic::AtomicBool};

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    Access, Caller, Revocation, refused,
    rights::{Grant, RequestedRights, Rights},
    store::{self, KeyRow, NewKeyRow},
};
use crate::{
    base::{
        Attributes, Code, Error, KeyId, Name, Page, Paging, Patterns, Result, Secret, TenantId, ToolPatterns,
        check_label, new_secret, sha256_hex,
    },
    cluster::Change,
    settings::Scope,
};

/// What every key's secret begins with. That tells it from a JWT.
pub(super) const SECRET_PREFIX: &str = "tw_";
const MAX_KEYS: i64 = 100_000;

/// A key to create. It never has more rights than the key or token that creates it.
#[derive(Debug, Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct NewKey {
    /// A label that helps people recognize the key.
    pub name: Option<String>,
    /// The key's scopes. By default it has those of its creator, or only `call` and `run` if it is bound to a user.
    pub scopes: Option<Vec<Scope>>,
    /// The only tools that the key may use. A server's resources and prompts need `server.*`.
    pub allowed_tools: Option<ToolPatterns>,
    /// The only models that the key may use, as `provider/model`.
    pub allowed_models: Option<Patterns>,
    /// The only agents that the key may start. It can then start no other run, and has only `run` by default.
    pub allowed_agents: Option<Patterns>,
    /// Facts about the key's holder. It has its creator's attributes too, and cannot change those.
    pub attributes: Option<Attributes>,
    /// The end user to bind the key to.
    pub user: Option<String>,
    /// When the key stops working.
    pub expires_at: Option<DateTime<Utc>>,
}

/// A tenant's API key.
#[derive(Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct Key {
    /// The key's id.
    #[schema(value_type = String)]
    pub id: KeyId,
    /// The bearer token. It is shown only once, when the key is created or rotated.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub secret: Option<Secret>,
    /// The key's label.
    pub name: Option<String>,
    /// The key's scopes.
    #[schema(value_type = Vec<String>)]
    pub scopes: Vec<Scope>,
    /// The tools that the key may use. If the key has no patterns of its own, these are its creator's. The creator's
    /// patterns limit the key in either case.
    pub allowed_tools: Option<ToolPatterns>,
    /// The models that the key may use. If the key has no patterns of its own, these are its creator's. The creator's
    /// patterns limit the key in either case.
    pub allowed_models: Option<Patterns>,
    /// The agents that the key may start, likewise.
    pub allowed_agents: Option<Patterns>,
    /// Facts about the key's holder.
    pub attributes: Attributes,
    /// The end user that the key is bound to.
    pub user: Option<String>,
    /// When the key stops working.
    pub expires_at: Option<DateTime<Utc>>,
    /// When the key, or a token that it has minted, was last used. It can be 10 seconds behind.
    pub last_used_at: Option<DateTime<Utc>>,
    /// When the key was created.
    pub created_at: DateTime<Utc>,
}

impl From<KeyRow> for Key {
    fn from(row: KeyRow) -> Self {
        let mut rights = row.rights.0;
        Self {
            id: row.id,
            secret: None,
            name: row.name,
            scopes: rights.scopes,
            allowed_tools: rights.tools.pop(),
            allowed_models: rights.models.pop(),
            allowed_agents: rights.agents.pop(),
            attributes: rights.attributes,
            last_used_at: row.last_used_at,
            user: row.end_user.into_string(),
            expires_at: row.expires_at,
            created_at: row.created_at,
        }
    }
}

/// A key as authentication needs it, found by one of its secrets.
pub(super) struct KnownKey {
    pub(super) id: KeyId,
    pub(super) secret_hash: String,
    /// Set if a rotation has replaced this secret: when it stops working.
    pub(super) secret_expires_at: Option<DateTime<Utc>>,
    pub(super) tenant: Name,
    pub(super) tenant_id: TenantId,
    pub(super) user: Option<Arc<str>>,
    pub(super) rights: Rights,
    pub(super) expires_at: Option<DateTime<Utc>>,
    /// Whether a use of the key is waiting to be written.
    pub(super) is_use_noted: AtomicBool,
    /// An estimate of the memory that this takes.
    pub(super) bytes: usize,
}

impl KnownKey {
    pub(super) fn ensure_secret_works(&self) -> Result<()> {
        match self.secret_expires_at {
            Some(end) if end <= Utc::now() => Err(refused("its key has been rotated")),
            _ => Ok(()),
        }
    }
}

/// When a new key expires. It inherits its creator's expiry, and cannot have a later one.
pub(super) fn expiry(
    requested: Option<DateTime<Utc>>,
    creators: Option<DateTime<Utc>>,
) -> Result<Option<DateTime<Utc>>> {
    match (requested, creators) {
        (Some(end), _) if end <= Utc::now() => Err(Error::invalid("`expires_at` is in the past")),
        (Some(end), Some(creators)) if end > creators => Err(Error::forbidden("a key cannot outlive its maker")),
        _ => Ok(requested.or(creators)),
    }
}

impl Access {
    /// Creates a key.
    ///
    /// # Errors
    /// The caller lacks `manage`, or asks for more rights than it has.
    pub async fn create_key(&self, caller: &Caller, new: NewKey) -> Result<Key> {
        caller.require(Scope::Manage)?;
        if let Some(name) = &new.name {
            check_label("`name`", name)?;
        }
        let expires_at = expiry(new.expires_at, caller.expires_at())?;
        let requested = RequestedRights {
            user: new.user,
            scopes: new.scopes,
            tools: new.allowed_tools,
            models: new.allowed_models,
            agents: new.allowed_agents,
            attributes: new.attributes.unwrap_or_default(),
        };
        let Grant { user, rights } = caller.grant(requested, caller.key.as_ref().map(|key| &key.rights))?;

        let user = user.as_deref().unwrap_or_default();
        let secret = new_secret(SECRET_PREFIX);
        let row = NewKeyRow {
            tenant: &caller.tenant.id,
            id: KeyId::generate(),
            user,
            secret_hash: sha256_hex(&secret),
            name: new.name,
            rights,
            expires_at,
        };

        let mut tx = self.db.begin(caller).await?;
        let Some(row) = store::insert_key(&mut tx, row, MAX_KEYS).await? else {
            return Err(Error::new(Code::QuotaExceeded, format!("a tenant may have {MAX_KEYS} keys; delete some")));
        };
        caller.audit("key.created", &row.id).about(user).write(&mut tx).await?;
        tx.commit().await?;
        Ok(Key { secret: Some(secret.into()), ..row.into() })
    }

    /// Lists keys, the newest first.
    ///
    /// # Errors
    /// The caller lacks `manage`.
    pub async fn list_keys(&self, caller: &Caller, user: Option<&str>, paging: &Paging) -> Result<Page<Key>> {
        caller.require(Scope::Manage)?;
        let limit = paging.fetch()?;
        // If this fails, the list shows earlier times of use.
        let _ = self.write_key_uses().await;
        let mut tx = self.db.begin_list(caller, &caller.memory()).await?;
        let rows = store::list_keys(&mut tx, user, paging.id_cursor(KeyId::PREFIX)?, limit).await?;
        paging.page(rows.into_iter().map(Key::from), |key| key.id.to_string())
    }

    /// Deletes a key. The tokens that it has minted stop working, its streams end, and the work that it has started
    /// stops at its next step.
    ///
    /// # Errors
    /// The caller lacks `manage`, or there is no such key.
    pub async fn delete_key(&self, caller: &Caller, id: &KeyId) -> Result<()> {
        caller.require(Scope::Manage)?;
        let mut tx = self.db.begin(caller).await?;
        // The lock waits for a concurrent rotation, whose new secret has to be dropped from the caches too.
        let user = store::lock_key_owner(&mut tx, id).await?.ok_or_else(|| Error::not_found("key", id))?;
        let hashes = store::delete_keys(&mut tx, std::slice::from_ref(id)).await?;
        caller.audit("key.deleted", id).about(&user).write(&mut tx).await?;
        self.cluster.changes.commit(tx, hashes.into_iter().map(Change::Key)).await?;

        self.events.publish(Revocation::Key(caller.tenant.id.clone(), id.clone())).await;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use chrono::TimeDelta;

    use super::*;

    fn in_days(days: i64) -> DateTime<Utc> {
        Utc::now() + TimeDelta::days(days)
    }

    #[test]
    fn a_new_key_inherits_its_creators_expiry() {
        let creators = Some(in_days(1));
        assert_eq!(expiry(None, creators).unwrap(), creators);
    }

    #[test]
    fn a_new_key_cannot_outlive_its_creator() {
        assert_eq!(expiry(Some(in_days(2)), Some(in_days(1))).unwrap_err().code, Code::Forbidden);
    }

    #[test]
    fn an_expiry_in_the_past_is_refused() {
        assert_eq!(expiry(Some(in_days(-1)), None).unwrap_err().code, Code::InvalidRequest);
    }
}
