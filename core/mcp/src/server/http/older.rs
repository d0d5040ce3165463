//! Restates what a legacy client would refuse, often together with all that is around it.

use serde_json::json;

use crate::{RawJson, Revision};

/// Legacy `structuredContent` is an object. Any other value stays as text, unless the result has content already.
pub(super) fn with_object_content(result: RawJson) -> RawJson {
    let Some(value) = result.get("structuredContent").filter(|value| !value.is_object()) else { return result };
    let content = result.get("content").filter(|content| !content.items().is_empty());
    let content = content.unwrap_or_else(|| RawJson::of(&json!([{"type": "text", "text": value.as_str()}])));
    result.with_all([("structuredContent", None), ("content", Some(content))])
}

/// A block of a kind that came after `revision` becomes text.
pub(super) fn with_known_content(method: &str, revision: Revision, result: RawJson) -> RawJson {
    let known = |block: RawJson| {
        let text = match block.field::<String>("type").as_deref() {
            Some("resource_link") => block.to_string(),
            Some("audio") if revision < Revision::V2025_03_26 => format!("[audio, which MCP {revision} cannot carry]"),
            _ => return block,
        };
        RawJson::of(&json!({"type": "text", "text": text}))
    };
    let in_message = |message: RawJson| message.with("content", message.get("content").map(known));
    let (key, change): (_, &dyn Fn(RawJson) -> RawJson) = match method {
        _ if revision >= Revision::V2025_06_18 => return result,
        "tools/call" => ("content", &known),
        "prompts/get" => ("messages", &in_message),
        _ => return result,
    };
    let Some(items) = result.get(key).map(|it| it.items()).filter(|it| !it.is_empty()) else { return result };
    result.with(key, Some(RawJson::array(items.into_iter().map(change))))
}

/// A legacy tool's schemas say that they are of objects, and each of their properties is an object too.
pub(super) fn with_object_schemas(tool: RawJson) -> RawJson {
    let input = tool.get("inputSchema").filter(RawJson::is_object).unwrap_or(RawJson::empty_object());
    let schemas = [("inputSchema", Some(input)), ("outputSchema", tool.get("outputSchema"))];
    let changes = schemas.into_iter().filter_map(|(key, schema)| Some((key, of_an_object(&schema?)?)));
    changes.fold(tool, |tool, (key, schema)| tool.with(key, Some(schema)))
}

/// `None` if it is one already.
fn of_an_object(schema: &RawJson) -> Option<RawJson> {
    let properties = schema.get("properties").map(|it| it.members());
    let object = RawJson::literal(r#""object""#);
    if schema.get("type").as_ref() == Some(&object) && properties.iter().flatten().all(|(_, it)| it.is_object()) {
        return None;
    }
    let restate = |(name, property): (String, RawJson)| match property.as_bytes()[0] {
        b'{' => (name, property),
        b'f' => (name, RawJson::literal(r#"{"not":{}}"#)),
        _ => (name, RawJson::empty_object()),
    };
    Some(
        schema.with_all([
            ("type", Some(object)),
            ("properties", properties.map(|it| it.into_iter().map(restate).collect())),
        ]),
    )
}
