//! How values are kept in text columns.

use serde::{Serialize, de::DeserializeOwned};
use sqlx::{Row, postgres::PgRow};

use crate::{Error, Result};

/// The JSON for a text column.
pub(crate) fn json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("stored types have a JSON form")
}

/// The name of a unit variant, for a text column.
pub(crate) fn word(variant: impl Serialize) -> String {
    json(&variant).trim_matches('"').to_owned()
}

/// Reads what [`json`] and [`word`] wrote.
pub(crate) trait Columns {
    fn json<T: DeserializeOwned>(&self, column: &str) -> Result<T>;
    fn word<T: DeserializeOwned>(&self, column: &str) -> Result<T>;
    /// The `end_user` column.
    fn user(&self) -> Result<Option<String>> {
        self.unless_empty("end_user")
    }
    /// A column in which the empty string stands for none.
    fn unless_empty(&self, column: &str) -> Result<Option<String>>;
}

impl Columns for PgRow {
    fn json<T: DeserializeOwned>(&self, column: &str) -> Result<T> {
        from_stored(self.try_get::<Option<&str>, _>(column)?.unwrap_or("null").as_bytes(), column)
    }

    fn word<T: DeserializeOwned>(&self, column: &str) -> Result<T> {
        serde_json::from_value(self.try_get::<String, _>(column)?.into()).map_err(unreadable(column))
    }

    fn unless_empty(&self, column: &str) -> Result<Option<String>> {
        Ok(Some(self.try_get::<String, _>(column)?).filter(|text| !text.is_empty()))
    }
}

/// What is stored has passed the limit on nesting on its way in, but our own wrapping may have added a few levels.
pub(crate) fn from_stored<T: DeserializeOwned>(json: &[u8], what: &str) -> Result<T> {
    let mut deserializer = serde_json::Deserializer::from_slice(json);
    deserializer.disable_recursion_limit();
    T::deserialize(&mut deserializer).map_err(unreadable(what))
}

/// Leaves out serde's message, which can quote the value.
pub(crate) fn unreadable(what: &str) -> impl Fn(serde_json::Error) -> Error {
    move |error| Error::internal(format!("stored {what} cannot be read, at column {}", error.column()))
}
