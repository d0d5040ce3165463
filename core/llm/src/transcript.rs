//! The transcript of a conversation, in a form that is independent of the provider.
//!
//! Run journals store these types with serde. Fields and variants may be added, but never renamed or removed.

use std::collections::HashSet;

use rand::distr::{Alphanumeric, SampleString};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Kind;

/// The longest tool name that is sent back to a provider.
const MAX_NAME_CHARS: usize = 64;
const ZERO_WIDTH: &str = "\u{200b}\u{200c}\u{200d}\u{feff}";
/// The tags between which models write reasoning into their text.
const REASONING_TAGS: [(&str, &str); 5] = [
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
#[expect(clippy::large_enum_variant, reason = "every second message is a turn, so a box would save nothing")]
pub enum Message {
    /// What a user said.
    User(Vec<Part>),
    /// What the model said.
    Assistant(Turn),
    /// The results of the previous turn's calls: one for each call, in the same order.
    Results(Vec<ToolResult>),
}

impl Message {
    /// The lists of parts in this message: one for a user's message, one for each result, and none for a turn.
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
    /// A PDF.
    Pdf {
        /// The file's name.
        name: String,
        /// The bytes, in base64.
        data: String,
    },
}

impl Part {
    /// All of `parts` as text, with a placeholder for each attachment.
    pub fn join(parts: &[Self]) -> String {
        parts.iter().map(Self::text).collect::<Vec<_>>().join("\n")
    }

    /// Cuts the parts' text to `max_bytes` in total, and appends a note that says how many bytes were cut.
    pub fn shorten(parts: &mut Vec<Self>, max_bytes: usize) {
        let mut bytes_left = max_bytes;
        let mut left_out = 0;
        parts.retain_mut(|part| {
            let Self::Text(text) = part else { return true };
            let end = text.floor_char_boundary(bytes_left);
            bytes_left -= end;
            left_out += text.len() - end;
            text.truncate(end);
            text.shrink_to_fit();
            !text.is_empty()
        });

        if left_out > 0 {
            parts.push(Self::Text(format!("[truncated: {left_out} more bytes are left out]")));
        }
    }

    /// Whether the part is an image or a PDF.
    pub fn is_attachment(&self) -> bool {
        !matches!(self, Self::Text(_))
    }

    /// The part's text, or a placeholder for an attachment.
    pub(crate) fn text(&self) -> String {
        match self {
            Self::Text(text) => text.clone(),
            Self::Image { media_type, .. } => format!("[an {media_type} image, which cannot be shown here]"),
            Self::Pdf { name, .. } => format!("[the PDF {name}, which cannot be shown here]"),
        }
    }

    /// The media type and data, if this is an image in a format that providers accept.
    pub(crate) fn supported_image(&self) -> Option<(&str, &str)> {
        let Self::Image { media_type, data } = self else { return None };
        let is_supported = matches!(media_type.as_str(), "image/png" | "image/jpeg" | "image/gif" | "image/webp");
        is_supported.then_some((media_type, data))
    }

    /// Whether the part is an attachment in a format that providers accept.
    pub(crate) fn is_supported_attachment(&self) -> bool {
        matches!(self, Self::Pdf { .. }) || self.supported_image().is_some()
    }

    pub(crate) fn data_url(&self) -> Option<String> {
        match self {
            Self::Pdf { data, .. } => Some(format!("data:application/pdf;base64,{data}")),
            _ => self.supported_image().map(|(media_type, data)| format!("data:{media_type};base64,{data}")),
        }
    }

    /// A message's content as a list of blocks if it has an attachment, and otherwise as one string, because not every
    /// server accepts blocks.
    pub(crate) fn text_or_blocks(parts: &[Self], block: impl Fn(&Self) -> Value) -> Value {
        if parts.iter().any(Self::is_supported_attachment) {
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
    /// The tool calls that the model asks for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub calls: Vec<ToolCall>,
    /// Why the model stopped.
    #[serde(default, skip_serializing_if = "is_default")]
    pub stop: Stop,
    /// The tokens that the turn used.
    #[serde(default, skip_serializing_if = "is_default")]
    pub usage: Usage,
    /// The turn in the JSON of the API that produced it, with its reasoning and signatures. Later requests to the same
    /// API send this back unchanged.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) native: Option<(Kind, Value)>,
    /// In text mode, the text as the model wrote it, including the calls and their tags.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) written: Option<String>,
    /// The start of `text`, if the provider has marked it as commentary that only announces what the model is about to
    /// do.
    #[serde(skip)]
    pub(crate) preamble: String,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// The provider's own JSON for a turn, with its reasoning. It is taken out of the turn to be stored separately.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reasoning(Kind, Value);

impl Turn {
    /// A turn with only text, such as an assistant message from a conversation that began elsewhere.
    pub fn saying(text: String) -> Self {
        Self { text, ..Self::default() }
    }

    /// Whether the turn has neither a call nor any text for the user to read.
    pub fn is_empty(&self) -> bool {
        self.calls.is_empty() && self.answer().is_empty()
    }

    /// Removes the preamble from the text of a final answer. A turn with calls keeps it, because there it tells the
    /// user what is happening.
    pub(crate) fn drop_preamble_of_answer(&mut self) {
        if self.calls.is_empty() && self.stop == Stop::Finished && self.text.starts_with(&self.preamble) {
            self.text.drain(..self.preamble.len());
        }
    }

    /// The text that follows any inline reasoning, from its first visible character.
    pub fn answer(&self) -> &str {
        let is_invisible =
            |character: char| character.is_whitespace() || character.is_control() || ZERO_WIDTH.contains(character);
        end_of_reasoning(&self.text).map_or("", |end| self.text[end..].trim_start_matches(is_invisible))
    }

    /// Drops the provider's own JSON for this turn, and with it the reasoning. Reasoning is signed for one model and
    /// for everything before it in the conversation, and the provider refuses it once either changes.
    pub fn forget_reasoning(&mut self) {
        self.native = None;
    }

    /// Drops the reasoning only if it is Anthropic's, whose signatures also cover the tools and the earlier messages.
    pub fn forget_reasoning_of_prefix(&mut self) {
        self.native.take_if(|(kind, _)| *kind == Kind::Anthropic);
    }

    /// Like [`Turn::forget_reasoning`], but returns what it drops.
    pub fn take_reasoning(&mut self) -> Option<Reasoning> {
        self.native.take().map(|(kind, json)| Reasoning(kind, json))
    }

    /// Puts back what [`Turn::take_reasoning`] has returned.
    pub fn restore_reasoning(&mut self, reasoning: Option<Reasoning>) {
        self.native = reasoning.map(|Reasoning(kind, json)| (kind, json));
    }

    /// The provider's own JSON for this turn, if the turn came from an API of this kind.
    pub(crate) fn native(&self, kind: Kind) -> Option<&Value> {
        self.native.as_ref().filter(|(author, _)| *author == kind).map(|(_, native)| native)
    }
}

/// The offset at which the reasoning ends that a model has written at the start of its text. It is 0 if there is no
/// reasoning, and `None` if the closing tag is missing.
pub(crate) fn end_of_reasoning(text: &str) -> Option<usize> {
    // The text lacks the opening tag if the model's chat template has already put it in the prompt.
    let (open, close) = REASONING_TAGS[0];
    let mut end = text.find(close).filter(|at| !text[..*at].contains(open)).map_or(0, |at| at + close.len());

    // Bedrock puts tags around each piece of a stream, so several blocks can follow one another.
    while let Some((_, close)) = REASONING_TAGS.iter().find(|(open, _)| text[end..].trim_start().starts_with(open)) {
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
    /// The model reached the provider's limit on tokens.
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
    /// The part of the input that was written to the provider's cache.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cache_write_tokens: u64,
    /// The part of the output that the provider has reported as reasoning.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reasoning_tokens: u64,
    /// What the tokens cost, in billionths of a US dollar. Only the caller knows prices, so only it sets this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cost_nano_usd: Option<u64>,
}

/// A tool, as the model sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Tool {
    /// The name that the model calls it by.
    pub name: String,
    /// What it does.
    pub description: String,
    /// The JSON Schema of its arguments. The provider is sent a normalized copy that it accepts.
    pub schema: Value,
}

impl Tool {
    /// Describes a tool.
    pub fn new(name: String, description: String, schema: Value) -> Self {
        Self { name, description, schema }
    }
}

/// The model's request to call a tool.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ToolCall {
    /// Unique within its turn.
    pub id: String,
    /// The tool's name as the model wrote it, so there may be no such tool. In text mode it is empty if the call could
    /// not be parsed.
    pub name: String,
    /// The arguments exactly as the model wrote them, which may not be valid JSON.
    pub arguments: String,
}

impl ToolCall {
    /// A call from a conversation that began elsewhere.
    pub fn new(id: String, name: String, arguments: String) -> Self {
        Self { id, name, arguments }
    }

    /// The name to send back to the provider in later requests. A model can invent a name that its own provider then
    /// refuses.
    pub(crate) fn safe_name(&self) -> String {
        let safe =
            |character: char| if character.is_ascii_alphanumeric() || character == '-' { character } else { '_' };
        if self.name.is_empty() { "unnamed".into() } else { self.name.chars().map(safe).take(MAX_NAME_CHARS).collect() }
    }

    /// The arguments to send back to the provider in later requests. Providers refuse anything but a JSON object there,
    /// so anything else becomes `{}`.
    pub(crate) fn safe_arguments(&self) -> &str {
        let is_object = serde_json::from_str::<serde_json::Map<String, Value>>(&self.arguments).is_ok();
        if is_object { &self.arguments } else { "{}" }
    }
}

/// Replaces missing and duplicate call ids. A new id has nine alphanumerics, the only form that Mistral accepts.
pub(crate) fn ensure_unique_ids(calls: &mut [ToolCall]) {
    let mut taken = HashSet::new();
    for call in calls {
        if call.id.is_empty() || !taken.insert(call.id.clone()) {
            call.id = Alphanumeric.sample_string(&mut rand::rng(), 9);
        }
    }
}

/// The result of one call, as the model sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ToolResult {
    /// The [`ToolCall::id`].
    pub call_id: String,
    /// The content.
    pub parts: Vec<Part>,
    /// Whether the call failed.
    pub is_error: bool,
    /// The id under which the caller keeps the whole result. It is not sent to the provider.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
}

impl ToolResult {
    /// The result for the call with this id.
    pub fn new(call_id: String, parts: Vec<Part>, is_error: bool) -> Self {
        Self { call_id, parts, is_error, source: None }
    }

    /// The content, starting with `Error:` if the call failed. This is for APIs that have no field to mark a failure.
    pub(crate) fn parts_with_error_prefix(&self) -> Vec<Part> {
        let is_marked = matches!(self.parts.first(), Some(Part::Text(text)) if text.starts_with("Error"));
        let mut parts = self.parts.clone();
        if self.is_error && !is_marked {
            parts.insert(0, Part::Text("Error:".into()));
        }
        parts
    }
}
