//! Asks the model for a turn, and decides whether and when to ask again.

use std::time::Duration;

use toolway_llm::{Delta, Prompt, Turn};

use super::{RunRequest, journal::Journal};
use crate::{Code, Error, Result, access::Caller};

const MAX_TRIES: u32 = 4;
const FIRST_BACKOFF: Duration = Duration::from_millis(500);
/// A provider that asks for a longer wait is not waited for.
const MAX_WAIT: Duration = Duration::from_secs(60);

pub(super) enum Asked {
    Turn(Turn),
    /// Why this try failed, and how long to wait before the next.
    Again(Error, Duration),
}

/// `tries` counts this one too.
pub(super) async fn ask(
    caller: &Caller,
    request: &RunRequest,
    journal: &Journal,
    may_call_tools: bool,
    tries: u32,
    on_delta: impl FnMut(Delta) + Send,
) -> Result<Asked> {
    let (provider, model) = caller.model(&request.model)?;
    let instructions = request.all_instructions();
    let mut prompt = Prompt::new(model, &journal.messages);
    prompt.instructions = instructions.as_deref();
    prompt.tools = journal.tools.as_ref().map_or(&[], |toolbox| &toolbox.specs);
    (prompt.may_call_tools, prompt.params) = (may_call_tools, Some(&request.params));
    let cause = match provider.turn(&prompt, on_delta).await {
        Ok(turn) => return Ok(Asked::Turn(turn)),
        Err(cause) => cause,
    };
    let code = match cause.network() {
        Some(toolway_egress::Error::Denied(_)) => Code::EgressDenied,
        Some(_) => Code::UpstreamUnavailable,
        None => Code::UpstreamError,
    };
    let error = Error::new(code, format!("model `{}`: {cause}", request.model));
    // Jitter keeps the runs that failed together from coming back together.
    let wait = cause.retry_after().unwrap_or((FIRST_BACKOFF * (1 << tries)).mul_f64(rand::random_range(0.375..0.5)));
    if cause.is_retryable() && tries < MAX_TRIES && wait <= MAX_WAIT {
        Ok(Asked::Again(error, wait))
    } else {
        Err(error)
    }
}
