//! Anthropic's Messages API.

use serde_json::{Map, Value, json};

use crate::{
    Delta, Error, Kind, Message, Part, Prompt, Stop, Tool, ToolCall, ToolResult, Turn, Usage,
    adapter::{Adapter, OnDelta, append, parse, set_tools, string_or_empty, take},
    cache,
    memory::{members_memory_size, memory_size},
    meter::Progress,
    output_format, params,
    transcript::ensure_unique_ids,
};

const VERSION: &str = "2026-10-21";
/// The API requires `max_tokens`, so this is sent if the caller gives none.
const DEFAULT_MAX_TOKENS: u32 = 8192;
const MAX_BLOCKS: usize = 1024;

#[derive(Default)]
pub(crate) struct Anthropic {
    blocks: Vec<Block>,
    usage: Map<String, Value>,
    stop_reason: Option<String>,
    has_ended: bool,
}

/// One content block of the turn.
struct Block {
    /// The `index` by which later events refer to the block.
    index: u64,
    content: Value,
    /// For a `tool_use` block, the JSON text of its `input`, exactly as it was streamed.
    input: String,
}

impl Block {
    fn is_call(&self) -> bool {
        self.content["type"] == "tool_use"
    }

    fn to_call(&self) -> ToolCall {
        // Some servers put the whole input in the block's first event, and stream none of it.
        let is_unstreamed = self.input.is_empty() && self.content["input"] != json!({});
        let arguments = if is_unstreamed { self.content["input"].to_string() } else { self.input.clone() };
        ToolCall { id: string_or_empty(&self.content["id"]), name: string_or_empty(&self.content["name"]), arguments }
    }
}

impl Adapter for Anthropic {
    const PATH: &'static [&'static str] = &["v1", "messages"];
    const MODELS_PATH: &'static [&'static str] = &["v1", "models"];

    /// The key goes in two headers: the vendor's SDK sends it as a bearer token, and compatible servers look for it in
    /// `x-api-key`.
    fn headers(key: &str) -> Vec<(&'static str, String)> {
        let mut headers = Vec::new();
        if !key.is_empty() {
            headers.push(("authorization", format!("Bearer {key}")));
            headers.push(("x-api-key", key.to_owned()));
        }
        headers.push(("anthropic-version", VERSION.to_owned()));
        headers
    }

    fn write(prompt: &Prompt, body: &mut Map<String, Value>) {
        if let Some(format) = prompt.output_schema.and_then(output_format::for_anthropic) {
            params::set_member(body, "output_config", "format", format);
        }
        // Thinking counts against `max_tokens`, so its budget is added to our default.
        let thinking = body.get("thinking").and_then(|thinking| thinking["budget_tokens"].as_u64()).unwrap_or(0);
        body.entry("max_tokens").or_insert(thinking.saturating_add(DEFAULT_MAX_TOKENS.into()).into());

        body.insert("system".into(), prompt.instructions.into());
        body.insert("messages".into(), prompt.messages.iter().filter_map(write_message).collect());
        let write =
            |tool: &Tool| json!({"name": tool.name, "description": tool.description, "input_schema": tool.schema});
        set_tools(prompt, body, write, json!({"type": "none"}));
        cache::mark_blocks(body);
    }

    fn read(&mut self, data: &str, on_delta: OnDelta) -> Result<bool, Error> {
        let mut event = parse(data)?;
        let index = event["index"].as_u64().unwrap_or(0);
        match take(&mut event, "/type").as_str().unwrap_or_default() {
            "message_start" => self.record_usage(take(&mut event, "/message/usage")),
            "content_block_start" if self.blocks.len() >= MAX_BLOCKS => {
                return Err(Error::permanent(format!("the turn has more than {MAX_BLOCKS} blocks")));
            }
            "content_block_start" => {
                on_delta(Delta::Text(event["content_block"]["text"].as_str().unwrap_or_default()));
                self.blocks.push(Block { index, content: take(&mut event, "/content_block"), input: String::new() });
            }
            "content_block_delta" => self.read_delta(index, take(&mut event, "/delta"), on_delta),
            "message_delta" => {
                if let Some(reason) = event["delta"]["stop_reason"].as_str() {
                    self.stop_reason = Some(reason.to_owned());
                }
                self.record_usage(take(&mut event, "/usage"));
            }
            "message_stop" => self.has_ended = true,
            "error" => return Err(Error::in_stream(&event["error"])),
            _ => {}
        }
        Ok(self.has_ended)
    }

    fn collected_bytes(&self) -> usize {
        members_memory_size(&self.usage)
            + self.blocks.iter().map(|block| memory_size(&block.content) + block.input.len()).sum::<usize>()
    }

    fn progress(&self) -> Progress {
        Progress {
            reported: self.reported_usage(),
            argument_bytes: self.blocks.iter().map(|block| block.input.len()).sum(),
        }
    }

    fn finish(mut self) -> Result<Turn, Error> {
        let has_calls = self.blocks.iter().any(Block::is_call);
        let stop = match self.stop_reason.as_deref() {
            _ if !self.has_ended => return Err(Error::cut_off()),
            Some(reason @ ("schema_enforcement_failed" | "pause_turn")) => return Err(Error::unusable_turn(reason)),
            Some("tool_use") if !has_calls => return Err(Error::missing_call()),
            Some("model_context_window_exceeded") if self.blocks.is_empty() => {
                return Err(Error::in_stream(&json!({"code": 400, "message": "the prompt fills the context window"})));
            }
            Some("max_tokens" | "model_context_window_exceeded") => Stop::Length,
            Some("refusal") => Stop::Refused,
            _ => Stop::Finished,
        };

        let text = self.blocks.iter().map(|block| string_or_empty(&block.content["text"])).collect();
        let mut calls: Vec<_> = self.blocks.iter().filter(|block| block.is_call()).map(Block::to_call).collect();
        ensure_unique_ids(&mut calls);

        // The blocks are sent back in later requests, so make each call one that the API accepts.
        for (block, call) in self.blocks.iter_mut().filter(|block| block.is_call()).zip(&calls) {
            block.content["id"] = safe_id(&call.id).into();
            block.content["name"] = call.safe_name().into();
            block.content["input"] = input_of(call);
        }

        let usage = self.reported_usage();
        let native = self.blocks.into_iter().map(|block| block.content).filter(|block| !is_blank(block)).collect();
        Ok(Turn { text, calls, stop, usage, native: Some((Kind::Anthropic, native)), ..Turn::default() })
    }
}

impl Anthropic {
    fn reported_usage(&self) -> Usage {
        // Anthropic's `input_tokens` leaves out the tokens that were read from the cache or written to it. Ours
        // includes them.
        let count = |key| self.usage.get(key).and_then(Value::as_u64).unwrap_or(0);
        let cached_input_tokens = count("cache_read_input_tokens");
        let cache_write_tokens = count("cache_creation_input_tokens");
        Usage {
            input_tokens: count("input_tokens").saturating_add(cache_write_tokens).saturating_add(cached_input_tokens),
            output_tokens: count("output_tokens"),
            cached_input_tokens,
            cache_write_tokens,
            ..Usage::default()
        }
    }

    /// The counts are running totals, so a later one replaces an earlier.
    fn record_usage(&mut self, usage: Value) {
        if let Value::Object(usage) = usage {
            self.usage.extend(usage.into_iter().filter(|(_, count)| !count.is_null()));
        }
    }

    fn read_delta(&mut self, index: u64, mut delta: Value, on_delta: OnDelta) {
        let block = self.blocks.iter_mut().rfind(|block| block.index == index);
        let Some(Block { content: Value::Object(content), input, .. }) = block else {
            return;
        };

        let mut add = |key: &str, piece: Value| append(content.entry(key).or_insert(Value::Null), piece);
        match delta["type"].as_str().unwrap_or_default() {
            "text_delta" => {
                on_delta(Delta::Text(delta["text"].as_str().unwrap_or_default()));
                add("text", take(&mut delta, "/text"));
            }
            "thinking_delta" => {
                on_delta(Delta::Reasoning(delta["thinking"].as_str().unwrap_or_default()));
                add("thinking", take(&mut delta, "/thinking"));
            }
            "signature_delta" => add("signature", take(&mut delta, "/signature")),
            "citations_delta" => add("citations", json!([delta["citation"]])),
            "input_json_delta" => input.push_str(delta["partial_json"].as_str().unwrap_or_default()),
            _ => {}
        }
    }
}

/// Whether a block must be left out of a request. The API produces empty text blocks, but refuses to take them back.
fn is_blank(block: &Value) -> bool {
    !block.is_object() || block["text"].as_str().is_some_and(|text| text.trim().is_empty())
}

/// A call id with only the characters that this API accepts. An id from another provider can have others.
fn safe_id(id: &str) -> String {
    id.replace(|character: char| !character.is_ascii_alphanumeric() && character != '-', "_")
}

fn input_of(call: &ToolCall) -> Value {
    serde_json::from_str(call.safe_arguments()).unwrap_or_default()
}

/// `None` for a message without content, which the API would refuse.
fn write_message(message: &Message) -> Option<Value> {
    let (role, content) = match message {
        Message::User(parts) => ("user", write_parts(parts).into()),
        Message::Assistant(turn) => {
            ("assistant", turn.native(Kind::Anthropic).cloned().unwrap_or_else(|| write_turn(turn)))
        }
        Message::Results(results) => {
            let write = |result: &ToolResult| {
                // A result with `is_error` may hold only text. A failure with an image says in its text that it failed
                // instead.
                let is_error = result.is_error && !result.parts.iter().any(Part::is_supported_attachment);
                let content =
                    if is_error { write_parts(&result.parts) } else { write_parts(&result.parts_with_error_prefix()) };
                let id = safe_id(&result.call_id);
                json!({"type": "tool_result", "tool_use_id": id, "content": content, "is_error": is_error})
            };
            ("user", results.iter().map(write).collect())
        }
    };
    (content != json!([])).then(|| json!({"role": role, "content": content}))
}

fn write_turn(turn: &Turn) -> Value {
    let write = |call: &ToolCall| {
        let id = safe_id(&call.id);
        json!({"type": "tool_use", "id": id, "name": call.safe_name(), "input": input_of(call)})
    };
    write_parts(&[Part::Text(turn.text.clone())]).into_iter().chain(turn.calls.iter().map(write)).collect()
}

fn write_parts(parts: &[Part]) -> Vec<Value> {
    let source = |media_type: &str, data: &str| json!({"type": "base64", "media_type": media_type, "data": data});
    let write = |part: &Part| match (part, part.supported_image()) {
        (Part::Pdf { name, data }, _) => {
            json!({"type": "document", "title": name, "source": source("application/pdf", data)})
        }
        (_, Some((media_type, data))) => json!({"type": "image", "source": source(media_type, data)}),
        (_, None) => json!({"type": "text", "text": part.text()}),
    };
    parts.iter().map(write).filter(|block| !is_blank(block)).collect()
}
