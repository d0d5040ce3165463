//! Changes that make a provider take a request which it has refused, so that one odd tool or one odd result does not
//! end a conversation.
//!
//! The transcript itself never changes. A request is written from the transcript and the repairs so far.

mod apply;
mod asker;
mod complaint;
mod guesses;
mod search;

use std::{fmt, ops::Range};

use serde::{Deserialize, Serialize};

pub(crate) use self::asker::Asker;

/// A change to every later request, and the refusal that led to it. Its serde form is stored, so it only grows.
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
}

/// Messages are counted from the start of the transcript, from 0. So are images.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Change {
    OmitParam(String),
    UseMaxCompletionTokens,
    /// Sets `max_tokens`, unless the caller has.
    DefaultMaxTokens(u32),
    SimplifyTool(String),
    SimplifyAllTools,
    LeaveOutTool(String),
    /// Makes user and assistant take turns, as Mistral and many chat templates demand.
    AlternateRoles,
    /// Sends the turns before this message without the provider's own form, and with new ids for their calls.
    ForgetReasoning {
        before: usize,
    },
    /// Tells of the calls before this message in text, for a provider that takes only calls that it has signed.
    CallsAsText {
        before: usize,
    },
    WithholdImages(Range<usize>),
    WithholdResult {
        message: usize,
        result: usize,
    },
    /// A message of the user, or a turn's text and arguments.
    WithholdMessage(usize),
    /// The paragraph with this place in [`Prompt::tool_instructions`](crate::Prompt).
    WithholdToolInstructions(usize),
    /// Cuts the text and the arguments of turns, and the user's messages except for the one at `question`.
    ShortenMessages {
        before: usize,
        question: Option<usize>,
        max_bytes: usize,
    },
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
            Change::SimplifyTool(name) => write!(f, "the tool `{name}` is described in simpler terms"),
            Change::SimplifyAllTools => write!(f, "all tools are described in simpler terms"),
            Change::LeaveOutTool(name) => write!(f, "the tool `{name}` is left out"),
            Change::AlternateRoles => write!(f, "messages are joined or added so that user and assistant take turns"),
            Change::ForgetReasoning { .. } => write!(f, "the turns so far are sent without their reasoning"),
            Change::CallsAsText { .. } => write!(f, "the calls so far are sent as text"),
            Change::WithholdImages(images) if images.len() == 1 => write!(f, "an image is replaced by a note"),
            Change::WithholdImages(images) => write!(f, "{} images are replaced by notes", images.len()),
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
