//! What the stream of a run's events yields.

use std::sync::Arc;

use futures_util::stream::BoxStream;
use serde::{Deserialize, Serialize};
use toolway_mcp::RawJson;

use super::{FunctionCall, Run, RunEvent, StopReason, ToolError};
use crate::{
    base::{Code, Error, Frame, Result, json},
    catalog::ServerError,
    failure::Failure,
    records::usage::Usage,
};

/// A run's events, in order. The stream ends after the run's last event, or after an error.
pub type RunEvents = BoxStream<'static, Result<RunStreamItem>>;

/// One event of a run.
#[derive(Debug)]
#[non_exhaustive]
pub enum RunStreamItem {
    /// An event from the run's journal.
    Stored(Arc<StoredEvent>),
    /// An event that is not stored: a snapshot or a delta of the model's output, or a call's progress.
    Live(RunEvent),
}

impl RunStreamItem {
    /// The event as a client gets it.
    pub fn into_frame(self) -> Frame {
        match self {
            Self::Stored(event) => event.frame.clone(),
            Self::Live(event) => Frame::of(&event),
        }
    }

    pub(super) fn ends_the_run(&self) -> bool {
        match self {
            Self::Stored(event) => matches!(&*event.frame.name, "run.completed" | "run.failed" | "run.cancelled"),
            Self::Live(_) => false,
        }
    }
}

/// An event from a run's journal, with its number and its stored JSON.
#[derive(Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct StoredEvent {
    pub(super) frame: Frame,
    /// `None` if the event came from Postgres or from another node, as JSON only.
    #[serde(skip)]
    milestone: Option<Milestone>,
}

impl StoredEvent {
    /// An event that this process has produced.
    pub(super) fn new(number: i64, event: &RunEvent) -> Self {
        Self { frame: Frame { id: Some(number), ..Frame::of(event) }, milestone: Some(Milestone::of(event)) }
    }

    /// An event that was read from Postgres.
    pub(super) fn from_frame(frame: Frame) -> Self {
        Self { frame, milestone: None }
    }

    /// Stands in for this last event of a run. It is never sent: a follower reads the run itself in its place.
    pub(super) fn into_placeholder(self) -> Self {
        Self::from_frame(Frame { data: RawJson::of(&()), ..self.frame })
    }

    pub(super) fn is_placeholder(&self) -> bool {
        self.frame.data.as_str() == "null"
    }

    /// The size of the event's payload.
    pub(super) fn bytes(&self) -> usize {
        self.frame.data.as_bytes().len()
    }

    /// The event's position in the journal, from 1. A client can resume the stream after it.
    pub fn number(&self) -> i64 {
        self.frame.id.unwrap_or_default()
    }

    /// What the event means for the model's answer. The JSON is read only if this process did not produce the event.
    pub fn milestone(&self) -> Milestone {
        self.milestone.clone().unwrap_or_else(|| Milestone::read(&self.frame))
    }
}

/// What a stored event means to a reader that follows only the model's answer, such as the OpenAI front.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Milestone {
    /// The run has its tools.
    Started,
    /// The model is asked for a new turn.
    RoundStarted,
    /// The text of the current turn is void.
    TurnDiscarded,
    /// The model has finished a turn.
    TurnCompleted {
        /// The turn's whole text.
        text: String,
    },
    /// The run waits for somebody other than its client.
    ActionRequired,
    /// The run has ended with a stop reason.
    Completed(Box<Completion>),
    /// The run has ended with this error.
    Failed(Box<Failure>),
    /// The run was cancelled.
    Cancelled,
    /// The event is about something else, such as a call or an action.
    Other,
}

/// The fields of a [`Run`] that an OpenAI client is told of. [`Run`] describes them.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
#[non_exhaustive]
#[expect(missing_docs, reason = "they are those of `Run`")]
pub struct Completion {
    pub stop_reason: Option<StopReason>,
    pub output_text: String,
    pub model_used: String,
    pub function_calls: Vec<FunctionCall>,
    pub server_errors: Vec<ServerError>,
    pub tool_errors: Vec<ToolError>,
    pub usage: Usage,
}

impl From<&Run> for Completion {
    fn from(run: &Run) -> Self {
        Self {
            stop_reason: run.stop_reason,
            output_text: run.output_text.clone(),
            model_used: run.model_used.clone(),
            function_calls: run.function_calls.clone(),
            server_errors: run.server_errors.clone(),
            tool_errors: run.tool_errors.clone(),
            usage: run.usage,
        }
    }
}

impl Milestone {
    fn of(event: &RunEvent) -> Self {
        match event {
            RunEvent::Started { .. } => Self::Started,
            RunEvent::RoundStarted { .. } => Self::RoundStarted,
            RunEvent::MessageDiscarded { .. } => Self::TurnDiscarded,
            RunEvent::MessageCompleted { text, .. } => Self::TurnCompleted { text: text.clone() },
            RunEvent::ActionRequired(_) => Self::ActionRequired,
            RunEvent::Completed(run) => Self::Completed(Box::new(run.as_ref().into())),
            RunEvent::Failed(run) => Self::failed(run.error.clone()),
            RunEvent::Cancelled(_) => Self::Cancelled,
            _ => Self::Other,
        }
    }

    fn read(Frame { name, data, .. }: &Frame) -> Self {
        match name.as_str() {
            "run.started" => Self::Started,
            "round.started" => Self::RoundStarted,
            "message.discarded" => Self::TurnDiscarded,
            "message.completed" => Self::TurnCompleted { text: data.field("text").unwrap_or_default() },
            "action.required" => Self::ActionRequired,
            "run.completed" => match json::from_stored(data.as_bytes(), "event") {
                Ok(completion) => Self::Completed(completion),
                Err(error) => Self::Failed(Box::new(error.into())),
            },
            "run.failed" => Self::failed(data.field("error")),
            "run.cancelled" => Self::Cancelled,
            _ => Self::Other,
        }
    }

    fn failed(error: Option<Failure>) -> Self {
        let unreadable = || Error::new(Code::Internal, "the run failed, and its error cannot be read").into();
        Self::Failed(Box::new(error.unwrap_or_else(unreadable)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runs::{RunStatus, journal::Summary, store::RunHeader};

    fn ended_run(status: RunStatus, summary: Summary) -> Box<Run> {
        let header = RunHeader {
            id: "run_1".into(),
            conversation: "conv_1".into(),
            model: "p/m".into(),
            user: None,
            status,
            created_at: chrono::Utc::now(),
            finished_at: None,
        };
        Box::new(header.into_run(summary, None))
    }

    #[test]
    fn an_event_has_the_same_milestone_after_it_has_been_stored() {
        let usage = Usage { input_tokens: 3, total_tokens: 3, ..Usage::default() };
        let completed = Summary { stop_reason: Some(StopReason::MaxRounds), usage, ..Summary::default() };
        let failed = Summary { error: Some(Error::new(Code::Timeout, "late").into()), ..Summary::default() };
        let events = [
            RunEvent::Started { id: "run_1".into(), tools: 1, server_errors: vec![], unmatched_patterns: vec![] },
            RunEvent::RoundStarted { round: 1 },
            RunEvent::RequestRepaired { round: 1, repair: String::new(), reason: String::new() },
            RunEvent::MessageDiscarded { round: 1, reason: String::new() },
            RunEvent::MessageCompleted { round: 1, text: "hi".into(), usage, interrupted: false },
            RunEvent::Completed(ended_run(RunStatus::Completed, completed)),
            RunEvent::Failed(ended_run(RunStatus::Failed, failed)),
            RunEvent::Cancelled(ended_run(RunStatus::Cancelled, Summary::default())),
        ];
        for event in events {
            let produced = StoredEvent::new(1, &event);
            let read = StoredEvent::from_frame(produced.frame.clone());
            assert_eq!(format!("{:?}", read.milestone()), format!("{:?}", produced.milestone()));
        }
    }

    #[test]
    fn another_node_gets_only_the_frame() {
        let event = StoredEvent::new(2, &RunEvent::RoundStarted { round: 1 });
        assert_eq!(json::to_text(&event), r#"{"id":2,"name":"round.started","data":{"round":1}}"#);
    }
}
