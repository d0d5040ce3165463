//! Tells a server who is calling, with a short-lived JWT as the bearer token of each request.
//!
//! A tenant chooses the URL of its own servers, and so their tokens' audience. It cannot choose the issuer: its own
//! servers get tokens that are signed with its own key, and only the operator's servers get the operator's.

use std::{sync::Arc, time::Duration};

use chrono::Utc;
use futures_util::{FutureExt, future::BoxFuture};
use http::HeaderValue;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::time::Instant;
use toolway_mcp::oauth::{Authorizer, Challenge, Unauthorized};
use url::Url;

use super::Account;
use crate::{
    base::{Attributes, Result, TokenId, headers},
    masking::Scrubber,
};

const LIFETIME: Duration = Duration::from_secs(300);
/// A token is dated back this far, since some libraries refuse one from the future when clocks differ.
const CLOCK_MARGIN: Duration = Duration::from_secs(30);

#[derive(Serialize)]
struct Claims<'a> {
    iss: String,
    aud: String,
    #[serde(skip_serializing_if = "str::is_empty")]
    sub: &'a str,
    tenant: &'a str,
    attributes: &'a Attributes,
    iat: i64,
    exp: i64,
    jti: TokenId,
}

/// Supplies the tokens of one connection, which belongs to one user with one set of attributes.
pub(super) struct IdentityAuthorizer {
    account: Account,
    scrubber: Scrubber,
    token: Mutex<Option<Token>>,
}

struct Token {
    /// The value of the `Authorization` header.
    header: HeaderValue,
    audience: Url,
    made_at: Instant,
}

impl IdentityAuthorizer {
    pub(super) fn new(account: &Account, scrubber: &Scrubber) -> Self {
        Self { account: account.clone(), scrubber: scrubber.clone(), token: Mutex::default() }
    }

    /// The current token, or a new one if that is older than `max_age`.
    fn token(&self, max_age: Duration) -> BoxFuture<'_, Result<HeaderValue, Unauthorized>> {
        // A base URL that comes from a description can change while the connection lasts.
        let has_fixed_audience = self.account.server.settings.url.is_some();
        match self.token.lock().as_ref().filter(|token| has_fixed_audience && token.made_at.elapsed() < max_age) {
            Some(token) => std::future::ready(Ok(token.header.clone())).boxed(),
            None => async move { self.issue(max_age).await.map_err(|error| Arc::new(error) as Unauthorized) }.boxed(),
        }
    }

    async fn issue(&self, max_age: Duration) -> Result<HeaderValue> {
        let Account { credentials, tenant, server, .. } = &self.account;
        let owner = if server.is_shared { credentials.tenants.shared_snapshot().await? } else { tenant.clone() };
        let key = credentials.signing_key(&owner).await?;

        let audience = self.account.audience().await?;
        let now = Utc::now();
        let claims = Claims {
            iss: credentials.config.issuer((!server.is_shared).then_some(&tenant.name))?,
            aud: audience.to_string(),
            sub: &self.account.user,
            tenant: &tenant.name,
            attributes: &self.account.attributes,
            iat: (now - CLOCK_MARGIN).timestamp(),
            exp: (now + LIFETIME).timestamp(),
            jti: TokenId::generate_at(now),
        };

        // Requests that have waited for the key together share one token. The scrubber remembers only a few.
        let mut current = self.token.lock();
        if let Some(token) = current.as_ref().filter(|it| it.made_at.elapsed() < max_age && it.audience == audience) {
            return Ok(token.header.clone());
        }
        let token = key.sign(&claims)?;
        self.scrubber.learn(&token);
        let header = headers::value("the identity token", &format!("Bearer {token}"))?;
        Ok(current.insert(Token { header, audience, made_at: Instant::now() }).header.clone())
    }
}

impl Authorizer for IdentityAuthorizer {
    fn header(&self) -> BoxFuture<'_, Result<HeaderValue, Unauthorized>> {
        self.token(LIFETIME / 2)
    }

    /// A new token helps only if the server's clock is ahead of ours.
    fn replace<'a>(&'a self, _: &'a HeaderValue, _: &'a Challenge) -> BoxFuture<'a, Result<HeaderValue, Unauthorized>> {
        self.token(CLOCK_MARGIN)
    }
}
