//! A tool call's arguments.

use std::borrow::Cow;

use bytes::Bytes;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};
use serde_json::Value;

use crate::{
    RawJson,
    error::excerpt,
    raw::{RESERVED_KEY, reserved_key_error, scan::Trust, string::end_of_string},
};

const MAX_DEPTH: usize = 127;
/// The most values to parse into a `Value` in one go, since that takes up to 40 times the memory of their text.
const MAX_PARSED_VALUES: usize = 200_000;
/// A 64-bit float distinguishes all numbers that have at most this many digits.
const EXACT_DIGITS: usize = 15;

/// A tool's arguments: a JSON object that every parser reads the same way. It is sent exactly as it was written.
#[derive(Clone, Debug)]
pub struct Arguments {
    raw: RawJson,
    summary: Summary,
}

/// What one pass over the arguments found out about them.
#[derive(Clone, Copy, Debug)]
struct Summary {
    /// The approximate number of JSON values.
    values: usize,
    /// Whether a number has an exponent or so many digits that parsing it as a float may change it.
    may_be_rounded: bool,
}

impl Arguments {
    /// Parses arguments. Empty text means `{}`.
    ///
    /// # Errors
    /// The text is not a JSON object, nests more than 127 deep, or repeats a key. With a repeated key, the validator
    /// and the server could read different values.
    pub fn parse(text: impl Into<Bytes>) -> serde_json::Result<Self> {
        let text = text.into();
        Self::checked(if text.trim_ascii().is_empty() { RawJson::empty_object() } else { RawJson::parse(text)? })
    }

    /// Checks arguments that are already JSON. `None` means `{}`.
    ///
    /// # Errors
    /// As for [`Arguments::parse`].
    pub fn of(member: Option<RawJson>) -> serde_json::Result<Self> {
        Self::checked(member.unwrap_or(RawJson::empty_object()))
    }

    fn checked(raw: RawJson) -> serde_json::Result<Self> {
        if !raw.is_object() {
            return Err(Error::custom("the arguments must be a JSON object"));
        }
        Self::of_any_value(raw)
    }

    /// Only for validating a value that need not be an object.
    pub(super) fn of_any_value(raw: RawJson) -> serde_json::Result<Self> {
        Ok(Self { summary: summarize(raw.as_str()).map_err(Error::custom)?, raw })
    }

    /// The arguments as they were written.
    pub fn as_json(&self) -> &RawJson {
        &self.raw
    }

    /// Parses the arguments into a `Value`. Returns `None` if they have too many values, or one that a `Value` cannot
    /// hold exactly, such as `1e400` or a lone surrogate.
    pub(crate) fn to_value(&self) -> Option<Value> {
        if self.summary.values > MAX_PARSED_VALUES || self.summary.may_be_rounded {
            return None;
        }
        self.raw.read().ok()
    }
}

impl Serialize for Arguments {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.raw.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Arguments {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::checked(RawJson::deserialize(deserializer)?).map_err(Error::custom)
    }
}

/// Scans valid JSON without building it, and rejects repeated keys, the reserved key and deep nesting.
fn summarize(json: &str) -> Result<Summary, String> {
    // `keys` holds the keys of all open objects. For each open object or array, `open` holds the index in `keys` where
    // its own begin.
    let mut keys = Vec::<Cow<str>>::new();
    let mut open = Vec::new();
    let bytes = json.as_bytes();
    let mut at = 0;
    let mut values = 0;
    let mut last_string = "";
    let mut may_be_rounded = false;

    while let Some(byte) = bytes.get(at) {
        match byte {
            b'"' => {
                let start = at;
                at = end_of_string(bytes, at + 1, Trust::Valid).expect("a string in valid JSON ends") - 1;
                last_string = &json[start..=at];
            }
            b':' => {
                let unescaped = if last_string.contains('\\') { serde_json::from_str(last_string).ok() } else { None };
                let key = unescaped.map_or(Cow::Borrowed(&last_string[1..last_string.len() - 1]), Cow::Owned);
                if key == RESERVED_KEY {
                    return Err(reserved_key_error());
                }
                keys.push(key);
            }
            b'{' | b'[' if open.len() == MAX_DEPTH => {
                return Err(format!("the arguments nest more than {MAX_DEPTH} deep"));
            }
            b'{' | b'[' => open.push(keys.len()),
            b'}' | b']' => {
                let start = open.pop().unwrap_or_default();
                keys[start..].sort_unstable();
                if let Some(pair) = keys[start..].windows(2).find(|pair| pair[0] == pair[1]) {
                    return Err(format!("duplicate key `{}`", excerpt(&pair[0])));
                }
                keys.truncate(start);
                values += 1;
            }
            b',' => values += 1,
            b'0'..=b'9' => {
                let length = bytes[at..].iter().take_while(|byte| matches!(byte, b'0'..=b'9' | b'.')).count();
                at += length - 1;
                may_be_rounded |= length > EXACT_DIGITS || matches!(bytes.get(at + 1), Some(b'e' | b'E'));
            }
            _ => {}
        }
        at += 1;
    }
    Ok(Summary { values, may_be_rounded })
}

#[cfg(test)]
mod tests {
    use super::Arguments;

    #[test]
    fn a_repeated_key_is_found_in_any_spelling_and_only_within_its_object() {
        for repeated in [r#"{"a":1,"b":{},"a":2}"#, r#"{"x":[{"a":1,"\u0061":2}]}"#, r#"{"\\":1,"\\" :2}"#] {
            assert!(Arguments::parse(repeated).unwrap_err().to_string().contains("duplicate key"), "{repeated}");
        }
        Arguments::parse(r#"{"a":{"a":[{"a":1},{"a":"\":{a:"}]},"b":"a","\ud83d":1e400}"#).unwrap();
    }
}
