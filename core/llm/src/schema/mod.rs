//! Changes a tool's schema into one that providers accept. That schema only guides the model: arguments are still
//! validated against the original.

mod names;
mod pattern;
mod restate;
mod root;
mod simplify;

use std::{borrow::Cow, collections::HashSet};

use serde_json::{Map, Value, json};

use self::names::Renames;
use crate::Tool;

/// What lies deeper in a schema is shown as "any value".
const MAX_DEPTH: usize = 32;
/// Azure's limit, in characters.
const MAX_SIMPLE_DESCRIPTION: usize = 1024;

type Keywords = Map<String, Value>;

impl Tool {
    /// The tool with a schema that is valid JSON Schema 2020-12, has a plain object as its root, and has only property
    /// names and patterns that every provider takes.
    pub(crate) fn restated(&self) -> Self {
        let schema = root::flatten(restate::restate(&self.schema, &Renames::of(&self.schema)));
        // Bedrock refuses an empty description.
        let description = if self.description.trim().is_empty() { &self.name } else { &self.description };
        Self::new(self.name.clone(), description.clone(), schema.into())
    }

    /// The tool in the few keywords that the strictest providers know. The other keywords, and the end of a long
    /// description, move into the descriptions inside the schema.
    pub(crate) fn simplified(&self) -> Self {
        let Self { name, mut description, schema } = self.restated();
        let mut schema = simplify::simplify(&schema);
        if description.chars().count() > MAX_SIMPLE_DESCRIPTION {
            let limit = description.floor_char_boundary(MAX_SIMPLE_DESCRIPTION);
            let end = description[..limit].rfind(char::is_whitespace).filter(|end| *end > limit / 2).unwrap_or(limit);
            add_note(&mut schema, description.split_off(end).trim());
        }
        Self::new(name, description, schema.into())
    }

    /// Gives a model's arguments the property names of the original schema. Every value keeps its characters.
    pub fn original_arguments(&self, written: &str) -> String {
        Renames::of(&self.schema).undo(&self.schema, written)
    }
}

/// Adds a sentence to a schema's description.
fn add_note(schema: &mut Keywords, note: &str) {
    match schema.get_mut("description") {
        Some(Value::String(text)) if !text.is_empty() => text.extend(["\n", note]),
        _ => drop(schema.insert("description".into(), note.into())),
    }
}

/// The JSON pointer of a `$ref` that stays within its document.
fn pointer(reference: &Value) -> Option<Cow<'_, str>> {
    percent_encoding::percent_decode_str(reference.as_str()?.strip_prefix('#')?).decode_utf8().ok()
}

/// The schema that such a `$ref` points to.
fn follow<'a>(document: &'a Value, reference: &Value) -> Option<&'a Value> {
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
