//! Reads which arguments a tool takes, and under which names, from its definition.

use std::collections::HashMap;

use toolway_mcp::RawJson;
use toolway_openapi::ArgumentNames;

/// The keywords whose schemas describe the same object as the schema that has them.
pub(super) const COMBINATORS: [&str; 3] = ["allOf", "anyOf", "oneOf"];
pub(super) const MAX_SCHEMA_DEPTH: usize = 4;

/// Whether two names differ only in case, `_`, `-` and `.`, as `customer_id` and `customerId` do.
pub(super) fn is_same_name(a: &str, b: &str) -> bool {
    let letters = |name| str::chars(name).filter(|it| !matches!(it, '_' | '-' | '.')).map(|it| it.to_ascii_lowercase());
    letters(a).eq(letters(b))
}

/// If the schema is a reference such as `#/$defs/Order`: the two names in that reference, and what it refers to.
pub(super) fn referenced_schema(schema: &RawJson) -> Option<(String, String, RawJson)> {
    let reference: String = schema.field("$ref")?;
    let (section, name) = reference.strip_prefix("#/")?.split_once('/')?;
    Some((section.to_owned(), name.to_owned(), schema.get(section)?.get(name)?))
}

/// The arguments that a tool's schema names.
#[derive(Default)]
pub(crate) struct DeclaredArguments {
    pub(super) names: Vec<String>,
    /// Whether the schema says which arguments the tool takes. It does not if it has no `properties`, if it invites
    /// others, or if a part of it is elsewhere.
    is_complete: bool,
    /// For an OpenAPI operation: the names that its arguments have in the request.
    pub(super) in_request: ArgumentNames,
    /// For an OpenAPI operation: the `type` of each argument.
    types: HashMap<String, RawJson>,
}

impl DeclaredArguments {
    pub(crate) fn of(definition: &RawJson) -> Self {
        let schema = definition.get("inputSchema").unwrap_or(RawJson::empty_object());
        let mut declared = Self::default();
        let is_closed = match referenced_schema(&schema) {
            Some((_, _, target)) => declared.add(&schema.with("$ref", None), 0) & declared.add(&target, 0),
            None => declared.add(&schema, 0),
        };
        declared.is_complete &= is_closed;

        if let Some(in_request) = ArgumentNames::of(definition) {
            let properties = schema.get("properties").into_iter().flat_map(|it| it.members());
            declared.types = properties.filter_map(|(name, property)| Some((name, property.get("type")?))).collect();
            // The keys of a body that is a map are data, and so no argument is among them.
            declared.is_complete |= schema.get("additionalProperties").is_some_and(|it| it.get("type").is_some());
            declared.in_request = in_request;
        }
        declared
    }

    /// Returns `false` if the schema invites arguments that it does not name.
    fn add(&mut self, schema: &RawJson, depth: usize) -> bool {
        let [properties, additional, patterns, reference] =
            schema.get_all(["properties", "additionalProperties", "patternProperties", "$ref"]);
        self.is_complete |= properties.is_some();
        self.names.extend(properties.iter().flat_map(RawJson::members).map(|(name, _)| name));

        let mut is_closed = additional.is_none_or(|it| it.as_str() == "false") && patterns.or(reference).is_none();
        for part in schema.get_all(COMBINATORS).iter().flatten().flat_map(RawJson::items) {
            is_closed &= depth < MAX_SCHEMA_DEPTH && self.add(&part, depth + 1);
        }
        is_closed
    }

    /// The tool's own names for an argument.
    pub(super) fn spellings_of(&self, name: &str) -> impl Iterator<Item = &String> {
        self.names.iter().filter(move |declared| is_same_name(declared, name))
    }

    /// The arguments that are this one with a prefix or a suffix, such as `body_id` or `X-Id` for `id`.
    pub(super) fn twins_of(&self, name: &str) -> impl Iterator<Item = &String> {
        let twins = self.in_request.plain.iter().filter(move |(_, plain)| is_same_name(plain, name));
        twins.map(|(argument, _)| argument).filter(|argument| self.names.contains(argument))
    }

    /// Whether the tool names this argument anywhere.
    pub(super) fn has(&self, name: &str) -> bool {
        let mut members = self.in_request.spread.values().flatten();
        self.spellings_of(name).chain(self.twins_of(name)).next().is_some()
            || members.any(|member| is_same_name(member, name))
    }

    /// Whether the tool certainly does not take this argument.
    pub(super) fn lacks(&self, name: &str) -> bool {
        self.is_complete && !self.names.iter().any(|declared| declared == name)
    }

    /// One operation can take an id as text in its path, as a number in its body, and in a list in its query.
    pub(super) fn with_type_of(&self, name: &str, value: RawJson) -> RawJson {
        let Some(types) = self.types.get(name) else { return value };
        let takes = |kind| types.as_str().contains(kind);
        let (takes_text, takes_number) = (takes("string"), takes("integer") || takes("number"));
        let text = value.text().map_or_else(|| value.to_string(), String::from);
        match text.parse::<i128>() {
            Ok(number) if number.to_string() == text && takes_text != takes_number => {
                if takes_text {
                    RawJson::of(&text)
                } else {
                    RawJson::of(&number)
                }
            }
            _ if takes("array") && !takes_text && !takes_number && !value.as_str().starts_with('[') => {
                RawJson::array([value])
            }
            _ => value,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_tool_lacks_an_argument_only_if_its_schema_names_all_of_them() {
        let lacks = |schema| DeclaredArguments::of(&RawJson::of(&json!({"inputSchema": schema}))).lacks("id");
        assert!(lacks(json!({"properties": {"q": {}}})));
        for schema in [
            json!({"type": "object"}),
            json!({"properties": {"q": {}}, "additionalProperties": true}),
            json!({"properties": {"q": {}}, "anyOf": [{"properties": {"id": {}}}]}),
            json!({"properties": {"q": {}}, "allOf": [{"$ref": "#/$defs/A"}]}),
        ] {
            assert!(!lacks(schema.clone()), "{schema}");
        }
    }
}
