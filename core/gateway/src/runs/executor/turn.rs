//! Asks the model for a turn, and records the turn or the attempt that failed to get one.

use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::sleep;
use toolway_llm::{Delta, TokenMeter, Turn};

use super::{Executor, Exit};
use crate::{
    base::Error,
    records::usage::Usage,
    runs::{
        RunEvent,
        journal::Entry,
        model::{self, Attempt, AttemptOutcome},
    },
};

const WORKER_STOPPED: &str = "the worker that was asking the model has stopped";
/// Before a turn for which there was no room is asked for again. Each attempt costs tokens.
const NO_ROOM_PAUSE: Duration = Duration::from_secs(1);

impl Executor {
    /// Makes one attempt. After a failure that is worth retrying, the round stays open and the next step asks again.
    pub(super) async fn ask_model(&mut self, may_call_tools: bool) -> Result<(), Exit> {
        let Self { writer, request, .. } = &*self;
        let runs = &writer.runs;
        let meter = TokenMeter::default();
        let mut repairs = [&writer.journal.repairs[..], &self.new_repairs].concat();
        let mut text = String::new();
        let of_text = writer.room.share().reserve();
        let on_delta = |delta: Delta| {
            if let Delta::Text(piece) = delta {
                // The feed holds a copy too.
                of_text.force(2 * piece.len());
                text.push_str(piece);
            }
            runs.feed.publish_delta(&writer.claim.id, delta);
        };

        let ask = async {
            let caller = self.current_caller().await?;
            runs.lifecycle.retry_during_outage(|| runs.limiter.ensure_tokens_for_turn(&caller)).await?;
            let attempt =
                Attempt { number: self.failed_attempts + 1, may_call_tools, meter: &meter, repairs: &mut repairs };
            model::ask(&runs.metrics, &caller, request, &writer.journal, attempt, on_delta).await
        };
        let outcome = self.unless_interrupted(Box::pin(ask)).await;
        self.new_repairs = repairs.split_off(self.writer.journal.repairs.len());

        let result = match outcome {
            Ok(AttemptOutcome::Turn(turn)) => {
                self.record_turn(turn);
                Ok(())
            }
            Ok(AttemptOutcome::Failed { error, usage, retry_after }) => {
                self.record_aborted_attempt(&error.detail, usage);
                self.failed_attempts += 1;
                self.wait_to_retry(error, retry_after).await
            }
            Ok(AttemptOutcome::NoRoom { usage }) => {
                self.record_aborted_attempt("this node had no room for the turn", usage);
                self.writer.room.ask_for(toolway_llm::MAX_TURN_BYTES);
                self.unless_interrupted(sleep(NO_ROOM_PAUSE).map(Ok)).await.and(Err(Exit::NoRoom))
            }
            Err(exit) => {
                self.record_interruption(&exit, text, &meter);
                Err(exit)
            }
        };
        match result {
            // The text of an earlier turn, such as "Let me look that up", must not pass for the answer.
            Err(Exit::TimedOut) if self.writer.journal.is_round_open => Err(Exit::Failed(self.timeout_error())),
            other => other,
        }
    }

    /// Fails the run with `error` if there is to be no retry.
    async fn wait_to_retry(&self, error: Error, retry_after: Option<Duration>) -> Result<(), Exit> {
        match retry_after {
            Some(wait) if !self.writer.journal.is_out_of_tokens(&self.request) => {
                self.unless_interrupted(sleep(wait).map(Ok)).await
            }
            _ => Err(Exit::Failed(error)),
        }
    }

    /// Records an attempt that `exit` has cut short, after the model had written `text`.
    fn record_interruption(&mut self, exit: &Exit, text: String, meter: &TokenMeter) {
        let usage = model::unfinished_usage(&self.request, &self.writer.journal, Some(meter));
        match exit {
            // What the model has written when the time is up becomes the answer.
            Exit::TimedOut if !text.trim().is_empty() => {
                let mut turn = Turn::saying(text);
                turn.usage = usage;
                self.record_turn(turn);
            }
            Exit::Requeue => self.record_requeue(usage),
            _ => self.record_aborted_attempt("the run ended before the turn did", usage),
        }
    }

    fn record_turn(&mut self, turn: Turn) {
        let round = self.writer.journal.summary.rounds;
        for repair in self.new_repairs.drain(..) {
            let event = RunEvent::RequestRepaired { round, repair: repair.to_string(), reason: repair.reason.clone() };
            self.writer.record(Entry::Repaired(repair), &event);
        }

        let mut usage = Usage::default();
        usage.add(turn.usage);
        let event = RunEvent::MessageCompleted { round, text: turn.text.clone(), usage };
        self.writer.count_tokens(&self.request.model, turn.usage);
        self.writer.record(Entry::TurnCompleted(turn), &event);
        self.failed_attempts = 0;
    }

    /// For a run that has just been claimed: discards the turn that its last worker was asking for when it died. A
    /// worker that stopped gracefully has already discarded its turn.
    pub(in crate::runs) fn discard_interrupted_turn(&mut self) {
        if self.writer.journal.is_round_open && !self.is_requeue_recorded() {
            let usage = model::unfinished_usage(&self.request, &self.writer.journal, None);
            self.record_aborted_attempt(WORKER_STOPPED, usage);
        }
    }

    /// Whether the latest entry is from [`Executor::record_requeue`], and no worker has died with the run since.
    pub(super) fn is_requeue_recorded(&self) -> bool {
        self.writer.journal.requeued_at_recoveries == Some(self.writer.claim.attempts)
    }

    /// Tells the next worker that the open round's tokens have been counted, even if there are none.
    pub(super) fn record_requeue(&mut self, usage: toolway_llm::Usage) {
        self.discard_turn(WORKER_STOPPED, usage, Some(self.writer.claim.attempts));
    }

    /// An attempt that used no tokens, because the provider never began it, leaves no entry.
    fn record_aborted_attempt(&mut self, reason: &str, usage: toolway_llm::Usage) {
        if usage != toolway_llm::Usage::default() {
            self.discard_turn(reason, usage, None);
        }
    }

    /// Counts the tokens of the open round's attempt, and tells clients to drop its text.
    fn discard_turn(&mut self, reason: &str, usage: toolway_llm::Usage, requeued_at_recoveries: Option<i32>) {
        if !self.writer.journal.is_round_open {
            return;
        }
        let event = RunEvent::MessageDiscarded { round: self.writer.journal.summary.rounds, reason: reason.to_owned() };
        self.writer.count_tokens(&self.request.model, usage);
        self.writer.record(Entry::AttemptAborted { usage, requeued_at_recoveries }, &event);
    }
}
