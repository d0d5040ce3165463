//! Converts MCP content to the parts that a model is shown. Everything readable is shown, nothing is shown twice, and
//! what a model cannot read is replaced with a note.

pub(super) mod attachments;
mod binary;
mod copies;

use std::num::ParseIntError;

use toolway_llm::{Part, ToolResult};
use toolway_mcp::RawJson;

use crate::{
    base::json,
    calls::{Call, CallStatus},
    failure::Failure,
};

/// The limit on the text that a model gets from one result.
const MAX_TEXT_BYTES: usize = 64 * 1024;
const MAX_NOTE_BYTES: usize = 8 * 1024;
/// The limit on all images of one result together, measured as base64.
const MAX_IMAGE_BYTES: usize = 5 * 1024 * 1024;
/// The members of a result that have their own handling, or are meant only for the client. Any others are shown as
/// JSON.
const KNOWN_MEMBERS: [&str; 5] = ["content", "structuredContent", "isError", "_meta", "resultType"];

/// The tool that reads a result again, once it has been cut or cleared.
pub(super) const REREAD_TOOL: &str = "read_stored_result";

/// The tool result that a model gets for a finished call, and whether it has been cut. `tool_call_id` is the id that
/// the model gave the call.
pub(super) fn result_for_model(tool_call_id: String, call: &Call) -> (ToolResult, bool) {
    let mut result = ToolResult::new(tool_call_id, parts_of_call(call), call.status != CallStatus::Succeeded);
    result.source = Some(source_of_page(call).unwrap_or_else(|| call.id.to_string()));

    let bytes = text_bytes(&result.parts);
    if bytes <= MAX_TEXT_BYTES {
        return (result, false);
    }
    let kept = cut(&mut result.parts, MAX_TEXT_BYTES);
    let note = format!("[truncated: {} more bytes are left out.{}]", bytes - kept, how_to_reread(&result, kept));
    result.parts.push(Part::Text(note));
    (result, true)
}

/// If the call has read a page of another result: that result's source, `+`, and the page's offset. A note on the page
/// then leads back to the whole result.
fn source_of_page(call: &Call) -> Option<String> {
    if !call.server.is_empty() || call.tool != REREAD_TOOL || call.status != CallStatus::Succeeded {
        return None;
    }
    let arguments = call.arguments.as_ref()?;
    let offset = byte_count(arguments, "offset").ok()?;
    Some(format!("{}+{}", arguments.field::<String>("id")?, offset.unwrap_or(0)))
}

/// Reads an argument of [`REREAD_TOOL`] that counts bytes. Models also write a number as a string.
pub(super) fn byte_count(arguments: &RawJson, name: &str) -> Result<Option<usize>, ParseIntError> {
    let value = arguments.get(name).filter(|value| value.as_str() != "null");
    value.map(|value| value.as_str().trim_matches('"').parse()).transpose()
}

/// All that a model can be shown of a finished call.
pub(super) fn parts_of_call(call: &Call) -> Vec<Part> {
    let mut parts = match &call.result {
        Some(result) => parts_of_result(result),
        None => call.error.iter().map(describe_failure).map(Part::Text).collect(),
    };

    // Without this note, the model would tell its user that what it asked for has been done.
    if let Some(arguments) = call.actions.iter().find_map(|action| action.corrected_arguments.as_ref()) {
        let mut note = vec![Part::Text(format!("[An approver changed the arguments of this call to {arguments}]"))];
        Part::shorten(&mut note, MAX_NOTE_BYTES);
        parts.splice(..0, note);
    }
    limit_images(&mut parts);
    parts
}

fn texts(parts: &[Part]) -> impl Iterator<Item = &str> {
    parts.iter().filter_map(|part| if let Part::Text(text) = part { Some(text.as_str()) } else { None })
}

/// The parts' text, without their attachments. The offsets of [`REREAD_TOOL`] count its bytes.
pub(super) fn text_of(parts: &[Part]) -> String {
    texts(parts).collect::<Vec<_>>().join("\n")
}

/// The length of [`text_of`].
pub(super) fn text_bytes(parts: &[Part]) -> usize {
    texts(parts).map(|text| text.len() + 1).sum::<usize>().saturating_sub(1)
}

/// Keeps the attachments, and the first `max_bytes` of the text. Returns how many bytes it has kept.
pub(super) fn cut(parts: &mut Vec<Part>, max_bytes: usize) -> usize {
    let text = text_of(parts);
    let start = &text[..text.floor_char_boundary(max_bytes)];
    parts.retain(Part::is_attachment);
    parts.insert(0, Part::Text(start.to_owned()));
    start.len()
}

/// The id under which [`REREAD_TOOL`] finds a result, and the offset at which the result begins there.
pub(super) fn stored_at(result: &ToolResult) -> Option<(&str, usize)> {
    let source = result.source.as_deref()?;
    Some(source.split_once('+').map_or((source, 0), |(id, start)| (id, start.parse().unwrap_or(0))))
}

/// A sentence, after a space, that tells the model how to read a result from `offset` on.
pub(super) fn how_to_reread(result: &ToolResult, offset: usize) -> String {
    let Some((id, start)) = stored_at(result) else { return String::new() };
    let offset = start + offset;
    format!(r#" To read it, call {REREAD_TOOL} with {{"id": "{id}", "offset": {offset}}}."#)
}

/// The [`ToolResult::source`] of a result that is a message in a run's input. That of any other is its call's id.
pub(super) fn input_source(run: &str, index: usize) -> String {
    format!("{run}.{index}")
}

fn describe_failure(failure: &Failure) -> String {
    if !failure.errors.is_empty() {
        return format!("Error (invalid_arguments): {}", json::to_text(&failure.errors));
    }
    // Servers often explain what is wrong with the arguments in the JSON-RPC error's `data`.
    let data = failure.upstream.as_ref().and_then(|error| error.get("data"));
    let data = data.map(|data| format!("\n{data}")).unwrap_or_default();
    format!("Error ({}): {}{data}", failure.code, failure.detail)
}

fn parts_of_result(result: &RawJson) -> Vec<Part> {
    let blocks = match result.get("content") {
        Some(list) if list.as_str().starts_with('[') => list.items(),
        other => other.into_iter().collect(),
    };
    let mut parts: Vec<_> = blocks.iter().map(block_to_part).collect();

    let others: RawJson =
        result.members().into_iter().filter(|(key, _)| !KNOWN_MEMBERS.contains(&key.as_str())).collect();
    // `count` includes the object itself.
    let others = (others.count() > 1).then_some(others);
    for data in result.get("structuredContent").into_iter().chain(others) {
        if !copies::is_shown_in(&data, &parts) {
            parts.push(Part::Text(copies::without_repeated_base64(&blocks, &data)));
        }
    }
    parts
}

/// Converts an MCP content block. A block of any other type than text, image, audio or resource, such as a link to a
/// resource, is shown as its JSON.
fn block_to_part(block: &RawJson) -> Part {
    let resource = block.get("resource");
    let source = resource.as_ref().unwrap_or(block);
    let string = |key| source.get(key)?.read_lossy::<String>();
    let kind: String = block.field("type").unwrap_or_default();
    let is_text = resource.is_some() || kind == "text";
    let is_binary = resource.is_some() || ["image", "audio"].contains(&kind.as_str());

    let part = match (string("text"), string("data").or_else(|| string("blob"))) {
        (Some(text), base64) if is_text && (!text.is_empty() || base64.is_none()) => Part::Text(text),
        (_, Some(base64)) if is_binary => binary::to_part(&base64, &string("mimeType").unwrap_or_default()),
        _ => return Part::Text(block.read_lossy().unwrap_or_else(|| block.with("_meta", None).to_string())),
    };

    match (part, string("uri")) {
        (Part::Text(text), Some(uri)) if resource.is_some() => Part::Text(format!("[resource {uri}]\n{text}")),
        (part, _) => part,
    }
}

/// Replaces each image that no longer fits into [`MAX_IMAGE_BYTES`] with a note.
fn limit_images(parts: &mut [Part]) {
    let mut room = MAX_IMAGE_BYTES;
    for part in parts {
        let Part::Image { data, .. } = part else { continue };
        match room.checked_sub(data.len()) {
            Some(left) => room = left,
            None => *part = Part::Text("[an image that cannot be shown here: a result may have 5 MiB of them]".into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn shown(texts: &[&str], data: Value) -> String {
        let content: Vec<_> = texts.iter().map(|text| json!({"type": "text", "text": text})).collect();
        Part::join(&parts_of_result(&RawJson::of(&json!({"content": content, "structuredContent": data}))))
    }

    #[test]
    fn structured_content_follows_a_text_that_does_not_hold_it() {
        assert_eq!(shown(&["Found 2."], json!({"ids": [1, 2]})), "Found 2.\n{\"ids\":[1,2]}");
        assert_eq!(shown(&[r#"{"a": 1}"#], json!({"a": 1, "b": 2})), "{\"a\": 1}\n{\"a\":1,\"b\":2}");
        assert_eq!(shown(&["1"], json!({"result": [1, 2]})), "1\n{\"result\":[1,2]}");
    }

    #[test]
    fn a_copy_of_the_text_is_not_shown_again() {
        for (texts, data) in [
            (vec!["{\n  \"b\": \"\\u00e9\",\n  \"a\": 1\n}"], json!({"a": 1, "b": "é"})),
            (vec!["Found it.", r#"{"a":1}"#], json!({"a": 1})),
            (vec!["The data:\n```json\n{\"a\": 1}\n```"], json!({"a": 1})),
            (vec!["plain words"], json!({"result": "plain words"})),
            (vec!["42"], json!({"result": 42})),
            (vec![r#"{"price": [10.0]}"#], json!({"price": [10]})),
            (vec!["a", r#"{"b": 1}"#], json!({"result": ["a", {"b": 1}]})),
        ] {
            assert_eq!(shown(&texts, data), texts.join("\n"));
        }
    }

    #[test]
    fn numbers_that_differ_only_in_a_late_digit_are_no_copies() {
        let result = r#"{"content": [{"type": "text", "text": "[12345678901234567890123]"}],
            "structuredContent": {"result": [12345678901234567890124]}}"#;
        assert_eq!(parts_of_result(&RawJson::parse(result).unwrap()).len(), 2);
    }

    #[test]
    fn structured_content_does_not_repeat_a_blocks_base64() {
        let content = json!([{"type": "audio", "mimeType": "audio/wav", "data": "AAAA".repeat(100)}]);
        let result = RawJson::of(&json!({"content": content, "structuredContent": {"content": content, "seconds": 3}}));
        let shown = Part::join(&parts_of_result(&result));
        assert!(!shown.contains("AAAA") && shown.contains(r#""seconds":3"#), "{shown}");
    }

    #[test]
    fn a_result_of_another_shape_is_shown_without_its_metadata() {
        for (result, expected) in [
            (r#"{"content": "words"}"#, "words"),
            (r#"{"content": {"type": "text", "text": "one"}}"#, "one"),
            (r#"{"toolResult": [1], "_meta": {"secret": 1}}"#, r#"{"toolResult":[1]}"#),
            (r#"{"content": [{"type": "resource", "resource": {"text": "", "blob": "aGk="}}]}"#, "hi"),
            (r#"{"content": [], "_meta": {"secret": 1}}"#, ""),
            (r#"{"content": [{"type": "text", "text": "cut \ud83d"}]}"#, "cut \u{fffd}"),
        ] {
            assert_eq!(Part::join(&parts_of_result(&RawJson::parse(result).unwrap())), expected);
        }
    }
}
