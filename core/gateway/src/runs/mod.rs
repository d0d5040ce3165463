//! Tool loops with a model.
//!
//! - A run is a journal in Postgres, and a pure function from that journal to the next step. Any node can go on
//!   with it.
//! - A step's state, its event and the intents of its calls commit together, under the run's lease.
//! - No connection is held while a model or a tool works, and a run that waits for an action holds nothing at all.
//! - Its calls take the same path as any other, and its caller's rights are looked up again at every step.

mod content;
mod conversation;
mod event;
mod executor;
mod feed;
mod follower;
mod input;
mod journal;
mod listing;
mod model;
mod query;
mod recovery;
mod request;
mod start;
mod store;
mod tools;
mod writer;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use self::{
    event::RunEvent,
    input::{Input, InputContent, InputMessage, Role},
    query::RunFilter,
    request::{Mode, RunRequest},
};
pub(crate) use self::{
    feed::Runs,
    recovery::{CLAIM, take_up},
    store::{delete_older, wake},
};
use crate::{Failure, actions::Action, calls::Call, catalog::ServerError};

/// A tool loop.
#[derive(Clone, Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct Run {
    /// Its id.
    pub id: String,
    /// The conversation that it is part of.
    pub conversation: String,
    /// `queued`, `running`, `requires_action`, `completed`, `failed` or `cancelled`.
    #[schema(value_type = String)]
    pub status: RunStatus,
    /// Why it completed: `answered`, `max_rounds`, `max_tokens`, `timeout` or `refused`.
    #[schema(value_type = Option<String>)]
    pub stop_reason: Option<StopReason>,
    /// The text of the model's latest turn.
    pub output_text: String,
    /// The model's turns so far.
    pub rounds: u32,
    /// Its calls, in the order that the model made them.
    pub tool_calls: Vec<Call>,
    /// The actions that it waits for.
    pub actions: Vec<Action>,
    /// The servers that were left out.
    pub server_errors: Vec<ServerError>,
    /// The tools that were left out, because the model's provider refuses their definitions.
    pub tool_errors: Vec<ToolError>,
    /// The patterns in its options, and in its caller's `allowed_tools`, that match no tool.
    pub unmatched_patterns: Vec<String>,
    /// The tokens that it has used.
    pub usage: Usage,
    /// Why it failed.
    pub error: Option<Failure>,
    /// What was asked for. A list leaves out a request over 64 KiB.
    pub request: Option<RunRequest>,
    /// Its end user.
    pub user: Option<String>,
    /// When it was asked for.
    pub created_at: DateTime<Utc>,
    /// When it ended.
    pub finished_at: Option<DateTime<Utc>>,
}

/// A tool that the model does not get, and why.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct ToolError {
    /// Its server.
    #[schema(example = "crm")]
    pub server: String,
    /// Its name there.
    #[schema(example = "export")]
    pub tool: String,
    /// What the provider said.
    pub detail: String,
}

/// How far a run has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum RunStatus {
    /// It waits for a worker.
    Queued,
    /// A worker has it.
    Running,
    /// It can do nothing until an action is answered.
    RequiresAction,
    /// It has ended with a stop reason.
    Completed,
    /// It has ended with an error.
    Failed,
    /// It was cancelled.
    Cancelled,
}

impl RunStatus {
    /// Whether it has neither ended nor waits for an action.
    pub fn is_under_way(self) -> bool {
        matches!(self, Self::Queued | Self::Running)
    }

    fn has_ended(self) -> bool {
        !self.is_under_way() && self != Self::RequiresAction
    }
}

/// Why a run completed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum StopReason {
    /// The model gave its answer.
    Answered,
    /// The rounds were used up, and the model had one last turn without tools.
    MaxRounds,
    /// The run's or the provider's limit on tokens was reached.
    MaxTokens,
    /// The run's time was up, after the model had written some text.
    Timeout,
    /// The model or its provider refused.
    Refused,
}

/// Tokens, counted the same way for every provider.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Usage {
    /// All tokens read, cached ones included.
    pub input_tokens: u64,
    /// All tokens written, reasoning included.
    pub output_tokens: u64,
    /// The sum of the two.
    pub total_tokens: u64,
    /// The part of the input that came from the provider's cache.
    pub cached_input_tokens: u64,
    /// The part of the total that is an estimate, because the provider gave no count. It is left out when it is 0.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub estimated_tokens: u64,
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

impl Usage {
    fn add(&mut self, turn: toolway_llm::Usage) {
        self.input_tokens = self.input_tokens.saturating_add(turn.input_tokens);
        self.output_tokens = self.output_tokens.saturating_add(turn.output_tokens);
        self.cached_input_tokens = self.cached_input_tokens.saturating_add(turn.cached_input_tokens);
        self.estimated_tokens = self.estimated_tokens.saturating_add(turn.estimated_tokens);
        self.total_tokens = self.input_tokens.saturating_add(self.output_tokens);
    }
}
