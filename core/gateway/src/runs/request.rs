//! What a caller asks of a run.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use toolway_llm::{Message, Part, TextMode, Turn};

use utoipa::ToSchema;

use super::{Input, InputMessage, Role};
use crate::{
    Error, Metadata, Result,
    access::{Caller, Permit, ToolPatterns, Use},
    document::check_range,
};

/// Members of a provider's request that the run itself sets.
const OWN_PARAMS: [&str; 11] = [
    "background",
    "conversation",
    "previous_response_id",
    "model",
    "messages",
    "input",
    "instructions",
    "system",
    "tools",
    "stream",
    "n",
];

/// Members that would give the model tools which no pattern or approval of the run applies to.
const TOOL_PARAMS: [&str; 3] = ["functions", "function_call", "mcp_servers"];

/// Members that only shape the answer. Others can make a router pick another model, or raise the price of a token.
const PLAIN_PARAMS: &str = "cache_control frequency_penalty logit_bias logprobs max_completion_tokens max_output_tokens \
    max_tokens metadata min_p output_config parallel_tool_calls presence_penalty prompt_cache_key reasoning \
    reasoning_effort repetition_penalty response_format safety_identifier seed stop stop_sequences stream_options \
    temperature text thinking tool_choice top_k top_logprobs top_p truncation user verbosity";

/// A run to start.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct RunRequest {
    /// A provider's name, `/`, and that provider's name for the model.
    #[schema(example = "openai/gpt-6-sol")]
    pub model: String,
    /// What to answer.
    pub input: Input,
    /// The system prompt.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instructions: Option<String>,
    /// A run that has ended, whose conversation this one continues. It keeps that run's instructions, tools, mode and
    /// approvals, except for those that it sets itself.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub previous_run: Option<String>,
    /// The servers whose tools the model gets. By default all of them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub servers: Option<Vec<String>>,
    /// The only tools that it gets.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allowed_tools: Option<ToolPatterns>,
    /// Tools that it neither sees nor can call.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub disabled_tools: Option<ToolPatterns>,
    /// Whether the model gets a tool to search for tools and one to call them, in place of all definitions.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool_search: Option<bool>,
    /// How the model calls tools. By default with its provider's function calling.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mode: Option<Mode>,
    /// In text mode: the tag around a call. By default `MCP_HOST_TASK`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub task_tag: Option<String>,
    /// In text mode: the tag around a result. By default `MCP_HOST_RESULT`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub result_tag: Option<String>,
    /// In text mode: what tells the model how to call. `{task_tag}`, `{result_tag}` and `{tools}` are filled in;
    /// without the last, the tools follow it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool_prompt: Option<String>,
    /// `false` makes every call wait for an approval.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auto_execute: Option<bool>,
    /// Tools whose calls wait for an approval, beside those that their server names.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub require_approval: Option<ToolPatterns>,
    /// The turns in which the model may call tools: up to 200, and 10 by default. It then gets one more, to answer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_rounds: Option<u32>,
    /// Once the run has used this many tokens, it starts no more calls or turns.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_total_tokens: Option<u32>,
    /// The run's time, without its waits for actions: up to 86,400, and 600 by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout_seconds: Option<u32>,
    /// More members for the provider's request, such as `temperature`.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    #[schema(value_type = HashMap<String, Value>)]
    pub params: Map<String, Value>,
    /// Whether to answer at once, and leave the run to go on.
    #[serde(default)]
    pub background: bool,
    /// Anything of yours, up to 16 KiB.
    #[serde(default)]
    pub metadata: Metadata,
}

/// How a model calls tools.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Mode {
    /// By its provider's function calling.
    #[default]
    Function,
    /// By writing between tags, for a model without function calling.
    Text,
}

impl RunRequest {
    pub(super) fn check(&self, caller: &Caller) -> Result<()> {
        check_range("max_rounds", self.max_rounds, 1..=200)?;
        check_range("max_total_tokens", self.max_total_tokens, 1..=u32::MAX)?;
        check_range("timeout_seconds", self.timeout_seconds, 1..=86_400)?;
        // Providers that are written in Go, such as Ollama, read the names of members in any case.
        let given =
            |names: &[&str]| self.params.keys().find(|key| names.contains(&&*key.to_uppercase().to_lowercase()));
        if let Some(param) = given(&OWN_PARAMS) {
            return Err(Error::invalid(format!("`params.{param}` cannot be given: the run sets it")));
        }
        if let Some(param) = given(&TOOL_PARAMS) {
            return Err(Error::invalid(format!("`params.{param}` cannot be given: a run's tools are its servers'")));
        }
        // A prompt that is stored at OpenAI can bring tools of its own.
        if let Some(param) = given(&["prompt"]).filter(|_| caller.is_restricted()) {
            return Err(Error::forbidden(format!("`params.{param}` cannot be given by a restricted key or token")));
        }
        if self.model.len() > 512 || self.model.contains(char::is_control) {
            return Err(Error::invalid("`model` must have at most 512 visible characters"));
        }
        if self.messages().is_empty() {
            return Err(Error::invalid("`input` has no message of the user or the assistant"));
        }
        self.check_text_mode()?;
        caller.model(&self.model)?;
        let mut unusual = self.params.keys().filter(|param| !PLAIN_PARAMS.split(' ').any(|plain| plain == *param));
        if let Some(param) = unusual.next().filter(|_| caller.is_held_to(&self.model)) {
            return Err(Error::forbidden(format!(
                "`params.{param:.100}` cannot be given with a shared provider or `allowed_models`; these can: {PLAIN_PARAMS}"
            )));
        }
        self.servers.iter().flatten().try_for_each(|server| caller.permit(server, Use::SomeTools).map(drop))
    }

    fn check_text_mode(&self) -> Result<()> {
        let Some(TextMode { task_tag, result_tag, .. }) = self.text_mode() else {
            let is_set = self.task_tag.is_some() || self.result_tag.is_some() || self.tool_prompt.is_some();
            let error = || Error::invalid("`task_tag`, `result_tag` and `tool_prompt` need `\"mode\": \"text\"`");
            return if is_set { Err(error()) } else { Ok(()) };
        };
        let is_tag = |tag: &str| {
            (1..=64).contains(&tag.len()) && tag.chars().all(|it| it.is_alphanumeric() || "_-.:".contains(it))
        };
        if !is_tag(&task_tag) || !is_tag(&result_tag) || task_tag == result_tag {
            return Err(Error::invalid("`task_tag` and `result_tag` are two different names, without `<` and `>`"));
        }
        Ok(())
    }

    pub(super) fn text_mode(&self) -> Option<TextMode> {
        let mut mode = (self.mode == Some(Mode::Text)).then(TextMode::default)?;
        let given = [&self.task_tag, &self.result_tag, &self.tool_prompt];
        for (setting, given) in [&mut mode.task_tag, &mut mode.result_tag, &mut mode.prompt].into_iter().zip(given) {
            given.iter().for_each(|given| setting.clone_from(given));
        }
        Some(mode)
    }

    pub(super) fn max_rounds(&self) -> u32 {
        self.max_rounds.unwrap_or(10)
    }

    pub(super) fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout_seconds.unwrap_or(600).into())
    }

    /// Whether `servers` has this one, or is not given.
    pub(super) fn includes(&self, server: &str) -> bool {
        self.servers.as_ref().is_none_or(|named| named.iter().any(|name| name == server))
    }

    /// A permit for each server that the run may draw on.
    pub(super) fn permits(&self, caller: &Caller) -> Vec<Permit> {
        let mut permits = caller.permits(Use::SomeTools);
        permits.retain(|permit| {
            let server = &*permit.server().name;
            self.includes(server) && self.allowed_tools.as_ref().is_none_or(|allowed| allowed.touches(server))
        });
        permits
    }

    pub(super) fn offers(&self, server: &str, tool: &str) -> bool {
        self.allowed_tools.as_ref().is_none_or(|it| it.matches(server, tool))
            && !self.disabled_tools.as_ref().is_some_and(|it| it.restricts(server, tool))
    }

    pub(super) fn needs_approval(&self, server: &str, tool: &str) -> bool {
        self.auto_execute == Some(false) || self.require_approval.as_ref().is_some_and(|it| it.restricts(server, tool))
    }

    fn listed(&self) -> &[InputMessage] {
        if let Input::Messages(messages) = &self.input { messages } else { &[] }
    }

    pub(super) fn messages(&self) -> Vec<Message> {
        if let Input::Text(text) = &self.input {
            return vec![Message::User(vec![Part::Text(text.clone())])];
        }
        let message = |message: &InputMessage| match message.role {
            Role::User => Some(Message::User(message.content.parts())),
            Role::Assistant => Some(Message::Assistant(Turn::saying(Part::join(&message.content.parts())))),
            Role::System => None,
        };
        self.listed().iter().filter_map(message).collect()
    }

    pub(super) fn all_instructions(&self) -> Option<String> {
        let system = self.listed().iter().filter(|message| message.role == Role::System);
        let texts = self.instructions.clone().into_iter().chain(system.map(|it| Part::join(&it.content.parts())));
        texts.reduce(|first, second| format!("{first}\n\n{second}"))
    }
}
