//! Repairs: changes to a request that make a provider accept it after it has refused it. They keep one unusual tool or
//! result from ending a conversation.
//!
//! The transcript itself never changes. Each request is built from the transcript and the repairs so far.

mod apply;
mod complaint;
mod guesses;
mod repairer;
mod search;

use std::{fmt, ops::Range};

use serde::{Deserialize, Serialize};

pub(crate) use self::repairer::Repairer;

/// A change that applies to every later request of a conversation, and the refusal that led to it.
///
/// Run journals store this type with serde. Fields and variants may be added, but never renamed or removed.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Repair {
    pub(crate) change: Change,
    /// The provider's error, without its secrets.
    pub reason: String,
}

impl Repair {
    /// The name of the tool that this repair leaves out, if it is of that kind.
    pub fn left_out_tool(&self) -> Option<&str> {
        if let Change::LeaveOutTool(name) = &self.change { Some(name) } else { None }
    }

    /// Whether it refers to places in the transcript, and so is void once the transcript is compacted.
    pub fn refers_to_transcript(&self) -> bool {
        matches!(
            self.change,
            Change::ForgetReasoning { .. }
                | Change::CallsAsText { .. }
                | Change::WithholdImages(_)
                | Change::WithholdResult { .. }
                | Change::WithholdMessage(_)
                | Change::ShortenMessages { .. }
                | Change::ShortenResults { .. }
        )
    }
}

/// What a repair changes. A message is identified by its index in the transcript, and an image by its index among all
/// images of the transcript. Both start at 0.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Change {
    OmitParam(String),
    /// Sends `max_tokens` under the name `max_completion_tokens`.
    UseMaxCompletionTokens,
    /// Sets `max_tokens`, unless the caller has.
    DefaultMaxTokens(u32),
    /// Asks for the output schema only in the system prompt.
    OmitOutputFormat,
    /// Describes this tool with only the few schema keywords that the strictest providers know.
    SimplifyTool(String),
    SimplifyAllTools,
    LeaveOutTool(String),
    /// Joins or adds messages so that user and assistant alternate, as Mistral and many chat templates require.
    AlternateRoles,
    /// Sends the turns before the message `before` without the provider's own JSON, and with new ids for their calls.
    ForgetReasoning {
        before: usize,
    },
    /// Describes the calls before the message `before` in plain text, for a provider that accepts only calls which it
    /// has signed.
    CallsAsText {
        before: usize,
    },
    /// Replaces these images with a note, except those of the user's latest messages. A PDF counts as an image.
    WithholdImages(Range<usize>),
    /// Replaces one call's result with a note.
    WithholdResult {
        message: usize,
        result: usize,
    },
    /// Replaces a user's message with a note. For a model's turn, replaces its text and empties its calls' arguments.
    WithholdMessage(usize),
    /// Leaves out the entry of [`Prompt::tool_instructions`](crate::Prompt) with this index.
    WithholdToolInstructions(usize),
    /// Truncates what precedes the message `before`: the text and arguments of turns, and the user's messages. The
    /// user's latest message, at index `question`, stays whole.
    ShortenMessages {
        before: usize,
        question: Option<usize>,
        max_bytes: usize,
    },
    /// Truncates each result before the message `before`.
    ShortenResults {
        before: usize,
        max_bytes: usize,
    },
}

impl fmt::Display for Repair {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.change {
            Change::OmitParam(name) => write!(f, "the parameter `{name}` is left out"),
            Change::UseMaxCompletionTokens => write!(f, "`max_tokens` is sent as `max_completion_tokens`"),
            Change::DefaultMaxTokens(tokens) => write!(f, "`max_tokens` is lowered to {tokens}"),
            Change::OmitOutputFormat => write!(f, "`output_schema` is asked for only in the system prompt"),
            Change::SimplifyTool(name) => write!(f, "the tool `{name}` is described in simpler terms"),
            Change::SimplifyAllTools => write!(f, "all tools are described in simpler terms"),
            Change::LeaveOutTool(name) => write!(f, "the tool `{name}` is left out"),
            Change::AlternateRoles => write!(f, "messages are joined or added so that user and assistant take turns"),
            Change::ForgetReasoning { .. } => write!(f, "the turns so far are sent without their reasoning"),
            Change::CallsAsText { .. } => write!(f, "the calls so far are sent as text"),
            Change::WithholdImages(images) if images.len() == 1 => write!(f, "an image or a PDF is replaced by a note"),
            Change::WithholdImages(images) => write!(f, "{} images or PDFs are replaced by notes", images.len()),
            Change::WithholdResult { .. } => write!(f, "a call's result is replaced by a note"),
            Change::WithholdMessage(_) => write!(f, "an earlier message is replaced by a note"),
            Change::WithholdToolInstructions(_) => write!(f, "a server's instructions are left out"),
            Change::ShortenMessages { max_bytes, .. } => {
                write!(f, "earlier messages are cut to {max_bytes} bytes each")
            }
            Change::ShortenResults { max_bytes, .. } => write!(f, "results so far are cut to {max_bytes} bytes each"),
        }
    }
}
