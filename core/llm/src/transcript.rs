//! A conversation, in a form that every provider can be given. Its serde form is stored, so it only grows.

use std::collections::HashSet;

use rand::distr::{Alphanumeric, SampleString};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Kind;

const MAX_NAME_CHARS: usize = 64;
const THOUGHT_TAGS: [(&str, &str); 5] = [
    ("<think>", "</think>"),
    ("<thinking>", "</thinking>"),
    ("<thought>", "</thought>"),
    ("<reasoning>", "</reasoning>"),
    ("[THINK]", "[/THINK]"),
];

/// One entry of a conversation.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Message {
    /// What a user said.
    User(Vec<Part>),
    /// What the model said.
    Assistant(Turn),
    /// One result for each call of the turn before, in their order.
    Results(Vec<ToolResult>),
}

impl Message {
    /// The user's content, or that of each result.
    pub(crate) fn contents(&self) -> Vec<&Vec<Part>> {
        match self {
            Self::User(parts) => vec![parts],
            Self::Assistant(_) => Vec::new(),
            Self::Results(results) => results.iter().map(|result| &result.parts).collect(),
        }
    }

    pub(crate) fn contents_mut(&mut self) -> Vec<&mut Vec<Part>> {
        match self {
            Self::User(parts) => vec![parts],
            Self::Assistant(_) => Vec::new(),
            Self::Results(results) => results.iter_mut().map(|result| &mut result.parts).collect(),
        }
    }
}

/// A piece of content.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Part {
    /// Text.
    Text(String),
    /// An image.
    Image {
        /// Such as `image/png`.
        media_type: String,
        /// The bytes, in base64.
        data: String,
    },
}

impl Part {
    /// All of `parts` as text, with a placeholder for each image.
    pub fn join(parts: &[Self]) -> String {
        parts.iter().map(Self::text).collect::<Vec<_>>().join("\n")
    }

    /// Keeps the first `max_bytes` of the parts' text, and says how much is left out.
    pub fn shorten(parts: &mut Vec<Self>, max_bytes: usize) {
        let mut room = max_bytes;
        let mut left_out = 0;
        parts.retain_mut(|part| {
            let Self::Text(text) = part else { return true };
            let end = text.floor_char_boundary(room);
            room -= end;
            left_out += text.len() - end;
            text.truncate(end);
            text.shrink_to_fit();
            !text.is_empty()
        });
        if left_out > 0 {
            parts.push(Self::Text(format!("[truncated: {left_out} more bytes are left out]")));
        }
    }

    pub(crate) fn text(&self) -> String {
        match self {
            Self::Text(text) => text.clone(),
            Self::Image { media_type, .. } => format!("[an {media_type} image, which cannot be shown here]"),
        }
    }

    /// The media type and data of an image in a format that providers take.
    pub(crate) fn common_image(&self) -> Option<(&str, &str)> {
        let Self::Image { media_type, data } = self else { return None };
        matches!(media_type.as_str(), "image/png" | "image/jpeg" | "image/gif" | "image/webp")
            .then_some((media_type, data))
    }

    pub(crate) fn data_url(&self) -> Option<String> {
        self.common_image().map(|(media_type, data)| format!("data:{media_type};base64,{data}"))
    }

    /// Plain text where that will do, since not every server takes blocks.
    pub(crate) fn text_or_blocks(parts: &[Self], block: impl Fn(&Self) -> Value) -> Value {
        if parts.iter().any(|part| part.common_image().is_some()) {
            parts.iter().map(block).collect()
        } else {
            Self::join(parts).into()
        }
    }
}

/// Everything that the model said in one turn.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Turn {
    /// The text for the user.
    pub text: String,
    /// The tools that it wants called.
    pub calls: Vec<ToolCall>,
    /// Why it stopped.
    pub stop: Stop,
    /// What it cost.
    pub usage: Usage,
    /// The turn as its provider wants it back.
    pub(crate) native: Option<(Kind, Value)>,
    /// In text mode: the text with its tags.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) written: Option<String>,
    /// The start of the text, if that only announces what the model is about to do.
    #[serde(skip)]
    pub(crate) preamble: String,
}

impl Turn {
    /// A turn that only says `text`, for a conversation that began elsewhere.
    pub fn saying(text: String) -> Self {
        Self { text, ..Self::default() }
    }

    /// Whether it has neither a call nor anything for the user to read.
    pub fn is_empty(&self) -> bool {
        self.calls.is_empty() && self.answer().is_empty()
    }

    /// A preamble belongs with calls. It is no part of an answer.
    pub(crate) fn drop_preamble_of_answer(&mut self) {
        if self.calls.is_empty() && self.stop == Stop::Finished && self.text.starts_with(&self.preamble) {
            self.text.drain(..self.preamble.len());
        }
    }

    /// The text after any thoughts, from its first visible character.
    pub(crate) fn answer(&self) -> &str {
        let is_invisible =
            |it: char| it.is_whitespace() || it.is_control() || "\u{200b}\u{200c}\u{200d}\u{feff}".contains(it);
        end_of_thoughts(&self.text).map_or("", |end| self.text[end..].trim_start_matches(is_invisible))
    }

    /// Drops the provider's own form, with its reasoning. That is signed for one model and one start of the
    /// conversation, and is refused once either changes.
    pub fn forget_reasoning(&mut self) {
        self.native = None;
    }

    pub(crate) fn native(&self, kind: Kind) -> Option<&Value> {
        self.native.as_ref().filter(|(author, _)| *author == kind).map(|(_, native)| native)
    }
}

/// Where the reasoning ends that a model has written into its text: 0 if there is none, and `None` if it never ends.
pub(crate) fn end_of_thoughts(text: &str) -> Option<usize> {
    // The opening tag is missing where the model's template has written it.
    let (open, close) = THOUGHT_TAGS[0];
    let mut end = text.find(close).filter(|at| !text[..*at].contains(open)).map_or(0, |at| at + close.len());
    // Bedrock puts tags around each piece of a stream.
    while let Some((_, close)) = THOUGHT_TAGS.iter().find(|(open, _)| text[end..].trim_start().starts_with(open)) {
        end += text[end..].find(close)? + close.len();
    }
    Some(end)
}

/// Why a turn ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Stop {
    /// The model had finished.
    #[default]
    Finished,
    /// It reached the provider's limit on tokens.
    Length,
    /// The model or the provider's filter refused.
    Refused,
}

/// Tokens, counted the same way for every provider.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Usage {
    /// All tokens read, cached ones included.
    pub input_tokens: u64,
    /// All tokens written, reasoning included.
    pub output_tokens: u64,
    /// The part of the input that came from the provider's cache.
    pub cached_input_tokens: u64,
    /// The part of the input and output that is an estimate, because the provider gave no count.
    #[serde(default)]
    pub estimated_tokens: u64,
}

/// A tool, as the model sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Tool {
    /// The name that the model calls it by.
    pub name: String,
    /// What it does.
    pub description: String,
    /// The JSON Schema of its arguments. A provider gets a copy that is restated in terms that it accepts.
    pub schema: Value,
}

impl Tool {
    /// Describes a tool.
    pub fn new(name: String, description: String, schema: Value) -> Self {
        Self { name, description, schema }
    }
}

/// The model's wish to call a tool.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ToolCall {
    /// Unique within its turn.
    pub id: String,
    /// The tool, which may not exist. In text mode it is empty if the block could not be read.
    pub name: String,
    /// The characters that the model wrote, which may not be JSON.
    pub arguments: String,
}

impl ToolCall {
    /// The name for the transcript. A model can invent one that its provider then refuses to read.
    pub(crate) fn safe_name(&self) -> String {
        let safe =
            |character: char| if character.is_ascii_alphanumeric() || character == '-' { character } else { '_' };
        if self.name.is_empty() { "unnamed".into() } else { self.name.chars().map(safe).take(MAX_NAME_CHARS).collect() }
    }

    /// The arguments for the transcript. Providers parse these again, and refuse all but an object.
    pub(crate) fn sound_arguments(&self) -> &str {
        let is_object = serde_json::from_str::<serde_json::Map<String, Value>>(&self.arguments).is_ok();
        if is_object { &self.arguments } else { "{}" }
    }
}

/// Gives every call an id of its own. A new one has nine alphanumerics, the only form that Mistral takes.
pub(crate) fn settle_ids(calls: &mut [ToolCall]) {
    let mut taken = HashSet::new();
    for call in calls {
        if call.id.is_empty() || !taken.insert(call.id.clone()) {
            call.id = Alphanumeric.sample_string(&mut rand::rng(), 9);
        }
    }
}

/// What the model is told about one of its calls.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ToolResult {
    /// The [`ToolCall::id`].
    pub call_id: String,
    /// The content.
    pub parts: Vec<Part>,
    /// Whether the call failed.
    pub is_error: bool,
}

impl ToolResult {
    /// Answers a call.
    pub fn new(call_id: String, parts: Vec<Part>, is_error: bool) -> Self {
        Self { call_id, parts, is_error }
    }

    /// The content for an API that has no field for a failure, so that the text has to say it.
    pub(crate) fn marked_parts(&self) -> Vec<Part> {
        let is_marked = matches!(self.parts.first(), Some(Part::Text(text)) if text.starts_with("Error"));
        let mark = (self.is_error && !is_marked).then(|| Part::Text("Error:".into()));
        mark.into_iter().chain(self.parts.iter().cloned()).collect()
    }
}
