//! Takes up durable calls that have no owner: approved ones, and those whose node has died.

use std::sync::Arc;

use sqlx::{Row, postgres::PgRow};
use toolway_mcp::Arguments;

use super::{CallStatus, Record, cancelled, execution::Execution, interrupted, path::Ready, store};
use crate::{Code, Error, Gateway, Result, access::Use, actions, cluster::Claim, db::Columns};

const MAX_ATTEMPTS: i32 = 5;
pub(crate) const CLAIM: &str = "
    WITH due AS MATERIALIZED (
        SELECT tenant_id, id FROM calls
        WHERE (status = 'pending' AND lease_token IS NULL) OR ($2 AND lease_token IS NOT NULL AND lease_until < now())
        LIMIT $3 FOR NO KEY UPDATE SKIP LOCKED)
    UPDATE calls SET lease_token = gen_random_uuid(), lease_until = now() + $1, attempts = attempts + 1
    FROM due WHERE (calls.tenant_id, calls.id) = (due.tenant_id, due.id)
    RETURNING calls.tenant_id, calls.id, attempts, lease_token";

pub(crate) async fn take_up(gateway: Arc<Gateway>, claim: Claim) -> Result<()> {
    let row = sqlx::query("SELECT * FROM calls WHERE id = $1").bind(&claim.id);
    let Some(row) = row.fetch_optional(&mut *gateway.db.begin_for(&claim.tenant).await?).await? else { return Ok(()) };
    let record = Record {
        id: claim.id.clone(),
        tenant: claim.tenant.clone(),
        user: row.user()?.map(Arc::from),
        server: row.try_get("server")?,
        tool: row.try_get("tool")?,
        created_at: row.try_get("created_at")?,
    };
    let may_have_run: bool = row.try_get("dispatched")?;
    let ready = if row.try_get("cancel_requested")? {
        Err(cancelled(may_have_run))
    } else if may_have_run && !row.try_get::<bool, _>("retry_safe")? {
        Err(interrupted())
    } else if claim.attempts > MAX_ATTEMPTS {
        Err(Error::new(Code::Internal, format!("the call was given up after {MAX_ATTEMPTS} nodes had stopped over it")))
    } else {
        prepare_again(&gateway, &record, &row).await
    };
    let ready = match ready {
        Ok(ready) => mark_running(&gateway, &claim).await.map(|()| Ok(ready))?,
        Err(error) if error.code == Code::Unavailable => return Err(error),
        Err(error) if may_have_run && error.dispatched != Some(true) => Err(interrupted()),
        Err(error) => Err(error),
    };
    let execution = Execution::durable(&gateway, record, row.try_get("run_id")?, claim.lease);
    match ready {
        Ok(ready) => execution.run(ready, true).await,
        Err(error) => execution.finish(Err(error)).await,
    }
    Ok(())
}

/// The caller's rights are today's, and the server must be the one that the call was approved for.
async fn prepare_again(gateway: &Arc<Gateway>, record: &Record, row: &PgRow) -> Result<Ready> {
    let permit = gateway.restore(&row.json("caller")?).await?.permit(&record.server, Use::Tool(&record.tool))?;
    if row.try_get::<Option<i64>, _>("server_revision")? != Some(permit.server().revision) {
        return Err(Error::new(Code::Conflict, "the server was changed after this call was made; make the call again"));
    }
    let arguments = Arguments::parse(row.try_get::<String, _>("arguments")?).map_err(Error::internal)?;
    gateway.prepare(permit, &record.tool, arguments).await
}

async fn mark_running(gateway: &Arc<Gateway>, claim: &Claim) -> Result<()> {
    let mut tx = gateway.db.begin_for(&claim.tenant).await?;
    if store::lock(&mut tx, &claim.id).await?.as_ref() != Some(&claim.lease.token) {
        return Err(interrupted());
    }
    // Questions of an earlier try have nobody to hear their answers.
    actions::withdraw_all(&mut tx, &claim.id).await?;
    store::set_status(&mut tx, &claim.id, CallStatus::Running).await?.commit(gateway, tx).await
}
