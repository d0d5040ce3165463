//! Turns a run, or its events, into OpenAI's answer.

use std::time::SystemTime;

use bytes::Bytes;
use futures_util::{StreamExt, stream::BoxStream};
use serde_json::{Value, json};
use toolway_gateway::{Code, Error, Failure, Frame, Frames, runs::Run};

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

pub(super) fn whole(run: &Run) -> Value {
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

struct Chunker {
    /// What all chunks have.
    envelope: Value,
    wants_usage: bool,
    request_id: String,
    /// The current turn's text: what the model has written, and what the client has been sent.
    written: String,
    sent: String,
    has_sent_text: bool,
}

pub(super) fn chunks(frames: Frames, id: String, model: String, wants_usage: bool) -> BoxStream<'static, Vec<Bytes>> {
    let created = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let envelope =
        json!({"id": id, "object": "chat.completion.chunk", "created": created, "model": model, "choices": []});
    let (written, sent, has_sent_text) = Default::default();
    let mut chunker =
        Chunker { envelope, wants_usage, request_id: context::request_id(), written, sent, has_sent_text };
    let lines = frames
        .map(move |frame| frame.and_then(|frame| chunker.take(&frame)).unwrap_or_else(|error| chunker.fail(error)));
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

    fn take(&mut self, frame: &Frame) -> Result<Vec<String>, Error> {
        let text = || frame.data.field::<String>("text").unwrap_or_default();
        let field = |key| frame.data.field::<Value>(key).unwrap_or_default();
        match frame.name.as_str() {
            "run.started" => return Ok(vec![self.delta(json!({"role": "assistant", "content": ""}), None)]),
            "reasoning.delta" => return Ok(vec![self.delta(json!({"reasoning_content": text()}), None)]),
            "round.started" => (self.written, self.sent) = Default::default(),
            "message.discarded" => self.written.clear(),
            "text.delta" => self.written.push_str(&text()),
            "text.snapshot" | "message.completed" => self.written = text(),
            "run.completed" => {
                let finish = self.delta(json!({}), Some(finish_reason(&field("stop_reason"), &self.written)));
                let usage = self.wants_usage.then(|| self.chunk("usage", usage(&field("usage"))));
                return Ok([finish].into_iter().chain(usage).chain(["[DONE]".into()]).collect());
            }
            "run.failed" | "run.cancelled" => {
                return Err(frame
                    .data
                    .field::<Failure>("error")
                    .map_or(Error::new(Code::Cancelled, "the run was cancelled"), Error::from));
            }
            _ => {}
        }
        Ok(self.unsent().map(|text| self.delta(json!({"content": text}), None)).into_iter().collect())
    }

    /// What was sent cannot be taken back. A repeated turn goes on where it matches, and is otherwise a new paragraph,
    /// as is each later turn.
    fn unsent(&mut self) -> Option<String> {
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

    fn fail(&self, error: Error) -> Vec<String> {
        vec![super::document(error, self.request_id.clone()).to_string()]
    }
}
