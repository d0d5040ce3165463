//! Reduces a schema to `type`, `description`, `properties`, `required`, `items`, `enum` with strings, and `anyOf` with
//! no other keyword beside it. Gemini and the grammars of local models support little more.

use std::ptr;

use serde_json::{Value, json};

use super::{Keywords, MAX_DEPTH, add_note, require, resolve_ref, types};
use crate::memory::memory_size;

/// Keywords that are removed, and mentioned in the description instead.
const DESCRIBED_KEYWORDS: &str = "const contentEncoding contentMediaType default dependentRequired deprecated examples \
    exclusiveMaximum exclusiveMinimum format maximum maxItems maxLength maxProperties minimum minItems minLength \
    minProperties multipleOf pattern uniqueItems";

/// Simplifies a schema that has been normalized. Each `$ref` is replaced by its target.
pub(super) fn simplify(document: &Value) -> Keywords {
    let mut simplifier = Simplifier { document, inlining: vec![document], bytes_left: 8 * memory_size(document) };
    simplifier.schema(document, 0)
}

struct Simplifier<'a> {
    document: &'a Value,
    /// The targets of the `$ref`s that are being inlined at the moment. A reference to one of them is recursive, and is
    /// not followed.
    inlining: Vec<&'a Value>,
    /// How many more bytes may be copied from the targets of `$ref`s. Without a limit, nested references could grow
    /// exponentially.
    bytes_left: usize,
}

impl<'a> Simplifier<'a> {
    fn schema(&mut self, schema: &'a Value, depth: usize) -> Keywords {
        let mut simple = Keywords::new();
        let mut alternatives = Vec::new();
        self.merge_into(&mut simple, &mut alternatives, schema, depth);

        if let Some(Value::Array(mut required)) = simple.shift_remove("required") {
            let is_declared =
                |name: &str| simple.get("properties").is_some_and(|properties| properties.get(name).is_some());
            required.retain(|name| name.as_str().is_some_and(is_declared));
            require(&mut simple, required);
        }

        let implied = [("properties", "object"), ("items", "array"), ("enum", "string")];
        let mut kinds: Vec<_> = types(&simple).into_iter().filter(|kind| *kind != "null").collect();
        if kinds.is_empty() {
            kinds.extend(implied.iter().filter(|(keyword, _)| simple.contains_key(*keyword)).map(|(_, kind)| *kind));
        }

        // If the schema has a type of its own (and properties, if that is `object`), its alternatives only narrow it,
        // and are dropped.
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

    /// Merges the keywords of `schema`, of its `$ref` and of its `allOf` into `simple`. The entries of its `anyOf` and
    /// `oneOf` go to `alternatives`.
    fn merge_into(&mut self, simple: &mut Keywords, alternatives: &mut Vec<Keywords>, schema: &'a Value, depth: usize) {
        if depth > MAX_DEPTH {
            return;
        }
        let Some(given) = schema.as_object() else { return };

        let mut described = Vec::new();
        for (keyword, value) in given {
            let listed = value.as_array().into_iter().flatten();
            match keyword.as_str() {
                "type" => {
                    simple.entry("type").or_insert(value.clone());
                }
                "description" => add_note(simple, value.as_str().unwrap_or_default()),
                "required" => require(simple, listed.cloned()),
                "enum" if listed.clone().all(Value::is_string) => {
                    simple.insert("enum".into(), value.clone());
                }
                "const" if value.is_string() => {
                    simple.insert("enum".into(), json!([value]));
                }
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
                    let items =
                        listed.flat_map(|item| into_alternatives(self.schema(item, depth + 1))).collect::<Vec<_>>();
                    described.push(format!("its first items, in order: {value}"));
                    simple.insert("items".into(), json!({"anyOf": items}));
                }
                "additionalProperties" if has_members(value) => described.push(format!("each other value: {value}")),
                "allOf" => listed.for_each(|part| self.merge_into(simple, alternatives, part, depth + 1)),
                "anyOf" | "oneOf" => {
                    // Drop the alternatives that only make the value optional: `null`, and `{"not": {}}`, which is how
                    // Zod writes that.
                    let possible = listed.filter(|entry| entry["type"] != "null" && entry["not"] != json!({}));
                    alternatives.extend(possible.flat_map(|entry| into_alternatives(self.schema(entry, depth + 1))));
                }
                "$ref" => self.merge_target(simple, alternatives, value, depth),
                _ if DESCRIBED_KEYWORDS.split_whitespace().any(|known| known == keyword) => {
                    described.push(format!("{keyword}: {value}"))
                }
                _ => {}
            }
        }

        if !described.is_empty() {
            add_note(simple, &format!("({})", described.join("; ")));
        }
    }

    /// Merges the target of a `$ref`. If the reference is recursive or the size limit is reached, only its type is
    /// taken.
    fn merge_target(
        &mut self,
        simple: &mut Keywords,
        alternatives: &mut Vec<Keywords>,
        reference: &Value,
        depth: usize,
    ) {
        let Some(target) = resolve_ref(self.document, reference) else { return };
        let is_recursive = self.inlining.iter().any(|inlining| ptr::eq(*inlining, target));
        if is_recursive || self.bytes_left == 0 {
            if let Some(kind) = target.get("type") {
                simple.entry("type").or_insert(kind.clone());
            }
            return;
        }

        self.bytes_left = self.bytes_left.saturating_sub(memory_size(target));
        self.inlining.push(target);
        self.merge_into(simple, alternatives, target, depth + 1);
        self.inlining.pop();
    }
}

fn has_members(value: &Value) -> bool {
    value.as_object().is_some_and(|members| !members.is_empty())
}

/// A schema of the type `kind`, with those keywords of `simple` that apply to that type.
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
fn into_alternatives(mut schema: Keywords) -> Vec<Keywords> {
    match schema.shift_remove("anyOf") {
        Some(alternatives) => serde_json::from_value(alternatives).unwrap_or_default(),
        None => vec![schema],
    }
}
