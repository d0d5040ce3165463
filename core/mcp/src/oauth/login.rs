//! The authorization code flow, with PKCE.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use url::Url;

use super::{Discovery, Error, Grant, Registration, discovery::lists, grant::Terms};

const OFFLINE: &str = "offline_access";

/// A login whose user is at the authorization server.
#[derive(Clone, Serialize, Deserialize)]
pub struct Pending {
    terms: Terms,
    redirect_uri: Url,
    verifier: String,
    needs_iss: bool,
}

/// The query with which a browser comes back.
#[derive(Default, Deserialize)]
#[non_exhaustive]
pub struct Callback {
    /// What [`Discovery::begin`] was given. Its caller finds the [`Pending`] login by it.
    pub state: Option<String>,
    /// The authorization code.
    pub code: Option<String>,
    /// Who is answering, by RFC 9207.
    pub iss: Option<String>,
    /// Why there is no code.
    pub error: Option<String>,
    /// The same, for people.
    pub error_description: Option<String>,
}

impl Discovery {
    /// Gives the URL to open in the user's browser. `state` has to be unguessable.
    ///
    /// # Errors
    /// The authorization server has no login, or does not protect it with PKCE.
    pub fn begin(
        &self,
        client: Registration,
        redirect_uri: &Url,
        mut scopes: Vec<String>,
        state: &str,
    ) -> Result<(Url, Pending), Error> {
        let metadata = &self.metadata;
        let has_pkce = lists(metadata.code_challenge_methods_supported.as_ref(), "S256");
        let mut url = metadata.authorization_endpoint.clone().filter(|_| has_pkce).ok_or_else(|| {
            Error::Invalid("its authorization server does not declare a login with PKCE and S256".into())
        })?;
        // Alone, it would take the place of the default scopes.
        if !scopes.is_empty() && lists(metadata.scopes_supported.as_ref(), OFFLINE) && !lists(Some(&scopes), OFFLINE) {
            scopes.push(OFFLINE.into());
        }
        let verifier = URL_SAFE_NO_PAD.encode(rand::random::<[u8; 32]>());
        url.query_pairs_mut()
            .extend_pairs([
                ("response_type", "code"),
                ("client_id", &client.id),
                ("redirect_uri", redirect_uri.as_str()),
                ("state", state),
                ("code_challenge", &URL_SAFE_NO_PAD.encode(Sha256::digest(&verifier))),
                ("code_challenge_method", "S256"),
                ("resource", &self.resource),
            ])
            .extend_pairs((!scopes.is_empty()).then(|| ("scope", scopes.join(" "))))
            // OpenID Connect ignores `offline_access` without it.
            .extend_pairs(lists(Some(&scopes), OFFLINE).then_some(("prompt", "consent")));
        let needs_iss = metadata.authorization_response_iss_parameter_supported == Some(true);
        Ok((
            url,
            Pending { terms: self.terms(client, scopes), redirect_uri: redirect_uri.clone(), verifier, needs_iss },
        ))
    }
}

impl Pending {
    /// Exchanges the code for tokens.
    ///
    /// # Errors
    /// The answer is not the expected issuer's, the user has refused, or the exchange fails.
    pub async fn finish(self, http: &toolway_egress::Client, callback: &Callback) -> Result<Grant, Error> {
        if callback.iss.as_ref().map_or(self.needs_iss, |issuer| *issuer != self.terms.issuer) {
            return Err(Error::Invalid("the answer's `iss` is not the authorization server that was asked".into()));
        }
        if let Some(code) = &callback.error {
            return Err(Error::refused(code, callback.error_description.as_deref().unwrap_or_default()));
        }
        let code = callback.code.as_deref().ok_or_else(|| Error::Invalid("the answer has no `code`".into()))?;
        let form = [("code", code), ("code_verifier", &self.verifier), ("redirect_uri", self.redirect_uri.as_str())];
        self.terms.request(http, "authorization_code", &form).await
    }
}
