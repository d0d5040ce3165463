//! The request that starts a run, and what follows from its options.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use toolway_llm::{Message, Part, TextMode, Turn};
use utoipa::ToSchema;

use super::{Input, InputMessage, Role};
use crate::{
    access::{Caller, Permit, Use},
    base::{Metadata, RunId, ToolPatterns},
};

/// The request to start a run.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct RunRequest {
    /// A provider's name, `/`, and that provider's name for the model.
    #[schema(example = "openai/gpt-6-sol")]
    pub model: String,
    /// The text or the messages that the model is to answer.
    pub input: Input,
    /// The system prompt.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instructions: Option<String>,
    /// The id of a run that has ended, whose conversation this run continues. This run inherits that run's
    /// instructions, tools, mode and approvals, except for those that it sets itself.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub previous_run: Option<RunId>,
    /// The servers whose tools the model gets. The default is all servers that are not toolsets.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub servers: Option<Vec<String>>,
    /// If this is set, the model gets only the tools that match it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allowed_tools: Option<ToolPatterns>,
    /// The tools that the model can neither see nor call.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub disabled_tools: Option<ToolPatterns>,
    /// Whether the model gets one tool that searches for tools and one that calls them, in place of all definitions.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool_search: Option<bool>,
    /// How the model calls tools. The default is `function`, its provider's function calling.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mode: Option<Mode>,
    /// In text mode: the tag around a call. The default is `MCP_HOST_TASK`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub task_tag: Option<String>,
    /// In text mode: the tag around a result. The default is `MCP_HOST_RESULT`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub result_tag: Option<String>,
    /// In text mode: the prompt that tells the model how to call tools. `{task_tag}`, `{result_tag}` and `{tools}` are
    /// filled in. If the prompt has no `{tools}`, the tools are added after it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool_prompt: Option<String>,
    /// `false` makes every call wait for an approval.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auto_execute: Option<bool>,
    /// The tools whose calls wait for an approval, in addition to those in their server's `require_approval`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub require_approval: Option<ToolPatterns>,
    /// The maximum number of turns in which the model may call tools: up to 200, and 10 by default. The model then gets
    /// one more turn, to answer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_rounds: Option<u32>,
    /// Once the run has used this many tokens, it starts no more calls or turns.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_total_tokens: Option<u32>,
    /// How many seconds the run may take, not counting waits for actions: up to 86,400, and 600 by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout_seconds: Option<u32>,
    /// Extra fields for the request to the provider, such as `temperature`.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    #[schema(value_type = HashMap<String, Value>)]
    pub params: Map<String, Value>,
    /// Whether the request returns at once, while the run goes on.
    #[serde(default)]
    pub background: bool,
    /// Your own data about the run, up to 16 KiB.
    #[serde(default)]
    pub metadata: Metadata,
}

/// How a model calls tools.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Mode {
    /// The model uses its provider's function calling.
    #[default]
    Function,
    /// The model writes its calls between tags. This is for models without function calling.
    Text,
}

impl RunRequest {
    /// The tags and the prompt of a run in text mode. It is `None` with function calling.
    pub(super) fn text_mode(&self) -> Option<TextMode> {
        if self.mode != Some(Mode::Text) {
            return None;
        }
        let mut mode = TextMode::default();
        mode.task_tag = self.task_tag.clone().unwrap_or(mode.task_tag);
        mode.result_tag = self.result_tag.clone().unwrap_or(mode.result_tag);
        mode.prompt = self.tool_prompt.clone().unwrap_or(mode.prompt);
        Some(mode)
    }

    pub(super) fn max_rounds(&self) -> u32 {
        self.max_rounds.unwrap_or(10)
    }

    pub(super) fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout_seconds.unwrap_or(600).into())
    }

    /// Whether `servers` names this server, or is not set.
    pub(super) fn includes(&self, server: &str) -> bool {
        self.servers.as_ref().is_none_or(|named| named.iter().any(|name| name == server))
    }

    /// Whether `servers` or `allowed_tools` names this server. Only then does the run get a toolset's tools.
    pub(super) fn names(&self, server: &str) -> bool {
        self.servers.iter().flatten().any(|name| name == server)
            || self.allowed_tools.as_ref().is_some_and(|it| it.names(server))
    }

    /// A permit for each server that the run may use.
    pub(super) fn permits(&self, caller: &Caller) -> Vec<Permit> {
        let mut permits = caller.permits_including(Use::SomeTools, |server| self.names(server));
        permits.retain(|permit| {
            let server = &*permit.server().name;
            self.includes(server) && self.allowed_tools.as_ref().is_none_or(|allowed| allowed.may_allow_tool_of(server))
        });
        permits
    }

    /// Whether `allowed_tools` and `disabled_tools` let the model have a tool. `names` has the server and the name that
    /// the model would use, and then those behind them if that is a toolset's tool.
    pub(super) fn offers<'a>(&self, names: impl IntoIterator<Item = (&'a str, &'a str)>) -> bool {
        names.into_iter().enumerate().all(|(depth, (server, tool))| {
            let is_allowed =
                |it: &ToolPatterns| if depth == 0 { it.matches(server, tool) } else { !it.excepts(server, tool) };
            self.allowed_tools.as_ref().is_none_or(is_allowed)
                && !self.disabled_tools.as_ref().is_some_and(|it| it.restricts(server, tool))
        })
    }

    pub(super) fn needs_approval<'a>(&self, mut names: impl Iterator<Item = (&'a str, &'a str)>) -> bool {
        self.auto_execute == Some(false)
            || self.require_approval.as_ref().is_some_and(|it| names.any(|(server, tool)| it.restricts(server, tool)))
    }

    fn input_messages(&self) -> &[InputMessage] {
        if let Input::Messages(messages) = &self.input { messages } else { &[] }
    }

    /// The input as a transcript, without its system messages.
    pub(super) fn messages(&self) -> Vec<Message> {
        if let Input::Text(text) = &self.input {
            return vec![Message::User(vec![Part::Text(text.clone())])];
        }
        let message = |message: &InputMessage| match message.role {
            Role::User => Some(Message::User(message.content.parts())),
            Role::Assistant => Some(Message::Assistant(Turn::saying(Part::join(&message.content.parts())))),
            Role::System => None,
        };
        self.input_messages().iter().filter_map(message).collect()
    }

    /// `instructions`, followed by the input's system messages.
    pub(super) fn all_instructions(&self) -> Option<String> {
        let system = self.input_messages().iter().filter(|message| message.role == Role::System);
        let texts = self.instructions.clone().into_iter().chain(system.map(|it| Part::join(&it.content.parts())));
        texts.reduce(|first, second| format!("{first}\n\n{second}"))
    }
}
