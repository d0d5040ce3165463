use serde::Serialize;
use toolway_mcp::RawJson;
use utoipa::ToSchema;

use super::{Run, Usage};
use crate::{actions::Action, calls::Call, catalog::ServerError};

/// An event of a run. Stored ones have rising ids; live ones have none, and are not sent again.
#[derive(Debug, Serialize, ToSchema)]
#[serde(tag = "event", content = "data")]
#[non_exhaustive]
pub enum RunEvent {
    /// The run has its tools.
    #[serde(rename = "run.started")]
    Started {
        /// The run's id.
        id: String,
        /// How many tools the model gets.
        tools: usize,
        /// The servers that were left out.
        server_errors: Vec<ServerError>,
        /// The patterns in its options that match none of its tools.
        unmatched_patterns: Vec<String>,
    },
    /// The model is asked for a turn.
    #[serde(rename = "round.started")]
    RoundStarted {
        /// The round, from 1.
        round: u32,
    },
    /// The provider had refused this round's request, and has taken it with this repair. The repair stays in force.
    #[serde(rename = "request.repaired")]
    RequestRepaired {
        /// The round.
        round: u32,
        /// What was changed.
        #[schema(example = "the tool `crm__export` is left out")]
        repair: String,
        /// What the provider had said.
        reason: String,
    },
    /// The model has finished a turn.
    #[serde(rename = "message.completed")]
    MessageCompleted {
        /// The round.
        round: u32,
        /// The turn's whole text.
        text: String,
        /// The turn's tokens.
        usage: Usage,
    },
    /// The turn so far is void, though its tokens are counted. Drop its text; unless the run ends, the turn is repeated.
    #[serde(rename = "message.discarded")]
    MessageDiscarded {
        /// The round.
        round: u32,
        /// Why.
        reason: String,
    },
    /// The model has asked for a call.
    #[serde(rename = "tool_call.started")]
    CallStarted(Box<Call>),
    /// A call has ended. Its result is whole, even where the model gets an excerpt.
    #[serde(rename = "tool_call.completed")]
    CallCompleted(Box<Call>),
    /// A call, or the run before its start, waits for this action.
    #[serde(rename = "action.required")]
    ActionRequired(Box<Action>),
    /// An action has been settled.
    #[serde(rename = "action.answered")]
    ActionAnswered(Box<Action>),
    /// The run has ended with a stop reason. It is the last event.
    #[serde(rename = "run.completed")]
    Completed(Box<Run>),
    /// The run has ended with an error. It is the last event.
    #[serde(rename = "run.failed")]
    Failed(Box<Run>),
    /// The run was cancelled. It is the last event.
    #[serde(rename = "run.cancelled")]
    Cancelled(Box<Run>),
    /// Live: the turn so far, on attaching or after falling behind. It replaces the deltas before it.
    #[serde(rename = "text.snapshot")]
    TextSnapshot {
        /// The text.
        text: String,
    },
    /// Live: more of the turn's text.
    #[serde(rename = "text.delta")]
    TextDelta {
        /// The text.
        text: String,
    },
    /// Live: more of the model's reasoning.
    #[serde(rename = "reasoning.delta")]
    ReasoningDelta {
        /// The text.
        text: String,
    },
    /// Live: a call's progress.
    #[serde(rename = "tool_call.progress")]
    CallProgress {
        /// The call.
        call_id: String,
        /// The parameters of the server's `notifications/progress`.
        #[schema(value_type = Object)]
        progress: RawJson,
    },
}

pub(super) fn is_last(name: &str) -> bool {
    matches!(name, "run.completed" | "run.failed" | "run.cancelled")
}
