//! Whose credential a server is used with.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};
use toolway_mcp::oauth;

use super::USERS_SCOPES;
use crate::{
    Code, Error, Gateway, Result,
    access::{Caller, Scope, Use},
    servers::{Auth, AuthKind, LiveServer, SessionScope},
    tenants::Snapshot,
};

const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// The place of one credential, whether or not there is one.
#[derive(Clone)]
pub(crate) struct Account {
    pub(super) gateway: Arc<Gateway>,
    pub(super) tenant: Arc<Snapshot>,
    pub(super) server: Arc<LiveServer>,
    /// The end user, or the empty string for the tenant itself.
    pub(crate) owner: String,
    /// Whether it is the tenant's, and end users hear of its failures. They must not be able to begin its login, or
    /// they could have their own account taken for the tenant's.
    pub(super) is_lent: bool,
}

/// A credential that a run can wait for.
#[derive(Debug)]
pub(crate) struct Need {
    pub(crate) owner: String,
    pub(crate) url: Option<String>,
    /// Any credential from after this time is worth another try.
    pub(crate) tried_at: Instant,
    pub(crate) timeout: Duration,
}

pub(super) fn require_scope(caller: &Caller) -> Result<()> {
    caller.require_any(if caller.user.is_some() { &USERS_SCOPES } else { &[Scope::Manage] })
}

impl Account {
    /// The one that calls by `user` go by.
    pub(crate) fn new(
        gateway: &Arc<Gateway>,
        tenant: &Arc<Snapshot>,
        server: &Arc<LiveServer>,
        user: Option<&str>,
    ) -> Self {
        let owner = user.filter(|_| server.settings.is_per_user(&gateway.config)).unwrap_or_default().to_owned();
        let is_lent = owner.is_empty() && (user.is_some() || server.settings.session_scope == SessionScope::Tenant);
        Self { gateway: gateway.clone(), tenant: tenant.clone(), server: server.clone(), owner, is_lent }
    }

    /// The caller's own, which it may change.
    pub(super) fn of_caller(gateway: &Arc<Gateway>, caller: &Caller, server: &str) -> Result<Self> {
        require_scope(caller)?;
        let permit = caller.permit(server, Use::Check)?;
        let account = Self::new(gateway, &caller.tenant, permit.server(), caller.user.as_deref());
        if account.owner != caller.user_column() {
            return Err(Error::invalid(format!(
                "the server `{server}` is not `per_user`, so its credential is the tenant's; ask with `manage` and no user"
            )));
        }
        Ok(account)
    }

    /// The server's `auth`, if it is of this kind.
    pub(super) fn auth(&self, kind: AuthKind) -> Option<&Auth> {
        self.server.settings.auth.as_ref().filter(|auth| auth.kind == kind)
    }

    /// The error that a new credential would cure.
    pub(super) fn required(&self, why: &str, tried_at: Instant) -> Error {
        let (name, whose) = (&self.server.name, if self.owner.is_empty() { "the tenant's" } else { "this user's" });
        let (url, cure) = match self.auth(AuthKind::Oauth).map(|_| self.link()) {
            None => (None, format!("store {whose} with PUT /v1/servers/{name}/credential")),
            Some(_) if self.is_lent => {
                (None, format!("connect {whose} account with POST /v1/servers/{name}/authorize"))
            }
            Some(Ok(url)) => (Some(url), format!("connect {whose} account at `authorization_url`")),
            Some(Err(error)) => (None, error.to_string()),
        };
        let timeout = self.server.settings.action_timeout();
        let need = Need { owner: self.owner.clone(), url: url.clone(), tried_at, timeout };
        Error::new(Code::AuthorizationRequired, format!("server `{name}`: {why}; {cure}"))
            .with(|failure| (failure.authorization_url, failure.need) = (url, Some(Arc::new(need))))
    }

    /// Resolves once a credential has been stored after `tried_at`, on any node, and this node goes by it.
    pub(crate) async fn connected_after(&self, tried_at: Instant) {
        let is_connected = async || {
            let query = self
                .query("SELECT FROM credentials WHERE binding = $1 AND end_user = $2 AND connected_at > now() - $3");
            let mut tx = self.begin().await?;
            // As an age, so that it is on the database's clock. Postgres counts in microseconds.
            let age = Duration::from_micros(tried_at.elapsed().as_micros() as u64);
            Ok::<_, Error>(query.bind(age).fetch_optional(&mut *tx).await?.is_some())
        };
        while !is_connected().await.unwrap_or_default() {
            sleep(POLL_INTERVAL).await;
        }
        self.gateway.catch_up(Duration::ZERO).await;
    }

    /// The failure of an OAuth step.
    pub(super) fn failure(&self, error: &oauth::Error) -> Error {
        let code = match error {
            oauth::Error::Network(toolway_egress::Error::Denied(_)) => Code::EgressDenied,
            oauth::Error::Network(_) | oauth::Error::Unavailable(_) => Code::UpstreamUnavailable,
            oauth::Error::Refused { .. } => Code::AuthorizationRequired,
            _ => Code::UpstreamError,
        };
        let cause = self.server.settings.scrubber().scrub(&error.to_string());
        Error::new(code, format!("server `{}`: OAuth: {cause}", self.server.name))
    }
}
