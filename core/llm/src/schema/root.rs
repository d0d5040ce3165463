//! Providers want a plain object as a schema's root, so the properties of the root's branches move up into it.

use std::collections::VecDeque;

use serde_json::{Value, json};

use super::{Keywords, add_note, follow, require};
use crate::gauge::weigh;

const COMBINERS: [&str; 3] = ["allOf", "anyOf", "oneOf"];

/// Takes a schema that has been restated.
pub(super) fn flatten(mut root: Keywords) -> Keywords {
    let document = Value::from(root.clone());
    root.retain(|keyword, _| {
        !["$ref", "not", "enum", "const"].contains(&&**keyword) && !COMBINERS.contains(&&**keyword)
    });
    root.insert("type".into(), "object".into());
    root.entry("properties").or_insert(json!({}));
    // Many branches can refer to one large schema, or to each other. Those beyond this room are left out.
    let mut room = 4 * weigh(&document);
    let mut required = Vec::new();
    let mut alternatives = Vec::new();
    let mut pending = VecDeque::from(branches(&document, &document, true));
    while let Some((branch, always_applies)) = pending.pop_front() {
        let Some(left) = room.checked_sub(weigh(branch)) else { break };
        room = left;
        for (name, property) in branch["properties"].as_object().into_iter().flatten() {
            admit(&mut root["properties"][name], property);
        }
        match branch["required"].as_array() {
            Some(names) if always_applies => required.extend(names.iter().cloned()),
            Some(_) => alternatives.push(branch["required"].to_string()),
            None => {}
        }
        pending.extend(branches(&document, branch, always_applies));
    }
    require(&mut root, required);
    if alternatives.len() > 1 {
        add_note(&mut root, &format!("Takes one of these sets of properties: {}.", alternatives.join(" or ")));
    }
    root
}

/// The schemas that `schema` is made of, each with whether every value has to fit it.
fn branches<'a>(document: &'a Value, schema: &'a Value, always_applies: bool) -> Vec<(&'a Value, bool)> {
    let listed = COMBINERS.into_iter().flat_map(|combiner| {
        let branches = schema[combiner].as_array().into_iter().flatten();
        branches.map(move |branch| (branch, always_applies && combiner == "allOf"))
    });
    follow(document, &schema["$ref"]).map(|target| (target, always_applies)).into_iter().chain(listed).collect()
}

/// Widens a property's schema, which is null if there is none yet, so that it also admits `alternative`.
fn admit(known: &mut Value, alternative: &Value) {
    if known.is_null() || known == alternative {
        return known.clone_from(alternative);
    }
    match known.get_mut("anyOf") {
        Some(Value::Array(alternatives)) => alternatives.push(alternative.clone()),
        _ => *known = json!({"anyOf": [known.take(), alternative]}),
    }
}
