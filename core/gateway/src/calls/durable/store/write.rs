//! Inserts calls, and changes those that have not ended.

use toolway_mcp::RawJson;

use crate::{
    access::{Caller, Permit},
    base::{CallId, NodeId, Result, RunId, Status, Trail, json},
    calls::{CallStatus, record::CallRecord},
    cluster::Lease,
    settings::StoredServer,
    store::{Db, Tx, column},
    tenants::TenantSnapshot,
    vault::PayloadColumn,
};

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

impl NewRow<'_> {
    fn seal(&self, column: PayloadColumn, json: &RawJson) -> Vec<u8> {
        self.caller.tenant.payload_key.seal(column.of(&self.record.id), json.as_bytes())
    }

    fn server(&self) -> Option<&StoredServer> {
        self.permit.map(|permit| &**permit.server())
    }

    fn toolsets(&self) -> String {
        let hops = self.permit.iter().flat_map(|permit| permit.hops());
        hops.map(|hop| hop.toolset.name.as_str()).collect::<Vec<_>>().join(",")
    }

    fn sealed_attributes(&self) -> Option<Vec<u8>> {
        let attributes = self.caller.attributes();
        (!attributes.is_empty()).then(|| self.seal(PayloadColumn::CALL_ATTRIBUTES, attributes.as_json()))
    }
}

/// Returns the ids of the rows that were inserted. The others have an idempotency key that another call holds.
///
/// Postgres has no array of arrays of different lengths, so each list of names is sent with commas between them.
pub(in crate::calls) async fn insert(tx: &mut Tx, rows: &[NewRow<'_>]) -> Result<Vec<CallId>> {
    let insert = sqlx::query_scalar(
        "INSERT INTO calls (tenant_id, id, end_user, server, tool, status, created_at, caller, run_id, idempotency_key,
                            server_revision, retry_safe, arguments, dispatched, lease_token, lease_until, worker,
                            server_target, request_id, key_id, trace_id, source_server, source_tool, toolsets, rules,
                            attributes, is_deferred, run_requires_approval, request_digest, operation_digest)
         SELECT unnest($1), unnest($2), unnest($3), unnest($4), unnest($5), unnest($6), unnest($7), unnest($8),
                unnest($9), unnest($10), unnest($11), unnest($12), unnest($13), unnest($14), unnest($15),
                clock_timestamp() + unnest($16), unnest($17), unnest($18), unnest($19), unnest($20), unnest($21),
                unnest($22), unnest($23), string_to_array(unnest($24), ','), string_to_array(unnest($25), ','),
                unnest($26), unnest($27), unnest($28), unnest($29), unnest($30)
         ON CONFLICT DO NOTHING RETURNING id",
    )
    .bind(column(rows, |row| row.record.tenant.as_str()))
    .bind(column(rows, |row| row.record.id.as_str()))
    .bind(column(rows, |row| row.record.user_column()))
    .bind(column(rows, |row| row.record.server.as_str()))
    .bind(column(rows, |row| row.record.tool.as_str()))
    .bind(column(rows, |row| row.status.as_str()))
    .bind(column(rows, |row| row.record.created_at))
    .bind(column(rows, |row| json::to_text(&row.caller.stored())))
    .bind(column(rows, |row| row.run_id.map(RunId::as_str)))
    .bind(column(rows, |row| row.idempotency_key))
    .bind(column(rows, |row| row.server().map(|server| server.revision)))
    .bind(column(rows, |row| row.server().is_some_and(|server| server.is_retry_safe(row.record.target().1))))
    .bind(column(rows, |row| row.arguments.map(|arguments| row.seal(PayloadColumn::CALL_ARGUMENTS, arguments))))
    .bind(column(rows, |row| row.status == CallStatus::Running))
    .bind(column(rows, |row| row.lease.map(|lease| lease.token.as_str())))
    .bind(column(rows, |row| row.lease.map(Lease::duration)))
    .bind(column(rows, |row| row.worker.map(NodeId::as_str)))
    .bind(column(rows, |row| row.server().map(|server| server.destination_digest(&row.caller.tenant.key))))
    .bind(column(rows, |row| row.record.request_id.as_deref()))
    .bind(column(rows, |row| row.record.key_id.as_deref()))
    .bind(column(rows, |row| row.record.trace_id.as_deref()))
    .bind(column(rows, |row| row.record.source.as_ref().map(|source| source.server.as_str())))
    .bind(column(rows, |row| row.record.source.as_ref().map(|source| source.tool.as_str())))
    .bind(column(rows, NewRow::toolsets))
    .bind(column(rows, |row| row.rules.join(",")))
    .bind(column(rows, NewRow::sealed_attributes))
    .bind(column(rows, |row| row.is_deferred))
    .bind(column(rows, |row| row.run_requires_approval))
    .bind(column(rows, |row| row.request_digest))
    .bind(column(rows, |row| row.operation_digest));
    Ok(insert.fetch_all(&mut **tx).await?)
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
