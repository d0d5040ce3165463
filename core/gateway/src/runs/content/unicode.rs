//! Reads JSON whose strings hold half an emoji, as they do where JavaScript has cut a text to a length.

use std::char::{REPLACEMENT_CHARACTER, decode_utf16};

use serde::de::DeserializeOwned;
use toolway_mcp::RawJson;

/// The value as a `T`, with U+FFFD for each unpaired surrogate.
pub(in crate::runs) fn readable<T: DeserializeOwned>(json: &RawJson) -> Option<T> {
    json.read().or_else(|_| serde_json::from_str(&without_surrogates(json.as_str()))).ok()
}

/// Writes each row of escaped surrogates as the characters that it stands for.
fn without_surrogates(json: &str) -> String {
    let mut mended = String::with_capacity(json.len());
    let mut rest = json;
    while let Some(start) = rest.find('\\') {
        mended.push_str(&rest[..start]);
        rest = &rest[start..];
        let escapes = (0..).map(|place| rest.get(6 * place..6 * place + 6)?.strip_prefix("\\u"));
        let units = escapes.map_while(|digits| u16::from_str_radix(digits?, 16).ok());
        let surrogates: Vec<_> = units.take_while(|unit| (0xD800..=0xDFFF).contains(unit)).collect();
        // Any other escape is copied with its second character, which may be a backslash too.
        let length = if surrogates.is_empty() { 2 } else { 6 * surrogates.len() };
        if surrogates.is_empty() {
            mended.push_str(&rest[..length]);
        }
        mended.extend(decode_utf16(surrogates).map(|character| character.unwrap_or(REPLACEMENT_CHARACTER)));
        rest = &rest[length..];
    }
    mended + rest
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_unpaired_surrogate_is_replaced() {
        let json = RawJson::parse(r#""\ud83d\ude00\ud83d \\ud83d \u00e9\n\ude00""#).unwrap();
        assert_eq!(readable::<String>(&json).unwrap(), "😀\u{fffd} \\ud83d é\n\u{fffd}");
    }
}
