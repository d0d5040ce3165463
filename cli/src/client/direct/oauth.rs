//! Supplies the OAuth access token for a direct connection, and refreshes it when needed.

use std::{sync::Arc, time::SystemTime};

use futures_util::future::BoxFuture;
use http::HeaderValue;
use toolway_gateway::masking::Scrubber;
use toolway_mcp::{
    ErrorKind,
    oauth::{self, Authorizer, Challenge, Grant, Overrides, Unauthorized},
};
use url::Url;

use super::TokenFile;
use crate::client::{
    config::{OauthClient, Setting},
    error::{Error, Exit},
    network,
};

/// The OAuth login for one server. Tokens are read from the file on every use and never cached, so that commands that
/// run at the same time agree on them.
#[derive(Clone)]
pub(super) struct OauthLogin {
    pub(super) server: Url,
    pub(super) client: OauthClient,
    pub(super) overrides: Overrides,
    pub(super) tokens: TokenFile,
    /// Each token that is sent is added to this scrubber, so that it is masked in the output.
    scrubber: Scrubber,
}

/// Why there is no token to send.
#[derive(Clone, Debug, thiserror::Error)]
pub(super) enum TokenError {
    /// The user has to sign in.
    #[error("the server does not accept the login")]
    LoginNeeded {
        /// The `Authorization` header that no longer works, if there was one.
        rejected: Option<HeaderValue>,
        /// The server's `WWW-Authenticate` challenge, if it sent one.
        challenge: Option<Challenge>,
    },
    #[error(transparent)]
    Failed(#[from] Error),
}

impl TokenError {
    const NO_LOGIN: Self = Self::LoginNeeded { rejected: None, challenge: None };
}

fn has_passed(time: Option<SystemTime>) -> bool {
    time.is_some_and(|time| time <= SystemTime::now())
}

/// Reads the settings that override OAuth discovery, and expands the variables in them.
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

impl OauthLogin {
    pub(super) fn new(server: Url, client: OauthClient, tokens: TokenFile, scrubber: Scrubber) -> Result<Self, Error> {
        Ok(Self { overrides: overrides_of(&client, &server)?, server, client, tokens, scrubber })
    }

    /// Returns the stored login. One that was made before `auth.token_endpoint` changed is ignored.
    pub(super) fn stored(&self) -> Option<Grant> {
        self.tokens.read(&self.server).filter(|grant| grant.fits(&self.overrides))
    }

    pub(super) fn stored_header(&self) -> Option<HeaderValue> {
        self.stored().map(|grant| grant.header())
    }

    /// Asks the issuer to revoke the stored login, if there is one.
    pub(super) async fn revoke(&self) -> Result<(), Error> {
        let _lock = self.tokens.lock().await?;
        let Some(mut grant) = self.stored() else { return Ok(()) };
        self.use_configured_secret(&mut grant)?;
        grant.revoke(&network::client()?).await.map_err(|error| Exit::Connection.because(error))
    }

    /// Replaces the stored secret of a pre-registered client with the configured one, which may have changed since the
    /// login.
    fn use_configured_secret(&self, grant: &mut Grant) -> Result<(), Error> {
        if self.client.id.is_some()
            && let Some(secret) = &self.client.secret
        {
            grant.client_mut().secret = Some(secret.text()?);
        }
        Ok(())
    }

    /// Returns the `Authorization` header for this login, and registers its token for masking.
    fn header_of(&self, grant: &Grant) -> HeaderValue {
        self.scrubber.learn(grant.access_token());
        grant.header()
    }

    /// Returns an `Authorization` header to send. The token is refreshed first if it is due for renewal, or if it is
    /// the one that the server has `refused`.
    pub(super) async fn usable_header(&self, refused: Option<HeaderValue>) -> Result<HeaderValue, TokenError> {
        let grant = self.stored().ok_or(TokenError::NO_LOGIN)?;
        if !has_passed(grant.renew_at()) && refused != Some(grant.header()) {
            return Ok(self.header_of(&grant));
        }

        let was_refused = refused.is_some();
        // The refresh runs on its own task, so that cancelling the request cannot lose the new refresh token.
        let refreshing = tokio::spawn(self.clone().refresh(grant.header(), was_refused));
        refreshing.await.map_err(|error| Exit::Internal.because(error))?
    }

    async fn refresh(self, old: HeaderValue, was_refused: bool) -> Result<HeaderValue, TokenError> {
        let lock = self.tokens.lock().await?;
        let mut grant = self.stored().ok_or(TokenError::NO_LOGIN)?;
        // Another command may have refreshed the token while this one waited for the lock.
        if grant.header() != old {
            return Ok(self.header_of(&grant));
        }
        self.use_configured_secret(&mut grant)?;

        match grant.refreshed(&network::client()?).await {
            Ok(new) => {
                self.tokens.write(&new, &lock)?;
                Ok(self.header_of(&new))
            }
            Err(_) if !was_refused && !has_passed(grant.expires_at()) => Ok(self.header_of(&grant)),
            // The issuer is unreachable, so a new login would fail too. The stored one may work again later.
            Err(error @ (oauth::Error::Network(_) | oauth::Error::Unavailable(_))) => {
                Err(Exit::Connection.because(format_args!("cannot refresh the login: {error}")).into())
            }
            Err(_) => Err(TokenError::LoginNeeded { rejected: Some(old), challenge: None }),
        }
    }

    /// Returns the token error behind a failed request, if the failure was caused by the login.
    pub(super) fn token_error_of(&self, error: &toolway_mcp::Error) -> Option<TokenError> {
        match error.kind() {
            ErrorKind::Credential(cause) => cause.downcast_ref().cloned(),
            _ => error.challenge().map(|challenge| TokenError::LoginNeeded {
                rejected: self.stored_header(),
                challenge: Some(challenge.clone()),
            }),
        }
    }
}

impl Authorizer for OauthLogin {
    fn header(&self) -> BoxFuture<'_, Result<HeaderValue, Unauthorized>> {
        Box::pin(async { self.usable_header(None).await.map_err(|token_error| Arc::new(token_error) as Unauthorized) })
    }

    fn replace<'a>(
        &'a self,
        sent: &'a HeaderValue,
        challenge: &'a Challenge,
    ) -> BoxFuture<'a, Result<HeaderValue, Unauthorized>> {
        Box::pin(async {
            let login = TokenError::LoginNeeded { rejected: Some(sent.clone()), challenge: Some(challenge.clone()) };
            // A refresh cannot add a scope, so a missing scope needs a new login.
            let renewed =
                if challenge.lacks_scope { Err(login.clone()) } else { self.usable_header(Some(sent.clone())).await };
            renewed.map_err(|token_error| {
                Arc::new(if matches!(token_error, TokenError::LoginNeeded { .. }) { login } else { token_error })
                    as Unauthorized
            })
        })
    }
}
