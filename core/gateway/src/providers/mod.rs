//! A tenant's model providers. Their keys and headers are sealed, never shown again, and sent only to the origin that
//! they were stored for.

mod models;
mod settings;

use std::sync::Arc;

pub(crate) use self::models::failure;
pub use self::{
    models::{Model, ModelList, ProviderError},
    settings::{Provider, ProviderKind},
};
use crate::{
    EditOptions, Error, Gateway, Page, Paging, Result, Saved,
    access::{Caller, Scope},
    tenants::definitions::Definition,
};

impl Caller {
    /// Whether someone else decides which models it may use at the provider of `provider/model`.
    pub(crate) fn is_held_to(&self, model: &str) -> bool {
        let provider = model.split('/').next().and_then(|provider| self.tenant.providers.get(provider));
        !self.may_use_any_model() || provider.is_some_and(|provider| provider.is_shared)
    }

    /// The provider of `provider/model`, and its own name for the model.
    pub(crate) fn model<'a>(&self, model: &'a str) -> Result<(&Provider, &'a str)> {
        let parts = model.split_once('/').filter(|(_, name)| !name.is_empty());
        let (provider, name) =
            parts.ok_or_else(|| Error::invalid("`model` is a provider's name, `/` and the model"))?;
        if !self.may_use_model(model) {
            return Err(Error::forbidden(format!("this caller's `allowed_models` do not have `{model}`")));
        }
        let missing =
            || Error::not_found("provider", provider).with(|it| it.detail.push_str("; see PUT /v1/providers/{name}"));
        Ok((&self.tenant.providers.get(provider).ok_or_else(missing)?.settings, name))
    }
}

impl Gateway {
    /// Makes or replaces a provider. Without settings it leaves an existing provider as it is.
    ///
    /// # Errors
    /// The caller lacks `manage`, or a setting is not valid.
    pub async fn put_provider(
        self: &Arc<Self>,
        caller: &Caller,
        name: &str,
        provider: Option<Provider>,
        options: &EditOptions,
    ) -> Result<Saved<Provider>> {
        let change = |old: Option<&Provider>| match (provider, old) {
            (Some(new), old) => old.into_iter().fold(new, Provider::inheriting).checked(),
            (None, old) => old.cloned().ok_or_else(|| Error::invalid("a new provider needs a body with its `kind`")),
        };
        let saved = self.save_definition(caller, &name.parse()?, options, change).await?;
        Ok(Saved { value: saved.value.shown(caller), created: saved.created })
    }

    /// Gives one provider, without its secrets.
    ///
    /// # Errors
    /// The caller lacks `manage`, or there is no such provider.
    pub fn get_provider(&self, caller: &Caller, name: &str) -> Result<Provider> {
        caller.require(Scope::Manage)?;
        caller.tenant.providers.get(name).map(|it| it.shown(caller)).ok_or_else(|| Error::not_found("provider", name))
    }

    /// Lists providers by name.
    ///
    /// # Errors
    /// The caller lacks `manage`.
    pub fn list_providers(&self, caller: &Caller, paging: &Paging) -> Result<Page<Provider>> {
        caller.require(Scope::Manage)?;
        let providers = caller.tenant.providers.values().filter(|provider| paging.admits(&provider.name));
        paging.page(providers.map(|provider| provider.shown(caller)), |provider| provider.name.clone())
    }

    /// Deletes a provider.
    ///
    /// # Errors
    /// The caller lacks `manage`, or there is no such provider.
    pub async fn delete_provider(self: &Arc<Self>, caller: &Caller, name: &str, options: &EditOptions) -> Result<()> {
        caller.require(Scope::Manage)?;
        let is_shared = caller.tenant.providers.get(name).is_some_and(|provider| provider.is_shared);
        self.delete_definition::<Provider>(self.db.begin(caller).await?, caller, name, options, is_shared).await
    }
}
