//! The usual members of a tool's result, for generated clients. A result itself passes through unread.

#![expect(dead_code, reason = "these only describe a body")]

use serde_json::Value;
use utoipa::ToSchema;

/// An MCP tool result, as its server sent it. It may have more members.
#[derive(ToSchema)]
#[schema(rename_all = "camelCase")]
pub(super) struct ToolResult {
    /// The result as text and media.
    #[schema(required = false)]
    content: Vec<ContentBlock>,
    /// The result as data.
    #[schema(required = false)]
    structured_content: Value,
    /// Whether the tool failed. `content` then says why.
    #[schema(required = false)]
    is_error: bool,
    /// The server's metadata.
    #[schema(rename = "_meta", required = false)]
    meta: JsonObject,
}

/// A part of a result. It may have more members.
#[derive(ToSchema)]
#[schema(rename_all = "camelCase")]
struct ContentBlock {
    /// `text`, `image`, `audio`, `resource_link` or `resource`. More may be added.
    r#type: String,
    /// With `text`: the text.
    #[schema(required = false)]
    text: String,
    /// With `image` and `audio`: the bytes, in base64.
    #[schema(required = false)]
    data: String,
    /// With `image`, `audio` and `resource_link`: the media type.
    #[schema(required = false)]
    mime_type: String,
    /// With `resource_link`: the resource's URI.
    #[schema(required = false)]
    uri: String,
    /// With `resource_link`: the resource's name.
    #[schema(required = false)]
    name: String,
    /// With `resource`: its `uri`, and its `text` or `blob`.
    #[schema(required = false)]
    resource: JsonObject,
}

/// Any JSON object.
#[derive(ToSchema)]
#[schema(value_type = Object)]
struct JsonObject(Value);
