//! A run's input: the text or the messages that its model is to answer.

use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::Value;
use toolway_llm::Part;
use toolway_mcp::RawJson;
use utoipa::ToSchema;

use super::content::block_to_part;
use crate::base::document::from_value;

/// A run's input: a single user message as text, or a list of messages.
#[derive(Clone, Debug, Serialize, ToSchema)]
#[serde(untagged)]
#[non_exhaustive]
pub enum Input {
    /// A single user message, as text.
    Text(String),
    /// The messages of a conversation so far.
    Messages(Vec<InputMessage>),
}

/// One message of a conversation.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct InputMessage {
    /// Who the message is from.
    pub role: Role,
    /// The message's content.
    pub content: InputContent,
}

/// Who a message is from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Role {
    /// The user.
    User,
    /// The model.
    Assistant,
    /// The application. Its messages are added to the run's instructions.
    System,
}

/// A message's content: text, or MCP content blocks.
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

// These two are written by hand, because serde's error for an untagged enum does not say what is wrong inside it.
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
            // A single block is accepted too, because that is what the messages of an MCP prompt have.
            block if block["type"].is_string() => Ok(Self::Blocks(vec![block])),
            _ => Err(de::Error::custom("expected text or MCP content blocks, each with a `type`")),
        }
    }
}

impl InputContent {
    pub(super) fn parts(&self) -> Vec<Part> {
        match self {
            Self::Text(text) => vec![Part::Text(text.clone())],
            Self::Blocks(blocks) => blocks.iter().map(|block| block_to_part(&RawJson::of(block))).collect(),
        }
    }
}
