//! A durable call that has waited, and the checks that it passes again before it is sent.

use std::sync::Arc;

use sqlx::Row;
use toolway_mcp::Arguments;

use super::{
    Record,
    errands::{ProbeCall, VetCall, Vetted},
};
use crate::{
    Code, Error, Gateway, Result,
    access::{Caller, Permit, StoredCaller, Use},
    db::{Columns, Db},
    tenants::{Snapshot, TenantId},
    vault::PayloadColumn,
};

pub(crate) struct StoredCall {
    pub(super) record: Record,
    pub(super) run_id: Option<String>,
    /// Whether an earlier attempt may have reached the server.
    pub(super) may_have_run: bool,
    pub(super) is_retry_safe: bool,
    pub(super) cancel_requested: bool,
    caller: StoredCaller,
    arguments: Arguments,
    has_approval: bool,
    server_revision: Option<i64>,
    server_target: Option<String>,
}

impl StoredCall {
    /// `None` if there is no such call, or it has ended.
    pub(crate) async fn read(db: &Db, tenant: &TenantId, id: &str) -> Result<Option<Self>> {
        let query = sqlx::query(
            "SELECT *, EXISTS (SELECT FROM actions WHERE call_id = $1 AND kind = 'approval') AS has_approval
             FROM calls WHERE id = $1 AND finished_at IS NULL",
        );
        let mut tx = db.begin_for(tenant).await?;
        let Some(row) = query.bind(id).fetch_optional(&mut *tx).await? else { return Ok(None) };
        let arguments = tx.payload_key().await?.raw(&row, PayloadColumn::CALL_ARGUMENTS.of(id))?;
        let shared_text = |column| row.try_get::<Option<&str>, _>(column).map(|text| text.map(Arc::from));
        Ok(Some(Self {
            record: Record {
                id: id.to_owned(),
                tenant: tenant.clone(),
                user: row.user()?.map(Arc::from),
                server: row.try_get("server")?,
                tool: row.try_get("tool")?,
                created_at: row.try_get("created_at")?,
                request_id: shared_text("request_id")?,
                key_id: shared_text("key_id")?,
                trace_id: row.try_get("trace_id")?,
            },
            run_id: row.try_get("run_id")?,
            may_have_run: row.try_get("dispatched")?,
            is_retry_safe: row.try_get("retry_safe")?,
            cancel_requested: row.try_get("cancel_requested")?,
            caller: row.json("caller")?,
            arguments: Arguments::of(arguments).map_err(Error::internal)?,
            has_approval: row.try_get("has_approval")?,
            server_revision: row.try_get("server_revision")?,
            server_target: row.try_get("server_target")?,
        }))
    }

    /// Whoever made the call, with the rights that they have now.
    pub(crate) async fn caller(&self, gateway: &Gateway) -> Result<Caller> {
        gateway.restore(&self.caller).await.map_err(|error| match error.code {
            Code::Unauthenticated => {
                error.with(|it| it.detail = "the key or token that made the call has expired or been revoked".into())
            }
            _ => error,
        })
    }

    /// The checks that need no session. An edit of the server fails them only if it bears on this call.
    pub(crate) async fn permit(&self, gateway: &Gateway) -> Result<Permit> {
        let Record { server, tool, .. } = &self.record;
        let permit = self.caller(gateway).await?.permit(server, Use::Tool(tool))?;
        let server = permit.server();
        if self.server_revision == Some(server.revision) {
            return Ok(permit);
        }
        let change = if self.server_target != Some(server.target(&permit.caller().tenant)) {
            "it points elsewhere"
        } else if server.needs_approval(tool) && !self.has_approval {
            "the tool needs approval"
        } else if self.may_have_run && !server.is_retry_safe(tool) {
            "the tool is not `retry_safe`"
        } else {
            return Ok(permit);
        };
        let detail = format!("the server was changed after this call was made, and now {change}; make the call again");
        Err(Error::new(Code::Conflict, detail))
    }

    /// Takes the call along the path, up to the send.
    pub(super) async fn vet(&self, gateway: &Arc<Gateway>) -> Result<Vetted> {
        Vetted::of(gateway, self.permit(gateway).await?, &self.record.tool, self.arguments.clone()).await
    }

    /// Whether it could be sent now.
    pub(crate) async fn check(&self, gateway: &Arc<Gateway>) -> Result<()> {
        let probe = ProbeCall(VetCall { tool: self.record.tool.clone(), arguments: self.arguments.clone() });
        gateway.on_session(self.permit(gateway).await?, probe).await.map(drop)
    }
}

/// Gives a target to the waiting calls that release 0.1.0 stored, so that they too outlast a harmless edit.
pub(crate) async fn fill_in_targets(db: &Db, tenant: &Snapshot) -> Result<()> {
    let (revisions, targets): (Vec<_>, Vec<_>) =
        tenant.servers.values().map(|server| (server.revision, server.target(tenant))).unzip();
    let update = sqlx::query(
        "UPDATE calls SET server_target = target FROM unnest($1::bigint[], $2::text[]) AS servers (revision, target)
         WHERE status = 'requires_action' AND server_target IS NULL AND server_revision = revision",
    );
    let mut tx = db.begin_for(&tenant.id).await?;
    update.bind(revisions).bind(targets).execute(&mut *tx).await?;
    tx.commit().await
}
