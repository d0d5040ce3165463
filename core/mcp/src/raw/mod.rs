//! JSON that is kept as it was written.

pub(crate) mod scan;
pub(crate) mod string;
mod writer;

use std::{borrow::Cow, fmt};

use bytes::Bytes;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;

use self::scan::Trust;
pub(crate) use self::writer::ObjectWriter;

/// A key that `serde_json` treats specially: it replaces an object that has this key by the JSON in the key's value.
/// Such an object cannot pass through unchanged, so [`RawJson::parse`] rejects it.
pub(crate) const RESERVED_KEY: &str = "$serde_json::private::RawValue";

pub(crate) fn reserved_key_error() -> String {
    format!("the key `{RESERVED_KEY}` is reserved")
}

/// Valid JSON, kept as the characters that were written. Clones share their bytes.
///
/// It serializes as those characters, with `serde_json` only.
#[derive(Clone, PartialEq, Eq)]
pub struct RawJson(Bytes);

impl RawJson {
    /// Checks that `bytes` hold one JSON value, and drops the white space around it.
    ///
    /// # Errors
    /// `bytes` are not exactly one JSON value, or use the key that `serde_json` reserves.
    pub fn parse(bytes: impl Into<Bytes>) -> serde_json::Result<Self> {
        let bytes = bytes.into();
        match scan::value(&bytes).filter(|value| is_utf8(value)) {
            Some(value) => Ok(Self::from_part(&bytes, value)),
            None if memchr::memmem::find(&bytes, RESERVED_KEY.as_bytes()).is_some() => {
                Err(serde::de::Error::custom(reserved_key_error()))
            }
            // The scanner gives no reason, so let serde report what is wrong and where.
            None => serde_json::from_slice(&bytes),
        }
    }

    /// Like [`RawJson::parse`], for JSON that was accepted and stored earlier. It allows the key that `serde_json`
    /// reserves wherever that is harmless, which is after an object's first member.
    ///
    /// # Errors
    /// `bytes` do not hold one JSON value.
    pub fn parse_stored(bytes: impl Into<Bytes>) -> serde_json::Result<Self> {
        let bytes = bytes.into();
        Self::parse(bytes.clone()).or_else(|_| serde_json::from_slice(&bytes))
    }

    /// Serializes `value`.
    ///
    /// # Panics
    /// `value` cannot be serialized as JSON, such as a map whose keys are not strings.
    pub fn of(value: &(impl Serialize + ?Sized)) -> Self {
        Self(serde_json::to_vec(value).expect("the value has a JSON form").into())
    }

    /// The empty object, `{}`.
    pub const fn empty_object() -> Self {
        Self::literal("{}")
    }

    /// Deserializes the value as a `T`.
    ///
    /// # Errors
    /// The value is not a valid `T`.
    pub fn read<'a, T: Deserialize<'a>>(&'a self) -> serde_json::Result<T> {
        serde_json::from_slice(&self.0)
    }

    /// Deserializes the value as a `T`, replacing each lone surrogate (half of an emoji) with U+FFFD. Returns `None` if
    /// the value is not a valid `T`.
    pub fn read_lossy<T: for<'a> Deserialize<'a>>(&self) -> Option<T> {
        serde_json::from_str(&toolway_egress::replace_lone_surrogates(self.as_str())).ok()
    }

    /// An object's members, in order. Empty if this is not an object.
    pub fn members(&self) -> Vec<(String, RawJson)> {
        let mut members = Vec::new();
        self.each_member(|key, value| members.push((key.into_owned(), value)));
        members
    }

    pub(crate) fn each_member(&self, mut each: impl FnMut(Cow<'_, str>, RawJson)) {
        scan::members(&self.0, Trust::Valid, |key, value| {
            if let Some(key) = scan::text(key) {
                each(key, Self::from_part(&self.0, value));
            }
        });
    }

    /// One member of an object. `null` counts as absent.
    pub fn get(&self, key: &str) -> Option<RawJson> {
        let [found] = self.get_all([key]);
        found
    }

    /// Looks up several members in one pass, each as [`RawJson::get`] would.
    pub fn get_all<const N: usize>(&self, keys: [&str; N]) -> [Option<RawJson>; N] {
        let mut found = [None; N];
        scan::members(&self.0, Trust::Valid, |key, value| {
            if let Some(index) = scan::key_index(key, &keys) {
                found[index] = Some(value);
            }
        });
        found.map(|value| value.filter(|it| *it != b"null").map(|it| Self::from_part(&self.0, it)))
    }

    /// Deserializes one member of an object. Returns `None` if it is absent or is not a valid `T`.
    pub fn field<T: for<'a> Deserialize<'a>>(&self, key: &str) -> Option<T> {
        self.get(key)?.read().ok()
    }

    /// An array's items. Empty if this is not an array.
    pub fn items(&self) -> Vec<RawJson> {
        let mut items = Vec::new();
        scan::items(&self.0, Trust::Valid, |item| items.push(Self::from_part(&self.0, item)));
        items
    }

    /// Counts this value and all values nested in it. Use it to bound memory: once split out, each value takes about 64
    /// bytes, however short it is.
    pub fn count(&self) -> usize {
        scan::count(&self.0)
    }

    /// The unescaped text of a string. `None` for any other value, and for a string with a lone surrogate.
    pub fn text(&self) -> Option<Cow<'_, str>> {
        scan::text(&self.0)
    }

    /// An array of these items.
    pub fn array(items: impl IntoIterator<Item = Self>) -> Self {
        let items: Vec<_> = items.into_iter().map(|item| item.0).collect();
        Self([b"[", &items.join(&b","[..])[..], b"]"].concat().into())
    }

    /// Returns this object with the member `key` set to `value`, or removed if that is `None`. The other members are
    /// unchanged.
    #[must_use]
    pub fn with(&self, key: &str, value: Option<Self>) -> Self {
        self.with_all([(key, value)])
    }

    pub(crate) fn with_all<const N: usize>(&self, changes: [(&str, Option<Self>); N]) -> Self {
        let mut object = ObjectWriter::with_capacity(self.0.len() + 64);
        let changed = changes.each_ref().map(|(key, _)| *key);
        scan::members(&self.0, Trust::Valid, |key, value| {
            if scan::key_index(key, &changed).is_none() {
                object.copy(key, value);
            }
        });

        for (key, value) in &changes {
            if let Some(value) = value {
                object.raw(key, value);
            }
        }
        object.finish()
    }

    /// Whether the value is an object.
    pub fn is_object(&self) -> bool {
        self.0.starts_with(b"{")
    }

    /// The JSON text.
    pub fn as_str(&self) -> &str {
        simdutf8::basic::from_utf8(&self.0).expect("JSON is UTF-8")
    }

    /// The JSON text, as bytes.
    pub fn as_bytes(&self) -> &Bytes {
        &self.0
    }

    /// The same value without line breaks, for framings in which a break ends a message.
    #[must_use]
    pub fn one_line(&self) -> Self {
        if memchr::memchr2(b'\n', b'\r', &self.0).is_none() {
            return self.clone();
        }
        // JSON allows a raw line break only between tokens, and never needs one there.
        Self(self.0.iter().copied().filter(|byte| !matches!(byte, b'\n' | b'\r')).collect())
    }

    /// Wraps `part`, a slice of `whole`, without copying it. The caller must know that it is valid JSON.
    pub(crate) fn from_part(whole: &Bytes, part: &[u8]) -> Self {
        Self(whole.slice_ref(part))
    }

    /// Wraps a string literal, which must be valid JSON.
    pub(crate) const fn literal(json: &'static str) -> Self {
        Self(Bytes::from_static(json.as_bytes()))
    }
}

pub(crate) fn is_utf8(bytes: &[u8]) -> bool {
    simdutf8::basic::from_utf8(bytes).is_ok()
}

/// Builds an object.
impl<K: AsRef<str>> FromIterator<(K, RawJson)> for RawJson {
    fn from_iter<I: IntoIterator<Item = (K, RawJson)>>(members: I) -> Self {
        let mut object = ObjectWriter::with_capacity(64);
        for (key, value) in members {
            object.raw(key.as_ref(), &value);
        }
        object.finish()
    }
}

impl fmt::Debug for RawJson {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl fmt::Display for RawJson {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl Serialize for RawJson {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.read::<&RawValue>().map_err(serde::ser::Error::custom)?.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for RawJson {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text: Box<str> = Box::<RawValue>::deserialize(deserializer)?.into();
        Ok(Self(String::from(text).into()))
    }
}

#[cfg(test)]
mod tests {
    use super::RawJson;

    #[test]
    fn taking_apart_and_rebuilding_keeps_every_character_of_the_values() {
        let text = r#"{"b":1.10,"a":[123456789012345678901234567890],"z":"\u0000\ud800"}"#;
        let raw = RawJson::parse(format!(" {text}\n")).unwrap();
        assert_eq!(raw.members().into_iter().collect::<RawJson>().as_str(), text);
        assert_eq!(serde_json::to_string(&raw).unwrap(), text);
    }

    #[test]
    fn a_key_is_found_in_any_spelling_and_one_without_a_text_spoils_no_other() {
        let raw = RawJson::parse(r#"{"a":1, "\ud83d" : 2, "\u0061":3, "b":null}"#).unwrap();
        assert_eq!((raw.field("a"), raw.get("b")), (Some(3), None));
        assert_eq!(raw.get_all(["b", "c", "a"]), [None, None, Some(RawJson::of(&3))]);
        assert_eq!(raw.with("a", None).as_str(), r#"{"\ud83d":2,"b":null}"#);
    }

    #[test]
    fn the_key_that_serde_json_reserves_is_refused_as_a_key_only() {
        let key = super::RESERVED_KEY;
        for spelling in [key.to_owned(), key.replace('$', r"\u0024"), key.replace('V', r"\u0056")] {
            assert!(RawJson::parse(format!(r#"[{{"{spelling}": "1"}}]"#)).is_err(), "{spelling}");
            assert!(RawJson::parse(format!(r#"[{{"{spelling}2": "1"}}]"#)).is_ok(), "{spelling}");
        }
        let text = RawJson::parse(format!(r#"{{"$ref": "{key}"}}"#)).unwrap();
        assert_eq!(RawJson::of(&text), text);
    }

    #[test]
    fn stored_json_with_the_reserved_key_after_another_still_opens() {
        let text = r#"{"a":1,"$serde_json::private::RawValue":2}"#;
        assert!(RawJson::parse(text).is_err());
        assert_eq!(RawJson::of(&RawJson::parse_stored(text).unwrap()).as_str(), text);
    }

    #[test]
    fn bytes_that_are_not_utf8_are_no_json() {
        assert!(RawJson::parse(&b"\"\xff\""[..]).is_err());
    }

    #[test]
    fn one_line_drops_breaks_between_tokens_only() {
        let raw = RawJson::parse("{\r\n\"a\":\n\"x\\ny\"}").unwrap();
        assert_eq!(raw.one_line().as_str(), r#"{"a":"x\ny"}"#);
    }
}
