//! What an OpenAI client is told of a completed run: its text, and whether a limit has cut it short.

use toolway_gateway::runs::{Completion, Run, StopReason};

pub(super) enum Answer<'a> {
    None,
    Text(&'a str),
    Refusal(&'a str),
}

pub(super) fn has_schema(run: &Run) -> bool {
    run.request.as_ref().is_some_and(|request| request.output_schema().is_some())
}

/// Whether a limit has stopped the run before it had an answer. OpenAI's formats have one reason for all such limits.
pub(super) fn is_cut_short(completion: &Completion) -> bool {
    match completion.stop_reason {
        Some(StopReason::MaxTokens | StopReason::MaxCost | StopReason::Timeout) => true,
        Some(StopReason::MaxRounds) => completion.output_text.trim().is_empty(),
        _ => false,
    }
}

impl<'a> Answer<'a> {
    /// A client that has given a schema parses any text that it gets. So it gets none that the model wrote beside its
    /// calls, and gets a refusal as such.
    pub(super) fn of(completion: &'a Completion, has_schema: bool) -> Self {
        let text = &completion.output_text;
        match completion.stop_reason {
            _ if text.is_empty() => Self::None,
            Some(StopReason::ToolCalls) if has_schema => Self::None,
            Some(StopReason::Refused) if has_schema => Self::Refusal(text),
            _ => Self::Text(text),
        }
    }
}
