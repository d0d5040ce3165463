//! Marks what Anthropic is to cache. Other providers cache a prompt's start without being asked.
//!
//! The request's own `cache_control` marks its last block. Up to three more marks are set here, and four is the most
//! that the API takes.

use serde_json::{Map, Value, json};

pub(crate) const PARAM: &str = "cache_control";
/// From a mark, the API looks this many blocks back for a prompt that it has cached.
const LOOKBACK_BLOCKS: usize = 20;
/// A shorter system prompt costs too little for a mark of its own to matter.
const MIN_SYSTEM_BYTES: usize = 2048;

/// Asks for the whole prompt to be cached, unless the caller has removed the parameter with `null`. Returns the mark.
pub(crate) fn mark_request(body: &mut Map<String, Value>) -> Option<Value> {
    Some(body.entry(PARAM).or_insert(json!({"type": "ephemeral"})).clone()).filter(|mark| !mark.is_null())
}

/// Marks a request of the Messages API that is otherwise complete.
pub(crate) fn mark_blocks(body: &mut Map<String, Value>) {
    let Some(mark) = mark_request(body) else { return };

    // Other conversations begin with the same tools and system prompt.
    if let Some(tool) = body.get_mut("tools").and_then(last_item) {
        tool[PARAM] = mark.clone();
    }
    if let Some(system) = body.get_mut("system").filter(|it| it.as_str().is_some_and(|it| it.len() >= MIN_SYSTEM_BYTES))
    {
        *system = json!([{"type": "text", "text": system.take(), PARAM: mark}]);
    }

    // After many parallel calls, the end of the previous request is too far back to be found.
    let Some(Value::Array(messages)) = body.get_mut("messages") else { return };
    let Some(latest_turn) = messages.iter().rposition(|message| message["role"] == "assistant") else { return };
    let (earlier, new) = messages.split_at_mut(latest_turn);
    let new_blocks: usize = new.iter().filter_map(|message| message["content"].as_array()).map(Vec::len).sum();
    if new_blocks >= LOOKBACK_BLOCKS
        && let Some(message) = earlier.last_mut().filter(|message| message["role"] == "user")
        && let Some(block) = last_item(&mut message["content"])
    {
        block[PARAM] = mark;
    }
}

fn last_item(list: &mut Value) -> Option<&mut Value> {
    list.as_array_mut()?.last_mut()
}
