//! The operator's operations on tenants.

use serde::Deserialize;
use serde_json::Value;
use utoipa::IntoParams;

use super::{Operator, Tenants, keyring, store};
use crate::{
    base::{Code, EditOptions, Error, Name, Page, Paging, Result, Saved, TenantId, document},
    cluster::Change,
    records::audit::NewEntry,
    settings::Tenant,
    store::Tx,
};

/// Which tenants to list.
#[derive(Debug, Default, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
#[non_exhaustive]
pub struct TenantFilter {
    /// List only the tenants that are disabled (`true`), or only those that are not (`false`).
    pub disabled: Option<bool>,
}

impl Tenants {
    /// Creates a tenant, or replaces its settings. Without settings, an existing tenant is left as it is.
    ///
    /// # Errors
    /// The name or a setting is not valid.
    pub async fn put(
        &self,
        _: &Operator,
        name: &str,
        tenant: Option<Tenant>,
        options: &EditOptions,
    ) -> Result<Saved<Tenant>> {
        self.save(name.parse()?, options, |old| Ok(tenant.or_else(|| old.cloned()).unwrap_or_default())).await
    }

    /// Changes a tenant's settings by a JSON merge patch.
    ///
    /// # Errors
    /// There is no such tenant, or the patched settings are not valid.
    pub async fn patch(&self, _: &Operator, name: &str, patch: &Value, options: &EditOptions) -> Result<Tenant> {
        let edit = |old: Option<&Tenant>| document::patched(old.ok_or_else(|| not_found(name))?, patch);
        Ok(self.save(name.parse()?, options, edit).await?.value)
    }

    /// Returns one tenant.
    ///
    /// # Errors
    /// There is no such tenant.
    pub async fn get(&self, _: &Operator, name: &str) -> Result<Tenant> {
        let mut tx = self.db.begin_system().await?;
        store::tenants::find(&mut tx, name).await?.ok_or_else(|| not_found(name))
    }

    /// Lists tenants in the order of their names.
    ///
    /// # Errors
    /// The paging is not valid.
    pub async fn list(&self, _: &Operator, filter: &TenantFilter, paging: &Paging) -> Result<Page<Tenant>> {
        let tenants = store::tenants::list(&self.db, filter, paging.cursor.as_deref(), paging.fetch()?).await?;
        paging.page(tenants, |tenant| tenant.name.clone())
    }

    /// The first step of deleting a tenant, after which it is refused everywhere. It returns the tenant's id, also if an
    /// earlier deletion has not ended. A dry run only checks, and returns `None`.
    pub(crate) async fn begin_deletion(&self, name: &str, options: &EditOptions) -> Result<Option<TenantId>> {
        let mut tx = self.db.begin_system().await?;
        if lock(&mut tx, name, options).await?.is_none() {
            let id = store::tenants::being_deleted(&mut tx, Some(name)).await?.pop().ok_or_else(|| not_found(name))?;
            return Ok((!options.dry_run).then_some(id));
        }
        if options.dry_run {
            return Ok(None);
        }

        let id = store::tenants::mark_deleted(&mut tx, name).await?;
        NewEntry::by_operator(&TenantId::shared(), "tenant.deleted", name).write(&mut tx).await?;
        self.cluster.changes.commit(tx, [Change::Tenant(name.parse()?)]).await?;
        Ok(Some(id))
    }

    /// The tenants whose deletion has begun and not ended.
    pub(crate) async fn being_deleted(&self) -> Result<Vec<TenantId>> {
        store::tenants::being_deleted(&mut self.db.begin_system().await?, None).await
    }

    /// The last step of deleting a tenant: deletes its row, and with that its key and whatever else is left. Revoke its
    /// OAuth tokens first, since they cannot be unsealed afterwards.
    pub(crate) async fn finish_deletion(&self, id: &TenantId) -> Result<()> {
        if let Some(name) = store::tenants::delete(&self.db, id).await? {
            tracing::info!(tenant = %name, "a tenant has been deleted");
        }
        Ok(())
    }

    /// Locks the tenant, and saves the settings that `edit` makes from its old ones. If they are equal to the old ones,
    /// nothing is written.
    async fn save(
        &self,
        name: Name,
        options: &EditOptions,
        edit: impl FnOnce(Option<&Tenant>) -> Result<Tenant>,
    ) -> Result<Saved<Tenant>> {
        let mut tx = self.db.begin_system().await?;
        let existing = lock(&mut tx, &name, options).await?;
        let old = existing.clone().map(Tenant::without_read_only_fields);
        let new = edit(existing.as_ref())?.without_read_only_fields();
        new.check()?;
        if existing.is_none() && !store::tenants::being_deleted(&mut tx, Some(&name)).await?.is_empty() {
            return Err(Error::new(
                Code::Conflict,
                format!("the tenant `{name}` is still being deleted; try again later"),
            ));
        }
        if let Some(unchanged) = existing
            && old.as_ref() == Some(&new)
        {
            return Ok(Saved { value: unchanged, created: false });
        }

        // An existing tenant keeps its own id and key.
        let new_id = TenantId::generate();
        let new_key = keyring::new_tenant_key(&mut tx, &self.master_keys, &new_id).await?;
        let row = store::tenants::upsert(&mut tx, &new_id, &name, &new, new_key).await?;

        let created = old.is_none();
        let action = if created { "tenant.created" } else { "tenant.updated" };
        NewEntry::by_operator(&row.tenant_id, action, &name).between(old.as_ref(), &new).write(&mut tx).await?;
        if !options.dry_run {
            self.cluster.changes.commit(tx, [Change::Tenant(name.clone())]).await?;
            if old.is_some_and(|old| old.disabled != new.disabled) {
                tracing::info!(tenant = %name, disabled = new.disabled, "a tenant has been disabled or enabled");
            }
        }
        Ok(Saved { value: row.into(), created })
    }
}

/// Locks a tenant's name and checks the edit's conditions. Returns the tenant, if it exists.
async fn lock(tx: &mut Tx, name: &str, options: &EditOptions) -> Result<Option<Tenant>> {
    tx.lock_named(name).await?;
    let tenant = store::tenants::find(tx, name).await?;
    options.check(tenant.as_ref().and_then(|tenant| tenant.updated_at))?;
    Ok(tenant)
}

fn not_found(name: &str) -> Error {
    Error::not_found("tenant", name)
}
