//! Converts a run into a chat completion, or a run's events into a stream of completion chunks.

use std::time::SystemTime;

use bytes::Bytes;
use futures_util::{StreamExt, stream::BoxStream};
use serde_json::{Value, json};
use toolway_gateway::{Code, Error, Failure, Frame, Frames, runs::Run};

use super::error::error_json;
use crate::context;

fn finish_reason(stop_reason: &Value, text: &str) -> &'static str {
    match stop_reason.as_str() {
        Some("max_tokens" | "timeout") => "length",
        Some("max_rounds") if text.trim().is_empty() => "length",
        Some("refused") => "content_filter",
        _ => "stop",
    }
}

fn usage(usage: &Value) -> Value {
    json!({
        "prompt_tokens": usage["input_tokens"],
        "completion_tokens": usage["output_tokens"],
        "total_tokens": usage["total_tokens"],
        "prompt_tokens_details": {"cached_tokens": usage["cached_input_tokens"]},
    })
}

pub(super) fn from_run(run: &Run) -> Value {
    let message = json!({"role": "assistant", "content": run.output_text});
    let finish_reason = finish_reason(&json!(run.stop_reason), &run.output_text);
    json!({
        "id": run.id,
        "object": "chat.completion",
        "created": run.created_at.timestamp(),
        "model": run.request.as_ref().map(|request| &request.model),
        "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
        "usage": usage(&json!(run.usage)),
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

pub(super) fn chunks(frames: Frames, id: String, model: String, wants_usage: bool) -> BoxStream<'static, Vec<Bytes>> {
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

    let lines = frames.map(move |frame| {
        frame.and_then(|frame| chunker.convert(&frame)).unwrap_or_else(|error| chunker.error_lines(error))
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
    fn convert(&mut self, frame: &Frame) -> Result<Vec<String>, Error> {
        let text = || frame.data.field::<String>("text").unwrap_or_default();
        let field = |key| frame.data.field::<Value>(key).unwrap_or_default();
        match frame.name.as_str() {
            "run.started" => return Ok(vec![self.delta(json!({"role": "assistant", "content": ""}), None)]),
            "reasoning.delta" => return Ok(vec![self.delta(json!({"reasoning_content": text()}), None)]),
            "round.started" => {
                self.written.clear();
                self.sent.clear();
            }
            "message.discarded" => self.written.clear(),
            "text.delta" => self.written.push_str(&text()),
            "text.snapshot" | "message.completed" => self.written = text(),
            "run.completed" => {
                let finish = self.delta(json!({}), Some(finish_reason(&field("stop_reason"), &self.written)));
                let mut lines = vec![finish];
                if self.wants_usage {
                    lines.push(self.chunk("usage", usage(&field("usage"))));
                }
                lines.push("[DONE]".into());
                return Ok(lines);
            }
            "run.failed" | "run.cancelled" => {
                return Err(frame
                    .data
                    .field::<Failure>("error")
                    .map_or(Error::new(Code::Cancelled, "the run was cancelled"), Error::from));
            }
            _ => {}
        }
        Ok(self.take_unsent_text().map(|text| self.delta(json!({"content": text}), None)).into_iter().collect())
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

    fn error_lines(&self, error: Error) -> Vec<String> {
        vec![error_json(error, self.request_id.clone()).to_string()]
    }
}
