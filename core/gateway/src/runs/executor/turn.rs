//! Gets a turn from the model, and records the turn or the attempt that failed to get one.

use toolway_llm::{Cause, Turn, Usage};

use super::{
    Executor, Exit,
    attempt::{Reply, Task},
    compact::ContextState,
};
use crate::{
    access::Caller,
    base::{Code, Error, Result},
    runs::{RunEvent, StopReason, fallback, journal::Entry, output, prompt::PromptSource},
};

const WORKER_STOPPED: &str = "the worker that was asking the model has stopped";
/// How often the model may mend an answer that does not fit `output_schema`.
const MAX_REJECTED_OUTPUTS: u32 = 2;

impl Executor {
    /// Makes one attempt, or one compaction. Unless that gives a turn, the round stays open and the next step asks again.
    pub(super) async fn ask_model(&mut self, may_call_tools: bool) -> Result<(), Exit> {
        match self.compact_or_ask(may_call_tools).await {
            // The text of an earlier turn, such as "Let me look that up", must not pass for the answer.
            Err(Exit::TimedOut) if self.writer.journal.is_round_open => Err(Exit::Failed(self.timeout_error())),
            other => other,
        }
    }

    async fn compact_or_ask(&mut self, may_call_tools: bool) -> Result<(), Exit> {
        let caller = self.unless_interrupted(Box::pin(self.caller_within_budget())).await?;
        self.payer = Some(caller.clone());
        if let Some(plan) = self.plan_compaction(&caller) {
            return self.compact(&caller, plan).await;
        }

        match self.attempt(&caller, Task::Turn { may_call_tools }).await? {
            Reply::Turn(turn) => match self.refused_client_function() {
                Some(error) => {
                    self.record_aborted_attempt(&error.detail, turn.usage);
                    return Err(Exit::Failed(error));
                }
                None => self.record_turn(turn, false),
            },
            Reply::Failed(failure)
                if failure.cause == Cause::TooLong && self.request.compacts() && !self.context.may_shorten() =>
            {
                self.context = ContextState::TooLong;
            }
            Reply::Failed(failure) => return self.recover(&caller, failure).await,
        }
        Ok(())
    }

    /// An OpenAI client does not read `tool_errors`, so its own function is not left out without an error.
    fn refused_client_function(&self) -> Option<Error> {
        let functions = if self.request.origin.is_openai() { self.request.functions() } else { &[] };
        self.new_repairs.iter().find_map(|repair| {
            let name = repair.left_out_tool().filter(|name| functions.iter().any(|function| function.name == *name))?;
            Some(Error::invalid(format!("the provider refuses the function `{name}`: {}", repair.reason)))
        })
    }

    /// The run's caller, if it may have the current model write one more turn.
    async fn caller_within_budget(&self) -> Result<Caller> {
        let runs = &self.writer.runs;
        let caller = self.current_caller().await?;
        fallback::ensure_usable(&caller, &self.request, self.model())?;
        runs.lifecycle.retry_during_outage(|| runs.limiter.ensure_budget_for_turn(&caller)).await?;
        Ok(caller)
    }

    /// Finishes with `reason` if the answer fits `output_schema`. Otherwise the model is asked to mend it.
    pub(super) async fn check_output(&mut self, reason: StopReason) -> Result<(), Exit> {
        let journal = &mut self.writer.journal;
        let Some((schema, turn)) = self.request.output_schema().zip(journal.unanswered_turn()) else {
            return Err(Exit::Completed(reason));
        };
        match output::check(schema, turn.answer()).await {
            Ok(json) => {
                journal.summary.output_text = json.to_string();
                journal.summary.has_output = true;
                Err(Exit::Completed(reason))
            }
            Err(error) if error.code == Code::InvalidOutput && journal.rejected_outputs < MAX_REJECTED_OUTPUTS => {
                let event = RunEvent::OutputRejected { round: journal.summary.rounds, reason: error.detail.clone() };
                self.writer.record(Entry::OutputRejected { feedback: output::feedback(&error) }, &event);
                Ok(())
            }
            Err(error) => Err(Exit::Failed(error)),
        }
    }

    /// Records an attempt that `exit` has cut short, after the model had written `text`.
    pub(super) fn record_interruption(&mut self, exit: &Exit, text: String, usage: Usage) {
        match exit {
            // The user has read this text, so it stays in the conversation.
            Exit::TimedOut | Exit::Cancelled if !text.trim().is_empty() => {
                let mut turn = Turn::saying(text);
                turn.usage = usage;
                self.record_turn(turn, true);
            }
            Exit::Requeue => self.record_requeue(usage),
            _ => self.record_aborted_attempt("the run ended before the turn did", usage),
        }
    }

    fn record_turn(&mut self, mut turn: Turn, interrupted: bool) {
        let round = self.writer.journal.summary.rounds;
        for repair in self.new_repairs.drain(..) {
            let event = RunEvent::RequestRepaired { round, repair: repair.to_string(), reason: repair.reason.clone() };
            self.writer.record(Entry::Repaired(repair), &event);
        }

        turn.usage = self.count_tokens(turn.usage);
        let event =
            RunEvent::MessageCompleted { round, text: turn.text.clone(), usage: turn.usage.into(), interrupted };
        self.writer.record(Entry::TurnCompleted(turn), &event);
        self.context = ContextState::default();
        self.refused_summaries = 0;
    }

    /// Adds the current model's tokens to the tenant's usage, and returns them with their cost, for the journal.
    pub(super) fn count_tokens(&mut self, mut usage: Usage) -> Usage {
        if usage == Usage::default() {
            return usage;
        }
        let model = self.model().to_owned();
        let price = self.payer.as_ref().and_then(|payer| {
            let (provider, name) = payer.model(&model).ok()?;
            provider.facts_of(name).price
        });
        usage.cost_nano_usd = price.map(|price| price.cost_of(&usage).nanos());
        self.writer.count_tokens(model, usage, self.payer.as_ref());
        usage
    }

    /// For a run that has just been claimed: discards the turn that its last worker was asking for when it died. A
    /// worker that stopped gracefully has already discarded its turn.
    pub(in crate::runs) async fn discard_interrupted_turn(&mut self) {
        if self.writer.journal.is_round_open && !self.is_requeue_recorded() {
            self.payer = self.current_caller().await.ok();
            let usage = PromptSource::of_turn(&self.request, &self.writer.journal).unfinished_usage(None);
            self.record_aborted_attempt(WORKER_STOPPED, usage);
        }
    }

    /// Whether the latest entry is from [`Executor::record_requeue`], and no worker has died with the run since.
    pub(super) fn is_requeue_recorded(&self) -> bool {
        self.writer.journal.requeued_at_recoveries == Some(self.writer.claim.attempts)
    }

    /// Tells the next worker that the open round's tokens have been counted, even if there are none.
    pub(super) fn record_requeue(&mut self, usage: Usage) {
        self.discard_turn(WORKER_STOPPED, usage, Some(self.writer.claim.attempts));
    }

    /// An attempt that used no tokens, because the provider never began it, leaves no entry.
    pub(super) fn record_aborted_attempt(&mut self, reason: &str, usage: Usage) {
        if usage != Usage::default() {
            self.discard_turn(reason, usage, None);
        }
    }

    /// Counts the tokens of the open round's attempt, and tells clients to drop its text.
    fn discard_turn(&mut self, reason: &str, usage: Usage, requeued_at_recoveries: Option<i32>) {
        if !self.writer.journal.is_round_open {
            return;
        }
        let event = RunEvent::MessageDiscarded { round: self.writer.journal.summary.rounds, reason: reason.to_owned() };
        let usage = self.count_tokens(usage);
        self.writer.record(Entry::AttemptAborted { usage, requeued_at_recoveries }, &event);
    }
}
