//! Converts a run into a chat completion, or a run's events into a stream of completion chunks.

use std::time::SystemTime;

use bytes::Bytes;
use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use serde_json::{Value, json};
use toolway_gateway::{
    Code, Error, Failure, RunId,
    egress::MAX_UNCOUNTED_BYTES,
    records::usage::Usage,
    runs::{Milestone, Run, RunEvent, RunEvents, RunStreamItem, StopReason},
};

use super::{error::error_json, sent_text::SentText};
use crate::context;

fn finish_reason(stop_reason: Option<StopReason>, text: &str) -> &'static str {
    match stop_reason {
        Some(StopReason::MaxTokens | StopReason::Timeout) => "length",
        Some(StopReason::MaxRounds) if text.trim().is_empty() => "length",
        Some(StopReason::Refused) => "content_filter",
        _ => "stop",
    }
}

fn usage_json(usage: Usage) -> Value {
    json!({
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_input_tokens},
    })
}

pub(super) fn cancelled() -> Failure {
    Error::new(Code::Cancelled, "the run was cancelled").into()
}

pub(super) fn from_run(run: &Run) -> Value {
    let message = json!({"role": "assistant", "content": run.output_text});
    let finish_reason = finish_reason(run.stop_reason, &run.output_text);
    json!({
        "id": run.id,
        "object": "chat.completion",
        "created": run.created_at.timestamp(),
        "model": run.request.as_ref().map(|request| &request.model),
        "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
        "usage": usage_json(run.usage),
    })
}

/// Converts a run's events into completion chunks.
struct Chunker {
    /// The fields that all chunks share.
    envelope: Value,
    wants_usage: bool,
    request_id: String,
    text: SentText,
}

pub(super) fn chunks(
    events: RunEvents,
    id: &RunId,
    model: String,
    wants_usage: bool,
) -> BoxStream<'static, Vec<Bytes>> {
    let created = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let envelope =
        json!({"id": id, "object": "chat.completion.chunk", "created": created, "model": model, "choices": []});
    let chunker = Chunker { envelope, wants_usage, request_id: context::request_id(), text: SentText::default() };
    let memory = context::memory_for_stream();

    let lines = stream::unfold(Some((events, chunker, memory)), async |state| {
        let (mut events, mut chunker, memory) = state?;
        let lines = match events.next().await? {
            Ok(event) => chunker.convert(event),
            Err(error) => chunker.error_lines(error.into()),
        };
        match memory.resize(chunker.text.kept_bytes().saturating_sub(MAX_UNCOUNTED_BYTES)) {
            Ok(()) => Some((lines, Some((events, chunker, memory)))),
            Err(error) => Some((chunker.error_lines(error.into()), None)),
        }
    });
    let lines = lines.filter(|lines| std::future::ready(!lines.is_empty()));
    lines.map(|lines| lines.into_iter().map(|line| format!("data: {line}\n\n").into()).collect()).boxed()
}

impl Chunker {
    fn chunk(&self, key: &str, value: Value) -> String {
        let mut chunk = self.envelope.clone();
        chunk[key] = value;
        chunk.to_string()
    }

    fn delta(&self, delta: Value, finish_reason: Option<&str>) -> String {
        self.chunk("choices", json!([{"index": 0, "delta": delta, "finish_reason": finish_reason}]))
    }

    /// Returns the `data:` lines to send for one event of the run.
    fn convert(&mut self, event: RunStreamItem) -> Vec<String> {
        let new_text = match event {
            RunStreamItem::Live(RunEvent::ReasoningDelta { text }) => {
                return vec![self.delta(json!({"reasoning_content": text}), None)];
            }
            RunStreamItem::Live(RunEvent::TextDelta { text }) => self.text.append(&text),
            RunStreamItem::Live(RunEvent::TextSnapshot { text }) => self.text.replace(&text),
            RunStreamItem::Stored(stored) => match stored.milestone() {
                Milestone::Started => return vec![self.delta(json!({"role": "assistant", "content": ""}), None)],
                Milestone::RoundStarted => {
                    self.text.begin_turn();
                    None
                }
                Milestone::TurnDiscarded => {
                    self.text.discard_attempt();
                    None
                }
                Milestone::TurnCompleted { text } => self.text.complete(&text),
                Milestone::Completed { stop_reason, usage } => return self.final_lines(stop_reason, usage),
                Milestone::Failed(failure) => return self.error_lines(*failure),
                Milestone::Cancelled => return self.error_lines(cancelled()),
                _ => None,
            },
            _ => None,
        };
        new_text.map(|text| self.delta(json!({"content": text}), None)).into_iter().collect()
    }

    fn final_lines(&self, stop_reason: Option<StopReason>, usage: Usage) -> Vec<String> {
        let mut lines = vec![self.delta(json!({}), Some(finish_reason(stop_reason, self.text.written())))];
        if self.wants_usage {
            lines.push(self.chunk("usage", usage_json(usage)));
        }
        lines.push("[DONE]".into());
        lines
    }

    fn error_lines(&self, error: Failure) -> Vec<String> {
        vec![error_json(error, self.request_id.clone()).to_string()]
    }
}
