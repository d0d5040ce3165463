//! Converts the database's errors to the gateway's.

use crate::base::{Code, Error};

const CHARACTER_NOT_IN_REPERTOIRE: &str = "22021";
const DATETIME_FIELD_OVERFLOW: &str = "22008";
const FOREIGN_KEY_VIOLATION: &str = "23503";
const UNIQUE_VIOLATION: &str = "23505";

/// The SQLSTATE classes of errors that pass: a broken connection, a read-only standby, a rollback, a lack of resources,
/// and a shutdown or timeout.
const TRANSIENT_CLASSES: [&str; 5] = ["08", "25", "40", "53", "57"];

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        let state = error.as_database_error().and_then(|error| error.code()).unwrap_or_default();
        let constraint = error.as_database_error().and_then(|error| error.constraint());
        let is_transient = match &error {
            sqlx::Error::Database(_) => TRANSIENT_CLASSES.iter().any(|class| state.starts_with(class)),
            sqlx::Error::Io(_) | sqlx::Error::Tls(_) | sqlx::Error::PoolTimedOut | sqlx::Error::PoolClosed => true,
            _ => false,
        };

        match &*state {
            CHARACTER_NOT_IN_REPERTOIRE => Self::invalid("a name, id or filter holds a NUL character"),
            DATETIME_FIELD_OVERFLOW => Self::invalid("a date or time is out of range"),
            UNIQUE_VIOLATION if constraint == Some("one_tenant_per_audience") => {
                Self::new(Code::Conflict, "another tenant has this `jwt.issuer` and `jwt.audience`")
            }
            FOREIGN_KEY_VIOLATION => {
                Self::new(Code::Conflict, "something that this request needs has just been deleted")
            }
            _ if is_transient => {
                tracing::warn!(%error, "the database is unavailable");
                Self::new(Code::Unavailable, "the database is unavailable; try again")
            }
            _ => Self::internal(error),
        }
    }
}
