//! Signs in to a server through the browser, using OAuth with PKCE.

use std::fmt::Display;

use toolway_mcp::{
    Endpoint, Options,
    oauth::{Challenge, Discovery, Grant, Registration},
};

use super::{OauthLogin, TokenError};
use crate::client::{
    browser::CallbackListener,
    error::{Error, Exit, Result},
    network,
    terminal::Spinner,
};

fn failed(cause: impl Display) -> Error {
    Exit::Connection.because(format_args!("cannot sign in to the server: {cause}"))
}

impl OauthLogin {
    /// Signs in if `token_error` calls for it, unless another command has done so in the meantime. `endpoint` must send
    /// no token, because it is used to get the server's challenge.
    pub(super) async fn sign_in(&self, token_error: &TokenError, endpoint: &Endpoint, options: &Options) -> Result {
        let (rejected, challenge) = match token_error {
            TokenError::LoginNeeded { rejected, challenge } => (rejected, challenge),
            TokenError::Failed(error) => return Err(error.clone()),
        };

        let lock = Spinner::new("Waiting for another command's login").during(self.tokens.lock()).await?;
        let earlier = self.stored();
        if earlier.as_ref().is_some_and(|grant| Some(grant.header()) != *rejected) {
            return Ok(());
        }

        let http = network::client()?;
        let listener = CallbackListener::listen(self.client.callback_port).await?;
        let begin = async {
            let challenge = match challenge {
                Some(challenge) => Some(challenge.clone()),
                None if self.overrides.needs_challenge() => {
                    Challenge::fetch_from(endpoint, options).await.map_err(failed)?
                }
                None => None,
            };
            let discovery = Discovery::fetch_with(&http, &self.server, challenge.as_ref(), &self.overrides).await;
            let mut discovery = discovery.map_err(failed)?;
            discovery.scopes = scopes(&discovery, challenge.as_ref(), earlier.as_ref());
            let client = match self.known_client(&discovery, earlier.as_ref())? {
                Some(client) => client,
                None => discovery.register(&http, &listener.url).await.map_err(failed)?,
            };
            discovery.begin(client, &listener.url, discovery.scopes.clone(), &listener.state).map_err(failed)
        };

        let (page, pending) = Spinner::new("Preparing the login").during(begin).await?;
        let grant = pending.finish(&http, &listener.open_and_wait(&page).await?).await.map_err(failed)?;
        self.tokens.write(&grant, &lock)
    }

    fn known_client(&self, discovery: &Discovery, earlier: Option<&Grant>) -> Result<Option<Registration>> {
        let Some(id) = &self.client.id else { return Ok(None) };
        let secret = self.client.secret.as_ref().map(|secret| secret.text()).transpose()?;
        // Refuse a changed issuer. Otherwise a server could have the client secret sent to an issuer of its choice.
        if secret.is_some() && earlier.is_some_and(|grant| !discovery.has_issuer(grant.issuer())) {
            let issuer = discovery.issuer();
            let [file, _] = self.tokens.files();
            let advice = format!("to send it the `client_secret`, delete {}", file.display());
            return Err(failed(format_args!("it now names another issuer, {issuer}; {advice}")));
        }
        Ok(Some(discovery.known_client(&id.text()?, secret.as_deref())))
    }
}

/// Returns the scopes to request. When the server demands another scope, those granted earlier are requested again so
/// that they are not lost.
fn scopes(discovery: &Discovery, challenge: Option<&Challenge>, earlier: Option<&Grant>) -> Vec<String> {
    let mut scopes = discovery.scopes.clone();
    if let Some(challenge) = challenge.filter(|it| it.lacks_scope) {
        let kept = earlier.filter(|grant| discovery.has_issuer(grant.issuer())).map_or(&[][..], Grant::scopes_to_keep);
        scopes.extend(challenge.scopes.iter().chain(kept).cloned());
    }
    scopes.sort();
    scopes.dedup();
    scopes
}
