//! Converts a run into a chat completion, or a run's events into a stream of completion chunks.

use std::time::SystemTime;

use bytes::Bytes;
use futures_util::{StreamExt, stream::BoxStream};
use serde_json::{Value, json};
use toolway_gateway::{
    Code, Error, Failure, RunId,
    records::usage::Usage,
    runs::{Milestone, Run, RunEvent, RunEvents, RunStreamItem, StopReason},
};

use super::error::error_json;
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
    /// The text that the model has written in the current turn.
    written: String,
    /// The text of the current turn that has been sent to the client.
    sent: String,
    /// Whether any turn has sent text.
    has_sent_text: bool,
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
    let mut chunker = Chunker {
        envelope,
        wants_usage,
        request_id: context::request_id(),
        written: String::new(),
        sent: String::new(),
        has_sent_text: false,
    };

    let lines = events.map(move |event| match event {
        Ok(event) => chunker.convert(event),
        Err(error) => chunker.error_lines(error.into()),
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
        match event {
            RunStreamItem::Live(RunEvent::ReasoningDelta { text }) => {
                return vec![self.delta(json!({"reasoning_content": text}), None)];
            }
            RunStreamItem::Live(RunEvent::TextDelta { text }) => self.written.push_str(&text),
            RunStreamItem::Live(RunEvent::TextSnapshot { text }) => self.written = text,
            RunStreamItem::Stored(stored) => match stored.milestone() {
                Milestone::Started => return vec![self.delta(json!({"role": "assistant", "content": ""}), None)],
                Milestone::RoundStarted => {
                    self.written.clear();
                    self.sent.clear();
                }
                Milestone::TurnDiscarded => self.written.clear(),
                Milestone::TurnCompleted { text } => self.written = text,
                Milestone::Completed { stop_reason, usage } => return self.final_lines(stop_reason, usage),
                Milestone::Failed(failure) => return self.error_lines(*failure),
                Milestone::Cancelled => return self.error_lines(cancelled()),
                _ => {}
            },
            _ => {}
        }
        self.take_unsent_text().map(|text| self.delta(json!({"content": text}), None)).into_iter().collect()
    }

    fn final_lines(&self, stop_reason: Option<StopReason>, usage: Usage) -> Vec<String> {
        let mut lines = vec![self.delta(json!({}), Some(finish_reason(stop_reason, &self.written)))];
        if self.wants_usage {
            lines.push(self.chunk("usage", usage_json(usage)));
        }
        lines.push("[DONE]".into());
        lines
    }

    /// Returns the text that the client has not received yet, and marks it as sent.
    ///
    /// Text that has been sent cannot be taken back. If a turn is retried and its text starts with what was already
    /// sent, only the rest is returned. Otherwise the text starts a new paragraph, as does that of each later turn.
    fn take_unsent_text(&mut self) -> Option<String> {
        if self.sent.starts_with(&self.written) {
            return None;
        }
        let text = match self.written.strip_prefix(&self.sent) {
            Some(rest) if !self.sent.is_empty() || !self.has_sent_text => rest.to_owned(),
            _ => format!("\n\n{}", self.written),
        };
        self.sent.clone_from(&self.written);
        self.has_sent_text = true;
        Some(text)
    }

    fn error_lines(&self, error: Failure) -> Vec<String> {
        vec![error_json(error, self.request_id.clone()).to_string()]
    }
}
