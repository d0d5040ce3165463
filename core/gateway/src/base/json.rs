//! Writes and reads the JSON that Toolway stores, or sends between nodes.

use serde::{Serialize, de::DeserializeOwned};

use super::{Error, Result};

pub(crate) fn to_text(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("stored types have a JSON form")
}

/// The name that serde gives a variant without fields.
pub(crate) fn variant_name(variant: impl Serialize) -> String {
    to_text(&variant).trim_matches('"').to_owned()
}

/// Reads JSON that Toolway wrote. `what` names the value in the log if that fails.
///
/// There is no limit on nesting. The value passed the limit when it came in, and our own wrapping may add a few levels.
pub(crate) fn from_stored<T: DeserializeOwned>(json: &[u8], what: &str) -> Result<T> {
    let mut deserializer = serde_json::Deserializer::from_slice(json);
    deserializer.disable_recursion_limit();
    T::deserialize(&mut deserializer).map_err(unreadable(what))
}

/// Converts serde's error without its message, which can quote the value.
pub(crate) fn unreadable(what: &str) -> impl Fn(serde_json::Error) -> Error {
    move |error| Error::internal(format!("stored {what} cannot be read, at column {}", error.column()))
}
