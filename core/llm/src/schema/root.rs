//! Flattens a schema's root into a plain object, which providers require. The properties of the root's branches
//! (`$ref`, `allOf`, `anyOf` and `oneOf`) move up into it.

use std::collections::VecDeque;

use serde_json::{Value, json};

use super::{Keywords, add_note, require, resolve_ref};
use crate::memory::memory_size;

const COMBINERS: [&str; 3] = ["allOf", "anyOf", "oneOf"];

/// Flattens the root of a schema that has been normalized.
pub(super) fn flatten(mut root: Keywords) -> Keywords {
    let document = Value::from(root.clone());
    root.retain(|keyword, _| {
        !["$ref", "not", "enum", "const"].contains(&&**keyword) && !COMBINERS.contains(&&**keyword)
    });
    root.insert("type".into(), "object".into());
    root.entry("properties").or_insert(json!({}));

    // Many branches can refer to one large schema, or to each other. So the total size that is copied is limited, and
    // branches beyond the limit are left out.
    let mut bytes_left = 4 * memory_size(&document);
    let mut required = Vec::new();
    let mut alternatives = Vec::new();
    let mut pending = VecDeque::from(Branch { schema: &document, always_applies: true }.children(&document));
    while let Some(branch) = pending.pop_front() {
        let Some(left) = bytes_left.checked_sub(memory_size(branch.schema)) else { break };
        bytes_left = left;

        for (name, property) in branch.schema["properties"].as_object().into_iter().flatten() {
            widen(&mut root["properties"][name], property);
        }
        match branch.schema["required"].as_array() {
            Some(names) if branch.always_applies => required.extend(names.iter().cloned()),
            Some(_) => alternatives.push(branch.schema["required"].to_string()),
            None => {}
        }
        pending.extend(branch.children(&document));
    }

    require(&mut root, required);
    if alternatives.len() > 1 {
        add_note(&mut root, &format!("Takes one of these sets of properties: {}.", alternatives.join(" or ")));
    }
    root
}

/// A schema that is part of the root, directly or through other branches.
struct Branch<'a> {
    schema: &'a Value,
    /// Whether every value has to match it. That is not so beneath an `anyOf` or a `oneOf`.
    always_applies: bool,
}

impl<'a> Branch<'a> {
    /// The target of this schema's `$ref`, and the entries of its `allOf`, `anyOf` and `oneOf`.
    fn children(&self, document: &'a Value) -> Vec<Self> {
        let mut children = Vec::new();
        if let Some(schema) = resolve_ref(document, &self.schema["$ref"]) {
            children.push(Self { schema, always_applies: self.always_applies });
        }
        for combiner in COMBINERS {
            let always_applies = self.always_applies && combiner == "allOf";
            let entries = self.schema[combiner].as_array().into_iter().flatten();
            children.extend(entries.map(|schema| Self { schema, always_applies }));
        }
        children
    }
}

/// Widens a property's schema so that it also allows `alternative`. `known` is `null` if the property has no schema
/// yet.
fn widen(known: &mut Value, alternative: &Value) {
    if known.is_null() || known == alternative {
        known.clone_from(alternative);
        return;
    }
    match known.get_mut("anyOf") {
        Some(Value::Array(alternatives)) => alternatives.push(alternative.clone()),
        _ => *known = json!({"anyOf": [known.take(), alternative]}),
    }
}
