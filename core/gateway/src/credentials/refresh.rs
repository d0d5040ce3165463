//! Renews a stored grant, on one node at a time.

use std::time::{Duration, SystemTime};

use http::HeaderValue;
use tokio::time::{Instant, sleep};
use toolway_mcp::oauth::{self, Challenge, Grant};

use super::{
    Account,
    bearer::has_passed,
    store::{Material, Stored},
};
use crate::{Code, Error, Result, servers::AuthKind};

const LEASE: Duration = oauth::TIMEOUT.saturating_mul(2);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// RFC 6749's word for a refresh token that is of no more use, and those that some servers have in its place.
const DEAD_GRANT: [&str; 3] = ["invalid_grant", "bad_refresh_token", "invalid_refresh_token"];

/// A server's refusal of an access token.
pub(super) struct Refusal {
    pub(super) sent: HeaderValue,
    pub(super) challenge: Challenge,
    /// Whether it has just refused the token before, too.
    pub(super) is_repeated: bool,
}

impl Refusal {
    /// The scopes that would cure it. There are none if the grant has them all, and then asking again is of no use.
    pub(super) fn missing_scopes(&self, account: &Account, grant: &Grant) -> Result<Vec<String>> {
        let missing: Vec<_> = self.challenge.scopes.iter().filter(|it| !grant.scopes().contains(it)).cloned().collect();
        if missing.is_empty() {
            let detail =
                format!("server `{}`: it wants more scopes, but names none that the token lacks", account.server.name);
            return Err(Error::new(Code::AuthorizationRequired, detail));
        }
        Ok(missing)
    }
}

impl Account {
    /// A token that only a login can replace is used to its end.
    pub(super) fn renew_at(&self, grant: &Grant) -> Option<SystemTime> {
        let needs_login = self.auth(AuthKind::Oauth).is_some() && !grant.is_refreshable();
        if needs_login { grant.expires_at() } else { grant.renew_at() }
    }

    pub(super) fn grant_of<'a>(
        &self,
        stored: Option<&'a Stored>,
        tried_at: Instant,
    ) -> Result<(&'a Stored, &'a Grant)> {
        let url = self.server.settings.parsed_url();
        match stored {
            Some(Stored { failure: Some(why), .. }) => Err(self.required(why, tried_at)),
            Some(Stored { material: Material::Grant(grant), .. }) if !url.is_some_and(|url| grant.is_for(&url)) => {
                Err(self.required("the login was for another path", tried_at))
            }
            Some(stored @ Stored { material: Material::Grant(grant), .. }) => Ok((stored, grant)),
            _ => Err(self.required("nobody has signed in", tried_at)),
        }
    }

    /// The stored grant, refreshed first if it is due or is the one that was refused.
    pub(super) async fn users_grant(&self, refusal: Option<&Refusal>) -> Result<Grant> {
        loop {
            let (tried_at, stored) = (Instant::now(), self.read().await?);
            let (stored, grant) = self.grant_of(stored.as_ref(), tried_at)?;
            let why = match refusal.filter(|refusal| refusal.sent == grant.header()) {
                Some(refusal) if refusal.challenge.lacks_scope => {
                    return Err(self.want(refusal.missing_scopes(self, grant)?, tried_at).await?);
                }
                Some(refusal) if refusal.is_repeated => {
                    // Some servers ask for a scope with a 401.
                    return Err(match refusal.missing_scopes(self, grant) {
                        Ok(scopes) => self.want(scopes, tried_at).await?,
                        Err(_) => self.required("it refuses a new token too", tried_at),
                    });
                }
                Some(_) => "it has refused the access token",
                None if has_passed(self.renew_at(grant)) => "the access token has expired",
                None => return Ok(grant.clone()),
            };
            if !grant.is_refreshable() {
                self.mark_failed(&stored.id, &stored.sealed, why).await?;
            } else if stored.is_leased || !self.take_lease(stored).await? {
                self.gateway.halting.run_until_cancelled(sleep(POLL_INTERVAL)).await.ok_or_else(Error::stopping)?;
            } else if let Some(refreshed) = self.refresh(stored, grant.clone(), tried_at).await? {
                return Ok(refreshed);
            }
        }
    }

    /// Keeps scopes for the next login, and gives the error that asks for one.
    async fn want(&self, scopes: Vec<String>, tried_at: Instant) -> Result<Error> {
        let update = self.query(
            "UPDATE credentials SET wanted_scopes = ARRAY(SELECT DISTINCT unnest($3 || wanted_scopes) LIMIT 200)
             WHERE binding = $1 AND end_user = $2",
        );
        self.update(update.bind(&scopes)).await?;
        let listed = self.server.settings.scrubber().scrub(&scopes.join("`, `"));
        Ok(self.required(&format!("this needs the scope `{listed:.500}` too"), tried_at))
    }

    async fn take_lease(&self, stored: &Stored) -> Result<bool> {
        let update = self.query(
            "UPDATE credentials SET lease_until = clock_timestamp() + $4 WHERE binding = $1 AND end_user = $2
             AND secret = $3 AND failure IS NULL AND coalesce(lease_until < clock_timestamp(), true)",
        );
        self.update(update.bind(&stored.sealed).bind(LEASE)).await
    }

    /// `None` means that the row is to be read again.
    async fn refresh(&self, stored: &Stored, mut grant: Grant, tried_at: Instant) -> Result<Option<Grant>> {
        let known_client = self.auth(AuthKind::Oauth).filter(|auth| auth.client_id.is_some());
        if let Some(auth) = known_client {
            grant.client_mut().secret = auth.client_secret.as_ref().map(|secret| secret.expose().to_owned());
        }
        let error = match grant.refreshed(&self.tenant.http).await {
            Ok(new) if self.gateway.persist(|| self.replace(&stored.sealed, &new)).await? => return Ok(Some(new)),
            Ok(new) => return self.revoke_if_deleted(new).await.map(|()| None),
            Err(error) => error,
        };
        let oauth::Error::Refused { code, .. } = &error else {
            return self.release_lease(stored).await.and(Err(self.failure(&error)));
        };
        let why = format!("the refresh failed: {}", self.server.settings.scrubber().scrub(&error.to_string()));
        // A wrong `client_secret` or a proxy's refusal can be mended, and must not cost every user their grant.
        if !DEAD_GRANT.contains(&code.as_str()) && (known_client.is_some() || !error.is_about_client()) {
            return self.release_lease(stored).await.and(Err(self.required(&why, tried_at)));
        }
        self.forget_client_if(&error).await?;
        self.mark_failed(&stored.id, &stored.sealed, &why).await.map(|()| None)
    }

    async fn release_lease(&self, stored: &Stored) -> Result<bool> {
        let release = "UPDATE credentials SET lease_until = NULL WHERE binding = $1 AND end_user = $2 AND secret = $3";
        self.update(self.query(release).bind(&stored.sealed)).await
    }
}
