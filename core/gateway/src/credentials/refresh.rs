//! Refreshes a stored OAuth grant. A lease on its row lets only one node at a time do so.

use std::time::{Duration, SystemTime};

use http::HeaderValue;
use tokio::time::{Instant, sleep};
use toolway_mcp::oauth::{self, Challenge, Grant};

use super::{
    Account, store,
    stored::{CredentialSecret, StoredCredential},
};
use crate::{
    base::{Code, Error, Result},
    settings::AuthKind,
};

const LEASE: Duration = oauth::TIMEOUT.saturating_mul(2);
/// How often to read the row while another node holds the lease.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// The error codes for a refresh token that will never work again: RFC 6749's, and two that some servers use instead.
const DEAD_GRANT_CODES: [&str; 3] = ["invalid_grant", "bad_refresh_token", "invalid_refresh_token"];

pub(super) fn has_passed(time: Option<SystemTime>) -> bool {
    time.is_some_and(|time| time <= SystemTime::now())
}

/// A server's refusal of an access token.
pub(super) struct TokenRefusal {
    /// The `Authorization` header that was refused.
    pub(super) sent: HeaderValue,
    pub(super) challenge: Challenge,
    /// Whether the server has just refused the previous token too.
    pub(super) is_repeated: bool,
}

impl TokenRefusal {
    pub(super) fn is_of(&self, grant: &Grant) -> bool {
        self.sent == grant.header()
    }

    /// The scopes that the server asks for and the grant lacks. Fails if there are none, since a new token would then
    /// be refused too.
    pub(super) fn missing_scopes(&self, server: &str, grant: &Grant) -> Result<Vec<String>> {
        let asked = self.challenge.scopes.iter();
        let missing: Vec<_> = asked.filter(|scope| !grant.scopes().contains(scope)).cloned().collect();
        if missing.is_empty() {
            let detail = format!("server `{server}`: it wants more scopes, but names none that the token lacks");
            return Err(Error::new(Code::AuthorizationRequired, detail));
        }
        Ok(missing)
    }
}

impl Account {
    /// When to replace the grant's access token. A token that only a new login can replace is used until it expires.
    pub(super) fn renew_at(&self, grant: &Grant) -> Option<SystemTime> {
        let needs_login = self.auth(AuthKind::Oauth).is_some() && !grant.is_refreshable();
        if needs_login { grant.expires_at() } else { grant.renew_at() }
    }

    /// Returns the credential with its grant. Asks for a login if there is no grant, if the grant has failed, or if it
    /// was issued for another URL than the server has now.
    pub(super) fn usable_grant<'a>(
        &self,
        stored: Option<&'a StoredCredential>,
        tried_at: Instant,
    ) -> Result<(&'a StoredCredential, &'a Grant)> {
        if let Some(failure) = stored.and_then(|stored| stored.failure.as_ref()) {
            return Err(self.login_needed(failure, tried_at));
        }
        let Some(stored @ StoredCredential { secret: CredentialSecret::Grant(grant), .. }) = stored else {
            return Err(self.login_needed("nobody has signed in", tried_at));
        };
        if !self.server.settings.home_url().is_some_and(|url| grant.is_for(&url)) {
            return Err(self.login_needed("the login was for another path", tried_at));
        }
        Ok((stored, grant))
    }

    /// Returns the stored grant. It is refreshed first if it is due, or if it is the one that the server has refused.
    pub(super) async fn fresh_stored_grant(&self, refusal: Option<&TokenRefusal>) -> Result<Grant> {
        loop {
            let tried_at = Instant::now();
            let stored = self.read().await?;
            let (stored, grant) = self.usable_grant(stored.as_ref(), tried_at)?;

            let reason = match refusal.filter(|refusal| refusal.is_of(grant)) {
                Some(refusal) if refusal.challenge.lacks_scope => {
                    let scopes = refusal.missing_scopes(&self.server.name, grant)?;
                    return Err(self.ask_for_scopes(&scopes, tried_at).await);
                }
                Some(refusal) if refusal.is_repeated => {
                    // Some servers ask for a scope with a 401.
                    return Err(match refusal.missing_scopes(&self.server.name, grant) {
                        Ok(scopes) => self.ask_for_scopes(&scopes, tried_at).await,
                        Err(_) => self.login_needed("it refuses a new token too", tried_at),
                    });
                }
                Some(_) => "it has refused the access token",
                None if has_passed(self.renew_at(grant)) => "the access token has expired",
                None => return Ok(grant.clone()),
            };

            if !grant.is_refreshable() {
                self.mark_failed(&stored.id, &stored.version, reason).await?;
            } else if stored.is_leased || !self.take_lease(stored).await? {
                let halting = &self.credentials.lifecycle.halting;
                halting.run_until_cancelled(sleep(POLL_INTERVAL)).await.ok_or_else(Error::stopping)?;
            } else if let Some(refreshed) = self.refresh(stored, grant.clone(), tried_at).await? {
                return Ok(refreshed);
            }
        }
    }

    /// Saves scopes for the next login to request. Returns the error that asks for that login, or the database's.
    async fn ask_for_scopes(&self, scopes: &[String], tried_at: Instant) -> Error {
        if let Err(error) = self.add_wanted_scopes(scopes).await {
            return error;
        }
        let listed = self.scrub(&scopes.join("`, `"));
        self.login_needed(&format!("this needs the scope `{listed:.500}` too"), tried_at)
    }

    /// Refreshes the grant under the lease. Returns `None` if the row has changed, and has to be read again.
    async fn refresh(&self, stored: &StoredCredential, mut grant: Grant, tried_at: Instant) -> Result<Option<Grant>> {
        // The client's secret may have been changed in the settings since the login.
        let configured_client = self.auth(AuthKind::Oauth).filter(|auth| auth.client_id.is_some());
        if let Some(auth) = configured_client {
            grant.client_mut().secret = auth.client_secret.as_ref().map(|secret| secret.expose().to_owned());
        }
        let error = match grant.refreshed(&self.tenant.http).await {
            Ok(refreshed) => return self.save_refreshed(stored, refreshed).await,
            Err(error) => error,
        };

        // An issuer's own description of the error can name the user, so it is left out of the log.
        let cause = match &error {
            oauth::Error::Refused { code, .. } => self.scrub(code),
            other => self.scrub(&other.to_string()),
        };
        tracing::warn!(
            tenant = %self.tenant.name,
            server = %self.server.name,
            credential = %stored.id,
            %cause,
            "an OAuth token could not be refreshed"
        );
        let oauth::Error::Refused { code, .. } = &error else {
            self.release_lease(stored).await?;
            return Err(self.oauth_error(&error));
        };

        // Other refusals, such as a wrong `client_secret` or a proxy's, can be fixed without a new login. They must not
        // cost every user their grant.
        let is_dead =
            DEAD_GRANT_CODES.contains(&code.as_str()) || (configured_client.is_none() && error.is_about_client());
        let reason = format!("the refresh failed: {}", self.scrub(&error.to_string()));
        if !is_dead {
            self.release_lease(stored).await?;
            return Err(self.login_needed(&reason, tried_at));
        }
        self.forget_rejected_client(&error).await?;
        self.mark_failed(&stored.id, &stored.version, &reason).await?;
        Ok(None)
    }

    /// The old refresh token may be spent, so this waits out a database outage. Returns `None` if the credential has
    /// been replaced or deleted during the refresh.
    async fn save_refreshed(&self, old: &StoredCredential, refreshed: Grant) -> Result<Option<Grant>> {
        if self.credentials.lifecycle.retry_during_outage(|| self.replace_grant(old, &refreshed)).await? {
            return Ok(Some(refreshed));
        }
        self.revoke_if_deleted(refreshed).await?;
        Ok(None)
    }

    async fn replace_grant(&self, old: &StoredCredential, grant: &Grant) -> Result<bool> {
        let new = self.seal(&CredentialSecret::Grant(Box::new(grant.clone())));
        let mut tx = self.begin().await?;
        let is_replaced = store::credentials::replace_secret(&mut tx, self.key(), &old.version, new).await?;
        tx.commit().await?;
        Ok(is_replaced)
    }

    async fn add_wanted_scopes(&self, scopes: &[String]) -> Result<()> {
        let mut tx = self.begin().await?;
        store::credentials::add_wanted_scopes(&mut tx, self.key(), scopes).await?;
        tx.commit().await
    }

    async fn take_lease(&self, stored: &StoredCredential) -> Result<bool> {
        let mut tx = self.begin().await?;
        let is_taken = store::credentials::take_lease(&mut tx, self.key(), &stored.version, LEASE).await?;
        tx.commit().await?;
        Ok(is_taken)
    }

    async fn release_lease(&self, stored: &StoredCredential) -> Result<()> {
        let mut tx = self.begin().await?;
        store::credentials::release_lease(&mut tx, self.key(), &stored.version).await?;
        tx.commit().await
    }
}
