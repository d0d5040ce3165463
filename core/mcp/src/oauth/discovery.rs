//! Discovers the authorization server of an MCP server, as RFC 9728 describes.

use std::collections::BTreeMap;

use url::Url;

use super::{
    Challenge, Error, Overrides,
    document::Document,
    metadata::Metadata,
    request::first_document,
    urls::{canonical, covers, for_display, is_same_issuer, parse_secure, require_secure, with_path},
};
use crate::{Client, Endpoint, ErrorKind, Options, auth::scopes_of};

/// The result of discovery: where and how a client gets a token for an MCP server.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Discovery {
    /// The resource indicator (RFC 8707) to request tokens for.
    pub resource: String,
    /// The scopes to request at the first login. Dynamic registration asks for these too.
    pub scopes: Vec<String>,
    pub(super) metadata: Metadata,
    /// Whether the endpoints are from [`Overrides`].
    pub(super) is_configured: bool,
    pub(super) params: BTreeMap<String, Option<String>>,
}

/// An MCP server's protected resource metadata.
#[derive(Default)]
struct ResourceMetadata {
    resource: Option<String>,
    issuer: Option<String>,
    scopes: Vec<String>,
}

impl Discovery {
    /// Reads the metadata of the MCP server at `server`, and of the first authorization server that it names.
    ///
    /// # Errors
    /// There is no metadata, or it describes a different server or issuer from the one that was asked for.
    pub async fn fetch(
        http: &toolway_egress::Client,
        server: &Url,
        challenge: Option<&Challenge>,
    ) -> Result<Self, Error> {
        Self::fetch_with(http, server, challenge, &Overrides::default()).await
    }

    /// Like [`Discovery::fetch`], but discovers only what `overrides` do not set.
    ///
    /// # Errors
    /// As [`Discovery::fetch`] and [`Overrides::check`].
    pub async fn fetch_with(
        http: &toolway_egress::Client,
        server: &Url,
        challenge: Option<&Challenge>,
        overrides: &Overrides,
    ) -> Result<Self, Error> {
        overrides.check(server)?;
        let challenged = challenge.map(|it| it.scopes.clone()).filter(|scopes| !scopes.is_empty());
        let scopes = overrides.scopes.clone().or(challenged);
        let (metadata, described) = match overrides.metadata(server)? {
            Some(metadata) if scopes.is_some() => (metadata, ResourceMetadata::default()),
            // Take only the scopes from the server's metadata, and ignore errors. The endpoints may have been
            // configured precisely because that metadata is wrong or unreadable.
            Some(metadata) => {
                let described = ResourceMetadata::fetch(http, server, challenge).await.ok().flatten();
                (metadata, ResourceMetadata { resource: None, ..described.unwrap_or_default() })
            }
            None => match &overrides.issuer {
                Some(issuer) => (metadata_of(http, issuer, server).await?, ResourceMetadata::default()),
                None => discover(http, server, challenge).await?,
            },
        };

        Ok(Self {
            resource: described.resource.unwrap_or_else(|| canonical(server)),
            scopes: scopes.unwrap_or(described.scopes),
            metadata,
            is_configured: overrides.token_endpoint.is_some(),
            params: overrides.authorization_params.clone(),
        })
    }

    /// The authorization server's issuer identifier. With configured endpoints it is the token endpoint.
    pub fn issuer(&self) -> &str {
        &self.metadata.issuer
    }

    /// Whether `issuer` identifies this authorization server, ignoring a final slash, the host's case and a default
    /// port.
    pub fn has_issuer(&self, issuer: &str) -> bool {
        is_same_issuer(self.issuer(), issuer)
    }
}

async fn discover(
    http: &toolway_egress::Client,
    server: &Url,
    challenge: Option<&Challenge>,
) -> Result<(Metadata, ResourceMetadata), Error> {
    let origin = server.origin().ascii_serialization();
    let names_metadata = challenge.is_some_and(|it| it.resource_metadata.is_some());
    let described = match ResourceMetadata::fetch(http, server, challenge).await {
        Ok(Some(described)) => described,
        Err(error) if names_metadata => return Err(error),
        // Some servers answer every unknown path with a 5xx, so still look for authorization server metadata.
        Err(error) => {
            let own = Metadata::fetch(http, &origin, server).await.ok().flatten();
            return Ok((own.ok_or(error)?, ResourceMetadata::default()));
        }
        // Under revision 2025-03-26 a server is its own authorization server, at fixed paths unless it has metadata.
        Ok(None) => {
            let own = match Metadata::fetch(http, &origin, server).await? {
                Some(metadata) => metadata,
                // Only later revisions name `resource_metadata`. For those, guessing the fixed paths could send secrets
                // to the wrong place.
                None if names_metadata => {
                    return Err(Error::needs_endpoints("the `resource_metadata` that it names cannot be read"));
                }
                None if challenge.is_some() => at_fixed_paths(origin, server)?,
                None => return Err(Error::needs_endpoints("it neither asks for a token nor has OAuth metadata")),
            };
            return Ok((own, ResourceMetadata::default()));
        }
    };

    if let Some(resource) = &described.resource
        && !Url::parse(resource).is_ok_and(|resource| covers(&resource, server))
    {
        return Err(Error::needs_endpoints(format_args!(
            "its metadata describes another resource, {}",
            for_display(resource)
        )));
    }

    let metadata = match &described.issuer {
        Some(issuer) => metadata_of(http, issuer, server).await?,
        None => Metadata::fetch(http, &origin, server)
            .await?
            .ok_or_else(|| Error::needs_endpoints("its metadata names no authorization server"))?,
    };
    Ok((metadata, described))
}

async fn metadata_of(http: &toolway_egress::Client, issuer: &str, server: &Url) -> Result<Metadata, Error> {
    Metadata::fetch(http, issuer, server).await?.ok_or_else(|| {
        let issuer = for_display(issuer);
        Error::needs_endpoints(format_args!("{issuer} has no OAuth metadata with an `issuer` and a `token_endpoint`"))
    })
}

fn at_fixed_paths(origin: String, server: &Url) -> Result<Metadata, Error> {
    let base = require_secure(&origin, server)?;
    Ok(Metadata {
        authorization_endpoint: Some(Ok(with_path(&base, "/authorize"))),
        registration_endpoint: Some(Ok(with_path(&base, "/register"))),
        ..Metadata::assumed(origin, with_path(&base, "/token"))
    })
}

impl ResourceMetadata {
    async fn fetch(
        http: &toolway_egress::Client,
        server: &Url,
        challenge: Option<&Challenge>,
    ) -> Result<Option<Self>, Error> {
        let named = challenge.and_then(|it| named_location(it.resource_metadata.as_deref()?, server));
        let locations: Vec<_> = named.into_iter().chain(well_known_locations(server)).collect();
        first_document(http, &locations, |document| Ok(Self::read(&document))).await
    }

    fn read(document: &Document) -> Option<Self> {
        let resource = document.text("resource").map(str::to_owned);
        let issuer = document.words("authorization_servers").into_iter().next();
        let scopes = scopes_of(&document.words("scopes_supported").join(" "));
        (resource.is_some() || issuer.is_some()).then_some(Self { resource, issuer, scopes })
    }
}

/// Resolves the `resource_metadata` URL of a challenge. It may be relative, and a server behind a TLS proxy may write
/// its own address with `http`.
fn named_location(named: &str, server: &Url) -> Option<Url> {
    let mut url = server.join(named).ok()?;
    if url.scheme() == "http" && url.authority() == server.authority() {
        url.set_scheme(server.scheme()).ok()?;
    }
    parse_secure(url.as_str(), server)
}

/// The well-known URLs to try for a server's metadata. RFC 9728 keeps the query and the path's final slash, but many
/// servers drop them.
fn well_known_locations(server: &Url) -> [Url; 4] {
    let below = |path: &str| with_path(server, &format!("/.well-known/oauth-protected-resource{path}"));
    let exact = below(if server.path() == "/" { "" } else { server.path() });
    let mut with_query = exact.clone();
    with_query.set_query(server.query());
    [with_query, exact, below(server.path().trim_end_matches('/')), below("")]
}

impl Challenge {
    /// Gets a server's challenge by connecting without a token and listing its tools, since many servers ask for a
    /// token only then. Returns `None` if the server does not ask for one.
    ///
    /// # Errors
    /// The server cannot be reached.
    pub async fn fetch_from(endpoint: &Endpoint, options: &Options) -> Result<Option<Self>, crate::Error> {
        match async { Client::connect(endpoint, options).await?.tools().await }.await {
            Err(error) if matches!(error.kind(), ErrorKind::Network(_) | ErrorKind::Timeout(_)) => Err(error),
            listed => Ok(listed.err().and_then(|error| error.challenge().cloned())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_location_in_a_challenge_is_fetched_only_over_tls() {
        let server = "https://a.example/mcp".parse().unwrap();
        let location = |named| named_location(named, &server).map(String::from);
        for named in ["https://a.example/about", "http://a.example/about", "/about"] {
            assert_eq!(location(named).unwrap(), "https://a.example/about");
        }
        assert_eq!(location("http://b.example/about"), None);
    }
}
