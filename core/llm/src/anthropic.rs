//! Anthropic's Messages API.

use serde_json::{Map, Value, json};

use crate::{
    Delta, Error, Kind, Message, Part, Prompt, Stop, Tool, ToolCall, Turn, Usage,
    adapter::{Adapter, OnDelta, append, parse, rename, set_tools, take, word},
    gauge::{weigh, weigh_members},
    transcript::settle_ids,
};

const VERSION: &str = "2026-10-21";
/// The API has no default of its own.
const DEFAULT_MAX_TOKENS: u32 = 8192;
const MAX_BLOCKS: usize = 1024;

#[derive(Default)]
pub(crate) struct Anthropic {
    /// Each content block, with its index and the characters of its `input`.
    blocks: Vec<(u64, Value, String)>,
    usage: Map<String, Value>,
    stop_reason: Option<String>,
    has_ended: bool,
}

impl Adapter for Anthropic {
    const PATH: &'static [&'static str] = &["v1", "messages"];
    const MODELS_PATH: &'static [&'static str] = &["v1", "models"];

    /// The vendor's SDK sends the key as a bearer token, and compatible servers look for it in `x-api-key`.
    fn headers(key: &str) -> Vec<(&'static str, String)> {
        let key = [("authorization", format!("Bearer {key}")), ("x-api-key", key.to_owned())]
            .into_iter()
            .filter(|_| !key.is_empty());
        key.chain([("anthropic-version", VERSION.to_owned())]).collect()
    }

    fn write(prompt: &Prompt, body: &mut Map<String, Value>) {
        rename(body, &["max_completion_tokens", "max_output_tokens"], "max_tokens");
        if let Some(stop) = body.shift_remove("stop") {
            body.insert("stop_sequences".into(), if stop.is_string() { json!([stop]) } else { stop });
        }
        // Thinking counts against the limit.
        let thinking = body.get("thinking").and_then(|thinking| thinking["budget_tokens"].as_u64()).unwrap_or(0);
        body.entry("max_tokens").or_insert(thinking.saturating_add(DEFAULT_MAX_TOKENS.into()).into());
        body.insert("system".into(), prompt.instructions.into());
        body.insert("messages".into(), prompt.messages.iter().filter_map(write_message).collect());
        let write = |it: &Tool| json!({"name": it.name, "description": it.description, "input_schema": it.schema});
        set_tools(prompt, body, write, json!({"type": "none"}));
    }

    fn read(&mut self, data: &str, on_delta: OnDelta) -> Result<bool, Error> {
        let mut event = parse(data)?;
        let index = event["index"].as_u64().unwrap_or(0);
        match take(&mut event, "/type").as_str().unwrap_or_default() {
            "message_start" => self.note_usage(take(&mut event, "/message/usage")),
            "content_block_start" if self.blocks.len() >= MAX_BLOCKS => {
                return Err(Error::lasting(format!("the turn has more than {MAX_BLOCKS} blocks")));
            }
            "content_block_start" => {
                on_delta(Delta::Text(event["content_block"]["text"].as_str().unwrap_or_default()));
                self.blocks.push((index, take(&mut event, "/content_block"), String::new()));
            }
            "content_block_delta" => self.read_delta(index, take(&mut event, "/delta"), on_delta),
            "message_delta" => {
                self.stop_reason =
                    event["delta"]["stop_reason"].as_str().map(str::to_owned).or(self.stop_reason.take());
                self.note_usage(take(&mut event, "/usage"));
            }
            "message_stop" => self.has_ended = true,
            "error" => return Err(Error::in_stream(&event["error"])),
            _ => {}
        }
        Ok(self.has_ended)
    }

    fn weight(&self) -> usize {
        weigh_members(&self.usage)
            + self.blocks.iter().map(|(_, block, input)| weigh(block) + input.len()).sum::<usize>()
    }

    fn progress(&self) -> (Usage, usize) {
        (self.counted(), self.blocks.iter().map(|(_, _, input)| input.len()).sum())
    }

    fn finish(mut self) -> Result<Turn, Error> {
        let has_calls = self.blocks.iter().any(|(_, block, _)| block["type"] == "tool_use");
        let stop = match self.stop_reason.as_deref() {
            _ if !self.has_ended => return Err(Error::cut_off()),
            Some(reason @ ("schema_enforcement_failed" | "pause_turn")) => return Err(Error::spoiled(reason)),
            Some("tool_use") if !has_calls => return Err(Error::lost_call()),
            Some("model_context_window_exceeded") if self.blocks.is_empty() => {
                return Err(Error::in_stream(&json!({"code": 400, "message": "the prompt fills the context window"})));
            }
            Some("max_tokens" | "model_context_window_exceeded") => Stop::Length,
            Some("refusal") => Stop::Refused,
            _ => Stop::Finished,
        };
        let text = self.blocks.iter().map(|(_, block, _)| word(&block["text"])).collect();
        let mut uses: Vec<_> = self.blocks.iter_mut().filter(|(_, block, _)| block["type"] == "tool_use").collect();
        let call = |(_, block, input): &&mut (u64, Value, String)| {
            let arguments = if input.is_empty() && block["input"] != json!({}) {
                block["input"].to_string()
            } else {
                input.clone()
            };
            ToolCall { id: word(&block["id"]), name: word(&block["name"]), arguments }
        };
        let mut calls: Vec<_> = uses.iter().map(call).collect();
        settle_ids(&mut calls);
        for ((_, block, _), call) in uses.iter_mut().zip(&calls) {
            block["id"] = safe_id(&call.id).into();
            block["name"] = call.safe_name().into();
            block["input"] = input_of(call);
        }
        let usage = self.counted();
        let native = self.blocks.into_iter().map(|(_, block, _)| block).filter(|block| !is_blank(block)).collect();
        Ok(Turn { text, calls, stop, usage, native: Some((Kind::Anthropic, native)), ..Turn::default() })
    }
}

impl Anthropic {
    fn counted(&self) -> Usage {
        // `input_tokens` leaves out what was read from the cache or written to it.
        let count = |key| self.usage.get(key).and_then(Value::as_u64).unwrap_or(0);
        let cached_input_tokens = count("cache_read_input_tokens");
        let input_tokens = count("input_tokens")
            .saturating_add(count("cache_creation_input_tokens"))
            .saturating_add(cached_input_tokens);
        Usage { input_tokens, output_tokens: count("output_tokens"), cached_input_tokens, estimated_tokens: 0 }
    }

    /// The counts are running totals, so a later one replaces an earlier.
    fn note_usage(&mut self, usage: Value) {
        if let Value::Object(usage) = usage {
            self.usage.extend(usage.into_iter().filter(|(_, count)| !count.is_null()));
        }
    }

    fn read_delta(&mut self, index: u64, mut delta: Value, on_delta: OnDelta) {
        let Some((_, Value::Object(block), input)) = self.blocks.iter_mut().rfind(|(at, ..)| *at == index) else {
            return;
        };
        let mut add = |key: &str, piece: Value| append(block.entry(key).or_insert(Value::Null), piece);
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

/// The API writes empty text blocks, and refuses to read them.
fn is_blank(block: &Value) -> bool {
    !block.is_object() || block["text"].as_str().is_some_and(|text| text.trim().is_empty())
}

/// Another provider's ids can hold characters that this one refuses.
fn safe_id(id: &str) -> String {
    id.replace(|character: char| !character.is_ascii_alphanumeric() && character != '-', "_")
}

fn input_of(call: &ToolCall) -> Value {
    serde_json::from_str(call.sound_arguments()).unwrap_or_default()
}

fn write_message(message: &Message) -> Option<Value> {
    let (role, content) = match message {
        Message::User(parts) => ("user", write_parts(parts).into()),
        Message::Assistant(turn) => {
            ("assistant", turn.native(Kind::Anthropic).cloned().unwrap_or_else(|| write_turn(turn)))
        }
        Message::Results(results) => {
            let write = |result: &crate::ToolResult| {
                // The API takes only text in a result that is marked as an error.
                let is_marked = result.is_error && result.parts.iter().all(|part| part.common_image().is_none());
                let content = if is_marked { write_parts(&result.parts) } else { write_parts(&result.marked_parts()) };
                let id = safe_id(&result.call_id);
                json!({"type": "tool_result", "tool_use_id": id, "content": content, "is_error": is_marked})
            };
            ("user", results.iter().map(write).collect())
        }
    };
    (content != json!([])).then(|| json!({"role": role, "content": content}))
}

fn write_turn(turn: &Turn) -> Value {
    let write = |call: &ToolCall| {
        let (id, input) = (safe_id(&call.id), input_of(call));
        json!({"type": "tool_use", "id": id, "name": call.safe_name(), "input": input})
    };
    write_parts(&[Part::Text(turn.text.clone())]).into_iter().chain(turn.calls.iter().map(write)).collect()
}

fn write_parts(parts: &[Part]) -> Vec<Value> {
    let write = |part: &Part| match part.common_image() {
        Some((media_type, data)) => {
            json!({"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}})
        }
        None => json!({"type": "text", "text": part.text()}),
    };
    parts.iter().map(write).filter(|block| !is_blank(block)).collect()
}
