//! Requests and refreshes tokens at the token endpoint.

use std::time::{Duration, SystemTime};

use http::HeaderValue;
use serde::{Deserialize, Serialize};
use url::Url;

use super::{
    Discovery, Error, Overrides, Registration, client_auth::authorization, document::Document, includes, urls::covers,
};
use crate::auth::scopes_of;

/// A token is renewed this long before it expires, or after nine tenths of its life if that is later.
const RENEWAL_MARGIN: Duration = Duration::from_secs(60);
const MAX_LIFETIME: f64 = 10.0 * 365.0 * 86_400.0;

/// The parameters of a grant's token requests: the endpoint, client, resource and scopes. This is stored, so its
/// serialized form must stay compatible.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct GrantParams {
    pub(super) issuer: String,
    pub(super) token_endpoint: Url,
    pub(super) client: Registration,
    /// The URL of the MCP server, or of a parent path. Tokens are sent only to servers at or below it.
    resource: String,
    /// The scopes that were granted, or the requested ones if the authorization server did not say.
    scopes: Vec<String>,
    #[serde(default)]
    requested_scopes: Vec<String>,
    #[serde(default)]
    resource_param: ResourceParam,
    #[serde(default)]
    pub(super) configured: Option<ConfiguredEndpoints>,
}

/// What token requests send as `resource`.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum ResourceParam {
    #[default]
    Server,
    Omitted,
    Other(String),
}

/// The endpoints that a user configured besides the token endpoint, in place of discovery.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct ConfiguredEndpoints {
    pub(super) authorization_endpoint: Option<Url>,
    pub(super) revocation_endpoint: Option<Url>,
}

/// An access token, with everything needed to renew it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Grant {
    pub(super) terms: GrantParams,
    access_token: String,
    pub(super) refresh_token: Option<String>,
    issued_at: SystemTime,
    lifetime: Option<Duration>,
}

impl Discovery {
    pub(super) fn grant_params(&self, mut client: Registration, scopes: Vec<String>) -> GrantParams {
        client.validity = Default::default();
        let metadata = &self.metadata;
        GrantParams {
            issuer: metadata.issuer.clone(),
            token_endpoint: metadata.token_endpoint.clone(),
            client,
            resource: self.resource.clone(),
            requested_scopes: scopes.clone(),
            scopes,
            resource_param: match self.params.get("resource") {
                None => ResourceParam::Server,
                Some(None) => ResourceParam::Omitted,
                Some(Some(other)) => ResourceParam::Other(other.clone()),
            },
            configured: self.is_configured.then(|| ConfiguredEndpoints {
                authorization_endpoint: metadata.authorization_endpoint.clone().and_then(Result::ok),
                revocation_endpoint: metadata.revocation_endpoint.clone().and_then(Result::ok),
            }),
        }
    }

    /// Gets a token with the client credentials grant, which involves no user.
    ///
    /// # Errors
    /// The authorization server refuses or fails.
    pub async fn client_credentials(
        &self,
        http: &toolway_egress::Client,
        client: Registration,
        scopes: Vec<String>,
    ) -> Result<Grant, Error> {
        let scope = scopes.join(" ");
        let added = self.params.iter().filter(|(name, _)| *name != "resource");
        let mut form: Vec<_> = added.filter_map(|(name, value)| Some((name.as_str(), value.as_deref()?))).collect();
        if !scope.is_empty() && !self.omits("scope") {
            form.push(("scope", &scope));
        }
        self.grant_params(client, scopes).request_first(http, "client_credentials", &form).await
    }
}

impl GrantParams {
    pub(super) fn server(&self) -> Result<Url, Error> {
        Url::parse(&self.resource).map_err(|error| Error::Invalid(error.to_string()))
    }

    /// Requests a grant's first tokens. The grant remembers which client authentication method was accepted.
    pub(super) async fn request_first(
        &self,
        http: &toolway_egress::Client,
        grant_type: &str,
        fields: &[(&str, &str)],
    ) -> Result<Grant, Error> {
        let form = self.form(grant_type, fields);
        let issued_at = SystemTime::now();
        let (client, answer) = self.client.post_by_any_method(http, &self.token_endpoint, &form).await?;
        Self { client, ..self.clone() }.grant(&answer.read()?, issued_at)
    }

    fn form<'a>(&'a self, grant_type: &'a str, fields: &[(&'a str, &'a str)]) -> Vec<(&'a str, &'a str)> {
        let mut form = vec![("grant_type", grant_type)];
        match &self.resource_param {
            ResourceParam::Server => form.push(("resource", &self.resource)),
            ResourceParam::Other(other) => form.push(("resource", other)),
            ResourceParam::Omitted => {}
        }
        form.extend(fields);
        form
    }

    /// Builds a grant from a successful token response.
    fn grant(&self, answer: &Document, issued_at: SystemTime) -> Result<Grant, Error> {
        let access_token =
            answer.text("access_token").map(str::trim).filter(|it| authorization("Bearer", it).is_some());
        let access_token =
            access_token.ok_or_else(|| Error::Invalid("the answer has no usable `access_token`".into()))?;

        // Servers put many names in `token_type` for a bearer token. Only DPoP and MAC are rejected, because they need
        // a proof of possession that this client does not make.
        if let Some(kind) = answer.text("token_type").filter(|it| ["dpop", "mac"].contains(&&*it.to_ascii_lowercase()))
        {
            return Err(Error::Invalid(format!("the token is of the type {kind}, and not a bearer token")));
        }

        Ok(Grant {
            terms: Self { scopes: self.granted_scopes(answer), ..self.clone() },
            access_token: access_token.to_owned(),
            refresh_token: answer.text("refresh_token").map(str::to_owned),
            issued_at,
            lifetime: answer.positive("expires_in").map(|seconds| Duration::from_secs_f64(seconds.min(MAX_LIFETIME))),
        })
    }

    /// The scopes in a token response. GitHub and Slack separate them with commas, so commas split too, except in a
    /// scope that was requested with one.
    fn granted_scopes(&self, answer: &Document) -> Vec<String> {
        let separated = |word: String| if includes(&self.scopes, &word) { word } else { word.replace(',', " ") };
        let granted = scopes_of(&answer.words("scope").into_iter().map(separated).collect::<Vec<_>>().join(" "));
        if granted.is_empty() { self.scopes.clone() } else { granted }
    }
}

impl Grant {
    /// The access token.
    pub fn access_token(&self) -> &str {
        &self.access_token
    }

    /// The `Authorization` header.
    pub fn header(&self) -> HeaderValue {
        authorization("Bearer", &self.access_token).unwrap_or(HeaderValue::from_static("Bearer"))
    }

    /// The authorization server's identifier.
    pub fn issuer(&self) -> &str {
        &self.terms.issuer
    }

    /// Whether the token was issued for the MCP server at this URL. It must not be sent to any other.
    pub fn is_for(&self, server: &Url) -> bool {
        self.terms.server().is_ok_and(|resource| covers(&resource, server))
    }

    /// Whether the grant matches the current settings: it came from the token endpoint in `overrides`, or from
    /// discovery if they name none. Renewing a grant that does not match would send the configured secret to the wrong
    /// endpoint.
    pub fn fits(&self, overrides: &Overrides) -> bool {
        let own = self.terms.configured.as_ref().map(|_| Ok(self.terms.token_endpoint.clone()));
        own == overrides.token_endpoint.as_deref().map(Url::parse)
    }

    /// The scopes that were granted.
    pub fn scopes(&self) -> &[String] {
        &self.terms.scopes
    }

    /// The scopes that a new login should request to keep this grant's access: the requested ones, or else the granted
    /// ones. Granted scopes cannot always be requested: Entra expands `.default`, and rejects it next to its expansion.
    pub fn scopes_to_keep(&self) -> &[String] {
        if self.terms.requested_scopes.is_empty() { &self.terms.scopes } else { &self.terms.requested_scopes }
    }

    /// The grant's client, so that the caller can update a secret that has changed since the grant was issued.
    pub fn client_mut(&mut self) -> &mut Registration {
        &mut self.terms.client
    }

    /// When the access token expires, if the authorization server said so.
    pub fn expires_at(&self) -> Option<SystemTime> {
        Some(self.issued_at + self.lifetime?)
    }

    /// When to get the next access token.
    pub fn renew_at(&self) -> Option<SystemTime> {
        Some(self.expires_at()? - RENEWAL_MARGIN.min(self.lifetime? / 10))
    }

    /// Whether there is a refresh token.
    pub fn is_refreshable(&self) -> bool {
        self.refresh_token.is_some()
    }

    /// Gets new tokens. A refresh token may be valid only once, so do not refresh concurrently, and store the new grant
    /// before using it.
    ///
    /// # Errors
    /// There is no refresh token, or the authorization server refuses or fails.
    pub async fn refreshed(&self, http: &toolway_egress::Client) -> Result<Self, Error> {
        let token = self.refresh_token.as_deref().ok_or_else(|| Error::Invalid("there is no refresh token".into()))?;
        let form = self.terms.form("refresh_token", &[("refresh_token", token)]);
        let issued_at = SystemTime::now();
        let answer = self.terms.client.post(http, &self.terms.token_endpoint, &form).await?;
        let mut new = self.terms.grant(&answer.read()?, issued_at)?;
        new.refresh_token.get_or_insert_with(|| token.to_owned());
        Ok(new)
    }
}

#[cfg(test)]
mod tests {
    use super::{super::request::HttpResponse, *};

    fn read(body: &str) -> Result<Grant, Error> {
        let terms: GrantParams = serde_json::from_value(serde_json::json!({
            "issuer": "https://id.example", "token_endpoint": "https://id.example/token",
            "resource": "https://a.example", "scopes": ["read", "x,y"],
            "client": {"id": "ours", "secret": null, "posts_secret": false},
        }))
        .unwrap();
        terms.grant(&HttpResponse::new(200, body).read("access_token", &[])?, SystemTime::UNIX_EPOCH)
    }

    #[test]
    fn tokens_are_read_in_each_form_that_servers_use() {
        for body in [
            r#"{"access_token": "a", "token_type": "bearer", "expires_in": "60", "refresh_token": "r"}"#,
            r#"{"access_token": "a\n", "token_type": "user", "expires_in": 60.0, "refresh_token": "r", "error": ""}"#,
            "\u{feff}{\"access_token\": \"a\", \"expires_in\": 60, \"refresh_token\": \"r\", \"id_token\": null}",
            "access_token=a&token_type=BEARER&expires_in=60&refresh_token=r\n",
        ] {
            let grant = read(body).unwrap();
            let read = (grant.access_token(), grant.lifetime, grant.refresh_token.as_deref());
            assert_eq!(read, ("a", Some(Duration::from_secs(60)), Some("r")), "{body}");
        }
    }

    #[test]
    fn a_placeholder_is_no_value() {
        for placeholder in ["null", r#""""#, "0"] {
            let members = ["expires_in", "refresh_token", "scope"].map(|name| format!(r#""{name}": {placeholder}"#));
            let grant = read(&format!(r#"{{"access_token": "a", {}}}"#, members.join(", "))).unwrap();
            assert_eq!((grant.expires_at(), grant.is_refreshable()), (None, false));
            assert_eq!(grant.scopes(), ["read", "x,y"]);
        }
    }

    #[test]
    fn granted_scopes_may_be_a_list_or_have_commas() {
        for scope in [r#""read write x,y""#, r#""read,write x,y""#, r#"["read", "write", "x,y"]"#] {
            let grant = read(&format!(r#"{{"access_token": "a", "scope": {scope}}}"#)).unwrap();
            assert_eq!(grant.scopes(), ["read", "write", "x,y"]);
        }
    }

    #[test]
    fn a_token_that_needs_a_proof_is_refused() {
        assert!(read(r#"{"access_token": "a", "token_type": "DPoP"}"#).err().unwrap().to_string().contains("DPoP"));
    }
}
