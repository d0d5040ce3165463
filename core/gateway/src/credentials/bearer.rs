//! The access token of one connection. A warm call only reads it.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures_util::{FutureExt, TryFutureExt, future::BoxFuture};
use http::HeaderValue;
use parking_lot::RwLock;
use tokio::{sync::Mutex, time::Instant};
use toolway_mcp::oauth::{Authorizer, Challenge, Grant, Unauthorized};

use super::{Account, refresh::Refusal};
use crate::{
    Error, Result,
    servers::{AuthKind, Scrubber},
};

/// How long an authorization server that has failed is left alone.
const FAILURE_PAUSE: Duration = Duration::from_secs(2);
/// A server that refuses a token this soon after it refused the one before would refuse the next too.
const REFUSAL_PAUSE: Duration = Duration::from_secs(5);

pub(super) struct Bearer {
    account: Account,
    scrubber: Scrubber,
    held: RwLock<Option<Held>>,
    /// Held while the token is renewed, so that the connection's requests wait for one renewal.
    turn: Mutex<Turn>,
}

#[derive(Clone)]
struct Held {
    header: HeaderValue,
    renew_at: Option<SystemTime>,
    expires_at: Option<SystemTime>,
}

#[derive(Default)]
struct Turn {
    failure: Option<(Error, Instant)>,
    refused_at: Option<Instant>,
}

pub(super) fn has_passed(time: Option<SystemTime>) -> bool {
    time.is_some_and(|time| time <= SystemTime::now())
}

impl Bearer {
    pub(super) fn new(account: &Account, scrubber: &Scrubber, grant: Option<&Grant>) -> Self {
        let bearer = Self {
            account: account.clone(),
            scrubber: scrubber.clone(),
            held: RwLock::default(),
            turn: Mutex::default(),
        };
        grant.inspect(|grant| drop(bearer.hold(grant)));
        bearer
    }

    fn held(&self) -> Option<Held> {
        self.held.read().clone()
    }

    fn hold(&self, grant: &Grant) -> HeaderValue {
        self.scrubber.learn(grant.access_token());
        let held =
            Held { header: grant.header(), renew_at: self.account.renew_at(grant), expires_at: grant.expires_at() };
        self.held.write().insert(held).header.clone()
    }

    async fn renew(&self, refused: Option<(&HeaderValue, &Challenge)>) -> Result<HeaderValue> {
        let mut turn = self.turn.lock().await;
        let usable = self.held().filter(|held| refused.is_none_or(|(sent, _)| *sent != held.header));
        let usable = usable.filter(|held| !has_passed(held.expires_at));
        if let Some(held) = usable.as_ref().filter(|held| !has_passed(held.renew_at)) {
            return Ok(held.header.clone());
        }
        let error = match turn.failure.clone().filter(|(_, at)| at.elapsed() < FAILURE_PAUSE) {
            Some((error, _)) => error,
            None => match self.obtain(refused, &mut turn).await {
                Ok(grant) => return Ok(self.hold(&grant)),
                // A login may cure it at any moment.
                Err(error) if error.need.is_some() || refused.is_some_and(|(_, it)| it.lacks_scope) => error,
                Err(error) => turn.failure.insert((error, Instant::now())).0.clone(),
            },
        };
        // An early renewal that fails costs nothing yet.
        usable.map(|held| held.header).ok_or(error)
    }

    async fn obtain(&self, refused: Option<(&HeaderValue, &Challenge)>, turn: &mut Turn) -> Result<Grant> {
        let is_repeated = turn.refused_at.is_some_and(|at| at.elapsed() < REFUSAL_PAUSE);
        let refusal = refused.map(|(sent, it)| Refusal { sent: sent.clone(), challenge: it.clone(), is_repeated });
        let is_invalid = refusal.as_ref().is_some_and(|it| !it.challenge.lacks_scope);
        let account = self.account.clone();
        // A task, since a refresh token that has been spent must be replaced even if its caller leaves.
        let obtaining = self.account.gateway.tasks.spawn(async move {
            match account.auth(AuthKind::ClientCredentials) {
                Some(auth) => account.machine_grant(auth, refusal.as_ref()).await,
                None => account.users_grant(refusal.as_ref()).await,
            }
        });
        let grant = obtaining.await.map_err(Error::internal)??;
        if is_invalid {
            turn.refused_at = Some(Instant::now());
        }
        Ok(grant)
    }
}

fn unauthorized(error: Error) -> Unauthorized {
    Arc::new(error)
}

impl Authorizer for Bearer {
    fn header(&self) -> BoxFuture<'_, Result<HeaderValue, Unauthorized>> {
        match self.held().filter(|held| !has_passed(held.renew_at)) {
            Some(held) => std::future::ready(Ok(held.header)).boxed(),
            None => self.renew(None).map_err(unauthorized).boxed(),
        }
    }

    fn replace<'a>(
        &'a self,
        sent: &'a HeaderValue,
        challenge: &'a Challenge,
    ) -> BoxFuture<'a, Result<HeaderValue, Unauthorized>> {
        self.renew(Some((sent, challenge))).map_err(unauthorized).boxed()
    }
}
