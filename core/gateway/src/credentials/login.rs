//! An OAuth login, in two steps.
//!
//! Its link can be forwarded to a victim. So the callback only parks the grant, under a code that goes to the browser
//! that signed in, and it becomes a credential when the tenant and user that began the login bring that code.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use sqlx::{Row, ValueRef, postgres::PgRow};
use toolway_mcp::oauth::{self, Callback, Grant, Pending};
use url::Url;
use utoipa::ToSchema;

use super::{Account, Credential, client::union, store::Material};
use crate::{
    Code, Error, Gateway, Name, Result, Secret,
    access::{self, Caller},
    db::{self, Columns},
    names,
    servers::AuthKind,
    tenants::{Snapshot, TenantId},
};

/// How long a user has to sign in, and the application then to complete.
const SIGN_IN_TIME: Duration = Duration::from_secs(1800);
const COMPLETION_TIME: Duration = Duration::from_secs(600);
/// Of one user and server. A new one pushes out the oldest.
const MAX_OPEN: i64 = 16;
const MAX_URL_BYTES: usize = 4096;
const OWN_PARAMETERS: [&str; 4] = ["server", "code", "error", "error_description"];

/// A login to begin.
#[derive(Debug, Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct AuthorizationRequest {
    /// Where the browser goes afterwards, with `server` and `code`, or `error`: one of the tenant's `return_urls`, with
    /// any query, or a loopback URL. By default the first of those, or else a page that shows the code.
    pub return_url: Option<String>,
}

/// A login that has begun.
#[derive(Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct Authorization {
    /// The page to send the user's browser to, within 30 minutes.
    pub authorization_url: String,
}

/// What completes a login.
#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct AuthorizationCode {
    /// The `code` that the browser brought to the return URL. It is good once, for 10 minutes.
    #[schema(value_type = String)]
    pub code: Secret,
}

/// What is sealed while the user signs in.
#[derive(Serialize, Deserialize)]
struct Begun {
    server: Name,
    return_url: Url,
    pending: Pending,
}

fn open<T: serde::de::DeserializeOwned>(tenant: &Snapshot, row: &PgRow) -> Result<T> {
    tenant.key.open_json(&["login", row.try_get("id")?], row.try_get("secret")?)
}

/// The grant of a login that has reached the callback. A login that has not has no grant yet.
pub(super) fn parked_grant(tenant: &Snapshot, row: &PgRow) -> Option<Grant> {
    let is_parked = !row.try_get_raw("code_hash").ok()?.is_null();
    is_parked.then(|| open(tenant, row).ok())?
}

fn page_of(mut url: Url) -> Url {
    url.set_query(None);
    url.set_fragment(None);
    url
}

impl Account {
    /// Whoever could choose it freely would get the code of a forwarded link.
    fn return_url(&self, wished: Option<&str>) -> Result<Url> {
        let (allowed, own) = (&self.tenant.settings.return_urls, self.gateway.public_url("/oauth/return")?);
        let Some(wished) = wished.or(allowed.first().map(String::as_str)) else { return Ok(own) };
        let pages = allowed.iter().filter_map(|url| url.parse().ok()).chain([self.gateway.public_url("/console")?]);
        let pages = pages.chain(allowed.is_empty().then_some(own));
        let is_allowed = |url: &Url| {
            let is_loopback = matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]"));
            (is_loopback && matches!(url.scheme(), "http" | "https"))
                || pages.map(page_of).any(|it| it == page_of(url.clone()))
        };
        Url::parse(wished).ok().filter(|_| wished.len() <= MAX_URL_BYTES).filter(is_allowed).ok_or_else(|| {
            Error::invalid(
                "`return_url` must be one of the tenant's `return_urls`, which the operator sets, or on loopback",
            )
        })
    }

    pub(super) async fn begin_login(&self, return_url: Option<&str>) -> Result<Url> {
        let not_oauth =
            || Error::invalid(format!("the `auth.type` of the server `{}` is not `oauth`", self.server.name));
        let (auth, return_url) = (self.auth(AuthKind::Oauth).ok_or_else(not_oauth)?, self.return_url(return_url)?);
        let (mut discovery, stored) = (self.discover(auth).await?, self.read().await?);
        // A login for one more scope must not lose those that the user has granted.
        let earlier = stored.iter().flat_map(|stored| match &stored.material {
            Material::Grant(grant) if discovery.has_issuer(grant.issuer()) => {
                vec![grant.scopes_to_keep(), &stored.wanted_scopes]
            }
            _ => Vec::new(),
        });
        let scopes = union([&discovery.scopes[..]].into_iter().chain(earlier));
        discovery.scopes = scopes.clone();
        let (client, state) = (self.client(auth, &discovery).await?, names::new_secret(""));
        let begun = discovery.begin(client, &self.gateway.redirect_uri()?, scopes, &state);
        let (url, pending) = begun.map_err(|error| self.failure(&error))?;

        let insert = self.query(
            "WITH oldest AS (DELETE FROM logins WHERE id IN (
                 SELECT id FROM logins WHERE binding = $1 AND end_user = $2 AND code_hash IS NULL ORDER BY id DESC OFFSET $3))
             INSERT INTO logins (binding, end_user, tenant_id, id, state_hash, secret, expires_at)
             VALUES ($1, $2, $4, $5, $6, $7, now() + $8)",
        );
        let (id, begun) = (names::new_id("login"), Begun { server: self.server.name.clone(), return_url, pending });
        let insert = insert.bind(MAX_OPEN - 1).bind(&*self.tenant.id).bind(&id).bind(access::hash(&state));
        self.update(insert.bind(self.tenant.key.seal_json(&["login", &id], &begun)).bind(SIGN_IN_TIME)).await?;
        Ok(url)
    }

    /// Exchanges the authorization code and parks the grant. Gives what the return URL is told.
    async fn park(&self, id: &str, pending: Pending, callback: &Callback) -> Result<Vec<(&'static str, String)>> {
        let grant = match pending.finish(&self.tenant.http, callback).await {
            Ok(grant) => grant,
            Err(error) => {
                // An `error` in the callback is only the browser's word.
                if callback.error.as_deref().is_none_or(str::is_empty) {
                    self.forget_client_if(&error).await?;
                }
                let failure = self.failure(&error);
                let code = if let oauth::Error::Refused { code, .. } = error { code } else { db::word(failure.code) };
                return Ok(vec![("error", code), ("error_description", failure.to_string())]);
            }
        };
        let update =
            sqlx::query("UPDATE logins SET code_hash = $2, secret = $3, expires_at = now() + $4 WHERE id = $1");
        let (code, sealed) = (names::new_secret(""), self.tenant.key.seal_json(&["login", id], &grant));
        self.update(update.bind(id).bind(access::hash(&code)).bind(sealed).bind(COMPLETION_TIME)).await?;
        Ok(vec![("code", code)])
    }
}

impl Gateway {
    /// Begins a login to a server for the acting user, or without a user for the tenant.
    ///
    /// # Errors
    /// The caller may not, the return URL is not allowed, or the authorization server cannot be found.
    pub async fn authorize(
        self: &Arc<Self>,
        caller: &Caller,
        server: &str,
        request: AuthorizationRequest,
    ) -> Result<Authorization> {
        let url = Account::of_caller(self, caller, server)?.begin_login(request.return_url.as_deref()).await?;
        Ok(Authorization { authorization_url: url.into() })
    }

    /// Takes a browser back from the authorization server, and gives the page to send it on to.
    ///
    /// # Errors
    /// No login has this `state`. Any other failure goes to that page, as `error`.
    pub async fn receive_callback(self: &Arc<Self>, callback: Callback) -> Result<Url> {
        let unknown = || Error::invalid("this login has expired or has been used; begin it again");
        let state_hash = access::hash(callback.state.as_deref().unwrap_or_default());
        let find = sqlx::query("SELECT tenant_id FROM logins WHERE state_hash = $1").bind(&state_hash);
        let found = find.fetch_optional(&mut *self.db.begin_system().await?).await?.ok_or_else(unknown)?;
        let tenant = self.snapshot_by_id(&found.word::<TenantId>("tenant_id")?).await?;
        let tenant = tenant.filter(|tenant| !tenant.settings.disabled).ok_or_else(unknown)?;
        let mut tx = self.db.begin_for(&tenant.id).await?;
        let take =
            sqlx::query("UPDATE logins SET state_hash = NULL WHERE state_hash = $1 AND expires_at > now() RETURNING *");
        let row = take.bind(&state_hash).fetch_optional(&mut *tx).await?.ok_or_else(unknown)?;
        tx.commit().await?;

        let Begun { server: name, mut return_url, pending } = open(&tenant, &row)?;
        let server = tenant.servers.get(&name).filter(|server| row.try_get("binding").ok() == Some(&*server.binding));
        let account = Account::new(self, &tenant, server.ok_or_else(unknown)?, None);
        let account = Account { owner: row.try_get("end_user")?, ..account };
        let outcome = account.park(row.try_get("id")?, pending, &callback).await?;
        let kept = return_url.query_pairs().into_owned().filter(|(name, _)| !OWN_PARAMETERS.contains(&name.as_str()));
        let kept: Vec<_> = kept.collect();
        return_url.query_pairs_mut().clear().extend_pairs(kept).append_pair("server", &name).extend_pairs(outcome);
        Ok(return_url)
    }

    /// Makes a parked grant the credential of the caller that began its login.
    ///
    /// # Errors
    /// The caller may not, or the code is not one of its own logins to this server.
    pub async fn complete_authorization(
        self: &Arc<Self>,
        caller: &Caller,
        server: &str,
        code: AuthorizationCode,
    ) -> Result<Credential> {
        let account = Account::of_caller(self, caller, server)?;
        let mut tx = self.db.begin(caller).await?;
        let take = account.query(
            "DELETE FROM logins WHERE binding = $1 AND end_user = $2 AND code_hash = $3 AND expires_at > now() RETURNING *",
        );
        let row =
            take.bind(access::hash(code.code.expose().trim())).fetch_optional(&mut *tx).await?.ok_or_else(|| {
                Error::new(
                    Code::NotFound,
                    "the code has expired, has been used, or is not from a login that this user began",
                )
            })?;
        let grant: Box<Grant> = open(&caller.tenant, &row)?;
        Ok(account.store(tx, caller, &Material::Grant(grant)).await?.value)
    }
}
