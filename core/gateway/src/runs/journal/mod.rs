//! A run's state, which is the result of applying its entries in order, and the step that follows from that state.
//! Nothing here does I/O.

mod entry;

use std::collections::HashMap;

use toolway_llm::{Message, Part, Repair, Stop, ToolCall, ToolResult, Turn};

pub(super) use self::entry::{Entry, Summary};
use super::{
    FunctionCall, RunRequest, StopReason,
    compaction::Compaction,
    tools::Toolbox,
    transcript::{History, turns},
};
use crate::base::{ActionId, CallId, RunId};

/// What the executor has to do next.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// List the servers' tools.
    Start,
    OpenRound,
    /// Ask the model for a turn.
    Ask {
        may_call_tools: bool,
    },
    StartCalls(Vec<ToolCall>),
    /// Wait for the turn's calls, or for the logins that the run needs before it can start.
    AwaitCalls,
    /// Check the answer against `output_schema`, and finish if it fits.
    CheckOutput(StopReason),
    Finish(StopReason),
    /// Fail, because the caller has left a function's call unanswered. Nobody is waiting for the run's answer.
    Abandon,
}

/// A call of the latest turn.
pub(super) struct TurnCall {
    pub(super) call_id: CallId,
    /// The id that the model gave the call, which its result has to repeat.
    pub(super) tool_call_id: String,
    result: Option<ToolResult>,
}

/// What the journal has recorded about an action.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ActionState {
    Required,
    Answered,
}

#[derive(Default)]
pub(super) struct Journal {
    /// The number of entries, which is also the number of the latest stored event.
    pub(super) length: i64,
    pub(super) summary: Summary,
    /// `None` until the run has started.
    pub(super) tools: Option<Toolbox>,
    /// The earlier run that has stored this run's tools. Whoever applies the entries has to call [`Journal::set_tools`].
    pub(super) tools_of: Option<RunId>,
    /// Whether this run has dropped the reasoning and the repairs of the earlier runs.
    pub(super) forgets_reasoning: bool,
    /// Whether any run of the conversation has cut, cleared or summarized something. The model can then read results
    /// again.
    pub(super) is_compacted: bool,
    /// Whether this run has changed what earlier runs have added to the prompt.
    pub(super) is_checkpoint: bool,
    /// The models that this run has given up on.
    pub(super) failed_models: Vec<String>,
    /// How many answers have not fitted `output_schema`.
    pub(super) rejected_outputs: u32,
    is_abandoned: bool,
    /// How many of the latest turns in a row have been cut off by the limit on their tokens.
    cut_off_turns: u32,
    /// The transcript, including that of the conversation's earlier runs.
    pub(super) messages: Vec<Message>,
    /// The changes that the provider needs in every request, including those found by the conversation's earlier runs.
    pub(super) repairs: Vec<Repair>,
    /// Whether a round has started and has no turn yet.
    pub(super) is_round_open: bool,
    /// From the latest entry, if that is an [`Entry::AttemptAborted`].
    pub(super) requeued_at_recoveries: Option<i32>,
    /// Whether the last message is a turn of this run. An assistant's message in the input does not count.
    ends_with_own_turn: bool,
    /// The latest turn's calls, until all of them have a result.
    pub(super) calls: Vec<TurnCall>,
    pub(super) actions: HashMap<ActionId, ActionState>,
    /// The actions that the run needed before it could start.
    pub(super) start_logins: Vec<ActionId>,
}

impl Journal {
    /// `history` ends with the run's input.
    pub(super) fn new(History { messages, repairs, is_compacted, .. }: History) -> Self {
        Self { messages, repairs, is_compacted, ..Self::default() }
    }

    /// Stands in for a journal that has not been read. It is only good for ending its run.
    pub(super) fn without_entries(length: i64, summary: Summary) -> Self {
        Self { length, summary, ..Self::default() }
    }

    pub(super) fn next(&self, request: &RunRequest) -> Step {
        if self.is_waiting() {
            return Step::AwaitCalls;
        }
        if self.tools.is_none() {
            return Step::Start;
        }

        if self.is_abandoned {
            return Step::Abandon;
        }
        if !self.summary.function_calls.is_empty() {
            return Step::Finish(StopReason::ToolCalls);
        }

        let is_last_round = self.summary.rounds - self.rejected_outputs > request.max_rounds();
        let may_call_tools = !is_last_round && self.rejected_outputs == 0;
        let spent_limit = self.spent_limit(request);
        if self.is_round_open {
            return spent_limit.map_or(Step::Ask { may_call_tools }, Step::Finish);
        }

        let answer = if request.output_schema().is_some() { Step::CheckOutput } else { Step::Finish };
        match self.unanswered_turn() {
            None => Step::OpenRound,
            Some(turn) if turn.stop == Stop::Refused => Step::Finish(StopReason::Refused),
            Some(_) if is_last_round => answer(StopReason::MaxRounds),
            // A model whose call was cut off gets one chance to write a shorter one.
            Some(turn) if turn.stop == Stop::Length && (turn.calls.is_empty() || self.cut_off_turns > 1) => {
                Step::Finish(StopReason::MaxTokens)
            }
            Some(turn) if turn.calls.is_empty() || !may_call_tools => answer(StopReason::Answered),
            Some(turn) => spent_limit.map_or_else(|| Step::StartCalls(turn.calls.clone()), Step::Finish),
        }
    }

    /// The model that the run asks now.
    pub(super) fn model<'a>(&'a self, request: &'a RunRequest) -> &'a str {
        self.summary.model_used.as_ref().unwrap_or(&request.model)
    }

    pub(super) fn apply(&mut self, entry: Entry) {
        self.length += 1;
        self.requeued_at_recoveries = None;
        match entry {
            Entry::Started { tools, tools_of, server_errors, forgets_reasoning, unmatched_patterns } => {
                if forgets_reasoning {
                    self.forget_reasoning();
                }
                self.summary.unmatched_patterns = unmatched_patterns;
                self.summary.server_errors = server_errors;
                self.tools_of = tools_of;
                if let Some(tools) = tools {
                    self.set_tools(tools);
                }
            }
            Entry::Repaired(repair) => {
                self.summary.tool_errors.extend(self.tools.as_ref().and_then(|tools| tools.error_of(&repair)));
                self.repairs.push(repair);
            }
            Entry::RoundStarted => {
                self.summary.rounds += 1;
                self.is_round_open = true;
            }
            Entry::AttemptAborted { usage, requeued_at_recoveries } => {
                self.summary.usage.add(usage);
                self.requeued_at_recoveries = requeued_at_recoveries;
            }
            Entry::TurnCompleted(turn) => {
                self.summary.usage.add(turn.usage);
                self.cut_off_turns = if turn.stop == Stop::Length { self.cut_off_turns + 1 } else { 0 };
                self.summary.output_text.clone_from(&turn.text);
                self.messages.push(Message::Assistant(turn));
                self.is_round_open = false;
                self.ends_with_own_turn = true;
            }
            Entry::Compacted { compaction, usage } => {
                self.summary.usage.add(usage);
                self.compact(compaction);
            }
            Entry::ModelSwitched { model, failed } => {
                if let Some(failed) = failed {
                    self.failed_models.push(failed);
                    self.forget_reasoning();
                    self.summary.tool_errors.clear();
                }
                self.summary.model_used = Some(model);
            }
            Entry::OutputRejected { feedback } => {
                self.close_turn();
                self.messages.push(Message::User(vec![Part::Text(feedback)]));
                self.rejected_outputs += 1;
            }
            Entry::CallStarted { call_id } => self.start_call(call_id),
            Entry::CallReturned(call) => self.return_call(call),
            Entry::CallCompleted { call_id, mut result, is_cut } => {
                if is_cut && !self.is_compacted {
                    self.change_prefix();
                }
                result.source.get_or_insert_with(|| call_id.to_string());
                self.complete_call(&call_id, result);
            }
            Entry::ActionRequired { id } => {
                self.actions.insert(id, ActionState::Required);
            }
            Entry::LoginRequired { id } => {
                self.actions.insert(id.clone(), ActionState::Required);
                self.start_logins.push(id);
            }
            Entry::ActionAnswered { id, is_abandoned } => {
                self.is_abandoned |= is_abandoned;
                self.actions.insert(id, ActionState::Answered);
            }
            Entry::Discarded | Entry::Ended => {}
        }
    }

    pub(super) fn set_tools(&mut self, tools: Toolbox) {
        self.summary.tool_errors = self.repairs.iter().filter_map(|repair| tools.error_of(repair)).collect();
        self.tools = Some(tools);
    }

    fn forget_reasoning(&mut self) {
        self.forgets_reasoning = true;
        self.repairs.clear();
        turns(&mut self.messages).for_each(Turn::forget_reasoning);
    }

    fn compact(&mut self, compaction: Compaction) {
        compaction.apply(&mut self.messages);
        self.repairs.retain(|repair| !repair.refers_to_transcript());
        self.change_prefix();
    }

    /// Earlier messages have changed, or the tool that reads results again is about to be added.
    fn change_prefix(&mut self) {
        turns(&mut self.messages).for_each(Turn::forget_reasoning_of_prefix);
        self.is_compacted = true;
        self.is_checkpoint = true;
    }

    fn start_call(&mut self, call_id: CallId) {
        let requested = self.unanswered_turn().and_then(|turn| turn.calls.get(self.calls.len()));
        let tool_call_id = requested.map(|call| call.id.clone()).unwrap_or_default();
        self.calls.push(TurnCall { call_id, tool_call_id, result: None });
    }

    /// The call gets a placeholder, which the next run replaces with the result that the client sends.
    fn return_call(&mut self, call: FunctionCall) {
        let id = CallId::from(call.id.as_str());
        self.start_call(id.clone());
        let tool_call_id = self.calls.last().map(|call| call.tool_call_id.clone()).unwrap_or_default();
        let mut placeholder = error_result(tool_call_id, "Error: the function's result was never given");
        placeholder.source = Some(call.id.clone());
        self.summary.function_calls.push(call);
        self.complete_call(&id, placeholder);
    }

    /// Once all calls of the turn have a result, the results join the transcript together, in the order of the calls.
    fn complete_call(&mut self, call_id: &CallId, result: ToolResult) {
        if let Some(call) = self.calls.iter_mut().find(|call| call.call_id == *call_id) {
            call.result = Some(result);
        }
        let has_all = self.unanswered_turn().is_none_or(|turn| turn.calls.len() == self.calls.len());
        if has_all && self.calls.iter().all(|call| call.result.is_some()) {
            self.messages.push(Message::Results(self.calls.drain(..).filter_map(|call| call.result).collect()));
            self.ends_with_own_turn = false;
        }
    }

    /// The run's latest turn, unless the results of its calls already follow it.
    pub(super) fn unanswered_turn(&self) -> Option<&Turn> {
        match self.messages.last() {
            Some(Message::Assistant(turn)) if self.ends_with_own_turn => Some(turn),
            _ => None,
        }
    }

    /// The transcript of a run that has ended.
    pub(super) fn into_transcript(mut self) -> Vec<Message> {
        self.close_turn();
        self.messages
    }

    /// Gives an error to each call of the latest turn that has no result: it was never started because of a limit, or
    /// the run was ended without its journal.
    fn close_turn(&mut self) {
        let mut started = std::mem::take(&mut self.calls).into_iter();
        let result_of = |call: &ToolCall| {
            let error = match started.next() {
                Some(TurnCall { result: Some(result), .. }) => return result,
                Some(_) => "Error: the run ended before it had the call's result. The call may have run",
                None => "Error: the call was not run",
            };
            error_result(call.id.clone(), error)
        };
        let results: Vec<_> = self.unanswered_turn().iter().flat_map(|turn| &turn.calls).map(result_of).collect();
        if !results.is_empty() {
            self.messages.push(Message::Results(results));
        }
        self.ends_with_own_turn = false;
    }

    pub(super) fn unfinished_calls(&self) -> Vec<CallId> {
        self.calls.iter().filter(|call| call.result.is_none()).map(|call| call.call_id.clone()).collect()
    }

    pub(super) fn pending_logins(&self) -> Vec<ActionId> {
        self.start_logins.iter().filter(|id| self.is_pending(id)).cloned().collect()
    }

    /// Whether the action has been recorded, and its answer has not.
    pub(super) fn is_pending(&self, action: &ActionId) -> bool {
        self.actions.get(action) == Some(&ActionState::Required)
    }

    /// Whether the run waits for a call, or for a login that it needs before it can start.
    pub(super) fn is_waiting(&self) -> bool {
        !self.calls.is_empty() || !self.pending_logins().is_empty()
    }

    /// The limit on tokens or cost that the run has reached, if there is one.
    pub(super) fn spent_limit(&self, request: &RunRequest) -> Option<StopReason> {
        let usage = &self.summary.usage;
        if request.max_total_tokens.is_some_and(|max| usage.total_tokens >= max.into()) {
            return Some(StopReason::MaxTokens);
        }
        request.max_cost_usd.is_some_and(|max| usage.cost_usd >= Some(max)).then_some(StopReason::MaxCost)
    }
}

fn error_result(tool_call_id: String, error: &str) -> ToolResult {
    ToolResult::new(tool_call_id, vec![Part::Text(error.into())], true)
}

#[cfg(test)]
mod tests;
