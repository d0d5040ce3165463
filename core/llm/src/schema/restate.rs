//! Says in valid JSON Schema 2020-12 what a schema says in any draft, in OpenAPI's dialect, or with mistakes.
//!
//! A keyword that cannot be understood is dropped. The targets of `$ref`s move to the root's `$defs`, and definitions
//! that nothing refers to are left out.

use std::{
    collections::{HashMap, HashSet},
    ptr,
};

use serde_json::{Value, json};

use super::{
    Keywords, MAX_DEPTH, add_note, follow,
    names::{self, Renames},
    pattern, pointer, require, types,
};
use crate::gauge::weigh;

pub(super) fn restate(document: &Value, renames: &Renames) -> Keywords {
    let mut restater = Restater {
        document,
        renames,
        references: HashMap::from([(ptr::from_ref(document), "#".to_owned())]),
        definition_names: HashSet::new(),
        pending: Vec::new(),
        room: 4 * weigh(document),
    };
    let mut root = restater.schema(document, 0);
    let mut definitions = Keywords::new();
    while let Some((name, target)) = restater.pending.pop() {
        definitions.insert(name, restater.schema(target, 1).into());
    }
    if !definitions.is_empty() {
        root.insert("$defs".into(), definitions.into());
    }
    root
}

struct Restater<'a> {
    document: &'a Value,
    renames: &'a Renames,
    /// The new `$ref` for each target.
    references: HashMap<*const Value, String>,
    definition_names: HashSet<String>,
    /// The targets that are still to be written, each with its name in `$defs`.
    pending: Vec<(String, &'a Value)>,
    /// How much more may be copied to `$defs`. Targets can lie inside one another.
    room: usize,
}

impl<'a> Restater<'a> {
    fn schema(&mut self, schema: &'a Value, depth: usize) -> Keywords {
        let given = match schema {
            Value::Object(given) if depth <= MAX_DEPTH => given,
            // People write `"path": "string"` for a property.
            Value::String(_) => return Keywords::from_iter(type_of(schema).map(|it| ("type".to_owned(), it))),
            _ => return Keywords::new(),
        };
        let mut restated = Keywords::new();
        for (keyword, value) in given {
            restated.extend(self.keyword(keyword, value, depth + 1).map(|value| (keyword.clone(), value)));
        }
        self.restate_tuple(schema, &mut restated, depth + 1);
        self.restate_dependencies(schema, &mut restated, depth + 1);
        restate_bounds(schema, &mut restated);
        restate_nullable(schema, &mut restated);
        // Draft 3 marks a required property inside that property.
        let properties = schema["properties"].as_object().into_iter().flatten();
        let marked = properties.filter(|(_, property)| property["required"] == true);
        require(&mut restated, marked.map(|(name, _)| self.renames.shown(name).into()));
        describe_odd_patterns(schema, &mut restated);
        // OpenAI refuses an object without `properties` and an array without `items`.
        for (kind, needed) in [("object", "properties"), ("array", "items")] {
            if types(&restated).contains(&kind) {
                restated.entry(needed).or_insert(json!({}));
            }
        }
        restated
    }

    /// The value that a keyword keeps, if any.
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
                kept_if(true)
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
            "const" | "default" => kept_if(true),
            // `schema` and `restate` deal with these.
            "prefixItems" | "additionalItems" | "dependencies" | "dependentRequired" | "dependentSchemas"
            | "nullable" | "definitions" | "id" => None,
            // An unknown keyword is valid, and may tell the model something.
            _ => kept_if(!keyword.starts_with('$') && !value.is_null()),
        }
    }

    fn properties(&mut self, given: &'a Keywords, depth: usize) -> Keywords {
        let mut properties = Keywords::new();
        // The schema `false` forbids a property.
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

    /// A list of property names, or a single one in place of the list.
    fn names(&self, value: &Value) -> Option<Value> {
        let listed = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        let mut seen = HashSet::new();
        let names = listed.iter().filter_map(Value::as_str).filter(|name| seen.insert(*name));
        let shown: Vec<_> = names.map(|name| self.renames.shown(name)).collect();
        (!shown.is_empty()).then(|| shown.into())
    }

    /// `None` for a reference that leads nowhere or to another document.
    fn reference(&mut self, reference: &Value) -> Option<String> {
        let target = follow(self.document, reference)?;
        if let Some(known) = self.references.get(&ptr::from_ref(target)) {
            return Some(known.clone());
        }
        let Some(room) = self.room.checked_sub(weigh(target)) else {
            self.room = 0;
            return None;
        };
        self.room = room;
        let mut name = names::stem(&pointer(reference)?.rsplit('/').next()?.replace("~1", "/"));
        while !self.definition_names.insert(name.clone()) {
            name = format!("{name}_{}", self.definition_names.len());
        }
        let restated = format!("#/$defs/{name}");
        self.references.insert(ptr::from_ref(target), restated.clone());
        self.pending.push((name, target));
        Some(restated)
    }

    /// Before 2020-12, a tuple was a list in `items`, and `additionalItems` described the rest.
    fn restate_tuple(&mut self, schema: &'a Value, restated: &mut Keywords, depth: usize) {
        let (tuple, rest) =
            if schema["items"].is_array() { ("items", "additionalItems") } else { ("prefixItems", "items") };
        let Some(items) = self.list(&schema[tuple], depth) else { return };
        if schema[rest] == false {
            restated.entry("maxItems").or_insert(items.as_array().map(Vec::len).into());
        }
        restated.insert("prefixItems".into(), items);
        if !restated.contains_key("items") {
            restated.insert("items".into(), self.schema(&schema[rest], depth).into());
        }
    }

    /// Before 2019-09, both kinds of dependency were in `dependencies`.
    fn restate_dependencies(&mut self, schema: &'a Value, restated: &mut Keywords, depth: usize) {
        let keywords = ["dependencies", "dependentRequired", "dependentSchemas"];
        for (name, needed) in keywords.iter().filter_map(|keyword| schema[keyword].as_object()).flatten() {
            let (keyword, needed) = match self.names(needed) {
                Some(names) => ("dependentRequired", names),
                None => ("dependentSchemas", self.schema(needed, depth).into()),
            };
            restated.entry(keyword).or_insert(json!({}))[self.renames.shown(name)] = needed;
        }
    }
}

/// The standard's names for the types in `value`, which may be those of a programming language. One that is not known,
/// such as `any`, may stand for every type.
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

/// A number, also one that is written as text.
fn number(value: &Value) -> Option<Value> {
    match value {
        Value::Number(_) => Some(value.clone()),
        Value::String(text) => text.parse().ok().map(Value::Number),
        _ => None,
    }
}

fn count(value: &Value) -> Option<Value> {
    number(value).filter(|number| number.as_f64().is_some_and(|it| it >= 0.0 && it.fract() == 0.0))
}

/// In draft 4 and OpenAPI 3.0, `"exclusiveMinimum": true` says how to read `minimum`.
fn restate_bounds(schema: &Value, restated: &mut Keywords) {
    for (bound, exclusive) in [("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")] {
        if schema[exclusive] == true
            && let Some(limit) = restated.shift_remove(bound)
        {
            restated.insert(exclusive.into(), limit);
        }
    }
}

/// OpenAPI 3.0 has `nullable` in place of the type `null`.
fn restate_nullable(schema: &Value, restated: &mut Keywords) {
    if schema["nullable"] != true {
        return;
    }
    let mut names = types(restated);
    if !names.is_empty() && !names.contains(&"null") {
        names.push("null");
        let names = json!(names);
        restated.insert("type".into(), names);
    }
    match restated.get_mut("enum") {
        Some(Value::Array(values)) if !values.contains(&Value::Null) => values.push(Value::Null),
        _ => {}
    }
}

/// A model can still read a pattern that its provider could not compile.
fn describe_odd_patterns(schema: &Value, restated: &mut Keywords) {
    if let Some(pattern) = schema["pattern"].as_str().filter(|_| !restated.contains_key("pattern")) {
        add_note(restated, &format!("Must match the regular expression {pattern}"));
    }
    let keys = schema["patternProperties"].as_object().into_iter().flat_map(Keywords::keys);
    for pattern in keys.filter(|pattern| !pattern::is_portable(pattern)) {
        add_note(restated, &format!("Takes keys that match the regular expression {pattern}"));
        restated.shift_remove("additionalProperties");
    }
}
