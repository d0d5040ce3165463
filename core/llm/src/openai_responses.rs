//! OpenAI's Responses API. Nothing is stored at the provider: each request carries the whole conversation, with the
//! model's reasoning in its encrypted form.

use serde_json::{Map, Value, json};

use crate::{
    Delta, Error, Kind, Message, Part, Prompt, Stop, ToolCall, Turn, Usage,
    adapter::{Adapter, OnDelta, parse, rename, set_tools, take, word},
    gauge::weigh,
    transcript::settle_ids,
};

const ENCRYPTED_REASONING: &str = "reasoning.encrypted_content";

#[derive(Default)]
pub(crate) struct OpenAiResponses {
    /// Items as `output_item.done` gives them: only there are they whole.
    items: Vec<Value>,
    /// The response that the last event carries.
    response: Option<Value>,
    argument_bytes: usize,
}

impl Adapter for OpenAiResponses {
    const PATH: &'static [&'static str] = &["responses"];

    fn write(prompt: &Prompt, body: &mut Map<String, Value>) {
        rename(body, &["max_tokens", "max_completion_tokens"], "max_output_tokens");
        if let Some(effort) = body.shift_remove("reasoning_effort") {
            body.entry("reasoning").or_insert(json!({"effort": effort}));
        }
        body.entry("store").or_insert(false.into());
        match body.entry("include").or_insert(json!([])) {
            Value::Array(include) if !include.contains(&ENCRYPTED_REASONING.into()) => {
                include.push(ENCRYPTED_REASONING.into())
            }
            _ => {}
        }
        body.insert("instructions".into(), prompt.instructions.into());
        body.insert("input".into(), prompt.messages.iter().flat_map(write_message).collect());
        // Strict mode is the default here, and would make every optional argument required.
        let write = |tool: &crate::Tool| {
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

    fn weight(&self) -> usize {
        self.items.iter().map(weigh).sum()
    }

    fn progress(&self) -> (Usage, usize) {
        (self.response.as_ref().map(read_usage).unwrap_or_default(), self.argument_bytes)
    }

    fn finish(self) -> Result<Turn, Error> {
        let response = self.response.ok_or_else(Error::cut_off)?;
        if response["error"].is_object() {
            return Err(Error::in_stream(&response["error"]).after_output());
        }
        let mut items =
            if self.items.is_empty() { response["output"].as_array().cloned().unwrap_or_default() } else { self.items };
        // The API refuses reasoning that nothing follows, which is what a turn that was cut short ends in.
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
        let mut asked: Vec<_> = items.iter_mut().filter(|item| item["type"] == "function_call").collect();
        let call = |item: &&mut Value| ToolCall {
            id: word(&item["call_id"]),
            name: word(&item["name"]),
            arguments: if item["arguments"].is_object() {
                item["arguments"].to_string()
            } else {
                word(&item["arguments"])
            },
        };
        let mut calls: Vec<_> = asked.iter().map(call).collect();
        settle_ids(&mut calls);
        for (item, call) in asked.iter_mut().zip(&calls) {
            item["call_id"] = call.id.clone().into();
            item["name"] = call.safe_name().into();
            item["arguments"] = call.sound_arguments().into();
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
    parts_of(message).map(|part| word(&part["text"]) + &word(&part["refusal"])).collect()
}

fn read_usage(response: &Value) -> Usage {
    let count = |pointer| response["usage"].pointer(pointer).and_then(Value::as_u64).unwrap_or(0);
    Usage {
        input_tokens: count("/input_tokens"),
        output_tokens: count("/output_tokens"),
        cached_input_tokens: count("/input_tokens_details/cached_tokens"),
        estimated_tokens: 0,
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
                let output = write_parts(&result.marked_parts());
                json!({"type": "function_call_output", "call_id": result.call_id, "output": output})
            })
            .collect(),
    }
}

fn write_turn(turn: &Turn) -> Vec<Value> {
    let write = |call: &ToolCall| {
        let arguments = call.sound_arguments();
        json!({"type": "function_call", "call_id": call.id, "name": call.safe_name(), "arguments": arguments})
    };
    let text = (!turn.text.is_empty()).then(|| json!({"role": "assistant", "content": turn.text}));
    text.into_iter().chain(turn.calls.iter().map(write)).collect()
}

fn write_parts(parts: &[Part]) -> Value {
    Part::text_or_blocks(parts, |part| match part.data_url() {
        Some(url) => json!({"type": "input_image", "image_url": url, "detail": "auto"}),
        None => json!({"type": "input_text", "text": part.text()}),
    })
}
