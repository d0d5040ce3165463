//! Converts a request of the Responses API into a request for a run.

use serde::Deserialize;
use serde_json::{Map, Value, json};
use toolway_gateway::{
    Error, Result,
    runs::{OpenAiApi, ResentMessage, Role, RunRequest},
};
use utoipa::ToSchema;

use crate::routes::openai::run_parts::{self, RunParts};

/// A run is always stored and compacted, and keeps the model's reasoning itself.
const IGNORED: [&str; 5] = ["store", "include", "truncation", "context_management", "stream_options"];
const UNSUPPORTED: [(&str, &str); 3] = [
    ("background", "use POST /v1/runs"),
    ("prompt", "store an agent, and name it as the model `agent:NAME`"),
    ("max_tool_calls", "use `toolway.max_rounds`"),
];

/// A request in the format of OpenAI's Responses API. Fields that are not listed here, such as `temperature`, are
/// translated for the provider, or refused.
#[derive(Deserialize, ToSchema)]
#[schema(example = json!({"model": "openai/gpt-6-sol", "input": "Hello"}))]
pub(super) struct ResponsesRequest {
    /// The model as `provider/model`, or a stored agent as `agent:NAME`.
    model: String,
    /// Text, or a list of items: messages, function calls, their outputs, and references to earlier messages.
    input: Value,
    /// The system prompt. It is not carried over from the previous response.
    instructions: Option<String>,
    /// The client's own functions.
    #[schema(value_type = Option<Vec<Object>>)]
    tools: Option<Vec<Value>>,
    /// The id of the response that this one continues.
    previous_response_id: Option<String>,
    /// If true, the response is a stream of events.
    pub(super) stream: Option<bool>,
    /// Other fields of the run, such as `servers` or `max_rounds`.
    #[schema(value_type = Option<Object>)]
    toolway: Option<Map<String, Value>>,
    #[serde(flatten)]
    #[schema(value_type = HashMap<String, Value>)]
    params: Map<String, Value>,
}

impl ResponsesRequest {
    pub(super) fn into_run(self) -> Result<RunRequest> {
        let Self { model, input, instructions, tools, previous_response_id, toolway, mut params, .. } = self;
        params.retain(|name, value| !value.is_null() && *value != json!([]) && !IGNORED.contains(&name.as_str()));
        for (name, advice) in UNSUPPORTED {
            if params.shift_remove(name).is_some_and(|value| value != false) {
                return Err(Error::invalid(format!("`{name}` is not supported: {advice}")));
            }
        }

        let mut toolway = toolway.unwrap_or_default();
        toolway.extend(previous_response_id.map(|id| ("previous_run".into(), id.into())));
        toolway.extend(params.shift_remove_entry("metadata"));
        if let Some(conversation) = params.shift_remove("conversation") {
            toolway.insert("conversation".into(), conversation.get("id").unwrap_or(&conversation).clone());
        }
        to_chat_params(&mut params);

        let system =
            instructions.filter(|text| !text.is_empty()).map(|text| json!({"role": "system", "content": text}));
        let api = OpenAiApi::Responses { has_instructions: system.is_some() };
        let mut messages = Vec::new();
        messages.extend(system.map(|system| run_parts::message("instructions", system, None)).transpose()?);
        let items = match input {
            Value::Array(items) => items,
            Value::String(text) => vec![json!({"role": "user", "content": text})],
            _ => return Err(Error::invalid("`input` must be text or a list of items")),
        };
        for (index, item) in items.into_iter().enumerate() {
            add_item(&mut messages, &format!("input[{index}]"), item)?;
        }
        RunParts { model, messages, tools: tools.unwrap_or_default(), params, toolway }.into_run(api)
    }
}

/// Gives the parameters the names and forms that they have in Chat Completions.
fn to_chat_params(params: &mut Map<String, Value>) {
    let text = params.shift_remove("text").unwrap_or_default();
    let reasoning = params.shift_remove("reasoning").unwrap_or_default();
    let max_tokens = params.shift_remove("max_output_tokens").unwrap_or_default();
    let format = text.get("format").filter(|format| !format.is_null());
    let renamed = [
        ("response_format", format.map(|format| json!({"type": format["type"], "json_schema": format})).into()),
        ("verbosity", text["verbosity"].clone()),
        ("reasoning_effort", reasoning["effort"].clone()),
        ("max_tokens", max_tokens),
    ];
    params.extend(renamed.into_iter().filter(|(_, value)| !value.is_null()).map(|(name, value)| (name.into(), value)));

    if let Some(choice) = params.get_mut("tool_choice").filter(|choice| choice["type"] == "function") {
        *choice = json!({"type": "function", "function": {"name": choice["name"]}});
    }
}

fn add_item(messages: &mut Vec<ResentMessage>, place: &str, mut item: Value) -> Result<()> {
    let mut take = |key: &str| item.get_mut(key).map(Value::take).unwrap_or_default();
    let (content, output) = (take("content"), take("output"));
    // The type may be left out of a message, and of a reference.
    let default_type = if item["role"].is_null() { "item_reference" } else { "message" };

    let message = match item["type"].as_str().unwrap_or(default_type) {
        "message" => {
            let id = item["id"].as_str().filter(|_| item["role"] == "assistant");
            run_parts::message(place, json!({"role": run_parts::role(&item), "content": content}), id)?
        }
        "item_reference" if item["id"].is_string() => {
            let empty = json!({"role": "assistant", "content": ""});
            let mut reference = run_parts::message(place, empty, item["id"].as_str())?;
            reference.is_reference = true;
            reference
        }
        "function_call" => {
            let call = json!({"id": item["call_id"], "name": item["name"], "arguments": item["arguments"]});
            let members = json!({"role": "assistant", "content": "", "tool_calls": [call]});
            let new = run_parts::message(place, members, item["call_id"].as_str())?;
            // A turn's text and each of its calls are separate items.
            match messages.last_mut().filter(|last| last.message.role == Role::Assistant) {
                Some(turn) => {
                    turn.message.tool_calls.extend(new.message.tool_calls);
                    turn.id = turn.id.take().or(new.id);
                    return Ok(());
                }
                None => new,
            }
        }
        "function_call_output" => {
            let members = json!({"role": "tool", "tool_call_id": item["call_id"], "content": output});
            run_parts::message(place, members, None)?
        }
        // It is another model's, since a run gives its client none.
        "reasoning" => return Ok(()),
        _ => {
            return Err(Error::invalid(format!(
                "{place} must be a `message`, a `function_call`, a `function_call_output` or an `item_reference`"
            )));
        }
    };
    messages.push(message);
    Ok(())
}
