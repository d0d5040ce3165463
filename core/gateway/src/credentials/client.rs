//! Toolway as the OAuth client of a server's authorization server.

use std::sync::Arc;

use serde_json::Value;
use sqlx::Row;
use toolway_mcp::oauth::{self, Challenge, Discovery, Grant, Registration};
use url::Url;

use super::{Account, bearer::has_passed, refresh::Refusal};
use crate::{
    Code, Error, Gateway, Result,
    cache::Cache,
    db::Tx,
    document::http_url,
    servers::{Auth, endpoint},
    tenants::{Snapshot, TenantId},
};

/// The tokens of `client_credentials`, by tenant and server revision. They are cheap to replace, and so not stored.
pub(crate) type MachineTokens = Cache<(TenantId, i64), Arc<Grant>>;

/// Each scope once, in their order.
pub(super) fn union<'a>(lists: impl IntoIterator<Item = &'a [String]>) -> Vec<String> {
    let mut seen = std::collections::HashSet::new();
    lists.into_iter().flatten().filter(|scope| seen.insert(*scope)).cloned().collect()
}

/// Lets a client that was registered beforehand be used with another issuer.
pub(crate) async fn unbind_issuer(tx: &mut Tx, binding: &str) -> Result<()> {
    let delete = sqlx::query("DELETE FROM oauth_clients WHERE binding = $1 AND registration IS NULL");
    Ok(delete.bind(binding).execute(&mut **tx).await.map(drop)?)
}

impl Gateway {
    /// Where browsers reach one of our own paths.
    pub(crate) fn public_url(&self, path: &str) -> Result<Url> {
        let base = self.config.public_url.as_ref();
        let base =
            base.ok_or_else(|| Error::new(Code::Conflict, "OAuth logins need the operator to set TOOLWAY_PUBLIC_URL"))?;
        format!("{}{path}", base.as_str().trim_end_matches('/')).parse().map_err(Error::internal)
    }

    pub(super) fn redirect_uri(&self) -> Result<Url> {
        self.public_url("/oauth/callback")
    }

    fn client_metadata_url(&self) -> Result<Url> {
        self.config.client_metadata_url.clone().map_or_else(|| self.public_url("/oauth/client-metadata.json"), Ok)
    }

    /// The client ID metadata document, by which an authorization server can know Toolway without a registration.
    ///
    /// # Errors
    /// The gateway has no public URL.
    pub fn client_metadata(&self) -> Result<Value> {
        Ok(oauth::client_metadata(&self.client_metadata_url()?, &self.redirect_uri()?))
    }
}

impl Account {
    /// It is never cached, since a server can move to another authorization server.
    pub(super) async fn discover(&self, auth: &Auth) -> Result<Discovery> {
        let url = http_url("url", self.server.settings.url.as_deref().unwrap_or_default())?;
        let overrides = auth.overrides();
        let challenge = if overrides.needs_challenge() { self.challenge().await? } else { None };
        let discovery = Discovery::fetch_with(&self.tenant.http, &url, challenge.as_ref(), &overrides).await;
        discovery.map_err(|error| self.failure(&error))
    }

    async fn challenge(&self) -> Result<Option<Challenge>> {
        let settings = &self.server.settings;
        let target = endpoint::target(settings, &self.tenant, &self.gateway.config)?;
        let challenge = Challenge::provoke(&target.endpoint, &target.options).await;
        challenge.map_err(|cause| self.server.failure(&cause, &settings.scrubber()))
    }

    /// Whoever has defined the server, and so owns its client.
    async fn definer(&self) -> Result<Arc<Snapshot>> {
        if self.server.is_shared { self.gateway.shared_snapshot().await } else { Ok(self.tenant.clone()) }
    }

    /// The first of: the client in the settings, our metadata document, and a registration.
    pub(super) async fn client(&self, auth: &Auth, discovery: &Discovery) -> Result<Registration> {
        if let Some(id) = &auth.client_id {
            self.bind_issuer(discovery).await?;
            return Ok(discovery.known_client(id, auth.client_secret.as_ref().map(|secret| secret.expose())));
        }
        match discovery.published_client(&self.gateway.client_metadata_url()?) {
            Some(client) => Ok(client),
            None => self.registered_client(discovery).await,
        }
    }

    /// A server that names another issuer later must not get the client's secret sent there.
    async fn bind_issuer(&self, discovery: &Discovery) -> Result<()> {
        let (definer, issuer) = (self.definer().await?, discovery.issuer());
        let mut tx = self.gateway.db.begin_for(&definer.id).await?;
        let first = sqlx::query_scalar::<_, String>(
            "INSERT INTO oauth_clients AS old (tenant_id, binding, issuer) VALUES ($1, $2, $3)
             ON CONFLICT (binding) DO UPDATE SET issuer = old.issuer RETURNING issuer",
        );
        let first = first.bind(&*definer.id).bind(&self.server.binding).bind(issuer).fetch_one(&mut *tx).await?;
        if !discovery.has_issuer(&first) {
            let why = format!(
                "its `client_id` is known to {first:.200}, but it now names {issuer:.200}; give it a new client, or \
                 remove its `auth` and set it again, with any `client_secret`"
            );
            return Err(self.failure(&oauth::Error::Invalid(why)));
        }
        tx.commit().await
    }

    /// A registration serves new logins for a day, if it has their scopes. An authorization server that has forgotten
    /// one says so only in the user's browser, where we cannot see it.
    async fn registered_client(&self, discovery: &Discovery) -> Result<Registration> {
        let (definer, redirect_uri, db) = (self.definer().await?, self.gateway.redirect_uri()?, &self.gateway.db);
        let (binding, issuer) = (&self.server.binding, discovery.issuer());
        let place = ["client", binding];
        let recent = sqlx::query(
            "SELECT registration FROM oauth_clients WHERE binding = $1 AND issuer = $2 AND created_at > now() - interval '1 day'",
        );
        if let Some(row) =
            recent.bind(binding).bind(issuer).fetch_optional(&mut *db.begin_for(&definer.id).await?).await?
        {
            let (registered_for, client): (Url, _) = definer.key.open_json(&place, row.try_get("registration")?)?;
            if registered_for == redirect_uri && discovery.can_reuse(&client) {
                return Ok(client);
            }
        }
        let client =
            discovery.register(&self.tenant.http, &redirect_uri).await.map_err(|error| self.failure(&error))?;
        let upsert = sqlx::query(
            "INSERT INTO oauth_clients (tenant_id, binding, issuer, registration) VALUES ($1, $2, $3, $4)
             ON CONFLICT (binding) DO UPDATE SET issuer = $3, registration = $4, created_at = now()",
        );
        let (mut tx, sealed) =
            (db.begin_for(&definer.id).await?, definer.key.seal_json(&place, &(redirect_uri, &client)));
        upsert.bind(&*definer.id).bind(binding).bind(issuer).bind(sealed).execute(&mut *tx).await?;
        tx.commit().await.map(|()| client)
    }

    /// Makes the next login register anew, if `error` says that the client is not known.
    pub(super) async fn forget_client_if(&self, error: &oauth::Error) -> Result<()> {
        if !error.is_about_client() {
            return Ok(());
        }
        let mut tx = self.gateway.db.begin_for(&self.definer().await?.id).await?;
        let delete = sqlx::query("DELETE FROM oauth_clients WHERE binding = $1 AND registration IS NOT NULL");
        delete.bind(&self.server.binding).execute(&mut *tx).await?;
        tx.commit().await
    }

    /// A token of `client_credentials`, which the tenant's sessions on this node share.
    pub(super) async fn machine_grant(&self, auth: &Auth, refusal: Option<&Refusal>) -> Result<Grant> {
        let (tokens, key) = (&self.gateway.machine_tokens, (self.tenant.id.clone(), self.server.revision));
        let refusal_of = |grant: &Grant| refusal.filter(|refusal| refusal.sent == grant.header());
        let load = || async {
            let (old, mut missing) = (tokens.peek(&key), Vec::new());
            match old.as_ref().and_then(|old| Some((old, refusal_of(old)?))) {
                Some((old, refusal)) if refusal.challenge.lacks_scope => missing = refusal.missing_scopes(self, old)?,
                Some((_, refusal)) if refusal.is_repeated => return Err(self.unmendable("it refuses a new token too")),
                _ => {}
            }
            if auth.client_secret.is_none() {
                return Err(self.unmendable("there is no `auth.client_secret`"));
            }
            let discovery = self.discover(auth).await?;
            let earlier = old.as_ref().map(|old| old.scopes_to_keep()).unwrap_or_default();
            let scopes = union([&discovery.scopes[..], earlier, &missing]);
            let grant =
                discovery.client_credentials(&self.tenant.http, self.client(auth, &discovery).await?, scopes).await;
            grant.map(Arc::new).map_err(|error| self.failure(&error))
        };
        let is_fresh = |grant: &Arc<Grant>| refusal_of(grant).is_none() && !has_passed(grant.renew_at());
        tokens.get(&key, is_fresh, load).await.map(Arc::unwrap_or_clone)
    }

    /// No login or stored credential would help.
    fn unmendable(&self, why: &str) -> Error {
        Error::new(Code::AuthorizationRequired, format!("server `{}`: {why}; check its `auth`", self.server.name))
    }
}
