//! What a run is asked to answer.

use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::Value;
use toolway_llm::Part;
use toolway_mcp::RawJson;
use utoipa::ToSchema;

use super::content::part_of;
use crate::document::from_value;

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
    pub(super) fn parts(&self) -> Vec<Part> {
        match self {
            Self::Text(text) => vec![Part::Text(text.clone())],
            Self::Blocks(blocks) => blocks.iter().map(|block| part_of(&RawJson::of(block))).collect(),
        }
    }
}
