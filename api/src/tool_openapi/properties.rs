//! Properties that the fuzzer checks. A check panics if its property is violated, and returns whether the input was
//! well-formed.

use serde_json::{Map, Value, json};
use toolway_mcp::{Arguments, RawJson, Schema};

use super::schema::Components;

/// Keywords from which the translation infers an object or an array when a schema has no `type`.
const TYPE_IMPLYING_KEYWORDS: [&str; 7] =
    ["properties", "required", "additionalProperties", "patternProperties", "items", "prefixItems", "additionalItems"];

/// Checks the translation of a valid schema: the result is valid, refers only to its own components, and accepts all
/// arguments that the original accepts.
///
/// The input is a schema followed by any number of argument objects, separated by tabs.
pub async fn schemas(input: &[u8]) -> bool {
    let mut parts = input.split(|byte| *byte == b'\t').map(<[u8]>::to_vec);
    let Some(Ok(schema)) = parts.next().map(RawJson::parse) else { return false };
    let mut components = Components::new(&Map::from_iter([("JsonObject".into(), json!({"type": "object"}))]));
    let translated = components.arguments(Some(&schema), "In").schema;
    components.output(&schema, "Out");
    let components = RawJson::from_iter([("schemas", components.into_schemas())]);
    let document = RawJson::from_iter([("allOf", RawJson::array([translated])), ("components", components)]);
    assert!(RawJson::parse(document.as_bytes().clone()).is_ok());

    let Ok(original) = Schema::compile(schema.clone()).await else { return false };
    let Ok(value) = schema.read::<Value>() else { return false };
    if original.defect().is_some() {
        return false;
    }
    let translated = Schema::compile(document.clone()).await.unwrap_or_else(|error| panic!("{error}: {document}"));
    assert_eq!(translated.defect(), None, "{document}");
    if narrows(&value) {
        return true;
    }

    for arguments in parts.filter_map(|part| Arguments::parse(part).ok()) {
        if original.violations(&arguments).await.is_empty() {
            assert_eq!(translated.violations(&arguments).await, [], "{document}");
        }
    }
    true
}

/// Whether the translation may infer a missing `type` somewhere in this schema, and so accept fewer values than the
/// original.
fn narrows(schema: &Value) -> bool {
    match schema {
        Value::Array(items) => items.iter().any(narrows),
        Value::Object(keywords) => {
            let is_untyped =
                !keywords.contains_key("type") && TYPE_IMPLYING_KEYWORDS.iter().any(|it| keywords.contains_key(*it));
            is_untyped || keywords.values().any(narrows)
        }
        _ => false,
    }
}
