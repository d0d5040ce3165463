//! Takes a run's steps, for as long as this node holds its lease.

use futures_util::{FutureExt, future::join_all};
use opentelemetry::{KeyValue, trace::SpanKind};
use tokio::time::sleep;
use toolway_llm::{Delta, Meter, Repair, ToolCall, Turn};

use super::{
    RunEvent, RunRequest, RunStatus, StopReason, Usage,
    content::result_for_model,
    conversation::Earlier,
    journal::{Entry, Journal, Step},
    listing::Listing,
    model::{self, Asked, Attempt},
    store,
    tools::Toolbox,
    writer::{Then, Writer},
};
use crate::{
    Code, Error, Result,
    access::{Caller, StoredCaller},
    actions::{self, Action, ActionStatus},
    calls::{self, Call, CallStatus},
    db,
    telemetry::Span,
};

const MAX_RESULT_BYTES: usize = 128 * 1024 * 1024;
const STOPPED: &str = "the worker that was asking the model has stopped";

enum End {
    Completed(StopReason),
    Failed(Error),
    /// The run's time is up.
    TimedOut,
    Cancelled,
    /// The node is stopping, and another goes on.
    Yielded,
    /// The run is no longer this worker's.
    Released,
}

pub(super) struct Executor {
    writer: Writer,
    request: RunRequest,
    caller: StoredCaller,
    /// Needed only until the run has started.
    earlier: Option<Earlier>,
    /// The failed tries at the current turn.
    tries: u32,
    /// The repairs that those tries have found. They are recorded once they have led to a turn.
    new_repairs: Vec<Repair>,
}

impl Executor {
    pub(super) fn new(writer: Writer, request: RunRequest, caller: StoredCaller, earlier: Option<Earlier>) -> Self {
        Self { writer, request, caller, earlier, tries: 0, new_repairs: Vec::new() }
    }

    /// An error means that the journal could not be written. The lease then runs out, and another worker goes on.
    pub(super) async fn run(mut self) -> Result<()> {
        let span = Span::under(self.caller.trace.as_ref(), SpanKind::Internal, || "invoke_agent".into());
        span.describe(|| {
            let (run, model) = (self.writer.claim.id.clone(), self.request.model.clone());
            [("gen_ai.operation.name", "invoke_agent".into()), ("gen_ai.request.model", model), ("toolway.run.id", run)]
                .map(|(key, value)| KeyValue::new(key, value))
        });
        self.caller.trace = span.trace();
        let end = loop {
            if let Some(end) = self.step().await? {
                break end;
            }
        };
        let outcome = match end {
            End::Released => return Ok(()),
            End::Yielded => {
                if self.writer.journal.yielded_after != Some(self.writer.claim.attempts) {
                    self.break_off(STOPPED, toolway_llm::Usage::default(), true);
                }
                return self.writer.commit(Then::Yield).await.map(drop);
            }
            End::Cancelled => None,
            End::Completed(reason) => Some(Ok(reason)),
            End::Failed(error) => Some(Err(error)),
            End::TimedOut if self.writer.journal.summary.output_text.trim().is_empty() => Some(Err(self.timeout())),
            End::TimedOut => Some(Ok(StopReason::Timeout)),
        };
        self.cancel_calls().await?;
        let status = match outcome {
            Some(Ok(reason)) => {
                self.writer.journal.summary.stop_reason = Some(reason);
                RunStatus::Completed
            }
            Some(Err(error)) => {
                span.fail(&db::word(error.code));
                self.writer.journal.summary.error = Some(error.into_failure());
                RunStatus::Failed
            }
            None => RunStatus::Cancelled,
        };
        self.writer.commit(Then::End(status)).await.map(drop)
    }

    /// The failure of a run whose time is up before it has an answer.
    fn timeout(&self) -> Error {
        let (journal, limit) = (&self.writer.journal, self.request.timeout());
        let waits_for_calls = !journal.calls.is_empty();
        let awaited = if journal.is_round_open { "the model" } else { "its servers" };
        let detail = format!("the run waited for {awaited} until its `timeout_seconds` ({limit:?}), and has no answer");
        Error::new(Code::Timeout, detail).with(|failure| failure.retryable = !waits_for_calls)
    }

    async fn step(&mut self) -> Result<Option<End>> {
        let taken = match self.writer.journal.next(&self.request) {
            Step::Finish(reason) => Err(End::Completed(reason)),
            // A turn that has been paid for is kept, and calls in flight end where they are.
            Step::Start | Step::OpenRound | Step::StartCalls(_) if self.writer.gateway.is_handing_over() => {
                Err(End::Yielded)
            }
            Step::Start => self.start().await,
            Step::OpenRound if self.writer.journal.summary.result_bytes > MAX_RESULT_BYTES => {
                Err(End::Failed(Error::new(Code::ResultTooLarge, "the run's calls have returned more than 128 MiB")))
            }
            Step::OpenRound => {
                let round = self.writer.journal.summary.rounds + 1;
                self.writer.record(Entry::RoundStarted, &RunEvent::RoundStarted { round });
                Ok(())
            }
            Step::Ask { may_call_tools } => {
                self.writer.commit(Then::GoOn).await?;
                self.ask(may_call_tools).await
            }
            Step::StartCalls(calls) => self.start_calls(&calls).await,
            Step::AwaitCalls => return self.await_calls().await,
        };
        Ok(taken.err())
    }

    /// Waits for `work`, unless the run is cancelled, lost or out of time first. No commit happens in here, so none is
    /// ever cut short.
    async fn unless_ended<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T, End> {
        let lease = &self.writer.claim.lease;
        let time_left = self.request.timeout().saturating_sub(self.writer.spent());
        let (cancel, lost) = (lease.cancel_requested(), lease.lost());
        tokio::select! {
            biased;
            () = lost.cancelled() => Err(End::Released),
            () = cancel.cancelled() => Err(End::Cancelled),
            () = self.writer.gateway.halting.cancelled() => Err(End::Yielded),
            () = sleep(time_left) => Err(End::TimedOut),
            done = work => done.map_err(End::Failed),
        }
    }

    /// The caller, with today's rights. An outage of the database is waited out.
    async fn caller(&self) -> Result<Caller> {
        self.writer.gateway.persist(|| self.writer.gateway.restore(&self.caller)).await
    }

    async fn start(&mut self) -> Result<(), End> {
        let fetch = async {
            let caller = self.caller().await?;
            Ok((Listing::fetch(&self.writer.gateway, &caller, &self.request).await, caller))
        };
        let (listing, caller) = self.unless_ended(Box::pin(fetch)).await?;
        let tools = match self.earlier.as_ref().and_then(|earlier| earlier.tools_for(&self.request)) {
            Some(frozen) => frozen.still_offered(&caller, &self.request, &listing),
            None => Toolbox::new(&self.request, &listing),
        };
        model::check_tool_count(&caller, &self.request, tools.specs.len()).map_err(End::Failed)?;
        // A run waits for the servers that it has named, and asks for each only once.
        if self.request.servers.is_some() && self.writer.journal.logins.is_empty() {
            for (server, need) in listing.errors.iter().filter_map(|it| Some((&it.server, it.need.as_ref()?))) {
                self.writer.require_login(caller.user.as_deref(), server, need);
            }
            if self.writer.journal.is_waiting() {
                return Ok(());
            }
        }
        if let Err(error) = listing.ensure_some_server() {
            self.writer.journal.summary.server_errors = listing.errors;
            return Err(End::Failed(error));
        }
        let (unmatched_patterns, server_errors) = (listing.unmatched_patterns(&caller, &self.request), listing.errors);
        let event = RunEvent::Started {
            id: self.writer.claim.id.clone(),
            tools: tools.specs.len(),
            server_errors: server_errors.clone(),
            unmatched_patterns: unmatched_patterns.clone(),
        };
        let forgets_reasoning =
            self.earlier.take().is_some_and(|earlier| !earlier.is_same_start(&self.request, &tools));
        self.writer.record(Entry::Started { tools, server_errors, forgets_reasoning, unmatched_patterns }, &event);
        Ok(())
    }

    async fn ask(&mut self, may_call_tools: bool) -> Result<(), End> {
        let (writer, meter, mut text) = (&self.writer, Meter::default(), String::new());
        let on_delta = |delta: Delta| {
            if let Delta::Text(piece) = delta {
                text.push_str(piece);
            }
            writer.gateway.runs.report_delta(&writer.claim.id, delta);
        };
        let mut repairs = [&writer.journal.repairs[..], &self.new_repairs].concat();
        let ask = async {
            let (gateway, caller) = (&writer.gateway, self.caller().await?);
            gateway.persist(|| gateway.admit_turn(&caller)).await?;
            let attempt = Attempt { number: self.tries + 1, may_call_tools, meter: &meter, repairs: &mut repairs };
            model::ask(gateway, &caller, &self.request, &writer.journal, attempt, on_delta).await
        };
        let asked = self.unless_ended(Box::pin(ask)).await;
        self.new_repairs = repairs.split_off(self.writer.journal.repairs.len());
        let ended = match asked {
            Ok(Asked::Turn(turn)) => {
                self.record_turn(turn);
                return Ok(());
            }
            Ok(Asked::Failed { error, usage, wait }) => {
                self.break_off(&error.detail, usage, false);
                self.tries += 1;
                match wait {
                    Some(wait) if !self.writer.journal.is_out_of_tokens(&self.request) => {
                        self.unless_ended(sleep(wait).map(Ok)).await
                    }
                    _ => Err(End::Failed(error)),
                }
            }
            Err(end) => {
                let usage = model::unfinished_usage(&self.request, &self.writer.journal, Some(&meter));
                match end {
                    // What the model had written when the time was up is the answer.
                    End::TimedOut if !text.trim().is_empty() => {
                        let mut turn = Turn::saying(text);
                        turn.usage = usage;
                        self.record_turn(turn);
                    }
                    End::Yielded => self.break_off(STOPPED, usage, true),
                    _ => self.break_off("the run ended before the turn did", usage, false),
                }
                Err(end)
            }
        };
        match ended {
            // The text of an earlier turn, such as "Let me look that up", is no answer.
            Err(End::TimedOut) if self.writer.journal.is_round_open => Err(End::Failed(self.timeout())),
            other => other,
        }
    }

    fn record_turn(&mut self, turn: Turn) {
        let mut usage = Usage::default();
        usage.add(turn.usage);
        let round = self.writer.journal.summary.rounds;
        for repair in self.new_repairs.drain(..) {
            let event = RunEvent::RequestRepaired { round, repair: repair.to_string(), reason: repair.reason.clone() };
            self.writer.record(Entry::Repaired(repair), &event);
        }
        let event = RunEvent::MessageCompleted { round, text: turn.text.clone(), usage };
        self.writer.count_tokens(&self.request.model, turn.usage);
        self.writer.record(Entry::Said(turn), &event);
        self.tries = 0;
    }

    /// For a run that has just been taken up: gives up the turn that a dead worker was asking for. A worker that gave
    /// the run back has done that itself, and has left the number of recoveries as it was.
    pub(super) fn discard_turn(&mut self, reason: &str) {
        let journal = &self.writer.journal;
        if journal.is_round_open && journal.yielded_after != Some(self.writer.claim.attempts) {
            self.break_off(reason, model::unfinished_usage(&self.request, journal, None), false);
        }
    }

    /// Records a try that gave no turn, and counts its tokens. One that the provider never began leaves no trace,
    /// unless the next worker has to know of it.
    fn break_off(&mut self, reason: &str, usage: toolway_llm::Usage, is_yielding: bool) {
        if self.writer.journal.is_round_open && (is_yielding || usage != toolway_llm::Usage::default()) {
            let event =
                RunEvent::MessageDiscarded { round: self.writer.journal.summary.rounds, reason: reason.to_owned() };
            let yielded_after = is_yielding.then_some(self.writer.claim.attempts);
            self.writer.count_tokens(&self.request.model, usage);
            self.writer.record(Entry::BrokenOff { usage, yielded_after }, &event);
        }
    }

    async fn start_calls(&mut self, calls: &[ToolCall]) -> Result<(), End> {
        let check = async {
            let (gateway, caller, request) = (&self.writer.gateway, &self.caller().await?, &self.request);
            let Journal { tools, repairs, .. } = &self.writer.journal;
            let resolving = tools
                .iter()
                .flat_map(|tools| calls.iter().map(|call| tools.resolve(gateway, caller, request, repairs, call)));
            let resolved = join_all(resolving.collect::<Vec<_>>()).await;
            let intents = resolved.into_iter().map(|call| call.into_intent(gateway, caller, request));
            Ok(join_all(intents.collect::<Vec<_>>()).await)
        };
        for intent in self.unless_ended(Box::pin(check)).await? {
            self.writer.start_call(intent);
        }
        Ok(())
    }

    /// Follows the turn's calls or the start's logins until all have ended, or all that are left wait for actions.
    async fn await_calls(&mut self) -> Result<Option<End>> {
        let mut wakes = self.writer.gateway.runs.wakes.watch(&self.writer.claim.id);
        self.writer.commit(Then::GoOn).await?;
        loop {
            let then = self.note_calls().await?;
            if !self.writer.journal.is_waiting() {
                return Ok(None);
            }
            if !self.writer.commit(then).await? {
                return Ok(Some(End::Released));
            }
            if let Err(end) = self.unless_ended(wakes.next().map(Ok)).await {
                return Ok(Some(end));
            }
        }
    }

    /// A run ends only once each of its calls has.
    async fn cancel_calls(&mut self) -> Result<()> {
        let (gateway, tenant) = (self.writer.gateway.clone(), self.writer.claim.tenant.clone());
        let mut wakes = gateway.runs.wakes.watch(&self.writer.claim.id);
        for call in self.writer.journal.unfinished_calls() {
            gateway.persist(|| gateway.request_cancel(&tenant, &call)).await?;
        }
        for login in self.writer.journal.open_logins() {
            gateway.persist(|| actions::withdraw(&gateway, &tenant, &login)).await?;
        }
        while self.writer.journal.is_waiting() {
            self.note_calls().await?;
            if self.writer.journal.is_waiting() {
                gateway.halting.run_until_cancelled(wakes.next()).await.ok_or_else(Error::stopping)?;
            }
        }
        Ok(())
    }

    /// Records what has happened to the unfinished calls, and says whether the run could be parked.
    async fn note_calls(&mut self) -> Result<Then> {
        let (gateway, claim, ids) = (&self.writer.gateway, &self.writer.claim, self.writer.journal.unfinished_calls());
        let is_starting = self.writer.journal.tools.is_none();
        let read = || async {
            let mut tx = gateway.db.begin_step(&claim.tenant).await?;
            // A call's change commits with its wake, so the count fits the calls if it is the same on both sides.
            loop {
                let (wakes, calls) = (store::wakes(&mut tx, &claim.id).await?, calls::by_ids(&mut tx, &ids).await?);
                let run = std::slice::from_ref(&claim.id);
                let logins = if is_starting { actions::of_starts(&mut tx, run).await? } else { Vec::new() };
                if store::wakes(&mut tx, &claim.id).await? == wakes {
                    return Ok((wakes, calls, logins));
                }
            }
        };
        let (wakes, calls, logins): (i32, Vec<Call>, _) = gateway.persist(read).await?;
        self.note_actions(&logins);
        let is_busy = calls.iter().any(|call| matches!(call.status, CallStatus::Pending | CallStatus::Running));
        calls.into_iter().for_each(|call| self.note_call(call));
        Ok(if is_busy { Then::GoOn } else { Then::Park(wakes) })
    }

    fn note_actions(&mut self, actions: &[Action]) {
        for action in actions {
            let (id, shown) = (action.id.clone(), || Box::new(action.clone()));
            if !self.writer.journal.actions.contains_key(&id) {
                self.writer.record(Entry::ActionRequired { id: id.clone() }, &RunEvent::ActionRequired(shown()));
            }
            if action.status != ActionStatus::Pending && self.writer.journal.actions.get(&id) == Some(&false) {
                self.writer.record(Entry::ActionAnswered { id }, &RunEvent::ActionAnswered(shown()));
            }
        }
    }

    fn note_call(&mut self, call: Call) {
        self.note_actions(&call.actions);
        let open = self.writer.journal.calls.iter().find(|open| open.call_id == call.id && call.finished_at.is_some());
        if let Some(result) = open.map(|open| result_for_model(open.models_id.clone(), &call)) {
            self.writer.journal.summary.result_bytes +=
                call.result.as_ref().map_or(0, |result| result.as_bytes().len());
            let entry = Entry::CallCompleted { call_id: call.id.clone(), result };
            self.writer.record(entry, &RunEvent::CallCompleted(Box::new(call)));
        }
    }
}
