//! Keeps a conversation within its model's context.
//!
//! - Only what the model is sent changes. Runs, events and calls stay whole, and the model can read a result again.
//! - Each change frees a large part of the context at once, because it also voids the provider's cache.
//! - A call is never parted from its result: a result is replaced by a note, or is summarized together with its call.
//!
//! `plan` decides what to do, `summary` prepares a summary, and this file applies the change.

mod plan;
pub(super) mod summary;

use serde::{Deserialize, Serialize};
use toolway_llm::{Message, Part, ToolResult, Turn};

pub(super) use self::plan::{Plan, Pressure, plan};
use super::{
    content::{cut, how_to_reread, text_bytes},
    transcript::turns,
};

/// A generous estimate of the tokens of the note that takes a result's place.
const NOTE_TOKENS: u64 = 64;
/// A result is cut only if that saves more than its note takes.
const MIN_CUT_BYTES: usize = 256;

/// A change to the transcript. It is stored in the journal, so its serde form is a released format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Compaction {
    /// Replaces the long results before the message `before` with notes.
    Clear { before: usize },
    /// Replaces the messages before `before` with a summary. The user's latest message stays even if it is among them.
    Summarize { before: usize, summary: String },
    /// Shortens every result.
    Cut { max_bytes: usize },
}

/// How a conversation was compacted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum CompactionMethod {
    /// Old results were replaced by notes.
    Cleared,
    /// Old messages were replaced by a summary.
    Summarized,
    /// The latest results were shortened.
    Cut,
}

impl Compaction {
    pub(super) fn method(&self) -> CompactionMethod {
        match self {
            Self::Clear { .. } => CompactionMethod::Cleared,
            Self::Summarize { .. } => CompactionMethod::Summarized,
            Self::Cut { .. } => CompactionMethod::Cut,
        }
    }

    pub(super) fn apply(&self, messages: &mut Vec<Message>) {
        let length = messages.len();
        match self {
            Self::Clear { before } => {
                let old = &mut messages[..length.min(*before)];
                turns(old).for_each(Turn::forget_reasoning);
                for result in results(old).filter(|result| saving_of_clearing(result) > 0) {
                    let note = format!("[This result has been cleared to save room.{}]", how_to_reread(result, 0));
                    result.parts = vec![Part::Text(note)];
                }
            }
            Self::Summarize { before, summary } => {
                let question = question(messages).filter(|index| index < before).map(|index| messages[index].clone());
                messages.splice(..length.min(*before), [summary::message(summary)].into_iter().chain(question));
            }
            Self::Cut { max_bytes } => {
                for result in results(messages).filter(|result| text_bytes(&result.parts) > max_bytes + MIN_CUT_BYTES) {
                    let kept = cut(&mut result.parts, *max_bytes);
                    let note =
                        format!("[truncated: the rest is left out to save room.{}]", how_to_reread(result, kept));
                    result.parts.push(Part::Text(note));
                }
            }
        }
    }
}

/// An estimate of the tokens of these messages.
pub(super) fn tokens_of(messages: &[Message]) -> u64 {
    messages.iter().map(Message::estimated_tokens).sum()
}

/// The index of the user's latest message.
fn question(messages: &[Message]) -> Option<usize> {
    messages.iter().rposition(|message| matches!(message, Message::User(_)) && !summary::is_summary(message))
}

fn results(messages: &mut [Message]) -> impl Iterator<Item = &mut ToolResult> {
    messages
        .iter_mut()
        .flat_map(|message| if let Message::Results(results) = message { &mut results[..] } else { &mut [] })
}

/// The tokens that clearing this result saves. A short one is not worth clearing, and gives 0.
fn saving_of_clearing(result: &ToolResult) -> u64 {
    let tokens: u64 = result.parts.iter().map(Part::estimated_tokens).sum();
    if tokens > 2 * NOTE_TOKENS { tokens - NOTE_TOKENS } else { 0 }
}

#[cfg(test)]
mod tests;
