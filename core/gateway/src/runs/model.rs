//! Sends one request to the model's provider, and decides whether and when a failed one is retried.

use std::time::Duration;

use toolway_egress::Backoff;
use toolway_llm::{Cause, Delta, Repair, Stop, TokenMeter, Turn, Usage};

use super::prompt::PromptSource;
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
/// A provider that is silent for this long counts as down, even if its own timeout is longer.
const LONG_SILENCE: Duration = Duration::from_secs(240);
/// The first wait is 375 to 500 ms. The jitter keeps runs that failed together from retrying together.
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(375), MAX_WAIT).with_jitter(1.0 / 3.0);

/// One attempt to get a turn.
pub(super) struct Attempt<'a> {
    /// The first attempt at a turn has the number 1.
    pub(super) number: u32,
    pub(super) model: &'a str,
    pub(super) source: &'a PromptSource<'a>,
    /// How long the provider may be silent, if that is less than its own timeout.
    pub(super) max_silence: Duration,
    /// Counts the tokens while they arrive, so that an attempt which is cut short can be accounted for.
    pub(super) meter: &'a TokenMeter,
    /// The repairs that are known so far. The attempt adds any more that the provider needs.
    pub(super) repairs: &'a mut Vec<Repair>,
}

pub(super) enum AttemptOutcome {
    Turn(Turn),
    /// The node's memory had no room for the provider's response. That is no failure of the provider.
    NoRoom,
    Failed(FailedAttempt),
}

pub(super) struct FailedAttempt {
    pub(super) error: Error,
    pub(super) cause: Cause,
    pub(super) usage: Usage,
    /// Whether the attempt was given up early, only because its run was short of time.
    pub(super) was_cut_short: bool,
    /// Whether the provider's other models would fail too.
    pub(super) is_whole_provider: bool,
    /// How long to wait before the next attempt. `None` means that there is to be none.
    pub(super) retry_after: Option<Duration>,
}

impl FailedAttempt {
    /// Whether the provider is down, silent, overloaded or out of quota.
    pub(super) fn is_outage(&self) -> bool {
        matches!(self.cause, Cause::Outage | Cause::Silence | Cause::Quota)
    }
}

/// An `Err` means that no request could be made, for example because the caller may no longer use the model.
pub(super) async fn ask(
    metrics: &Metrics,
    caller: &Caller,
    attempt: Attempt<'_>,
    on_delta: impl FnMut(Delta) + Send,
) -> Result<AttemptOutcome> {
    let (provider, model) = caller.model(attempt.model)?;
    let operation =
        Operation::turn(metrics, caller.trace.as_ref(), provider.vendor(), provider.base_url.as_deref(), model);
    let headers = operation.headers();

    let mut prompt = attempt.source.prompt(model);
    prompt.meter = Some(attempt.meter);
    prompt.headers = Some(&headers);

    let owner = if caller.uses_shared_provider(attempt.model) { "operator" } else { "tenant" };
    let count = |outcome| metrics.provider_attempts.with_label_values(&[owner, outcome]).inc();
    let client = provider.client(&caller.tenant.http.within(caller.memory()))?;
    let client = client.with_timeout_of_at_most(attempt.max_silence).with_secret_prompt(caller.has_allowed_agents());
    match client.turn(&prompt, attempt.repairs, on_delta).await {
        Ok(turn) => {
            count("answered");
            operation.end_turn(metrics, &turn);
            Ok(reject_if_empty(turn, &attempt))
        }
        Err(cause) if matches!(cause.network(), Some(toolway_egress::Error::OverBudget(_))) => {
            operation.fail(&Error::new(Code::Overloaded, cause.to_string()));
            Ok(AttemptOutcome::NoRoom)
        }
        Err(cause) => {
            count(if cause.is_retryable() { "unavailable" } else { "refused" });
            let error = providers::failure(attempt.model, &cause);
            operation.fail(&error);

            let timeout = provider.timeout_seconds.map_or(Duration::MAX, |seconds| Duration::from_secs(seconds.into()));
            let was_cut_short = cause.cause() == Cause::Silence && attempt.max_silence < timeout.min(LONG_SILENCE);
            let wait = cause.retry_after().unwrap_or_else(|| BACKOFF.delay(attempt.number - 1));
            let may_retry = cause.is_retryable() && attempt.number < MAX_ATTEMPTS && wait <= MAX_WAIT;
            Ok(AttemptOutcome::Failed(FailedAttempt {
                error,
                cause: cause.cause(),
                usage: attempt.meter.unfinished(&prompt),
                was_cut_short,
                is_whole_provider: cause.network().is_some_and(|error| !error.dispatched()),
                retry_after: may_retry.then_some(wait),
            }))
        }
    }
}

/// An empty turn is accepted only where the model may call no tools. There, `stop_reason` already says that there may be
/// no answer, or the answer is checked anyway.
fn reject_if_empty(turn: Turn, attempt: &Attempt) -> AttemptOutcome {
    let is_empty = turn.stop == Stop::Finished && turn.is_empty();
    if !is_empty || !attempt.source.may_call_tools {
        return AttemptOutcome::Turn(turn);
    }
    let detail = format!("`{}`: the model's turn was empty", attempt.model);
    AttemptOutcome::Failed(FailedAttempt {
        error: Error::new(Code::UpstreamError, detail).with_retryable(true),
        cause: Cause::Other,
        usage: turn.usage,
        was_cut_short: false,
        is_whole_provider: false,
        retry_after: (attempt.number < MAX_ATTEMPTS_IF_EMPTY).then_some(Duration::ZERO),
    })
}
