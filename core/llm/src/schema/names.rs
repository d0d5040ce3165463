//! Renames the properties whose names Anthropic refuses, such as `page[size]`, and restores the original names in
//! arguments.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    fmt, ptr,
};

use serde::{Deserialize, Deserializer, de};
use serde_json::{Value, json, value::RawValue};

use super::{MAX_DEPTH, resolve_ref};

const MAX_LENGTH: usize = 64;
/// Shorter than [`MAX_LENGTH`], to leave room for the number that tells equal replacements apart.
const MAX_STEM: usize = 56;

/// The renamed properties of one schema. A new name is never the name of another property anywhere in that schema.
#[derive(Default)]
pub(super) struct Renames {
    /// From the original name to the one that the model sees.
    shown: HashMap<String, String>,
    /// The reverse of `shown`.
    original: HashMap<String, String>,
}

pub(super) fn is_safe(name: &str) -> bool {
    (1..=MAX_LENGTH).contains(&name.len()) && name.chars().all(is_safe_character)
}

fn is_safe_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || "_.-".contains(character)
}

/// A safe name that still resembles the original. Comparison signs are spelled out, so that the model can tell
/// `DateSent<` from `DateSent>`.
pub(super) fn stem(name: &str) -> String {
    let mut spelled = name.to_owned();
    for (sign, word) in [("<=", " lte "), (">=", " gte "), ("<", " lt "), (">", " gt "), ("!=", " ne ")] {
        spelled = spelled.replace(sign, word);
    }
    let words: Vec<_> =
        spelled.split(|character| !is_safe_character(character)).filter(|word| !word.is_empty()).collect();
    if words.is_empty() { "field".into() } else { words.join("_").chars().take(MAX_STEM).collect() }
}

/// Collects the name of every property, at any depth.
fn collect_names<'a>(value: &'a Value, names: &mut BTreeSet<&'a str>) {
    names.extend(value["properties"].as_object().into_iter().flatten().map(|(name, _)| name.as_str()));
    let members = value.as_object().into_iter().flat_map(|members| members.values());
    members.chain(value.as_array().into_iter().flatten()).for_each(|child| collect_names(child, names));
}

impl Renames {
    pub(super) fn of(schema: &Value) -> Self {
        let mut names = BTreeSet::new();
        collect_names(schema, &mut names);

        let mut renames = Self::default();
        let mut last_numbers = HashMap::new();
        for name in names.iter().filter(|name| !is_safe(name)) {
            let stem = stem(name);
            let mut shown = stem.clone();
            let number = last_numbers.entry(stem.clone()).or_insert(1);
            while names.contains(shown.as_str()) || renames.original.contains_key(&shown) {
                *number += 1;
                shown = format!("{stem}_{number}");
            }
            renames.original.insert(shown.clone(), (*name).to_owned());
            renames.shown.insert((*name).to_owned(), shown);
        }
        renames
    }

    /// The name that the model sees.
    pub(super) fn shown<'a>(&'a self, name: &'a str) -> &'a str {
        self.shown.get(name).map_or(name, String::as_str)
    }

    /// Restores the original names in the arguments that the model has `written`. Text that is not JSON is returned
    /// unchanged.
    pub(super) fn undo(&self, schema: &Value, written: &str) -> String {
        if self.original.is_empty() {
            return written.to_owned();
        }
        self.undo_within(schema, vec![schema], written, 0)
    }

    /// Restores the names in the JSON text `value`, which `schemas` describe. A key is renamed only if one of them
    /// declares the original name, so the keys of a free-form object stay as they are.
    fn undo_within<'a>(&self, document: &'a Value, schemas: Vec<&'a Value>, value: &str, depth: usize) -> String {
        let schemas = with_branches(document, schemas);
        if schemas.is_empty() || depth > MAX_DEPTH {
            return value.to_owned();
        }

        if let Ok(Members(members)) = serde_json::from_str(value) {
            let member = |(key, value): &(String, &RawValue)| {
                let is_declared =
                    |name: &&String| schemas.iter().any(|schema| schema["properties"].get(name).is_some());
                let name = self.original.get(key).filter(is_declared).unwrap_or(key);
                let inner = schemas.iter().flat_map(|schema| schemas_of_member(schema, name)).collect();
                format!("{}:{}", json!(name), self.undo_within(document, inner, value.get(), depth + 1))
            };
            return format!("{{{}}}", members.iter().map(member).collect::<Vec<_>>().join(","));
        }

        let Ok(items) = serde_json::from_str::<Vec<&RawValue>>(value) else { return value.to_owned() };
        let item = |(index, item): (usize, &&RawValue)| {
            let inner = schemas.iter().filter_map(|schema| schema_of_item(schema, index)).collect();
            self.undo_within(document, inner, item.get(), depth + 1)
        };
        format!("[{}]", items.iter().enumerate().map(item).collect::<Vec<_>>().join(","))
    }
}

/// The given schemas, and every schema that applies to the same value through `$ref`, `anyOf` and similar keywords.
fn with_branches<'a>(document: &'a Value, mut pending: Vec<&'a Value>) -> Vec<&'a Value> {
    let mut found = Vec::new();
    let mut seen = HashSet::new();
    while let Some(schema) = pending.pop() {
        if !schema.is_object() || !seen.insert(ptr::from_ref(schema)) {
            continue;
        }
        found.push(schema);
        pending.extend(resolve_ref(document, &schema["$ref"]));
        pending.extend(["allOf", "anyOf", "oneOf"].iter().filter_map(|keyword| schema[keyword].as_array()).flatten());
        pending.extend(["if", "then", "else"].map(|keyword| &schema[keyword]));
        let dependent =
            ["dependentSchemas", "dependencies"].into_iter().filter_map(|keyword| schema[keyword].as_object());
        pending.extend(dependent.flat_map(|by_name| by_name.values()));
    }
    found
}

/// The schemas that may describe an object's member with this name.
fn schemas_of_member<'a>(schema: &'a Value, name: &str) -> Vec<&'a Value> {
    match schema["properties"].get(name) {
        Some(declared) => vec![declared],
        None => (schema["patternProperties"].as_object().into_iter().flat_map(|by_pattern| by_pattern.values()))
            .chain([&schema["additionalProperties"], &schema["unevaluatedProperties"]])
            .collect(),
    }
}

/// The schema of an array's item at this index.
fn schema_of_item(schema: &Value, index: usize) -> Option<&Value> {
    let in_tuple = schema["prefixItems"].get(index).or(schema["items"].get(index));
    in_tuple.or_else(|| [&schema["items"], &schema["additionalItems"]].into_iter().find(|rest| rest.is_object()))
}

/// An object's members, in order. Duplicate keys are kept, so that validation later refuses the call because of them.
struct Members<'a>(Vec<(String, &'a RawValue)>);

impl<'de> Deserialize<'de> for Members<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Members(Vec::new()))
    }
}

impl<'de> de::Visitor<'de> for Members<'de> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: de::MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(member) = map.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}
