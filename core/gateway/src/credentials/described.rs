//! What an OpenAPI service's description says about its credentials.

use std::sync::Arc;

use toolway_mcp::oauth::{self, Discovery};
use url::Url;

use super::Account;
use crate::{
    base::{Age, Error, Result},
    descriptions::{Audience, Description, Source},
    settings::{Auth, AuthKind},
};

impl Account {
    /// The description as anyone can see it. One that needs a token cannot say where to get that token.
    async fn public_description(&self, age: Age) -> Result<Arc<Description>> {
        let key = (self.server.session_revision, Audience::Everyone);
        let source =
            || async { Ok(Source { tenant: self.tenant.clone(), server: self.server.clone(), account: None }) };
        self.credentials.descriptions.get(&key, age, source).await?.usable().cloned()
    }

    /// The server's URL, as the audience of an identity token.
    pub(super) async fn audience(&self) -> Result<Url> {
        let settings = &self.server.settings;
        if settings.url.is_none()
            && let Ok(description) = Box::pin(self.public_description(Age::Any)).await
        {
            return Ok(description.api.base.clone());
        }
        let mut url = settings.home_url().ok_or_else(|| Error::internal("a server has no URL"))?;
        url.set_query(None);
        Ok(url)
    }

    /// Finds the authorization server. The security schemes supply the endpoints and scopes that `auth` leaves out.
    pub(super) async fn discover_described(&self, auth: &Auth, home: &Url) -> Result<Discovery> {
        let mut overrides = auth.overrides();
        let described = match self.public_description(Age::Unexpired).await {
            Ok(description) => description.api.oauth.clone(),
            Err(_) if auth.token_endpoint.is_some() => Default::default(),
            Err(error) => return Err(error.append("; without it, set `auth.token_endpoint`")),
        };
        let flow = if auth.kind == AuthKind::Oauth { described.login } else { described.client_credentials };
        if flow.is_some() || described.issuer.is_some() {
            overrides.scopes.get_or_insert(described.scopes);
        }

        let lacks_client = flow.is_some() && auth.client_id.is_none();
        match flow.filter(|_| !lacks_client) {
            _ if auth.token_endpoint.is_some() => {}
            Some(flow) => {
                overrides.authorization_endpoint =
                    flow.authorization_url.filter(|_| auth.kind == AuthKind::Oauth).map(Into::into);
                overrides.token_endpoint = Some(flow.token_url.into());
                // It is MCP that asks for this parameter, and some servers refuse a resource that they do not know.
                overrides.authorization_params.entry("resource".into()).or_insert(None);
            }
            None => overrides.issuer = described.issuer,
        }

        Discovery::fetch_with(&self.tenant.http, home, None, &overrides).await.map_err(|error| match error {
            oauth::Error::Invalid(_) if lacks_client => self.oauth_error(&oauth::Error::Invalid(
                "its description says where to sign in, but not how to register; set `auth.client_id`".into(),
            )),
            error => self.oauth_error(&error),
        })
    }
}
