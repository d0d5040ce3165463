//! OpenAI's Responses API. Nothing is stored at the provider: each request carries the whole conversation, with the
//! model's reasoning in its encrypted form.

use serde_json::{Map, Value, json};

use crate::{
    Delta, Error, Kind, Message, Part, Prompt, Stop, Tool, ToolCall, Turn, Usage,
    adapter::{Adapter, OnDelta, parse, set_tools, string_or_empty, take},
    memory::memory_size,
    meter::Progress,
    output_format, params,
    transcript::ensure_unique_ids,
};

const ENCRYPTED_REASONING: &str = "reasoning.encrypted_content";

#[derive(Default)]
pub(crate) struct OpenAiResponses {
    /// The turn's items, from the `output_item.done` events. Only those events have them complete.
    items: Vec<Value>,
    /// The response object from the last event. `None` until the turn has ended.
    response: Option<Value>,
    argument_bytes: usize,
}

impl Adapter for OpenAiResponses {
    const PATH: &'static [&'static str] = &["responses"];

    fn write(prompt: &Prompt, body: &mut Map<String, Value>) {
        if let Some(format) = prompt.output_schema.and_then(output_format::for_responses) {
            params::set_member(body, "text", "format", format);
        }
        body.entry("store").or_insert(false.into());
        if let Value::Array(include) = body.entry("include").or_insert(json!([]))
            && !include.contains(&ENCRYPTED_REASONING.into())
        {
            include.push(ENCRYPTED_REASONING.into());
        }

        body.insert("instructions".into(), prompt.instructions.into());
        body.insert("input".into(), prompt.messages.iter().flat_map(write_message).collect());
        // This API's default is strict mode, which would make every optional argument required.
        let write = |tool: &Tool| {
            json!({
                "type": "function",
                "name": tool.name,
                "description": tool.description,
                "parameters": tool.schema,
                "strict": false,
            })
        };
        set_tools(prompt, body, write, "none".into());
    }

    fn read(&mut self, data: &str, on_delta: OnDelta) -> Result<bool, Error> {
        let mut event = parse(data)?;
        let delta = event["delta"].as_str().unwrap_or_default();
        match event["type"].as_str().unwrap_or_default() {
            "response.output_text.delta" | "response.refusal.delta" => on_delta(Delta::Text(delta)),
            "response.reasoning_summary_text.delta" | "response.reasoning_text.delta" => {
                on_delta(Delta::Reasoning(delta))
            }
            "response.function_call_arguments.delta" => self.argument_bytes += delta.len(),
            "response.output_item.done" => self.items.push(take(&mut event, "/item")),
            "response.completed" | "response.incomplete" => self.response = Some(take(&mut event, "/response")),
            "response.failed" => return Err(Error::in_stream(&event["response"]["error"])),
            _ if event["error"].is_object() => return Err(Error::in_stream(&event["error"])),
            "error" => return Err(Error::in_stream(&event)),
            _ => {}
        }
        Ok(self.response.is_some())
    }

    fn collected_bytes(&self) -> usize {
        self.items.iter().map(memory_size).sum()
    }

    fn progress(&self) -> Progress {
        let reported = self.response.as_ref().map(read_usage).unwrap_or_default();
        Progress { reported, argument_bytes: self.argument_bytes }
    }

    fn finish(self) -> Result<Turn, Error> {
        let response = self.response.ok_or_else(Error::cut_off)?;
        if response["error"].is_object() {
            return Err(Error::in_stream(&response["error"]).after_output());
        }

        let mut items =
            if self.items.is_empty() { response["output"].as_array().cloned().unwrap_or_default() } else { self.items };
        // A turn that was cut short can end in reasoning. Drop that, because the API refuses to take back a reasoning
        // item that nothing follows.
        while items.pop_if(|item| item["type"] == "reasoning").is_some() {}

        let messages = items.iter().filter(|item| item["type"] == "message");
        let text = messages.clone().map(text_of).collect();
        let preamble = messages.clone().take_while(|message| message["phase"] == "commentary").map(text_of).collect();
        let is_refusal = messages.flat_map(parts_of).any(|part| part["type"] == "refusal");
        let stop = match response["incomplete_details"]["reason"].as_str() {
            _ if is_refusal => Stop::Refused,
            Some("content_filter") => Stop::Refused,
            Some(_) => Stop::Length,
            None if response["status"] == "incomplete" => Stop::Length,
            None => Stop::Finished,
        };

        let mut call_items: Vec<_> = items.iter_mut().filter(|item| item["type"] == "function_call").collect();
        let call = |item: &&mut Value| ToolCall {
            id: string_or_empty(&item["call_id"]),
            name: string_or_empty(&item["name"]),
            arguments: if item["arguments"].is_object() {
                item["arguments"].to_string()
            } else {
                string_or_empty(&item["arguments"])
            },
        };
        let mut calls: Vec<_> = call_items.iter().map(call).collect();
        ensure_unique_ids(&mut calls);
        // The items are sent back in later requests, so make each call one that the API accepts.
        for (item, call) in call_items.iter_mut().zip(&calls) {
            item["call_id"] = call.id.clone().into();
            item["name"] = call.safe_name().into();
            item["arguments"] = call.safe_arguments().into();
        }

        let usage = read_usage(&response);
        let native = Some((Kind::OpenAiResponses, items.into()));
        Ok(Turn { text, calls, stop, usage, native, written: None, preamble })
    }
}

fn parts_of(message: &Value) -> impl Iterator<Item = &Value> {
    message["content"].as_array().into_iter().flatten()
}

fn text_of(message: &Value) -> String {
    parts_of(message).map(|part| string_or_empty(&part["text"]) + &string_or_empty(&part["refusal"])).collect()
}

fn read_usage(response: &Value) -> Usage {
    let count = |pointer| response["usage"].pointer(pointer).and_then(Value::as_u64).unwrap_or(0);
    Usage {
        input_tokens: count("/input_tokens"),
        output_tokens: count("/output_tokens"),
        cached_input_tokens: count("/input_tokens_details/cached_tokens"),
        cache_write_tokens: count("/input_tokens_details/cache_write_tokens"),
        reasoning_tokens: count("/output_tokens_details/reasoning_tokens"),
        ..Usage::default()
    }
}

fn write_message(message: &Message) -> Vec<Value> {
    match message {
        Message::User(parts) => vec![json!({"role": "user", "content": write_parts(parts)})],
        Message::Assistant(turn) => {
            turn.native(Kind::OpenAiResponses).and_then(Value::as_array).cloned().unwrap_or_else(|| write_turn(turn))
        }
        Message::Results(results) => (results.iter())
            .map(|result| {
                let output = write_parts(&result.parts_with_error_prefix());
                json!({"type": "function_call_output", "call_id": result.call_id, "output": output})
            })
            .collect(),
    }
}

fn write_turn(turn: &Turn) -> Vec<Value> {
    let write = |call: &ToolCall| {
        let arguments = call.safe_arguments();
        json!({"type": "function_call", "call_id": call.id, "name": call.safe_name(), "arguments": arguments})
    };
    let text = (!turn.text.is_empty()).then(|| json!({"role": "assistant", "content": turn.text}));
    text.into_iter().chain(turn.calls.iter().map(write)).collect()
}

fn write_parts(parts: &[Part]) -> Value {
    Part::text_or_blocks(parts, |part| match (part, part.data_url()) {
        (Part::Pdf { name, .. }, url) => json!({"type": "input_file", "filename": name, "file_data": url}),
        (_, Some(url)) => json!({"type": "input_image", "image_url": url, "detail": "auto"}),
        (_, None) => json!({"type": "input_text", "text": part.text()}),
    })
}
