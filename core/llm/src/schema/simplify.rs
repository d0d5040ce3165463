//! Says what a schema says with `type`, `description`, `properties`, `required`, `items`, an `enum` of strings and an
//! `anyOf` that stands alone. Gemini and the grammars of local models know little more.

use std::ptr;

use serde_json::{Value, json};

use super::{Keywords, MAX_DEPTH, add_note, follow, require, types};
use crate::gauge::weigh;

/// Keywords that become a line of the description.
const DESCRIBED: &str = "const contentEncoding contentMediaType default dependentRequired deprecated examples \
    exclusiveMaximum exclusiveMinimum format maximum maxItems maxLength maxProperties minimum minItems minLength \
    minProperties multipleOf pattern uniqueItems";

/// Takes a schema that has been restated.
pub(super) fn simplify(document: &Value) -> Keywords {
    let mut simplifier = Simplifier { document, entered: vec![document], room: 8 * weigh(document) };
    simplifier.schema(document, 0)
}

struct Simplifier<'a> {
    document: &'a Value,
    /// The targets of the `$ref`s that are being written out. One that refers to itself ends there.
    entered: Vec<&'a Value>,
    /// How much more may be copied from the targets of `$ref`s.
    room: usize,
}

impl<'a> Simplifier<'a> {
    fn schema(&mut self, schema: &'a Value, depth: usize) -> Keywords {
        let mut simple = Keywords::new();
        let mut alternatives = Vec::new();
        self.merge_into(&mut simple, &mut alternatives, schema, depth);
        if let Some(Value::Array(mut required)) = simple.shift_remove("required") {
            let is_declared = |name: &str| simple.get("properties").is_some_and(|it| it.get(name).is_some());
            required.retain(|name| name.as_str().is_some_and(is_declared));
            require(&mut simple, required);
        }
        let implied = [("properties", "object"), ("items", "array"), ("enum", "string")];
        let mut kinds: Vec<_> = types(&simple).into_iter().filter(|kind| *kind != "null").collect();
        if kinds.is_empty() {
            kinds.extend(implied.iter().filter(|(keyword, _)| simple.contains_key(*keyword)).map(|(_, kind)| *kind));
        }
        // Alternatives that only narrow an object with properties, or a type that is given, are not needed.
        let is_complete =
            !kinds.is_empty() && (kinds != ["object"] || simple.get("properties").is_some_and(has_members));
        if is_complete || alternatives.is_empty() {
            if kinds.is_empty() {
                kinds = vec!["string", "number", "boolean", "object"];
            }
            alternatives = kinds.into_iter().map(|kind| of_type(&simple, kind)).collect();
        }
        if let Some(description) = simple.get("description").and_then(Value::as_str) {
            add_note(&mut alternatives[0], description);
        }
        match <[_; 1]>::try_from(alternatives) {
            Ok([only]) => only,
            Err(several) => Keywords::from_iter([("anyOf".to_owned(), several.into())]),
        }
    }

    /// Gathers what `schema`, its `$ref` and its `allOf` say in `simple`, and its `anyOf` and `oneOf` in `alternatives`.
    fn merge_into(&mut self, simple: &mut Keywords, alternatives: &mut Vec<Keywords>, schema: &'a Value, depth: usize) {
        let Some(given) = schema.as_object().filter(|_| depth <= MAX_DEPTH) else { return };
        let mut described = Vec::new();
        for (keyword, value) in given {
            let listed = value.as_array().into_iter().flatten();
            match keyword.as_str() {
                "type" => drop(simple.entry("type").or_insert(value.clone())),
                "description" => add_note(simple, value.as_str().unwrap_or_default()),
                "required" => require(simple, listed.cloned()),
                "enum" if listed.clone().all(Value::is_string) => drop(simple.insert("enum".into(), value.clone())),
                "const" if value.is_string() => drop(simple.insert("enum".into(), json!([value]))),
                "enum" => described.push(format!("one of {value}")),
                "properties" => {
                    let properties = simple.entry("properties").or_insert(json!({}));
                    for (name, property) in value.as_object().into_iter().flatten() {
                        properties[name] = self.schema(property, depth + 1).into();
                    }
                }
                "items" if !given.contains_key("prefixItems") => {
                    simple.insert("items".into(), self.schema(value, depth + 1).into());
                }
                "prefixItems" => {
                    let items = listed.flat_map(|item| split(self.schema(item, depth + 1))).collect::<Vec<_>>();
                    described.push(format!("its first items, in order: {value}"));
                    simple.insert("items".into(), json!({"anyOf": items}));
                }
                "additionalProperties" if has_members(value) => described.push(format!("each other value: {value}")),
                "allOf" => listed.for_each(|part| self.merge_into(simple, alternatives, part, depth + 1)),
                "anyOf" | "oneOf" => {
                    // Zod writes an optional value as the alternative of `{"not": {}}` and that value.
                    let possible = listed.filter(|it| it["type"] != "null" && it["not"] != json!({}));
                    alternatives.extend(possible.flat_map(|it| split(self.schema(it, depth + 1))));
                }
                "$ref" => self.merge_target(simple, alternatives, value, depth),
                _ if DESCRIBED.split_whitespace().any(|it| it == keyword) => {
                    described.push(format!("{keyword}: {value}"))
                }
                _ => {}
            }
        }
        if !described.is_empty() {
            add_note(simple, &format!("({})", described.join("; ")));
        }
    }

    fn merge_target(
        &mut self,
        simple: &mut Keywords,
        alternatives: &mut Vec<Keywords>,
        reference: &Value,
        depth: usize,
    ) {
        let Some(target) = follow(self.document, reference) else { return };
        let is_recursive = self.entered.iter().any(|entered| ptr::eq(*entered, target));
        if is_recursive || self.room == 0 {
            if let Some(kind) = target.get("type") {
                simple.entry("type").or_insert(kind.clone());
            }
            return;
        }
        self.room = self.room.saturating_sub(weigh(target));
        self.entered.push(target);
        self.merge_into(simple, alternatives, target, depth + 1);
        self.entered.pop();
    }
}

fn has_members(value: &Value) -> bool {
    value.as_object().is_some_and(|members| !members.is_empty())
}

/// A schema of one type, with those keywords of `simple` that belong to that type.
fn of_type(simple: &Keywords, kind: &str) -> Keywords {
    let (own, fallback): (&[&str], _) = match kind {
        "object" => (&["properties", "required"], json!({"type": kind, "properties": {}})),
        "array" => (&["items"], json!({"type": kind, "items": {"type": "string"}})),
        "string" => (&["enum"], json!({"type": kind})),
        _ => (&[], json!({"type": kind})),
    };
    let given = simple.iter().filter(|(keyword, _)| own.contains(&keyword.as_str()));
    let all = fallback.as_object().into_iter().flatten().chain(given);
    all.map(|(keyword, value)| (keyword.clone(), value.clone())).collect()
}

/// The alternatives of a simplified schema, or the schema itself if it has none.
fn split(mut schema: Keywords) -> Vec<Keywords> {
    match schema.shift_remove("anyOf") {
        Some(alternatives) => serde_json::from_value(alternatives).unwrap_or_default(),
        None => vec![schema],
    }
}
