//! Keeps a login's access token usable.

use std::{sync::Arc, time::SystemTime};

use futures_util::future::BoxFuture;
use http::HeaderValue;
use toolway_gateway::servers::Scrubber;
use toolway_mcp::{
    ErrorKind,
    oauth::{self, Authorizer, Challenge, Grant, Overrides, Unauthorized},
};
use url::Url;

use super::Tokens;
use crate::client::{
    config::{OauthClient, Setting},
    error::{Error, Exit},
    network,
};

/// The file is the only truth, so that commands which run at once agree.
#[derive(Clone)]
pub(super) struct Account {
    pub(super) server: Url,
    pub(super) client: OauthClient,
    pub(super) overrides: Overrides,
    pub(super) tokens: Tokens,
    /// Learns each token that is sent.
    scrubber: Scrubber,
}

/// Why there is no token to send.
#[derive(Clone, Debug, thiserror::Error)]
pub(super) enum Lapse {
    /// With the header that does not do, and what the server has said about it.
    #[error("the server does not accept the login")]
    Login(Option<HeaderValue>, Option<Challenge>),
    #[error(transparent)]
    Failed(#[from] Error),
}

fn has_passed(time: Option<SystemTime>) -> bool {
    time.is_some_and(|time| time <= SystemTime::now())
}

/// The settings that take the place of discovery, with their variables expanded.
fn overrides_of(client: &OauthClient, server: &Url) -> Result<Overrides, Error> {
    let text = |setting: &Option<Setting>| setting.as_ref().map(Setting::text).transpose();
    let mut overrides = Overrides::default();
    overrides.scopes = (!client.scopes.is_empty()).then(|| client.scopes.clone());
    overrides.authorization_endpoint = text(&client.authorization_endpoint)?;
    overrides.token_endpoint = text(&client.token_endpoint)?;
    overrides.revocation_endpoint = text(&client.revocation_endpoint)?;
    for (name, value) in &client.authorization_params {
        overrides.authorization_params.insert(name.clone(), text(value)?);
    }
    overrides.check(server).map_err(|error| Exit::Configuration.because(error))?;
    if client.token_endpoint.is_some() && (client.id.is_none() || client.authorization_endpoint.is_none()) {
        let fault = "`auth.token_endpoint` needs `auth.client_id` and `auth.authorization_endpoint`";
        return Err(Exit::Configuration.because(fault));
    }
    Ok(overrides)
}

impl Account {
    pub(super) fn new(server: Url, client: OauthClient, tokens: Tokens, scrubber: Scrubber) -> Result<Self, Error> {
        Ok(Self { overrides: overrides_of(&client, &server)?, server, client, tokens, scrubber })
    }

    /// A login from before `auth.token_endpoint` was changed is none.
    pub(super) fn stored(&self) -> Option<Grant> {
        self.tokens.read(&self.server).filter(|grant| grant.fits(&self.overrides))
    }

    pub(super) fn stored_header(&self) -> Option<HeaderValue> {
        self.stored().map(|grant| grant.header())
    }

    /// Asks the issuer to end the stored login, if there is one.
    pub(super) async fn revoke(&self) -> Result<(), Error> {
        let _lock = self.tokens.lock().await?;
        let Some(mut grant) = self.stored() else { return Ok(()) };
        self.use_configured_secret(&mut grant)?;
        grant.revoke(&network::client()?).await.map_err(|error| Exit::Connection.because(error))
    }

    /// The secret of a client that is registered beforehand may have changed since the login.
    fn use_configured_secret(&self, grant: &mut Grant) -> Result<(), Error> {
        if let Some(secret) = self.client.secret.as_ref().filter(|_| self.client.id.is_some()) {
            grant.client_mut().secret = Some(secret.text()?);
        }
        Ok(())
    }

    /// The header that sends this login's access token.
    fn header_of(&self, grant: &Grant) -> HeaderValue {
        self.scrubber.learn(grant.access_token());
        grant.header()
    }

    /// The header to send, which is not the one that was `refused`.
    pub(super) async fn usable(&self, refused: Option<HeaderValue>) -> Result<HeaderValue, Lapse> {
        let grant = self.stored().ok_or(Lapse::Login(None, None))?;
        if !has_passed(grant.renew_at()) && refused != Some(grant.header()) {
            return Ok(self.header_of(&grant));
        }
        // On a task of its own, so that a request which is given up does not lose the new refresh token.
        let refreshing = tokio::spawn(self.clone().refresh(grant.header(), refused.is_some()));
        refreshing.await.map_err(|error| Exit::Internal.because(error))?
    }

    async fn refresh(self, old: HeaderValue, was_refused: bool) -> Result<HeaderValue, Lapse> {
        let lock = self.tokens.lock().await?;
        let mut grant = self.stored().ok_or(Lapse::Login(None, None))?;
        if grant.header() != old {
            return Ok(self.header_of(&grant));
        }
        self.use_configured_secret(&mut grant)?;
        match grant.refreshed(&network::client()?).await {
            Ok(new) => Ok(self.tokens.write(&new, &lock).map(|()| self.header_of(&new))?),
            Err(_) if !was_refused && !has_passed(grant.expires_at()) => Ok(self.header_of(&grant)),
            // A new login would fail as well, and this one may work again later.
            Err(error @ (oauth::Error::Network(_) | oauth::Error::Unavailable(_))) => {
                Err(Exit::Connection.because(format_args!("cannot refresh the login: {error}")).into())
            }
            Err(_) => Err(Lapse::Login(Some(old), None)),
        }
    }

    /// What a failed request says about the login, if anything.
    pub(super) fn lapse_in(&self, error: &toolway_mcp::Error) -> Option<Lapse> {
        match error.kind() {
            ErrorKind::Credential(cause) => cause.downcast_ref().cloned(),
            _ => error.challenge().map(|challenge| Lapse::Login(self.stored_header(), Some(challenge.clone()))),
        }
    }
}

impl Authorizer for Account {
    fn header(&self) -> BoxFuture<'_, Result<HeaderValue, Unauthorized>> {
        Box::pin(async { self.usable(None).await.map_err(|lapse| Arc::new(lapse) as Unauthorized) })
    }

    fn replace<'a>(
        &'a self,
        sent: &'a HeaderValue,
        challenge: &'a Challenge,
    ) -> BoxFuture<'a, Result<HeaderValue, Unauthorized>> {
        Box::pin(async {
            let login = Lapse::Login(Some(sent.clone()), Some(challenge.clone()));
            // A refresh adds no scope.
            let renewed =
                if challenge.lacks_scope { Err(login.clone()) } else { self.usable(Some(sent.clone())).await };
            renewed.map_err(|lapse| {
                Arc::new(if matches!(lapse, Lapse::Login(..)) { login } else { lapse }) as Unauthorized
            })
        })
    }
}
