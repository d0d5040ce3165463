//! Asks the model for a turn, and decides whether and when to ask again.

use std::time::Duration;

use toolway_llm::{Delta, Prompt, Turn};

use super::{RunRequest, journal::Journal};
use crate::{Error, Gateway, Result, access::Caller, providers, telemetry::Operation};

const MAX_TRIES: u32 = 4;
const FIRST_BACKOFF: Duration = Duration::from_millis(500);
/// A provider that asks for a longer wait is not waited for.
const MAX_WAIT: Duration = Duration::from_secs(60);

pub(super) enum Asked {
    Turn(Turn),
    /// Why this try failed, and how long to wait before the next.
    Again(Error, Duration),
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

/// `tries` counts this one too.
pub(super) async fn ask(
    gateway: &Gateway,
    caller: &Caller,
    request: &RunRequest,
    journal: &Journal,
    may_call_tools: bool,
    tries: u32,
    on_delta: impl FnMut(Delta) + Send,
) -> Result<Asked> {
    let (provider, model) = caller.model(&request.model)?;
    let (instructions, text_mode) = (request.all_instructions(), request.text_mode());
    let mut prompt = Prompt::new(model, &journal.messages);
    (prompt.instructions, prompt.text_mode) = (instructions.as_deref(), text_mode.as_ref());
    prompt.tools = journal.tools.as_ref().map_or(&[], |toolbox| &toolbox.specs);
    (prompt.may_call_tools, prompt.params) = (may_call_tools, Some(&request.params));
    let operation = Operation::turn(&gateway.metrics, caller.trace.as_ref(), provider, model);
    let headers = operation.headers();
    prompt.headers = Some(&headers);
    let cause = match provider.client(caller)?.turn(&prompt, on_delta).await {
        Ok(turn) => {
            operation.end_turn(&gateway.metrics, &turn);
            return Ok(Asked::Turn(turn));
        }
        Err(cause) => cause,
    };
    let error = providers::failure(&request.model, &cause);
    operation.fail(&error);
    // Jitter keeps the runs that failed together from coming back together.
    let wait = cause.retry_after().unwrap_or((FIRST_BACKOFF * (1 << tries)).mul_f64(rand::random_range(0.375..0.5)));
    if cause.is_retryable() && tries < MAX_TRIES && wait <= MAX_WAIT {
        Ok(Asked::Again(error, wait))
    } else {
        Err(error)
    }
}
