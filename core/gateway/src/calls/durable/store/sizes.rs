//! How many bytes it takes to read calls, so that the memory can be reserved first.

use std::collections::HashMap;

use crate::{
    actions::{WHOLE, action_bytes},
    base::{CallId, Result, RunId},
    calls::CallStatus,
    store::{Tx, row, rows_by},
};

/// Follows `FROM calls`, and adds each call's `bytes`. `$1` is the most bytes to read of the arguments or the result.
/// The constant stands for the call's other fields.
macro_rules! with_bytes {
    () => {
        concat!(
            " AS calls,
             LATERAL (SELECT CASE WHEN opened_length(arguments) <= $1 THEN octet_length(arguments) ELSE 0 END
                 AS argument_bytes) AS of_arguments,
             LATERAL (SELECT 512 + argument_bytes + coalesce(octet_length(error), 0)
                             + coalesce(octet_length(attributes), 0)
                 + CASE WHEN result_bytes <= $1 THEN result_bytes ELSE 0 END + ",
            action_bytes!("calls.id", "argument_bytes"),
            " AS bytes) AS size "
        )
    };
}

row! {
    pub(crate) struct CallSize {
        pub(crate) id: CallId,
        pub(crate) status: CallStatus,
        /// The size of the whole call, with its actions.
        pub(crate) bytes: i64,
    }
}

pub(crate) async fn sizes(tx: &mut Tx, ids: &[CallId]) -> Result<Vec<CallSize>> {
    let query = sqlx::query_as(concat!(
        "SELECT id, status, bytes FROM ",
        rows_by!("calls", "id"),
        with_bytes!(),
        "ORDER BY id"
    ));
    Ok(query.bind(WHOLE).bind(ids).fetch_all(&mut **tx).await?)
}

/// For each run that has calls, the size of all of them. Longer payloads than `max_bytes` do not count.
pub(crate) async fn bytes_of_runs(tx: &mut Tx, runs: &[RunId], max_bytes: i32) -> Result<HashMap<RunId, i64>> {
    let query = sqlx::query_as(concat!(
        "SELECT run_id, sum(bytes)::bigint FROM ",
        rows_by!("calls", "run_id"),
        with_bytes!(),
        "GROUP BY run_id"
    ));
    Ok(query.bind(max_bytes).bind(runs).fetch_all(&mut **tx).await?.into_iter().collect())
}
