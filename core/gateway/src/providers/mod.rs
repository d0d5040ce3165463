//! The operations that manage a tenant's model providers.
//!
//! A provider's key and headers are sealed, never shown again, and sent only to the origin that they were stored for.

mod models;
mod outages;

use std::sync::Arc;

use serde_json::json;
use toolway_llm::Cause;
use toolway_mcp::RawJson;

pub use self::models::{AGENT_PREFIX, Model, ModelList, ProviderError};
pub(crate) use self::outages::Outages;
use crate::{
    access::Caller,
    base::{Code, EditOptions, Error, Page, Paging, Result, Saved, Violation},
    definitions::Definitions,
    settings::{Definition, Provider, Scope},
    store::Db,
};

/// The model providers of all tenants.
pub struct Providers {
    db: Arc<Db>,
    definitions: Arc<Definitions>,
}

impl Providers {
    pub(crate) fn new(db: Arc<Db>, definitions: Arc<Definitions>) -> Arc<Self> {
        Arc::new(Self { db, definitions })
    }

    /// Creates or replaces a provider. If `provider` is `None`, an existing provider stays as it is.
    ///
    /// # Errors
    /// The caller lacks `manage`, or a setting is not valid.
    pub async fn put(
        &self,
        caller: &Caller,
        name: &str,
        provider: Option<Provider>,
        options: &EditOptions,
    ) -> Result<Saved<Provider>> {
        // Whoever can point a provider at a server of their own can read the instructions that are sent to it.
        if caller.has_allowed_agents() {
            return Err(Error::forbidden("a key or token with `allowed_agents` cannot change providers"));
        }
        let edit = |old: Option<&Provider>| match (provider, old) {
            (Some(new), Some(old)) => new.with_secrets_of(old).checked(caller.into()),
            (Some(new), None) => new.checked(caller.into()),
            (None, Some(old)) => Ok(old.clone()),
            (None, None) => Err(Error::invalid("a new provider needs a body with its `kind`")),
        };
        let saved = self.definitions.save(caller, &name.parse()?, options, edit).await?;
        Ok(Saved { value: saved.value.shown(caller), created: saved.created })
    }

    /// Returns one provider, without its secrets.
    ///
    /// # Errors
    /// The caller lacks `manage`, or there is no such provider.
    pub fn get(&self, caller: &Caller, name: &str) -> Result<Provider> {
        caller.require(Scope::Manage)?;
        let provider = caller.tenant.providers.get(name).ok_or_else(|| Error::not_found("provider", name))?;
        Ok(provider.shown(caller))
    }

    /// Lists providers by name.
    ///
    /// # Errors
    /// The caller lacks `manage`.
    pub fn list(&self, caller: &Caller, paging: &Paging) -> Result<Page<Provider>> {
        caller.require(Scope::Manage)?;
        let providers = caller.tenant.providers.values().filter(|provider| paging.admits(&provider.name));
        paging.page(providers.map(|provider| provider.shown(caller)), |provider| provider.name.clone())
    }

    /// Deletes a provider.
    ///
    /// # Errors
    /// The caller lacks `manage`, or there is no such provider.
    pub async fn delete(&self, caller: &Caller, name: &str, options: &EditOptions) -> Result<()> {
        caller.require(Scope::Manage)?;
        let tx = self.db.begin(caller).await?;
        self.definitions.delete(tx, caller, name, options, caller.tenant.providers.get(name)).await
    }
}

/// Converts the error of a request to a provider. `subject` is the name of the model or the provider. If the caller
/// can mend the request, a violation points to the field.
pub(crate) fn failure(subject: &str, cause: &toolway_llm::Error) -> Error {
    let code = match cause.network() {
        Some(toolway_egress::Error::Denied(_)) => Code::EgressDenied,
        Some(_) => Code::UpstreamUnavailable,
        None => Code::UpstreamError,
    };
    let error = Error::new(code, format!("`{subject}`: {cause}")).with_retryable(cause.is_retryable());
    let status = cause.status().filter(|_| cause.cause() != Cause::Quota);
    let error = error.with_upstream(status.map(|status| RawJson::of(&json!({"code": status}))));
    let blame = |pointer: &str, detail: &str| vec![Violation { pointer: pointer.into(), detail: detail.into() }];
    let error = match cause.cause() {
        Cause::Parameter => error.with_violations(blame("/params", "the provider refuses a parameter")),
        Cause::TooLong => error.with_violations(blame("/input", "the conversation is too long for the model")),
        Cause::Attachment => error
            .with_detail(format!("`{subject}` cannot take the attachments of the latest message: {cause}"))
            .with_violations(blame("/input", "the provider refuses an attachment")),
        _ => error,
    };
    match cause.retry_after() {
        Some(wait) if cause.is_retryable() => error.with_retry_after(wait),
        _ => error,
    }
}
