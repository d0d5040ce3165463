//! How a server is to be given a credential.

use std::collections::BTreeMap;

use http::{HeaderMap, header::AUTHORIZATION};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use toolway_mcp::oauth::Overrides;
use url::Url;
use utoipa::ToSchema;

use super::Secrets;
use crate::{Error, Result, Secret, headers};

/// The credential that goes to a server.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Auth {
    /// Its kind.
    #[serde(rename = "type")]
    pub kind: AuthKind,
    /// Whether each end user brings their own. The tenant's is then used only by callers with no user.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub per_user: bool,
    /// With `bearer`: the token.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(write_only, value_type = Option<String>)]
    pub token: Option<Secret>,
    /// With `headers`: the headers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(write_only, value_type = Option<std::collections::BTreeMap<String, String>>)]
    pub headers: Option<Secrets>,
    /// With `oauth` or `client_credentials`: the client. Without one, `oauth` registers itself.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub client_id: Option<String>,
    /// With `client_id`: its secret.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(write_only, value_type = Option<String>)]
    pub client_secret: Option<Secret>,
    /// With `oauth` or `client_credentials`: the scopes to ask for, in place of those that the server names.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scopes: Option<Vec<String>>,
    /// With `oauth` and `token_endpoint`: where a user signs in. The two replace discovery.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(example = "https://id.example.com/oauth2/authorize")]
    pub authorization_endpoint: Option<String>,
    /// With `client_id`: where tokens are fetched, in place of discovery. Changing it sets `client_secret` and every
    /// login aside.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(example = "https://id.example.com/oauth2/token")]
    pub token_endpoint: Option<String>,
    /// With `oauth` and `token_endpoint`: where tokens are revoked. Changing it sets `client_secret` and every login
    /// aside.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(example = "https://id.example.com/oauth2/revoke")]
    pub revocation_endpoint: Option<String>,
    /// More parameters for a login, or for the token request of `client_credentials`. A `null` leaves out one that
    /// Toolway would send, also in a PATCH. They are not secret.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(example = json!({"access_type": "offline", "resource": null}))]
    pub authorization_params: Option<BTreeMap<String, Option<String>>>,
}

/// A kind of credential.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum AuthKind {
    /// `Authorization: Bearer`.
    Bearer,
    /// Any headers.
    Headers,
    /// OAuth 2.1, with a login in a browser.
    Oauth,
    /// OAuth 2.1, with the client's own secret and no user.
    ClientCredentials,
}

impl Auth {
    /// One of this kind, with nothing else set.
    pub fn new(kind: AuthKind) -> Self {
        Self {
            kind,
            per_user: false,
            token: None,
            headers: None,
            client_id: None,
            client_secret: None,
            scopes: None,
            authorization_endpoint: None,
            token_endpoint: None,
            revocation_endpoint: None,
            authorization_params: None,
        }
    }

    pub(crate) fn bearer(token: Secret) -> Self {
        Self { token: Some(token), ..Self::new(AuthKind::Bearer) }
    }

    pub(crate) fn with_headers(headers: Secrets) -> Self {
        Self { headers: Some(headers), ..Self::new(AuthKind::Headers) }
    }

    /// Whether it has a token or headers of its own.
    pub(crate) fn has_secret(&self) -> bool {
        self.token.is_some() || self.headers.is_some()
    }

    /// What stored secrets and grants are good for. It includes each configured endpoint that they would be sent to.
    pub(super) fn identity(&self) -> (AuthKind, Option<&str>, [Option<Url>; 2]) {
        let endpoints = [&self.token_endpoint, &self.revocation_endpoint].map(|url| url.as_ref()?.parse().ok());
        (self.kind, self.client_id.as_deref(), endpoints)
    }

    /// The settings that take the place of discovery.
    pub(crate) fn overrides(&self) -> Overrides {
        let mut overrides = Overrides::default();
        overrides.scopes = self.scopes.clone();
        overrides.authorization_endpoint = self.authorization_endpoint.clone();
        overrides.token_endpoint = self.token_endpoint.clone();
        overrides.revocation_endpoint = self.revocation_endpoint.clone();
        overrides.authorization_params = self.authorization_params.clone().unwrap_or_default();
        overrides
    }

    /// What tenants see of a shared server's `auth`.
    pub(super) fn without_overrides(self) -> Self {
        Self {
            authorization_endpoint: None,
            token_endpoint: None,
            revocation_endpoint: None,
            authorization_params: None,
            ..self
        }
    }

    /// A merge patch removes a member that it sets to `null`. For one of our own parameters, `null` has to be stored.
    pub(super) fn keep_omissions_of(&mut self, patch: &Value) {
        for name in Overrides::OPTIONAL_PARAMS {
            if patch["authorization_params"].get(name).is_some_and(Value::is_null) {
                self.authorization_params.get_or_insert_default().insert(name.to_owned(), None);
            }
        }
    }

    /// Checks it for the server at `url`. A missing secret is no fault here: it can be given later.
    pub(super) fn check(&mut self, url: &Url) -> Result<()> {
        let is_login = self.kind == AuthKind::Oauth;
        let is_machine = self.kind == AuthKind::ClientCredentials;
        let is_oauth = is_login || is_machine;
        // People paste a line break with a secret, and write several scopes in one string.
        self.client_id = self.client_id.as_ref().map(|id| id.trim().to_owned());
        self.client_secret = self.client_secret.as_ref().map(|secret| secret.expose().trim().to_owned().into());
        self.client_secret.take_if(|secret| secret.expose().is_empty());
        self.scopes = self.scopes.as_ref().map(|all| all.join(" ").split_whitespace().map(str::to_owned).collect());
        let faults = [
            (self.token.is_some() && self.kind != AuthKind::Bearer, "`auth.token` needs the type `bearer`"),
            (self.headers.is_some() && self.kind != AuthKind::Headers, "`auth.headers` needs the type `headers`"),
            (
                (self.client_id.is_some() || self.scopes.is_some()) && !is_oauth,
                "`auth.client_id` and `auth.scopes` need the type `oauth` or `client_credentials`",
            ),
            (self.client_id.as_deref() == Some(""), "`auth.client_id` is empty"),
            (self.client_secret.is_some() && self.client_id.is_none(), "`auth.client_secret` needs `auth.client_id`"),
            (is_machine && self.client_id.is_none(), "the type `client_credentials` needs `auth.client_id`"),
            (is_machine && self.per_user, "the type `client_credentials` has no user, so it cannot be `per_user`"),
            (
                self.scopes.iter().flatten().any(|scope| !scope.chars().all(|it| it.is_ascii_graphic())),
                "`auth.scopes` may hold only visible ASCII",
            ),
            (
                (self.token_endpoint.is_some() || self.authorization_params.is_some()) && !is_oauth,
                "`auth.token_endpoint` and `auth.authorization_params` need the type `oauth` or `client_credentials`",
            ),
            (
                (self.authorization_endpoint.is_some() || self.revocation_endpoint.is_some()) && !is_login,
                "`auth.authorization_endpoint` and `auth.revocation_endpoint` need the type `oauth`",
            ),
            (
                is_login && self.authorization_endpoint.is_some() != self.token_endpoint.is_some(),
                "a login needs both `auth.authorization_endpoint` and `auth.token_endpoint`, or neither",
            ),
            (
                self.token_endpoint.is_some() && self.client_id.is_none(),
                "`auth.token_endpoint` needs the `auth.client_id` of a client that is registered there",
            ),
        ];
        if let Some((_, fault)) = faults.into_iter().find(|(is_there, _)| *is_there) {
            return Err(Error::invalid(fault));
        }
        self.overrides().check(url).map_err(|error| Error::invalid(error.to_string()))?;
        self.headers().map(drop)
    }

    /// The headers that go with every request.
    pub(crate) fn headers(&self) -> Result<HeaderMap> {
        match (self.token.as_ref().map(|token| token.expose().trim()), &self.headers) {
            (Some(""), _) => Err(Error::invalid("`auth.token` is empty")),
            (Some(token), _) => {
                Ok([(AUTHORIZATION, headers::value("auth.token", &format!("Bearer {token}"))?)].into_iter().collect())
            }
            (None, given) => headers::parse("auth.headers", given.as_ref()),
        }
    }
}
