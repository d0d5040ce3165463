//! Tells a client where its user can sign in, by RFC 9728.

use serde::Serialize;
use url::Url;

use crate::{Code, Error, Gateway, Name, Result};

/// The metadata of one MCP endpoint.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct ProtectedResource {
    /// The endpoint's URL.
    pub resource: Url,
    /// The issuer of the tenant's `jwt`.
    pub authorization_servers: [String; 1],
    /// The `scopes` of that `jwt`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scopes_supported: Option<Vec<String>>,
    /// Always `header`.
    pub bearer_methods_supported: [&'static str; 1],
    /// Where this document is.
    #[serde(skip)]
    pub location: Url,
}

impl Gateway {
    /// The metadata of `/t/{tenant}/mcp`, or of one server below it. It is public, so it is the same whether or not the
    /// server exists.
    ///
    /// # Errors
    /// There is no such tenant, it has no identity provider, or the gateway has no public URL.
    pub async fn protected_resource(&self, tenant: &str, server: Option<&str>) -> Result<ProtectedResource> {
        let missing = || Error::new(Code::NotFound, "there is no such tenant, or it has no identity provider in `jwt`");
        let name = |name: &str| name.parse::<Name>().map_err(|_| missing());
        let server = server.map(name).transpose()?.map(|server| format!("/{server}")).unwrap_or_default();
        let tenant = self.snapshot(&name(tenant)?).await?.filter(|it| !it.settings.disabled).ok_or_else(missing)?;
        let jwt = tenant.settings.jwt.as_ref().ok_or_else(missing)?;
        let path = format!("/t/{}/mcp{server}", tenant.name);
        Ok(ProtectedResource {
            resource: self.public_url(&path)?,
            authorization_servers: [jwt.issuer.clone()],
            scopes_supported: jwt.scopes.clone(),
            bearer_methods_supported: ["header"],
            location: self.public_url(&format!("/.well-known/oauth-protected-resource{path}"))?,
        })
    }

    /// Whether pages of this origin are the gateway's own.
    #[doc(hidden)]
    pub fn is_own_origin(&self, origin: &str) -> bool {
        self.config.public_url.as_ref().is_some_and(|url| url.origin().ascii_serialization() == origin)
    }
}
