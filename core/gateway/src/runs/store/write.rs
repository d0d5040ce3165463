//! Inserts and deletes runs.

use toolway_mcp::RawJson;

use super::RunHeader;
use crate::{
    access::Caller,
    base::{ConversationId, Result, RunId, TenantId, json},
    cluster::Lease,
    runs::{Run, RunRequest, RunStatus, conversation_list::title_of, journal::Summary},
    store::{Db, Pace, Tx},
    tenants::retention_is_at_most,
    vault::PayloadColumn,
};

pub(in crate::runs) struct NewRow<'a> {
    pub(in crate::runs) id: &'a RunId,
    pub(in crate::runs) conversation: ConversationId,
    pub(in crate::runs) caller: &'a Caller,
    pub(in crate::runs) request: &'a RunRequest,
    /// The request without its instructions.
    pub(in crate::runs) request_json: &'a RawJson,
    /// An earlier run of the conversation that holds the same instructions.
    pub(in crate::runs) instructions_run: Option<&'a RunId>,
    pub(in crate::runs) idempotency_key: Option<&'a str>,
    /// Set with an idempotency key.
    pub(in crate::runs) request_digest: Option<&'a str>,
    /// With a lease the run starts as `running`, and without one as `queued`.
    pub(in crate::runs) lease: Option<&'a Lease>,
}

/// Returns the new run, or `None` if another run holds the idempotency key.
pub(in crate::runs) async fn insert(tx: &mut Tx, row: NewRow<'_>) -> Result<Option<Run>> {
    let NewRow {
        id,
        conversation,
        caller,
        request,
        request_json,
        instructions_run,
        idempotency_key,
        request_digest,
        lease,
    } = row;
    let key = &caller.tenant.payload_key;
    let status = if lease.is_some() { RunStatus::Running } else { RunStatus::Queued };
    let own_instructions = if instructions_run.is_none() { request.instructions.as_deref() } else { None };

    let title = if request.previous_run.is_none() { title_of(&request.input) } else { None };
    let created_at = sqlx::query_scalar(
        "INSERT INTO runs (tenant_id, id, end_user, caller, mark, conversation, idempotency_key, request, summary,
                           status, lease_token, lease_until, previous_run, model, instructions, instructions_run,
                           attributes_digest, request_digest, agent, title, created_at)
         VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, clock_timestamp() + $12, $13, $14, $15, $16, $17, $18,
                 $19, $20, clock_timestamp())
         ON CONFLICT DO NOTHING RETURNING created_at",
    )
    .bind(&caller.tenant.id)
    .bind(id)
    .bind(caller.user_column())
    .bind(json::to_text(&caller.stored()))
    .bind(caller.visibility_tag())
    .bind(&conversation)
    .bind(idempotency_key)
    .bind(key.seal(PayloadColumn::RUN_REQUEST.of(id), request_json.as_bytes()))
    .bind(key.seal_json(PayloadColumn::RUN_SUMMARY.of(id), &Summary::default()))
    .bind(status)
    .bind(lease.map(|lease| &lease.token))
    .bind(lease.map(Lease::duration))
    .bind(&request.previous_run)
    .bind(&request.model)
    .bind(own_instructions.map(|text| key.seal(PayloadColumn::RUN_INSTRUCTIONS.of(id), text.as_bytes())))
    .bind(if own_instructions.is_some() { Some(id) } else { instructions_run })
    .bind(caller.attributes_digest())
    .bind(request_digest)
    .bind(&request.agent)
    .bind(title.map(|title| key.seal(PayloadColumn::RUN_TITLE.of(id), title.as_bytes())))
    .fetch_optional(&mut **tx)
    .await?;
    let Some(created_at) = created_at else { return Ok(None) };

    let user = caller.user.as_deref().map(str::to_owned);
    let header = RunHeader {
        id: id.clone(),
        conversation,
        model: request.model.clone(),
        user,
        status,
        created_at,
        finished_at: None,
    };
    Ok(Some(header.into_run(Summary::default(), Some(request.clone()))))
}

pub(in crate::runs) async fn delete(tx: &mut Tx, id: &RunId) -> Result<()> {
    sqlx::query("DELETE FROM runs WHERE id = $1").bind(id).execute(&mut **tx).await?;
    Ok(())
}

/// Each conversation is deleted as a whole, because its runs refer to each other.
pub(in crate::runs) async fn delete_user(db: &Db, tenant: &TenantId, user: &str) -> Result<()> {
    let delete = "DELETE FROM runs WHERE conversation IN (SELECT conversation FROM runs WHERE end_user = $1 LIMIT 50)";
    db.in_batches(Some(tenant), || sqlx::query(delete).persistent(false).bind(user)).await
}

pub(in crate::runs) async fn delete_tenant(db: &Db, tenant: &TenantId) -> Result<()> {
    let delete = "DELETE FROM runs WHERE conversation IN (SELECT conversation FROM runs LIMIT 50)";
    db.in_batches(Some(tenant), || sqlx::query(delete).persistent(false)).await
}

/// Deletes the runs that ended longer ago than their tenant's retention, unless a run that is kept continues them.
pub(in crate::runs) async fn delete_expired(db: &Db, retentions: &[(TenantId, i32)], pace: &mut Pace) -> Result<()> {
    let (tenants, days): (Vec<_>, Vec<_>) = retentions.iter().cloned().unzip();
    let due: Vec<(TenantId, i32)> = sqlx::query_as(
        "SELECT * FROM unnest($1::text[], $2::integer[]) AS retention (tenant, days)
         WHERE EXISTS (
             SELECT FROM runs WHERE tenant_id = tenant AND finished_at < now() - make_interval(days => days))",
    )
    .bind(tenants)
    .bind(days)
    .fetch_all(&mut *db.begin_long(None).await?)
    .await?;

    let delete = concat!(
        "DELETE FROM runs WHERE id IN (
             SELECT id FROM runs WHERE finished_at < now() - make_interval(days => $1)
             AND NOT EXISTS (SELECT FROM runs AS later WHERE later.previous_run = runs.id) LIMIT 200)
         AND ",
        retention_is_at_most!("$1")
    );
    for (tenant, days) in due {
        db.in_paced_batches(&tenant, pace, || sqlx::query(delete).bind(days)).await?;
    }
    Ok(())
}
