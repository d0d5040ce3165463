//! Turns a request's headers into a [`Caller`].

use std::sync::Arc;

use chrono::Utc;

use super::{
    Access, Caller, Viewer,
    keys::{KnownKey, SECRET_PREFIX},
    refused,
};
use crate::{
    base::{Attributes, Error, Result, TenantId, check_label, sha256_hex},
    tenants::{Operator, TenantSnapshot},
};

/// The headers in which a request says who is asking.
#[derive(Clone, Copy, Default)]
#[non_exhaustive]
pub struct AuthHeaders<'a> {
    /// The bearer token: the operator's token, a tenant's key or a JWT.
    pub token: &'a str,
    /// `Toolway-Tenant`: the tenant to act for.
    pub tenant: Option<&'a str>,
    /// `Toolway-User`: the end user to act as.
    pub user: Option<&'a str>,
    /// `Toolway-Session`: the conversation whose sessions to use.
    pub session: Option<&'a str>,
    /// `Toolway-Attributes`: more attributes of the caller, as a JSON object.
    pub attributes: Option<&'a str>,
}

impl Access {
    /// Finds out who is asking, and counts the request against their rate limit.
    ///
    /// # Errors
    /// The token is not valid, may not act for that tenant or user, or is over `requests_per_second`.
    pub async fn authenticate(&self, headers: AuthHeaders<'_>) -> Result<Caller> {
        self.cluster.changes.ensure_current()?;
        let hash = sha256_hex(headers.token);
        let mut caller = if hash == self.operator_token_hash {
            self.operator_for(headers.tenant).await?
        } else {
            self.caller_of(headers.token, &hash).await?
        };
        caller.apply_headers(headers)?;
        if let Some(key) = &caller.key {
            self.key_uses.note(key);
        }
        self.limiter.check_rate(&caller)?;
        Ok(caller)
    }

    /// Checks that the operator is asking.
    ///
    /// # Errors
    /// The token is not valid, or is a tenant's.
    pub async fn authenticate_operator(&self, token: &str) -> Result<Operator> {
        let hash = sha256_hex(token);
        if hash == self.operator_token_hash {
            return Ok(Operator);
        }
        // A token that is not valid at all gets `unauthenticated`, not `forbidden`.
        self.caller_of(token, &hash).await?;
        Err(Error::forbidden("this needs the operator's token"))
    }

    /// Like [`Access::authenticate`], except that an operator who names no tenant and no user sees all tenants.
    ///
    /// # Errors
    /// Those of [`Access::authenticate`].
    pub async fn authenticate_viewer(&self, headers: AuthHeaders<'_>) -> Result<Viewer> {
        if headers.tenant.is_none() && headers.user.is_none() && sha256_hex(headers.token) == self.operator_token_hash {
            return Ok(Viewer(None));
        }
        Ok(Viewer(Some(self.authenticate(headers).await?)))
    }

    /// The caller as which the operator manages the servers, providers and webhooks that all tenants share.
    ///
    /// # Errors
    /// The database cannot be reached.
    pub async fn shared_caller(&self, _: &Operator) -> Result<Caller> {
        self.tenants.shared_snapshot().await.map(Caller::operator)
    }

    /// The operator, acting for the named tenant or else for the default one.
    async fn operator_for(&self, tenant: Option<&str>) -> Result<Caller> {
        let Some(name) = tenant.or(self.config.default_tenant.as_deref()) else {
            return Err(Error::invalid("the operator's token needs a `Toolway-Tenant` header here"));
        };
        let tenant = self.tenants.snapshot(name).await?.filter(|tenant| !tenant.id.is_shared());
        tenant.map(Caller::operator).ok_or_else(|| Error::not_found("tenant", name))
    }

    /// The caller of a tenant's key or of a JWT. `hash` is the hash of `token`.
    async fn caller_of(&self, token: &str, hash: &str) -> Result<Caller> {
        if !token.starts_with(SECRET_PREFIX) {
            return self.caller_of_jwt(token, hash).await;
        }
        let key = self.valid_key(hash).await?;
        key.ensure_secret_works()?;
        let tenant = self.active_tenant(&key.tenant, &key.tenant_id).await?;
        Ok(Caller { user: key.user.clone(), key: Some(key), ..Caller::operator(tenant) })
    }

    /// The key that has or once had the secret with this hash, unless it has expired or been deleted.
    pub(super) async fn valid_key(&self, hash: &str) -> Result<Arc<KnownKey>> {
        let key = self.keys.get(hash, || self.lookups.key(hash)).await?;
        let key = key.ok_or_else(|| refused("there is no such key"))?;
        if key.expires_at.is_some_and(|end| end <= Utc::now()) {
            return Err(refused("its key has expired"));
        }
        Ok(key)
    }

    /// The tenant of a key or token, unless it has been deleted or disabled.
    pub(super) async fn active_tenant(&self, name: &str, id: &TenantId) -> Result<Arc<TenantSnapshot>> {
        // A tenant that has been deleted and created again has the same name, but another id.
        let tenant = self.tenants.snapshot(name).await?.filter(|tenant| tenant.id == *id);
        let tenant = tenant.ok_or_else(|| refused("its tenant has been deleted"))?;
        if tenant.settings.disabled {
            return Err(Error::forbidden("the operator has disabled this tenant"));
        }
        Ok(tenant)
    }
}

impl Caller {
    /// Takes the end user, attributes and conversation from the headers. They must not contradict the key or token.
    fn apply_headers(&mut self, headers: AuthHeaders<'_>) -> Result<()> {
        if headers.tenant.is_some_and(|named| named != self.tenant()) {
            return Err(Error::forbidden("only the operator may name another tenant"));
        }
        if let Some(text) = headers.attributes {
            if self.token.is_some() || self.user.is_some() {
                return Err(Error::forbidden(
                    "only a key that is not bound to a user may send `Toolway-Attributes`; a token has its own",
                ));
            }
            self.sent_attributes = Attributes::from_header(text)?;
            self.attributes().extended_by(&self.sent_attributes)?;
        }

        if let Some(named) = headers.user {
            let named = check_label("Toolway-User", named)?;
            if self.user.as_ref().is_some_and(|bound| *bound != named) {
                return Err(Error::forbidden(
                    "this key or token is bound to a user, and cannot name another in `Toolway-User`",
                ));
            }
            self.user = Some(named);
        }
        self.conversation = headers.session.map(|name| check_label("Toolway-Session", name)).transpose()?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::Tenant;

    fn accepts(bound_user: Option<&str>, headers: AuthHeaders) -> bool {
        let caller = Caller::for_test(TenantSnapshot::for_test(Tenant::default()));
        Caller { user: bound_user.map(Arc::from), ..caller }.apply_headers(headers).is_ok()
    }

    #[test]
    fn a_caller_can_name_only_its_own_tenant() {
        let names = |tenant| accepts(None, AuthHeaders { tenant: Some(tenant), ..AuthHeaders::default() });
        assert_eq!(["acme", "globex"].map(names), [true, false]);
    }

    #[test]
    fn a_caller_that_is_bound_to_a_user_cannot_name_another() {
        let names_bob = |bound| accepts(bound, AuthHeaders { user: Some("bob"), ..AuthHeaders::default() });
        assert_eq!([None, Some("bob"), Some("ann")].map(names_bob), [true, true, false]);
    }
}
