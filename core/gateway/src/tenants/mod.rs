//! Tenants, which only the operator manages, and what each of them has defined.

pub(crate) mod definitions;
mod erasure;
pub(crate) mod retention;
mod set_aside;
mod snapshot;

use std::{future::ready, ops::Deref, sync::Arc};

use chrono::{DateTime, Utc};
use futures_util::{StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sqlx::{Row, postgres::PgRow};
use toolway_egress::Allowlist;
use utoipa::{IntoParams, ToSchema};

pub(crate) use self::snapshot::Snapshot;
use crate::{
    EditOptions, Error, Gateway, Name, Page, Paging, Result, Versioned,
    access::{Jwt, Operator},
    audit,
    cluster::Change,
    db::{self, Columns, Tx},
    document::{self, Metadata, Saved},
    limits::Limits,
    names,
};

const DEFAULT_RETENTION_DAYS: u32 = 30;
const MAX_RETURN_URLS: usize = 100;
/// The id of the row that owns what the operator shares. It is no customer, and no route shows it as one.
pub(crate) const SHARED: &str = "shared";

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct TenantId(Arc<str>);

impl TenantId {
    pub(crate) fn from_stored(id: String) -> Self {
        Self(id.into())
    }

    pub(crate) fn is_shared(&self) -> bool {
        *self.0 == *SHARED
    }
}

impl Deref for TenantId {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

/// A tenant. Read-only fields are ignored in a request, so what GET gives can be PUT back.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Tenant {
    /// Its name.
    #[schema(read_only)]
    pub name: String,
    /// Whether its keys are refused and its stored work is stopped.
    pub disabled: bool,
    /// How much it and each of its end users may use.
    pub limits: Limits,
    /// How many days finished calls and runs are kept: 1 to 3,650, and 30 by default.
    #[schema(minimum = 1, maximum = 3650)]
    pub retention_days: Option<u32>,
    /// Which plain calls keep their arguments and result in the call log. Durable calls always do.
    pub log_payloads: LogPayloads,
    /// Addresses, CIDR ranges and host names that it may reach although they are not public.
    pub egress_allow: Vec<String>,
    /// The pages that a browser may be sent back to after an OAuth login. The first is the default.
    pub return_urls: Vec<String>,
    /// Its own identity provider, whose tokens act as its end users.
    pub jwt: Option<Jwt>,
    /// Anything of yours, up to 16 KiB.
    pub metadata: Metadata,
    /// When it was made.
    #[schema(read_only)]
    pub created_at: Option<DateTime<Utc>>,
    /// When it was last changed.
    #[schema(read_only)]
    pub updated_at: Option<DateTime<Utc>>,
}

/// Which plain calls keep their payloads in the call log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum LogPayloads {
    /// None of them. A failed call still keeps its error's text.
    #[default]
    None,
    /// Those that did not succeed.
    Failed,
    /// All of them.
    All,
}

impl Versioned for Tenant {
    fn updated_at(&self) -> Option<DateTime<Utc>> {
        self.updated_at
    }
}

impl Tenant {
    fn read(row: &PgRow) -> Result<Self> {
        Ok(Self {
            name: row.try_get("name")?,
            created_at: row.try_get("created_at")?,
            updated_at: row.try_get("updated_at")?,
            ..row.json("settings")?
        })
    }

    /// Without the read-only fields.
    fn settings(self) -> Self {
        Self { name: String::new(), created_at: None, updated_at: None, ..self }
    }

    fn check(&self) -> Result<()> {
        allowlist(&self.egress_allow)?;
        self.limits.check()?;
        document::check_range("retention_days", self.retention_days, 1..=3650)?;
        let is_page =
            |url: &String| url::Url::parse(url).is_ok_and(|url| !matches!(url.scheme(), "javascript" | "data"));
        if self.return_urls.len() > MAX_RETURN_URLS || !self.return_urls.iter().all(is_page) {
            return Err(Error::invalid(format!("`return_urls` takes up to {MAX_RETURN_URLS} whole URLs of pages")));
        }
        self.jwt.iter().try_for_each(Jwt::check)
    }
}

fn allowlist(egress_allow: &[String]) -> Result<Allowlist> {
    egress_allow.join(",").parse().map_err(|error| Error::invalid(format!("egress_allow: {error}")))
}

/// Which tenants are meant.
#[derive(Debug, Default, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
#[non_exhaustive]
pub struct TenantFilter {
    /// Only those that are disabled, or only those that are not.
    pub disabled: Option<bool>,
}

async fn find(tx: &mut Tx, name: &str) -> Result<Option<Tenant>> {
    let query = sqlx::query("SELECT * FROM tenants WHERE name = $1 AND tenant_id <> $2").bind(name).bind(SHARED);
    query.fetch_optional(&mut **tx).await?.as_ref().map(Tenant::read).transpose()
}

/// Locks a tenant's name, checks the edit's conditions, and gives the tenant.
async fn lock(tx: &mut Tx, name: &str, options: &EditOptions) -> Result<Option<Tenant>> {
    tx.lock_named(name).await?;
    let found = find(tx, name).await?;
    options.check(found.as_ref().and_then(|tenant| tenant.updated_at)).map(|()| found)
}

impl Gateway {
    /// Saves what `change` makes of the old settings, under a lock. Equal ones change nothing.
    async fn save_tenant(
        self: &Arc<Self>,
        name: Name,
        options: &EditOptions,
        change: impl FnOnce(Option<&Tenant>) -> Result<Tenant>,
    ) -> Result<Saved<Tenant>> {
        let mut tx = self.db.begin_system().await?;
        let found = lock(&mut tx, &name, options).await?;
        let (old, new) = (found.clone().map(Tenant::settings), change(found.as_ref())?.settings());
        new.check()?;
        if let Some(unchanged) = found.filter(|_| old.as_ref() == Some(&new)) {
            return Ok(Saved { value: unchanged, created: false });
        }
        let upsert = sqlx::query(
            "INSERT INTO tenants (tenant_id, name, settings, retention_days, issuer, audience, data_key, master_key_id)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8)
             ON CONFLICT (name) DO UPDATE SET settings = $3, retention_days = $4, issuer = $5, audience = $6,
                 updated_at = clock_timestamp()
             RETURNING *",
        );
        let (id, days) = (names::new_id("ten"), new.retention_days.unwrap_or(DEFAULT_RETENTION_DAYS).cast_signed());
        let (issuer, audience) = new.jwt.as_ref().map(|jwt| (&jwt.issuer, jwt.lookup_key())).unzip();
        let (data_key, master_key_id) = self.master_keys.new_tenant_key(&mut tx, &id).await?;
        let upsert = upsert.bind(&id).bind(&*name).bind(db::json(&new)).bind(days).bind(issuer).bind(audience);
        let row = upsert.bind(data_key).bind(master_key_id).fetch_one(&mut *tx).await?;
        let action = if old.is_some() { "tenant.updated" } else { "tenant.created" };
        let entry = audit::Change::by_operator(row.try_get("tenant_id")?, action, &name).between(old.as_ref(), &new);
        entry.write(&mut tx).await?;
        if !options.dry_run {
            self.commit_changes(tx, [Change::Tenant(name)]).await?;
        }
        Ok(Saved { created: old.is_none(), value: Tenant::read(&row)? })
    }

    /// Makes a tenant, or replaces its settings. Without settings it leaves an existing tenant as it is.
    ///
    /// # Errors
    /// The name or a setting is not valid.
    pub async fn put_tenant(
        self: &Arc<Self>,
        _: &Operator,
        name: &str,
        tenant: Option<Tenant>,
        options: &EditOptions,
    ) -> Result<Saved<Tenant>> {
        self.save_tenant(name.parse()?, options, |old| Ok(tenant.or_else(|| old.cloned()).unwrap_or_default())).await
    }

    /// Changes a tenant's settings by a JSON merge patch.
    ///
    /// # Errors
    /// There is no such tenant, or the outcome is not valid.
    pub async fn patch_tenant(
        self: &Arc<Self>,
        _: &Operator,
        name: &str,
        patch: &Value,
        options: &EditOptions,
    ) -> Result<Tenant> {
        let change =
            |old: Option<&Tenant>| document::patched(old.ok_or_else(|| Error::not_found("tenant", name))?, patch);
        Ok(self.save_tenant(name.parse()?, options, change).await?.value)
    }

    /// Gives one tenant.
    ///
    /// # Errors
    /// There is no such tenant.
    pub async fn get_tenant(&self, _: &Operator, name: &str) -> Result<Tenant> {
        find(&mut self.db.begin_system().await?, name).await?.ok_or_else(|| Error::not_found("tenant", name))
    }

    /// Lists tenants by name.
    ///
    /// # Errors
    /// The paging is not valid.
    pub async fn list_tenants(&self, _: &Operator, filter: &TenantFilter, paging: &Paging) -> Result<Page<Tenant>> {
        let query = sqlx::query(
            "SELECT * FROM tenants WHERE name > coalesce($1, '') AND tenant_id <> $2 ORDER BY name LIMIT $3",
        );
        // Settings are only text to Postgres, so with a filter it is the reader that stops at a full page.
        let (wanted, mut tx) = (paging.fetch()?, self.db.begin_system().await?);
        let query = query.bind(&paging.cursor).bind(SHARED).bind(filter.disabled.is_none().then_some(wanted));
        let tenants = query.fetch(&mut *tx).map(|row| Tenant::read(&row?));
        let tenants = tenants.try_filter(|tenant| ready(filter.disabled.is_none_or(|it| it == tenant.disabled)));
        paging.page(tenants.take(wanted as usize).try_collect::<Vec<_>>().await?, |tenant| tenant.name.clone())
    }
}
