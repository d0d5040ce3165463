//! The input for one turn of a model.

use http::HeaderMap;
use serde_json::{Map, Value};

use crate::{Message, TextMode, TokenMeter, Tool};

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
    /// Instructions from the servers that offer the tools. Each becomes a paragraph after the system prompt.
    pub tool_instructions: &'a [String],
    /// The tools that are described to the model.
    pub tools: &'a [Tool],
    /// Whether the model may call tools in this turn. They are described either way, so that the start of the prompt
    /// stays the same from turn to turn.
    pub may_call_tools: bool,
    /// More members for the request's body, such as `temperature`. A `null` removes one of the adapter's defaults.
    pub params: Option<&'a Map<String, Value>>,
    /// If set, the tools are described in the system prompt and calls are parsed from the model's text. The provider's
    /// function calling is not used.
    pub text_mode: Option<&'a TextMode>,
    /// More headers for the request, such as `traceparent`.
    pub headers: Option<&'a HeaderMap>,
    /// Records token usage while the turn streams, for a caller that has to account for a turn that never finishes.
    pub meter: Option<&'a TokenMeter>,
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
