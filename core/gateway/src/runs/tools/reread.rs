//! The tool with which a model reads a cut or cleared result again, a page at a time. It reaches only the results of
//! its own conversation, and asks no server.

use serde_json::{Value, json};
use toolway_llm::Part;
use toolway_mcp::RawJson;

use super::ToolDescription;
use crate::{
    access::Caller,
    base::{CallId, Error, Result, RunId},
    calls,
    limits::{COPIES, Room},
    runs::{
        Role, Runs,
        content::{byte_count, parts_of_call, text_of},
        store,
    },
    store::Tx,
};

const DEFAULT_PAGE_BYTES: usize = 16 * 1024;
/// It leaves room for the page's last line, within what a model gets of one result.
const MAX_PAGE_BYTES: usize = 60 * 1024;

pub(super) fn description() -> ToolDescription {
    ToolDescription {
        text: "Reads a page of an earlier tool result that was truncated or cleared. It does not run the tool again."
            .into(),
        input_schema: json!({
            "type": "object",
            "properties": {
                "id": {"type": "string", "description": "The id in the note that stands for the result."},
                "offset": {"type": "integer", "description": "The byte to start at. The default is 0."},
                "length": {"type": "integer", "description": format!("At most {MAX_PAGE_BYTES} bytes.")},
            },
            "required": ["id"],
        }),
    }
}

/// Answers a call with an MCP result.
pub(super) async fn read(runs: &Runs, caller: &Caller, run: &RunId, arguments: &RawJson) -> Result<RawJson> {
    let id: String = arguments.field("id").ok_or_else(|| Error::invalid_arguments("give the result's `id`"))?;
    let offset = count(arguments, "offset")?.unwrap_or(0);
    let length = count(arguments, "length")?.unwrap_or(DEFAULT_PAGE_BYTES).clamp(4, MAX_PAGE_BYTES);
    if id.contains('\0') {
        return Err(Error::not_found("result", ""));
    }

    let mut room = Room::new(&caller.memory());
    let mut tx = runs.db.begin(caller).await?;
    let parts = stored_parts(&mut tx, run, &id, &mut room).await?.ok_or_else(|| Error::not_found("result", &id))?;
    drop(tx);
    page(parts, offset, length)
}

fn count(arguments: &RawJson, name: &str) -> Result<Option<usize>> {
    byte_count(arguments, name)
        .map_err(|_| Error::invalid_arguments(format!("`{name}` must be a whole number of bytes")))
}

/// `id` is a [`toolway_llm::ToolResult::source`].
async fn stored_parts(tx: &mut Tx, run: &RunId, id: &str, room: &mut Room) -> Result<Option<Vec<Part>>> {
    if let Some((holder, index)) = id.split_once('.') {
        let holder = RunId::from(holder);
        if !store::share_conversation(tx, run, &holder).await? {
            return Ok(None);
        }
        let request = store::request(tx, &holder, room).await?.parse()?;
        let message = index.parse().ok().and_then(|index: usize| request.input.messages().get(index));
        return Ok(message.filter(|it| it.role == Role::Tool).map(|it| it.to_result(&holder, 0).parts));
    }

    let ids = [CallId::from(id)];
    let Some(size) = calls::sizes(tx, &ids).await?.pop() else { return Ok(None) };
    room.ensure_spare(COPIES * size.bytes as usize)?;
    let Some(call) = calls::by_ids(tx, &ids).await?.pop() else { return Ok(None) };
    match &call.run_id {
        Some(holder) if store::share_conversation(tx, run, holder).await? => Ok(Some(parts_of_call(&call))),
        _ => Ok(None),
    }
}

/// The first page also has the result's images.
fn page(parts: Vec<Part>, offset: usize, length: usize) -> Result<RawJson> {
    let text = text_of(&parts);
    if offset > text.len() {
        return Err(Error::invalid_arguments(format!("the result has only {} bytes", text.len())));
    }
    let start = text.floor_char_boundary(offset);
    let end = text.floor_char_boundary(start + length);
    let position = if end < text.len() {
        format!("[Bytes {start} to {end} of {}. The next page has the offset {end}.]", text.len())
    } else {
        format!("[Bytes {start} to {end}, which is the end.]")
    };

    let block = |text: &str| json!({"type": "text", "text": text});
    let images = parts.into_iter().filter_map(|part| match part {
        Part::Image { media_type, data } if offset == 0 => {
            Some(json!({"type": "image", "mimeType": media_type, "data": data}))
        }
        _ => None,
    });
    let content: Value = [block(&text[start..end])].into_iter().chain(images).chain([block(&position)]).collect();
    Ok(RawJson::of(&json!({"content": content})))
}
