use http::HeaderMap;
use serde_json::{Map, Value};

use crate::{Message, Meter, TextMode, Tool};

/// What the model is asked in one turn.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Prompt<'a> {
    /// The model, by the provider's name for it.
    pub model: &'a str,
    /// The conversation so far.
    pub messages: &'a [Message],
    /// The system prompt.
    pub instructions: Option<&'a str>,
    /// What the tools' authors say about them. Each is a paragraph after the system prompt.
    pub tool_instructions: &'a [String],
    /// The tools.
    pub tools: &'a [Tool],
    /// Whether the model may call them in this turn. They are described either way, so the prompt's start is stable.
    pub may_call_tools: bool,
    /// More members for the request's body, such as `temperature`. A `null` removes one of the adapter's defaults.
    pub params: Option<&'a Map<String, Value>>,
    /// Describes the tools in text and finds calls in text, in place of the provider's function calling.
    pub text_mode: Option<&'a TextMode>,
    /// More headers for the request, such as `traceparent`.
    pub headers: Option<&'a HeaderMap>,
    /// Takes note of the tokens as they are used, for a caller that has to count a turn which does not finish.
    pub meter: Option<&'a Meter>,
}

impl<'a> Prompt<'a> {
    /// A prompt with no instructions and no tools.
    pub fn new(model: &'a str, messages: &'a [Message]) -> Self {
        Self {
            model,
            messages,
            instructions: None,
            tool_instructions: &[],
            tools: &[],
            may_call_tools: true,
            params: None,
            text_mode: None,
            headers: None,
            meter: None,
        }
    }
}
