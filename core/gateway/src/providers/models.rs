//! Lists the models of a tenant's providers, in the shape that OpenAI's clients read.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use serde::Serialize;
use tokio::time::timeout;
use toolway_egress::Client;
use utoipa::ToSchema;

use super::{Providers, failure};
use crate::{
    access::Caller,
    base::{Code, Error, Result},
    settings::{Agent, Provider, Scope, Stored},
};

/// Where a model is expected, this comes before the name of an agent.
pub const AGENT_PREFIX: &str = "agent:";
/// How long each provider has to answer.
const TIMEOUT: Duration = Duration::from_secs(5);

/// The models that the caller may use.
#[derive(Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct ModelList {
    /// Always `list`.
    pub object: &'static str,
    /// The agents, and then the models, grouped by provider.
    pub data: Vec<Model>,
    /// The providers whose models could not be listed.
    pub errors: Vec<ProviderError>,
}

/// A model that one of the tenant's providers offers.
#[derive(Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct Model {
    /// The model's full name, in the form `provider/model`, or `agent:` and an agent's name.
    pub id: String,
    /// Always `model`.
    pub object: &'static str,
    /// When the model's provider was first saved, in seconds since 1970.
    pub created: i64,
    /// The name of the model's provider. For an agent, it is the tenant's.
    pub owned_by: String,
}

/// A provider whose models could not be listed.
#[derive(Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct ProviderError {
    /// The provider's name.
    pub provider: String,
    /// The error code.
    #[schema(value_type = String)]
    pub code: Code,
    /// What went wrong.
    pub detail: String,
}

impl Providers {
    /// Asks all of the tenant's providers for their models at once. Those that fail are listed in `errors`.
    ///
    /// # Errors
    /// The caller lacks `run`.
    pub async fn list_models(&self, caller: &Caller) -> Result<ModelList> {
        caller.require(Scope::Run)?;
        let agents = caller.tenant.agents.values().filter(|agent| caller.may_start_agent(&agent.name));
        let as_model = |agent: &Arc<Stored<Agent>>| Model {
            id: format!("{AGENT_PREFIX}{}", agent.name),
            object: "model",
            created: agent.created_at.timestamp(),
            owned_by: caller.tenant().to_owned(),
        };
        let mut list = ModelList { object: "list", data: agents.map(as_model).collect(), errors: Vec::new() };
        if caller.has_allowed_agents() {
            return Ok(list);
        }

        let providers = &caller.tenant.providers;
        let requests: Vec<_> = providers.values().map(|provider| fetch_models(provider, &caller.tenant.http)).collect();
        let answers = join_all(requests).await;

        for (name, answer) in providers.keys().zip(answers) {
            match answer {
                Ok(models) => list.data.extend(models.into_iter().filter(|model| caller.may_use_model(&model.id))),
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

async fn fetch_models(provider: &Stored<Provider>, http: &Client) -> Result<Vec<Model>> {
    let client = provider.settings.client(http)?;
    let names = timeout(TIMEOUT, client.models())
        .await
        .map_err(|_| Error::new(Code::Timeout, format!("it did not answer within {TIMEOUT:?}")))?
        .map_err(|cause| failure(&provider.name, &cause))?;

    let model = |name| Model {
        id: format!("{}/{name}", provider.name),
        object: "model",
        created: provider.created_at.timestamp(),
        owned_by: provider.name.to_string(),
    };
    Ok(names.into_iter().map(model).collect())
}
