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
/// A parsed value takes up to 40 times its text.
const MAX_PARSED_VALUES: usize = 200_000;
/// A 64-bit float tells all numbers with this many digits apart.
const EXACT_DIGITS: usize = 15;

/// A tool's arguments: a JSON object that can be read in only one way. What is sent is the text as it was written.
#[derive(Clone, Debug)]
pub struct Arguments {
    raw: RawJson,
    survey: Survey,
}

#[derive(Clone, Copy, Debug)]
struct Survey {
    /// Roughly.
    values: usize,
    /// Whether some number has so many digits, or such an exponent, that parsing may change it.
    may_be_rounded: bool,
}

impl Arguments {
    /// Reads arguments. No text at all means `{}`.
    ///
    /// # Errors
    /// They are not a JSON object, nest more than 127 deep, or repeat a key: a validator and a server could then
    /// each read another value.
    pub fn parse(text: impl Into<Bytes>) -> serde_json::Result<Self> {
        let text = text.into();
        Self::checked(if text.trim_ascii().is_empty() { RawJson::empty_object() } else { RawJson::parse(text)? })
    }

    /// Takes arguments that are JSON already. `None` means `{}`.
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
        Ok(Self { survey: survey(raw.as_str()).map_err(Error::custom)?, raw })
    }

    /// The text.
    pub fn as_json(&self) -> &RawJson {
        &self.raw
    }

    /// `None` if there are very many values, or one that only the text may hold, such as `1e400` or half an emoji.
    pub(crate) fn to_value(&self) -> Option<Value> {
        (self.survey.values <= MAX_PARSED_VALUES && !self.survey.may_be_rounded).then(|| self.raw.read().ok())?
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

/// Checks the keys and the depth of valid JSON without building it.
fn survey(json: &str) -> Result<Survey, String> {
    // The keys of all open objects, and where each open object's or array's own begin.
    let (mut keys, mut open) = (Vec::<Cow<str>>::new(), Vec::new());
    let (bytes, mut at, mut values, mut last_string) = (json.as_bytes(), 0, 0, "");
    let mut may_be_rounded = false;
    while let Some(byte) = bytes.get(at) {
        match byte {
            b'"' => {
                let start = at;
                at = end_of_string(bytes, at + 1, Trust::Valid).expect("a string in valid JSON ends") - 1;
                last_string = &json[start..=at];
            }
            b':' => {
                let unescaped = last_string.contains('\\').then(|| serde_json::from_str(last_string).ok()).flatten();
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
    Ok(Survey { values, may_be_rounded })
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
