//! Converts a chat completion request into a request for a run.

use serde::Deserialize;
use serde_json::{Map, Value, json};
use toolway_gateway::{
    Result,
    runs::{OpenAiApi, ResentMessage, RunRequest},
};
use utoipa::ToSchema;

use crate::routes::openai::run_parts::{self, RunParts};

/// A chat completion request in OpenAI's format. Fields that are not listed here, such as `temperature`, are translated
/// for the provider, or refused.
#[derive(Deserialize, ToSchema)]
#[schema(example = json!({"model": "openai/gpt-6-sol", "messages": [{"role": "user", "content": "Hello"}]}))]
pub(super) struct ChatRequest {
    /// The model as `provider/model`, or a stored agent as `agent:NAME`.
    model: String,
    /// The conversation so far. A role is `system`, `developer`, `user`, `assistant` or `tool`. Content may be text,
    /// or images and files as `data:` URLs.
    #[schema(value_type = Vec<Object>)]
    messages: Vec<Value>,
    /// The client's own functions.
    #[schema(value_type = Option<Vec<Object>>)]
    tools: Option<Vec<Value>>,
    /// If true, the response is a stream of chunks.
    pub(super) stream: Option<bool>,
    /// Send `{"include_usage": true}` to get a final chunk with the token counts.
    #[schema(value_type = Option<Object>)]
    stream_options: Option<Value>,
    /// Other fields of the run, such as `servers` or `max_rounds`.
    #[schema(value_type = Option<Object>)]
    toolway: Option<Map<String, Value>>,
    #[serde(flatten)]
    #[schema(value_type = HashMap<String, Value>)]
    params: Map<String, Value>,
}

impl ChatRequest {
    pub(super) fn wants_usage(&self) -> bool {
        self.stream_options.as_ref().is_some_and(|options| options["include_usage"] == true)
    }

    pub(super) fn into_run(self) -> Result<RunRequest> {
        let parts = RunParts {
            model: self.model,
            messages: self.messages.into_iter().enumerate().map(convert_message).collect::<Result<_>>()?,
            tools: self.tools.unwrap_or_default(),
            params: self.params,
            toolway: self.toolway.unwrap_or_default(),
        };
        parts.into_run(OpenAiApi::Chat)
    }
}

fn convert_message((index, mut message): (usize, Value)) -> Result<ResentMessage> {
    let convert_call = |call: &Value| json!({"id": call["id"], "name": call["function"]["name"], "arguments": call["function"]["arguments"]});
    let content = match message.get_mut("content").map(Value::take).unwrap_or_default() {
        Value::Null if message["role"] == "assistant" => message["refusal"].as_str().unwrap_or_default().into(),
        content => content,
    };

    let mut members = json!({"role": run_parts::role(&message), "tool_call_id": message["tool_call_id"]});
    members["content"] = content;
    members["tool_calls"] = message["tool_calls"].as_array().into_iter().flatten().map(convert_call).collect();
    run_parts::message(&format!("messages[{index}]"), members, message["tool_calls"][0]["id"].as_str())
}
