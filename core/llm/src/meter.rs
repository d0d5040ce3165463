//! Counts a turn's tokens while it streams, and estimates the counts that the provider does not give.

use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::{Message, Part, Prompt, Turn, Usage};

/// Roughly what providers charge for an image the size of a screen.
const TOKENS_PER_IMAGE: u64 = 1500;
/// A PDF's pages are not counted. This much base64 is taken for one token, which is about right for pages of text.
const PDF_BYTES_PER_TOKEN: u64 = 50;
/// The most tokens that are assumed for a PDF. A large one usually holds pictures, which cost few tokens for their size.
const MAX_PDF_TOKENS: u64 = 50_000;
/// The overhead of a message: its role, and the delimiters around it.
const TOKENS_PER_MESSAGE: u64 = 4;

/// The tokens that one attempt at a turn has used so far, over all of its requests. The caller owns the meter, so it
/// can also read the cost of a turn that failed or was cancelled.
#[derive(Debug, Default)]
pub struct TokenMeter(Mutex<Counts>);

#[derive(Debug, Default)]
struct Counts {
    /// Whether the provider may have begun to work on the current request, and so may charge for it.
    is_charged: bool,
    /// The provider's own counts for the current request.
    reported: Usage,
    /// The text and reasoning that have been streamed, in quarters of a token.
    streamed_quarter_tokens: u64,
    /// The bytes of tool call arguments that have been streamed.
    argument_bytes: u64,
    /// The tokens of this attempt's earlier requests, such as the probes that searched for the cause of a refusal.
    earlier: Usage,
}

/// What an adapter knows about the size of a turn that is still streaming.
pub(crate) struct Progress {
    /// The provider's own counts so far.
    pub(crate) reported: Usage,
    /// The bytes of tool call arguments that have arrived.
    pub(crate) argument_bytes: usize,
}

impl TokenMeter {
    fn counts(&self) -> MutexGuard<'_, Counts> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn begin_request(&self) {
        let mut counts = self.counts();
        *counts = Counts { is_charged: true, earlier: counts.earlier, ..Counts::default() };
    }

    /// Whether the model has begun to write.
    pub(crate) fn has_output(&self) -> bool {
        let counts = self.counts();
        counts.streamed_quarter_tokens + counts.argument_bytes > 0
    }

    pub(crate) fn has_reported_usage(&self) -> bool {
        self.counts().reported != Usage::default()
    }

    pub(crate) fn earlier(&self) -> Usage {
        self.counts().earlier
    }

    pub(crate) fn record_probe(&self, usage: Usage) {
        let mut counts = self.counts();
        counts.earlier = counts.earlier.plus(usage);
    }

    /// Adds the current request's cost to the earlier ones, so that the next request does not erase it.
    pub(crate) fn carry_over_cost(&self, prompt: &Prompt) {
        let earlier = self.unfinished(prompt);
        *self.counts() = Counts { earlier, ..Counts::default() };
    }

    /// Records that the current request costs nothing, because the provider refused it or never received it.
    pub(crate) fn mark_uncharged(&self) {
        self.counts().is_charged = false;
    }

    pub(crate) fn record_text(&self, text: &str) {
        self.counts().streamed_quarter_tokens += quarter_tokens(text);
    }

    pub(crate) fn record_progress(&self, progress: Progress) {
        let mut counts = self.counts();
        counts.reported = progress.reported;
        counts.argument_bytes = progress.argument_bytes as u64;
    }

    /// The tokens of a turn that did not finish. A request that the provider refused or never received adds none.
    pub fn unfinished(&self, prompt: &Prompt) -> Usage {
        let counts = self.counts();
        if !counts.is_charged {
            return counts.earlier;
        }
        let written = (counts.streamed_quarter_tokens + counts.argument_bytes).div_ceil(4);
        with_estimates(counts.reported, prompt, written).plus(counts.earlier)
    }

    /// The tokens of a turn that finished: the provider's counts, with an estimate for each that it left out.
    pub(crate) fn finished(&self, prompt: &Prompt, turn: &Turn) -> Usage {
        let written = match turn.usage.output_tokens {
            0 => {
                // In text mode, the text that the model wrote already contains its calls.
                let text = quarter_tokens(turn.written.as_ref().unwrap_or(&turn.text));
                let calls = if turn.written.is_some() { 0 } else { quarter_tokens_of_calls(turn) };
                (self.counts().streamed_quarter_tokens.max(text) + calls).div_ceil(4)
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
            cache_write_tokens: self.cache_write_tokens.saturating_add(other.cache_write_tokens),
            reasoning_tokens: self.reasoning_tokens.saturating_add(other.reasoning_tokens),
            cost_nano_usd: None,
        }
    }
}

/// Completes the provider's counts. A missing input count is estimated from the prompt, and the output count is raised
/// to `written`, our estimate of it.
fn with_estimates(reported: Usage, prompt: &Prompt, written: u64) -> Usage {
    let mut usage = if reported.input_tokens == 0 { prompt.estimated_input() } else { reported };
    usage.output_tokens = reported.output_tokens.max(written);
    usage.estimated_tokens += usage.output_tokens - reported.output_tokens;
    usage
}

impl Part {
    /// An estimate of the tokens that a model reads for this part.
    pub fn estimated_tokens(&self) -> u64 {
        match self {
            Self::Text(text) => quarter_tokens(text).div_ceil(4),
            Self::Image { .. } => TOKENS_PER_IMAGE,
            Self::Pdf { data, .. } => (data.len() as u64 / PDF_BYTES_PER_TOKEN).clamp(TOKENS_PER_IMAGE, MAX_PDF_TOKENS),
        }
    }
}

impl Message {
    /// An estimate of the tokens that a model reads for this message.
    pub fn estimated_tokens(&self) -> u64 {
        let content = match self {
            Self::Assistant(turn) => (quarter_tokens(&turn.text) + quarter_tokens_of_calls(turn)).div_ceil(4),
            other => other.contents().into_iter().flatten().map(Part::estimated_tokens).sum(),
        };
        content + TOKENS_PER_MESSAGE
    }
}

impl Prompt<'_> {
    /// An estimate of the tokens that a model reads for this prompt.
    pub fn estimated_input(&self) -> Usage {
        let tools = (self.tools.iter()).map(|tool| {
            quarter_tokens(&tool.name) + quarter_tokens(&tool.description) + quarter_tokens(&tool.schema.to_string())
        });
        // Parameters count too, because a JSON schema for the answer becomes part of the prompt.
        let params = self.params.into_iter().flat_map(|params| params.values()).chain(self.output_schema);
        let params = params.map(|value| quarter_tokens(&value.to_string()));
        let system = self.instructions.into_iter().chain(self.text_mode.map(|mode| mode.prompt.as_str()));
        let system = system.chain(self.tool_instructions.iter().map(String::as_str)).map(quarter_tokens);

        let text: u64 = tools.chain(params).chain(system).sum();
        let tokens = text.div_ceil(4) + self.messages.iter().map(Message::estimated_tokens).sum::<u64>();
        Usage { input_tokens: tokens, estimated_tokens: tokens, ..Usage::default() }
    }
}

fn quarter_tokens_of_calls(turn: &Turn) -> u64 {
    turn.calls.iter().map(|call| quarter_tokens(&call.name) + quarter_tokens(&call.arguments)).sum()
}

/// The length of a text in quarters of a token. A token is taken to be four letters of English, two digits or
/// punctuation marks, or one character outside ASCII.
fn quarter_tokens(text: &str) -> u64 {
    let count_character = |character: char| match character {
        'a'..='z' | 'A'..='Z' | ' ' => 1,
        '\0'..='\x7f' => 2,
        _ => 4,
    };
    text.chars().map(count_character).sum()
}
