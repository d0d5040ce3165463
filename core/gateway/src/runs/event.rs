//! A run's events, as the API shows and documents them.

use serde::Serialize;
use toolway_mcp::RawJson;
use utoipa::ToSchema;

use super::{CompactionMethod, FunctionCall, Run, RunStatus};
use crate::{
    actions::Action,
    base::{CallId, RunId},
    calls::Call,
    catalog::ServerError,
    records::usage::Usage,
};

/// An event of a run. Stored events have rising ids. Live events have no id, and are not sent again.
#[derive(Debug, Serialize, ToSchema)]
#[serde(tag = "event", content = "data")]
#[non_exhaustive]
pub enum RunEvent {
    /// The run has listed its tools.
    #[serde(rename = "run.started")]
    Started {
        /// The run's id.
        #[schema(value_type = String)]
        id: RunId,
        /// How many tools the model gets.
        tools: usize,
        /// The servers that were left out because their tools could not be listed.
        server_errors: Vec<ServerError>,
        /// The patterns that match no tool, from the run's options and from its caller's `allowed_tools`.
        unmatched_patterns: Vec<String>,
    },
    /// The model is asked for a turn.
    #[serde(rename = "round.started")]
    RoundStarted {
        /// The round's number, from 1.
        round: u32,
    },
    /// The provider refused this round's request, and accepted it after a repair. Later requests get the same repair.
    #[serde(rename = "request.repaired")]
    RequestRepaired {
        /// The round's number.
        round: u32,
        /// What was changed in the request.
        #[schema(example = "the tool `crm__export` is left out")]
        repair: String,
        /// The provider's error message.
        reason: String,
    },
    /// The conversation has been made shorter for the model. Its runs, events and calls stay as they were.
    #[serde(rename = "context.compacted")]
    ContextCompacted {
        /// The round's number.
        round: u32,
        /// `cleared` if old results were removed, `summarized` if old messages were replaced by a summary, and `cut` if
        /// the latest results were shortened.
        #[schema(value_type = String)]
        method: CompactionMethod,
        /// An estimate of the messages' tokens before.
        tokens_before: u64,
        /// An estimate of the messages' tokens now.
        tokens_after: u64,
    },
    /// The run goes on with one of its other models.
    #[serde(rename = "model.switched")]
    ModelSwitched {
        /// The model that is down.
        from: String,
        /// The model that is asked from now on.
        to: String,
        /// Why.
        reason: String,
    },
    /// The model's answer does not fit `output_schema`, so drop its text. The model is asked to mend it.
    #[serde(rename = "output.rejected")]
    OutputRejected {
        /// The round's number.
        round: u32,
        /// What is wrong with the answer.
        reason: String,
    },
    /// The model has finished a turn, or the run was cancelled or has timed out in the middle of one.
    #[serde(rename = "message.completed")]
    MessageCompleted {
        /// The round's number.
        round: u32,
        /// The turn's whole text.
        text: String,
        /// The turn's tokens.
        usage: Usage,
        /// Whether the turn was stopped before its end. It is left out if it is false.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        interrupted: bool,
    },
    /// The unfinished turn has been discarded, so drop its text. Its tokens still count. Unless the run ends, the model
    /// is asked again.
    #[serde(rename = "message.discarded")]
    MessageDiscarded {
        /// The round's number.
        round: u32,
        /// Why the turn was discarded.
        reason: String,
    },
    /// The model has asked for a call.
    #[serde(rename = "tool_call.started")]
    CallStarted(Box<Call>),
    /// The model has called a function of an OpenAI client. The run ends once the turn's other calls have.
    #[serde(rename = "tool_call.returned")]
    CallReturned(FunctionCall),
    /// A call has ended. The event has the whole result, even if the model gets only an excerpt.
    #[serde(rename = "tool_call.completed")]
    CallCompleted(Box<Call>),
    /// A call waits for this action, or the run needs it before it can start.
    #[serde(rename = "action.required")]
    ActionRequired(Box<Action>),
    /// An action has been settled.
    #[serde(rename = "action.answered")]
    ActionAnswered(Box<Action>),
    /// The run has ended with a stop reason. This is the last event.
    #[serde(rename = "run.completed")]
    Completed(Box<Run>),
    /// The run has ended with an error. This is the last event.
    #[serde(rename = "run.failed")]
    Failed(Box<Run>),
    /// The run was cancelled. This is the last event.
    #[serde(rename = "run.cancelled")]
    Cancelled(Box<Run>),
    /// A live event with the turn's text so far, for a client that has just connected or has fallen behind. It replaces
    /// the earlier deltas.
    #[serde(rename = "text.snapshot")]
    TextSnapshot {
        /// The turn's text so far.
        text: String,
    },
    /// A live event with more of the turn's text.
    #[serde(rename = "text.delta")]
    TextDelta {
        /// The text to append.
        text: String,
    },
    /// A live event with more of the model's reasoning.
    #[serde(rename = "reasoning.delta")]
    ReasoningDelta {
        /// The text to append.
        text: String,
    },
    /// A live event with a call's progress.
    #[serde(rename = "tool_call.progress")]
    CallProgress {
        /// The call's id.
        #[schema(value_type = String)]
        call_id: CallId,
        /// The parameters of the server's `notifications/progress`.
        #[schema(value_type = Object)]
        progress: RawJson,
    },
}

impl RunEvent {
    /// The last event of a run that has ended.
    pub(super) fn ended(run: Run) -> Self {
        match run.status {
            RunStatus::Completed => Self::Completed(Box::new(run)),
            RunStatus::Cancelled => Self::Cancelled(Box::new(run)),
            _ => Self::Failed(Box::new(run)),
        }
    }
}
