//! Finds a server's authorization server, by RFC 9728 and then RFC 8414 or OpenID Connect.

use bytes::Bytes;
use http::HeaderMap;
use serde::{Deserialize, de::DeserializeOwned};
use url::Url;

use super::{Challenge, Error, exchange, is_loopback, scopes_of};
use crate::error::excerpt;

/// How a server wants its clients to get a token.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Discovery {
    /// What tokens are to be issued for.
    pub resource: String,
    /// The scopes to ask for at first.
    pub scopes: Vec<String>,
    pub(super) metadata: Metadata,
}

#[derive(Deserialize)]
struct ResourceMetadata {
    resource: String,
    authorization_servers: Option<Vec<String>>,
    scopes_supported: Option<Vec<String>>,
}

/// An authorization server's. Its endpoints have been checked.
#[derive(Clone, Debug, Deserialize)]
pub(super) struct Metadata {
    pub(super) issuer: String,
    pub(super) authorization_endpoint: Option<Url>,
    pub(super) token_endpoint: Url,
    pub(super) registration_endpoint: Option<Url>,
    pub(super) scopes_supported: Option<Vec<String>>,
    pub(super) grant_types_supported: Option<Vec<String>>,
    pub(super) code_challenge_methods_supported: Option<Vec<String>>,
    pub(super) token_endpoint_auth_methods_supported: Option<Vec<String>>,
    pub(super) client_id_metadata_document_supported: Option<bool>,
    pub(super) authorization_response_iss_parameter_supported: Option<bool>,
}

pub(super) fn lists(list: Option<&Vec<String>>, item: &str) -> bool {
    list.is_some_and(|list| list.iter().any(|it| it == item))
}

impl Discovery {
    /// Reads the metadata of the MCP server at `server`, and of the first authorization server that it names.
    ///
    /// # Errors
    /// There is none, or it describes another server or issuer than the one that was asked.
    pub async fn fetch(
        http: &toolway_egress::Client,
        server: &Url,
        challenge: Option<&Challenge>,
    ) -> Result<Self, Error> {
        let named = challenge.and_then(|it| it.resource_metadata.as_deref()).map(|url| checked(url, server));
        let well_known = [server.path(), ""].map(|path| well_known(server, "oauth-protected-resource", path));
        // RFC 9728 keeps a path's last slash, and many servers do not.
        let exact = (server.path() != "/").then(|| at(server, &format!("{}{}", well_known[1].path(), server.path())));
        let challenged = challenge.map(|it| it.scopes.clone()).filter(|scopes| !scopes.is_empty());
        let is_named = named.is_some();
        let places = named.transpose()?.into_iter().chain(exact).chain(well_known).collect();
        let Some(described) = first_document::<ResourceMetadata>(http, places).await? else {
            // Such a server is not of 2025-03-26, so guessing would send secrets to the wrong place.
            if is_named {
                return Err(Error::Invalid("the `resource_metadata` that it names cannot be read".into()));
            }
            let metadata = own_metadata(http, server, challenge.is_some()).await?;
            let resource = format!("{}{}", server.origin().ascii_serialization(), server.path().trim_end_matches('/'));
            return Ok(Self { resource, scopes: challenged.unwrap_or_default(), metadata });
        };
        if !Url::parse(&described.resource).is_ok_and(|resource| contains(&resource, server)) {
            let other = excerpt(described.resource.split('?').next().unwrap_or_default());
            return Err(Error::Invalid(format!("its metadata describes another resource, {other}")));
        }
        let issuer = described.authorization_servers.into_iter().flatten().next();
        let issuer = issuer.ok_or_else(|| Error::Invalid("its metadata names no authorization server".into()))?;
        let metadata = first_document::<Metadata>(http, metadata_places(&checked(&issuer, server)?)).await?;
        let metadata = metadata.ok_or_else(|| Error::Invalid(format!("{} has no OAuth metadata", excerpt(&issuer))))?;
        let supported = || scopes_of(&described.scopes_supported.unwrap_or_default().join(" "));
        let (scopes, metadata) = (challenged.unwrap_or_else(supported), metadata.checked(&issuer, server)?);
        Ok(Self { resource: described.resource, scopes, metadata })
    }

    /// The authorization server's identifier.
    pub fn issuer(&self) -> &str {
        &self.metadata.issuer
    }
}

impl Metadata {
    fn checked(self, issuer: &str, server: &Url) -> Result<Self, Error> {
        if self.issuer != issuer {
            let (asked, named) = (excerpt(issuer), excerpt(&self.issuer));
            return Err(Error::Invalid(format!("the metadata of {asked} names another issuer, {named}")));
        }
        let endpoints = self.authorization_endpoint.iter().chain(&self.registration_endpoint);
        endpoints.chain([&self.token_endpoint]).try_for_each(|url| checked(url.as_str(), server).map(drop))?;
        Ok(self)
    }
}

/// Under revision 2025-03-26 a server is its own authorization server, at fixed paths unless it has metadata.
async fn own_metadata(http: &toolway_egress::Client, server: &Url, has_asked: bool) -> Result<Metadata, Error> {
    let origin = server.origin().ascii_serialization();
    match first_document::<Metadata>(http, metadata_places(&checked(&origin, server)?)).await? {
        Some(metadata) if metadata.issuer.ends_with('/') => metadata.checked(&format!("{origin}/"), server),
        Some(metadata) => metadata.checked(&origin, server),
        None if has_asked => {
            let fixed = serde_json::json!({
                "issuer": origin,
                "authorization_endpoint": format!("{origin}/authorize"),
                "token_endpoint": format!("{origin}/token"),
                "registration_endpoint": format!("{origin}/register"),
                "code_challenge_methods_supported": ["S256"],
            });
            serde_json::from_value(fixed).map_err(|error| Error::Invalid(error.to_string()))
        }
        None => Err(Error::Invalid("it neither asks for a token nor has OAuth metadata".into())),
    }
}

/// Plain HTTP is accepted only on loopback, or where the server itself is reached by it.
pub(super) fn checked(text: &str, server: &Url) -> Result<Url, Error> {
    let is_safe = |url: &Url| match url.scheme() {
        "https" => true,
        "http" => server.scheme() == "http" || is_loopback(url),
        _ => false,
    };
    let url = Url::parse(text).ok().filter(|url| is_safe(url) && url.username().is_empty() && url.password().is_none());
    let shown = || excerpt(text.split('?').next().unwrap_or_default());
    url.ok_or_else(|| Error::Invalid(format!("its metadata names {}, which is not an HTTPS URL", shown())))
}

/// Whether `resource` is `server`, or lies above it. A server must not get tokens that are meant for another.
pub(super) fn contains(resource: &Url, server: &Url) -> bool {
    let rest = server.path().strip_prefix(resource.path().trim_end_matches('/'));
    resource.origin() == server.origin() && rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

fn at(base: &Url, path: &str) -> Url {
    let mut url = base.clone();
    url.set_path(path);
    url.set_query(None);
    url
}

fn well_known(base: &Url, name: &str, path: &str) -> Url {
    at(base, &format!("/.well-known/{name}{}", path.trim_end_matches('/')))
}

pub(super) fn metadata_places(issuer: &Url) -> Vec<Url> {
    let path = issuer.path().trim_end_matches('/');
    let inserted = ["oauth-authorization-server", "openid-configuration"].map(|name| well_known(issuer, name, path));
    inserted.into_iter().chain([at(issuer, &format!("{path}/.well-known/openid-configuration"))]).collect()
}

/// A place that fails is passed over, and its error counts only if no other has the document.
pub(super) async fn first_document<T: DeserializeOwned>(
    http: &toolway_egress::Client,
    mut places: Vec<Url>,
) -> Result<Option<T>, Error> {
    let mut failure = None;
    places.dedup();
    for place in places {
        match exchange(http, &place, HeaderMap::new(), Bytes::new()).await {
            Ok((status, body)) if status.is_success() => {
                if let Ok(document) = serde_json::from_slice(&body) {
                    return Ok(Some(document));
                }
            }
            // Sites answer an unknown path with a page of any length.
            Ok(_) | Err(Error::Network(toolway_egress::Error::TooLarge(_))) => {}
            Err(error) => failure = failure.or(Some(error)),
        }
    }
    failure.map_or(Ok(None), Err)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn url(text: &str) -> Url {
        text.parse().unwrap()
    }

    #[test]
    fn a_resource_covers_its_own_path_and_those_below() {
        let server = url("https://a.example/team/mcp?key=1");
        for resource in ["https://A.example", "https://a.example/team/", "https://a.example:443/team/mcp"] {
            assert!(contains(&url(resource), &server), "{resource}");
        }
        for resource in ["https://b.example/team/mcp", "https://a.example/te", "http://a.example/team/mcp"] {
            assert!(!contains(&url(resource), &server), "{resource}");
        }
    }

    #[test]
    fn an_endpoint_is_no_less_safe_than_its_server() {
        let server = url("https://a.example/mcp");
        assert!(checked("https://b.example/token", &server).is_ok() && checked("http://localhost/t", &server).is_ok());
        for endpoint in ["http://b.example/token", "javascript:alert(1)", "https://user@b.example"] {
            assert!(checked(endpoint, &server).is_err(), "{endpoint}");
        }
    }
}
