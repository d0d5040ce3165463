//! Tenants, which only the operator manages, and what each of them has defined.

pub(crate) mod definitions;
pub(crate) mod retention;
mod snapshot;

use std::{ops::Deref, sync::Arc};

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sqlx::{Row, postgres::PgRow};
use toolway_egress::Allowlist;
use utoipa::ToSchema;

pub(crate) use self::snapshot::Snapshot;
use crate::{
    Error, Gateway, Name, Page, Paging, Result,
    access::Operator,
    cluster::Change,
    db::{self, Columns, Tx},
    document::{self, Metadata, Saved},
    names,
};

const DEFAULT_RETENTION_DAYS: u32 = 30;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct TenantId(Arc<str>);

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
    /// How many days finished calls and runs are kept: 1 to 3,650, and 30 by default.
    #[schema(minimum = 1, maximum = 3650)]
    pub retention_days: Option<u32>,
    /// Addresses, CIDR ranges and host names that it may reach although they are not public.
    pub egress_allow: Vec<String>,
    /// Anything of yours, up to 16 KiB.
    pub metadata: Metadata,
    /// When it was made.
    #[schema(read_only)]
    pub created_at: Option<DateTime<Utc>>,
    /// When it was last changed.
    #[schema(read_only)]
    pub updated_at: Option<DateTime<Utc>>,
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

    fn allowlist(&self) -> Result<Allowlist> {
        self.egress_allow.join(",").parse().map_err(|error| Error::invalid(format!("egress_allow: {error}")))
    }
}

impl Gateway {
    async fn save_tenant(self: &Arc<Self>, mut tx: Tx, name: Name, tenant: Tenant) -> Result<Saved<Tenant>> {
        tenant.allowlist()?;
        document::check_range("retention_days", tenant.retention_days, 1..=3650)?;
        let days = tenant.retention_days.unwrap_or(DEFAULT_RETENTION_DAYS).cast_signed();
        let settings = db::json(&Tenant { name: String::new(), created_at: None, updated_at: None, ..tenant });
        let upsert = sqlx::query(
            "INSERT INTO tenants AS old (tenant_id, name, settings, retention_days, data_key)
             VALUES ($1, $2, $3, $4, $5)
             ON CONFLICT (name) DO UPDATE SET settings = $3, retention_days = $4,
                 updated_at = CASE WHEN old.settings = $3 THEN old.updated_at ELSE now() END
             RETURNING *",
        );
        let id = names::new_id("ten");
        let upsert = upsert.bind(&id).bind(&*name).bind(settings).bind(days);
        let row = upsert.bind(self.config.master_key.new_tenant_key(&id)).fetch_one(&mut *tx).await?;
        self.commit_change(tx, Change::Tenant(name)).await?;
        Ok(Saved { created: row.try_get::<&str, _>("tenant_id")? == id, value: Tenant::read(&row)? })
    }

    /// Makes a tenant, or replaces its settings.
    ///
    /// # Errors
    /// The name or a setting is not valid.
    pub async fn put_tenant(self: &Arc<Self>, _: &Operator, name: &str, tenant: Tenant) -> Result<Saved<Tenant>> {
        self.save_tenant(self.db.begin_system().await?, name.parse()?, tenant).await
    }

    /// Changes a tenant's settings by a JSON merge patch.
    ///
    /// # Errors
    /// There is no such tenant, or the outcome is not valid.
    pub async fn patch_tenant(self: &Arc<Self>, _: &Operator, name: &str, patch: &Value) -> Result<Tenant> {
        let mut tx = self.db.begin_system().await?;
        let old = sqlx::query("SELECT * FROM tenants WHERE name = $1 FOR NO KEY UPDATE").bind(name);
        let old = old.fetch_optional(&mut *tx).await?.ok_or_else(|| Error::not_found("tenant", name))?;
        Ok(self.save_tenant(tx, name.parse()?, document::patched(&Tenant::read(&old)?, patch)?).await?.value)
    }

    /// Gives one tenant.
    ///
    /// # Errors
    /// There is no such tenant.
    pub async fn get_tenant(&self, _: &Operator, name: &str) -> Result<Tenant> {
        let query = sqlx::query("SELECT * FROM tenants WHERE name = $1").bind(name);
        let row = query.fetch_optional(&mut *self.db.begin_system().await?).await?;
        Tenant::read(&row.ok_or_else(|| Error::not_found("tenant", name))?)
    }

    /// Lists tenants by name.
    ///
    /// # Errors
    /// The paging is not valid.
    pub async fn list_tenants(&self, _: &Operator, paging: &Paging) -> Result<Page<Tenant>> {
        let query = sqlx::query("SELECT * FROM tenants WHERE name > coalesce($1, '') ORDER BY name LIMIT $2");
        let query = query.bind(&paging.cursor).bind(paging.fetch()?);
        let rows = query.fetch_all(&mut *self.db.begin_system().await?).await?;
        paging.page(rows.iter().map(Tenant::read).collect::<Result<Vec<_>>>()?, |tenant| tenant.name.clone())
    }

    /// Erases a tenant and everything that it has stored, and closes its sessions.
    ///
    /// # Errors
    /// There is no such tenant.
    pub async fn delete_tenant(self: &Arc<Self>, _: &Operator, name: &str) -> Result<()> {
        let mut tx = self.db.begin_system().await?;
        // The cascade takes as long as the tenant's call log is.
        sqlx::query("SET LOCAL statement_timeout = 0").execute(&mut *tx).await?;
        let deleted = sqlx::query("DELETE FROM tenants WHERE name = $1").bind(name).execute(&mut *tx).await?;
        if deleted.rows_affected() == 0 {
            return Err(Error::not_found("tenant", name));
        }
        self.commit_change(tx, Change::Tenant(name.parse()?)).await
    }
}
