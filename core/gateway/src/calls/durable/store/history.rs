//! Reads the earlier calls of a run's conversation, for rules.

use toolway_mcp::RawJson;

use crate::{
    actions::LISTED_BYTES,
    base::{CallId, Result, RunId},
    calls::HistoryScope,
    policy::PastCall,
    store::{Tx, row},
    vault::PayloadColumn,
};

/// The arguments of the newest calls are read, up to this many bytes in all.
const MAX_ARGUMENT_BYTES: i64 = 8 << 20;

row! {
    struct PastRow {
        id: CallId,
        server: String,
        tool: String,
        toolset: Option<String>,
        status: String,
        arguments: Option<Vec<u8>>,
    }
}

/// Up to `limit` [`PastCall`]s, the oldest first. If `call` has no row yet, every stored call is before it.
///
/// A trial reads the history of a call that has ended. The calls that were unfinished when that call was made are then
/// given as `pending`, which is what a rule would have seen.
pub(in crate::calls) async fn history(
    tx: &mut Tx,
    run: &RunId,
    call: &CallId,
    scope: HistoryScope,
    limit: usize,
) -> Result<Vec<RawJson>> {
    let rows: Vec<PastRow> = sqlx::query_as(
        "SELECT past.id, coalesce(source_server, server) AS server, coalesce(source_tool, tool) AS tool,
                CASE WHEN past.finished_at > (SELECT created_at FROM calls WHERE id = $2 AND finished_at IS NOT NULL)
                     THEN 'pending' ELSE past.status END AS status,
                CASE WHEN source_server IS NOT NULL THEN server END AS toolset,
                CASE WHEN is_wanted AND sum(octet_length(arguments)) FILTER (WHERE is_wanted)
                                        OVER (ORDER BY past.id DESC) <= $5 THEN arguments END AS arguments
         FROM runs, LATERAL (SELECT id, server, tool, source_server, source_tool, status, finished_at, arguments,
                                    CASE WHEN $3 THEN opened_length(arguments) <= $4 END AS is_wanted
                             FROM calls WHERE run_id = runs.id OFFSET 0) AS past
         WHERE conversation = (SELECT conversation FROM runs WHERE id = $1)
           AND server <> '' AND past.id <> $2 AND ($7 OR past.id < ALL (SELECT id FROM calls WHERE id = $2))
         ORDER BY past.id LIMIT $6",
    )
    .bind(run)
    .bind(call)
    .bind(scope.with_arguments)
    .bind(LISTED_BYTES)
    .bind(MAX_ARGUMENT_BYTES)
    .bind(limit as i64)
    .bind(scope.with_later_calls)
    .fetch_all(&mut **tx)
    .await?;

    let key = tx.payload_key().await?;
    let open = |row: PastRow| {
        let arguments = key.open_optional_raw(PayloadColumn::CALL_ARGUMENTS.of(&row.id), row.arguments.as_deref())?;
        let PastRow { server, tool, toolset, status, .. } = &row;
        Ok(RawJson::of(&PastCall { server, tool, toolset: toolset.as_deref(), status, args: arguments.as_ref() }))
    };
    rows.into_iter().map(open).collect()
}
