//! Sends one request to the model's provider, and decides whether and when a failed one is retried.

use std::time::Duration;

use toolway_egress::Backoff;
use toolway_llm::{Delta, Prompt, Repair, Stop, TextMode, TokenMeter, Turn, Usage};

use super::{RunRequest, journal::Journal};
use crate::{
    access::Caller,
    base::{Code, Error, Result},
    providers,
    telemetry::{Metrics, Operation},
};

const MAX_ATTEMPTS: u32 = 4;
/// Each empty turn costs a whole prompt, and a model that gives two is likely to give more.
const MAX_ATTEMPTS_IF_EMPTY: u32 = 2;
/// If a provider asks for a longer wait than this, the run fails instead.
const MAX_WAIT: Duration = Duration::from_secs(60);
/// The first wait is 375 to 500 ms. The jitter keeps runs that failed together from retrying together.
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(375), MAX_WAIT).with_jitter(1.0 / 3.0);

/// One attempt to get a turn.
pub(super) struct Attempt<'a> {
    /// The first attempt at a turn has the number 1.
    pub(super) number: u32,
    pub(super) may_call_tools: bool,
    /// Counts the tokens while they arrive, so that an attempt which is cut short can be accounted for.
    pub(super) meter: &'a TokenMeter,
    /// The repairs that are known so far. The attempt adds any more that the provider needs.
    pub(super) repairs: &'a mut Vec<Repair>,
}

pub(super) enum AttemptOutcome {
    Turn(Turn),
    /// The node's memory had no room for the provider's response. That is no failure of the provider.
    NoRoom {
        usage: Usage,
    },
    Failed {
        error: Error,
        usage: Usage,
        /// How long to wait before the next attempt. `None` means that there is to be none.
        retry_after: Option<Duration>,
    },
}

/// Refuses a run with more tools than its provider takes. Dropping some in silence would leave the model unable to do
/// what its caller expects.
pub(super) fn check_tool_count(caller: &Caller, request: &RunRequest, tools: usize) -> Result<()> {
    let (provider, _) = caller.model(&request.model)?;
    let max = provider.max_tools();
    if tools <= max || request.text_mode().is_some() {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "the run has {tools} tools, and its provider's `max_tools` is {max}; set `tool_search`, or narrow them with \
         `servers` or `allowed_tools`"
    )))
}

/// The parts of a [`Prompt`] that are computed from the request, and that the prompt borrows.
struct PromptSource<'a> {
    request: &'a RunRequest,
    journal: &'a Journal,
    instructions: Option<String>,
    text_mode: Option<TextMode>,
}

impl<'a> PromptSource<'a> {
    fn new(request: &'a RunRequest, journal: &'a Journal) -> Self {
        Self { request, journal, instructions: request.all_instructions(), text_mode: request.text_mode() }
    }

    fn prompt(&'a self, model: &'a str) -> Prompt<'a> {
        let mut prompt = Prompt::new(model, &self.journal.messages);
        prompt.instructions = self.instructions.as_deref();
        prompt.text_mode = self.text_mode.as_ref();
        prompt.params = Some(&self.request.params);
        if let Some(toolbox) = &self.journal.tools {
            prompt.tools = &toolbox.specs;
            prompt.tool_instructions = &toolbox.instructions;
        }
        prompt
    }
}

/// The tokens of an attempt that was cut short. There is no `meter` if the worker that made the attempt has died. The
/// provider is then assumed to have read the prompt.
pub(super) fn unfinished_usage(request: &RunRequest, journal: &Journal, meter: Option<&TokenMeter>) -> Usage {
    let source = PromptSource::new(request, journal);
    let prompt = source.prompt(&request.model);
    match meter {
        Some(meter) => meter.unfinished(&prompt),
        None => prompt.estimated_input(),
    }
}

/// An `Err` means that no request could be made, for example because the caller may no longer use the model.
pub(super) async fn ask(
    metrics: &Metrics,
    caller: &Caller,
    request: &RunRequest,
    journal: &Journal,
    attempt: Attempt<'_>,
    on_delta: impl FnMut(Delta) + Send,
) -> Result<AttemptOutcome> {
    let (provider, model) = caller.model(&request.model)?;
    let operation =
        Operation::turn(metrics, caller.trace.as_ref(), provider.vendor(), provider.base_url.as_deref(), model);
    let headers = operation.headers();

    let source = PromptSource::new(request, journal);
    let mut prompt = source.prompt(model);
    prompt.may_call_tools = attempt.may_call_tools;
    prompt.meter = Some(attempt.meter);
    prompt.headers = Some(&headers);

    let owner = if caller.uses_shared_provider(&request.model) { "operator" } else { "tenant" };
    let count = |outcome| metrics.provider_attempts.with_label_values(&[owner, outcome]).inc();
    let http = caller.tenant.http.within(caller.memory());
    match provider.client(&http)?.turn(&prompt, attempt.repairs, on_delta).await {
        Ok(turn) => {
            count("answered");
            operation.end_turn(metrics, &turn);
            Ok(reject_if_empty(turn, &request.model, &attempt))
        }
        Err(cause) if matches!(cause.network(), Some(toolway_egress::Error::OverBudget(_))) => {
            operation.fail(&Error::new(Code::Overloaded, cause.to_string()));
            Ok(AttemptOutcome::NoRoom { usage: attempt.meter.unfinished(&prompt) })
        }
        Err(cause) => {
            count(if cause.is_retryable() { "unavailable" } else { "refused" });
            let error = providers::failure(&request.model, &cause);
            operation.fail(&error);

            let wait = cause.retry_after().unwrap_or_else(|| BACKOFF.delay(attempt.number - 1));
            let may_retry = cause.is_retryable() && attempt.number < MAX_ATTEMPTS && wait <= MAX_WAIT;
            let usage = attempt.meter.unfinished(&prompt);
            Ok(AttemptOutcome::Failed { error, usage, retry_after: may_retry.then_some(wait) })
        }
    }
}

/// An empty turn is accepted only after the last round, where `stop_reason` already says that there may be no answer.
fn reject_if_empty(turn: Turn, model: &str, attempt: &Attempt) -> AttemptOutcome {
    let is_empty = turn.stop == Stop::Finished && turn.is_empty();
    if !is_empty || !attempt.may_call_tools {
        return AttemptOutcome::Turn(turn);
    }
    AttemptOutcome::Failed {
        error: Error::new(Code::UpstreamError, format!("`{model}`: the model's turn was empty")).with_retryable(true),
        usage: turn.usage,
        retry_after: (attempt.number < MAX_ATTEMPTS_IF_EMPTY).then_some(Duration::ZERO),
    }
}
