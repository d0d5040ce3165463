//! A stored agent: the options of a run, under a name.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::{Definition, Function, Mode, Requester, Stored, with_run_options};
use crate::base::{Metadata, Patterns, Result, ToolPatterns, Usd, Versioned};

with_run_options! {
    /// The options of a run, stored under a name. Read-only fields are ignored in a request, so the response to a GET
    /// can be sent back in a PUT.
    #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
    #[serde(deny_unknown_fields)]
    #[schema(example = json!({"model": "openai/gpt-6-sol", "instructions": "You help our customers."}))]
    #[non_exhaustive]
    pub struct Agent {
        /// The agent's name, which a run gives as its `agent`.
        #[serde(default)]
        #[schema(read_only)]
        pub name: String,
        /// What the agent is for. The model is not told.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub description: Option<String>,
        /// For a shared agent: the tenants that get it. By default all do.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub tenants: Option<Patterns>,
        /// Whether the operator has defined the agent for all tenants.
        #[serde(default)]
        #[schema(read_only)]
        pub shared: bool,
        /// When the agent was created.
        #[schema(read_only)]
        pub created_at: Option<DateTime<Utc>>,
        /// When the agent was last changed.
        #[schema(read_only)]
        pub updated_at: Option<DateTime<Utc>>,
        /// A provider's name, `/`, and that provider's name for the model. Without it, each run has to give one.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub model: Option<String>,
        /// Whether the request that starts a run returns at once.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub background: Option<bool>,
        /// Your own data, up to 16 KiB. A run that has no `metadata` gets this.
        #[serde(default, skip_serializing_if = "Metadata::is_empty")]
        pub metadata: Metadata,
    }
}

impl Definition for Agent {
    const KIND: &'static str = "agent";
    const MAX_PER_TENANT: i64 = 200;
    const MAX_BYTES: usize = 512 * 1024;

    fn binds(&self, tenant: &str) -> bool {
        self.tenants.as_ref().is_none_or(|tenants| tenants.allows_tenant(tenant))
    }

    fn keeps_credentials_of(&self, _: &Self) -> bool {
        true
    }

    fn with_secrets_of(self, _: &Self) -> Self {
        self
    }
}

impl Versioned for Agent {
    fn updated_at(&self) -> Option<DateTime<Utc>> {
        self.updated_at
    }
}

impl Agent {
    /// The settings without their read-only fields. `runs` checks the options.
    pub(crate) fn checked(self, requester: Requester) -> Result<Self> {
        requester.check_tenants(self.tenants.as_ref())?;
        Ok(Self { name: String::new(), shared: false, created_at: None, updated_at: None, ..self })
    }
}

impl Stored<Agent> {
    /// The agent as the API shows it to `requester`.
    pub(crate) fn shown<'a>(&self, requester: impl Into<Requester<'a>>) -> Agent {
        let is_owner = self.shows_destination_to(requester.into());
        Agent {
            name: self.name.to_string(),
            tenants: if is_owner { self.settings.tenants.clone() } else { None },
            shared: self.is_shared,
            created_at: Some(self.created_at),
            updated_at: Some(self.updated_at),
            ..self.settings.clone()
        }
    }
}
