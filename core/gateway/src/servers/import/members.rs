//! Takes the members of an entry one by one, so that what is left can be reported.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use crate::{Error, Result};

const MAX_KEYS: usize = 100;

/// The members that have not been read yet. Those of a nested object have keys such as `oauth.clientId`.
#[derive(Default)]
pub(super) struct Members(pub(super) Map<String, Value>);

/// A key as it is compared, so that `clientId`, `client_id` and `oauth.CLIENT_ID` are the same.
pub(super) fn plain(key: &str) -> String {
    key.rsplit('.').next().unwrap_or(key).to_ascii_lowercase().replace(['-', '_'], "")
}

/// People write ports and switches without quotes.
pub(super) fn word(key: &str, value: Value) -> Result<String> {
    match value {
        Value::String(text) => Ok(text),
        Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
        _ => Err(Error::invalid(format!("`{key}` holds something that is not text"))),
    }
}

impl Members {
    pub(super) fn of(prefix: &str, members: Map<String, Value>) -> Result<Self> {
        if members.len() > MAX_KEYS {
            return Err(Error::invalid(format!("the entry has an object of more than {MAX_KEYS} keys")));
        }
        Ok(Self(members.into_iter().map(|(key, value)| (format!("{prefix}{key}"), value)).collect()))
    }

    /// The first of these keys that has a value, as the file writes it. `null` and empty text are no value.
    pub(super) fn take(&mut self, keys: &[&str]) -> Option<(String, Value)> {
        keys.iter().find_map(|wanted| {
            let wanted = plain(wanted);
            let key = self.0.keys().rfind(|key| plain(key) == wanted)?.clone();
            self.0.shift_remove_entry(&key).filter(|(_, value)| !value.is_null() && value != "")
        })
    }

    /// Takes a member only if it is an object.
    pub(super) fn take_object(&mut self, wanted: &str) -> Result<Option<Self>> {
        let found = self.0.iter().find(|(key, value)| value.is_object() && plain(key) == plain(wanted));
        match found.map(|(key, _)| key.clone()).and_then(|key| self.0.shift_remove(&key)) {
            Some(Value::Object(members)) => Self::of(&format!("{wanted}."), members).map(Some),
            _ => Ok(None),
        }
    }

    pub(super) fn text(&mut self, keys: &[&str]) -> Result<Option<String>> {
        self.take(keys).map(|(key, value)| word(&key, value)).transpose()
    }

    pub(super) fn switch(&mut self, keys: &[&str]) -> Result<Option<bool>> {
        let read = |(key, value): (String, Value)| {
            let wrong = |_| Error::invalid(format!("`{key}` has to be true or false"));
            word(&key, value)?.to_ascii_lowercase().parse().map_err(wrong)
        };
        self.take(keys).map(read).transpose()
    }

    pub(super) fn list(&mut self, keys: &[&str]) -> Result<Option<Vec<String>>> {
        let read = |(key, value): (String, Value)| match value {
            Value::Array(items) => items.into_iter().map(|item| word(&key, item)).collect(),
            _ => Err(Error::invalid(format!("`{key}` has to be a list"))),
        };
        self.take(keys).map(read).transpose()
    }

    /// The pairs under all of these keys. Each is an object, or a list of `{name, value}`.
    pub(super) fn pairs(&mut self, keys: &[&str]) -> Result<BTreeMap<String, String>> {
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
                pairs.insert(name, word(&key, value)?);
            }
        }
        Ok(pairs)
    }

    /// The first key that has one of these words, and text or settings as its value.
    pub(super) fn key_with(&self, words: &[&str]) -> Option<&str> {
        let has_content = |value: &Value| match value {
            Value::String(text) => !text.is_empty(),
            Value::Array(items) => !items.is_empty(),
            Value::Object(members) => !members.is_empty(),
            _ => false,
        };
        let has_word = |key: &str| plain(key) != "author" && words.iter().any(|word| plain(key).contains(word));
        self.0.iter().find(|(key, value)| has_content(value) && has_word(key)).map(|(key, _)| key.as_str())
    }
}
