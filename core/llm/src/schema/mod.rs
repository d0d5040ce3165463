//! Converts a tool's schema into one that providers accept. The converted schema only guides the model: arguments are
//! still validated against the original.

mod names;
mod normalize;
mod pattern;
mod root;
mod simplify;

use std::{borrow::Cow, collections::HashSet};

use serde_json::{Map, Value, json};

use self::names::Renames;
use crate::Tool;

/// Subschemas that are nested deeper than this are replaced by one that allows any value.
const MAX_DEPTH: usize = 32;
/// Azure's limit on a tool's description, in characters.
const MAX_DESCRIPTION_CHARS: usize = 1024;

/// The members of one schema object.
type Keywords = Map<String, Value>;

impl Tool {
    /// The tool with a normalized schema: valid JSON Schema 2020-12, with a plain object as its root, and with only
    /// property names and patterns that every provider accepts.
    pub(crate) fn normalized(&self) -> Self {
        let schema = root::flatten(normalize::normalize(&self.schema, &Renames::of(&self.schema)));
        // Bedrock refuses an empty description.
        let description = if self.description.trim().is_empty() { &self.name } else { &self.description };
        Self::new(self.name.clone(), description.clone(), schema.into())
    }

    /// The tool with only the few schema keywords that the strictest providers know. Other keywords become text in the
    /// schema's descriptions, and so does the end of an overlong tool description.
    pub(crate) fn simplified(&self) -> Self {
        let Self { name, mut description, schema } = self.normalized();
        let mut schema = simplify::simplify(&schema);
        if description.chars().count() > MAX_DESCRIPTION_CHARS {
            let limit = description.floor_char_boundary(MAX_DESCRIPTION_CHARS);
            let end = description[..limit].rfind(char::is_whitespace).filter(|end| *end > limit / 2).unwrap_or(limit);
            add_note(&mut schema, description.split_off(end).trim());
        }
        Self::new(name, description, schema.into())
    }

    /// Restores the original property names in arguments that the model wrote for the normalized schema. Every value
    /// keeps its exact text.
    pub fn original_arguments(&self, written: &str) -> String {
        Renames::of(&self.schema).undo(&self.schema, written)
    }
}

/// Adds a sentence to a schema's description.
fn add_note(schema: &mut Keywords, note: &str) {
    match schema.get_mut("description") {
        Some(Value::String(text)) if !text.is_empty() => text.extend(["\n", note]),
        _ => {
            schema.insert("description".into(), note.into());
        }
    }
}

/// The JSON pointer in a `$ref`. `None` if it refers to another document.
fn pointer(reference: &Value) -> Option<Cow<'_, str>> {
    percent_encoding::percent_decode_str(reference.as_str()?.strip_prefix('#')?).decode_utf8().ok()
}

/// The schema that a `$ref` points to within `document`.
fn resolve_ref<'a>(document: &'a Value, reference: &Value) -> Option<&'a Value> {
    document.pointer(&pointer(reference)?).filter(|target| target.is_object())
}

/// The names in a schema's `type`, which is one name or a list of them.
fn types(schema: &Keywords) -> Vec<&str> {
    match schema.get("type") {
        Some(Value::Array(names)) => names.iter().filter_map(Value::as_str).collect(),
        other => other.and_then(Value::as_str).into_iter().collect(),
    }
}

/// Adds names to a schema's `required`, which may list each only once.
fn require(schema: &mut Keywords, names: impl IntoIterator<Item = Value>) {
    let known = schema.get("required").and_then(Value::as_array).cloned().unwrap_or_default();
    let mut seen = HashSet::new();
    let all: Vec<_> = known.into_iter().chain(names).filter(|name| seen.insert(name.clone())).collect();
    if !all.is_empty() {
        schema.insert("required".into(), json!(all));
    }
}

#[cfg(test)]
mod tests;
