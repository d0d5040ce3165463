//! Reads what an authorization server sends: metadata, a registration, tokens or a refusal.

use serde_json::{Map, Value};
use url::form_urlencoded;

/// A JSON object that is read one member at a time, so that a malformed member does no harm unless it is needed. `null`
/// and empty strings count as absent.
#[derive(Default)]
pub(super) struct Document(Map<String, Value>);

impl Document {
    pub(super) fn from_json(body: &[u8]) -> Option<Self> {
        serde_json::from_slice(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body)).ok().map(Self)
    }

    pub(super) fn from_form(body: &[u8]) -> Self {
        Self(form_urlencoded::parse(body).into_owned().map(|(name, value)| (name, value.into())).collect())
    }

    pub(super) fn text(&self, name: &str) -> Option<&str> {
        self.0.get(name)?.as_str().filter(|text| !text.trim().is_empty())
    }

    /// A member that is a string or a number, as a string.
    pub(super) fn identifier(&self, name: &str) -> Option<String> {
        self.text(name).map(str::to_owned).or_else(|| Some(self.0.get(name)?.as_number()?.to_string()))
    }

    /// A member that is a string or an array of strings, split at white space.
    pub(super) fn words(&self, name: &str) -> Vec<String> {
        let items = match self.0.get(name) {
            Some(Value::Array(items)) => items.as_slice(),
            single => single.map(std::slice::from_ref).unwrap_or_default(),
        };
        items.iter().filter_map(Value::as_str).flat_map(str::split_whitespace).map(str::to_owned).collect()
    }

    /// A member that is a number above zero. It may be written as a string.
    pub(super) fn positive(&self, name: &str) -> Option<f64> {
        let number = self.0.get(name)?.as_f64().or_else(|| self.text(name)?.trim().parse().ok());
        number.filter(|number| *number > 0.0)
    }

    pub(super) fn is_true(&self, name: &str) -> bool {
        self.0.get(name).is_some_and(|value| *value == true || *value == "true")
    }

    /// A member that is an object.
    pub(super) fn object(&self, name: &str) -> Option<Self> {
        self.0.get(name)?.as_object().cloned().map(Self)
    }
}
