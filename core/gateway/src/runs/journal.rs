//! A run's state, as the sum of its entries, and the step that follows from it. Nothing here does any I/O.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use toolway_llm::{Message, Part, Repair, Stop, ToolCall, ToolResult, Turn};

use super::{RunRequest, StopReason, ToolError, Usage, tools::Toolbox};
use crate::{Failure, catalog::ServerError};

/// One stored step. Its serde form is a released format: variants and optional fields may be added, nothing else.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Entry {
    /// Freezes the tools.
    Started {
        tools: Toolbox,
        server_errors: Vec<ServerError>,
        /// Whether the conversation's start has changed, so that earlier turns go without their reasoning, and the
        /// earlier runs' repairs are dropped.
        #[serde(default)]
        forgets_reasoning: bool,
        #[serde(default)]
        unmatched_patterns: Vec<String>,
    },
    RoundStarted,
    /// A try at a turn that gave none, from a release that did not count its tokens.
    Discarded,
    /// A try at a turn that gave none.
    BrokenOff {
        usage: toolway_llm::Usage,
        /// There if a stopping worker gave the run back: how often the run had been recovered from a dead one by then.
        #[serde(default)]
        yielded_after: Option<i32>,
    },
    /// Comes just before the turn whose request needed it.
    Repaired(Repair),
    Said(Turn),
    /// One for each call of the turn, in their order.
    CallStarted {
        call_id: String,
    },
    CallCompleted {
        call_id: String,
        result: ToolResult,
    },
    ActionRequired {
        id: String,
    },
    /// An action that comes before the start.
    LoginRequired {
        id: String,
    },
    ActionAnswered {
        id: String,
    },
    Ended,
}

/// What a run's row shows without its journal.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Summary {
    pub(super) rounds: u32,
    pub(super) usage: Usage,
    pub(super) output_text: String,
    pub(super) server_errors: Vec<ServerError>,
    pub(super) tool_errors: Vec<ToolError>,
    pub(super) unmatched_patterns: Vec<String>,
    pub(super) stop_reason: Option<StopReason>,
    pub(super) error: Option<Failure>,
    /// The bytes of its calls' results, which its last event and its answer both hold.
    pub(super) result_bytes: usize,
    /// The time that workers have spent on it.
    pub(super) active_ms: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Step {
    Start,
    OpenRound,
    Ask {
        may_call_tools: bool,
    },
    StartCalls(Vec<ToolCall>),
    /// Or the logins before the start.
    AwaitCalls,
    Finish(StopReason),
}

/// A call of the latest turn.
pub(super) struct OpenCall {
    pub(super) call_id: String,
    /// The model's id for it.
    pub(super) models_id: String,
    pub(super) result: Option<ToolResult>,
}

#[derive(Default)]
pub(super) struct Journal {
    /// The number of entries, which is also the latest one's id.
    pub(super) length: i64,
    pub(super) summary: Summary,
    pub(super) tools: Option<Toolbox>,
    pub(super) messages: Vec<Message>,
    /// What the provider needs to be changed in each request, also from earlier runs of the conversation.
    pub(super) repairs: Vec<Repair>,
    pub(super) is_round_open: bool,
    /// That of the last entry, if it is a [`Entry::BrokenOff`].
    pub(super) yielded_after: Option<i32>,
    /// Whether the last message is a turn of this run that has not been dealt with.
    has_fresh_turn: bool,
    pub(super) calls: Vec<OpenCall>,
    /// The actions that have been announced, and whether their answers have.
    pub(super) actions: HashMap<String, bool>,
    /// Those of them that came before the start.
    pub(super) logins: Vec<String>,
}

impl Journal {
    pub(super) fn new(messages: Vec<Message>, repairs: Vec<Repair>) -> Self {
        Self { messages, repairs, ..Self::default() }
    }

    fn fresh_turn(&self) -> Option<&Turn> {
        match self.messages.last() {
            Some(Message::Assistant(turn)) if self.has_fresh_turn => Some(turn),
            _ => None,
        }
    }

    pub(super) fn apply(&mut self, entry: Entry) {
        self.length += 1;
        self.yielded_after = None;
        match entry {
            Entry::Started { tools, server_errors, forgets_reasoning, unmatched_patterns } => {
                self.summary.unmatched_patterns = unmatched_patterns;
                if forgets_reasoning {
                    self.repairs.clear();
                    for message in &mut self.messages {
                        if let Message::Assistant(turn) = message {
                            turn.forget_reasoning();
                        }
                    }
                }
                self.summary.tool_errors = self.repairs.iter().filter_map(|repair| tools.error_of(repair)).collect();
                (self.tools, self.summary.server_errors) = (Some(tools), server_errors);
            }
            Entry::Repaired(repair) => {
                self.summary.tool_errors.extend(self.tools.as_ref().and_then(|tools| tools.error_of(&repair)));
                self.repairs.push(repair);
            }
            Entry::RoundStarted => (self.summary.rounds, self.is_round_open) = (self.summary.rounds + 1, true),
            Entry::BrokenOff { usage, yielded_after } => {
                self.summary.usage.add(usage);
                self.yielded_after = yielded_after;
            }
            Entry::Said(turn) => {
                self.summary.usage.add(turn.usage);
                self.summary.output_text.clone_from(&turn.text);
                self.messages.push(Message::Assistant(turn));
                (self.is_round_open, self.has_fresh_turn) = (false, true);
            }
            Entry::CallStarted { call_id } => {
                let asked = self.fresh_turn().and_then(|turn| turn.calls.get(self.calls.len()));
                let models_id = asked.map(|call| call.id.clone()).unwrap_or_default();
                self.calls.push(OpenCall { call_id, models_id, result: None });
            }
            Entry::CallCompleted { call_id, result } => self.complete(&call_id, result),
            Entry::ActionRequired { id } => drop(self.actions.insert(id, false)),
            Entry::LoginRequired { id } => {
                self.actions.insert(id.clone(), false);
                self.logins.push(id);
            }
            Entry::ActionAnswered { id } => drop(self.actions.insert(id, true)),
            Entry::Discarded | Entry::Ended => {}
        }
    }

    /// The results join the transcript together, in the order of the calls.
    fn complete(&mut self, call_id: &str, result: ToolResult) {
        if let Some(call) = self.calls.iter_mut().find(|call| call.call_id == call_id) {
            call.result = Some(result);
        }
        if self.calls.iter().all(|call| call.result.is_some()) {
            self.messages.push(Message::Results(self.calls.drain(..).filter_map(|call| call.result).collect()));
            self.has_fresh_turn = false;
        }
    }

    /// The transcript of a run that has ended. Calls that a limit kept from starting get their result too.
    pub(super) fn into_transcript(mut self) -> Vec<Message> {
        let not_run = |call: &ToolCall| {
            ToolResult::new(call.id.clone(), vec![Part::Text("Error: the call was not run".into())], true)
        };
        let results: Vec<_> = self.fresh_turn().iter().flat_map(|turn| &turn.calls).map(not_run).collect();
        self.messages.extend((!results.is_empty()).then_some(Message::Results(results)));
        self.messages
    }

    pub(super) fn unfinished_calls(&self) -> Vec<String> {
        self.calls.iter().filter(|call| call.result.is_none()).map(|call| call.call_id.clone()).collect()
    }

    pub(super) fn open_logins(&self) -> Vec<String> {
        self.logins.iter().filter(|id| self.actions.get(*id) == Some(&false)).cloned().collect()
    }

    pub(super) fn is_waiting(&self) -> bool {
        !self.calls.is_empty() || !self.open_logins().is_empty()
    }

    pub(super) fn is_out_of_tokens(&self, request: &RunRequest) -> bool {
        request.max_total_tokens.is_some_and(|max| self.summary.usage.total_tokens >= max.into())
    }

    pub(super) fn next(&self, request: &RunRequest) -> Step {
        let is_last_round = self.summary.rounds > request.max_rounds();
        let is_out_of_tokens = self.is_out_of_tokens(request);
        match self.fresh_turn() {
            _ if self.is_waiting() => Step::AwaitCalls,
            _ if self.tools.is_none() => Step::Start,
            _ if self.is_round_open && is_out_of_tokens => Step::Finish(StopReason::MaxTokens),
            _ if self.is_round_open => Step::Ask { may_call_tools: !is_last_round },
            None => Step::OpenRound,
            Some(turn) if turn.stop == Stop::Refused => Step::Finish(StopReason::Refused),
            Some(_) if is_last_round => Step::Finish(StopReason::MaxRounds),
            Some(turn) if turn.calls.is_empty() && turn.stop == Stop::Length => Step::Finish(StopReason::MaxTokens),
            Some(turn) if turn.calls.is_empty() => Step::Finish(StopReason::Answered),
            Some(_) if is_out_of_tokens => Step::Finish(StopReason::MaxTokens),
            Some(turn) => Step::StartCalls(turn.calls.clone()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Entries as they are stored. Every later release must read them to the same steps.
    const STORED: [(&str, &str); 14] = [
        (r#"{"login_required":{"id":"l"}}"#, "AwaitCalls"),
        (r#"{"action_answered":{"id":"l"}}"#, "Start"),
        (r#"{"started":{"tools":{"specs":[],"targets":[]},"server_errors":[]}}"#, "OpenRound"),
        (r#""round_started""#, "Ask { may_call_tools: true }"),
        (r#""discarded""#, "Ask { may_call_tools: true }"),
        (
            r#"{"broken_off":{"yielded_after":0,
                "usage":{"input_tokens":2,"output_tokens":1,"cached_input_tokens":0,"estimated_tokens":3}}}"#,
            "Ask { may_call_tools: true }",
        ),
        (r#"{"repaired":{"change":{"leave_out_tool":"u"},"reason":"no"}}"#, "Ask { may_call_tools: true }"),
        (
            r#"{"said":{"text":"","stop":"finished","native":["openai_chat",{}],
                "calls":[{"id":"a","name":"t","arguments":"{}"},{"id":"b","name":"t","arguments":"{}"}],
                "usage":{"input_tokens":3,"output_tokens":4,"cached_input_tokens":0}}}"#,
            "StartCalls",
        ),
        (r#"{"call_started":{"call_id":"1"}}"#, "AwaitCalls"),
        (r#"{"call_started":{"call_id":"2"}}"#, "AwaitCalls"),
        (r#"{"action_required":{"id":"x"}}"#, "AwaitCalls"),
        (
            r#"{"call_completed":{"call_id":"2","result":{"call_id":"b","parts":[{"text":"B"}],"is_error":false}}}"#,
            "AwaitCalls",
        ),
        (r#"{"call_completed":{"call_id":"1","result":{"call_id":"a","parts":[],"is_error":true}}}"#, "OpenRound"),
        (r#""round_started""#, "Ask { may_call_tools: false }"),
    ];

    #[test]
    fn stored_entries_lead_to_the_same_steps() {
        let request: RunRequest = serde_json::from_str(r#"{"model": "p/m", "input": "hi", "max_rounds": 1}"#).unwrap();
        let mut journal = Journal::new(request.messages(), Vec::new());
        assert_eq!(journal.next(&request), Step::Start);
        for (entry, step) in STORED {
            journal.apply(serde_json::from_str(entry).unwrap());
            assert!(format!("{:?}", journal.next(&request)).starts_with(step), "after {entry}");
        }
        let Some(Message::Results(results)) = journal.messages.last() else { panic!("no results") };
        assert_eq!(results.iter().map(|result| &*result.call_id).collect::<Vec<_>>(), ["a", "b"]);
        assert_eq!((journal.summary.usage.total_tokens, journal.summary.usage.estimated_tokens), (10, 3));
    }
}
