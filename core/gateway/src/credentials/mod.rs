//! What goes to a server on someone's behalf: tokens, headers, template variables and OAuth grants.
//!
//! - With `per_user`, a user's calls carry that user's credential or fail. There is no falling back to another's.
//! - A credential is set aside when its server points elsewhere, so it goes only where it was stored for.
//! - Deleting an OAuth credential revokes its tokens at their issuer.
//! - A session reads its credential when it connects, and is retired when that is replaced.
//! - An OAuth grant becomes a credential only when the tenant and user that began the login complete it.
//! - One node at a time refreshes a grant, and stores the new one before anyone uses it.

mod account;
mod bearer;
mod client;
mod link;
mod login;
mod refresh;
mod revocation;
mod store;
mod supply;

use std::sync::Arc;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use sqlx::{Row, postgres::PgRow};
use utoipa::{IntoParams, ToSchema};

pub use self::login::{Authorization, AuthorizationCode, AuthorizationRequest};
use self::store::Material;
pub(crate) use self::{
    account::{Account, Need},
    client::{MachineTokens, unbind_issuer},
    revocation::{Revocations, delete_all, delete_under, revoke_due},
    store::{Replacement, audit_loss, supersede},
    supply::Supply,
};
use crate::{
    Code, Error, Gateway, Page, Paging, Result, Saved, Secret,
    access::{Caller, Scope},
    db::{self, Columns},
    servers::{AuthKind, Secrets},
    vault::{PayloadColumn, PayloadKey},
};

const MAX_BYTES: usize = 64 * 1024;
/// Those that let a user connect their own accounts.
const USERS_SCOPES: [Scope; 3] = [Scope::Call, Scope::Run, Scope::Manage];

/// A credential to store: the one of these that its server takes.
#[derive(Debug, Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct NewCredential {
    /// For a server whose `auth.type` is `bearer`.
    #[schema(value_type = Option<String>)]
    pub token: Option<Secret>,
    /// For a server whose `auth.type` is `headers`.
    #[schema(value_type = Option<std::collections::BTreeMap<String, String>>)]
    pub headers: Option<Secrets>,
    /// For a server with a `template`.
    #[schema(value_type = Option<std::collections::BTreeMap<String, String>>)]
    pub variables: Option<Secrets>,
}

/// A stored credential. Its secret is never shown.
#[derive(Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct Credential {
    /// Its id, which is new whenever it is replaced.
    pub id: String,
    /// Its server.
    pub server: String,
    /// Its end user, unless it is the tenant's.
    pub user: Option<String>,
    /// `connected`; `expired` where it cannot be refreshed; or `failed` once it has been refused.
    pub state: &'static str,
    /// With `failed`: why.
    pub detail: Option<String>,
    /// The OAuth scopes that were granted.
    pub scopes: Vec<String>,
    /// When its access token expires.
    pub expires_at: Option<DateTime<Utc>>,
    /// Whether a new access token is fetched when it is needed.
    pub refreshable: bool,
    /// When it was stored.
    pub created_at: DateTime<Utc>,
    /// When it was last refreshed or refused.
    pub updated_at: DateTime<Utc>,
}

/// Which credentials are meant.
#[derive(Debug, Default, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
#[non_exhaustive]
pub struct CredentialFilter {
    /// Only those of this server.
    pub server: Option<String>,
    /// Only those of this end user.
    pub user: Option<String>,
}

impl Credential {
    fn read(key: &PayloadKey, row: &PgRow) -> Result<Self> {
        let detail = key.text(row, PayloadColumn::CREDENTIAL_FAILURE.of(row.try_get("id")?))?;
        let refreshable: bool = row.try_get("refreshable")?;
        let expires_at: Option<DateTime<Utc>> = row.try_get("expires_at")?;
        let state = match expires_at {
            Some(end) if end <= Utc::now() && !refreshable => "expired",
            _ if detail.is_some() => "failed",
            _ => "connected",
        };
        Ok(Self {
            id: row.try_get("id")?,
            server: row.try_get("server")?,
            user: row.user()?,
            state,
            detail,
            scopes: row.try_get("scopes")?,
            expires_at,
            refreshable,
            created_at: row.try_get("connected_at")?,
            updated_at: row.try_get("updated_at")?,
        })
    }
}

impl NewCredential {
    fn material(self, account: &Account) -> Result<Material> {
        let server = &account.server;
        let material =
            match (server.settings.auth.as_ref().map(|auth| auth.kind), self.token, self.headers, self.variables) {
                (Some(AuthKind::Bearer), Some(token), None, None) => Material::Token(token),
                (Some(AuthKind::Headers), None, Some(headers), None) => Material::Headers(headers),
                (None, None, None, Some(variables)) if server.settings.template.is_some() => {
                    Material::Variables(variables)
                }
                (kind, ..) => {
                    let wanted = match kind {
                        Some(AuthKind::Bearer) => "only `token`",
                        Some(AuthKind::Headers) => "only `headers`",
                        Some(AuthKind::Oauth) => "a login; begin it with POST /v1/servers/{server}/authorize",
                        Some(AuthKind::ClientCredentials) => "only the client in its own settings",
                        None if server.settings.template.is_some() => "only `variables`",
                        None => "no credential until it has `auth`",
                    };
                    return Err(Error::invalid(format!("the server `{}` takes {wanted}", server.name)));
                }
            };
        if db::json(&material).len() > MAX_BYTES {
            return Err(Error::new(Code::TooLarge, format!("a credential may have {MAX_BYTES} bytes")));
        }
        account.check(&material).map(|()| material)
    }
}

impl Gateway {
    /// Stores the acting user's credential for a server, or without a user the tenant's. Without a new one, it
    /// leaves the stored one as it is.
    ///
    /// # Errors
    /// The caller may not, there is no such server, or the server does not take this credential.
    pub async fn put_credential(
        self: &Arc<Self>,
        caller: &Caller,
        server: &str,
        new: Option<NewCredential>,
    ) -> Result<Saved<Credential>> {
        let account = Account::of_caller(self, caller, server)?;
        if new.is_none()
            && let Some(row) = account.row(&mut self.db.begin(caller).await?).await?
        {
            return Ok(Saved { value: Credential::read(&caller.tenant.payload_key, &row)?, created: false });
        }
        let material = new.unwrap_or_default().material(&account)?;
        account.store(self.db.begin(caller).await?, caller, &material).await
    }

    /// Gives the state of the acting user's credential for a server, or without a user the tenant's.
    ///
    /// # Errors
    /// The caller may not, or there is no such server or credential.
    pub async fn get_credential(self: &Arc<Self>, caller: &Caller, server: &str) -> Result<Credential> {
        let account = Account::of_caller(self, caller, server)?;
        let row = account.row(&mut self.db.begin(caller).await?).await?;
        Credential::read(
            &caller.tenant.payload_key,
            &row.ok_or_else(|| Error::not_found("credential for the server", server))?,
        )
    }

    /// Deletes the acting user's credential for a server, or without a user the tenant's, and revokes its tokens.
    ///
    /// # Errors
    /// The caller may not, or there is no such server or credential.
    pub async fn delete_credential(self: &Arc<Self>, caller: &Caller, server: &str) -> Result<()> {
        Account::of_caller(self, caller, server)?.delete(caller).await
    }

    /// Lists the acting user's credentials, or without a user all of the tenant's, the newest first.
    ///
    /// # Errors
    /// The caller may not.
    pub async fn list_credentials(
        &self,
        caller: &Caller,
        filter: &CredentialFilter,
        paging: &Paging,
    ) -> Result<Page<Credential>> {
        account::require_scope(caller)?;
        let query = sqlx::query(
            "SELECT * FROM credentials WHERE ($1::text IS NULL OR id < $1) AND ($2::text IS NULL OR server = $2)
               AND ($3::text IS NULL OR end_user = $3) ORDER BY id DESC LIMIT $4",
        );
        let query = query.persistent(false).bind(&paging.cursor).bind(&filter.server);
        let query = query.bind(filter.user.as_deref().or(caller.user.as_deref())).bind(paging.fetch()?);
        let rows = query.fetch_all(&mut *self.db.begin(caller).await?).await?;
        let Page { data, next_cursor } = paging.page(&rows, |row| row.try_get("id").unwrap_or_default())?;
        // Left out are those that are set aside, and those for a shared server that one of the tenant's own hides.
        let is_in_use = |row: &&PgRow| {
            let server = caller.tenant.servers.get(row.try_get::<&str, _>("server").unwrap_or_default());
            server.is_some_and(|it| caller.may_see(&it.name) && row.try_get("binding").ok() == Some(&*it.binding))
        };
        let shown = data.into_iter().filter(is_in_use).map(|row| Credential::read(&caller.tenant.payload_key, row));
        Ok(Page { data: shown.collect::<Result<_>>()?, next_cursor })
    }
}
