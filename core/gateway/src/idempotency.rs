//! Idempotency keys, which calls and runs share the rules of: one key for each tenant and user, for 24 hours.

use toolway_mcp::RawJson;

use crate::{Code, Error, Result, access::Caller, catalog::digest, db::Tx};

macro_rules! holder_in {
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

pub(crate) const CALLS: &str = holder_in!("calls");
pub(crate) const RUNS: &str = holder_in!("runs");

/// The id of the call or run that has this key. A key that has run out is freed, once `tx` commits.
pub(crate) async fn holder(tx: &mut Tx, table: &'static str, caller: &Caller, key: &str) -> Result<Option<String>> {
    Ok(sqlx::query_scalar(table).bind(caller.user_column()).bind(key).fetch_optional(&mut **tx).await?)
}

pub(crate) fn mismatch() -> Error {
    Error::new(Code::IdempotencyMismatch, "this idempotency key was used for a different request; use a new key")
}

/// Whether two values differ only in spacing, escapes and the order of keys. Numbers are compared as written, since
/// parsing would make two long ones equal.
pub(crate) fn is_same(a: &RawJson, b: &RawJson) -> bool {
    a == b || digest::of(a) == digest::of(b)
}
