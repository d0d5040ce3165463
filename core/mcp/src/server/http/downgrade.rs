//! Downgrades the parts of a result that a legacy client does not know, since it would often reject the whole result.

use serde_json::json;

use crate::{RawJson, Revision};

/// Removes a `structuredContent` that is not an object, which the legacy era does not allow. If the result has no other
/// content, the value becomes a text block.
pub(super) fn with_object_content(result: RawJson) -> RawJson {
    let mut value = None;
    // `get` would not do, because it treats `null` as absent.
    result.each_member(|key, member| {
        if key == "structuredContent" {
            value = Some(member);
        }
    });

    let Some(value) = value.filter(|value| !value.is_object()) else { return result };
    if value.as_bytes() == "null" {
        return result.with("structuredContent", None);
    }

    let content = result.get("content").filter(|content| !content.items().is_empty());
    let content = content.unwrap_or_else(|| RawJson::of(&json!([{"type": "text", "text": value.as_str()}])));
    result.with_all([("structuredContent", None), ("content", Some(content))])
}

/// Replaces content blocks of types that are newer than `revision` with text blocks.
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

/// Rewrites the properties in a tool's schemas that are `true` or `false`, because the legacy era requires objects.
pub(super) fn with_object_properties(mut tool: RawJson) -> RawJson {
    for key in ["inputSchema", "outputSchema"] {
        if let Some(schema) = tool.get(key).and_then(|schema| replace_boolean_properties(&schema)) {
            tool = tool.with(key, Some(schema));
        }
    }
    tool
}

/// Replaces a schema's boolean properties with equivalent objects. Returns `None` if it has none.
fn replace_boolean_properties(schema: &RawJson) -> Option<RawJson> {
    let properties = schema.get("properties")?.members();
    if properties.iter().all(|(_, property)| property.is_object()) {
        return None;
    }

    let replace = |(name, property): (String, RawJson)| match property.as_bytes()[0] {
        b'{' => (name, property),
        b'f' => (name, RawJson::literal(r#"{"not":{}}"#)),
        _ => (name, RawJson::empty_object()),
    };
    Some(schema.with("properties", Some(properties.into_iter().map(replace).collect())))
}
