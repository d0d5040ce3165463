//! What a run that has ended adds to the prompts of the runs that continue it. It has no tools, instructions or events.
//!
//! The JSON is a released format. It is terse, because each turn of a conversation reads it for every earlier run.

use toolway_llm::{Message, Reasoning, Repair, Turn, Usage};
use toolway_mcp::RawJson;

use super::journal::Journal;
use crate::{
    base::{Result, json},
    limits::parsed_size,
};

pub(super) struct StoredTranscript {
    /// The pair of the run's messages without their reasoning, and the repairs that it has found.
    pub(super) messages: RawJson,
    /// The reasoning of each of the model's turns. It is not read once a later run has dropped it.
    pub(super) reasoning: Option<RawJson>,
    /// Whether the run has dropped the reasoning and the repairs of the runs before it.
    pub(super) forgets_reasoning: bool,
}

impl StoredTranscript {
    /// `journal` has been replayed without the conversation's earlier runs.
    pub(super) fn of(mut journal: Journal) -> Self {
        let forgets_reasoning = journal.forgets_reasoning;
        let repairs = std::mem::take(&mut journal.repairs);
        let mut messages = journal.into_transcript();
        let mut reasoning = Vec::new();
        for turn in turns(&mut messages) {
            turn.usage = Usage::default();
            reasoning.push(turn.take_reasoning());
        }
        Self {
            messages: RawJson::of(&(messages, repairs)),
            reasoning: Some(RawJson::of(&reasoning)),
            forgets_reasoning,
        }
    }

    /// The bytes of memory that it takes as part of a prompt.
    pub(super) fn memory(&self) -> usize {
        parsed_size(&self.messages) + self.reasoning.as_ref().map_or(0, parsed_size)
    }
}

/// The messages and repairs of a conversation's runs so far.
#[derive(Default)]
pub(super) struct History {
    pub(super) messages: Vec<Message>,
    pub(super) repairs: Vec<Repair>,
    /// How many of the first messages are known to have no reasoning.
    forgotten: usize,
}

impl History {
    pub(super) fn append(&mut self, transcript: &StoredTranscript) -> Result<()> {
        if transcript.forgets_reasoning {
            self.repairs.clear();
            turns(&mut self.messages[self.forgotten..]).for_each(Turn::forget_reasoning);
            self.forgotten = self.messages.len();
        }

        let (mut messages, repairs): (Vec<Message>, Vec<Repair>) =
            json::from_stored(transcript.messages.as_bytes(), "transcript")?;
        if let Some(json) = &transcript.reasoning {
            let reasoning: Vec<Option<Reasoning>> = json::from_stored(json.as_bytes(), "reasoning")?;
            turns(&mut messages).zip(reasoning).for_each(|(turn, reasoning)| turn.restore_reasoning(reasoning));
        }
        self.messages.extend(messages);
        self.repairs.extend(repairs);
        Ok(())
    }
}

fn turns(messages: &mut [Message]) -> impl Iterator<Item = &mut Turn> {
    messages.iter_mut().filter_map(|message| if let Message::Assistant(turn) = message { Some(turn) } else { None })
}

#[cfg(test)]
mod tests {
    use super::*;

    const MESSAGES: &str = r#"[[{"user":[{"text":"Hi"}]},{"assistant":{"text":"Hello"}}],[{"change":{"leave_out_tool":"t"},"reason":"no"}]]"#;
    const REASONING: &str = r#"[["anthropic",[{"signature":"s"}]]]"#;

    fn history(forgets: &[bool]) -> History {
        let mut history = History::default();
        for &forgets_reasoning in forgets {
            let [messages, reasoning] = [MESSAGES, REASONING].map(|text| RawJson::parse(text).unwrap());
            history.append(&StoredTranscript { messages, reasoning: Some(reasoning), forgets_reasoning }).unwrap();
        }
        history
    }

    #[test]
    fn a_transcript_keeps_its_released_form() {
        let History { messages, repairs, .. } = history(&[false]);
        let stored = StoredTranscript::of(Journal::new(messages, repairs));
        assert_eq!([stored.messages.as_str(), stored.reasoning.unwrap().as_str()], [MESSAGES, REASONING]);
    }

    #[test]
    fn a_run_that_forgets_drops_only_the_reasoning_and_the_repairs_before_it() {
        let mut history = history(&[false, true, false]);
        let has_reasoning: Vec<_> = turns(&mut history.messages).map(|turn| turn.take_reasoning().is_some()).collect();
        assert_eq!((has_reasoning, history.repairs.len()), (vec![false, true, true], 2));
    }
}
