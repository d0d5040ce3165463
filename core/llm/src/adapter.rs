//! The trait that each provider API implements, and the helpers that the implementations share.

use serde_json::{Map, Value};

use crate::{Delta, Error, Prompt, Tool, Turn, meter::Progress, params};

/// A callback for the pieces of a turn, as they stream in.
pub(crate) type OnDelta<'a> = &'a mut (dyn FnMut(Delta) + Send);

/// One API's wire format: how to write a request, and how to read its response. An instance collects one turn from the
/// events of one response.
pub(crate) trait Adapter: Default {
    /// The path segments after the base URL, for requesting a turn.
    const PATH: &'static [&'static str];
    /// The path segments after the base URL, for listing the models.
    const MODELS_PATH: &'static [&'static str] = &["models"];

    /// The headers that the API requires, such as the one with the key. An empty key is not sent.
    fn headers(key: &str) -> Vec<(&'static str, String)> {
        if key.is_empty() { Vec::new() } else { vec![("authorization", format!("Bearer {key}"))] }
    }

    /// Writes the prompt into `body`, which already holds the translated `params`. Members that are `null` afterwards are
    /// not sent.
    fn write(prompt: &Prompt, body: &mut Map<String, Value>);

    /// Reads the data of one event. Returns `true` if it was the last event of the turn.
    fn read(&mut self, data: &str, on_delta: OnDelta) -> Result<bool, Error>;

    /// Roughly how much memory the turn that has been collected so far takes.
    fn collected_bytes(&self) -> usize;

    /// How far the turn has come, for counting its tokens even if it never finishes.
    fn progress(&self) -> Progress;

    /// Builds the turn. Fails if the stream ended early, or the turn is unusable.
    fn finish(self) -> Result<Turn, Error>;
}

pub(crate) fn parse(data: &str) -> Result<Value, Error> {
    serde_json::from_str(data).map_err(Error::malformed)
}

/// Moves the value at a JSON pointer out of an event, or returns `null`. Mutable indexing would panic if the provider
/// sent an unexpected shape.
pub(crate) fn take(event: &mut Value, pointer: &str) -> Value {
    event.pointer_mut(pointer).map(Value::take).unwrap_or_default()
}

/// The text of a JSON string. Any other value gives an empty string.
pub(crate) fn string_or_empty(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

/// Adds a streamed piece to a value. Strings and arrays arrive in pieces, and are extended. Any other value arrives
/// whole, and replaces the earlier one.
pub(crate) fn append(collected: &mut Value, piece: Value) {
    match (collected, piece) {
        (Value::String(text), Value::String(more)) => text.push_str(&more),
        (Value::Array(items), Value::Array(more)) => items.extend(more),
        (collected, piece) => *collected = piece,
    }
}

/// Adds the prompt's tools to `body`, each as `write` formats it. `choice_none` is this API's `tool_choice` for calling
/// no tool.
pub(crate) fn set_tools(
    prompt: &Prompt,
    body: &mut Map<String, Value>,
    write: impl Fn(&Tool) -> Value,
    choice_none: Value,
) {
    if prompt.tools.is_empty() {
        body.retain(|key, _| !matches!(key.as_str(), "tool_choice" | "parallel_tool_calls"));
        return;
    }

    body.insert("tools".into(), prompt.tools.iter().map(write).collect());
    if !prompt.may_call_tools {
        body.insert("tool_choice".into(), choice_none);
    } else if !prompt.may_force_call {
        params::stop_forcing_calls(body);
    }
}
