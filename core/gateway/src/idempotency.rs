//! Idempotency keys, which calls and runs share the rules of: one key for each tenant and user, for 24 hours.

use toolway_mcp::RawJson;

use crate::{Code, Error, Result, access::Caller, db::Tx};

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
    let sorted = |object: &RawJson| {
        let mut members = object.members();
        members.sort_by(|a, b| a.0.cmp(&b.0));
        members.into_iter().unzip::<_, _, Vec<_>, Vec<_>>()
    };
    let all_same =
        |a: Vec<RawJson>, b: Vec<RawJson>| a.len() == b.len() && a.iter().zip(&b).all(|(a, b)| is_same(a, b));
    match (a.as_bytes()[0], b.as_bytes()[0]) {
        _ if a == b => true,
        (b'{', b'{') => {
            let ((a_keys, a), (b_keys, b)) = (sorted(a), sorted(b));
            a_keys == b_keys && all_same(a, b)
        }
        (b'[', b'[') => all_same(a.items(), b.items()),
        (b'"', b'"') => a.read::<String>().is_ok_and(|a| b.read::<String>().is_ok_and(|b| a == b)),
        _ => false,
    }
}
