//! An OAuth login: `authorize` begins it, `receive_callback` gets its grant, and `complete_authorization` stores that.
//!
//! A login's link can be forwarded to a victim, so the callback does not store a credential. It only *parks* the grant
//! in the login's row, under a code that goes to the browser that signed in. The grant becomes a credential when the
//! tenant and user that began the login bring that code.

use std::sync::Arc;

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use toolway_mcp::oauth::{self, Callback, Grant, Pending};
use url::Url;
use utoipa::ToSchema;

use super::{
    Account, Credential, Credentials,
    client::merge_scopes,
    return_url,
    store::logins::{self, LoginRow},
    stored::{CredentialSecret, StoredCredential},
};
use crate::{
    access::Caller,
    base::{Code, Error, LoginId, Name, Result, Secret, new_secret, sha256_hex},
    settings::AuthKind,
    tenants::TenantSnapshot,
};

/// A request to begin an OAuth login.
#[derive(Debug, Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct AuthorizationRequest {
    /// Where the browser goes after signing in. Toolway adds the query parameter `server`, and either `code` or
    /// `error`. The URL must be one of the tenant's `return_urls`, with any query, or a loopback URL. The default is
    /// the first of the `return_urls`, or else a page that shows the code.
    pub return_url: Option<String>,
}

/// An OAuth login that has begun.
#[derive(Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct Authorization {
    /// The page to send the user's browser to. The user has 30 minutes to sign in.
    pub authorization_url: String,
}

/// The code that completes an OAuth login.
#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct AuthorizationCode {
    /// The `code` that the browser brought to the return URL. It works once, within 10 minutes.
    #[schema(value_type = String)]
    pub code: Secret,
}

/// What a login's row holds while the user signs in. Its serde form is stored, so it must not change.
#[derive(Serialize, Deserialize)]
struct PendingLogin {
    server: Name,
    return_url: Url,
    pending: Pending,
}

fn sealing_context(id: &LoginId) -> [&str; 2] {
    ["login", id.as_str()]
}

impl LoginRow {
    fn open<T: DeserializeOwned>(&self, tenant: &TenantSnapshot) -> Result<T> {
        tenant.key.open_json(&sealing_context(&self.id), &self.secret)
    }

    /// Returns `None` if no grant has been parked yet, or if it cannot be read.
    pub(super) fn parked_grant(&self, tenant: &TenantSnapshot) -> Option<Grant> {
        if self.code_hash.is_some() { self.open(tenant).ok() } else { None }
    }
}

impl Credentials {
    /// Begins a login to a server for the acting user, or for the tenant if there is no user.
    ///
    /// # Errors
    /// The caller lacks the scope, the return URL is not allowed, or the authorization server cannot be found.
    pub async fn authorize(
        self: &Arc<Self>,
        caller: &Caller,
        server: &str,
        request: AuthorizationRequest,
    ) -> Result<Authorization> {
        let url = self.callers_account(caller, server)?.begin_login(request.return_url.as_deref()).await?;
        Ok(Authorization { authorization_url: url.into() })
    }

    /// Handles a browser that comes back from the authorization server, and returns the page to redirect it to.
    ///
    /// # Errors
    /// No login has this `state`. A failure at the authorization server is reported to that page instead, as `error`.
    pub async fn receive_callback(self: &Arc<Self>, callback: Callback) -> Result<Url> {
        let unknown = || Error::invalid("this login has expired or has been used; begin it again");
        let state_hash = sha256_hex(callback.state.as_deref().unwrap_or_default());
        let tenant_id = logins::tenant_of_state(&self.db, &state_hash).await?.ok_or_else(unknown)?;
        let tenant = self.tenants.snapshot_by_id(&tenant_id).await?;
        let tenant = tenant.filter(|tenant| !tenant.settings.disabled).ok_or_else(unknown)?;

        let mut tx = self.db.begin_for(&tenant.id).await?;
        let row = logins::take_by_state(&mut tx, &state_hash).await?.ok_or_else(unknown)?;
        tx.commit().await?;

        let login: PendingLogin = row.open(&tenant)?;
        let server = tenant.servers.get(&login.server).filter(|server| server.binding == row.binding);
        let account = self.account(&tenant, server.ok_or_else(unknown)?, None).with_owner(&row.end_user);
        let outcome = account.fetch_and_park_grant(&row.id, login.pending, &callback).await?;
        Ok(return_url::with_outcome(login.return_url, &login.server, outcome))
    }

    /// Stores a parked grant as the credential of the caller that began its login.
    ///
    /// # Errors
    /// The caller lacks the scope, or the code is not from one of its own logins to this server.
    pub async fn complete_authorization(
        self: &Arc<Self>,
        caller: &Caller,
        server: &str,
        code: AuthorizationCode,
    ) -> Result<Credential> {
        let account = self.callers_account(caller, server)?;
        let code_hash = sha256_hex(code.code.expose().trim());
        let mut tx = self.db.begin(caller).await?;
        let Some(row) = logins::take_by_code(&mut tx, account.key(), &code_hash).await? else {
            let detail = "the code has expired, has been used, or is not from a login that this user began";
            return Err(Error::new(Code::NotFound, detail));
        };

        let secret = CredentialSecret::Grant(row.open(&caller.tenant)?);
        Ok(account.save(tx, caller, &secret).await?.value)
    }
}

impl Account {
    /// Stores a new login, and returns the authorization server's page at which the user signs in.
    pub(super) async fn begin_login(&self, return_url: Option<&str>) -> Result<Url> {
        let Some(auth) = self.auth(AuthKind::Oauth) else {
            return Err(Error::invalid(format!("the `auth.type` of the server `{}` is not `oauth`", self.server.name)));
        };
        let return_url = return_url::choose(return_url, &self.tenant.settings.return_urls, &self.credentials.config)?;
        let mut discovery = self.discover(auth).await?;

        // A login for one more scope must not lose the scopes that the user has already granted.
        let stored = self.read().await?;
        let scopes = match &stored {
            Some(StoredCredential { secret: CredentialSecret::Grant(grant), wanted_scopes, .. })
                if discovery.has_issuer(grant.issuer()) =>
            {
                merge_scopes([&discovery.scopes[..], grant.scopes_to_keep(), wanted_scopes])
            }
            _ => merge_scopes([&discovery.scopes[..]]),
        };
        discovery.scopes.clone_from(&scopes);

        let client = self.client(auth, &discovery).await?;
        let state = new_secret("");
        let (url, pending) = discovery
            .begin(client, &self.credentials.redirect_uri()?, scopes, &state)
            .map_err(|error| self.oauth_error(&error))?;

        let id = LoginId::generate();
        let login = PendingLogin { server: self.server.name.clone(), return_url, pending };
        let sealed = self.tenant.key.seal_json(&sealing_context(&id), &login);
        let mut tx = self.begin().await?;
        logins::insert(&mut tx, &self.tenant.id, self.key(), &id, &sha256_hex(&state), &sealed).await?;
        tx.commit().await?;
        Ok(url)
    }

    /// Exchanges the callback's authorization code for a grant, and parks that. Returns the query parameters that tell
    /// the return URL how it went.
    async fn fetch_and_park_grant(
        &self,
        id: &LoginId,
        pending: Pending,
        callback: &Callback,
    ) -> Result<Vec<(&'static str, String)>> {
        let grant = match pending.finish(&self.tenant.http, callback).await {
            Ok(grant) => grant,
            Err(cause) => {
                // Anyone can put an `error` into the callback's URL, so that is no reason to forget the client.
                if callback.error.as_deref().is_none_or(str::is_empty) {
                    self.forget_rejected_client(&cause).await?;
                }
                let error = self.oauth_error(&cause);
                let code = if let oauth::Error::Refused { code, .. } = cause { code } else { error.code.to_string() };
                return Ok(vec![("error", code), ("error_description", error.to_string())]);
            }
        };

        let code = new_secret("");
        let sealed = self.tenant.key.seal_json(&sealing_context(id), &grant);
        let mut tx = self.begin().await?;
        logins::park_grant(&mut tx, id, &sha256_hex(&code), &sealed).await?;
        tx.commit().await?;
        Ok(vec![("code", code)])
    }
}
