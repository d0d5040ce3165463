//! OpenAI's Chat Completions API. Responses are parsed leniently, because many servers imitate this API inexactly.

mod ending;
mod reasoning;

use serde::Deserialize;
use serde_json::{Map, Value, json, value::RawValue};

use self::ending::Ending;
use crate::{
    Delta, Error, Kind, Message, Part, Prompt, Stop, Tool, ToolCall, ToolResult, Turn, Usage,
    adapter::{Adapter, OnDelta, append, set_tools},
    cache,
    memory::{members_memory_size, memory_size},
    meter::Progress,
    output_format,
    provider::MAX_CALLS_PER_TURN,
    transcript::ensure_unique_ids,
};

#[derive(Default)]
pub(crate) struct OpenAiChat {
    turn: Turn,
    /// One entry for each of `turn.calls`.
    call_extras: Vec<CallExtras>,
    /// The message's unknown members, such as DeepSeek's `reasoning_content`. They are sent back with the turn.
    extras: Map<String, Value>,
    /// The content as a list of typed chunks, which is how Mistral's reasoning models write it.
    chunks: Vec<Value>,
    /// Whether any delta had a `content` that was not `null`.
    has_content: bool,
    ending: Option<Ending>,
}

/// What is kept about a call in addition to its [`ToolCall`].
struct CallExtras {
    /// The `index` by which later deltas refer to the call.
    index: Option<u64>,
    /// The call's unknown members, such as Gemini's `extra_content`. They are sent back with the turn.
    members: Map<String, Value>,
}

/// One event of the stream.
#[derive(Deserialize)]
struct Event<'a> {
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
    /// Takes the place of `delta` if the server sends one JSON body instead of a stream.
    #[serde(borrow)]
    message: Option<&'a RawValue>,
    finish_reason: Option<String>,
    /// OpenRouter passes on the reason of the provider behind it here.
    native_finish_reason: Option<String>,
    error: Option<Value>,
}

/// A delta's calls, parsed a second time as raw JSON. Some servers send arguments as an object and not as a string, and
/// those must keep their exact text.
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

#[derive(Default, Deserialize)]
struct RawFunction<'a> {
    name: Option<String>,
    #[serde(borrow)]
    arguments: Option<&'a RawValue>,
}

/// One entry of a delta's `tool_calls`: a whole call, or a piece of one. A string that was not sent is empty.
struct CallFragment {
    id: String,
    index: Option<u64>,
    name: String,
    arguments: String,
}

impl Adapter for OpenAiChat {
    const PATH: &'static [&'static str] = &["chat", "completions"];

    fn write(prompt: &Prompt, body: &mut Map<String, Value>) {
        let system = prompt.instructions.map(|text| json!({"role": "system", "content": text}));
        let messages: Value = system.into_iter().chain(prompt.messages.iter().flat_map(write_message)).collect();
        body.insert("messages".into(), messages);
        if let Some(format) = prompt.output_schema.and_then(output_format::for_chat) {
            body.insert("response_format".into(), format);
        }
        // Routers such as OpenRouter name Claude's models this way, and pass the parameter on to Anthropic.
        if prompt.model.starts_with("anthropic/") {
            cache::mark_request(body);
        }

        let write = |tool: &Tool| {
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

        let event: Event = serde_json::from_str(data).map_err(Error::malformed)?;
        if let Some(error) = event.error {
            return Err(Error::in_stream(&error));
        }
        if let Some(usage) = event.usage {
            self.turn.usage = read_usage(&usage);
        }

        for choice in event.choices.into_iter().flatten().filter(|choice| choice.index.unwrap_or(0) == 0) {
            if let Some(delta) = choice.delta.or(choice.message) {
                self.read_delta(delta.get(), on_delta).map_err(Error::malformed)?;
            }
            if let Some(error) = choice.error {
                return Err(Error::in_stream(&error));
            }
            if let Some(reason) = choice.finish_reason.filter(|reason| !reason.is_empty()) {
                let ending = Ending::read(&reason, choice.native_finish_reason.as_deref());
                // Some servers send another plain `stop` in the event with the usage. It must not replace the real
                // reason.
                if self.ending.is_none() || ending != Ending::Stop(Stop::Finished) {
                    self.ending = Some(ending);
                }
            }
        }
        Ok(false)
    }

    fn collected_bytes(&self) -> usize {
        let arguments = self.turn.calls.iter().map(|call| call.arguments.len());
        let extras = self.call_extras.iter().map(|call| &call.members).chain([&self.extras]).map(members_memory_size);
        arguments.chain(extras).chain(self.chunks.iter().map(memory_size)).sum()
    }

    fn progress(&self) -> Progress {
        let argument_bytes = self.turn.calls.iter().map(|call| call.arguments.len()).sum();
        Progress { reported: self.turn.usage, argument_bytes }
    }

    fn finish(mut self) -> Result<Turn, Error> {
        match self.ending.take().ok_or_else(Error::cut_off)? {
            Ending::Unusable(reason) => return Err(Error::unusable_turn(&reason)),
            Ending::Calls if self.turn.calls.is_empty() => return Err(Error::missing_call()),
            // The stream may have been cut off just before the last call's arguments. With `Stop::Length` that call is
            // refused instead of run, and the model is told.
            Ending::Unstated if self.turn.calls.last().is_some_and(|last| last.arguments.trim().is_empty()) => {
                self.turn.stop = Stop::Length;
            }
            Ending::Calls | Ending::Unstated | Ending::Stop(Stop::Finished) => {}
            Ending::Stop(stop) => self.turn.stop = stop,
        }

        self.drop_repeated_calls();
        ensure_unique_ids(&mut self.turn.calls);

        let mut native = write_turn(&self.turn);
        if self.chunks.iter().any(|chunk| chunk["type"] != "text") {
            native["content"] = self.chunks.into();
        } else if self.has_content {
            // Some servers refuse an empty `content` and others refuse `null`, but each accepts the form that it sent.
            native["content"] = self.turn.text.clone().into();
        }

        let calls = native.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
        for (call, extras) in calls.filter_map(Value::as_object_mut).zip(self.call_extras) {
            call.extend(extras.members);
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
                ("content", Value::Array(chunks)) => {
                    for chunk in chunks {
                        self.read_chunk(chunk, on_delta);
                    }
                }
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

        // Merge consecutive chunks of one type. A chunk holds its content in the member that is named after its type.
        let kind = chunk["type"].as_str().unwrap_or_default().to_owned();
        match self.chunks.last_mut() {
            Some(last) if last["type"] == *kind && matches!(kind.as_str(), "text" | "thinking") => {
                append(&mut last[&kind], chunk[&kind].take());
            }
            _ if chunk["text"] == "" => {}
            _ => self.chunks.push(chunk),
        }
    }

    /// Removes exact duplicates of a call. Some servers send the same call at several indexes, and it must run only
    /// once.
    fn drop_repeated_calls(&mut self) {
        let calls = &mut self.turn.calls;
        for at in (0..calls.len()).rev() {
            if !calls[at].id.is_empty() && calls[..at].contains(&calls[at]) {
                calls.remove(at);
                self.call_extras.remove(at);
            }
        }
    }

    /// Adds one entry of a delta's `tool_calls` to the call that it continues, or starts a new call with it.
    fn read_call(&mut self, call: Value, function: Option<RawFunction>) {
        let Value::Object(mut members) = call else { return };
        if self.turn.calls.len() > MAX_CALLS_PER_TURN {
            return;
        }

        let function = function.unwrap_or_default();
        // Arguments are normally a JSON string. Anything else is taken as the text that it was sent as.
        let text_of = |raw: &RawValue| serde_json::from_str(raw.get()).unwrap_or_else(|_| raw.get().to_owned());
        let fragment = CallFragment {
            id: members.get("id").and_then(Value::as_str).unwrap_or_default().to_owned(),
            index: members.get("index").and_then(Value::as_u64),
            name: function.name.unwrap_or_default(),
            arguments: function.arguments.map(text_of).unwrap_or_default(),
        };

        let at = self.continued_call(&fragment).unwrap_or_else(|| {
            self.turn.calls.push(ToolCall { id: fragment.id, ..ToolCall::default() });
            self.call_extras.push(CallExtras { index: fragment.index, members: Map::new() });
            self.turn.calls.len() - 1
        });
        let call = &mut self.turn.calls[at];
        if !fragment.name.is_empty() {
            call.name = fragment.name;
        }
        call.arguments.push_str(&fragment.arguments);

        members.retain(|key, value| !value.is_null() && !matches!(key.as_str(), "id" | "index" | "type" | "function"));
        self.call_extras[at].members.extend(members);
    }

    /// The position of the call that a fragment continues, or `None` if it starts a new call.
    ///
    /// A new id normally starts a call. A fragment without an id continues the call with its `index`, and one without
    /// either continues the last call.
    fn continued_call(&self, fragment: &CallFragment) -> Option<usize> {
        let CallFragment { id, index, name, arguments } = fragment;
        let calls = &self.turn.calls;
        let mut candidates = (0..calls.len()).filter(|&at| index.is_none() || self.call_extras[at].index == *index);
        let latest = candidates.clone().next_back()?;

        let at = match candidates.rfind(|&at| id.is_empty() || calls[at].id == *id) {
            Some(at) => at,
            None => {
                // The id is new. But some servers make up a new id for each piece of the arguments.
                let is_unfinished = index.is_some() && !calls[latest].arguments.ends_with('}');
                let is_next_piece = !arguments.is_empty() && (name.is_empty() || is_unfinished);
                if !is_next_piece {
                    return None;
                }
                latest
            }
        };

        // Servers that send no ids, or one id for all calls, send each call whole. There, a different name or the start
        // of a second object shows that this is another call.
        let starts_second_object = calls[at].arguments.ends_with('}') && arguments.starts_with('{');
        let has_other_name = !calls[at].name.is_empty() && calls[at].name != *name;
        let is_another_call = !name.is_empty() && (starts_second_object || has_other_name);
        if is_another_call { None } else { Some(at) }
    }
}

fn read_usage(usage: &Value) -> Usage {
    let count = |pointer| usage.pointer(pointer).and_then(Value::as_u64).unwrap_or(0);
    let input_tokens = count("/prompt_tokens");
    Usage {
        input_tokens,
        // Gemini includes reasoning tokens only in `total_tokens`.
        output_tokens: count("/completion_tokens").max(count("/total_tokens").saturating_sub(input_tokens)),
        cached_input_tokens: count("/prompt_tokens_details/cached_tokens").max(count("/prompt_cache_hit_tokens")),
        cache_write_tokens: count("/prompt_tokens_details/cache_write_tokens"),
        reasoning_tokens: count("/completion_tokens_details/reasoning_tokens"),
        ..Usage::default()
    }
}

fn write_message(message: &Message) -> Vec<Value> {
    match message {
        Message::User(parts) => vec![json!({"role": "user", "content": write_parts(parts)})],
        Message::Assistant(turn) => vec![turn.native(Kind::OpenAiChat).cloned().unwrap_or_else(|| write_turn(turn))],
        // A `tool` message can hold only text, so images become placeholders.
        Message::Results(results) => {
            let write = |result: &ToolResult| {
                let content = Part::join(&result.parts_with_error_prefix());
                json!({"role": "tool", "tool_call_id": result.call_id, "content": content})
            };
            results.iter().map(write).collect()
        }
    }
}

fn write_parts(parts: &[Part]) -> Value {
    Part::text_or_blocks(parts, |part| match (part, part.data_url()) {
        (Part::Pdf { name, .. }, url) => json!({"type": "file", "file": {"filename": name, "file_data": url}}),
        (_, Some(url)) => json!({"type": "image_url", "image_url": {"url": url}}),
        (_, None) => json!({"type": "text", "text": part.text()}),
    })
}

fn write_turn(turn: &Turn) -> Value {
    let has_text = !turn.text.trim().is_empty() || turn.calls.is_empty();
    let mut message = json!({"role": "assistant", "content": has_text.then_some(&turn.text)});
    if !turn.calls.is_empty() {
        let write = |call: &ToolCall| {
            let function = json!({"name": call.safe_name(), "arguments": call.safe_arguments()});
            json!({"id": call.id, "type": "function", "function": function})
        };
        message["tool_calls"] = turn.calls.iter().map(write).collect();
    }
    message
}
