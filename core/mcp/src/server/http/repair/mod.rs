//! Repairs responses that the official clients would reject. They reject a whole list for one malformed item, and a
//! whole result for one `null`. Anything that they accept passes through byte for byte.

mod output_schema;
mod protocol;
mod shape;

use std::borrow::Cow;

use self::{output_schema::UsedIds, shape::Shape};
use crate::{Description, List, RawJson, RpcError};

/// The deepest nesting allowed in a member of a list item. The JSON parsers of Rust and Python clients give up at 128
/// and 200 levels.
const MAX_DEPTH: usize = 100;

pub(super) fn description(mut description: Description) -> Description {
    description.identity = protocol::IDENTITY.repair(without_lone_surrogates(description.identity));
    description.capabilities = protocol::CAPABILITIES.repair(description.capabilities);
    description
}

pub(super) fn result(method: &str, result: RawJson) -> RawJson {
    match method {
        "tools/call" => protocol::TOOL_RESULT.repair(result),
        "prompts/get" => protocol::PROMPT_RESULT.repair(result),
        "resources/read" => protocol::RESOURCE_RESULT.repair(result),
        "completion/complete" => protocol::COMPLETION_RESULT.repair(result),
        _ => result,
    }
}

/// Repairs an error object. A client ignores a malformed one, and would keep waiting for a response.
pub(super) fn error(error: RpcError) -> RpcError {
    let object = if error.0.is_object() { error.0 } else { [("message", error.0)].into_iter().collect() };
    RpcError(protocol::ERROR.repair(object))
}

/// Repairs the result of a list, and drops the items that cannot be repaired. The time grows with the list, so call it
/// on a blocking thread.
pub(super) fn list(list: List, result: RawJson) -> RawJson {
    let shape: &Shape = match list {
        List::Tools => &protocol::TOOL,
        List::Prompts => &protocol::PROMPT,
        List::Resources => &protocol::RESOURCE,
        List::ResourceTemplates => &protocol::TEMPLATE,
    };

    let mut used_ids = UsedIds::default();
    let repair = |item: RawJson| {
        let item = without_deep_members(without_lone_surrogates(item));
        let item = shape.check(&item).applied_to(item)?;
        // Drop an output schema that clients cannot compile. The tool's results keep their `structuredContent`, which
        // the client then does not validate.
        let is_refused = item.get("outputSchema").is_some_and(|it| !output_schema::is_portable(&it, &mut used_ids));
        Some(if is_refused { item.with("outputSchema", None) } else { item })
    };

    let items = result.get(list.member()).map(|items| items.items()).unwrap_or_default();
    let items = RawJson::array(items.into_iter().filter_map(repair));
    protocol::PAGE.repair(result).with(list.member(), Some(items))
}

fn without_deep_members(item: RawJson) -> RawJson {
    if depth(&item) <= MAX_DEPTH + 1 {
        return item;
    }
    item.members().into_iter().filter(|(_, value)| depth(value) <= MAX_DEPTH).collect()
}

fn depth(value: &RawJson) -> usize {
    let mut level = 0;
    let mut deepest = 0;
    let mut is_in_text = false;
    let mut bytes = value.as_bytes().iter();

    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => is_in_text = !is_in_text,
            b'{' | b'[' if !is_in_text => {
                level += 1;
                deepest = level.max(deepest);
            }
            b'}' | b']' if !is_in_text => level -= 1,
            _ => {}
        }
    }
    deepest
}

/// Replaces lone surrogates, as are left by cutting text inside an emoji. Python rejects a whole message that has one.
fn without_lone_surrogates(value: RawJson) -> RawJson {
    match toolway_egress::replace_lone_surrogates(value.as_str()) {
        Cow::Owned(repaired) => RawJson::parse(repaired).unwrap_or(value),
        Cow::Borrowed(_) => value,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_capability_that_is_only_a_switch_becomes_an_object_or_goes() {
        let repaired = protocol::CAPABILITIES.repair(RawJson::literal(r#"{"tools":true,"prompts":false}"#));
        assert_eq!(repaired.as_str(), r#"{"tools":{}}"#);
    }

    #[test]
    fn brackets_in_a_text_are_no_depth() {
        assert_eq!(depth(&RawJson::literal(r#"{"a": ["\"[[[\\", {}], "b": []}"#)), 3);
    }
}
