//! Decides how to make room in a conversation. What loses the least comes first.

use toolway_llm::Message;

use super::{Compaction, MIN_CUT_BYTES, question, saving_of_clearing, summary};
use crate::runs::content::text_bytes;

/// A change that saves fewer tokens is not worth voiding the provider's cache.
const MIN_SAVING: u64 = 200;
/// The results of one turn together are never cut to less than this.
const MIN_RESULTS_BYTES: usize = 1024;

/// Why the conversation may have to be compacted.
#[derive(Clone, Copy)]
pub(in crate::runs) enum Pressure {
    /// The model's context is known, and has this many tokens left for messages.
    Room(u64),
    /// The provider has refused the messages as too long. All that is known is that they are more than fit.
    Refused,
}

#[derive(Debug, PartialEq, Eq)]
pub(in crate::runs) enum Plan {
    Apply(Compaction),
    /// Have the model summarize the messages before `before`, or as many of them as it can read at once.
    Summarize {
        before: usize,
        /// The tokens that the messages may take in all.
        budget: u64,
    },
}

/// `None` if the messages fit, or if nothing more can be done. The user's latest message is never changed.
pub(in crate::runs) fn plan(messages: &[Message], pressure: Pressure) -> Option<Plan> {
    let mut sizes: Vec<_> = messages.iter().map(Message::estimated_tokens).collect();
    let of_question = question(messages).map_or(0, |index| std::mem::take(&mut sizes[index]));
    let total: u64 = sizes.iter().sum();
    let budget = match pressure {
        // The user's message is what does not fit, and the conversation should lose nothing over that.
        Pressure::Refused if of_question / 8 > total => return None,
        Pressure::Refused => total,
        Pressure::Room(room) => room.checked_sub(of_question)?,
    };
    // The last fifth is for the model's answer, and for errors in the estimates.
    if total <= budget / 5 * 4 {
        return None;
    }

    let before = start_of_recent(messages, &sizes, budget / 3);
    let old: u64 = sizes[..before].iter().sum();
    let old_results = messages[..before].iter().flat_map(results_of);
    let saving: u64 = old_results.map(saving_of_clearing).sum();
    let can_clear = saving >= MIN_SAVING;
    let can_summarize = old >= summary::max_tokens(messages, budget) + MIN_SAVING;

    if can_summarize && old.saturating_sub(saving) > budget / 4 {
        Some(Plan::Summarize { before, budget })
    } else if can_clear {
        Some(Plan::Apply(Compaction::Clear { before }))
    } else if let Some(max_bytes) = shorter_length(messages, budget) {
        Some(Plan::Apply(Compaction::Cut { max_bytes }))
    } else {
        can_summarize.then_some(Plan::Summarize { before, budget })
    }
}

fn results_of(message: &Message) -> &[toolway_llm::ToolResult] {
    if let Message::Results(results) = message { results } else { &[] }
}

/// The index from which the messages stay as they are. They take at most `max_tokens`, but always include the last
/// message, and never begin with results.
fn start_of_recent(messages: &[Message], sizes: &[u64], max_tokens: u64) -> usize {
    let mut tokens = 0;
    let fitting = sizes.iter().rev().take_while(|size| {
        tokens += **size;
        tokens <= max_tokens
    });
    let earliest = messages.len() - fitting.count();
    let is_start = |index: &usize| !matches!(messages[*index], Message::Results(_));
    (earliest..messages.len()).find(is_start).or_else(|| (0..earliest).rfind(is_start)).unwrap_or(0)
}

/// The length at which the long results together take about half of the budget, if any result is longer than that.
fn shorter_length(messages: &[Message], budget: u64) -> Option<usize> {
    let latest_results = messages.iter().map(results_of).rfind(|results| !results.is_empty())?;
    let min_bytes = MIN_RESULTS_BYTES / latest_results.len();
    let lengths = messages.iter().flat_map(results_of).map(|result| text_bytes(&result.parts));
    let long: Vec<_> = lengths.filter(|bytes| *bytes > min_bytes + MIN_CUT_BYTES).collect();
    let longest = *long.iter().max()?;

    let share = usize::try_from(2 * budget).unwrap_or(usize::MAX) / long.len();
    Some(share.min(longest / 2).saturating_sub(MIN_CUT_BYTES).max(min_bytes))
}
