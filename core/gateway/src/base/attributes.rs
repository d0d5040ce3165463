//! Facts about a caller that its backend vouches for, such as its customer's id.

use std::{
    collections::BTreeMap,
    hash::{Hash, Hasher},
};

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use toolway_mcp::{Arguments, RawJson};
use utoipa::ToSchema;

use super::{Error, Result, json};

const MAX_BYTES: usize = 4096;

/// A flat JSON object of up to 4 KiB, whose values are strings, numbers or booleans. Toolsets, rules and servers with
/// the `auth` type `identity` can read it. An end user can never set or change it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, ToSchema)]
#[schema(value_type = HashMap<String, Value>, example = json!({"customer_id": "c1"}))]
pub struct Attributes(RawJson);

impl Attributes {
    /// The names are sorted, so that equal attributes have equal text.
    fn of(members: &BTreeMap<String, Value>) -> Self {
        Self(RawJson::of(members))
    }

    pub(crate) fn checked(members: BTreeMap<String, Value>) -> Result<Self> {
        for (name, value) in &members {
            if !Self::is_valid_value(value) {
                return Err(Error::invalid(format!(
                    "the attribute `{name:.100}` must be a string, a boolean or a number of up to 64 bits"
                )));
            }
        }

        let attributes = Self::of(&members);
        if attributes.0.as_bytes().len() > MAX_BYTES {
            return Err(Error::invalid(format!("attributes may have {MAX_BYTES} bytes")));
        }
        Ok(attributes)
    }

    pub(crate) fn is_valid_value(value: &Value) -> bool {
        matches!(value, Value::String(_) | Value::Bool(_) | Value::Number(_)) && !json::has_rounded_integer(value)
    }

    fn from_json(json: RawJson) -> Result<Self> {
        let invalid = |why: &str| Error::invalid(format!("attributes must be a JSON object {why}"));
        let object = Arguments::of(Some(json)).map_err(|_| invalid("that repeats no name"))?;
        Self::checked(object.as_json().read().map_err(|_| invalid("of valid text and finite numbers"))?)
    }

    /// Reads the value of the header `Toolway-Attributes`.
    pub(crate) fn from_header(text: &str) -> Result<Self> {
        let json = RawJson::parse(text.to_owned()).map_err(|error| Error::invalid(format!("it is not JSON: {error}")));
        json.and_then(Self::from_json).map_err(|error| Error::invalid(format!("Toolway-Attributes: {error}")))
    }

    fn members(&self) -> BTreeMap<String, Value> {
        self.0.read().unwrap_or_default()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.as_bytes() == "{}"
    }

    pub(crate) fn as_json(&self) -> &RawJson {
        &self.0
    }

    /// These attributes, and those of `other` that have other names.
    pub(crate) fn or(&self, other: &Self) -> Self {
        if other.is_empty() {
            self.clone()
        } else if self.is_empty() {
            other.clone()
        } else {
            Self::of(&other.members().into_iter().chain(self.members()).collect())
        }
    }

    /// These attributes with `added`, which must not change any of them.
    pub(crate) fn extended_by(&self, added: &Self) -> Result<Self> {
        if self.is_empty() {
            return Ok(added.clone());
        }

        let mut members = self.members();
        for (name, value) in added.members() {
            if *members.entry(name.clone()).or_insert_with(|| value.clone()) != value {
                return Err(Error::forbidden(format!(
                    "the caller's attribute `{name:.100}` has another value, which it cannot change"
                )));
            }
        }
        Self::checked(members)
    }

    pub(crate) fn includes(&self, other: &Self) -> bool {
        other.or(self) == *self
    }

    /// Only the attributes with these names.
    pub(crate) fn only(&self, names: &[String]) -> Self {
        Self::of(&self.members().into_iter().filter(|(name, _)| names.contains(name)).collect())
    }
}

impl Default for Attributes {
    fn default() -> Self {
        Self(RawJson::empty_object())
    }
}

impl Hash for Attributes {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.as_bytes().hash(state);
    }
}

impl<'de> Deserialize<'de> for Attributes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::from_json(RawJson::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::Code;

    fn parse(text: &str) -> Attributes {
        Attributes::from_header(text).unwrap()
    }

    #[test]
    fn spelling_and_order_do_not_matter() {
        assert_eq!(parse(r#"{"b": 1, "\u0061": true}"#), parse(r#"{"a":true,"b":1}"#));
    }

    #[test]
    fn only_a_flat_object_with_unique_names_is_accepted() {
        let long = format!(r#"{{"a": "{}"}}"#, "x".repeat(MAX_BYTES));
        let nested = [r#"{"a": {}}"#, r#"{"a": [1]}"#, r#"{"a": null}"#];
        let unclear = [r#"{"a": 1, "\u0061": 2}"#, r#"{"a": 123456789012345678901}"#, r#"{"a": 1e400}"#];
        for text in nested.into_iter().chain(unclear).chain(["[]", "a=1", &long]) {
            assert_eq!(Attributes::from_header(text).unwrap_err().code, Code::InvalidRequest, "{text}");
        }
    }

    #[test]
    fn an_attribute_can_be_added_or_repeated_but_not_changed() {
        let own = parse(r#"{"a": 1}"#);
        assert_eq!(own.extended_by(&parse(r#"{"a": 1, "b": 2}"#)).unwrap(), parse(r#"{"a": 1, "b": 2}"#));
        assert_eq!(own.extended_by(&parse(r#"{"a": 2}"#)).unwrap_err().code, Code::Forbidden);
    }
}
