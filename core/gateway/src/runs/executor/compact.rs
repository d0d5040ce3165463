//! Compacts the conversation before a turn, if it is near the model's context or the provider has refused its length.

use toolway_llm::{Cause, Stop, Usage};

use super::{
    Executor, Exit,
    attempt::{Reply, Task},
};
use crate::{
    access::Caller,
    runs::{
        RunEvent,
        compaction::{self, Compaction, Plan, Pressure, summary::SummaryRequest},
        journal::Entry,
        prompt::PromptSource,
    },
};

/// What the provider has said about the length of the current turn's prompt. After a crash it says so again.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum ContextState {
    #[default]
    Unrefused,
    TooLong,
    /// Compaction can do no more, so the provider's repairs may shorten whatever is left.
    Exhausted,
}

impl ContextState {
    pub(super) fn may_shorten(self) -> bool {
        self == Self::Exhausted
    }
}

impl Executor {
    pub(super) fn plan_compaction(&mut self, caller: &Caller) -> Option<Plan> {
        let journal = &self.writer.journal;
        let pressure = match self.context {
            _ if !self.request.compacts() => return None,
            ContextState::Exhausted => return None,
            ContextState::TooLong => Pressure::Refused,
            ContextState::Unrefused => {
                let (provider, model) = caller.model(self.model()).ok()?;
                let context_tokens = u64::from(provider.facts_of(model).context_tokens?);
                Pressure::Room(
                    context_tokens.checked_sub(PromptSource::of_turn(&self.request, journal).fixed_tokens())?,
                )
            }
        };

        let plan = compaction::plan(&journal.messages, pressure);
        if plan.is_none() && self.context == ContextState::TooLong {
            self.context = ContextState::Exhausted;
        }
        plan
    }

    /// Records one compaction, or one failed attempt at a summary.
    pub(super) async fn compact(&mut self, caller: &Caller, plan: Plan) -> Result<(), Exit> {
        let summary = match plan {
            Plan::Apply(compaction) => {
                self.record_compaction(compaction, Usage::default());
                return Ok(());
            }
            Plan::Summarize { before, budget } => {
                SummaryRequest::new(&self.writer.journal.messages, before, budget, self.refused_summaries)
            }
        };
        if !summary.is_worth_asking {
            self.record_compaction(summary.into_compaction(None), Usage::default());
            return Ok(());
        }

        match self.attempt(caller, Task::Summary(&summary)).await? {
            Reply::Turn(turn) => {
                let text = Some(turn.answer()).filter(|text| !text.is_empty() && turn.stop != Stop::Refused);
                self.record_compaction(summary.into_compaction(text), turn.usage);
            }
            Reply::Failed(failure) if failure.cause == Cause::TooLong => self.refused_summaries += 1,
            // The conversation must not end because a filter objects to something old in it.
            Reply::Failed(failure) if failure.cause == Cause::Content => {
                self.record_compaction(summary.into_compaction(None), Usage::default());
            }
            Reply::Failed(failure) => return self.recover(caller, failure).await,
        }
        Ok(())
    }

    fn record_compaction(&mut self, compaction: Compaction, usage: Usage) {
        let journal = &self.writer.journal;
        let mut compacted = journal.messages.clone();
        compaction.apply(&mut compacted);
        let event = RunEvent::ContextCompacted {
            round: journal.summary.rounds,
            method: compaction.method(),
            tokens_before: compaction::tokens_of(&journal.messages),
            tokens_after: compaction::tokens_of(&compacted),
        };

        let usage = self.count_tokens(usage);
        self.writer.record(Entry::Compacted { compaction, usage }, &event);
        self.new_repairs.retain(|repair| !repair.refers_to_transcript());
        self.context = ContextState::Unrefused;
    }
}
