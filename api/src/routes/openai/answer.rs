//! What an OpenAI client gets of a completed run's text.

use toolway_gateway::runs::{Completion, Run, StopReason};

pub(super) enum Answer<'a> {
    None,
    Text(&'a str),
    Refusal(&'a str),
}

pub(super) fn has_schema(run: &Run) -> bool {
    run.request.as_ref().is_some_and(|request| request.output_schema().is_some())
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
