//! Saves and deletes definitions (servers, providers, rules and agents), and decides what happens to credentials.
//!
//! - A tenant's edits run one at a time, and each is audited. Saving equal settings changes nothing.
//! - A credential is never sent to a destination that it was not stored for.
//! - An edit that points a definition somewhere else can be undone for a week without losing its credentials.
//! - Deleting a definition revokes the OAuth tokens that were stored for it, in every tenant.

mod binding;

use std::sync::Arc;

use crate::{
    access::Caller,
    base::{BindingId, EditOptions, Error, Name, Result, Saved},
    cluster::Cluster,
    credentials::Credentials,
    limits::{Limiter, Quota},
    settings::{Definition, Scope, Server, Stored},
    store::{Db, Tx},
    tenants::store::definitions::{self as store, NewDefinition},
};

pub(crate) struct Definitions {
    db: Arc<Db>,
    cluster: Arc<Cluster>,
    limiter: Arc<Limiter>,
    credentials: Arc<Credentials>,
}

impl Definitions {
    pub(crate) fn new(
        db: Arc<Db>,
        cluster: Arc<Cluster>,
        limiter: Arc<Limiter>,
        credentials: Arc<Credentials>,
    ) -> Arc<Self> {
        Arc::new(Self { db, cluster, limiter, credentials })
    }

    /// Saves the settings that `edit` returns. It runs under the tenant's lock, and gets the old settings if there are
    /// any that can be read.
    pub(crate) async fn save<T: Definition>(
        &self,
        caller: &Caller,
        name: &Name,
        options: &EditOptions,
        edit: impl FnOnce(Option<&T>) -> Result<T>,
    ) -> Result<Saved<Stored<T>>> {
        caller.require(Scope::Manage)?;
        self.save_in(self.db.begin(caller).await?, caller, name, options, edit).await
    }

    /// Like [`Definitions::save`]. `tx` is committed only if the settings have changed.
    pub(crate) async fn save_in<T: Definition>(
        &self,
        mut tx: Tx,
        caller: &Caller,
        name: &Name,
        options: &EditOptions,
        edit: impl FnOnce(Option<&T>) -> Result<T>,
    ) -> Result<Saved<Stored<T>>> {
        caller.require(Scope::Manage)?;
        let tenant = &caller.tenant;
        let old_row = store::lock(&mut tx, &tenant.id, T::KIND, name, options).await?;
        let created = old_row.is_none();
        let mut old = old_row.and_then(|row| row.open::<T>(&tenant.key).ok());

        let settings = edit(old.as_ref().map(|old| &old.settings))?;
        if created && T::KIND == Server::KIND {
            self.limiter.ensure_quota(&mut tx, caller, Quota::Servers, store::COUNT_SERVERS).await?;
        }
        if let Some(unchanged) = old.take_if(|old| old.settings == settings) {
            return Ok(Saved { value: unchanged, created });
        }

        let bound = binding::bind(&mut tx, caller, name, old.as_ref(), settings).await?;
        let new = NewDefinition {
            name,
            settings: &bound.settings,
            binding: &bound.binding,
            session_revision: bound.session_revision,
            created_at: old.as_ref().map(|old| old.created_at),
        };
        let row = store::upsert(&mut tx, tenant, new).await?;

        let action = format!("{}.{}", T::KIND, if created { "created" } else { "updated" });
        let entry = caller.audit(&action, name).between(old.as_ref().map(|old| &old.settings), &bound.settings);
        entry.write(&mut tx).await?;
        if !options.dry_run {
            self.cluster.changes.commit(tx, [tenant.change()]).await?;
        }
        Ok(Saved { value: row.open(&tenant.key)?, created })
    }

    /// The settings that [`Definitions::save`] would store now. It is for checks that are too slow to make under the
    /// tenant's lock.
    pub(crate) async fn preview<T: Definition>(
        &self,
        caller: &Caller,
        name: &Name,
        options: &EditOptions,
        edit: impl FnOnce(Option<&T>) -> Result<T>,
    ) -> Result<T> {
        let dry_run = EditOptions { dry_run: true, ..options.clone() };
        Ok(self.save(caller, name, &dry_run, edit).await?.value.settings)
    }

    /// Deletes a definition, with its rows that were set aside and all their credentials, and commits `tx`.
    ///
    /// `visible` is the definition that the caller sees under this name. It only selects the error for when the tenant
    /// has none of its own.
    pub(crate) async fn delete<T: Definition>(
        &self,
        mut tx: Tx,
        caller: &Caller,
        name: &str,
        options: &EditOptions,
        visible: Option<&Arc<Stored<T>>>,
    ) -> Result<()> {
        if store::lock(&mut tx, &caller.tenant.id, T::KIND, name, options).await?.is_none() {
            return Err(not_owned(name, visible));
        }
        if options.dry_run {
            return Ok(());
        }

        let bindings = store::expire(&mut tx, T::KIND, name).await?;
        caller.audit(&format!("{}.deleted", T::KIND), name).write(&mut tx).await?;
        self.cluster.changes.commit(tx, [caller.tenant.change()]).await?;

        // If this fails, the next sweep deletes the expired rows.
        let _ = self.purge(&bindings).await;
        Ok(())
    }

    /// Deletes the rows of all tenants that were set aside and can no longer be restored.
    pub(crate) async fn sweep(&self) -> Result<()> {
        loop {
            let bindings = store::list_expired(&self.db).await?;
            if bindings.is_empty() {
                return Ok(());
            }
            self.purge(&bindings).await?;
        }
    }

    /// Deletes expired rows. Their credentials are deleted first, since a cascade would not revoke their tokens.
    async fn purge(&self, bindings: &[BindingId]) -> Result<()> {
        self.credentials.delete_under_bindings(bindings).await?;
        store::delete(&self.db, bindings).await
    }
}

/// The error for changing a definition that the tenant does not own. `visible` is what it sees under that name.
pub(crate) fn not_owned<T: Definition>(name: &str, visible: Option<&Arc<Stored<T>>>) -> Error {
    if visible.is_some_and(|definition| definition.is_shared) {
        return Error::forbidden(format!("the {} `{name}` is shared, and only the operator changes it", T::KIND));
    }
    Error::not_found(T::KIND, name)
}
