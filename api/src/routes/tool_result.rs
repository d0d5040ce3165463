//! Describes the common fields of a tool's result, so that generated clients have types for them. These types are never
//! built: a real result is passed through without being parsed.

#![expect(dead_code, reason = "these only describe a body")]

use serde_json::Value;
use utoipa::ToSchema;

/// This is an MCP tool result, exactly as the server sent it. It may have fields that are not listed here.
#[derive(ToSchema)]
#[schema(rename_all = "camelCase")]
pub(super) struct ToolResult {
    /// These blocks hold the result as text and media.
    #[schema(required = false)]
    content: Vec<ContentBlock>,
    /// This holds the result as structured data.
    #[schema(required = false)]
    structured_content: Value,
    /// This is true if the tool failed. In that case, `content` says why.
    #[schema(required = false)]
    is_error: bool,
    /// This holds any metadata that the server added.
    #[schema(rename = "_meta", required = false)]
    meta: JsonObject,
}

/// This is one block of a tool result. It may have fields that are not listed here.
#[derive(ToSchema)]
#[schema(rename_all = "camelCase")]
struct ContentBlock {
    /// The type is `text`, `image`, `audio`, `resource_link` or `resource`. More types may be added.
    r#type: String,
    /// A `text` block has its text here.
    #[schema(required = false)]
    text: String,
    /// An `image` or `audio` block has its bytes here, in base64.
    #[schema(required = false)]
    data: String,
    /// An `image`, `audio` or `resource_link` block has its media type here.
    #[schema(required = false)]
    mime_type: String,
    /// A `resource_link` block has the resource's URI here.
    #[schema(required = false)]
    uri: String,
    /// A `resource_link` block has the resource's name here.
    #[schema(required = false)]
    name: String,
    /// A `resource` block has the embedded resource here, with its `uri` and either `text` or `blob`.
    #[schema(required = false)]
    resource: JsonObject,
}

/// This can be any JSON object.
#[derive(ToSchema)]
#[schema(value_type = Object)]
struct JsonObject(Value);
