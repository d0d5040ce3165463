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
    /// Whether the run has compacted the conversation. Its messages and repairs then replace all earlier ones.
    pub(super) is_checkpoint: bool,
}

impl StoredTranscript {
    fn new(mut messages: Vec<Message>, repairs: &[Repair], forgets_reasoning: bool, is_checkpoint: bool) -> Self {
        let mut reasoning = Vec::new();
        for turn in turns(&mut messages) {
            turn.usage = Usage::default();
            reasoning.push(turn.take_reasoning());
        }
        let (messages, reasoning) = (RawJson::of(&(messages, repairs)), Some(RawJson::of(&reasoning)));
        Self { messages, reasoning, forgets_reasoning, is_checkpoint }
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
    /// Whether any of the runs has compacted the conversation.
    pub(super) is_compacted: bool,
    /// How many of the first messages are known to have no reasoning.
    forgotten: usize,
}

impl History {
    pub(super) fn append(&mut self, transcript: &StoredTranscript) -> Result<()> {
        if transcript.is_checkpoint {
            *self = Self { is_compacted: true, ..Self::default() };
        }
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
        self.add_messages(messages);
        self.repairs.extend(repairs);
        Ok(())
    }

    /// Results at the start of `messages` are for the calls that the previous run has returned to its client. They take
    /// the place of the placeholders that it has left.
    pub(super) fn add_messages(&mut self, messages: Vec<Message>) {
        let mut messages = messages.into_iter().peekable();
        if let Some(Message::Results(results)) = messages.next_if(|first| matches!(first, Message::Results(_)))
            && let Some(Message::Results(placeholders)) = self.messages.last_mut()
        {
            for mut result in results {
                if let Some(placeholder) =
                    placeholders.iter_mut().find(|it| it.source.as_ref() == Some(&result.call_id))
                {
                    result.call_id.clone_from(&placeholder.call_id);
                    *placeholder = result;
                }
            }
        }
        self.messages.extend(messages);
    }

    /// Starts to replay a run with this input on top of the history. Pass the journal on to [`Replay::finish`].
    pub(super) fn into_replay(mut self, input: Vec<Message>) -> (Journal, Replay) {
        let results = input.first().filter(|first| matches!(first, Message::Results(_))).cloned();
        let replay = Replay { results, earlier_messages: self.messages.len(), earlier_repairs: self.repairs.len() };
        self.add_messages(input);
        (Journal::new(self), replay)
    }
}

/// Where a run's own part of the conversation begins.
pub(super) struct Replay {
    /// The results that the run's input begins with.
    results: Option<Message>,
    earlier_messages: usize,
    earlier_repairs: usize,
}

impl Replay {
    /// Splits the journal of a run that has ended into the history before the run, and the run's own transcript.
    pub(super) fn finish(self, mut journal: Journal) -> (History, StoredTranscript) {
        let Journal { forgets_reasoning, is_checkpoint, is_compacted, .. } = journal;
        let mut repairs = std::mem::take(&mut journal.repairs);
        let mut messages = journal.into_transcript();
        if is_checkpoint {
            return (History::default(), StoredTranscript::new(messages, &repairs, forgets_reasoning, true));
        }

        let own_repairs = repairs.split_off(if forgets_reasoning { 0 } else { self.earlier_repairs });
        let own_messages = self.results.into_iter().chain(messages.split_off(self.earlier_messages)).collect();
        let transcript = StoredTranscript::new(own_messages, &own_repairs, forgets_reasoning, false);
        (History { messages, repairs, is_compacted, forgotten: 0 }, transcript)
    }
}

pub(super) fn turns(messages: &mut [Message]) -> impl Iterator<Item = &mut Turn> {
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
            history
                .append(&StoredTranscript {
                    messages,
                    reasoning: Some(reasoning),
                    forgets_reasoning,
                    is_checkpoint: false,
                })
                .unwrap();
        }
        history
    }

    #[test]
    fn a_transcript_keeps_its_released_form() {
        let History { messages, repairs, .. } = history(&[false]);
        let stored = StoredTranscript::new(messages, &repairs, false, false);
        assert_eq!([stored.messages.as_str(), stored.reasoning.unwrap().as_str()], [MESSAGES, REASONING]);
    }

    #[test]
    fn a_run_that_forgets_drops_only_the_reasoning_and_the_repairs_before_it() {
        let mut history = history(&[false, true, false]);
        let has_reasoning: Vec<_> = turns(&mut history.messages).map(|turn| turn.take_reasoning().is_some()).collect();
        assert_eq!((has_reasoning, history.repairs.len()), (vec![false, true, true], 2));
    }
}
