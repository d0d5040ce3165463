//! What a model is shown of MCP's content.

use toolway_llm::{Part, ToolResult};
use toolway_mcp::RawJson;

use crate::{
    calls::{Call, CallStatus},
    db,
};

/// What a model gets of one result.
const MAX_TEXT_BYTES: usize = 64 * 1024;
const MAX_IMAGE_BYTES: usize = 5 * 1024 * 1024;

/// What the model is told of a call that has ended.
pub(super) fn result_for_model(models_id: String, call: &Call) -> ToolResult {
    let parts = match (&call.result, &call.error) {
        (Some(result), _) => parts_of(result),
        (None, Some(error)) if !error.errors.is_empty() => {
            vec![Part::Text(format!("Error (invalid_arguments): {}", db::json(&error.errors)))]
        }
        (None, error) => {
            error.iter().map(|it| Part::Text(format!("Error ({}): {}", db::word(it.code), it.detail))).collect()
        }
    };
    ToolResult::new(models_id, excerpt(parts), call.status != CallStatus::Succeeded)
}

fn parts_of(result: &RawJson) -> Vec<Part> {
    let blocks = result.get("content").map(|content| content.items()).unwrap_or_default();
    let mut parts: Vec<_> = blocks.iter().map(part_of).collect();
    // Where there is text, it is meant to say the same as the structured content.
    if !blocks.iter().any(|block| block.field::<String>("text").is_some_and(|text| !text.is_empty())) {
        parts.extend(result.get("structuredContent").map(|data| Part::Text(data.to_string())));
    }
    if parts.is_empty() {
        parts.push(Part::Text(result.to_string()));
    }
    parts
}

/// An MCP content block. One of an unknown type is shown as its JSON.
pub(super) fn part_of(block: &RawJson) -> Part {
    let inner = block.get("resource");
    let source = inner.as_ref().unwrap_or(block);
    let media_type: String = source.field("mimeType").unwrap_or_default();
    match (source.field("text"), source.field("data").or_else(|| source.field("blob"))) {
        (Some(text), _) if inner.is_some() || block.field::<String>("type").is_some_and(|it| it == "text") => {
            Part::Text(text)
        }
        (_, Some(data)) if media_type.starts_with("image/") => Part::Image { media_type, data },
        (_, Some(_)) if !media_type.is_empty() => {
            Part::Text(format!("[{media_type} data, which cannot be shown here]"))
        }
        _ => Part::Text(block.to_string()),
    }
}

/// Keeps what fits, and says what it has left out.
fn excerpt(parts: Vec<Part>) -> Vec<Part> {
    let (mut text_room, mut image_room, mut left_out, mut kept) = (MAX_TEXT_BYTES, MAX_IMAGE_BYTES, 0, Vec::new());
    for mut part in parts {
        match &mut part {
            Part::Text(text) => {
                let end = text.floor_char_boundary(text_room);
                (left_out, text_room) = (left_out + text.len() - end, text_room - end);
                text.truncate(end);
                text.shrink_to_fit();
                if text.is_empty() && left_out > 0 {
                    continue;
                }
            }
            Part::Image { data, .. } if data.len() <= image_room => image_room -= data.len(),
            Part::Image { data, .. } => {
                left_out += data.len();
                continue;
            }
            _ => {}
        }
        kept.push(part);
    }
    kept.extend(
        (left_out > 0).then(|| Part::Text(format!("[truncated: {left_out} more bytes of this result are left out]"))),
    );
    kept
}
