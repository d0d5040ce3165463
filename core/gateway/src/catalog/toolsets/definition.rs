//! A tool's definition as a toolset offers it. What the toolset does not change stays as the source wrote it.

use std::cell::LazyCell;

use toolway_mcp::RawJson;

use super::{
    arguments::{AppliedArgument, applied_arguments},
    declared::{COMBINATORS, DeclaredArguments, MAX_SCHEMA_DEPTH, referenced_schema},
};
use crate::{
    access::Permit,
    base::{Result, digest},
    catalog::tools::tool_changed,
    settings::{Toolset, ToolsetArgument, ToolsetEntry},
};

/// The definition that the caller sees of the permit's server's tool.
pub(crate) fn offered_definition(permit: &Permit, definition: &RawJson) -> RawJson {
    permit
        .hops()
        .iter()
        .rev()
        .fold(definition.clone(), |definition, hop| as_offered(hop.entries(), hop.entry(), &definition))
}

/// Checks the pins of the toolsets on the way to a tool, which the caller names `tool`.
pub(crate) fn ensure_toolsets_pins_allow(permit: &Permit, tool: &str, definition: &RawJson) -> Result<()> {
    let pins = &permit.caller().tenant.pins;
    if !permit.hops().iter().any(|hop| pins.has(&hop.toolset.name)) {
        return Ok(());
    }

    let hops: Vec<_> = permit.hops().iter().zip(permit.names(tool)).collect();
    let mut definition = definition.clone();
    for (hop, (toolset, name)) in hops.into_iter().rev() {
        definition = as_offered(hop.entries(), hop.entry(), &definition);
        let digest = digest::of(&definition);
        if !pins.admits(toolset, name, || &digest) {
            return Err(tool_changed(toolset));
        }
    }
    Ok(())
}

pub(super) fn as_offered(toolset: Toolset, entry: &ToolsetEntry, definition: &RawJson) -> RawJson {
    let arguments = applied_arguments(toolset, entry, &LazyCell::new(|| DeclaredArguments::of(definition)));
    let mut definition = without_app(definition);
    if entry.name.is_some() {
        // A client would show the source's title in place of the new name.
        let annotations = definition.get("annotations").map(|it| it.with("title", None));
        definition = definition.with("title", None).with("annotations", annotations);
    }
    for (key, text) in [("name", &entry.name), ("description", &entry.description)] {
        if let Some(text) = text {
            definition = definition.with(key, Some(RawJson::of(text)));
        }
    }

    match definition.get("inputSchema") {
        Some(schema) if !arguments.is_empty() => {
            let mut edited = edit_schema(&arguments, &schema, 0);
            if let Some((section, name, target)) = referenced_schema(&schema) {
                let section_json =
                    schema.get(&section).map(|it| it.with(&name, Some(edit_schema(&arguments, &target, 0))));
                edited = edited.with(&section, section_json);
            }
            definition.with("inputSchema", Some(edited))
        }
        _ => definition,
    }
}

/// A toolset has no resources, so a host could not load the tool's MCP App.
fn without_app(definition: &RawJson) -> RawJson {
    let Some(meta) = definition.get("_meta").filter(|meta| meta.as_str().contains("resourceUri")) else {
        return definition.clone();
    };
    let ui = meta.get("ui").map(|ui| ui.with("resourceUri", None));
    definition.with("_meta", Some(meta.with("ui/resourceUri", None).with("ui", ui)))
}

fn edit_schema(arguments: &[AppliedArgument], schema: &RawJson, depth: usize) -> RawJson {
    if !schema.is_object() || depth > MAX_SCHEMA_DEPTH {
        return schema.clone();
    }

    let edit_member = |(key, value): (String, RawJson)| {
        let is_list = value.as_str().starts_with('[');
        let value = match key.as_str() {
            "properties" if value.is_object() => value
                .members()
                .into_iter()
                .filter_map(|(name, property)| edit_property(arguments, name, property))
                .collect(),
            "required" if is_list => {
                let is_supplied = |name: &RawJson| {
                    let argument = name.text().and_then(|name| settings_of(arguments, &name));
                    argument.is_some_and(|argument| argument.is_hidden() || argument.default.is_some())
                };
                RawJson::array(value.items().into_iter().filter(|name| !is_supplied(name)))
            }
            key if is_list && COMBINATORS.contains(&key) => {
                RawJson::array(value.items().iter().map(|part| edit_schema(arguments, part, depth + 1)))
            }
            _ => value,
        };
        (key, value)
    };
    schema.members().into_iter().map(edit_member).collect()
}

fn settings_of<'a>(arguments: &[AppliedArgument<'a>], name: &str) -> Option<&'a ToolsetArgument> {
    arguments
        .iter()
        .find(|argument| argument.name == name && argument.within.is_none())
        .map(|argument| argument.settings)
}

/// `None` for a hidden argument.
fn edit_property(arguments: &[AppliedArgument], name: String, mut property: RawJson) -> Option<(String, RawJson)> {
    if let Some(argument) = settings_of(arguments, &name) {
        if argument.is_hidden() {
            return None;
        }
        if let Some(default) = &argument.default {
            property = property.with("default", Some(RawJson::of(default)));
        }
        if let Some(description) = &argument.description {
            property = property.with("description", Some(RawJson::of(description)));
        }
    }
    let members = arguments.iter().filter(|argument| argument.within.as_ref() == Some(&name));
    let members: Vec<_> = members.map(|member| AppliedArgument { within: None, ..member.clone() }).collect();
    Some((name, if members.is_empty() { property } else { edit_schema(&members, &property, 0) }))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn offered_schema(schema: &Value) -> Value {
        let arguments = json!({"id": {"from": "user"}, "limit": {"default": 20, "description": "Few."}});
        let entry = serde_json::from_value(json!({"tool": "a.b", "arguments": arguments})).unwrap();
        as_offered(Toolset(&[]), &entry, &RawJson::of(&json!({"inputSchema": schema}))).field("inputSchema").unwrap()
    }

    #[test]
    fn arguments_are_hidden_wherever_the_schema_declares_them() {
        let source = json!({"properties": {"id": {}, "limit": {}, "q": {}}, "required": ["id", "limit", "q"]});
        let offered =
            json!({"properties": {"limit": {"default": 20, "description": "Few."}, "q": {}}, "required": ["q"]});
        let layouts: [fn(&Value) -> Value; 3] =
            [Value::clone, |it| json!({"allOf": [it, true]}), |it| json!({"$ref": "#/$defs/A", "$defs": {"A": it}})];
        for layout in layouts {
            assert_eq!(offered_schema(&layout(&source)), layout(&offered));
        }
    }
}
