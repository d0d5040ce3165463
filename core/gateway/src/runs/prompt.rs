//! Builds what a model is asked: a turn of the run, or a summary of its conversation.

use std::borrow::Cow;

use serde_json::{Map, Value};
use toolway_llm::{Message, Prompt, TextMode, TokenMeter, Tool, Usage};

use super::{RunRequest, compaction::summary::SummaryRequest, fallback, journal::Journal};
use crate::access::Caller;

/// Owns or borrows all that a [`Prompt`] borrows.
#[derive(Default)]
pub(super) struct PromptSource<'a> {
    messages: Cow<'a, [Message]>,
    instructions: Option<String>,
    tools: &'a [Tool],
    tool_instructions: Cow<'a, [String]>,
    text_mode: Option<TextMode>,
    output_schema: Option<&'a Value>,
    enforces_output: Option<bool>,
    params: Option<Map<String, Value>>,
    is_fallback: bool,
    may_force_call: bool,
    pub(super) may_call_tools: bool,
    pub(super) may_shorten: bool,
}

impl<'a> PromptSource<'a> {
    /// The run's next turn, without what depends on its provider.
    pub(super) fn of_turn(request: &'a RunRequest, journal: &'a Journal) -> Self {
        let mut source = Self {
            messages: Cow::from(&journal.messages),
            instructions: request.all_instructions(),
            text_mode: request.text_mode(),
            output_schema: request.output_schema(),
            may_force_call: journal.summary.rounds == 1 || request.requires_client_call(),
            ..Self::default()
        };
        if let Some(toolbox) = &journal.tools {
            source.tools = &toolbox.specs;
            source.tool_instructions = Cow::from(&toolbox.instructions);
        }

        // An OpenAI client shows its user nothing but the model's text.
        let left_out: Vec<_> = journal.summary.server_errors.iter().map(|error| error.server.as_str()).collect();
        if request.origin.is_openai() && !left_out.is_empty() {
            source.tool_instructions.to_mut().push(format!(
                "The tools of these servers cannot be used now: {}. If the request needs them, say so.",
                left_out.join(", ")
            ));
        }
        source
    }

    /// Adapts a turn to the provider of the run's current model.
    pub(super) fn for_model(mut self, caller: &Caller, request: &RunRequest, journal: &Journal) -> Self {
        let model = journal.model(request);
        self.params = fallback::params_for(caller, request, model);
        self.is_fallback = model != request.model;
        if let Ok((provider, name)) = caller.model(model) {
            self.enforces_output = provider.facts_of(name).enforces_output;
            // The tool that reads results again is the last, and is left out if it is one too many.
            if self.text_mode.is_none() && self.tools.len() == provider.max_tools() + 1 {
                self.tools = &self.tools[..provider.max_tools()];
            }
        }
        self
    }

    pub(super) fn of_summary(request: &SummaryRequest) -> Self {
        Self { messages: request.prompt().into(), instructions: Some(request.instructions()), ..Self::default() }
    }

    pub(super) fn prompt(&'a self, model: &'a str) -> Prompt<'a> {
        let mut prompt = Prompt::new(model, &self.messages);
        prompt.instructions = self.instructions.as_deref();
        prompt.tools = self.tools;
        prompt.tool_instructions = &self.tool_instructions;
        prompt.text_mode = self.text_mode.as_ref();
        prompt.output_schema = self.output_schema;
        prompt.enforces_output = self.enforces_output;
        prompt.params = self.params.as_ref();
        prompt.may_omit_params = self.is_fallback;
        prompt.may_call_tools = self.may_call_tools;
        prompt.may_force_call = self.may_force_call;
        prompt.may_shorten = self.may_shorten;
        prompt
    }

    /// An estimate of the tokens of all but the messages.
    pub(super) fn fixed_tokens(&self) -> u64 {
        let mut prompt = self.prompt("");
        prompt.messages = &[];
        prompt.estimated_input().input_tokens
    }

    /// The tokens of an attempt that was cut short. There is no `meter` if the worker that made the attempt has died.
    /// The provider is then assumed to have read the prompt.
    pub(super) fn unfinished_usage(&self, meter: Option<&TokenMeter>) -> Usage {
        let prompt = self.prompt("");
        meter.map_or_else(|| prompt.estimated_input(), |meter| meter.unfinished(&prompt))
    }
}
