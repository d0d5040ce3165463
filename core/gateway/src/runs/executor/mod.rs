//! Takes a run's steps, for as long as this node holds the run's lease.
//!
//! The journal says which step is next. `start` lists the tools, `turn` gets a turn from the model, and
//! `tool_calls` starts the model's calls and waits for them. A turn may take several `attempt`s, and a `compact`ion.

mod attempt;
mod compact;
mod start;
mod tool_calls;
mod turn;

use std::time::Duration;

use opentelemetry::{KeyValue, trace::SpanKind};
use tokio::time::sleep;
use toolway_llm::Repair;

use self::compact::ContextState;
use super::{
    RunEvent, RunRequest, RunStatus, StopReason, allowed_agents,
    conversation::PreviousRun,
    journal::{Entry, Step, Summary},
    loading,
    writer::{AfterCommit, Writer},
};
use crate::{
    access::{Caller, StoredCaller},
    base::{Code, Error, Result},
    settings::Scope,
    telemetry::Span,
};

/// The most bytes of tool results in one run.
const MAX_RESULT_BYTES: usize = 128 * 1024 * 1024;

/// Why this worker stops executing the run.
enum Exit {
    Completed(StopReason),
    Failed(Error),
    /// The run has reached its `timeout_seconds`.
    TimedOut,
    Cancelled,
    /// This node is stopping, so the run has to go back to the queue.
    Requeue,
    /// This worker no longer holds the run: it has parked the run, or has lost the lease.
    Released,
    /// The node's memory has no room for the next step. The run's room knows what it lacks.
    NoRoom,
}

/// How a run ends.
pub(super) enum Ending {
    Completed(StopReason),
    Failed(Error),
    Cancelled,
}

impl Ending {
    /// Writes the reason into the summary, and returns the run's final status.
    pub(super) fn apply_to(self, summary: &mut Summary) -> RunStatus {
        match self {
            Self::Completed(reason) => {
                summary.stop_reason = Some(reason);
                RunStatus::Completed
            }
            Self::Failed(error) => {
                summary.error = Some(error.into());
                RunStatus::Failed
            }
            Self::Cancelled => RunStatus::Cancelled,
        }
    }
}

/// A run that has committed what it had recorded and dropped its journal, in order to wait for room.
pub(super) struct Suspended {
    pub(super) writer: Writer,
    /// Set if the run was about to end, and only had to record the results of its calls.
    pub(super) ending: Option<Ending>,
}

pub(super) struct Executor {
    writer: Writer,
    request: RunRequest,
    caller: StoredCaller,
    /// The run that this one continues. It is needed only until this run has started.
    previous: Option<PreviousRun>,
    /// How many attempts at the current turn have failed.
    failed_attempts: u32,
    /// The repairs that those attempts have found. They are recorded once they have led to a turn.
    new_repairs: Vec<Repair>,
    context: ContextState,
    /// How many requests for a summary have been too long, in this round.
    refused_summaries: u32,
    /// The caller as it was when the model was last asked. It has the prices and the limits.
    payer: Option<Caller>,
}

impl Executor {
    pub(super) fn new(
        writer: Writer,
        request: RunRequest,
        caller: StoredCaller,
        previous: Option<PreviousRun>,
    ) -> Self {
        Self {
            writer,
            request,
            caller,
            previous,
            failed_attempts: 0,
            new_repairs: Vec::new(),
            context: ContextState::default(),
            refused_summaries: 0,
            payer: None,
        }
    }

    /// The model that the run asks now.
    fn model(&self) -> &str {
        self.writer.journal.model(&self.request)
    }

    fn time_left(&self) -> Duration {
        self.request.timeout().saturating_sub(self.writer.active_time())
    }

    /// Takes steps until the run ends, is released or has to wait for room. If there is an `ending`, it only ends the run.
    ///
    /// An error means that the journal could not be written. The lease then runs out, and the run is claimed again.
    pub(super) async fn run(mut self, ending: Option<Ending>) -> Result<Option<Suspended>> {
        let span = self.begin_span();
        self.caller.trace = span.trace();
        if let Some(ending) = ending {
            return self.end(ending, &span).await;
        }

        let exit = loop {
            if let Some(exit) = self.step().await? {
                break exit;
            }
        };

        let has_text = !self.writer.journal.summary.output_text.trim().is_empty();
        let ending = match exit {
            Exit::Released => return Ok(None),
            Exit::Requeue => return self.requeue().await.map(|()| None),
            Exit::NoRoom => return self.suspend(None).await,
            Exit::Cancelled => Ending::Cancelled,
            Exit::Completed(reason) => Ending::Completed(reason),
            Exit::Failed(error) => Ending::Failed(error),
            Exit::TimedOut if has_text => Ending::Completed(StopReason::Timeout),
            Exit::TimedOut => Ending::Failed(self.timeout_error()),
        };
        self.end(ending, &span).await
    }

    fn begin_span(&self) -> Span {
        let span = Span::under(self.caller.trace.as_ref(), SpanKind::Internal, || "invoke_agent".into());
        span.describe(|| {
            [
                KeyValue::new("gen_ai.operation.name", "invoke_agent"),
                KeyValue::new("gen_ai.request.model", self.request.model.clone()),
                KeyValue::new("toolway.run.id", self.writer.claim.id.to_string()),
            ]
        });
        span
    }

    /// Takes the next step. Returns `None` if there is another to take.
    async fn step(&mut self) -> Result<Option<Exit>> {
        let journal = &mut self.writer.journal;
        if let Some(tools) = journal.tools.as_mut().filter(|_| journal.is_compacted) {
            tools.offer_rereading(&self.request);
        }

        let taken = match journal.next(&self.request) {
            Step::Finish(reason) => Err(Exit::Completed(reason)),
            Step::CheckOutput(reason) => self.check_output(reason).await,
            Step::Abandon => {
                let detail = "the run waited for the result of one of its `tools` until that action expired";
                Err(Exit::Failed(Error::new(Code::Timeout, detail).with_retryable(false)))
            }
            Step::OpenRound if self.writer.claim.lease.cancel_requested().is_cancelled() => Err(Exit::Cancelled),
            // A node that hands over its work begins nothing new. It does finish a turn that has been paid for, and
            // calls that are in flight.
            Step::Start | Step::OpenRound | Step::StartCalls(_) if self.writer.runs.cluster.is_handing_over() => {
                Err(Exit::Requeue)
            }
            Step::OpenRound | Step::StartCalls(_) if self.writer.room.is_lacking() => Err(Exit::NoRoom),
            Step::Start => self.start().await,
            Step::OpenRound => self.open_round(),
            Step::Ask { may_call_tools } => {
                self.writer.commit(AfterCommit::Continue).await?;
                self.writer.room.trim();
                self.ask_model(may_call_tools).await
            }
            Step::StartCalls(calls) => self.start_calls(&calls).await,
            Step::AwaitCalls => return self.await_calls().await,
        };
        Ok(taken.err())
    }

    fn open_round(&mut self) -> Result<(), Exit> {
        let summary = &self.writer.journal.summary;
        if summary.result_bytes > MAX_RESULT_BYTES {
            let detail = "the run's calls have returned more than 128 MiB";
            return Err(Exit::Failed(Error::new(Code::ResultTooLarge, detail)));
        }
        loading::ensure_fits(&self.writer.room, self.writer.room.kept()).map_err(Exit::Failed)?;
        let round = summary.rounds + 1;
        self.writer.record(Entry::RoundStarted, &RunEvent::RoundStarted { round });
        Ok(())
    }

    async fn requeue(&mut self) -> Result<()> {
        if !self.is_requeue_recorded() {
            self.record_requeue(toolway_llm::Usage::default());
        }
        self.writer.commit(AfterCommit::Requeue).await?;
        Ok(())
    }

    async fn suspend(mut self, ending: Option<Ending>) -> Result<Option<Suspended>> {
        self.writer.commit(AfterCommit::Continue).await?;
        self.writer.drop_journal();
        Ok(Some(Suspended { writer: self.writer, ending }))
    }

    async fn end(mut self, ending: Ending, span: &Span) -> Result<Option<Suspended>> {
        match self.cancel_calls().await {
            Err(_) if self.writer.room.is_lacking() => return self.suspend(Some(ending)).await,
            cancelled => cancelled?,
        }

        if let Ending::Failed(error) = &ending {
            span.fail(&error.code.to_string());
        }
        let status = ending.apply_to(&mut self.writer.journal.summary);
        self.writer.commit(AfterCommit::End(status)).await?;
        Ok(None)
    }

    /// The error of a run whose time is up before it has an answer. It is not retryable while calls are under way.
    fn timeout_error(&self) -> Error {
        let journal = &self.writer.journal;
        let limit = self.request.timeout();
        let awaited = if journal.is_round_open { "the model" } else { "its servers" };
        let detail = format!("the run waited for {awaited} until its `timeout_seconds` ({limit:?}), and has no answer");
        Error::new(Code::Timeout, detail).with_retryable(journal.calls.is_empty())
    }

    /// Waits for `work`, unless the lease is lost, the run is cancelled, the node halts or the time is up first.
    ///
    /// `work` must not commit, because it can be dropped at any point.
    async fn unless_interrupted<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T, Exit> {
        let lease_lost = self.writer.claim.lease.lost();
        let cancel_requested = self.writer.claim.lease.cancel_requested();
        tokio::select! {
            biased;
            () = lease_lost.cancelled() => Err(Exit::Released),
            () = cancel_requested.cancelled() => Err(Exit::Cancelled),
            () = self.writer.runs.lifecycle.halting.cancelled() => Err(Exit::Requeue),
            () = sleep(self.time_left()) => Err(Exit::TimedOut),
            done = work => done.map_err(Exit::Failed),
        }
    }

    /// The run's caller, with the rights that it has now. It waits out a database outage.
    async fn current_caller(&self) -> Result<Caller> {
        let runs = &self.writer.runs;
        let caller = runs.lifecycle.retry_during_outage(|| runs.access.restore(&self.caller)).await?;
        caller.require(Scope::Run)?;
        allowed_agents::ensure_may_run(&caller, self.request.agent.as_deref())?;
        Ok(caller)
    }
}
