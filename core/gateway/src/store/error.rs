//! Converts the database's errors to the gateway's.

use toolway_egress::BudgetExceeded;

use crate::base::{Code, Error, LogSampler};

const CHARACTER_NOT_IN_REPERTOIRE: &str = "22021";
const DATETIME_FIELD_OVERFLOW: &str = "22008";
const FOREIGN_KEY_VIOLATION: &str = "23503";
const LOCK_NOT_AVAILABLE: &str = "55P03";
const QUERY_CANCELED: &str = "57014";
const UNIQUE_VIOLATION: &str = "23505";

/// The SQLSTATE classes of errors that pass: a broken connection, a read-only standby, a rollback, a lack of resources,
/// and a shutdown or timeout.
const TRANSIENT_CLASSES: [&str; 5] = ["08", "25", "40", "53", "57"];

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        if let sqlx::Error::Decode(cause) = &error
            && let Some(exceeded) = cause.downcast_ref::<BudgetExceeded>()
        {
            return Self::no_memory(*exceeded).append(", or ask for a smaller page");
        }

        let state = error.as_database_error().and_then(|error| error.code()).unwrap_or_default();
        let constraint = error.as_database_error().and_then(|error| error.constraint());
        let is_transient = match &error {
            sqlx::Error::Database(_) => TRANSIENT_CLASSES.iter().any(|class| state.starts_with(class)),
            sqlx::Error::Io(_) | sqlx::Error::Tls(_) => true,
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
            LOCK_NOT_AVAILABLE | QUERY_CANCELED => {
                unavailable(&error, "the database did not finish in time, because it is slow or locked")
            }
            _ if is_transient => unavailable(&error, "the database is unavailable"),
            _ => Self::internal(error),
        }
    }
}

/// Logs the cause, and returns the error for the caller.
fn unavailable(error: &sqlx::Error, detail: &str) -> Error {
    static SAMPLER: LogSampler = LogSampler::new();
    if let Some(sample) = SAMPLER.sample() {
        tracing::warn!(%error, skipped = sample.skipped, "the database is unavailable");
    }
    Error::new(Code::Unavailable, format!("{detail}; try again"))
}
