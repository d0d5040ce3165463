//! A run's input: the text or the messages that its model is to answer.

use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::Value;
use toolway_llm::{MAX_CALLS_PER_TURN, Message, Part, ToolCall, ToolResult, Turn};
use utoipa::ToSchema;

use super::content::{attachments, input_source};
use crate::base::{Error, Result, document::from_value};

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
    /// For the role `assistant`: the functions that the model has called. A `tool` message has to follow for each.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<FunctionCall>,
    /// For the role `tool`: the `id` of the call whose result this is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool_call_id: Option<String>,
}

/// A model's call of one of your own functions.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct FunctionCall {
    /// The id that the call's result has to name.
    pub id: String,
    /// The function's name.
    pub name: String,
    /// The arguments, as the text of a JSON object.
    pub arguments: String,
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
    /// One of your own functions, whose result the message is.
    Tool,
}

/// A message's content: text, or content blocks.
#[derive(Clone, Debug, Serialize, ToSchema)]
#[serde(untagged)]
#[non_exhaustive]
pub enum InputContent {
    /// Text.
    Text(String),
    /// Blocks of text, images and files, as MCP, OpenAI or Anthropic write them.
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
            _ => Err(de::Error::custom("expected text or content blocks, each with a `type`")),
        }
    }
}

impl InputMessage {
    pub(super) fn parts(&self) -> Vec<Part> {
        match &self.content {
            InputContent::Text(text) => vec![Part::Text(text.clone())],
            InputContent::Blocks(blocks) => blocks.iter().map(attachments::read_stored).collect(),
        }
    }

    pub(super) fn text(&self) -> String {
        Part::join(&self.parts())
    }

    /// The result that a `tool` message holds. It is the message with this index in the input of this run.
    pub(super) fn to_result(&self, run: &str, index: usize) -> ToolResult {
        let mut result = ToolResult::new(self.tool_call_id.clone().unwrap_or_default(), self.parts(), false);
        result.source = Some(input_source(run, index));
        result
    }

    fn to_turn(&self) -> Turn {
        let call = |call: &FunctionCall| ToolCall::new(call.id.clone(), call.name.clone(), call.arguments.clone());
        let mut turn = Turn::saying(self.text());
        turn.calls = self.tool_calls.iter().map(call).collect();
        turn
    }

    /// The error says what is wrong, without saying which message this is.
    fn check(&self) -> Result<(), String> {
        if !self.tool_calls.is_empty() && self.role != Role::Assistant {
            return Err("only a message of the role `assistant` has `tool_calls`".into());
        }
        if self.tool_call_id.is_some() != (self.role == Role::Tool) {
            return Err("a message has a `tool_call_id` if, and only if, its role is `tool`".into());
        }

        let InputContent::Blocks(blocks) = &self.content else { return Ok(()) };
        for (number, block) in (1..).zip(blocks) {
            let part = attachments::read(block).map_err(|why| format!("block {number}: {why}"))?;
            if part.is_attachment() && matches!(self.role, Role::Assistant | Role::System) {
                return Err(format!("block {number}: providers take images and PDFs only from the user or a tool"));
            }
        }
        Ok(())
    }
}

impl Input {
    /// The messages, if the input is a list.
    pub(super) fn messages(&self) -> &[InputMessage] {
        if let Self::Messages(messages) = self { messages } else { &[] }
    }

    /// The text of the user's first message, without its attachments.
    pub(super) fn first_words(&self) -> Option<String> {
        if let Self::Text(text) = self {
            return Some(text.clone());
        }
        let first = self.messages().iter().find(|message| message.role == Role::User)?;
        match &first.content {
            InputContent::Text(text) => Some(text.clone()),
            // The blocks after the first text are not decoded.
            InputContent::Blocks(blocks) => blocks.iter().find_map(|block| match attachments::read_stored(block) {
                Part::Text(text) => Some(text),
                _ => None,
            }),
        }
    }

    /// The input of this run as a transcript, without its system messages.
    pub(super) fn transcript(&self, run: &str) -> Vec<Message> {
        if let Self::Text(text) = self {
            return vec![Message::User(vec![Part::Text(text.clone())])];
        }

        let mut transcript = Vec::new();
        for (index, message) in self.messages().iter().enumerate() {
            match (message.role, transcript.last_mut()) {
                (Role::System, _) => {}
                (Role::User, _) => transcript.push(Message::User(message.parts())),
                (Role::Assistant, _) => transcript.push(Message::Assistant(message.to_turn())),
                (Role::Tool, Some(Message::Results(results))) => results.push(message.to_result(run, index)),
                (Role::Tool, _) => transcript.push(Message::Results(vec![message.to_result(run, index)])),
            }
            if let [.., Message::Assistant(turn), Message::Results(results)] = &mut transcript[..]
                && results.len() == turn.calls.len()
            {
                results.sort_by_cached_key(|result| turn.calls.iter().position(|call| call.id == result.call_id));
            }
        }
        transcript
    }

    /// Checks that every block can be read, and that calls and results pair up. The input may begin with results for
    /// the calls that the previous run has `returned`.
    pub(super) fn check(&self, returned: &[FunctionCall]) -> Result<()> {
        let Self::Messages(messages) = self else { return Ok(()) };
        if messages.iter().all(|message| message.role == Role::System) {
            return Err(Error::invalid("`input` has no message of the user or the assistant"));
        }

        let mut open: Vec<_> = returned.iter().map(|call| &call.id).collect();
        let mut must_close = false;
        let unanswered = |id: &str| Error::invalid(format!("the input has no result for its call `{id:.100}`"));
        for (number, message) in (1..).zip(messages) {
            let invalid = |why: String| Error::invalid(format!("message {number} of the input: {why}"));
            message.check().map_err(invalid)?;
            if message.tool_calls.len() > MAX_CALLS_PER_TURN {
                return Err(invalid(format!("it may have {MAX_CALLS_PER_TURN} calls")));
            }

            if let Some(id) = &message.tool_call_id {
                let place = open.iter().position(|open| *open == id);
                open.remove(place.ok_or_else(|| invalid(format!("no call `{id:.100}` waits for this result")))?);
            } else if message.role != Role::System {
                if must_close && let Some(id) = open.first() {
                    return Err(unanswered(id));
                }
                open = message.tool_calls.iter().map(|call| &call.id).collect();
                must_close = true;
            }
        }
        match open.first() {
            Some(id) if must_close => Err(unanswered(id)),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn calling(ids: &[&str]) -> Value {
        let calls: Vec<_> = ids.iter().map(|id| json!({"id": id, "name": "f", "arguments": "{}"})).collect();
        json!({"role": "assistant", "content": "", "tool_calls": calls})
    }

    fn result(id: &str) -> Value {
        json!({"role": "tool", "tool_call_id": id, "content": id})
    }

    fn input(messages: Value) -> Input {
        serde_json::from_value(messages).unwrap()
    }

    #[test]
    fn results_are_put_into_the_order_of_their_calls() {
        let transcript = input(json!([calling(&["a", "b"]), result("b"), result("a")])).transcript("run_1");
        let [_, Message::Results(results)] = &transcript[..] else { panic!("{transcript:?}") };
        assert_eq!([&results[0].call_id, &results[1].call_id], ["a", "b"]);
    }

    #[test]
    fn a_call_without_its_result_and_a_result_without_its_call_are_refused() {
        let user = json!({"role": "user", "content": "Hi"});
        for (messages, cause) in [
            (json!([calling(&["a", "b"]), result("a")]), "no result for its call `b`"),
            (json!([calling(&["a"]), user, result("a")]), "no result for its call `a`"),
            (json!([calling(&["a"]), result("a"), result("a")]), "message 3 of the input: no call `a`"),
            (json!([result("a")]), "no call `a`"),
        ] {
            let error = input(messages).check(&[]).unwrap_err();
            assert!(error.detail.contains(cause), "{error}");
        }
    }
}
