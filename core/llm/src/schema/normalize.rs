//! Normalizes a schema to valid JSON Schema 2020-12. The input may be in any draft or in OpenAPI's dialect, and may
//! have mistakes.
//!
//! A keyword that cannot be understood is dropped. The targets of `$ref`s move to the root's `$defs`, and definitions
//! that nothing refers to are left out.

use std::{
    collections::{HashMap, HashSet},
    ptr,
};

use serde_json::{Value, json};

use super::{
    Keywords, MAX_DEPTH, add_note,
    names::{self, Renames},
    pattern, pointer, require, resolve_ref, types,
};
use crate::memory::memory_size;

pub(super) fn normalize(document: &Value, renames: &Renames) -> Keywords {
    let mut normalizer = Normalizer {
        document,
        renames,
        references: HashMap::from([(ptr::from_ref(document), "#".to_owned())]),
        definition_names: HashSet::new(),
        pending: Vec::new(),
        bytes_left: 4 * memory_size(document),
    };

    let mut root = normalizer.schema(document, 0);
    let mut definitions = Keywords::new();
    while let Some((name, target)) = normalizer.pending.pop() {
        definitions.insert(name, normalizer.schema(target, 1).into());
    }
    if !definitions.is_empty() {
        root.insert("$defs".into(), definitions.into());
    }
    root
}

struct Normalizer<'a> {
    document: &'a Value,
    renames: &'a Renames,
    /// The new `$ref` for each target.
    references: HashMap<*const Value, String>,
    definition_names: HashSet<String>,
    /// The targets that are still to be written, each with its name in `$defs`.
    pending: Vec<(String, &'a Value)>,
    /// How many more bytes may be copied to `$defs`. Targets can be nested in one another, so the copies could
    /// otherwise be far larger than the original.
    bytes_left: usize,
}

impl<'a> Normalizer<'a> {
    fn schema(&mut self, schema: &'a Value, depth: usize) -> Keywords {
        let given = match schema {
            Value::Object(given) if depth <= MAX_DEPTH => given,
            // People write `"path": "string"` where they mean `"path": {"type": "string"}`.
            Value::String(_) => return Keywords::from_iter(type_of(schema).map(|name| ("type".to_owned(), name))),
            _ => return Keywords::new(),
        };

        let mut normalized = Keywords::new();
        for (keyword, value) in given {
            normalized.extend(self.keyword(keyword, value, depth + 1).map(|value| (keyword.clone(), value)));
        }

        self.convert_tuple(schema, &mut normalized, depth + 1);
        self.convert_dependencies(schema, &mut normalized, depth + 1);
        convert_bounds(schema, &mut normalized);
        convert_nullable(schema, &mut normalized);

        // Draft 3 marks a required property inside that property.
        let properties = schema["properties"].as_object().into_iter().flatten();
        let marked = properties.filter(|(_, property)| property["required"] == true);
        require(&mut normalized, marked.map(|(name, _)| self.renames.shown(name).into()));
        describe_unportable_patterns(schema, &mut normalized);

        // OpenAI refuses an object without `properties` and an array without `items`.
        for (kind, needed) in [("object", "properties"), ("array", "items")] {
            if types(&normalized).contains(&kind) {
                normalized.entry(needed).or_insert(json!({}));
            }
        }
        normalized
    }

    /// The normalized value of a keyword, or `None` if the keyword is dropped.
    fn keyword(&mut self, keyword: &str, value: &'a Value, depth: usize) -> Option<Value> {
        let kept_if = |is_valid: bool| is_valid.then(|| value.clone());
        match keyword {
            "type" => type_of(value),
            "$ref" => self.reference(value).map(Value::from),
            "properties" => Some(self.properties(value.as_object()?, depth).into()),
            "patternProperties" => {
                let portable = value.as_object()?.iter().filter(|(key, _)| pattern::is_portable(key));
                Some(portable.map(|(key, inner)| (key.clone(), self.schema(inner, depth))).collect())
            }
            "required" => self.names(value),
            "allOf" | "anyOf" | "oneOf" => self.list(value, depth),
            "additionalProperties" | "unevaluatedProperties" | "unevaluatedItems" if value.is_boolean() => {
                Some(value.clone())
            }
            "additionalProperties"
            | "unevaluatedProperties"
            | "unevaluatedItems"
            | "propertyNames"
            | "items"
            | "contains"
            | "contentSchema"
            | "not"
            | "if"
            | "then"
            | "else" => value.is_object().then(|| self.schema(value, depth).into()),
            "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" => number(value),
            "multipleOf" => number(value).filter(|it| it.as_f64() > Some(0.0)),
            "minLength" | "maxLength" | "minItems" | "maxItems" | "minProperties" | "maxProperties" | "minContains"
            | "maxContains" => count(value),
            "uniqueItems" | "readOnly" | "writeOnly" | "deprecated" => kept_if(value.is_boolean()),
            "title" | "description" | "format" | "contentEncoding" | "contentMediaType" => kept_if(value.is_string()),
            "pattern" => kept_if(value.as_str().is_some_and(pattern::is_portable)),
            "enum" => kept_if(value.as_array().is_some_and(|values| !values.is_empty())),
            "examples" => kept_if(value.is_array()),
            "const" | "default" => Some(value.clone()),
            // These are converted elsewhere in this file, or are no longer needed.
            "prefixItems" | "additionalItems" | "dependencies" | "dependentRequired" | "dependentSchemas"
            | "nullable" | "definitions" | "id" => None,
            // An unknown keyword is valid, and may tell the model something.
            _ => kept_if(!keyword.starts_with('$') && !value.is_null()),
        }
    }

    fn properties(&mut self, given: &'a Keywords, depth: usize) -> Keywords {
        let mut properties = Keywords::new();
        // The schema `false` forbids a property, so the model is not told of it.
        for (name, schema) in given.iter().filter(|(_, schema)| **schema != false) {
            let mut property = self.schema(schema, depth);
            let shown = self.renames.shown(name);
            if shown != name {
                add_note(&mut property, &format!("The tool knows this as `{name}`."));
            }
            properties.insert(shown.to_owned(), property.into());
        }
        properties
    }

    fn list(&mut self, schemas: &'a Value, depth: usize) -> Option<Value> {
        let schemas = schemas.as_array().filter(|schemas| !schemas.is_empty())?;
        Some(schemas.iter().map(|schema| self.schema(schema, depth)).collect())
    }

    /// Normalizes a list of property names, as in `required`. A single name is accepted in place of a list.
    fn names(&self, value: &Value) -> Option<Value> {
        let listed = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        let mut seen = HashSet::new();
        let names = listed.iter().filter_map(Value::as_str).filter(|name| seen.insert(*name));
        let shown: Vec<_> = names.map(|name| self.renames.shown(name)).collect();
        (!shown.is_empty()).then(|| shown.into())
    }

    /// The new value of a `$ref`, whose target is queued for `$defs`. `None` if the target does not exist, is in
    /// another document, or would exceed the size limit.
    fn reference(&mut self, reference: &Value) -> Option<String> {
        let target = resolve_ref(self.document, reference)?;
        if let Some(known) = self.references.get(&ptr::from_ref(target)) {
            return Some(known.clone());
        }
        let Some(bytes_left) = self.bytes_left.checked_sub(memory_size(target)) else {
            self.bytes_left = 0;
            return None;
        };
        self.bytes_left = bytes_left;

        let mut name = names::stem(&pointer(reference)?.rsplit('/').next()?.replace("~1", "/"));
        while !self.definition_names.insert(name.clone()) {
            name = format!("{name}_{}", self.definition_names.len());
        }
        let normalized = format!("#/$defs/{name}");
        self.references.insert(ptr::from_ref(target), normalized.clone());
        self.pending.push((name, target));
        Some(normalized)
    }

    /// Converts a tuple. Before 2020-12, a tuple was a list in `items`, and `additionalItems` described the remaining
    /// items.
    fn convert_tuple(&mut self, schema: &'a Value, normalized: &mut Keywords, depth: usize) {
        let (tuple, rest) =
            if schema["items"].is_array() { ("items", "additionalItems") } else { ("prefixItems", "items") };
        let Some(items) = self.list(&schema[tuple], depth) else { return };
        if schema[rest] == false {
            normalized.entry("maxItems").or_insert(items.as_array().map(Vec::len).into());
        }
        normalized.insert("prefixItems".into(), items);
        if !normalized.contains_key("items") {
            normalized.insert("items".into(), self.schema(&schema[rest], depth).into());
        }
    }

    /// Converts dependencies. Before 2019-09, `dependentRequired` and `dependentSchemas` were one keyword,
    /// `dependencies`.
    fn convert_dependencies(&mut self, schema: &'a Value, normalized: &mut Keywords, depth: usize) {
        let keywords = ["dependencies", "dependentRequired", "dependentSchemas"];
        for (name, needed) in keywords.iter().filter_map(|keyword| schema[keyword].as_object()).flatten() {
            let (keyword, needed) = match self.names(needed) {
                Some(names) => ("dependentRequired", names),
                None => ("dependentSchemas", self.schema(needed, depth).into()),
            };
            normalized.entry(keyword).or_insert(json!({}))[self.renames.shown(name)] = needed;
        }
    }
}

/// Converts a `type` to the standard's names. People also use those of programming languages, such as `int`. Returns
/// `None` if a name is unknown, because one such as `any` may stand for every type.
fn type_of(value: &Value) -> Option<Value> {
    let mut names = Vec::new();
    for given in value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice) {
        let name = match given.as_str()?.to_ascii_lowercase().as_str() {
            "string" | "str" | "text" => "string",
            "integer" | "int" | "int32" | "int64" | "long" => "integer",
            "number" | "float" | "double" | "decimal" => "number",
            "boolean" | "bool" => "boolean",
            "array" | "list" | "tuple" => "array",
            "object" | "dict" | "map" => "object",
            "null" | "none" => "null",
            _ => return None,
        };
        if !names.contains(&name) {
            names.push(name);
        }
    }
    match names[..] {
        [] => None,
        [name] => Some(name.into()),
        _ => Some(names.into()),
    }
}

/// The value as a number. A number that is written as a string is accepted too.
fn number(value: &Value) -> Option<Value> {
    match value {
        Value::Number(_) => Some(value.clone()),
        Value::String(text) => text.parse().ok().map(Value::Number),
        _ => None,
    }
}

/// The value as a whole number that is not negative.
fn count(value: &Value) -> Option<Value> {
    number(value).filter(|number| number.as_f64().is_some_and(|it| it >= 0.0 && it.fract() == 0.0))
}

/// Converts exclusive bounds. In draft 4 and OpenAPI 3.0, `"exclusiveMinimum": true` makes `minimum` exclusive.
fn convert_bounds(schema: &Value, normalized: &mut Keywords) {
    for (bound, exclusive) in [("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")] {
        if schema[exclusive] == true
            && let Some(limit) = normalized.shift_remove(bound)
        {
            normalized.insert(exclusive.into(), limit);
        }
    }
}

/// Converts OpenAPI 3.0's `nullable` to the type `null`.
fn convert_nullable(schema: &Value, normalized: &mut Keywords) {
    if schema["nullable"] != true {
        return;
    }
    let mut names = types(normalized);
    if !names.is_empty() && !names.contains(&"null") {
        names.push("null");
        let names = json!(names);
        normalized.insert("type".into(), names);
    }
    if let Some(Value::Array(values)) = normalized.get_mut("enum")
        && !values.contains(&Value::Null)
    {
        values.push(Value::Null);
    }
}

/// Mentions the patterns that were dropped as not portable in the description. The model can still follow a pattern
/// that its provider could not compile.
fn describe_unportable_patterns(schema: &Value, normalized: &mut Keywords) {
    if let Some(pattern) = schema["pattern"].as_str()
        && !normalized.contains_key("pattern")
    {
        add_note(normalized, &format!("Must match the regular expression {pattern}"));
    }
    let keys = schema["patternProperties"].as_object().into_iter().flat_map(Keywords::keys);
    for pattern in keys.filter(|pattern| !pattern::is_portable(pattern)) {
        add_note(normalized, &format!("Takes keys that match the regular expression {pattern}"));
        normalized.shift_remove("additionalProperties");
    }
}
