//! Asks the model for a turn, and decides whether and when to ask again.

use std::time::Duration;

use toolway_llm::{Delta, Meter, Prompt, Repair, Stop, TextMode, Turn, Usage};

use super::{RunRequest, journal::Journal};
use crate::{Code, Error, Gateway, Result, access::Caller, providers, telemetry::Operation};

const MAX_TRIES: u32 = 4;
/// Each empty turn costs a whole prompt, and a model that gives two is likely to give more.
const MAX_TRIES_IF_EMPTY: u32 = 2;
const FIRST_BACKOFF: Duration = Duration::from_millis(500);
/// A provider that asks for a longer wait is not waited for.
const MAX_WAIT: Duration = Duration::from_secs(60);

pub(super) enum Asked {
    Turn(Turn),
    Failed {
        error: Error,
        usage: Usage,
        /// How long to wait before the next try, if there is to be one.
        wait: Option<Duration>,
    },
}

/// One try at a turn.
pub(super) struct Attempt<'a> {
    /// From 1.
    pub(super) number: u32,
    pub(super) may_call_tools: bool,
    pub(super) meter: &'a Meter,
    /// The journal's repairs, to which this try adds those that it needs.
    pub(super) repairs: &'a mut Vec<Repair>,
}

/// Dropping tools in silence would leave a model unable to do what its caller expects.
pub(super) fn check_tool_count(caller: &Caller, request: &RunRequest, tools: usize) -> Result<()> {
    let max = caller.model(&request.model)?.0.max_tools();
    if tools <= max || request.text_mode().is_some() {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "the run has {tools} tools, and its provider's `max_tools` is {max}; set `tool_search`, or narrow them with \
         `servers` or `allowed_tools`"
    )))
}

fn prompt<'a>(
    model: &'a str,
    request: &'a RunRequest,
    journal: &'a Journal,
    instructions: Option<&'a str>,
    text_mode: Option<&'a TextMode>,
) -> Prompt<'a> {
    let mut prompt = Prompt::new(model, &journal.messages);
    (prompt.instructions, prompt.text_mode, prompt.params) = (instructions, text_mode, Some(&request.params));
    prompt.tools = journal.tools.as_ref().map_or(&[], |toolbox| &toolbox.specs);
    prompt.tool_instructions = journal.tools.as_ref().map_or(&[], |toolbox| &toolbox.instructions);
    prompt
}

/// The tokens of a try that was cut short. Without a `meter`, as when the worker that asked has died, the provider is
/// taken to have read the prompt.
pub(super) fn unfinished_usage(request: &RunRequest, journal: &Journal, meter: Option<&Meter>) -> Usage {
    let (instructions, text_mode) = (request.all_instructions(), request.text_mode());
    let prompt = prompt(&request.model, request, journal, instructions.as_deref(), text_mode.as_ref());
    meter.map_or_else(|| prompt.estimated_input(), |meter| meter.unfinished(&prompt))
}

pub(super) async fn ask(
    gateway: &Gateway,
    caller: &Caller,
    request: &RunRequest,
    journal: &Journal,
    attempt: Attempt<'_>,
    on_delta: impl FnMut(Delta) + Send,
) -> Result<Asked> {
    let (provider, model) = caller.model(&request.model)?;
    let (instructions, text_mode) = (request.all_instructions(), request.text_mode());
    let mut prompt = prompt(model, request, journal, instructions.as_deref(), text_mode.as_ref());
    (prompt.may_call_tools, prompt.meter) = (attempt.may_call_tools, Some(attempt.meter));
    let operation = Operation::turn(&gateway.metrics, caller.trace.as_ref(), provider, model);
    let headers = operation.headers();
    prompt.headers = Some(&headers);
    let cause = match provider.client(caller)?.turn(&prompt, attempt.repairs, on_delta).await {
        Ok(turn) => {
            operation.end_turn(&gateway.metrics, &turn);
            let is_empty = turn.stop == Stop::Finished && turn.is_empty();
            // After the last round the run's `stop_reason` says that there may be no answer.
            if !is_empty || !attempt.may_call_tools {
                return Ok(Asked::Turn(turn));
            }
            let error = Error::new(Code::UpstreamError, format!("`{}`: the model's turn was empty", request.model));
            let wait = (attempt.number < MAX_TRIES_IF_EMPTY).then_some(Duration::ZERO);
            return Ok(Asked::Failed { error: error.with(|it| it.retryable = true), usage: turn.usage, wait });
        }
        Err(cause) => cause,
    };
    let error = providers::failure(&request.model, &cause);
    operation.fail(&error);
    // Jitter keeps the runs that failed together from coming back together.
    let backoff = (FIRST_BACKOFF * (1 << attempt.number)).mul_f64(rand::random_range(0.375..0.5));
    let wait = cause.retry_after().unwrap_or(backoff);
    let may_retry = cause.is_retryable() && attempt.number < MAX_TRIES && wait <= MAX_WAIT;
    Ok(Asked::Failed { error, usage: attempt.meter.unfinished(&prompt), wait: may_retry.then_some(wait) })
}
