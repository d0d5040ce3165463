//! What the adapters have in common.

use serde_json::{Map, Value};

use crate::{Delta, Error, Message, Prompt, Tool, Turn, Usage};

pub(crate) type OnDelta<'a> = &'a mut (dyn FnMut(Delta) + Send);

/// One API's wire format. A value gathers one turn from its stream.
pub(crate) trait Adapter: Default {
    /// What follows the base URL, for a turn and for the list of models.
    const PATH: &'static [&'static str];
    const MODELS_PATH: &'static [&'static str] = &["models"];

    fn headers(key: &str) -> Vec<(&'static str, String)> {
        (!key.is_empty()).then(|| ("authorization", format!("Bearer {key}"))).into_iter().collect()
    }

    /// The request's body, on top of the caller's `params`. Members that are `null` are then left out.
    fn write(prompt: &Prompt, body: &mut Map<String, Value>);

    /// Takes one event's data. `true` means that it was the last.
    fn read(&mut self, data: &str, on_delta: OnDelta) -> Result<bool, Error>;

    /// The bytes that it has gathered, roughly.
    fn weight(&self) -> usize;

    /// The provider's counts so far, and the bytes of calls' arguments that have arrived.
    fn progress(&self) -> (Usage, usize);

    fn finish(self) -> Result<Turn, Error>;
}

pub(crate) fn parse(data: &str) -> Result<Value, Error> {
    serde_json::from_str(data).map_err(Error::malformed)
}

/// Takes a value out of an event. Indexing to change it would panic where a provider has sent another shape.
pub(crate) fn take(event: &mut Value, pointer: &str) -> Value {
    event.pointer_mut(pointer).map(Value::take).unwrap_or_default()
}

/// A string's text. Anything else has none.
pub(crate) fn word(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

/// Text and lists arrive in pieces; anything else arrives whole.
pub(crate) fn append(gathered: &mut Value, piece: Value) {
    match (gathered, piece) {
        (Value::String(text), Value::String(more)) => text.push_str(&more),
        (Value::Array(items), Value::Array(more)) => items.extend(more),
        (gathered, piece) => *gathered = piece,
    }
}

/// Takes a parameter by the names that it has at other providers.
pub(crate) fn rename(body: &mut Map<String, Value>, others: &[&str], own: &str) {
    for other in others {
        if let Some(value) = body.shift_remove(*other) {
            body.entry(own).or_insert(value);
        }
    }
}

/// `none` is the `tool_choice` that switches tools off.
pub(crate) fn set_tools(prompt: &Prompt, body: &mut Map<String, Value>, write: impl Fn(&Tool) -> Value, none: Value) {
    if prompt.tools.is_empty() {
        return body.retain(|key, _| !matches!(key.as_str(), "tool_choice" | "parallel_tool_calls"));
    }
    body.insert("tools".into(), prompt.tools.iter().map(write).collect());
    if !prompt.may_call_tools {
        body.insert("tool_choice".into(), none);
    } else if matches!(prompt.messages.last(), Some(Message::Results(_))) {
        // A choice that forces a call would otherwise never let the model answer.
        body.shift_remove("tool_choice");
    }
}
