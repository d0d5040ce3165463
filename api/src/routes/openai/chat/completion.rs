//! Converts a run into a chat completion, or its pieces into a stream of completion chunks.

use serde_json::{Value, json};
use toolway_gateway::{
    records::usage::Usage,
    runs::{Completion, FunctionCall, Run, StopReason},
};

use crate::{
    context,
    routes::openai::{
        add_details,
        answer::{Answer, has_schema, is_cut_short},
        error::error_json,
        stream::{Encoder, Piece},
    },
};

fn finish_reason(completion: &Completion) -> &'static str {
    match completion.stop_reason {
        Some(StopReason::ToolCalls) => "tool_calls",
        _ if is_cut_short(completion) => "length",
        Some(StopReason::Refused) => "content_filter",
        _ => "stop",
    }
}

fn usage_json(usage: Usage) -> Value {
    let details = json!({"cached_tokens": usage.cache_read_tokens, "cache_write_tokens": usage.cache_write_tokens});
    json!({
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": details,
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    })
}

fn call_json(call: &FunctionCall) -> Value {
    json!({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}})
}

/// The members that a completion and its chunks share.
fn envelope(run: &Run, object: &str) -> Value {
    json!({"id": run.id, "object": object, "created": run.created_at.timestamp(), "model": run.model_used, "choices": []})
}

pub(super) fn from_run(run: &Run) -> Value {
    let completion = Completion::from(run);
    let mut message = match Answer::of(&completion, has_schema(run)) {
        Answer::Text(text) => json!({"role": "assistant", "content": text}),
        Answer::Refusal(text) => json!({"role": "assistant", "content": null, "refusal": text}),
        Answer::None => json!({"role": "assistant", "content": run.function_calls.is_empty().then_some("")}),
    };
    if !run.function_calls.is_empty() {
        message["tool_calls"] = run.function_calls.iter().map(call_json).collect();
    }

    let mut body = envelope(run, "chat.completion");
    body["choices"] = json!([{"index": 0, "message": message, "finish_reason": finish_reason(&completion)}]);
    body["usage"] = usage_json(run.usage);
    add_details(&mut body, &completion);
    body
}

pub(super) struct Chunker {
    envelope: Value,
    wants_usage: bool,
    request_id: String,
}

impl Chunker {
    pub(super) fn new(run: &Run, wants_usage: bool) -> Self {
        Self { envelope: envelope(run, "chat.completion.chunk"), wants_usage, request_id: context::request_id() }
    }

    fn chunk(&self, key: &str, value: Value) -> Value {
        let mut chunk = self.envelope.clone();
        chunk[key] = value;
        chunk
    }

    fn delta(&self, delta: Value, finish_reason: Option<&str>) -> Value {
        self.chunk("choices", json!([{"index": 0, "delta": delta, "finish_reason": finish_reason}]))
    }

    fn final_chunks(&mut self, completion: &Completion) -> Vec<Value> {
        self.envelope["model"] = completion.model_used.as_str().into();
        let mut chunks = Vec::new();
        for (index, call) in completion.function_calls.iter().enumerate() {
            let mut call = call_json(call);
            call["index"] = index.into();
            chunks.push(self.delta(json!({"tool_calls": [call]}), None));
        }

        let mut last = self.delta(json!({}), Some(finish_reason(completion)));
        add_details(&mut last, completion);
        chunks.push(last);
        if self.wants_usage {
            chunks.push(self.chunk("usage", usage_json(completion.usage)));
        }
        chunks
    }
}

impl Encoder for Chunker {
    fn encode(&mut self, piece: Piece) -> Vec<String> {
        let data = match piece {
            Piece::Started => vec![self.delta(json!({"role": "assistant", "content": ""}), None).to_string()],
            Piece::Reasoning(text) => vec![self.delta(json!({"reasoning_content": text}), None).to_string()],
            Piece::Text(text) => vec![self.delta(json!({"content": text}), None).to_string()],
            Piece::Refusal(text) => vec![self.delta(json!({"refusal": text}), None).to_string()],
            Piece::Completed(completion) => {
                self.final_chunks(&completion).iter().map(Value::to_string).chain(["[DONE]".into()]).collect()
            }
            Piece::Failed(failure) => vec![error_json(*failure, self.request_id.clone()).one_line().to_string()],
        };
        data.into_iter().map(|data| format!("data: {data}\n\n")).collect()
    }
}
