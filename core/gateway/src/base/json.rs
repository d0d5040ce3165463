//! Writes and reads the JSON that Toolway stores, or sends between nodes.

use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{Error, Result};

/// Up to this size, a 64-bit float holds every integer exactly.
pub(crate) const MAX_EXACT_INTEGER: f64 = (1_u64 << 53) as f64;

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

/// Whether the value holds a number that may have been an integer of more than 64 bits, which parsing rounds.
pub(crate) fn has_rounded_integer(value: &Value) -> bool {
    match value {
        Value::Number(number) => number.is_f64() && number.as_f64().is_some_and(|it| it.abs() >= MAX_EXACT_INTEGER),
        Value::Array(items) => items.iter().any(has_rounded_integer),
        Value::Object(members) => members.values().any(has_rounded_integer),
        _ => false,
    }
}

/// Whether a parser that ignores case, as Go's and .NET's do, takes these two different keys for the same one.
pub(crate) fn differ_only_in_case(a: &str, b: &str) -> bool {
    // Converting to upper case first also folds letters such as `ſ`.
    let folded = |key: &str| key.to_uppercase().to_lowercase();
    a != b && if a.is_ascii() && b.is_ascii() { a.eq_ignore_ascii_case(b) } else { folded(a) == folded(b) }
}
