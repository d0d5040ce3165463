//! The models of a tenant's providers, in the shape that OpenAI's clients read.

use std::time::Duration;

use futures_util::future::join_all;
use serde::Serialize;
use tokio::time::timeout;
use utoipa::ToSchema;

use crate::{
    Code, Error, Gateway, Result,
    access::{Caller, Scope},
};

const DEADLINE: Duration = Duration::from_secs(5);

/// The models that a caller may use.
#[derive(Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct ModelList {
    /// Always `list`.
    pub object: &'static str,
    /// The models, by provider.
    pub data: Vec<Model>,
    /// The providers that could not be asked.
    pub errors: Vec<ProviderError>,
}

/// A model.
#[derive(Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct Model {
    /// `provider/model`.
    pub id: String,
    /// Always `model`.
    pub object: &'static str,
    /// When its provider was saved, in seconds since 1970.
    pub created: i64,
    /// Its provider.
    pub owned_by: String,
}

/// A provider that was left out, and why.
#[derive(Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct ProviderError {
    /// The provider.
    pub provider: String,
    /// The kind of failure.
    #[schema(value_type = String)]
    pub code: Code,
    /// The cause.
    pub detail: String,
}

/// `subject` is the model or the provider.
pub(crate) fn failure(subject: &str, cause: &toolway_llm::Error) -> Error {
    let code = match cause.network() {
        Some(toolway_egress::Error::Denied(_)) => Code::EgressDenied,
        Some(_) => Code::UpstreamUnavailable,
        None => Code::UpstreamError,
    };
    let error = Error::new(code, format!("`{subject}`: {cause}")).with(|it| it.retryable = cause.is_retryable());
    match cause.retry_after() {
        Some(wait) if cause.is_retryable() => error.retry_after(wait),
        _ => error,
    }
}

impl Gateway {
    /// Asks each provider for its models.
    ///
    /// # Errors
    /// The caller lacks `run`.
    pub async fn list_models(&self, caller: &Caller) -> Result<ModelList> {
        caller.require(Scope::Run)?;
        let providers = caller.tenant.providers.values();
        let lists = join_all(providers.clone().map(|provider| async {
            let listed = timeout(DEADLINE, provider.settings.client(caller)?.models()).await;
            let listed =
                listed.map_err(|_| Error::new(Code::Timeout, format!("it did not answer within {DEADLINE:?}")))?;
            listed.map_err(|cause| failure(&provider.name, &cause))
        }));
        let mut list = ModelList { object: "list", data: Vec::new(), errors: Vec::new() };
        for (provider, listed) in providers.zip(lists.await) {
            let (name, created) = (&provider.name, provider.created_at.timestamp());
            let model =
                |model| Model { id: format!("{name}/{model}"), object: "model", created, owned_by: name.to_string() };
            match listed {
                Ok(models) => list.data.extend(models.into_iter().map(model).filter(|it| caller.may_use_model(&it.id))),
                Err(error) => list.errors.push(ProviderError {
                    provider: name.to_string(),
                    code: error.code,
                    detail: error.to_string(),
                }),
            }
        }
        Ok(list)
    }
}
