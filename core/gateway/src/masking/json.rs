//! Masks credentials in JSON. Only the strings and numbers that hold one are rewritten, and all other bytes stay as
//! they are.

use std::fmt;

use memchr::{memchr, memchr2};
use serde::de::{Deserializer, Visitor};
use toolway_mcp::RawJson;

use super::{REDACTED, needle::Needle};

pub(super) fn mask<'a>(json: RawJson, needles: impl Iterator<Item = &'a Needle>) -> RawJson {
    let candidates: Vec<_> = needles.filter(|needle| needle.may_be_in(json.as_bytes())).collect();
    if candidates.is_empty() {
        return json;
    }

    let mut rest = &json.as_bytes()[..];
    let mut masked = Vec::with_capacity(rest.len());
    while !rest.is_empty() {
        let (between, string, after) = split_at_string(rest);
        mask_numbers(between, &candidates, &mut masked);
        match mask_string(string, &candidates) {
            Some(changed) => masked.extend_from_slice(changed.as_bytes()),
            None => masked.extend_from_slice(string),
        }
        rest = after;
    }
    RawJson::parse(masked).expect("only whole values were replaced")
}

/// Splits JSON into the part before its next string, that string with its quotes, and the rest.
fn split_at_string(json: &[u8]) -> (&[u8], &[u8], &[u8]) {
    let (before, rest) = json.split_at(memchr(b'"', json).unwrap_or(json.len()));
    let (string, after) = rest.split_at(string_length(rest));
    (before, string, after)
}

/// The length of the string that `json` begins with, including its quotes.
pub(crate) fn string_length(json: &[u8]) -> usize {
    let mut length = 1;
    while let Some(found) = json.get(length..).and_then(|unread| memchr2(b'"', b'\\', unread)) {
        length += found + 1;
        if json[length - 1] == b'"' {
            break;
        }
        length += 1;
    }
    length.min(json.len())
}

/// Appends `between`, a stretch of JSON without strings, to `masked`. A number that equals a secret is replaced.
fn mask_numbers(between: &[u8], needles: &[&Needle], masked: &mut Vec<u8>) {
    let is_in_number = |byte: &u8| byte.is_ascii_digit() || b"+-.eE".contains(byte);
    for piece in between.chunk_by(|a, b| is_in_number(a) == is_in_number(b)) {
        if piece[0].is_ascii_digit() && needles.iter().any(|needle| needle.secret().as_bytes() == piece) {
            masked.extend_from_slice(RawJson::of(REDACTED).as_bytes());
        } else {
            masked.extend_from_slice(piece);
        }
    }
}

/// Masks a JSON string, which is given with its quotes. Returns `None` if it holds no secret.
fn mask_string(string: &[u8], needles: &[&Needle]) -> Option<RawJson> {
    if !needles.iter().any(|needle| needle.may_be_in(string)) {
        return None;
    }

    let mut text = serde_json::Deserializer::from_slice(string).deserialize_bytes(BytesVisitor).ok()?;
    let mut is_changed = false;
    for needle in needles {
        if let Some(masked) = needle.mask(&text) {
            text = masked;
            is_changed = true;
        }
    }
    is_changed.then(|| RawJson::of(&String::from_utf8_lossy(&text)))
}

/// Deserializes a JSON string as bytes, which also works for one that has half of a surrogate pair.
struct BytesVisitor;

impl Visitor<'_> for BytesVisitor {
    type Value = Vec<u8>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a string")
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Vec<u8>, E> {
        Ok(bytes.to_vec())
    }
}
