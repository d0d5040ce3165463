//! Keeps a model from being shown the same data twice. The MCP specification asks servers to copy `structuredContent`
//! into a text block, but many write only a summary there, so the two have to be compared.

use serde_json::Value;
use toolway_llm::Part;
use toolway_mcp::RawJson;

use super::MAX_TEXT_BYTES;

/// A 64-bit float distinguishes all numbers with up to this many digits.
const EXACT_DIGITS: usize = 15;
/// Shorter base64 is not replaced. It costs few tokens, and may be a value in its own right.
const MIN_REPLACED_BYTES: usize = 256;
/// How many blocks' base64 is replaced. Each takes a pass over the data.
const MAX_REPLACED_BLOCKS: usize = 16;

/// Whether the text parts already hold a copy of `data`.
pub(super) fn is_shown_in(data: &RawJson, parts: &[Part]) -> bool {
    let texts: Vec<_> =
        parts.iter().filter_map(|it| if let Part::Text(text) = it { Some(&**text) } else { None }).collect();
    // Large data is not compared. The model would not be shown more text anyway, and parsing takes many times the
    // text's size in memory.
    if texts.iter().map(|text| text.len()).sum::<usize>() > MAX_TEXT_BYTES || data.as_bytes().len() > 8 * MAX_TEXT_BYTES
    {
        return false;
    }

    let Some(value) = data.read_lossy::<Value>() else { return false };
    let is_in_a_text = |value: &Value| texts.iter().any(|text| text_holds(text, value));
    // Servers wrap a value that is not an object, as `{"result": …}`. The Python SDK writes one block for each item of
    // a list.
    let wrapped = match value.as_object() {
        Some(members) if members.len() == 1 => members.get("result").or(members.get("content")),
        _ => None,
    };
    let is_itemised = |list: &Vec<Value>| {
        !list.is_empty()
            && list.len() == texts.len()
            && list.iter().zip(&texts).all(|(item, text)| text_holds(text, item))
    };
    let is_copy = is_in_a_text(&value)
        || wrapped.is_some_and(|inner| is_in_a_text(inner) || inner.as_array().is_some_and(is_itemised));

    // Numbers were compared as floats, which cannot tell long ones apart. So those also have to occur literally.
    let mut long_numbers = data.as_str().split(|it: char| !it.is_ascii_digit()).filter(|it| it.len() > EXACT_DIGITS);
    is_copy && long_numbers.all(|digits| texts.iter().any(|text| text.contains(digits)))
}

/// Whether `text` holds `value`: it equals that string, it is that value's JSON, or it has that JSON between its first
/// and its last brace.
fn text_holds(text: &str, value: &Value) -> bool {
    let object = || serde_json::from_str(text.get(text.find('{')?..=text.rfind('}')?)?).ok();
    value == text || serde_json::from_str(text).ok().or_else(object).is_some_and(|json| is_same(&json, value))
}

/// Like `==`, except that 10 equals 10.0.
fn is_same(one: &Value, other: &Value) -> bool {
    match (one, other) {
        (Value::Number(one), Value::Number(other)) => one.as_f64() == other.as_f64(),
        (Value::Array(one), Value::Array(other)) => {
            one.len() == other.len() && one.iter().zip(other).all(|(one, other)| is_same(one, other))
        }
        (Value::Object(one), Value::Object(other)) => {
            one.len() == other.len() && one.iter().all(|(key, one)| other.get(key).is_some_and(|it| is_same(one, it)))
        }
        _ => one == other,
    }
}

/// The JSON of `data`, with a note in place of any base64 that a content block already holds.
pub(super) fn without_repeated_base64(blocks: &[RawJson], data: &RawJson) -> String {
    let base64_of = |block: &RawJson| block.get("data").or_else(|| block.get("resource")?.get("blob"));
    let long = blocks.iter().filter_map(base64_of).filter(|base64| base64.as_bytes().len() >= MIN_REPLACED_BYTES);
    let replace = |json: String, base64: RawJson| json.replace(base64.as_str(), r#""[the data above]""#);
    long.take(MAX_REPLACED_BLOCKS).fold(data.to_string(), replace)
}
