//! Converts a chat completion request into a request for a run.

use serde::Deserialize;
use serde_json::{Map, Value, json};
use toolway_gateway::{Error, Result, runs::RunRequest};
use utoipa::ToSchema;

/// A chat completion request in OpenAI's format. Fields that are not listed here, such as `temperature`, are passed to
/// the provider.
#[derive(Deserialize, ToSchema)]
pub(super) struct ChatRequest {
    /// The model, as `provider/model`: the name of a provider, a slash, and that provider's name for the model.
    model: String,
    /// The conversation so far. A role is `system`, `developer`, `user` or `assistant`. Content may be text, or images
    /// as `data:` URLs.
    #[schema(value_type = Vec<Object>)]
    messages: Vec<Value>,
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

    pub(super) fn into_run(mut self) -> Result<RunRequest> {
        // Clients send these for options that are not in use.
        self.params.retain(|key, value| !(value.is_null() || (key == "n" && *value == 1) || *value == json!([])));
        if let Some(key) = ["tools", "functions", "n"].into_iter().find(|key| self.params.contains_key(*key)) {
            return Err(Error::invalid(format!(
                "`{key}` is not supported: a run gives one answer, with the MCP servers' tools"
            )));
        }

        let mut run = self.toolway.unwrap_or_default();
        if let Some(key) = ["model", "input", "background"].into_iter().find(|key| run.contains_key(*key)) {
            return Err(Error::invalid(format!("`toolway.{key}` cannot be given here; use POST /v1/runs")));
        }
        if let Value::Object(params) = run.entry("params").or_insert(json!({})) {
            params.extend(self.params);
        }

        let input = self.messages.iter().map(convert_message).collect::<Result<Value>>()?;
        run.extend([("model".into(), self.model.into()), ("input".into(), input)]);
        serde_path_to_error::deserialize(Value::from(run)).map_err(|error| Error::invalid(format!("toolway: {error}")))
    }
}

fn convert_message(message: &Value) -> Result<Value> {
    let role = match message["role"].as_str() {
        Some("system" | "developer") => "system",
        Some(role @ ("user" | "assistant")) => role,
        _ => return Err(Error::invalid("a message's `role` must be system, developer, user or assistant")),
    };
    let content = match &message["content"] {
        Value::Array(parts) => parts.iter().map(convert_part).collect::<Result<Value>>()?,
        text @ Value::String(_) => text.clone(),
        Value::Null if role == "assistant" => "".into(),
        _ => return Err(Error::invalid("a message's `content` must be text or a list of parts")),
    };
    Ok(json!({"role": role, "content": content}))
}

fn convert_part(part: &Value) -> Result<Value> {
    let image = part["image_url"]["url"].as_str().and_then(|url| url.strip_prefix("data:")?.split_once(";base64,"));
    match (part["text"].as_str().or(part["refusal"].as_str()), image) {
        (Some(text), _) => Ok(json!({"type": "text", "text": text})),
        (_, Some((media_type, data))) => Ok(json!({"type": "image", "mimeType": media_type, "data": data})),
        _ => Err(Error::invalid("a part of a message must be text, or an image as a base64 `data:` URL")),
    }
}
