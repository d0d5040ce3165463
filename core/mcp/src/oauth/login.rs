//! The authorization code flow, with PKCE.

use std::collections::BTreeMap;

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use url::Url;

use super::{Discovery, Error, Grant, Registration, grant::GrantParams, includes, metadata::Metadata};

const OFFLINE: &str = "offline_access";
const GOOGLE: &str = "accounts.google.com";

/// A login that has begun, and waits for the user's browser to return from the authorization server.
#[derive(Clone, Serialize, Deserialize)]
pub struct Pending {
    terms: GrantParams,
    redirect_uri: Url,
    verifier: String,
    needs_iss: bool,
}

/// The query parameters with which the browser returns to the redirect URI.
#[derive(Default, Deserialize)]
#[non_exhaustive]
pub struct Callback {
    /// The `state` that was passed to [`Discovery::begin`]. The caller uses it to find the [`Pending`] login.
    pub state: Option<String>,
    /// The authorization code.
    pub code: Option<String>,
    /// The issuer that sent this response (RFC 9207).
    pub iss: Option<String>,
    /// The error code, if the login failed.
    pub error: Option<String>,
    /// A human-readable description of the error.
    pub error_description: Option<String>,
}

impl Discovery {
    /// Whether the authorization server is Google's, which does not support `offline_access`. It issues a refresh token
    /// only for `access_type=offline`, and only when it shows its consent page.
    fn is_google(&self) -> bool {
        let endpoint = self.metadata.authorization_endpoint.iter().flatten().next();
        endpoint.is_some_and(|url| url.host_str() == Some(GOOGLE)) || self.has_issuer(&format!("https://{GOOGLE}"))
    }

    /// Whether the user's settings turn off the parameter `param`.
    pub(super) fn omits(&self, param: &str) -> bool {
        self.params.get(param).is_some_and(Option::is_none)
    }

    /// The scopes that a login requests in order to get `scopes` and a refresh token.
    pub(super) fn login_scopes(&self, mut scopes: Vec<String>) -> Vec<String> {
        drop_default_beside_named(&mut scopes);
        if self.omits("scope") {
            scopes.clear();
        }

        if self.is_google() {
            scopes.retain(|scope| scope != OFFLINE);
            return scopes;
        }

        // Never request `offline_access` alone: it would replace the server's default scopes.
        if !scopes.is_empty() && includes(&self.metadata.scopes, OFFLINE) && !includes(&scopes, OFFLINE) {
            scopes.push(OFFLINE.into());
        }
        scopes
    }

    /// The login parameters that the user's settings can override. A value of `None` means that the parameter is
    /// omitted.
    fn optional_params<'a>(&'a self, endpoint: &Url, scopes: &[String]) -> BTreeMap<&'a str, Option<&'a str>> {
        let mut params = BTreeMap::new();
        // OpenID Connect ignores `offline_access` without `prompt=consent`.
        if self.is_google() || includes(scopes, OFFLINE) {
            params.insert("prompt", Some("consent"));
        }

        if self.is_google() {
            params.insert("access_type", Some("offline"));
        }

        params.retain(|name, _| !endpoint.query_pairs().any(|(own, _)| own == *name));
        params.insert("resource", Some(self.resource.as_str()));
        params.extend(self.params.iter().map(|(name, value)| (name.as_str(), value.as_deref())));
        params
    }

    /// Starts a login, and returns the URL to open in the user's browser. `state` must be unguessable.
    ///
    /// # Errors
    /// The authorization server has no usable authorization endpoint, or does not support PKCE with S256.
    pub fn begin(
        &self,
        client: Registration,
        redirect_uri: &Url,
        scopes: Vec<String>,
        state: &str,
    ) -> Result<(Url, Pending), Error> {
        let no_login = || Error::needs_endpoints("its authorization server has no `authorization_endpoint`");
        let endpoint = self.metadata.authorization_endpoint.clone().ok_or_else(no_login)??;
        if !self.metadata.has_pkce {
            return Err(Error::needs_endpoints("its authorization server does not declare PKCE with S256"));
        }

        let scopes = self.login_scopes(scopes);
        let verifier = URL_SAFE_NO_PAD.encode(rand::random::<[u8; 32]>());
        let scope = scopes.join(" ");
        let challenge = URL_SAFE_NO_PAD.encode(Sha256::digest(&verifier));
        let mut params = self.optional_params(&endpoint, &scopes);
        if !scope.is_empty() {
            params.insert("scope", Some(scope.as_str()));
        }

        params.extend([
            ("response_type", Some("code")),
            ("client_id", Some(client.id.as_str())),
            ("redirect_uri", Some(redirect_uri.as_str())),
            ("state", Some(state)),
            ("code_challenge", Some(challenge.as_str())),
            ("code_challenge_method", Some("S256")),
        ]);

        // The endpoint keeps its own query, but no parameter may appear twice (RFC 6749, section 3.1).
        let mut url = endpoint.clone();
        url.query_pairs_mut()
            .clear()
            .extend_pairs(endpoint.query_pairs().filter(|(name, _)| !params.contains_key(&**name)))
            .extend_pairs(params.iter().filter_map(|(name, value)| Some((*name, (*value)?))));
        let terms = self.grant_params(client, scopes);
        let needs_iss = self.metadata.sends_iss;
        Ok((url, Pending { terms, redirect_uri: redirect_uri.clone(), verifier, needs_iss }))
    }
}

impl Pending {
    /// Exchanges the code for tokens.
    ///
    /// # Errors
    /// The callback is not from the expected issuer, the user has declined, or the token request fails.
    pub async fn finish(self, http: &toolway_egress::Client, callback: &Callback) -> Result<Grant, Error> {
        if !self.is_expected_issuer(http, callback.iss.as_deref()).await? {
            return Err(Error::Invalid("the answer's `iss` is not the authorization server that was asked".into()));
        }
        if let Some(code) = callback.error.as_ref().filter(|code| !code.is_empty()) {
            return Err(Error::refused(code, callback.error_description.as_deref().unwrap_or_default()));
        }
        let code = callback.code.as_deref().ok_or_else(|| Error::Invalid("the answer has no `code`".into()))?;
        let form = [("code", code), ("code_verifier", &self.verifier), ("redirect_uri", self.redirect_uri.as_str())];
        self.terms.request_first(http, "authorization_code", &form).await
    }

    /// Checks the callback's `iss` (RFC 9207), so that a code is never sent to a server that did not issue it.
    async fn is_expected_issuer(&self, http: &toolway_egress::Client, iss: Option<&str>) -> Result<bool, Error> {
        let Some(iss) = iss else { return Ok(!self.needs_iss) };
        let Some(configured) = &self.terms.configured else { return Ok(iss == self.terms.issuer) };

        // With configured endpoints the issuer is unknown. Accept `iss` if the token endpoint belongs to it: the two
        // share an origin, or its metadata names a token endpoint on that origin.
        let Ok(origin) = Url::parse(iss).map(|url| url.origin()) else { return Ok(false) };
        if origin == self.terms.token_endpoint.origin() {
            return Ok(true);
        }

        // `iss` comes from the browser, so fetch metadata only from the origin of the configured authorization
        // endpoint.
        if configured.authorization_endpoint.as_ref().is_none_or(|url| url.origin() != origin) {
            return Ok(false);
        }

        let metadata = Metadata::fetch(http, iss, &self.terms.server()?).await?;
        Ok(metadata.is_some_and(|it| it.token_endpoint.origin() == self.terms.token_endpoint.origin()))
    }
}

/// Removes `.default` scopes if there are also named ones, because Entra rejects the combination. It arises when a
/// step-up login or an earlier grant adds scopes.
fn drop_default_beside_named(scopes: &mut Vec<String>) {
    let is_default = |scope: &String| scope.ends_with("/.default");
    if scopes.iter().any(|it| !is_default(it) && !["openid", "profile", "email", OFFLINE].contains(&it.as_str())) {
        scopes.retain(|scope| !is_default(scope));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_scope_gives_way_only_to_a_named_one() {
        for (given, expected) in [
            ("api://crm/.default offline_access openid", "api://crm/.default offline_access openid"),
            ("api://crm/.default offline_access api://crm/Write", "offline_access api://crm/Write"),
            ("User.Read https://graph.example.com/.default", "User.Read"),
        ] {
            let mut scopes: Vec<_> = given.split(' ').map(str::to_owned).collect();
            drop_default_beside_named(&mut scopes);
            assert_eq!(scopes.join(" "), expected);
        }
    }
}
