//! Inserts a call, changes its status, and stores its outcome.

use chrono::NaiveDate;
use toolway_mcp::RawJson;

use crate::{
    access::{Caller, Permit},
    base::{CallId, Error, NodeId, Result, RunId, Status, TenantId, Trail, json},
    calls::{
        CallStatus, Outcome,
        call::{full_reason, trail_of},
        record::CallRecord,
    },
    cluster::Lease,
    records::usage::{self, CallCount},
    store::{Db, Tx, row},
    tenants::TenantSnapshot,
    vault::PayloadColumn,
};

/// A longer result is stored in parts of this size, because the driver holds two more copies of what it sends.
const PART_BYTES: usize = 1024 * 1024;

pub(in crate::calls) struct NewRow<'a> {
    pub(in crate::calls) record: &'a CallRecord,
    pub(in crate::calls) caller: &'a Caller,
    pub(in crate::calls) status: CallStatus,
    pub(in crate::calls) arguments: Option<&'a RawJson>,
    /// `None` for a call that goes to no server.
    pub(in crate::calls) permit: Option<&'a Permit>,
    pub(in crate::calls) rules: &'a [String],
    /// Whether the call has yet to be admitted for the first time.
    pub(in crate::calls) is_deferred: bool,
    pub(in crate::calls) run_requires_approval: bool,
    pub(in crate::calls) request_digest: Option<&'a str>,
    pub(in crate::calls) operation_digest: Option<&'a str>,
    pub(in crate::calls) run_id: Option<&'a RunId>,
    pub(in crate::calls) idempotency_key: Option<&'a str>,
    pub(in crate::calls) lease: Option<&'a Lease>,
    pub(in crate::calls) worker: Option<&'a NodeId>,
}

/// Returns `false` if another call holds the idempotency key.
pub(in crate::calls) async fn insert(tx: &mut Tx, row: NewRow<'_>) -> Result<bool> {
    let record = row.record;
    let tenant = &row.caller.tenant;
    let seal = |column: PayloadColumn, json: &RawJson| tenant.payload_key.seal(column.of(&record.id), json.as_bytes());
    let server = row.permit.map(Permit::server);
    let toolsets: Vec<_> = row.permit.iter().flat_map(|it| it.hops()).map(|hop| hop.toolset.name.as_str()).collect();
    let attributes = Some(row.caller.attributes()).filter(|attributes| !attributes.is_empty());

    let inserted = sqlx::query(
        "INSERT INTO calls (tenant_id, id, end_user, server, tool, status, created_at, caller, run_id, idempotency_key,
                            server_revision, retry_safe, arguments, dispatched, lease_token, lease_until, worker,
                            server_target, request_id, key_id, trace_id, source_server, source_tool, toolsets, rules,
                            attributes, is_deferred, run_requires_approval, request_digest, operation_digest)
         VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, clock_timestamp() + $16, $17,
                 $18, $19, $20, $21, $22, $23, $24, $25, $26, $27, $28, $29, $30)
         ON CONFLICT DO NOTHING",
    )
    .bind(&record.tenant)
    .bind(&record.id)
    .bind(record.user_column())
    .bind(&record.server)
    .bind(&record.tool)
    .bind(row.status)
    .bind(record.created_at)
    .bind(json::to_text(&row.caller.stored()))
    .bind(row.run_id)
    .bind(row.idempotency_key)
    .bind(server.map(|server| server.revision))
    .bind(server.is_some_and(|server| server.is_retry_safe(record.target().1)))
    .bind(row.arguments.map(|arguments| seal(PayloadColumn::CALL_ARGUMENTS, arguments)))
    .bind(row.status == CallStatus::Running)
    .bind(row.lease.map(|lease| &lease.token))
    .bind(row.lease.map(Lease::duration))
    .bind(row.worker)
    .bind(server.map(|server| server.destination_digest(&tenant.key)))
    .bind(record.request_id.as_deref())
    .bind(&record.key_id)
    .bind(&record.trace_id)
    .bind(record.source.as_ref().map(|source| &source.server))
    .bind(record.source.as_ref().map(|source| &source.tool))
    .bind(toolsets)
    .bind(row.rules)
    .bind(attributes.map(|attributes| seal(PayloadColumn::CALL_ATTRIBUTES, attributes.as_json())))
    .bind(row.is_deferred)
    .bind(row.run_requires_approval)
    .bind(row.request_digest)
    .bind(row.operation_digest)
    .execute(&mut **tx)
    .await?;
    Ok(inserted.rows_affected() == 1)
}

/// Stores what a later admission has done with a call: the rules that have matched, any new arguments, and its operation
/// if this is the first admission.
pub(crate) async fn amend(tx: &mut Tx, id: &CallId, trail: &Trail, operation_digest: Option<&str>) -> Result<()> {
    let key = tx.payload_key().await?;
    sqlx::query(
        "UPDATE calls SET is_deferred = false, arguments = coalesce($2, arguments),
                          operation_digest = coalesce(operation_digest, $4),
                          rules = rules || ARRAY(SELECT rule FROM unnest($3::text[]) AS rule WHERE rule <> ALL(rules))
         WHERE id = $1 AND finished_at IS NULL",
    )
    .bind(id)
    .bind(trail.arguments.as_ref().map(|json| key.seal(PayloadColumn::CALL_ARGUMENTS.of(id), json.as_bytes())))
    .bind(&trail.rules)
    .bind(operation_digest)
    .execute(&mut **tx)
    .await?;
    Ok(())
}

/// Returns the call's run, if it has one and its status was changed. A running call counts as possibly sent.
pub(in crate::calls) async fn set_status(tx: &mut Tx, id: &CallId, status: CallStatus) -> Result<Option<RunId>> {
    let run_id = sqlx::query_scalar(
        "UPDATE calls SET status = $2, dispatched = dispatched OR $3, changes = changes + 1
         WHERE id = $1 AND status = ANY($4) RETURNING run_id",
    )
    .bind(id)
    .bind(status)
    .bind(status == CallStatus::Running)
    .bind(status.predecessors())
    .fetch_optional(&mut **tx)
    .await?;
    Ok(run_id.flatten())
}

row! {
    struct EndedRow {
        tenant_id: TenantId,
        end_user: String,
        server: String,
        run_id: Option<RunId>,
        day: NaiveDate,
    }
}

/// Explains an `UPDATE` that changed no row. Unless the call has ended, the table of transitions forbids that change.
async fn ensure_ended(tx: &mut Tx, id: &CallId, wanted: CallStatus) -> Result<()> {
    let unfinished = sqlx::query_scalar("SELECT status FROM calls WHERE id = $1 AND finished_at IS NULL").bind(id);
    let status: Option<CallStatus> = unfinished.fetch_optional(&mut **tx).await?;
    match status {
        Some(status) => Err(Error::internal(format!("a call cannot go from {status:?} to {wanted:?}"))),
        None => Ok(()),
    }
}

/// Stores the outcome, ends the lease, and counts the call in usage. Returns the call's run, if it has one and had not
/// ended already.
pub(in crate::calls) async fn finish(tx: &mut Tx, id: &CallId, outcome: &Outcome) -> Result<Option<RunId>> {
    let status = CallStatus::of(outcome);
    let key = tx.payload_key().await?;
    let answer = outcome.as_ref().ok();
    let result = answer.map(|answer| answer.result.as_bytes());
    let short_result = result.filter(|bytes| bytes.len() <= PART_BYTES);
    // The caller may retry a call that failed before it was sent, so its key must not replay that failure.
    let frees_key = outcome
        .as_ref()
        .is_err_and(|it| !it.may_have_been_sent() && (status == CallStatus::Failed || it.error.retryable));

    let ended: Option<EndedRow> = sqlx::query_as(
        "UPDATE calls SET status = $2, result = $3, result_bytes = $4, error = $5, session_reset = $6,
                          idempotency_key = CASE WHEN $7 THEN NULL ELSE idempotency_key END,
                          rules = rules || ARRAY(SELECT rule FROM unnest($9::text[]) AS rule WHERE rule <> ALL(rules)),
                          finished_at = now(), lease_token = NULL, lease_until = NULL
         WHERE id = $1 AND status = ANY($8)
         RETURNING tenant_id, end_user, server, run_id, (finished_at AT TIME ZONE 'UTC')::date AS day",
    )
    .bind(id)
    .bind(status)
    .bind(short_result.map(|bytes| key.seal(PayloadColumn::CALL_RESULT.of(id), bytes)))
    .bind(result.map(|bytes| bytes.len() as i32))
    .bind(full_reason(id, outcome).map(|reason| key.seal_json(PayloadColumn::CALL_ERROR.of(id), &reason)))
    .bind(answer.is_some_and(|answer| answer.session_reset))
    .bind(frees_key)
    .bind(status.predecessors())
    .bind(&trail_of(outcome).rules)
    .fetch_optional(&mut **tx)
    .await?;
    let Some(ended) = ended else { return ensure_ended(tx, id, status).await.map(|()| None) };

    if let Some(long_result) = result.filter(|bytes| bytes.len() > PART_BYTES) {
        insert_parts(tx, id, long_result).await?;
    }
    // A call without a server is one that its run answered or refused itself.
    if !ended.server.is_empty() {
        let count = CallCount {
            tenant: ended.tenant_id,
            day: ended.day,
            user: ended.end_user,
            server: ended.server,
            calls: 1,
            failed_calls: i64::from(status != CallStatus::Succeeded),
        };
        usage::add_calls(tx, &[count]).await?;
    }
    Ok(ended.run_id)
}

async fn insert_parts(tx: &mut Tx, id: &CallId, result: &[u8]) -> Result<()> {
    let key = tx.payload_key().await?;
    for (place, part) in (0_i32..).zip(result.chunks(PART_BYTES)) {
        sqlx::query("INSERT INTO result_parts SELECT tenant_id, id, $2, end_user, $3 FROM calls WHERE id = $1")
            .bind(id)
            .bind(place)
            .bind(key.seal(PayloadColumn::RESULT_PART.at(id, place.into()), part))
            .execute(&mut **tx)
            .await?;
    }
    Ok(())
}

pub(in crate::calls) async fn free_key(tx: &mut Tx, id: &CallId) -> Result<()> {
    let free = sqlx::query("UPDATE calls SET idempotency_key = NULL WHERE id = $1 AND finished_at IS NOT NULL");
    free.bind(id).execute(&mut **tx).await?;
    Ok(())
}

/// Release 0.1.0 stored no digest of a waiting call's destination. This adds it, so that those calls survive a harmless
/// edit of their server too.
pub(crate) async fn fill_in_targets(db: &Db, tenant: &TenantSnapshot) -> Result<()> {
    let (revisions, digests): (Vec<_>, Vec<_>) =
        tenant.servers.values().map(|server| (server.revision, server.destination_digest(&tenant.key))).unzip();

    let mut tx = db.begin_for(&tenant.id).await?;
    sqlx::query(
        "UPDATE calls SET server_target = digest FROM unnest($1::bigint[], $2::text[]) AS servers (revision, digest)
         WHERE status = 'requires_action' AND server_target IS NULL AND server_revision = revision",
    )
    .bind(revisions)
    .bind(digests)
    .execute(&mut *tx)
    .await?;
    tx.commit().await
}
