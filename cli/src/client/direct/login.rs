//! Signs in to a server with the browser, by OAuth with PKCE.

use std::fmt::Display;

use toolway_mcp::{
    Endpoint, Options,
    oauth::{Challenge, Discovery, Grant, Registration},
};

use super::{Account, Lapse};
use crate::client::{
    browser::Return,
    error::{Error, Exit, Result},
    network,
    terminal::Spinner,
};

fn failed(cause: impl Display) -> Error {
    Exit::Connection.because(format_args!("cannot sign in to the server: {cause}"))
}

impl Account {
    /// Signs in, if that is the cure and no other command has done it meanwhile. `endpoint` sends no token.
    pub(super) async fn recover(&self, lapse: &Lapse, endpoint: &Endpoint, options: &Options) -> Result {
        let (unusable, challenge) = match lapse {
            Lapse::Login(unusable, challenge) => (unusable, challenge),
            Lapse::Failed(error) => return Err(error.clone()),
        };
        let lock = Spinner::new("Waiting for another command's login").during(self.tokens.lock()).await?;
        let earlier = self.stored();
        if earlier.as_ref().is_some_and(|grant| Some(grant.header()) != *unusable) {
            return Ok(());
        }
        let (http, back) = (network::client()?, Return::listen(self.client.callback_port).await?);
        let begin = async {
            let challenge = match challenge {
                Some(challenge) => Some(challenge.clone()),
                None if self.overrides.needs_challenge() => {
                    Challenge::provoke(endpoint, options).await.map_err(failed)?
                }
                None => None,
            };
            let discovery = Discovery::fetch_with(&http, &self.server, challenge.as_ref(), &self.overrides).await;
            let mut discovery = discovery.map_err(failed)?;
            discovery.scopes = scopes(&discovery, challenge.as_ref(), earlier.as_ref());
            let client = match self.known_client(&discovery, earlier.as_ref())? {
                Some(client) => client,
                None => discovery.register(&http, &back.url).await.map_err(failed)?,
            };
            discovery.begin(client, &back.url, discovery.scopes.clone(), &back.state).map_err(failed)
        };
        let (page, pending) = Spinner::new("Preparing the login").during(begin).await?;
        let grant = pending.finish(&http, &back.visit(&page).await?).await.map_err(failed)?;
        self.tokens.write(&grant, &lock)
    }

    fn known_client(&self, discovery: &Discovery, earlier: Option<&Grant>) -> Result<Option<Registration>> {
        let Some(id) = &self.client.id else { return Ok(None) };
        let secret = self.client.secret.as_ref().map(|secret| secret.text()).transpose()?;
        // Otherwise a server could have the secret sent to an issuer of its choice.
        if secret.is_some() && earlier.is_some_and(|grant| !discovery.has_issuer(grant.issuer())) {
            let (issuer, [file, _]) = (discovery.issuer(), self.tokens.files());
            let cure = format!("to send it the `client_secret`, delete {}", file.display());
            return Err(failed(format_args!("it now names another issuer, {issuer}; {cure}")));
        }
        Ok(Some(discovery.known_client(&id.text()?, secret.as_deref())))
    }
}

/// A login for one more scope must not lose those that were granted.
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
