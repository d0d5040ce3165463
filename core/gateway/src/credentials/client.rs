//! Finds a server's authorization server, and the OAuth client that Toolway acts as there.

use std::{collections::HashSet, sync::Arc};

use serde_json::Value;
use toolway_mcp::oauth::{self, Challenge, Discovery, Registration};
use url::Url;

use super::{Account, Credentials, store::oauth_clients};
use crate::{
    base::{Error, Result},
    settings::{Auth, endpoint},
    tenants::TenantSnapshot,
};

/// Joins lists of scopes, and keeps only the first occurrence of each scope.
pub(super) fn merge_scopes<'a>(lists: impl IntoIterator<Item = &'a [String]>) -> Vec<String> {
    let mut seen = HashSet::new();
    lists.into_iter().flatten().filter(|scope| seen.insert(*scope)).cloned().collect()
}

impl Credentials {
    /// The client ID metadata document. With it, an authorization server can accept Toolway without a registration.
    ///
    /// # Errors
    /// The gateway has no public URL.
    pub fn client_metadata(&self) -> Result<Value> {
        Ok(oauth::client_metadata(&self.client_metadata_url()?, &self.redirect_uri()?))
    }

    fn client_metadata_url(&self) -> Result<Url> {
        match &self.config.client_metadata_url {
            Some(url) => Ok(url.clone()),
            None => self.config.public_url("/oauth/client-metadata.json"),
        }
    }

    pub(super) fn redirect_uri(&self) -> Result<Url> {
        self.config.public_url("/oauth/callback")
    }
}

impl Account {
    /// Fetches the metadata of the server's authorization server. It is never cached, since a server can move to
    /// another authorization server.
    pub(super) async fn discover(&self, auth: &Auth) -> Result<Discovery> {
        let url = self.server.settings.home_url().ok_or_else(|| Error::internal("a server has no URL"))?;
        if self.server.settings.is_openapi() {
            return self.discover_described(auth, &url).await;
        }
        let overrides = auth.overrides();
        let challenge = if overrides.needs_challenge() { self.fetch_challenge().await? } else { None };
        let discovery = Discovery::fetch_with(&self.tenant.http, &url, challenge.as_ref(), &overrides).await;
        discovery.map_err(|error| self.oauth_error(&error))
    }

    /// Connects without a token, to get the server's `WWW-Authenticate` challenge.
    async fn fetch_challenge(&self) -> Result<Option<Challenge>> {
        let settings = &self.server.settings;
        let target = endpoint::target(settings, &self.tenant.name, &self.tenant.http, &self.credentials.config)?;
        let endpoint::Address::Endpoint(endpoint) = &target.address else { return Ok(None) };
        let challenge = Challenge::fetch_from(endpoint, &target.options).await;
        challenge.map_err(|cause| self.server.failure(&cause, &settings.scrubber()))
    }

    /// The client to use. In order of preference: the one in the server's settings, Toolway's metadata document, or a
    /// dynamic registration.
    pub(super) async fn client(&self, auth: &Auth, discovery: &Discovery) -> Result<Registration> {
        if let Some(id) = &auth.client_id {
            self.ensure_same_issuer(discovery).await?;
            return Ok(discovery.known_client(id, auth.client_secret.as_ref().map(|secret| secret.expose())));
        }
        match discovery.published_client(&self.credentials.client_metadata_url()?) {
            Some(client) => Ok(client),
            None => self.registered_client(discovery).await,
        }
    }

    /// The OAuth client belongs to whoever has defined the server: the tenant, or the operator if it is shared.
    async fn client_owner(&self) -> Result<Arc<TenantSnapshot>> {
        if self.server.is_shared { self.credentials.tenants.shared_snapshot().await } else { Ok(self.tenant.clone()) }
    }

    /// Ties the client in the settings to the first issuer that it is used with. Otherwise a server could name another
    /// issuer later, and have the client's secret sent there.
    async fn ensure_same_issuer(&self, discovery: &Discovery) -> Result<()> {
        let owner = self.client_owner().await?;
        let issuer = discovery.issuer();
        let mut tx = self.credentials.db.begin_for(&owner.id).await?;
        let first = oauth_clients::bind_issuer(&mut tx, &owner.id, &self.server.binding, issuer).await?;
        if !discovery.has_issuer(&first) {
            let reason = format!(
                "its `client_id` is known to {first:.200}, but it now names {issuer:.200}; give it a new client, or \
                 remove its `auth` and set it again, with any `client_secret`"
            );
            return Err(self.oauth_error(&oauth::Error::Invalid(reason)));
        }
        tx.commit().await
    }

    /// Registers a client, or reuses a registration that has the scopes needed and is less than a day old.
    ///
    /// Older ones are not reused, because an authorization server that has forgotten a client says so only in the
    /// user's browser, where Toolway cannot see it.
    async fn registered_client(&self, discovery: &Discovery) -> Result<Registration> {
        let owner = self.client_owner().await?;
        let redirect_uri = self.credentials.redirect_uri()?;
        let db = &self.credentials.db;
        let binding = &self.server.binding;
        let issuer = discovery.issuer();
        let context = ["client", binding.as_str()];

        let mut tx = db.begin_for(&owner.id).await?;
        let recent = oauth_clients::find_recent_registration(&mut tx, binding, issuer).await?;
        drop(tx);
        if let Some(sealed) = recent {
            let (registered_for, client): (Url, Registration) = owner.key.open_json(&context, &sealed)?;
            if registered_for == redirect_uri && discovery.can_reuse(&client) {
                return Ok(client);
            }
        }

        let registered = discovery.register(&self.tenant.http, &redirect_uri).await;
        let client = registered.map_err(|error| self.oauth_error(&error))?;
        let sealed = owner.key.seal_json(&context, &(redirect_uri, &client));
        let mut tx = db.begin_for(&owner.id).await?;
        oauth_clients::upsert_registration(&mut tx, &owner.id, binding, issuer, &sealed).await?;
        tx.commit().await?;
        Ok(client)
    }

    /// If `error` says that the authorization server does not know the client, makes the next login register anew.
    pub(super) async fn forget_rejected_client(&self, error: &oauth::Error) -> Result<()> {
        if !error.is_about_client() {
            return Ok(());
        }
        let owner = self.client_owner().await?;
        let mut tx = self.credentials.db.begin_for(&owner.id).await?;
        oauth_clients::delete_registration(&mut tx, &self.server.binding).await?;
        tx.commit().await
    }
}
