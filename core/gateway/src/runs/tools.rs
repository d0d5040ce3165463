//! Stands between a model and the tools: what it is offered, what its calls become, and what it is told of them.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use toolway_llm::{Part, ToolCall, ToolResult};
use toolway_mcp::{Arguments, RawJson};

use super::RunRequest;
use crate::{
    Code, Error, Gateway, Result,
    access::Caller,
    calls::{Call, CallStatus, Intent},
    catalog::{self, ServerError},
    db,
};

/// How long a run waits for a server that it did not name. One that it named gets its whole timeout.
const LISTING_DEADLINE: Duration = Duration::from_secs(10);
/// What a model gets of one result.
const MAX_TEXT_BYTES: usize = 64 * 1024;
const MAX_IMAGE_BYTES: usize = 5 * 1024 * 1024;

/// The tools of a run, frozen at its start.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Toolbox {
    pub(super) specs: Vec<toolway_llm::Tool>,
    /// The server and name of each.
    targets: Vec<(String, String)>,
}

impl Toolbox {
    pub(super) async fn gather(
        gateway: &Arc<Gateway>,
        caller: &Caller,
        request: &RunRequest,
    ) -> Result<(Self, Vec<ServerError>)> {
        let deadline = if request.servers.is_some() { request.timeout() } else { LISTING_DEADLINE };
        let gathered =
            catalog::gather(request.permits(caller)?, deadline, |permit| gateway.permitted_tools(permit)).await;
        let mut toolbox = Self::default();
        for tool in gathered.items.into_iter().filter(|tool| request.offers(&tool.server, &tool.name)) {
            let description = tool.definition.field("description").or_else(|| tool.definition.field("title"));
            let schema = tool.definition.field("inputSchema").unwrap_or_default();
            toolbox.specs.push(toolway_llm::Tool::new(tool.alias, description.unwrap_or_default(), schema));
            toolbox.targets.push((tool.server, tool.name));
        }
        Ok((toolbox, gathered.errors))
    }

    /// A model can call only what it was offered, and only while its caller still may.
    pub(super) async fn intent(
        &self,
        gateway: &Arc<Gateway>,
        caller: &Caller,
        request: &RunRequest,
        call: &ToolCall,
    ) -> Intent {
        let arguments = Arguments::parse(call.arguments.clone());
        let Some((server, tool)) =
            self.specs.iter().position(|spec| spec.name == call.name).map(|at| &self.targets[at])
        else {
            let arguments = arguments.ok().map(|arguments| arguments.as_json().clone());
            return Intent::refused(caller, "", &call.name, arguments, Error::not_found("tool", &call.name));
        };
        let mut intent = match arguments {
            Ok(arguments) => Intent::checked(gateway, caller, server, tool, arguments).await,
            Err(error) => {
                let error = Error::new(Code::InvalidArguments, format!("the arguments are not a JSON object: {error}"));
                Intent::refused(caller, server, tool, None, error)
            }
        };
        if request.needs_approval(server, tool) {
            intent.require_approval();
        }
        intent
    }
}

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
