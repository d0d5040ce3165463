//! Reads the members of an entry by removing them one by one, so that the unused ones can be reported.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use crate::base::{Error, Result};

const MAX_KEYS: usize = 100;

/// The members of an entry that have not been read yet. Members of a nested object have keys such as `oauth.clientId`.
#[derive(Default)]
pub(super) struct Members(pub(super) Map<String, Value>);

/// The form in which keys are compared, so that `clientId`, `client_id` and `oauth.CLIENT_ID` are equal.
pub(super) fn normalize(key: &str) -> String {
    key.rsplit('.').next().unwrap_or(key).to_ascii_lowercase().replace(['-', '_'], "")
}

/// A string, number or boolean as text, since people write ports and flags without quotes. `key` is for the error.
pub(super) fn scalar_text(key: &str, value: Value) -> Result<String> {
    match value {
        Value::String(text) => Ok(text),
        Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
        _ => Err(Error::invalid(format!("`{key}` holds something that is not text"))),
    }
}

impl Members {
    /// Wraps an object's members, with `prefix` put before each key.
    pub(super) fn with_prefix(prefix: &str, members: Map<String, Value>) -> Result<Self> {
        if members.len() > MAX_KEYS {
            return Err(Error::invalid(format!("the entry has an object of more than {MAX_KEYS} keys")));
        }
        Ok(Self(members.into_iter().map(|(key, value)| (format!("{prefix}{key}"), value)).collect()))
    }

    /// Removes the first of `keys` that has a value, and returns the key as the file writes it, with the value. `null`
    /// and an empty string count as no value.
    pub(super) fn take(&mut self, keys: &[&str]) -> Option<(String, Value)> {
        keys.iter().find_map(|wanted| {
            let wanted = normalize(wanted);
            let key = self.0.keys().rfind(|key| normalize(key) == wanted)?.clone();
            self.0.shift_remove_entry(&key).filter(|(_, value)| !value.is_null() && value != "")
        })
    }

    /// Removes and returns the member `wanted`, but only if it is an object.
    pub(super) fn take_object(&mut self, wanted: &str) -> Result<Option<Self>> {
        let found = self.0.iter().find(|(key, value)| value.is_object() && normalize(key) == normalize(wanted));
        match found.map(|(key, _)| key.clone()).and_then(|key| self.0.shift_remove(&key)) {
            Some(Value::Object(members)) => Self::with_prefix(&format!("{wanted}."), members).map(Some),
            _ => Ok(None),
        }
    }

    pub(super) fn take_text(&mut self, keys: &[&str]) -> Result<Option<String>> {
        self.take(keys).map(|(key, value)| scalar_text(&key, value)).transpose()
    }

    pub(super) fn take_bool(&mut self, keys: &[&str]) -> Result<Option<bool>> {
        let read = |(key, value): (String, Value)| {
            let wrong = |_| Error::invalid(format!("`{key}` has to be true or false"));
            scalar_text(&key, value)?.to_ascii_lowercase().parse().map_err(wrong)
        };
        self.take(keys).map(read).transpose()
    }

    pub(super) fn take_list(&mut self, keys: &[&str]) -> Result<Option<Vec<String>>> {
        let read = |(key, value): (String, Value)| match value {
            Value::Array(items) => items.into_iter().map(|item| scalar_text(&key, item)).collect(),
            _ => Err(Error::invalid(format!("`{key}` has to be a list"))),
        };
        self.take(keys).map(read).transpose()
    }

    /// Removes all of `keys`, and merges their names and values. Each key holds an object, or a list of `{name,
    /// value}`.
    pub(super) fn take_pairs(&mut self, keys: &[&str]) -> Result<BTreeMap<String, String>> {
        let mut pairs = BTreeMap::new();
        while let Some((key, value)) = self.take(keys) {
            let wrong = || Error::invalid(format!("`{key}` has to be an object of names and values"));
            let pair = |item: Value| Some((item["name"].as_str()?.to_owned(), item.get("value")?.clone()));
            let members = match value {
                Value::Object(members) => members,
                Value::Array(items) => items.into_iter().map(pair).collect::<Option<_>>().ok_or_else(wrong)?,
                _ => return Err(wrong()),
            };
            for (name, value) in members.into_iter().filter(|(_, value)| !value.is_null()) {
                pairs.insert(name, scalar_text(&key, value)?);
            }
        }
        Ok(pairs)
    }

    /// The first key that contains one of `words`, and whose value is a string, list or object that is not empty. The
    /// key `author` never counts, although it contains `auth`.
    pub(super) fn find_key_containing(&self, words: &[&str]) -> Option<&str> {
        let has_content = |value: &Value| match value {
            Value::String(text) => !text.is_empty(),
            Value::Array(items) => !items.is_empty(),
            Value::Object(members) => !members.is_empty(),
            _ => false,
        };
        let has_word = |key: &str| normalize(key) != "author" && words.iter().any(|word| normalize(key).contains(word));
        self.0.iter().find(|(key, value)| has_content(value) && has_word(key)).map(|(key, _)| key.as_str())
    }
}
