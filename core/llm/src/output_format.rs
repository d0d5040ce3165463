//! Asks for an answer that fits a JSON Schema: in the system prompt, and with the provider's own feature if that can
//! express the schema.

use serde_json::{Map, Value, json};

/// The formats of strings that Anthropic can enforce.
const ANTHROPIC_FORMATS: [&str; 10] =
    ["date-time", "time", "date", "duration", "email", "hostname", "uri", "ipv4", "ipv6", "uuid"];
/// The keywords that OpenAI's strict mode takes.
const STRICT_KEYWORDS: &str = "$defs $ref $schema additionalProperties anyOf const description enum exclusiveMaximum \
    exclusiveMinimum items maxItems maximum minItems minimum multipleOf pattern properties required title type";

/// The paragraph for the system prompt. A provider's feature constrains the model, but does not always show it the
/// schema.
pub(crate) fn instructions(schema: &Value) -> String {
    format!(
        "Your final answer must be one JSON value that fits this JSON Schema, with no other text and no code fence:\n\
         {schema}"
    )
}

/// The `text.format` of the Responses API. OpenAI takes only schemas of objects.
pub(crate) fn for_responses(schema: &Value) -> Option<Value> {
    if *schema == json!({"type": "object"}) {
        return Some(json!({"type": "json_object"}));
    }
    let is_strict = schema.get("anyOf").is_none() && is_strict(schema);
    let format = || json!({"type": "json_schema", "name": "answer", "schema": schema, "strict": is_strict});
    (schema["type"] == "object").then(format)
}

/// The `response_format` of Chat Completions, which has the same members one level down.
pub(crate) fn for_chat(schema: &Value) -> Option<Value> {
    let mut format = for_responses(schema)?;
    if format["type"] == "json_schema" {
        format.as_object_mut()?.shift_remove("type");
        format = json!({"type": "json_schema", "json_schema": format});
    }
    Some(format)
}

/// Whether strict mode takes the schema as it is. Every object has to require all its properties, and forbid others.
fn is_strict(schema: &Value) -> bool {
    let Some(keywords) = schema.as_object() else { return false };
    let members = |keyword| schema[keyword].as_object().into_iter().flatten();
    let is_required =
        |name: &String| schema["required"].as_array().is_some_and(|names| names.iter().any(|it| it == name));

    let is_closed = schema["additionalProperties"] == false && members("properties").all(|(name, _)| is_required(name));
    let named = members("properties").chain(members("$defs")).map(|(_, inner)| inner);
    let mut inner = named.chain(schema["anyOf"].as_array().into_iter().flatten()).chain(schema.get("items"));
    keywords.keys().all(|keyword| STRICT_KEYWORDS.split(' ').any(|known| known == keyword))
        && ["type", "anyOf", "$ref"].iter().any(|keyword| keywords.contains_key(*keyword))
        && (is_closed || !has_type(schema, "object"))
        && (keywords.contains_key("items") || !has_type(schema, "array"))
        && inner.all(is_strict)
}

fn has_type(schema: &Value, name: &str) -> bool {
    schema["type"] == name || schema["type"].as_array().is_some_and(|names| names.iter().any(|it| it == name))
}

/// Anthropic's `output_config.format`, or `None` if it would rule out answers that the schema is meant to allow.
pub(crate) fn for_anthropic(schema: &Value) -> Option<Value> {
    Some(json!({"type": "json_schema", "schema": restricted(schema)?}))
}

/// The schema with only the keywords that Anthropic takes, and with every object closed, as it requires.
fn restricted(schema: &Value) -> Option<Value> {
    let mut kept = Map::new();
    for (keyword, value) in schema.as_object()? {
        let value = match keyword.as_str() {
            "properties" | "$defs" | "definitions" => {
                let named = value.as_object()?.iter().map(|(name, inner)| Some((name.clone(), restricted(inner)?)));
                named.collect::<Option<Value>>()?
            }
            "anyOf" | "oneOf" => value.as_array()?.iter().map(restricted).collect::<Option<Value>>()?,
            "items" => restricted(value)?,
            "type" | "$ref" | "required" | "enum" | "const" | "title" | "description" => value.clone(),
            "format" if ANTHROPIC_FORMATS.iter().any(|format| value == format) => value.clone(),
            "additionalProperties" if *value != false => return None,
            "allOf" | "patternProperties" | "prefixItems" | "if" => return None,
            _ => continue,
        };
        kept.insert(if keyword == "oneOf" { "anyOf".into() } else { keyword.clone() }, value);
    }

    if has_type(schema, "object") {
        let properties = schema["properties"].as_object().filter(|properties| !properties.is_empty())?;
        let mut required = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
        if !required.all(|name| properties.contains_key(name)) {
            return None;
        }
        kept.insert("additionalProperties".into(), false.into());
    }
    ["type", "anyOf", "$ref", "enum", "const"].iter().any(|keyword| kept.contains_key(*keyword)).then(|| kept.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn strict_mode_is_used_only_for_a_schema_that_it_takes() {
        let closed = json!({"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"],
            "additionalProperties": false});
        let mut optional = closed.clone();
        optional["required"] = json!([]);
        let is_strict = |schema| for_responses(&schema).map(|format| format["strict"] == true);
        assert_eq!([closed, optional, json!({"type": "array"})].map(is_strict), [Some(true), Some(false), None]);
    }

    #[test]
    fn anthropic_gets_closed_objects_without_bounds() {
        let schema = json!({"type": "object", "properties": {"minimum": {"type": "integer", "minimum": 1}}});
        let expected =
            json!({"type": "object", "properties": {"minimum": {"type": "integer"}}, "additionalProperties": false});
        assert_eq!(restricted(&schema), Some(expected));
    }

    #[test]
    fn an_object_with_free_keys_is_not_closed() {
        for schema in [
            json!({"type": "object"}),
            json!({"type": "object", "properties": {"a": {"type": "string"}}, "additionalProperties": true}),
            json!({"type": "object", "properties": {"a": {}}}),
        ] {
            assert_eq!(restricted(&schema), None, "{schema}");
        }
    }
}
