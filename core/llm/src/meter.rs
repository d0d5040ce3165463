//! Counts the tokens of a turn while it is written, and estimates those for which the provider gives no count.

use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::{Message, Part, Prompt, Turn, Usage};

/// About what providers charge for an image of a screen's size.
const TOKENS_OF_AN_IMAGE: u64 = 1500;
/// For a message's role and the marks around it.
const TOKENS_OF_A_MESSAGE: u64 = 4;

/// What one try at a turn has cost so far. It outlives the requests, so it also tells the cost of a turn that
/// failed or was dropped.
#[derive(Debug, Default)]
pub struct Meter(Mutex<Reading>);

#[derive(Debug, Default)]
struct Reading {
    /// Whether the provider may have begun to work, and so to charge.
    is_charged: bool,
    /// The provider's own counts so far.
    reported: Usage,
    /// The text and reasoning that have been streamed, in quarters of a token.
    streamed_quarters: u64,
    /// The bytes of calls' arguments that have been streamed.
    argument_bytes: u64,
    /// The tokens of this try's earlier requests, such as the probes that looked for the cause of a refusal.
    earlier: Usage,
}

impl Meter {
    fn reading(&self) -> MutexGuard<'_, Reading> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn begin_request(&self) {
        let mut reading = self.reading();
        *reading = Reading { is_charged: true, earlier: reading.earlier, ..Reading::default() };
    }

    /// Whether the model has begun to write.
    pub(crate) fn has_output(&self) -> bool {
        let reading = self.reading();
        reading.streamed_quarters + reading.argument_bytes > 0
    }

    pub(crate) fn has_count(&self) -> bool {
        self.reading().reported != Usage::default()
    }

    pub(crate) fn earlier(&self) -> Usage {
        self.reading().earlier
    }

    pub(crate) fn note_probe(&self, usage: Usage) {
        let mut reading = self.reading();
        reading.earlier = reading.earlier.plus(usage);
    }

    /// Counts the latest request among the earlier ones, so that the next does not erase its cost.
    pub(crate) fn keep_cost(&self, prompt: &Prompt) {
        let earlier = self.unfinished(prompt);
        *self.reading() = Reading { earlier, ..Reading::default() };
    }

    pub(crate) fn set_charged(&self, is_charged: bool) {
        self.reading().is_charged = is_charged;
    }

    pub(crate) fn note_text(&self, text: &str) {
        self.reading().streamed_quarters += quarters(text);
    }

    pub(crate) fn note_progress(&self, (reported, argument_bytes): (Usage, usize)) {
        let mut reading = self.reading();
        (reading.reported, reading.argument_bytes) = (reported, argument_bytes as u64);
    }

    /// The tokens of a turn that did not finish. There are none if the provider refused or never got the request.
    pub fn unfinished(&self, prompt: &Prompt) -> Usage {
        let reading = self.reading();
        if !reading.is_charged {
            return reading.earlier;
        }
        let written = (reading.streamed_quarters + reading.argument_bytes).div_ceil(4);
        with_estimates(reading.reported, prompt, written).plus(reading.earlier)
    }

    /// The tokens of a turn that finished: the provider's counts, with an estimate for each that it left out.
    pub(crate) fn finished(&self, prompt: &Prompt, turn: &Turn) -> Usage {
        let written = match turn.usage.output_tokens {
            0 => {
                let text = self.reading().streamed_quarters.max(quarters(turn.written.as_ref().unwrap_or(&turn.text)));
                (text + if turn.written.is_some() { 0 } else { quarters_of_calls(turn) }).div_ceil(4)
            }
            counted => counted,
        };
        with_estimates(turn.usage, prompt, written).plus(self.earlier())
    }
}

impl Usage {
    fn plus(self, other: Self) -> Self {
        Self {
            input_tokens: self.input_tokens.saturating_add(other.input_tokens),
            output_tokens: self.output_tokens.saturating_add(other.output_tokens),
            cached_input_tokens: self.cached_input_tokens.saturating_add(other.cached_input_tokens),
            estimated_tokens: self.estimated_tokens.saturating_add(other.estimated_tokens),
        }
    }
}

fn with_estimates(reported: Usage, prompt: &Prompt, written: u64) -> Usage {
    let mut usage = if reported.input_tokens == 0 { prompt.estimated_input() } else { reported };
    usage.output_tokens = reported.output_tokens.max(written);
    usage.estimated_tokens += usage.output_tokens - reported.output_tokens;
    usage
}

impl Prompt<'_> {
    /// An estimate of the tokens that a model reads for this prompt.
    pub fn estimated_input(&self) -> Usage {
        let of_parts = |parts: &[Part]| -> u64 {
            let of_part = |part: &Part| match part {
                Part::Text(text) => quarters(text),
                Part::Image { .. } => 4 * TOKENS_OF_AN_IMAGE,
            };
            parts.iter().map(of_part).sum()
        };
        let messages = self.messages.iter().map(|message| match message {
            Message::User(parts) => of_parts(parts),
            Message::Assistant(turn) => quarters(&turn.text) + quarters_of_calls(turn),
            Message::Results(results) => results.iter().map(|result| of_parts(&result.parts)).sum(),
        });
        let tools = (self.tools.iter())
            .map(|tool| quarters(&tool.name) + quarters(&tool.description) + quarters(&tool.schema.to_string()));
        // A schema for the answer is part of the prompt.
        let params = self.params.into_iter().flat_map(|params| params.values()).map(|it| quarters(&it.to_string()));
        let system = self.instructions.into_iter().chain(self.text_mode.map(|mode| mode.prompt.as_str()));
        let system = system.chain(self.tool_instructions.iter().map(String::as_str)).map(quarters);
        let text: u64 = messages.chain(tools).chain(params).chain(system).sum();
        let tokens = text.div_ceil(4) + TOKENS_OF_A_MESSAGE * self.messages.len() as u64;
        Usage { input_tokens: tokens, estimated_tokens: tokens, ..Usage::default() }
    }
}

fn quarters_of_calls(turn: &Turn) -> u64 {
    turn.calls.iter().map(|call| quarters(&call.name) + quarters(&call.arguments)).sum()
}

/// The length of a text in quarters of a token. A token is taken to be four letters of English, two digits or
/// punctuation marks, or one character outside ASCII.
fn quarters(text: &str) -> u64 {
    let of_character = |character: char| match character {
        'a'..='z' | 'A'..='Z' | ' ' => 1,
        '\0'..='\x7f' => 2,
        _ => 4,
    };
    text.chars().map(of_character).sum()
}
