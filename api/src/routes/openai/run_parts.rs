//! Builds the request for a run from a request in either of OpenAI's formats.

use serde_json::{Map, Value, json};
use toolway_gateway::{
    Error, Result,
    runs::{OpenAiApi, ResentMessage, RunRequest},
};

/// The fields of a run that the client's own fields stand for.
const NOT_IN_TOOLWAY: [&str; 4] = ["model", "input", "background", "tools"];
const ONLY_TEXT: &str = "a run's answer is text, without probabilities";

/// A client's request, with each part in the form that Chat Completions has for it.
pub(super) struct RunParts {
    pub(super) model: String,
    pub(super) messages: Vec<ResentMessage>,
    pub(super) tools: Vec<Value>,
    pub(super) params: Map<String, Value>,
    /// Fields of the run itself.
    pub(super) toolway: Map<String, Value>,
}

impl RunParts {
    pub(super) fn into_run(self, api: OpenAiApi) -> Result<RunRequest> {
        let Self { model, messages, tools, mut params, toolway: mut run } = self;
        if let Some(key) = NOT_IN_TOOLWAY.into_iter().find(|key| run.contains_key(*key)) {
            return Err(Error::invalid(format!("`toolway.{key}` cannot be given here; use POST /v1/runs")));
        }

        // Clients send these for options that are not in use.
        params.retain(|name, value| {
            !(value.is_null()
                || *value == json!([])
                || (name == "n" && *value == 1)
                || (name == "store" && *value == false))
        });
        ensure_supported(&params)?;

        let functions = tools.iter().map(function).collect::<Result<Vec<_>>>()?;
        params.get("tool_choice").map_or(Ok(()), |choice| check_tool_choice(choice, &functions))?;
        if !functions.is_empty() {
            run.insert("tools".into(), functions.into());
        }
        if let Some(schema) = params.shift_remove("response_format").as_ref().map_or(Ok(None), output_schema)? {
            run.entry("output_schema").or_insert(schema);
        }
        if let Some(metadata) = params.get("metadata") {
            run.entry("metadata").or_insert(metadata.clone());
        }
        if let Value::Object(own) = run.entry("params").or_insert(json!({})) {
            own.extend(params);
        }
        run.extend([("model".into(), model.into()), ("input".into(), json!([]))]);

        let request: RunRequest = serde_path_to_error::deserialize(Value::from(run))
            .map_err(|error| Error::invalid(format!("toolway: {error}")))?;
        request.with_openai_messages(api, messages)
    }
}

/// A message with the members of a run's input. `place` names it in errors.
pub(super) fn message(place: &str, members: Value, id: Option<&str>) -> Result<ResentMessage> {
    let message =
        serde_path_to_error::deserialize(members).map_err(|error| Error::invalid(format!("{place}: {error}")))?;
    Ok(ResentMessage::new(message, id))
}

/// The role in a run's input.
pub(super) fn role(message: &Value) -> Value {
    if message["role"] == "developer" { "system".into() } else { message["role"].clone() }
}

fn ensure_supported(params: &Map<String, Value>) -> Result<()> {
    for (name, value) in params {
        let why = match name.as_str() {
            "n" => "a run gives one answer",
            "functions" | "function_call" => "use `tools` and `tool_choice`",
            "audio" => ONLY_TEXT,
            "modalities" if *value != json!(["text"]) => ONLY_TEXT,
            "logprobs" | "top_logprobs" if *value != false && *value != 0 => ONLY_TEXT,
            _ => continue,
        };
        return Err(Error::invalid(format!("`{name}` is not supported: {why}")));
    }
    Ok(())
}

/// Chat Completions has a function's members under `function`, and Responses has them in the tool itself.
fn function(tool: &Value) -> Result<Value> {
    let function = tool.get("function").unwrap_or(tool);
    if tool["type"] != "function" {
        let kind = tool["type"].as_str().unwrap_or_default();
        return Err(Error::invalid(format!(
            "a tool of the type `{kind:.100}` is not supported: `tools` takes functions, and the model gets your MCP \
             servers' tools without being asked"
        )));
    }
    if !function["name"].is_string() {
        return Err(Error::invalid("each function in `tools` needs a `name`"));
    }
    Ok(
        json!({"name": function["name"], "description": function["description"], "input_schema": function["parameters"]}),
    )
}

/// A name with `__` may be the alias of a server's tool.
fn check_tool_choice(choice: &Value, functions: &[Value]) -> Result<()> {
    match (choice.as_str(), choice["function"]["name"].as_str()) {
        (Some("auto" | "none" | "required"), _) => Ok(()),
        (_, Some(name)) if name.contains("__") || functions.iter().any(|function| function["name"] == name) => Ok(()),
        (_, Some(name)) => Err(Error::invalid(format!("`tool_choice` names `{name:.100}`, which is not in `tools`"))),
        _ => Err(Error::invalid("`tool_choice` must be `auto`, `none`, `required`, or one function")),
    }
}

fn output_schema(format: &Value) -> Result<Option<Value>> {
    match (format["type"].as_str(), &format["json_schema"]["schema"]) {
        (Some("text"), _) => Ok(None),
        (Some("json_object"), _) => Ok(Some(json!({"type": "object"}))),
        (Some("json_schema"), Value::Object(schema)) => {
            let mut schema = schema.clone();
            if let Some(description) = format["json_schema"]["description"].as_str() {
                schema.entry("description").or_insert(description.into());
            }
            Ok(Some(schema.into()))
        }
        _ => Err(Error::invalid("the answer's format must be `text`, `json_object`, or `json_schema` with a `schema`")),
    }
}
