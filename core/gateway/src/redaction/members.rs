//! Patterns that name a JSON key, as `"ssn":` does. Such a pattern redacts the key's whole value.

use std::ops::Range;

use serde::de::IgnoredAny;

use super::{
    GaveUp,
    escapes::{self, Syntax},
    search::Search,
};
use crate::base::Regex;

/// How much of a value is tried with other spacing around its colon.
const RESPACED_VALUE_BYTES: usize = 1024;

impl Search<'_> {
    /// Whether a pattern's match begins in the key of an object's member, and goes on after it. `key` has its quotes.
    pub(super) fn names_member(&mut self, member: &str, key: &str, value: &str) -> Result<bool, GaveUp> {
        let mut is_named = false;
        for (index, redactor) in self.redactors.iter().enumerate() {
            // A result's text and its `structuredContent` often differ in spacing, and in how they escape a key.
            let head = &value[..value.floor_char_boundary(RESPACED_VALUE_BYTES)];
            let plain_key = redactor.may_name_keys.then(|| escapes::undo(key, Syntax::Json));
            let respaced = plain_key.map(|key| [":", ": "].map(|colon| ([&key, colon, head].concat(), key.len())));
            let respaced = respaced.iter().flatten().map(|(text, key_end)| (text.as_str(), *key_end));
            for (text, key_end) in respaced.chain([(member, key.len())]) {
                for pattern in &redactor.patterns {
                    if self.matches_across(pattern, text, key_end)? {
                        self.found[index] = true;
                        is_named = true;
                    }
                }
            }
        }
        Ok(is_named)
    }

    fn matches_across(&mut self, pattern: &Regex, text: &str, position: usize) -> Result<bool, GaveUp> {
        self.count_bytes(text.len())?;
        for found in pattern.engine.find_iter(text).take_while(|found| found.start() < position) {
            if found.end() > position {
                return Ok(true);
            }
            self.count_bytes(text.len())?;
        }
        Ok(false)
    }
}

/// Where the redaction of a match ends, in a text that is not JSON but may hold some. If the match has a key and its
/// colon, that is after the key's value, or at the end of the line if the value cannot be read.
pub(super) fn end_of_match(text: &str, found: Range<usize>) -> usize {
    let matched = &text[found.clone()];
    let Some((colon, _)) = matched.match_indices(':').find(|(at, _)| matched[..*at].trim_ascii_end().ends_with('"'))
    else {
        return found.end;
    };

    let value_start = found.start + colon + 1;
    let rest = &text[value_start..];
    let mut values = serde_json::Deserializer::from_str(rest).into_iter::<IgnoredAny>();
    let length = match values.next() {
        Some(Ok(_)) => values.byte_offset(),
        _ => rest.find(['\r', '\n']).unwrap_or(rest.len()),
    };
    found.end.max(value_start + length)
}
