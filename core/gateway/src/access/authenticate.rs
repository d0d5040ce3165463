use std::sync::Arc;

use chrono::Utc;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{Caller, KnownKey, Operator, keys};
use crate::{Code, Error, Gateway, Name, Result, names, tenants::TenantId};

/// What a request says about who is asking.
#[derive(Clone, Copy, Default)]
#[non_exhaustive]
pub struct Credentials<'a> {
    /// The operator's token or a tenant's key.
    pub token: &'a str,
    /// The tenant to act for.
    pub tenant: Option<&'a str>,
    /// The end user to act as.
    pub user: Option<&'a str>,
    /// The conversation whose sessions to use.
    pub session: Option<&'a str>,
}

/// A caller, as work that outlives its request keeps it. It holds no rights: those are looked up again.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct StoredCaller {
    tenant: Name,
    tenant_id: TenantId,
    key_hash: Option<String>,
    user: Option<Arc<str>>,
    conversation: Option<Arc<str>>,
}

impl Caller {
    pub(crate) fn stored(&self) -> StoredCaller {
        StoredCaller {
            tenant: self.tenant.name.clone(),
            tenant_id: self.tenant.id.clone(),
            key_hash: self.key.as_ref().map(|key| key.hash.clone()),
            user: self.user.clone(),
            conversation: self.conversation.clone(),
        }
    }
}

/// Tokens are compared by their hashes, so the time that a comparison takes says nothing about them.
pub(crate) fn hash(token: &str) -> String {
    names::hex_digits(&Sha256::digest(token)).collect()
}

fn unauthenticated(detail: &str) -> Error {
    Error::new(Code::Unauthenticated, detail)
}

fn unknown_token() -> Error {
    unauthenticated("the bearer token is not a key, or its key has been deleted")
}

impl Gateway {
    /// Finds out who is asking.
    ///
    /// # Errors
    /// The token is not valid, or may not act for that tenant or user.
    pub async fn authenticate(&self, credentials: Credentials<'_>) -> Result<Caller> {
        self.changes.ensure_current()?;
        let key = self.identify(credentials.token).await?;
        let mut user = credentials.user.map(|user| names::label("Toolway-User", user)).transpose()?;
        let conversation = credentials.session.map(|tag| names::label("Toolway-Session", tag)).transpose()?;
        let Some(key) = key else {
            let name = credentials.tenant.or(self.config.default_tenant.as_deref());
            let name =
                name.ok_or_else(|| Error::invalid("the operator's token needs a `Toolway-Tenant` header here"))?;
            let tenant = self.snapshot(name).await?.ok_or_else(|| Error::not_found("tenant", name))?;
            return Ok(Caller { tenant, user, conversation, key: None });
        };
        if credentials.tenant.is_some_and(|named| *named != *key.tenant) {
            return Err(Error::forbidden("only the operator may name another tenant in `Toolway-Tenant`"));
        }
        if key.user.is_some() {
            if user.is_some() && user != key.user {
                return Err(Error::forbidden("this key is bound to a user, and cannot name another in `Toolway-User`"));
            }
            user.clone_from(&key.user);
        }
        let tenant = self.active_tenant(&key.tenant, &key.tenant_id).await?;
        Ok(Caller { tenant, user, conversation, key: Some(key) })
    }

    /// Checks that the operator is asking.
    ///
    /// # Errors
    /// The token is not valid, or is a tenant's.
    pub async fn authenticate_operator(&self, token: &str) -> Result<Operator> {
        match self.identify(token).await? {
            None => Ok(Operator),
            Some(_) => Err(Error::forbidden("this needs the operator's token")),
        }
    }

    /// The caller of stored work, with the rights and servers that it has now.
    pub(crate) async fn restore(&self, stored: &StoredCaller) -> Result<Caller> {
        self.changes.ensure_current()?;
        let key = match &stored.key_hash {
            Some(hash) => Some(self.valid_key(hash).await?),
            None => None,
        };
        let tenant = self.active_tenant(&stored.tenant, &stored.tenant_id).await?;
        Ok(Caller { tenant, user: stored.user.clone(), conversation: stored.conversation.clone(), key })
    }

    /// `None` is the operator.
    async fn identify(&self, token: &str) -> Result<Option<Arc<KnownKey>>> {
        match hash(token) {
            hash if hash == self.admin_hash => Ok(None),
            hash if token.starts_with(keys::PREFIX) => self.valid_key(&hash).await.map(Some),
            _ => Err(unknown_token()),
        }
    }

    async fn valid_key(&self, hash: &str) -> Result<Arc<KnownKey>> {
        let key = self.keys.get(hash, || keys::find(&self.db, hash)).await?.ok_or_else(unknown_token)?;
        if key.expires_at.is_some_and(|end| end <= Utc::now()) {
            return Err(unauthenticated("the key has expired"));
        }
        Ok(key)
    }

    async fn active_tenant(&self, name: &str, id: &TenantId) -> Result<Arc<crate::tenants::Snapshot>> {
        // A tenant that was deleted and made again has another id.
        let tenant = self.snapshot(name).await?.filter(|tenant| tenant.id == *id).ok_or_else(unknown_token)?;
        if tenant.settings.disabled {
            return Err(Error::forbidden("the operator has disabled this tenant"));
        }
        Ok(tenant)
    }
}
