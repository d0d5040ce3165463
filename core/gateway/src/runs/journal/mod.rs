//! A run's state, which is the result of applying its entries in order, and the step that follows from that state.
//! Nothing here does I/O.

mod entry;

use std::collections::HashMap;

use toolway_llm::{Message, Part, Repair, Stop, ToolCall, ToolResult, Turn};

pub(super) use self::entry::{Entry, Summary};
use super::{RunRequest, StopReason, tools::Toolbox};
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
    Finish(StopReason),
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
    pub(super) fn new(messages: Vec<Message>, repairs: Vec<Repair>) -> Self {
        Self { messages, repairs, ..Self::default() }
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

        let is_last_round = self.summary.rounds > request.max_rounds();
        let is_out_of_tokens = self.is_out_of_tokens(request);
        if self.is_round_open && is_out_of_tokens {
            return Step::Finish(StopReason::MaxTokens);
        }
        if self.is_round_open {
            return Step::Ask { may_call_tools: !is_last_round };
        }

        match self.unanswered_turn() {
            None => Step::OpenRound,
            Some(turn) if turn.stop == Stop::Refused => Step::Finish(StopReason::Refused),
            Some(_) if is_last_round => Step::Finish(StopReason::MaxRounds),
            Some(turn) if turn.calls.is_empty() && turn.stop == Stop::Length => Step::Finish(StopReason::MaxTokens),
            Some(turn) if turn.calls.is_empty() => Step::Finish(StopReason::Answered),
            Some(_) if is_out_of_tokens => Step::Finish(StopReason::MaxTokens),
            Some(turn) => Step::StartCalls(turn.calls.clone()),
        }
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
                self.summary.output_text.clone_from(&turn.text);
                self.messages.push(Message::Assistant(turn));
                self.is_round_open = false;
                self.ends_with_own_turn = true;
            }
            Entry::CallStarted { call_id } => {
                let requested = self.unanswered_turn().and_then(|turn| turn.calls.get(self.calls.len()));
                let tool_call_id = requested.map(|call| call.id.clone()).unwrap_or_default();
                self.calls.push(TurnCall { call_id, tool_call_id, result: None });
            }
            Entry::CallCompleted { call_id, result } => self.complete_call(&call_id, result),
            Entry::ActionRequired { id } => {
                self.actions.insert(id, ActionState::Required);
            }
            Entry::LoginRequired { id } => {
                self.actions.insert(id.clone(), ActionState::Required);
                self.start_logins.push(id);
            }
            Entry::ActionAnswered { id } => {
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
        for message in &mut self.messages {
            if let Message::Assistant(turn) = message {
                turn.forget_reasoning();
            }
        }
    }

    /// Once all calls of the turn have a result, the results join the transcript together, in the order of the calls.
    fn complete_call(&mut self, call_id: &CallId, result: ToolResult) {
        if let Some(call) = self.calls.iter_mut().find(|call| call.call_id == *call_id) {
            call.result = Some(result);
        }
        if self.calls.iter().all(|call| call.result.is_some()) {
            self.messages.push(Message::Results(self.calls.drain(..).filter_map(|call| call.result).collect()));
            self.ends_with_own_turn = false;
        }
    }

    /// The run's latest turn, unless the results of its calls already follow it.
    fn unanswered_turn(&self) -> Option<&Turn> {
        match self.messages.last() {
            Some(Message::Assistant(turn)) if self.ends_with_own_turn => Some(turn),
            _ => None,
        }
    }

    /// The transcript of a run that has ended. A call without a result gets an error: it was never started because of a
    /// limit, or the run was ended without its journal.
    pub(super) fn into_transcript(mut self) -> Vec<Message> {
        let mut started = std::mem::take(&mut self.calls).into_iter();
        let result_of = |call: &ToolCall| {
            let error = match started.next() {
                Some(TurnCall { result: Some(result), .. }) => return result,
                Some(_) => "Error: the run ended before it had the call's result. The call may have run",
                None => "Error: the call was not run",
            };
            ToolResult::new(call.id.clone(), vec![Part::Text(error.into())], true)
        };
        let results: Vec<_> = self.unanswered_turn().iter().flat_map(|turn| &turn.calls).map(result_of).collect();
        if !results.is_empty() {
            self.messages.push(Message::Results(results));
        }
        self.messages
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

    pub(super) fn is_out_of_tokens(&self, request: &RunRequest) -> bool {
        request.max_total_tokens.is_some_and(|max| self.summary.usage.total_tokens >= max.into())
    }
}

#[cfg(test)]
mod tests;
