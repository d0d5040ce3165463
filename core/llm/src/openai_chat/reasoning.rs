//! Joins the fragments in which routers stream a block of reasoning. The block has to be sent back in one piece,
//! because its signature is valid only for the whole.

use serde_json::Value;

use crate::adapter::append;

/// The members whose text arrives in pieces.
const STREAMED_MEMBERS: [&str; 3] = ["text", "summary", "thinking"];
/// How many of the latest blocks a fragment may continue.
const MAX_OPEN_BLOCKS: usize = 16;

/// Merges a fragment into the block that it continues, or adds it as a new block.
pub(super) fn join(blocks: &mut Vec<Value>, fragment: Value) {
    let latest = blocks.iter_mut().rev().take(MAX_OPEN_BLOCKS).find(|block| block["index"] == fragment["index"]);
    match (latest.filter(|block| continues(block, &fragment)), fragment) {
        (Some(Value::Object(block)), Value::Object(fragment)) => {
            let is_signed = fragment.get("signature").is_some_and(is_set);
            for (key, piece) in fragment.into_iter().filter(|(_, piece)| is_set(piece)) {
                let is_text = STREAMED_MEMBERS.contains(&key.as_str());
                let collected = block.entry(key).or_insert(Value::Null);
                // LiteLLM repeats the whole text in the fragment with the signature. That must not be appended again.
                let is_repeat = is_signed && *collected == piece;
                if is_text && !is_repeat {
                    append(collected, piece);
                } else {
                    *collected = piece;
                }
            }
        }
        (_, fragment) => blocks.push(fragment),
    }
}

/// Whether a fragment belongs to a block with the same index. Encrypted reasoning (`data`) always arrives whole, and
/// several such blocks can share an index. A signature ends a block.
fn continues(block: &Value, fragment: &Value) -> bool {
    let differs = |key| is_set(&block[key]) && is_set(&fragment[key]) && block[key] != fragment[key];
    let is_another = differs("type") || differs("id") || differs("signature") || is_set(&fragment["data"]);
    let has_ended = is_set(&block["signature"]) && !is_set(&fragment["signature"]);
    !is_another && !has_ended
}

fn is_set(value: &Value) -> bool {
    !value.is_null() && value != ""
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn joined(fragments: Value) -> Value {
        let mut blocks = Vec::new();
        fragments.as_array().unwrap().iter().for_each(|fragment| join(&mut blocks, fragment.clone()));
        blocks.into()
    }

    #[test]
    fn fragments_of_one_index_become_one_block() {
        let fragments = json!([
            {"type": "reasoning.summary", "index": 0, "summary": "a"},
            {"type": "reasoning.text", "index": 1, "text": "x", "signature": ""},
            {"type": "reasoning.summary", "index": 0, "summary": "a"},
            {"type": "reasoning.text", "index": 1, "text": "y", "signature": null},
            {"type": "reasoning.text", "index": 1, "signature": "s"},
        ]);
        let blocks = json!([
            {"type": "reasoning.summary", "index": 0, "summary": "aa"},
            {"type": "reasoning.text", "index": 1, "text": "xy", "signature": "s"},
        ]);
        assert_eq!(joined(fragments), blocks);
    }

    #[test]
    fn whole_blocks_that_share_an_index_stay_apart() {
        let blocks = json!([
            {"type": "reasoning.text", "index": 0, "text": "x", "signature": "s"},
            {"type": "reasoning.text", "index": 0, "text": "y"},
            {"type": "reasoning.encrypted", "index": 0, "data": "AA=="},
            {"type": "reasoning.encrypted", "index": 0, "data": "BB=="},
        ]);
        assert_eq!(joined(blocks.clone()), blocks);
    }
}
