//! The stored forms of a run's state. They are released formats: variants and optional fields may be added, and nothing
//! else may change.

use serde::{Deserialize, Serialize};
use toolway_llm::{Repair, ToolResult, Turn};
use toolway_mcp::RawJson;

use crate::{
    base::{ActionId, CallId, Result, RunId, json},
    catalog::ServerError,
    failure::StoredFailure,
    records::usage::Usage,
    runs::{FunctionCall, StopReason, ToolError, compaction::Compaction, tools::Toolbox},
};

/// One thing that has happened to a run.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(in crate::runs) enum Entry {
    /// The run has listed its tools, which stay the same from here on.
    Started {
        /// `None` if they are those of `tools_of`.
        tools: Option<Toolbox>,
        /// The earlier run of the conversation whose `Started` entry has the same tools.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        tools_of: Option<RunId>,
        server_errors: Vec<ServerError>,
        /// Set if the prompt begins differently than in the previous run. Earlier turns are then sent without their
        /// reasoning, and the earlier runs' repairs are dropped.
        #[serde(default)]
        forgets_reasoning: bool,
        #[serde(default)]
        unmatched_patterns: Vec<String>,
    },
    RoundStarted,
    /// The older form of `AttemptAborted`, without a count of tokens. It is read, and never written.
    Discarded,
    /// An attempt to get a turn from the model has ended without one.
    #[serde(rename = "broken_off")]
    AttemptAborted {
        usage: toolway_llm::Usage,
        /// Set if a stopping worker put the run back in the queue: the run's number of recoveries at that time. If the
        /// next worker sees the same number, no worker has died in the middle of the turn since.
        #[serde(default, rename = "yielded_after")]
        requeued_at_recoveries: Option<i32>,
    },
    /// The provider needed this change to the request. It comes just before the turn that the changed request gave.
    Repaired(Repair),
    /// The conversation has been made shorter. `usage` is that of writing a summary.
    Compacted {
        compaction: Compaction,
        usage: toolway_llm::Usage,
    },
    /// The run asks this model from here on.
    ModelSwitched {
        model: String,
        /// The model that has failed. It is `None` if the run has skipped its models without asking them.
        failed: Option<String>,
    },
    /// The answer does not fit `output_schema`, and the model is told so with this message.
    OutputRejected {
        feedback: String,
    },
    #[serde(rename = "said")]
    TurnCompleted(Turn),
    /// There is one for each call of the turn, in the model's order.
    CallStarted {
        call_id: CallId,
    },
    /// In place of `CallStarted`, for a call that an OpenAI client is to run.
    CallReturned(FunctionCall),
    CallCompleted {
        call_id: CallId,
        result: ToolResult,
        /// Whether the model gets only the start of the result.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        is_cut: bool,
    },
    /// One of the run's calls waits for this action.
    ActionRequired {
        id: ActionId,
    },
    /// The run needs this login before it can list its tools.
    LoginRequired {
        id: ActionId,
    },
    ActionAnswered {
        id: ActionId,
        /// Set if the action was to get a function's result, and has expired.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        is_abandoned: bool,
    },
    Ended,
}

impl Entry {
    pub(in crate::runs) fn parse(json: &RawJson) -> Result<Self> {
        json::from_stored(json.as_bytes(), "entry")
    }
}

/// The totals of a run. They are stored in the run's row, so that showing a run does not need its journal.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(in crate::runs) struct Summary {
    pub(in crate::runs) rounds: u32,
    pub(in crate::runs) usage: Usage,
    pub(in crate::runs) output_text: String,
    /// Whether `output_text` is JSON that fits the run's `output_schema`.
    pub(in crate::runs) has_output: bool,
    /// `None` unless the run has switched its model.
    pub(in crate::runs) model_used: Option<String>,
    pub(in crate::runs) function_calls: Vec<FunctionCall>,
    pub(in crate::runs) server_errors: Vec<ServerError>,
    pub(in crate::runs) tool_errors: Vec<ToolError>,
    pub(in crate::runs) unmatched_patterns: Vec<String>,
    pub(in crate::runs) stop_reason: Option<StopReason>,
    pub(in crate::runs) error: Option<StoredFailure>,
    /// The size of all of the run's tool results. It is limited, because the API's answer and the last event hold them
    /// all.
    pub(in crate::runs) result_bytes: usize,
    /// The time that workers have spent on the run, which `timeout_seconds` limits.
    pub(in crate::runs) active_ms: u64,
}
