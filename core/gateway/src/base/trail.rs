//! What toolsets and rules have done with a call, for its record.

use serde::{Deserialize, Serialize};
use toolway_mcp::RawJson;
use utoipa::ToSchema;

/// The server and the tool behind a toolset's tool.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Source {
    /// The server that runs the tool.
    #[schema(example = "crm")]
    pub server: String,
    /// The tool's name at that server.
    #[schema(example = "get_orders")]
    pub tool: String,
}

impl Source {
    /// From the two columns that hold a source.
    pub(crate) fn of(server: Option<String>, tool: Option<String>) -> Option<Self> {
        Some(Self { server: server?, tool: tool? })
    }
}

/// It travels with a call's outcome, from the node that has admitted the call to the one that logs it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Trail {
    /// The names of the rules that have matched.
    pub(crate) rules: Vec<String>,
    /// The call's arguments, if they are no longer those that the caller gave.
    pub(crate) arguments: Option<RawJson>,
}

impl Trail {
    pub(crate) fn is_empty(&self) -> bool {
        self.rules.is_empty() && self.arguments.is_none()
    }

    pub(crate) fn add_rule(&mut self, name: &str) {
        if !self.rules.iter().any(|known| known == name) {
            self.rules.push(name.to_owned());
        }
    }
}
