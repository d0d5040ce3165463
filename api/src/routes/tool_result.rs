//! Describes the common fields of a tool's result, so that generated clients have types for them. These types are never
//! built: a real result is passed through without being parsed.

#![expect(dead_code, reason = "these only describe a body")]

use serde_json::Value;
use utoipa::ToSchema;

/// An MCP tool result, exactly as the server sent it. It may have fields that are not listed here.
#[derive(ToSchema)]
#[schema(rename_all = "camelCase")]
pub(super) struct ToolResult {
    /// The result, as blocks of text and media.
    #[schema(required = false)]
    content: Vec<ContentBlock>,
    /// The result as structured data.
    #[schema(required = false)]
    structured_content: Value,
    /// Whether the tool failed. If it did, `content` says why.
    #[schema(required = false)]
    is_error: bool,
    /// Any metadata that the server added.
    #[schema(rename = "_meta", required = false)]
    meta: JsonObject,
}

/// One block of a tool result. It may have fields that are not listed here.
#[derive(ToSchema)]
#[schema(rename_all = "camelCase")]
struct ContentBlock {
    /// The block's type: `text`, `image`, `audio`, `resource_link` or `resource`. More types may be added.
    r#type: String,
    /// For a `text` block: the text.
    #[schema(required = false)]
    text: String,
    /// For an `image` or `audio` block: the bytes, in base64.
    #[schema(required = false)]
    data: String,
    /// For an `image`, `audio` or `resource_link` block: the media type.
    #[schema(required = false)]
    mime_type: String,
    /// For a `resource_link` block: the resource's URI.
    #[schema(required = false)]
    uri: String,
    /// For a `resource_link` block: the resource's name.
    #[schema(required = false)]
    name: String,
    /// For a `resource` block: the embedded resource, with its `uri` and either `text` or `blob`.
    #[schema(required = false)]
    resource: JsonObject,
}

/// Any JSON object.
#[derive(ToSchema)]
#[schema(value_type = Object)]
struct JsonObject(Value);
