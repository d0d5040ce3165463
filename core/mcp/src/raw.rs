use std::fmt;

use bytes::Bytes;
use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{MapAccess, Visitor},
};
use serde_json::value::RawValue;

/// Valid JSON, kept as the characters that were written. Clones share their bytes.
///
/// It serializes as those characters, with `serde_json` only.
#[derive(Clone, PartialEq, Eq)]
pub struct RawJson(Bytes);

impl RawJson {
    /// Checks that `bytes` hold one JSON value, and drops the white space around it.
    ///
    /// # Errors
    /// They do not.
    pub fn parse(bytes: impl Into<Bytes>) -> serde_json::Result<Self> {
        let bytes = bytes.into();
        serde_json::from_slice(&bytes).map(|value| Self::within(&bytes, value))
    }

    /// The JSON form of `value`.
    ///
    /// # Panics
    /// `value` has none, as a map with keys that are not strings.
    pub fn of(value: &(impl Serialize + ?Sized)) -> Self {
        Self(serde_json::to_vec(value).expect("the value has a JSON form").into())
    }

    /// `{}`.
    pub const fn empty_object() -> Self {
        Self(Bytes::from_static(b"{}"))
    }

    /// Reads the value as a `T`.
    ///
    /// # Errors
    /// It does not have that shape.
    pub fn read<'a, T: Deserialize<'a>>(&'a self) -> serde_json::Result<T> {
        serde_json::from_slice(&self.0)
    }

    /// An object's members in their order, or none if this is not an object.
    pub fn members(&self) -> Vec<(String, RawJson)> {
        let members = self.read::<Members>().map(|members| members.0).unwrap_or_default();
        members.into_iter().map(|(key, value)| (key, Self::within(&self.0, value))).collect()
    }

    /// One member of an object. `null` counts as absent.
    pub fn get(&self, key: &str) -> Option<RawJson> {
        let (_, value) = self.members().into_iter().rfind(|(name, _)| name == key)?;
        (value.0 != "null").then_some(value)
    }

    /// One member of an object, if it is there and is a `T`.
    pub fn field<T: for<'a> Deserialize<'a>>(&self, key: &str) -> Option<T> {
        self.get(key)?.read().ok()
    }

    /// An array's items, or none if this is not an array.
    pub fn items(&self) -> Vec<RawJson> {
        let items = self.read::<Vec<&RawValue>>().unwrap_or_default();
        items.into_iter().map(|item| Self::within(&self.0, item)).collect()
    }

    /// An array of these items.
    pub fn array(items: impl IntoIterator<Item = Self>) -> Self {
        let items: Vec<_> = items.into_iter().map(|item| item.0).collect();
        Self([b"[", &items.join(&b","[..])[..], b"]"].concat().into())
    }

    /// This object with one member set, or with `None` left out. The others stay as they are.
    #[must_use]
    pub fn with(&self, key: &str, value: Option<Self>) -> Self {
        self.with_all([(key, value)])
    }

    pub(crate) fn with_all<const N: usize>(&self, changes: [(&str, Option<Self>); N]) -> Self {
        let mut object = ObjectWriter::with_capacity(self.0.len() + 64);
        let kept = self.members().into_iter().filter(|(key, _)| changes.iter().all(|(changed, _)| changed != key));
        kept.for_each(|(key, value)| object.raw(&key, &value));
        changes.iter().for_each(|(key, value)| value.iter().for_each(|value| object.raw(key, value)));
        object.finish()
    }

    /// Whether the value is an object.
    pub fn is_object(&self) -> bool {
        self.0.starts_with(b"{")
    }

    /// The characters.
    pub fn as_str(&self) -> &str {
        std::str::from_utf8(&self.0).expect("JSON is UTF-8")
    }

    /// The characters, as bytes.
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

    /// A part of `whole` that `serde_json` has borrowed from it.
    pub(crate) fn within(whole: &Bytes, part: &RawValue) -> Self {
        Self(whole.slice_ref(part.get().as_bytes()))
    }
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

struct Members<'a>(Vec<(String, &'a RawValue)>);

impl<'de> Deserialize<'de> for Members<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Members(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Members<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(member) = map.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}

/// Writes nested objects into one buffer, copying raw values without reading them again.
pub(crate) struct ObjectWriter(Vec<u8>);

impl ObjectWriter {
    pub(crate) fn with_capacity(bytes: usize) -> Self {
        let mut buffer = Vec::with_capacity(bytes);
        buffer.push(b'{');
        Self(buffer)
    }

    pub(crate) fn raw(&mut self, key: &str, value: &RawJson) {
        self.key(key);
        self.0.extend_from_slice(&value.0);
    }

    pub(crate) fn value(&mut self, key: &str, value: &(impl Serialize + ?Sized)) {
        self.key(key);
        self.write(value);
    }

    pub(crate) fn object(&mut self, key: &str, fill: impl FnOnce(&mut Self)) {
        self.key(key);
        self.0.push(b'{');
        fill(self);
        self.0.push(b'}');
    }

    /// Adds all members of another object.
    pub(crate) fn splice(&mut self, object: &RawJson) {
        let members = object.0.strip_prefix(b"{").and_then(|rest| rest.strip_suffix(b"}")).unwrap_or_default();
        if self.0.last() != Some(&b'{') && !members.trim_ascii().is_empty() {
            self.0.push(b',');
        }
        self.0.extend_from_slice(members.trim_ascii());
    }

    pub(crate) fn finish(mut self) -> RawJson {
        self.0.push(b'}');
        RawJson(self.0.into())
    }

    fn key(&mut self, key: &str) {
        if self.0.last() != Some(&b'{') {
            self.0.push(b',');
        }
        self.write(key);
        self.0.push(b':');
    }

    fn write(&mut self, value: &(impl Serialize + ?Sized)) {
        serde_json::to_writer(&mut self.0, value).expect("the value has a JSON form");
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
    fn one_line_drops_breaks_between_tokens_only() {
        let raw = RawJson::parse("{\r\n\"a\":\n\"x\\ny\"}").unwrap();
        assert_eq!(raw.one_line().as_str(), r#"{"a":"x\ny"}"#);
    }
}
