//! Tells a client where its user can sign in, with the protected resource metadata of RFC 9728.

use serde::Serialize;
use url::Url;

use super::Serving;
use crate::base::{Code, Error, Name, Result};

/// The protected resource metadata of one MCP endpoint.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct ProtectedResource {
    /// The endpoint's URL.
    pub resource: Url,
    /// The issuer in the tenant's `jwt` settings.
    pub authorization_servers: [String; 1],
    /// The `scopes` in the tenant's `jwt` settings.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scopes_supported: Option<Vec<String>>,
    /// How a client may send its token, which is always `header`.
    pub bearer_methods_supported: [&'static str; 1],
    /// The URL of this document.
    #[serde(skip)]
    pub location: Url,
}

impl Serving {
    /// The metadata of `/t/{tenant}/mcp`, or of one server below it. Anyone may read it, so it is the same whether or
    /// not the server exists.
    ///
    /// # Errors
    /// There is no such tenant, the tenant has no identity provider, or the gateway has no public URL.
    pub async fn protected_resource(&self, tenant: &str, server: Option<&str>) -> Result<ProtectedResource> {
        let missing = || Error::new(Code::NotFound, "there is no such tenant, or it has no identity provider in `jwt`");
        let parse = |name: &str| name.parse::<Name>().map_err(|_| missing());
        let server_segment = match server {
            Some(server) => format!("/{}", parse(server)?),
            None => String::new(),
        };

        let tenant = self.tenants.snapshot(&parse(tenant)?).await?;
        let tenant = tenant.filter(|tenant| !tenant.settings.disabled).ok_or_else(missing)?;
        let jwt = tenant.settings.jwt.as_ref().ok_or_else(missing)?;

        let path = format!("/t/{}/mcp{server_segment}", tenant.name);
        Ok(ProtectedResource {
            resource: self.config.public_url(&path)?,
            authorization_servers: [jwt.issuer.clone()],
            scopes_supported: jwt.scopes.clone(),
            bearer_methods_supported: ["header"],
            location: self.config.public_url(&format!("/.well-known/oauth-protected-resource{path}"))?,
        })
    }

    /// Whether an `Origin` header's value is that of the gateway's public URL.
    pub fn is_own_origin(&self, origin: &str) -> bool {
        self.config.public_url.as_ref().is_some_and(|url| url.origin().ascii_serialization() == origin)
    }
}
