//! OpenAI's Chat Completions, read leniently enough for the servers that copy it.

mod ending;
mod reasoning;

use serde::Deserialize;
use serde_json::{Map, Value, json, value::RawValue};

use self::ending::Ending;
use crate::{
    Delta, Error, Kind, Message, Part, Prompt, Stop, ToolCall, Turn, Usage,
    adapter::{Adapter, OnDelta, append, set_tools},
    gauge::{weigh, weigh_members},
    provider::MAX_CALLS_PER_TURN,
    transcript::settle_ids,
};

#[derive(Default)]
pub(crate) struct OpenAiChat {
    turn: Turn,
    /// Beside each call: its `index`, and the members that we do not know, such as Gemini's `extra_content`.
    call_extras: Vec<(Option<u64>, Map<String, Value>)>,
    /// The message's members that we do not know, such as DeepSeek's `reasoning_content`.
    extras: Map<String, Value>,
    /// Mistral's reasoning models write `content` as a list of chunks.
    chunks: Vec<Value>,
    /// Whether `content` was ever anything but null.
    has_content: bool,
    ending: Option<Ending>,
}

#[derive(Deserialize)]
struct Chunk<'a> {
    #[serde(borrow)]
    choices: Option<Vec<Choice<'a>>>,
    usage: Option<Value>,
    error: Option<Value>,
}

#[derive(Deserialize)]
struct Choice<'a> {
    index: Option<u64>,
    #[serde(borrow)]
    delta: Option<&'a RawValue>,
    /// In place of `delta`, where a server answers whole.
    #[serde(borrow)]
    message: Option<&'a RawValue>,
    finish_reason: Option<String>,
    /// OpenRouter has the reason of the provider behind it here.
    native_finish_reason: Option<String>,
    error: Option<Value>,
}

/// Read apart from the rest, since arguments that come as an object must keep their characters.
#[derive(Deserialize)]
struct RawCalls<'a> {
    #[serde(borrow)]
    tool_calls: Vec<RawCall<'a>>,
}

#[derive(Deserialize)]
struct RawCall<'a> {
    #[serde(borrow)]
    function: Option<RawFunction<'a>>,
}

#[derive(Deserialize)]
struct RawFunction<'a> {
    name: Option<String>,
    #[serde(borrow)]
    arguments: Option<&'a RawValue>,
}

impl Adapter for OpenAiChat {
    const PATH: &'static [&'static str] = &["chat", "completions"];

    fn write(prompt: &Prompt, body: &mut Map<String, Value>) {
        let system = prompt.instructions.map(|text| json!({"role": "system", "content": text}));
        let messages: Value = system.into_iter().chain(prompt.messages.iter().flat_map(write_message)).collect();
        body.insert("messages".into(), messages);
        let write = |tool: &crate::Tool| {
            let function = json!({"name": tool.name, "description": tool.description, "parameters": tool.schema});
            json!({"type": "function", "function": function})
        };
        set_tools(prompt, body, write, "none".into());
    }

    fn read(&mut self, data: &str, on_delta: OnDelta) -> Result<bool, Error> {
        if data.trim() == "[DONE]" {
            self.ending.get_or_insert(Ending::Unstated);
            return Ok(true);
        }
        let chunk: Chunk = serde_json::from_str(data).map_err(Error::malformed)?;
        if let Some(error) = chunk.error {
            return Err(Error::in_stream(&error));
        }
        if let Some(usage) = chunk.usage {
            self.turn.usage = read_usage(&usage);
        }
        for choice in chunk.choices.into_iter().flatten().filter(|choice| choice.index.unwrap_or(0) == 0) {
            if let Some(delta) = choice.delta.or(choice.message) {
                self.read_delta(delta.get(), on_delta).map_err(Error::malformed)?;
            }
            if let Some(error) = choice.error {
                return Err(Error::in_stream(&error));
            }
            if let Some(reason) = choice.finish_reason.filter(|reason| !reason.is_empty()) {
                let ending = Ending::read(&reason, choice.native_finish_reason.as_deref());
                // Some servers repeat a plain `stop` in the chunk with the usage.
                if self.ending.is_none() || ending != Ending::Stop(Stop::Finished) {
                    self.ending = Some(ending);
                }
            }
        }
        Ok(false)
    }

    fn weight(&self) -> usize {
        let arguments = self.turn.calls.iter().map(|call| call.arguments.len());
        let extras = self.call_extras.iter().map(|(_, extras)| extras).chain([&self.extras]).map(weigh_members);
        arguments.chain(extras).chain(self.chunks.iter().map(weigh)).sum()
    }

    fn progress(&self) -> (Usage, usize) {
        (self.turn.usage, self.turn.calls.iter().map(|call| call.arguments.len()).sum())
    }

    fn finish(mut self) -> Result<Turn, Error> {
        match self.ending.take().ok_or_else(Error::cut_off)? {
            Ending::Spoiled(reason) => return Err(Error::spoiled(&reason)),
            Ending::Calls if self.turn.calls.is_empty() => return Err(Error::lost_call()),
            // The stream may have been cut just before the arguments. The call is refused, and the model is told.
            Ending::Unstated if self.turn.calls.last().is_some_and(|last| last.arguments.trim().is_empty()) => {
                self.turn.stop = Stop::Length;
            }
            Ending::Calls | Ending::Unstated | Ending::Stop(Stop::Finished) => {}
            Ending::Stop(stop) => self.turn.stop = stop,
        }
        self.drop_repeated_calls();
        settle_ids(&mut self.turn.calls);
        let mut native = write_turn(&self.turn);
        if self.chunks.iter().any(|chunk| chunk["type"] != "text") {
            native["content"] = self.chunks.into();
        } else if self.has_content {
            // Some servers refuse an empty text and others a null, but each takes back what it wrote.
            native["content"] = self.turn.text.clone().into();
        }
        let calls = native.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
        for (call, (_, extras)) in calls.filter_map(Value::as_object_mut).zip(self.call_extras) {
            call.extend(extras);
        }
        for (key, value) in self.extras {
            native[key] = value;
        }
        Ok(Turn { native: Some((Kind::OpenAiChat, native)), ..self.turn })
    }
}

impl OpenAiChat {
    fn read_delta(&mut self, delta: &str, on_delta: OnDelta) -> serde_json::Result<()> {
        for (key, value) in serde_json::from_str::<Map<String, Value>>(delta)? {
            self.has_content |= key == "content" && !value.is_null();
            match (key.as_str(), value) {
                ("role" | "index", _) | (_, Value::Null) => {}
                ("content", Value::Array(chunks)) => chunks.into_iter().for_each(|it| self.read_chunk(it, on_delta)),
                ("content", Value::String(text)) => self.read_chunk(json!({"type": "text", "text": text}), on_delta),
                ("refusal", Value::String(text)) if !text.is_empty() => {
                    self.turn.stop = Stop::Refused;
                    self.read_chunk(json!({"type": "text", "text": text}), on_delta);
                }
                ("tool_calls", Value::Array(calls)) => {
                    let raw = serde_json::from_str::<RawCalls>(delta)?.tool_calls;
                    calls.into_iter().zip(raw).for_each(|(call, raw)| self.read_call(call, raw.function));
                }
                ("reasoning_details" | "thinking_blocks", Value::Array(fragments)) => {
                    if let Value::Array(blocks) = self.extras.entry(key).or_insert(json!([])) {
                        fragments.into_iter().for_each(|fragment| reasoning::join(blocks, fragment));
                    }
                }
                (_, value) => {
                    if let ("reasoning_content" | "reasoning", Some(text)) = (key.as_str(), value.as_str()) {
                        on_delta(Delta::Reasoning(text));
                    }
                    append(self.extras.entry(key).or_insert(Value::Null), value);
                }
            }
        }
        Ok(())
    }

    fn read_chunk(&mut self, mut chunk: Value, on_delta: OnDelta) {
        if let Some(text) = chunk["text"].as_str() {
            self.turn.text.push_str(text);
            on_delta(Delta::Text(text));
        }
        for thought in chunk["thinking"].as_array().into_iter().flatten() {
            on_delta(Delta::Reasoning(thought["text"].as_str().unwrap_or_default()));
        }
        // A chunk holds its content under the name of its type.
        let kind = chunk["type"].as_str().unwrap_or_default().to_owned();
        match self.chunks.last_mut() {
            Some(last) if last["type"] == *kind && matches!(kind.as_str(), "text" | "thinking") => {
                append(&mut last[&kind], chunk[&kind].take());
            }
            _ if chunk["text"] == "" => {}
            _ => self.chunks.push(chunk),
        }
    }

    /// Some servers send one call at several indexes. It must run once.
    fn drop_repeated_calls(&mut self) {
        let calls = &mut self.turn.calls;
        for at in (0..calls.len()).rev() {
            if !calls[at].id.is_empty() && calls[..at].contains(&calls[at]) {
                calls.remove(at);
                self.call_extras.remove(at);
            }
        }
    }

    /// A new id opens a call. Without one, the index says which call goes on; without that, the last does.
    fn read_call(&mut self, call: Value, function: Option<RawFunction>) {
        let (Value::Object(mut call), ..=MAX_CALLS_PER_TURN) = (call, self.turn.calls.len()) else { return };
        let id = call.get("id").and_then(Value::as_str).unwrap_or_default().to_owned();
        let index = call.get("index").and_then(Value::as_u64);
        let (name, arguments) = function.map_or((None, None), |function| (function.name, function.arguments));
        let name = name.unwrap_or_default();
        let calls = &mut self.turn.calls;
        let piece = arguments.map(|raw| serde_json::from_str(raw.get()).unwrap_or_else(|_| raw.get().to_owned()));
        let mut at_index = (0..calls.len()).filter(|&at| index.is_none() || self.call_extras[at].0 == index);
        // Some servers make up a new id for each piece of the arguments.
        let goes_on = |at: &usize| {
            let is_unfinished = index.is_some() && !calls[*at].arguments.ends_with('}');
            piece.as_ref().is_some_and(|it| !it.is_empty()) && (name.is_empty() || is_unfinished)
        };
        let latest = at_index.clone().next_back();
        let continued = at_index.rfind(|&at| id.is_empty() || calls[at].id == id).or(latest.filter(goes_on));
        // Servers that send no ids, or the same for all, send each call whole.
        let is_another = |at: &usize| {
            let starts_anew =
                calls[*at].arguments.ends_with('}') && piece.as_ref().is_some_and(|it| it.starts_with('{'));
            !name.is_empty() && (starts_anew || (!calls[*at].name.is_empty() && calls[*at].name != name))
        };
        let at = continued.filter(|at| !is_another(at)).unwrap_or_else(|| {
            calls.push(ToolCall { id, ..ToolCall::default() });
            self.call_extras.push((index, Map::new()));
            calls.len() - 1
        });
        if !name.is_empty() {
            calls[at].name = name;
        }
        calls[at].arguments.push_str(&piece.unwrap_or_default());
        call.retain(|key, value| !value.is_null() && !matches!(key.as_str(), "id" | "index" | "type" | "function"));
        self.call_extras[at].1.extend(call);
    }
}

fn read_usage(usage: &Value) -> Usage {
    let count = |pointer| usage.pointer(pointer).and_then(Value::as_u64).unwrap_or(0);
    let input_tokens = count("/prompt_tokens");
    Usage {
        input_tokens,
        // Gemini counts reasoning only in the total.
        output_tokens: count("/completion_tokens").max(count("/total_tokens").saturating_sub(input_tokens)),
        cached_input_tokens: count("/prompt_tokens_details/cached_tokens").max(count("/prompt_cache_hit_tokens")),
        estimated_tokens: 0,
    }
}

fn write_message(message: &Message) -> Vec<Value> {
    match message {
        Message::User(parts) => vec![json!({"role": "user", "content": write_parts(parts)})],
        Message::Assistant(turn) => vec![turn.native(Kind::OpenAiChat).cloned().unwrap_or_else(|| write_turn(turn))],
        // A tool message takes only text.
        Message::Results(results) => (results.iter())
            .map(|it| json!({"role": "tool", "tool_call_id": it.call_id, "content": Part::join(&it.marked_parts())}))
            .collect(),
    }
}

fn write_parts(parts: &[Part]) -> Value {
    Part::text_or_blocks(parts, |part| match part.data_url() {
        Some(url) => json!({"type": "image_url", "image_url": {"url": url}}),
        None => json!({"type": "text", "text": part.text()}),
    })
}

fn write_turn(turn: &Turn) -> Value {
    let has_text = !turn.text.trim().is_empty() || turn.calls.is_empty();
    let mut message = json!({"role": "assistant", "content": has_text.then_some(&turn.text)});
    if !turn.calls.is_empty() {
        let write = |call: &ToolCall| {
            let function = json!({"name": call.safe_name(), "arguments": call.sound_arguments()});
            json!({"id": call.id, "type": "function", "function": function})
        };
        message["tool_calls"] = turn.calls.iter().map(write).collect();
    }
    message
}
