//! The rules for idempotency keys, which calls and runs have in common.
//!
//! A key is unique for its tenant and end user. It can be used again 24 hours after its call or run has finished.

use sqlx::{Decode, Postgres, Type};
use toolway_mcp::RawJson;

use super::Tx;
use crate::base::{Code, Error, Result, digest};

/// The statement that [`find_holder`] needs for this table.
macro_rules! find_key_holder_sql {
    ($table:literal) => {
        concat!(
            "WITH freed AS (UPDATE ",
            $table,
            " SET idempotency_key = NULL WHERE end_user = $1 AND idempotency_key = $2
                            AND finished_at < now() - interval '24 hours' RETURNING id)
             SELECT id FROM ",
            $table,
            " WHERE end_user = $1 AND idempotency_key = $2 AND NOT EXISTS (SELECT FROM freed)"
        )
    };
}
pub(crate) use find_key_holder_sql;

/// The id of the call or run that holds this key. An expired key has no holder, and is freed when `tx` commits.
pub(crate) async fn find_holder<Id>(tx: &mut Tx, sql: &'static str, user: &str, key: &str) -> Result<Option<Id>>
where
    Id: for<'r> Decode<'r, Postgres> + Type<Postgres> + Send + Unpin,
{
    Ok(sqlx::query_scalar(sql).bind(user).bind(key).fetch_optional(&mut **tx).await?)
}

pub(crate) fn mismatch() -> Error {
    Error::new(Code::IdempotencyMismatch, "this idempotency key was used for a different request; use a new key")
}

/// Whether two values differ only in spacing, escapes and the order of keys. Numbers are compared as they are written,
/// because parsing could round two long ones to the same value.
pub(crate) fn is_same(a: &RawJson, b: &RawJson) -> bool {
    a == b || digest::of(a) == digest::of(b)
}
