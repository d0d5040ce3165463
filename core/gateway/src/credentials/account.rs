//! Decides whose credential a server is used with, and builds the error for when that credential is missing.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};
use toolway_mcp::oauth;

use super::{
    Credentials,
    store::{self, AccountKey},
};
use crate::{
    access::Caller,
    base::{Attributes, Code, Error, LoginNeeded, Result},
    settings::{Auth, AuthKind, Scope, ServerKind, SessionScope, StoredServer, TemplateSpec},
    store::Tx,
    tenants::TenantSnapshot,
};
use toolway_egress::Client;

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// Any of these scopes lets an end user connect their own accounts.
const USER_SCOPES: [Scope; 3] = [Scope::Call, Scope::Run, Scope::Manage];

/// A tenant's or an end user's account at one server. It has at most one credential.
#[derive(Clone)]
pub(crate) struct Account {
    pub(super) credentials: Arc<Credentials>,
    pub(super) tenant: Arc<TenantSnapshot>,
    pub(super) server: Arc<StoredServer>,
    /// The end user, or the empty string for the tenant itself.
    pub(crate) owner: String,
    /// The end user whose session uses the account, or the empty string.
    pub(super) user: String,
    /// That user's attributes, for a server that is told who is calling.
    pub(super) attributes: Attributes,
    /// Whether this is the tenant's account and its errors can reach end users. Those errors must not have a login
    /// link, or a user could get their own account stored as the tenant's.
    hides_login_link: bool,
}

/// Checks that the caller may manage its own credentials.
pub(super) fn require_scope(caller: &Caller) -> Result<()> {
    caller.require_any(if caller.user.is_some() { &USER_SCOPES } else { &[Scope::Manage] })
}

/// An end user may also connect their own account at a server that they use only through a toolset.
pub(super) fn visible_server<'a>(caller: &'a Caller, name: &str) -> Option<&'a Arc<StoredServer>> {
    caller.reachable_server(name).filter(|_| caller.user.is_some() || caller.may_see(name))
}

impl Credentials {
    /// The account that the calls of `user` use: their own on a `per_user` server, and otherwise the tenant's.
    pub(crate) fn account(
        self: &Arc<Self>,
        tenant: &Arc<TenantSnapshot>,
        server: &Arc<StoredServer>,
        user: Option<&str>,
    ) -> Account {
        let owner = match user {
            Some(user) if server.settings.is_per_user(&self.config) => user,
            _ => "",
        };
        let serves_users = user.is_some() || server.settings.session_scope == SessionScope::Tenant;
        Account {
            credentials: self.clone(),
            tenant: tenant.clone(),
            server: server.clone(),
            owner: owner.to_owned(),
            user: user.unwrap_or_default().to_owned(),
            attributes: Attributes::default(),
            hides_login_link: owner.is_empty() && serves_users,
        }
    }

    /// The caller's own account, which it may change.
    pub(super) fn callers_account(self: &Arc<Self>, caller: &Caller, server: &str) -> Result<Account> {
        require_scope(caller)?;
        let stored = visible_server(caller, server).ok_or_else(|| Error::not_found("server", server))?;
        let account = self.account(&caller.tenant, stored, caller.user.as_deref());
        if account.owner != caller.user_column() {
            return Err(Error::invalid(format!(
                "the server `{server}` is not `per_user`, so its credential is the tenant's; ask with `manage` and no user"
            )));
        }
        Ok(account)
    }
}

impl Account {
    pub(crate) fn with_attributes(self, attributes: Attributes) -> Self {
        Self { attributes, ..self }
    }

    /// The account of another owner at the same server. The empty string stands for the tenant.
    pub(super) fn with_owner(&self, owner: &str) -> Self {
        Self { owner: owner.to_owned(), ..self.clone() }
    }

    /// The tenant's HTTP client. What it reads counts against the memory of the session's user.
    pub(super) fn http(&self) -> Client {
        self.tenant.http.within(self.tenant.shares.work.memory.of_user(&self.user))
    }

    pub(super) fn is_tenants(&self) -> bool {
        self.owner.is_empty()
    }

    pub(super) fn key(&self) -> AccountKey<'_> {
        AccountKey { binding: &self.server.binding, owner: &self.owner }
    }

    /// Begins a transaction on the rows of the account's tenant.
    pub(super) async fn begin(&self) -> Result<Tx> {
        self.credentials.db.begin_for(&self.tenant.id).await
    }

    /// The server's `auth`, if it is of this kind.
    pub(super) fn auth(&self, kind: AuthKind) -> Option<&Auth> {
        self.server.settings.auth.as_ref().filter(|auth| auth.kind == kind)
    }

    /// The server's template, if it has one that is still offered to the tenant.
    pub(super) fn template(&self) -> Option<&Arc<TemplateSpec>> {
        let Ok(ServerKind::Template { name, .. }) = self.server.settings.kind() else { return None };
        self.credentials.config.templates.get(name, &self.tenant.name).ok()
    }

    /// Whether the operator has put a secret into this shared server. A tenant cannot replace it with its own.
    pub(super) fn has_operators_secret(&self) -> bool {
        self.server.is_shared && self.is_tenants() && self.server.settings.auth.as_ref().is_some_and(Auth::has_secret)
    }

    /// An `authorization_required` error that storing a new credential would fix. `tried_at` is when the credential
    /// was looked up.
    pub(super) fn login_needed(&self, reason: &str, tried_at: Instant) -> Error {
        let name = &self.server.name;
        let whose = if self.is_tenants() { "the tenant's" } else { "this user's" };
        let mut url = None;
        let remedy = if self.auth(AuthKind::Oauth).is_none() {
            format!("store {whose} with PUT /v1/servers/{name}/credential")
        } else if self.hides_login_link {
            format!("connect {whose} account with POST /v1/servers/{name}/authorize")
        } else {
            match self.login_link() {
                Ok(link) => {
                    url = Some(link);
                    format!("connect {whose} account at `authorization_url`")
                }
                Err(error) => error.to_string(),
            }
        };

        let timeout = self.server.settings.action_timeout();
        let login = LoginNeeded { owner: self.owner.clone(), url, tried_at, timeout };
        Error::new(Code::AuthorizationRequired, format!("server `{name}`: {reason}; {remedy}"))
            .with_login(Some(Arc::new(login)))
    }

    /// Converts the error of an OAuth request.
    pub(super) fn oauth_error(&self, error: &oauth::Error) -> Error {
        let code = match error {
            oauth::Error::Network(toolway_egress::Error::Denied(_)) => Code::EgressDenied,
            oauth::Error::Network(_) | oauth::Error::Unavailable(_) => Code::UpstreamUnavailable,
            oauth::Error::Refused { .. } => Code::AuthorizationRequired,
            _ => Code::UpstreamError,
        };
        Error::new(code, format!("server `{}`: OAuth: {}", self.server.name, self.scrub(&error.to_string())))
    }

    /// Masks the secrets of the server's settings in `text`.
    pub(super) fn scrub(&self, text: &str) -> String {
        self.server.settings.scrubber().scrub(text)
    }

    /// Resolves once any node has stored a credential after `tried_at`, and this node's caches know of it.
    pub(crate) async fn connected_after(&self, tried_at: Instant) {
        while !self.is_connected_after(tried_at).await.unwrap_or(false) {
            sleep(POLL_INTERVAL).await;
        }
        self.credentials.cluster.changes.catch_up(Duration::ZERO).await;
    }

    async fn is_connected_after(&self, tried_at: Instant) -> Result<bool> {
        let mut tx = self.begin().await?;
        store::credentials::is_newer_than(&mut tx, self.key(), tried_at.elapsed()).await
    }

    /// The account that `user` has at a remote server with this `auth`.
    #[cfg(test)]
    pub(super) fn for_test(auth: serde_json::Value, user: Option<&str>) -> Self {
        use crate::settings::{Server, Tenant};

        let server = Server::from_json(serde_json::json!({"url": "https://example.com/mcp", "auth": auth}));
        let tenant = Arc::new(TenantSnapshot::for_test(Tenant::default()).with_server("crm", server));
        Credentials::for_test().account(&tenant, &tenant.servers["crm"], user)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn has_login_link(account: &Account) -> bool {
        account.login_needed("nobody has signed in", Instant::now()).authorization_url().is_some()
    }

    #[tokio::test]
    async fn a_user_has_an_own_account_only_at_a_per_user_server() {
        let owner = |per_user| Account::for_test(json!({"type": "bearer", "per_user": per_user}), Some("ann")).owner;
        assert_eq!([owner(true), owner(false)], ["ann", ""]);
    }

    #[tokio::test]
    async fn a_user_gets_a_login_link_for_their_own_account() {
        assert!(has_login_link(&Account::for_test(json!({"type": "oauth", "per_user": true}), Some("ann"))));
    }

    #[tokio::test]
    async fn a_user_gets_no_login_link_for_the_tenants_account() {
        assert!(!has_login_link(&Account::for_test(json!({"type": "oauth"}), Some("ann"))));
    }
}
