//! Supplies the OAuth access token for the requests of one connection. A warm call only reads it from memory.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures_util::{FutureExt, TryFutureExt, future::BoxFuture};
use http::HeaderValue;
use parking_lot::RwLock;
use tokio::{sync::Mutex, time::Instant};
use toolway_mcp::oauth::{Authorizer, Challenge, Grant, Unauthorized};

use super::{
    Account,
    refresh::{TokenRefusal, has_passed},
};
use crate::{
    base::{Error, Result},
    masking::Scrubber,
    settings::AuthKind,
};

/// After a renewal has failed, its error is reused for this long, so that the authorization server is not flooded.
const FAILURE_PAUSE: Duration = Duration::from_secs(2);
/// If the server refuses a token this soon after it replaced a refused one, another token would not help.
const REPEATED_REFUSAL_WINDOW: Duration = Duration::from_secs(5);

pub(super) struct BearerAuthorizer {
    account: Account,
    scrubber: Scrubber,
    token: RwLock<Option<AccessToken>>,
    /// Locked during a renewal, so that the connection's requests all wait for the same one.
    renewal: Mutex<RenewalState>,
}

#[derive(Clone)]
struct AccessToken {
    /// The value of the `Authorization` header.
    header: HeaderValue,
    renew_at: Option<SystemTime>,
    expires_at: Option<SystemTime>,
}

#[derive(Default)]
struct RenewalState {
    last_failure: Option<(Error, Instant)>,
    /// When a token that the server had refused as invalid was last replaced.
    replaced_refused_at: Option<Instant>,
}

/// The header that a request was sent with, and the challenge with which the server refused it.
#[derive(Clone, Copy)]
struct RefusedRequest<'a> {
    sent: &'a HeaderValue,
    challenge: &'a Challenge,
}

impl BearerAuthorizer {
    /// Without a grant, the first request fetches one.
    pub(super) fn new(account: &Account, scrubber: &Scrubber, grant: Option<&Grant>) -> Self {
        let authorizer = Self {
            account: account.clone(),
            scrubber: scrubber.clone(),
            token: RwLock::default(),
            renewal: Mutex::default(),
        };
        if let Some(grant) = grant {
            authorizer.set_token(grant);
        }
        authorizer
    }

    fn token(&self) -> Option<AccessToken> {
        self.token.read().clone()
    }

    /// Returns the new token's header.
    fn set_token(&self, grant: &Grant) -> HeaderValue {
        self.scrubber.learn(grant.access_token());
        let renew_at = self.account.renew_at(grant);
        let token = AccessToken { header: grant.header(), renew_at, expires_at: grant.expires_at() };
        self.token.write().insert(token).header.clone()
    }

    async fn renew(&self, refused: Option<RefusedRequest<'_>>) -> Result<HeaderValue> {
        let mut state = self.renewal.lock().await;

        // Another request may have renewed the token while this one waited for the lock.
        let is_refused = |token: &AccessToken| refused.is_some_and(|refused| *refused.sent == token.header);
        let usable = self.token().filter(|token| !is_refused(token) && !has_passed(token.expires_at));
        if let Some(token) = &usable
            && !has_passed(token.renew_at)
        {
            return Ok(token.header.clone());
        }

        let error = match state.last_failure.clone() {
            Some((error, failed_at)) if failed_at.elapsed() < FAILURE_PAUSE => error,
            _ => match self.obtain_grant(refused, &mut state).await {
                Ok(grant) => return Ok(self.set_token(&grant)),
                Err(error) => {
                    // An error that a login can fix at any moment is not reused, and neither is one about scopes.
                    let lacks_scope = refused.is_some_and(|refused| refused.challenge.lacks_scope);
                    if error.login.is_none() && !lacks_scope {
                        state.last_failure = Some((error.clone(), Instant::now()));
                    }
                    error
                }
            },
        };
        // A token is renewed before it expires, so the old one may still work.
        usable.map(|token| token.header).ok_or(error)
    }

    async fn obtain_grant(&self, refused: Option<RefusedRequest<'_>>, state: &mut RenewalState) -> Result<Grant> {
        let refusal = refused.map(|refused| TokenRefusal {
            sent: refused.sent.clone(),
            challenge: refused.challenge.clone(),
            is_repeated: state.replaced_refused_at.is_some_and(|at| at.elapsed() < REPEATED_REFUSAL_WINDOW),
        });
        let was_refused_as_invalid = refused.is_some_and(|refused| !refused.challenge.lacks_scope);

        // This runs as a task, because a refresh token that has been spent must be replaced even if the caller leaves.
        let account = self.account.clone();
        let task = self.account.credentials.lifecycle.tasks.spawn(async move {
            match account.auth(AuthKind::ClientCredentials) {
                Some(auth) => account.client_credentials_grant(auth, refusal.as_ref()).await,
                None => account.fresh_stored_grant(refusal.as_ref()).await,
            }
        });
        let grant = task.await.map_err(Error::internal)??;

        if was_refused_as_invalid {
            state.replaced_refused_at = Some(Instant::now());
        }
        Ok(grant)
    }
}

fn unauthorized(error: Error) -> Unauthorized {
    Arc::new(error)
}

impl Authorizer for BearerAuthorizer {
    fn header(&self) -> BoxFuture<'_, Result<HeaderValue, Unauthorized>> {
        match self.token().filter(|token| !has_passed(token.renew_at)) {
            Some(token) => std::future::ready(Ok(token.header)).boxed(),
            None => self.renew(None).map_err(unauthorized).boxed(),
        }
    }

    fn replace<'a>(
        &'a self,
        sent: &'a HeaderValue,
        challenge: &'a Challenge,
    ) -> BoxFuture<'a, Result<HeaderValue, Unauthorized>> {
        self.renew(Some(RefusedRequest { sent, challenge })).map_err(unauthorized).boxed()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    /// Every renewal fails without a request, because the client has no secret.
    fn with_token_due_for_renewal(expires_at: SystemTime) -> BearerAuthorizer {
        let account = Account::for_test(json!({"type": "client_credentials", "client_id": "app"}), None);
        let authorizer = BearerAuthorizer::new(&account, &Scrubber::default(), None);
        *authorizer.token.write() = Some(AccessToken {
            header: HeaderValue::from_static("Bearer old"),
            renew_at: Some(SystemTime::now() - HOUR),
            expires_at: Some(expires_at),
        });
        authorizer
    }

    #[tokio::test]
    async fn a_failed_early_renewal_keeps_the_old_token() {
        let authorizer = with_token_due_for_renewal(SystemTime::now() + HOUR);
        assert_eq!(authorizer.renew(None).await.unwrap(), "Bearer old");
    }

    #[tokio::test(start_paused = true)]
    async fn a_failed_renewal_is_repeated_only_after_a_pause() {
        let authorizer = with_token_due_for_renewal(SystemTime::now() - HOUR);
        let time_of_last_attempt = async || {
            authorizer.renew(None).await.unwrap_err();
            authorizer.renewal.lock().await.last_failure.as_ref().expect("it has failed").1
        };
        let first = time_of_last_attempt().await;

        tokio::time::advance(FAILURE_PAUSE / 2).await;
        assert_eq!(time_of_last_attempt().await, first);

        tokio::time::advance(FAILURE_PAUSE / 2).await;
        assert_eq!(time_of_last_attempt().await, first + FAILURE_PAUSE);
    }
}
