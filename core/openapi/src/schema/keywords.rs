//! Translates the keywords that hold no other schema into JSON Schema 2020-12.
//!
//! A keyword that is unknown, or whose value has the wrong type, is left out. That can only let more arguments through,
//! and the service checks them itself.

use indexmap::{IndexMap, IndexSet};
use serde_json::Value;
use toolway_mcp::{RawJson, Schema};

use super::Merged;
use crate::document::{Object, flag_of, text_of};

pub(crate) type Keywords = IndexMap<&'static str, RawJson>;

const TYPES: [&str; 7] = ["string", "number", "integer", "boolean", "array", "object", "null"];
const COUNTS: [&str; 6] = ["minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"];
const MAX_EXAMPLE_BYTES: usize = 100;
const MAX_PATTERN_BYTES: usize = 2048;

pub(super) fn is_nullable(keywords: &Object) -> bool {
    keywords.is_set("nullable") || keywords.is_set("x-nullable")
}

/// The keywords that describe a value without restricting it.
pub(super) fn annotations(source: &Object) -> Keywords {
    let mut keywords = Keywords::new();
    if let Some(description) = source.text("description").filter(|text| !text.trim().is_empty()) {
        keywords.insert("description", RawJson::of(description.trim()));
    }
    keywords.extend(source.get("default").filter(|it| is_plain_json(it)).map(|default| ("default", default.clone())));
    if source.is_set("deprecated") {
        keywords.insert("deprecated", RawJson::of(&true));
    }
    let example = source.get("example").filter(|it| it.as_bytes().len() <= MAX_EXAMPLE_BYTES && is_plain_json(it));
    keywords.extend(example.map(|example| ("examples", RawJson::array([example.clone()]))));
    keywords
}

/// Whether every client can hold the value as a constant. One number such as `1e400` would make it refuse the whole
/// list, and validators take a key such as `$ref` or `$id` for a keyword wherever it stands.
fn is_plain_json(value: &RawJson) -> bool {
    value.read::<Value>().is_ok_and(|value| !has_dollar_key(&value))
}

fn has_dollar_key(value: &Value) -> bool {
    match value {
        Value::Object(members) => members.iter().any(|(key, member)| key.starts_with('$') || has_dollar_key(member)),
        Value::Array(items) => items.iter().any(has_dollar_key),
        _ => false,
    }
}

/// The `type`, with `null` if the schema is nullable.
pub(super) fn declared_type(schema: &Merged) -> Option<RawJson> {
    let mut types = IndexSet::new();
    for name in schema.types() {
        types.insert(if name == "file" { "string" } else { *TYPES.iter().find(|known| **known == name)? });
    }
    let first = *types.first()?;
    if schema.keywords.text("format").is_some_and(|format| format == "int-or-string") {
        types.extend(["string", "integer"]);
    }
    if is_nullable(&schema.keywords) {
        types.insert("null");
    }
    Some(if types.len() == 1 { RawJson::of(first) } else { RawJson::of(&Vec::from_iter(types)) })
}

pub(super) fn translate(schema: &Merged) -> Keywords {
    let source = &schema.keywords;
    let mut keywords: Keywords = declared_type(schema).map(|it| ("type", it)).into_iter().collect();
    keywords.extend(annotations(source));
    keywords.extend(allowed_values(schema).map(|values| ("enum", values)));

    let mut copy = |name: &'static str, is_valid: fn(&RawJson) -> bool| {
        keywords.extend(source.get(name).filter(|value| is_valid(value)).map(|value| (name, value.clone())));
    };
    if !is_nullable(source) {
        copy("const", is_plain_json);
    }
    for name in ["format", "contentEncoding"] {
        copy(name, |value| value.text().is_some());
    }
    for name in COUNTS {
        copy(name, |value| value.read::<u64>().is_ok());
    }
    copy("pattern", |value| value.text().is_some_and(|it| it.len() <= MAX_PATTERN_BYTES && Schema::is_pattern(&it)));
    copy("multipleOf", |value| value.read::<u64>().is_ok_and(|factor| factor > 0));
    copy("uniqueItems", |value| value.as_bytes() == "true");

    for (inclusive, exclusive) in [("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")] {
        let number = |name| source.get(name).filter(|value| value.read::<f64>().is_ok()).cloned();
        // Before OpenAPI 3.1, the exclusive keyword is a flag on the other.
        let name = if source.is_set(exclusive) { exclusive } else { inclusive };
        keywords.extend(number(inclusive).map(|limit| (name, limit)));
        keywords.extend(number(exclusive).map(|limit| (exclusive, limit)));
    }
    keywords
}

fn allowed_values(schema: &Merged) -> Option<RawJson> {
    let listed = schema.keywords.get("enum").filter(|values| is_plain_json(values))?.items();
    // Generators put an array's `enum` on the array as well as on its items.
    let is_misplaced = schema.has_type("array") && !listed.iter().any(|value| value.as_bytes().starts_with(b"["));
    if listed.is_empty() || is_misplaced {
        return None;
    }

    // Authors leave out quotes that YAML needs, and add some around numbers. The spelling of `1.10` is lost by then.
    let types = schema.types();
    let is_fraction = |value: &RawJson| value.read::<f64>().is_ok() && value.read::<i64>().is_err();
    if types == ["string"] && listed.iter().any(is_fraction) {
        return None;
    }
    let as_declared = |value: RawJson| {
        let converted = text_of(&value).and_then(|text| match &types[..] {
            [name] if name == "string" => Some(RawJson::of(&text)),
            [name] if name == "boolean" => flag_of(&text).map(|flag| RawJson::of(&flag)),
            [_] => RawJson::parse(text).ok().filter(|it| it.read::<f64>().is_ok()),
            _ => None,
        });
        converted.unwrap_or(value)
    };
    let null = is_nullable(&schema.keywords).then(|| RawJson::of(&()));
    let mut values = IndexMap::new();
    for value in listed.into_iter().map(as_declared).chain(null) {
        values.insert(value.as_bytes().clone(), value);
    }
    Some(RawJson::array(values.into_values()))
}
