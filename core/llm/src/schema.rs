//! Changes a tool's schema into one that providers accept. It only ever loosens: arguments are still validated
//! against the original.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

use crate::gauge::weigh;

const COMBINERS: [&str; 3] = ["allOf", "anyOf", "oneOf"];

pub(crate) fn adapt(schema: &Value) -> Value {
    let mut root = schema.as_object().cloned().unwrap_or_default();
    flatten(&mut root, schema);
    root.insert("type".into(), "object".into());
    let mut root = Value::Object(root);
    complete(&mut root);
    root
}

/// The root must be a plain object, so the properties of its branches move up into it.
fn flatten(root: &mut Map<String, Value>, document: &Value) {
    let mut branches: Vec<_> = root.shift_remove("$ref").map(|to| (json!({"$ref": to}), true)).into_iter().collect();
    for combiner in COMBINERS {
        let Some(Value::Array(listed)) = root.shift_remove(combiner) else { continue };
        branches.extend(listed.into_iter().map(|branch| (branch, combiner == "allOf")));
    }
    root.retain(|keyword, _| !matches!(keyword.as_str(), "$schema" | "not" | "enum" | "const"));
    // Many branches can refer to one large schema. Those beyond this are left out, which only loosens.
    let (mut room, mut names) = (4 * weigh(document), Vec::new());
    for (branch, always_applies) in &branches {
        let target = branch["$ref"].as_str().and_then(|to| document.pointer(to.strip_prefix('#')?));
        let branch = target.unwrap_or(branch);
        let Some(left) = room.checked_sub(weigh(branch)) else { break };
        room = left;
        if let Value::Object(properties) = root.entry("properties").or_insert(json!({})) {
            for (name, property) in branch["properties"].as_object().into_iter().flatten() {
                match properties.get_mut(name) {
                    Some(known) if known != property => widen(known, property),
                    _ => drop(properties.insert(name.clone(), property.clone())),
                }
            }
        }
        names.extend(branch["required"].as_array().filter(|_| *always_applies).into_iter().flatten());
    }
    if !names.is_empty()
        && let Value::Array(required) = root.entry("required").or_insert(json!([]))
    {
        let mut known: HashSet<_> = required.iter().cloned().collect();
        required.extend(names.into_iter().filter(|name| known.insert((*name).clone())).cloned());
    }
}

fn widen(known: &mut Value, alternative: &Value) {
    match known.get_mut("anyOf") {
        Some(Value::Array(alternatives)) => alternatives.push(alternative.clone()),
        _ => *known = json!({"anyOf": [known.take(), alternative]}),
    }
}

/// OpenAI refuses an object without `properties` and an array without `items`.
fn complete(schema: &mut Value) {
    let Value::Object(keywords) = schema else {
        return schema.as_array_mut().into_iter().flatten().for_each(complete);
    };
    for (kind, needed) in [("object", "properties"), ("array", "items")] {
        let declared = keywords.get("type");
        if declared.is_some_and(|it| it == kind || it.as_array().is_some_and(|all| all.iter().any(|it| it == kind))) {
            keywords.entry(needed).or_insert(json!({}));
        }
    }
    for (keyword, value) in keywords {
        match (keyword.as_str(), value) {
            ("const" | "default" | "enum" | "examples", _) => {}
            ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(by_name)) => {
                by_name.values_mut().for_each(complete);
            }
            (_, other) => complete(other),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_root_of_alternatives_becomes_one_object_that_admits_each() {
        let schema = json!({
            "oneOf": [{"$ref": "#/$defs/a"}, {"properties": {"kind": {"const": "b"}, "b": {}}, "required": ["b"]}],
            "allOf": [{"required": ["kind"]}],
            "$defs": {"a": {"properties": {"kind": {"const": "a"}}}},
        });
        let adapted = adapt(&schema);
        assert_eq!(adapted["properties"], json!({"kind": {"anyOf": [{"const": "a"}, {"const": "b"}]}, "b": {}}));
        assert_eq!((&adapted["type"], &adapted["required"]), (&json!("object"), &json!(["kind"])));
        assert!(COMBINERS.iter().all(|combiner| adapted.get(combiner).is_none()));
    }

    #[test]
    fn many_references_to_one_large_branch_do_not_multiply_it() {
        let large = json!({"properties": {"a": {"enum": (0..1000).collect::<Vec<_>>()}}});
        let branches = vec![json!({"$ref": "#/$defs/large"}); 1000];
        let schema = json!({"properties": {"a": {}}, "allOf": branches, "$defs": {"large": large}});
        assert!(weigh(&adapt(&schema)) < 6 * weigh(&schema));
    }

    #[test]
    fn bare_objects_and_arrays_are_completed_but_data_is_not() {
        let schema = json!({"properties": {"default": {"type": ["array", "null"], "default": {"type": "object"}}}});
        let property = json!({"type": ["array", "null"], "default": {"type": "object"}, "items": {}});
        assert_eq!(adapt(&schema)["properties"]["default"], property);
        assert_eq!(adapt(&Value::Null), json!({"type": "object", "properties": {}}));
    }
}
