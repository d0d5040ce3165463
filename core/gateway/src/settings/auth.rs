//! The `auth` setting of a server: which kind of credential it gets, and how.

use std::collections::BTreeMap;

use http::{HeaderMap, header::AUTHORIZATION};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use toolway_mcp::oauth::Overrides;
use url::Url;
use utoipa::ToSchema;

use super::Secrets;
use crate::base::{Error, Result, Secret, headers};

/// The credential that Toolway sends to a server.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Auth {
    /// The kind of credential.
    #[serde(rename = "type")]
    pub kind: AuthKind,
    /// Whether each end user brings their own credential. The tenant's credential is then used only for callers that
    /// act as no user.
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
    /// With `oauth` or `client_credentials`: the OAuth client's id. If it is left out with `oauth`, Toolway registers a
    /// client itself.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub client_id: Option<String>,
    /// With `client_id`: the OAuth client's secret.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(write_only, value_type = Option<String>)]
    pub client_secret: Option<Secret>,
    /// With `oauth` or `client_credentials`: the scopes to ask for, in place of those that the server names.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scopes: Option<Vec<String>>,
    /// With `oauth` and `token_endpoint`: the URL at which a user signs in. Together, the two endpoints replace
    /// discovery.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(example = "https://id.example.com/oauth2/authorize")]
    pub authorization_endpoint: Option<String>,
    /// With `client_id`: the URL from which tokens are fetched, in place of discovery. If it changes, `client_secret`
    /// and every stored login are set aside: kept for 7 days, but not used.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(example = "https://id.example.com/oauth2/token")]
    pub token_endpoint: Option<String>,
    /// With `oauth` and `token_endpoint`: the URL at which tokens are revoked. If it changes, `client_secret` and every
    /// stored login are set aside: kept for 7 days, but not used.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(example = "https://id.example.com/oauth2/revoke")]
    pub revocation_endpoint: Option<String>,
    /// Extra parameters for a login, or for the token request of `client_credentials`. Set a parameter that Toolway
    /// would send to `null` to leave it out; that also works in a PATCH. The parameters are not secret.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(example = json!({"access_type": "offline", "resource": null}))]
    pub authorization_params: Option<BTreeMap<String, Option<String>>>,
}

/// A kind of credential.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum AuthKind {
    /// A token, sent as `Authorization: Bearer`.
    Bearer,
    /// Any HTTP headers.
    Headers,
    /// OAuth 2.1, with a login in a browser.
    Oauth,
    /// OAuth 2.1, with the client's own secret and no user.
    ClientCredentials,
    /// A short-lived JWT that Toolway signs, and that names the tenant, the end user and their attributes.
    Identity,
}

/// The settings that decide who receives stored secrets and OAuth grants. If any of them changes, those are set aside.
#[derive(PartialEq)]
pub(super) struct AuthIdentity<'a> {
    kind: AuthKind,
    client_id: Option<&'a str>,
    token_endpoint: Option<Url>,
    revocation_endpoint: Option<Url>,
}

impl Auth {
    /// Settings of this kind, with nothing else set.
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

    /// Whether the settings themselves hold a token or headers.
    pub(crate) fn has_secret(&self) -> bool {
        self.token.is_some() || self.headers.is_some()
    }

    pub(super) fn identity(&self) -> AuthIdentity<'_> {
        AuthIdentity {
            kind: self.kind,
            client_id: self.client_id.as_deref(),
            token_endpoint: self.token_endpoint.as_ref().and_then(|url| url.parse().ok()),
            revocation_endpoint: self.revocation_endpoint.as_ref().and_then(|url| url.parse().ok()),
        }
    }

    /// The settings that take the place of OAuth discovery.
    pub(crate) fn overrides(&self) -> Overrides {
        let mut overrides = Overrides::default();
        overrides.scopes = self.scopes.clone();
        overrides.authorization_endpoint = self.authorization_endpoint.clone();
        overrides.token_endpoint = self.token_endpoint.clone();
        overrides.revocation_endpoint = self.revocation_endpoint.clone();
        overrides.authorization_params = self.authorization_params.clone().unwrap_or_default();
        overrides
    }

    pub(super) fn without_secrets(self) -> Self {
        Self { token: None, headers: None, client_secret: None, ..self }
    }

    /// Removes the settings that tenants may not see on a shared server.
    pub(super) fn without_overrides(self) -> Self {
        Self {
            authorization_endpoint: None,
            token_endpoint: None,
            revocation_endpoint: None,
            authorization_params: None,
            ..self
        }
    }

    /// Puts back the `null`s of a merge patch. Merging removes a member that is set to `null`, but for a parameter that
    /// Toolway sends by default, `null` means "leave it out" and has to be stored.
    pub(super) fn keep_null_params_of(&mut self, patch: &Value) {
        for name in Overrides::OPTIONAL_PARAMS {
            if patch["authorization_params"].get(name).is_some_and(Value::is_null) {
                self.authorization_params.get_or_insert_default().insert(name.to_owned(), None);
            }
        }
    }

    /// Cleans up what people paste: a line break after an id or a secret, and several scopes in one string.
    pub(super) fn normalize(&mut self) {
        self.client_id = self.client_id.as_ref().map(|id| id.trim().to_owned());
        self.client_secret = self.client_secret.as_ref().map(|secret| secret.expose().trim().to_owned().into());
        self.client_secret.take_if(|secret| secret.expose().is_empty());
        self.scopes = self.scopes.as_ref().map(|all| all.join(" ").split_whitespace().map(str::to_owned).collect());
    }

    /// Checks the settings for the server at `url`. A missing secret is not an error, since it can be stored later.
    pub(super) fn check(&self, url: &Url) -> Result<()> {
        let is_login = self.kind == AuthKind::Oauth;
        let is_machine = self.kind == AuthKind::ClientCredentials;
        let is_oauth = is_login || is_machine;

        let problems = [
            (self.token.is_some() && self.kind != AuthKind::Bearer, "`auth.token` needs the type `bearer`"),
            (self.headers.is_some() && self.kind != AuthKind::Headers, "`auth.headers` needs the type `headers`"),
            (
                (self.client_id.is_some() || self.scopes.is_some()) && !is_oauth,
                "`auth.client_id` and `auth.scopes` need the type `oauth` or `client_credentials`",
            ),
            (self.client_id.as_deref() == Some(""), "`auth.client_id` is empty"),
            (self.client_secret.is_some() && self.client_id.is_none(), "`auth.client_secret` needs `auth.client_id`"),
            (is_machine && self.client_id.is_none(), "the type `client_credentials` needs `auth.client_id`"),
            (
                self.kind == AuthKind::Identity && self.per_user,
                "with the type `identity`, users bring no credentials; drop `auth.per_user`",
            ),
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
        if let Some((_, message)) = problems.into_iter().find(|(applies, _)| *applies) {
            return Err(Error::invalid(message));
        }

        self.overrides().check(url).map_err(|error| Error::invalid(error.to_string()))?;
        self.headers().map(drop)
    }

    /// The headers to send with every request to the server.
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
