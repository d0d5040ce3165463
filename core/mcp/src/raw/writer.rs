//! Builds JSON objects from raw values.

use serde::Serialize;

use super::RawJson;

/// Writes nested objects into one buffer, copying raw values without parsing them again.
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

    /// Adds a member that was scanned from another object. `key` includes its quotes.
    pub(super) fn copy(&mut self, key: &[u8], value: &[u8]) {
        self.separate();
        self.0.extend_from_slice(key);
        self.0.push(b':');
        self.0.extend_from_slice(value);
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
        if !members.trim_ascii().is_empty() {
            self.separate();
        }
        self.0.extend_from_slice(members.trim_ascii());
    }

    pub(crate) fn finish(mut self) -> RawJson {
        self.0.push(b'}');
        RawJson(self.0.into())
    }

    fn separate(&mut self) {
        if self.0.last() != Some(&b'{') {
            self.0.push(b',');
        }
    }

    fn key(&mut self, key: &str) {
        self.separate();
        if key.bytes().fold(true, |is_plain, byte| is_plain & (byte >= b' ') & (byte != b'"') & (byte != b'\\')) {
            self.0.push(b'"');
            self.0.extend_from_slice(key.as_bytes());
            self.0.push(b'"');
        } else {
            self.write(key);
        }
        self.0.push(b':');
    }

    fn write(&mut self, value: &(impl Serialize + ?Sized)) {
        serde_json::to_writer(&mut self.0, value).expect("the value has a JSON form");
    }
}
