//! What holds for any input. A check panics where it does not, and says whether the input was well-formed.

use serde_json::{Map, Value, json};
use toolway_mcp::{Arguments, RawJson, Schema};

use super::schema::Components;

/// The keywords that are taken to mean a type where none is given.
const OF_ONE_TYPE: [&str; 7] =
    ["properties", "required", "additionalProperties", "patternProperties", "items", "prefixItems", "additionalItems"];

/// The input is a schema and some arguments, between tabs. Restated as components, a valid schema refers only to those,
/// is still valid, and takes all arguments that it took before.
pub async fn schemas(input: &[u8]) -> bool {
    let mut parts = input.split(|byte| *byte == b'\t').map(<[u8]>::to_vec);
    let Some(Ok(schema)) = parts.next().map(RawJson::parse) else { return false };
    let mut components = Components::new(&Map::from_iter([("JsonObject".into(), json!({"type": "object"}))]));
    let (restated, _) = (components.arguments(Some(&schema), "In").schema, components.output(&schema, "Out"));
    let components = RawJson::from_iter([("schemas", components.into_schemas())]);
    let document = RawJson::from_iter([("allOf", RawJson::array([restated])), ("components", components)]);
    assert!(RawJson::parse(document.as_bytes().clone()).is_ok());
    let (Ok(original), Ok(value)) = (Schema::compile(schema.clone()).await, schema.read::<Value>()) else {
        return false;
    };
    if original.defect().is_some() {
        return false;
    }
    let restated = Schema::compile(document.clone()).await.unwrap_or_else(|error| panic!("{error}: {document}"));
    assert_eq!(restated.defect(), None, "{document}");
    for arguments in parts.filter_map(|part| Arguments::parse(part).ok()).filter(|_| !narrows(&value)) {
        if original.violations(&arguments).await.is_empty() {
            assert_eq!(restated.violations(&arguments).await, [], "{document}");
        }
    }
    true
}

fn narrows(schema: &Value) -> bool {
    match schema {
        Value::Array(items) => items.iter().any(narrows),
        Value::Object(keywords) => {
            let is_untyped = !keywords.contains_key("type") && OF_ONE_TYPE.iter().any(|it| keywords.contains_key(*it));
            is_untyped || keywords.values().any(narrows)
        }
        _ => false,
    }
}
