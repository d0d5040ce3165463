//! A run as the API and webhooks show it, and its statuses.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use toolway_mcp::RawJson;
use utoipa::ToSchema;

use super::{FunctionCall, RunRequest};
use crate::{
    actions::Action,
    base::{ConversationId, Metadata, RunId, Status, text_enum},
    calls::Call,
    catalog::ServerError,
    failure::Failure,
    records::usage::Usage,
};

/// A webhook leaves out a longer answer.
const MAX_WEBHOOK_TEXT_BYTES: usize = 256 * 1024;

/// A loop in which a model calls tools until it has an answer.
#[derive(Clone, Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct Run {
    /// The run's id.
    #[schema(value_type = String)]
    pub id: RunId,
    /// The conversation that the run is part of.
    #[schema(value_type = String)]
    pub conversation: ConversationId,
    /// `queued`, `running`, `requires_action`, `completed`, `failed` or `cancelled`.
    #[schema(value_type = String)]
    pub status: RunStatus,
    /// Why the run completed: `answered`, `max_rounds`, `max_tokens`, `max_cost`, `timeout` or `refused`. The run of
    /// an OpenAI client can also have `tool_calls`.
    #[schema(value_type = Option<String>)]
    pub stop_reason: Option<StopReason>,
    /// The text of the model's latest turn.
    pub output_text: String,
    /// With `output_schema`: the answer, which fits it. It is null if the run has ended without such an answer.
    #[schema(value_type = Option<Value>)]
    pub output: Option<RawJson>,
    /// The model that has been asked last. It differs from the request's once the run has switched to a fallback.
    pub model_used: String,
    /// With the stop reason `tool_calls`: the functions that the OpenAI client is to run.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub function_calls: Vec<FunctionCall>,
    /// How many turns the model has been asked for so far.
    pub rounds: u32,
    /// The run's calls, in the order in which the model made them.
    pub tool_calls: Vec<Call>,
    /// The actions that the run waits for.
    pub actions: Vec<Action>,
    /// The servers that were left out because their tools could not be listed.
    pub server_errors: Vec<ServerError>,
    /// The tools that were left out because the model's provider refuses their definitions.
    pub tool_errors: Vec<ToolError>,
    /// The patterns that match no tool, from the run's options and from its caller's `allowed_tools`.
    pub unmatched_patterns: Vec<String>,
    /// The tokens that the run has used.
    pub usage: Usage,
    /// Why the run failed.
    pub error: Option<Failure>,
    /// The request that started the run. An agent's prompts are left out, and lists leave out requests of more than
    /// 64 KiB.
    pub request: Option<RunRequest>,
    /// The end user that the run was started for.
    pub user: Option<String>,
    /// When the run was requested.
    pub created_at: DateTime<Utc>,
    /// When the run ended.
    pub finished_at: Option<DateTime<Utc>>,
}

/// A tool that is not offered to the model, because the model's provider refuses its definition.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct ToolError {
    /// The name of the server that offers the tool.
    #[schema(example = "crm")]
    pub server: String,
    /// The tool's name at that server.
    #[schema(example = "export")]
    pub tool: String,
    /// The provider's error message.
    pub detail: String,
}

text_enum! {
    /// The state of a run.
    #[derive(ToSchema)]
    #[non_exhaustive]
    pub enum RunStatus {
        /// The run waits for a worker.
        Queued = "queued",
        /// A worker is executing the run.
        Running = "running",
        /// The run can do nothing until an action is answered.
        RequiresAction = "requires_action",
        /// The run has ended with a stop reason.
        Completed = "completed",
        /// The run has ended with an error.
        Failed = "failed",
        /// The run was cancelled.
        Cancelled = "cancelled",
    }
}

impl Status for RunStatus {
    const TRANSITIONS: &[(Self, &[Self])] = {
        use RunStatus::{Cancelled, Completed, Failed, Queued, RequiresAction, Running};
        &[
            (Queued, &[Running]),
            // It stays running when another worker takes it over, and is queued again when its worker stops gracefully.
            (Running, &[Running, Queued, RequiresAction, Completed, Failed, Cancelled]),
            // Only a worker ends a run, so even a cancellation goes through the queue.
            (RequiresAction, &[Queued]),
        ]
    };
}

impl RunStatus {
    /// Whether the run is queued or running.
    pub fn is_under_way(self) -> bool {
        matches!(self, Self::Queued | Self::Running)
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
    /// The run has reached its `max_cost_usd`.
    MaxCost,
    /// The model has called functions of an OpenAI client, which sends their results with its next request.
    ToolCalls,
    /// The run's time was up, after the model had written some text.
    Timeout,
    /// The model or its provider refused to answer.
    Refused,
}

/// A run that has ended, as a webhook reports it. `GET /v1/runs/{id}` has its calls and its request.
#[derive(Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct RunEnded {
    /// The run's id.
    #[schema(value_type = String)]
    pub id: RunId,
    /// The conversation that the run is part of.
    #[schema(value_type = String)]
    pub conversation: ConversationId,
    /// The end user that the run was started for.
    pub user: Option<String>,
    /// `completed` or `failed`.
    #[schema(value_type = String)]
    pub status: RunStatus,
    /// Why the run completed.
    #[schema(value_type = Option<String>)]
    pub stop_reason: Option<StopReason>,
    /// The model's answer. It is null if the answer has more than 256 KiB.
    pub output_text: Option<String>,
    /// The answer that fits the run's `output_schema`, with the same limit.
    #[schema(value_type = Option<Value>)]
    pub output: Option<RawJson>,
    /// The model that has been asked last.
    pub model_used: String,
    /// The tokens that the run has used.
    pub usage: Usage,
    /// Why the run failed.
    pub error: Option<Failure>,
    /// The `metadata` of the run's request.
    pub metadata: Metadata,
}

impl From<&Run> for RunEnded {
    fn from(run: &Run) -> Self {
        let is_short = run.output_text.len() <= MAX_WEBHOOK_TEXT_BYTES;
        Self {
            id: run.id.clone(),
            conversation: run.conversation.clone(),
            user: run.user.clone(),
            status: run.status,
            stop_reason: run.stop_reason,
            output_text: is_short.then(|| run.output_text.clone()),
            output: if is_short { run.output.clone() } else { None },
            model_used: run.model_used.clone(),
            usage: run.usage,
            error: run.error.clone(),
            metadata: run.request.as_ref().map(|request| request.metadata.clone()).unwrap_or_default(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_transitions_agree_with_postgres_and_the_docs() {
        crate::base::assert_sound_transitions("run_status", RunStatus::ALL);
    }

    #[test]
    fn only_a_running_run_can_end() {
        let ends = RunStatus::ALL.iter().filter(|status| status.is_final());
        assert_eq!(ends.map(|end| end.predecessors()).collect::<Vec<_>>(), [[RunStatus::Running]; 3]);
    }
}
