//! Fetches access tokens with OAuth's `client_credentials` flow, which needs no login.

use std::sync::Arc;

use toolway_mcp::oauth::Grant;

use super::{
    Account,
    client::merge_scopes,
    refresh::{TokenRefusal, has_passed},
};
use crate::{
    base::{Code, Error, Result},
    settings::Auth,
};

impl Account {
    /// Returns the grant that the tenant's sessions on this node share. It is replaced first if it is due, or if it is
    /// the one that the server has refused.
    pub(super) async fn client_credentials_grant(&self, auth: &Auth, refusal: Option<&TokenRefusal>) -> Result<Grant> {
        let grants = &self.credentials.client_grants;
        let key = (self.tenant.id.clone(), self.server.revision);
        let is_fresh =
            |grant: &Arc<Grant>| !refusal.is_some_and(|refusal| refusal.is_of(grant)) && !has_passed(grant.renew_at());
        let fetch = || self.fetch_client_grant(auth, grants.peek(&key), refusal);
        grants.get(&key, is_fresh, fetch).await.map(Arc::unwrap_or_clone)
    }

    /// The new grant has the scopes of the `old` one, and those that the server has asked for.
    async fn fetch_client_grant(
        &self,
        auth: &Auth,
        old: Option<Arc<Grant>>,
        refusal: Option<&TokenRefusal>,
    ) -> Result<Arc<Grant>> {
        let mut missing_scopes = Vec::new();
        if let Some(old) = &old
            && let Some(refusal) = refusal.filter(|refusal| refusal.is_of(old))
        {
            if refusal.challenge.lacks_scope {
                missing_scopes = refusal.missing_scopes(&self.server.name, old)?;
            } else if refusal.is_repeated {
                return Err(self.misconfigured("it refuses a new token too"));
            }
        }
        if auth.client_secret.is_none() {
            return Err(self.misconfigured("there is no `auth.client_secret`"));
        }

        let discovery = self.discover(auth).await?;
        let earlier_scopes = old.as_ref().map(|old| old.scopes_to_keep()).unwrap_or_default();
        let scopes = merge_scopes([&discovery.scopes[..], earlier_scopes, &missing_scopes]);
        let client = self.client(auth, &discovery).await?;
        let grant = discovery.client_credentials(&self.tenant.http, client, scopes).await;
        grant.map(Arc::new).map_err(|error| self.oauth_error(&error))
    }

    /// An `authorization_required` error that only a change to the server's settings can fix. No login would help.
    fn misconfigured(&self, reason: &str) -> Error {
        Error::new(Code::AuthorizationRequired, format!("server `{}`: {reason}; check its `auth`", self.server.name))
    }
}
