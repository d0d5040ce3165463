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
    /// Whether a `tool_choice` may force a call in this turn. If it did in every turn, the model could never answer.
    pub may_force_call: bool,
    /// More members for the request's body, such as `temperature`. They are [translated](crate::params) for the
    /// provider. A `null` removes one of the adapter's defaults.
    pub params: Option<&'a Map<String, Value>>,
    /// Whether a repair may leave out the `params` that the provider refuses, because they were meant for another model.
    pub may_omit_params: bool,
    /// Whether a repair may shorten a prompt that is too long. Otherwise the turn fails with
    /// [`Cause::TooLong`](crate::Cause).
    pub may_shorten: bool,
    /// The JSON Schema that the answer has to fit. The model is told of it, and the caller has to check the answer.
    pub output_schema: Option<&'a Value>,
    /// Whether the provider is asked to enforce `output_schema`. By default it is, unless that could keep the model
    /// from calling tools.
    pub enforces_output: Option<bool>,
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
            may_force_call: true,
            params: None,
            may_omit_params: false,
            may_shorten: true,
            output_schema: None,
            enforces_output: None,
            text_mode: None,
            headers: None,
            meter: None,
        }
    }
}
