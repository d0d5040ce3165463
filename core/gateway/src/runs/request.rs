//! What a caller asks of a run.

use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::{Map, Value};
use toolway_llm::{Message, Part, Turn};
use toolway_mcp::RawJson;
use utoipa::ToSchema;

use super::tools::part_of;
use crate::{
    Error, Metadata, Result,
    access::{Caller, Permit, ToolPatterns, Use},
    document::{check_range, from_value},
};

/// Members of a provider's request that the run itself sets.
const OWN_PARAMS: [&str; 8] = ["model", "messages", "input", "instructions", "system", "tools", "stream", "n"];

/// A run to start.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct RunRequest {
    /// A provider's name, `/`, and that provider's name for the model.
    #[schema(example = "openai/gpt-5")]
    pub model: String,
    /// What to answer.
    pub input: Input,
    /// The system prompt.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instructions: Option<String>,
    /// The servers whose tools the model gets. By default all of them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub servers: Option<Vec<String>>,
    /// The only tools that it gets.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allowed_tools: Option<ToolPatterns>,
    /// Tools that it neither sees nor can call.
    #[serde(default, skip_serializing_if = "ToolPatterns::is_empty")]
    pub disabled_tools: ToolPatterns,
    /// How the model calls tools.
    #[serde(default)]
    pub mode: Mode,
    /// `false` makes every call wait for an approval.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auto_execute: Option<bool>,
    /// Tools whose calls wait for an approval, beside those that their server names.
    #[serde(default, skip_serializing_if = "ToolPatterns::is_empty")]
    pub require_approval: ToolPatterns,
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
}

/// A user's text, or a conversation.
#[derive(Clone, Debug, Serialize, ToSchema)]
#[serde(untagged)]
#[non_exhaustive]
pub enum Input {
    /// A user's text.
    Text(String),
    /// A conversation.
    Messages(Vec<InputMessage>),
}

/// One message of a conversation.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct InputMessage {
    /// Who said it.
    pub role: Role,
    /// What was said.
    pub content: InputContent,
}

/// Who said a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Role {
    /// The user.
    User,
    /// The model.
    Assistant,
    /// The application. It is added to the instructions.
    System,
}

/// Text, or MCP content blocks.
#[derive(Clone, Debug, Serialize, ToSchema)]
#[serde(untagged)]
#[non_exhaustive]
pub enum InputContent {
    /// Text.
    Text(String),
    /// MCP content blocks.
    #[schema(value_type = Vec<Object>)]
    Blocks(Vec<Value>),
}

// serde's own error for an untagged enum would not say what is wrong inside it.
impl<'de> Deserialize<'de> for Input {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Value::deserialize(deserializer)? {
            Value::String(text) => Ok(Self::Text(text)),
            list @ Value::Array(_) => from_value(list).map(Self::Messages).map_err(de::Error::custom),
            _ => Err(de::Error::custom("expected text or a list of messages")),
        }
    }
}

impl<'de> Deserialize<'de> for InputContent {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Value::deserialize(deserializer)? {
            Value::String(text) => Ok(Self::Text(text)),
            Value::Array(blocks) if blocks.iter().all(|block| block["type"].is_string()) => Ok(Self::Blocks(blocks)),
            // An MCP prompt's message has a single block.
            block if block["type"].is_string() => Ok(Self::Blocks(vec![block])),
            _ => Err(de::Error::custom("expected text or MCP content blocks, each with a `type`")),
        }
    }
}

impl InputContent {
    fn parts(&self) -> Vec<Part> {
        match self {
            Self::Text(text) => vec![Part::Text(text.clone())],
            Self::Blocks(blocks) => blocks.iter().map(|block| part_of(&RawJson::of(block))).collect(),
        }
    }
}

impl RunRequest {
    pub(super) fn check(&self, caller: &Caller) -> Result<()> {
        check_range("max_rounds", self.max_rounds, 1..=200)?;
        check_range("max_total_tokens", self.max_total_tokens, 1..=u32::MAX)?;
        check_range("timeout_seconds", self.timeout_seconds, 1..=86_400)?;
        if let Some(param) = OWN_PARAMS.iter().find(|param| self.params.contains_key(**param)) {
            return Err(Error::invalid(format!("`params.{param}` cannot be given: the run sets it")));
        }
        if self.messages().is_empty() {
            return Err(Error::invalid("`input` has no message of the user or the assistant"));
        }
        caller.model(&self.model)?;
        self.permits(caller).map(drop)
    }

    pub(super) fn max_rounds(&self) -> u32 {
        self.max_rounds.unwrap_or(10)
    }

    pub(super) fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout_seconds.unwrap_or(600).into())
    }

    /// A permit for each server that the run may draw on.
    pub(super) fn permits(&self, caller: &Caller) -> Result<Vec<Permit>> {
        self.servers.iter().flatten().try_for_each(|server| caller.permit(server, Use::SomeTools).map(drop))?;
        let mut permits = caller.permits(Use::SomeTools);
        permits.retain(|permit| {
            let server = &*permit.server().name;
            self.servers.as_ref().is_none_or(|named| named.iter().any(|name| name == server))
                && self.allowed_tools.as_ref().is_none_or(|allowed| allowed.touches(server))
        });
        Ok(permits)
    }

    pub(super) fn offers(&self, server: &str, tool: &str) -> bool {
        self.allowed_tools.as_ref().is_none_or(|it| it.matches(server, tool))
            && !self.disabled_tools.matches(server, tool)
    }

    pub(super) fn needs_approval(&self, server: &str, tool: &str) -> bool {
        self.auto_execute == Some(false) || self.require_approval.matches(server, tool)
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
