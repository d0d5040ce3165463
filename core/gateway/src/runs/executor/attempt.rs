//! Makes one request to the model, and decides what follows if it fails: a retry, another model, or the run's end.

use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::sleep;
use toolway_llm::{Cause, Delta, TokenMeter, Turn};

use super::{Executor, Exit, compact::ContextState};
use crate::{
    access::Caller,
    runs::{
        RunEvent,
        compaction::summary::SummaryRequest,
        fallback,
        journal::Entry,
        model::{self, Attempt, AttemptOutcome, FailedAttempt},
        prompt::PromptSource,
    },
};

/// Before a turn for which there was no room is asked for again. Each attempt costs tokens.
const NO_ROOM_PAUSE: Duration = Duration::from_secs(1);
/// With a fallback, a failed attempt is repeated once, and only if the wait for that is this short.
const MAX_WAIT_WITH_FALLBACK: Duration = Duration::from_secs(2);

/// What the model is asked for.
#[derive(Clone, Copy)]
pub(super) enum Task<'a> {
    Turn { may_call_tools: bool },
    Summary(&'a SummaryRequest),
}

pub(super) enum Reply {
    /// Its tokens have not been counted yet.
    Turn(Turn),
    /// It has been recorded.
    Failed(FailedAttempt),
}

impl Executor {
    pub(super) async fn attempt(&mut self, caller: &Caller, task: Task<'_>) -> Result<Reply, Exit> {
        let Self { writer, request, .. } = &*self;
        let journal = &writer.journal;
        let (source, mut repairs) = match task {
            Task::Summary(summary) => (PromptSource::of_summary(summary), Vec::new()),
            Task::Turn { may_call_tools } => {
                let mut source = PromptSource::of_turn(request, journal).for_model(caller, request, journal);
                source.may_call_tools = may_call_tools;
                source.may_shorten = self.context.may_shorten();
                (source, [&journal.repairs[..], &self.new_repairs].concat())
            }
        };

        let mut text = String::new();
        let of_text = writer.room.share().reserve();
        let on_delta = |delta: Delta| {
            if matches!(task, Task::Summary(_)) {
                return;
            }
            if let Delta::Text(piece) = delta {
                // The feed holds a copy too.
                of_text.force(2 * piece.len());
                text.push_str(piece);
            }
            writer.runs.feed.publish_delta(&writer.claim.id, delta);
        };

        let meter = TokenMeter::default();
        let has_fallback = !fallback::untried(caller, request, journal).is_empty();
        let attempt = Attempt {
            number: self.failed_attempts + 1,
            model: journal.model(request),
            source: &source,
            // A silent provider must leave the fallback some of the run's time.
            max_silence: if has_fallback { self.time_left() / 2 } else { Duration::MAX },
            meter: &meter,
            repairs: &mut repairs,
        };
        let outcome =
            self.unless_interrupted(Box::pin(model::ask(&writer.runs.metrics, caller, attempt, on_delta))).await;
        let unfinished_usage = match outcome {
            Ok(AttemptOutcome::NoRoom) | Err(_) => source.unfinished_usage(Some(&meter)),
            Ok(_) => toolway_llm::Usage::default(),
        };
        if let Task::Turn { .. } = task {
            self.new_repairs = repairs.split_off(journal.repairs.len());
        }

        match outcome {
            Ok(AttemptOutcome::Turn(turn)) => {
                self.writer.runs.outages.record_success(caller, self.model());
                self.failed_attempts = 0;
                Ok(Reply::Turn(turn))
            }
            Ok(AttemptOutcome::Failed(failure)) => {
                self.record_aborted_attempt(&failure.error.detail, failure.usage);
                Ok(Reply::Failed(failure))
            }
            Ok(AttemptOutcome::NoRoom) => {
                self.record_aborted_attempt("this node had no room for the turn", unfinished_usage);
                self.writer.room.ask_for(toolway_llm::MAX_TURN_BYTES);
                self.unless_interrupted(sleep(NO_ROOM_PAUSE).map(Ok)).await.and(Err(Exit::NoRoom))
            }
            Err(exit) => {
                self.record_interruption(&exit, text, unfinished_usage);
                Err(exit)
            }
        }
    }

    /// Waits for a retry or switches to another model, so that the next step asks again. Otherwise the run fails.
    pub(super) async fn recover(&mut self, caller: &Caller, failure: FailedAttempt) -> Result<(), Exit> {
        self.failed_attempts += 1;
        let Self { writer, request, .. } = &*self;
        if writer.journal.spent_limit(request).is_some() {
            return Err(Exit::Failed(failure.error));
        }

        let may_switch = match failure.cause {
            // A fallback with a wrong key, say, must not end a run that another of its models could finish.
            Cause::Other => self.model() != request.model,
            // The prompt is over the account's limit on tokens a minute.
            Cause::TooLong => failure.error.retryable,
            _ => failure.is_outage(),
        };
        let fallbacks = if may_switch { fallback::untried(caller, request, &writer.journal) } else { Vec::new() };
        let is_quick =
            |wait| self.failed_attempts == 1 && wait <= MAX_WAIT_WITH_FALLBACK && failure.cause != Cause::Silence;
        if let Some(wait) = failure.retry_after.filter(|wait| fallbacks.is_empty() || is_quick(*wait)) {
            return self.unless_interrupted(sleep(wait).map(Ok)).await;
        }

        if failure.is_outage() && !failure.was_cut_short {
            writer.runs.outages.record_failure(caller, self.model(), failure.is_whole_provider);
        }
        let Some(next) = writer.runs.best_of(caller, &fallbacks) else { return Err(Exit::Failed(failure.error)) };
        let (from, to) = (self.model().to_owned(), next.to_owned());
        let entry = Entry::ModelSwitched { model: to.clone(), failed: Some(from.clone()) };
        self.writer.record(entry, &RunEvent::ModelSwitched { from, to, reason: failure.error.detail.clone() });
        self.failed_attempts = 0;
        self.new_repairs.clear();
        self.context = ContextState::default();
        Ok(())
    }
}
