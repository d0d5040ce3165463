//! Settings for an authorization server that does not follow the MCP specification.

use std::collections::BTreeMap;

use url::Url;

use super::{Error, metadata::Metadata, registration::SECRET_POST, urls::parse_secure};

const MAX_PARAMS: usize = 32;
const MAX_NAME_BYTES: usize = 64;
const MAX_VALUE_BYTES: usize = 2048;
/// Parameters that identify the client, protect the login, or could replace those that do.
const RESERVED_PARAMS: &str = "client_assertion client_assertion_type client_id client_secret code code_challenge \
    code_challenge_method code_verifier grant_type redirect_uri refresh_token request request_uri response_type state";

/// A user's settings that replace the results of discovery. The fields are named after a server's `auth` settings.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Overrides {
    /// The scopes to ask for, in place of those that the server names.
    pub scopes: Option<Vec<String>>,
    /// Where the browser is sent to log in. Requires `token_endpoint`.
    pub authorization_endpoint: Option<String>,
    /// Where tokens are requested. Setting it turns off the discovery of an authorization server.
    pub token_endpoint: Option<String>,
    /// Where tokens are revoked. Requires `token_endpoint`.
    pub revocation_endpoint: Option<String>,
    /// Extra parameters for a login or a client credentials request. A value of `None` removes one of
    /// [`Overrides::OPTIONAL_PARAMS`].
    pub authorization_params: BTreeMap<String, Option<String>>,
    /// Without `token_endpoint`: the issuer whose metadata has the endpoints, in place of the one that the server names.
    pub issuer: Option<String>,
}

impl Overrides {
    /// The parameters that this client adds to a login by itself, and that `authorization_params` can remove.
    pub const OPTIONAL_PARAMS: [&str; 4] = ["access_type", "prompt", "resource", "scope"];

    /// Whether discovery still needs the MCP server's [`Challenge`](super::Challenge), for the endpoints or the scopes.
    pub fn needs_challenge(&self) -> bool {
        self.token_endpoint.is_none() || self.scopes.is_none()
    }

    /// Validates the settings for the MCP server at `server`.
    ///
    /// # Errors
    /// An endpoint is not safe or lacks `token_endpoint`, or a parameter is reserved or too long.
    pub fn check(&self, server: &Url) -> Result<(), Error> {
        self.metadata(server)?;
        if self.authorization_params.len() > MAX_PARAMS {
            return Err(Error::Invalid(format!("`auth.authorization_params` may have {MAX_PARAMS} parameters")));
        }
        self.authorization_params.iter().try_for_each(|(name, value)| check_param(name, value.as_deref()))
    }

    /// The authorization server that the endpoints describe, if they are set.
    pub(super) fn metadata(&self, server: &Url) -> Result<Option<Metadata>, Error> {
        let token_endpoint = endpoint("token_endpoint", self.token_endpoint.as_deref(), server)?;
        let authorization = endpoint("authorization_endpoint", self.authorization_endpoint.as_deref(), server)?;
        let revocation = endpoint("revocation_endpoint", self.revocation_endpoint.as_deref(), server)?;
        match token_endpoint {
            // The issuer identifier is unknown, so use the token endpoint in its place.
            Some(url) => Ok(Some(Metadata {
                authorization_endpoint: authorization.map(Ok),
                revocation_endpoint: revocation.map(Ok),
                auth_methods: vec![SECRET_POST.into()],
                ..Metadata::assumed(url.to_string(), url)
            })),
            None if authorization.is_none() && revocation.is_none() => Ok(None),
            None => Err(Error::Invalid("the other endpoints in `auth` need `auth.token_endpoint`".into())),
        }
    }
}

fn endpoint(name: &str, text: Option<&str>, server: &Url) -> Result<Option<Url>, Error> {
    let Some(text) = text else { return Ok(None) };
    match parse_secure(text, server) {
        Some(url) if url.fragment().is_none() && text.len() <= MAX_VALUE_BYTES => Ok(Some(url)),
        _ => Err(Error::Invalid(format!(
            "`auth.{name}` must be an HTTPS URL of up to {MAX_VALUE_BYTES} bytes, with no user, password or fragment"
        ))),
    }
}

fn check_param(name: &str, value: Option<&str>) -> Result<(), Error> {
    let refuse = |why: String| Err(Error::Invalid(format!("`auth.authorization_params` {why}")));
    let is_plain = |it: char| it.is_ascii_alphanumeric() || "-._:".contains(it);
    if name.is_empty() || name.len() > MAX_NAME_BYTES || !name.chars().all(is_plain) {
        return refuse(format!("needs names of 1 to {MAX_NAME_BYTES} letters, digits and `-._:`"));
    }

    match (name.to_ascii_lowercase().as_str(), value) {
        (lower, _) if RESERVED_PARAMS.split(' ').any(|reserved| reserved == lower) => {
            refuse(format!("cannot change `{name}`, which the login depends on"))
        }
        ("scope", Some(_)) => refuse("cannot set `scope`; use `auth.scopes`".into()),
        ("response_mode", Some(mode)) if mode != "query" => refuse("can set `response_mode` only to `query`".into()),
        (_, Some(value)) if value.len() > MAX_VALUE_BYTES || value.contains(char::is_control) => {
            refuse(format!("needs a `{name}` of up to {MAX_VALUE_BYTES} bytes, with no control character"))
        }
        _ => Ok(()),
    }
}
