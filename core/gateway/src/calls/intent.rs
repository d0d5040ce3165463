//! A durable call, from its checks to the commit that lets it be sent.

use std::sync::Arc;

use toolway_mcp::{Arguments, RawJson};

use super::{Call, CallStatus, Record, execution::Execution, new_id, path::Ready, store};
use crate::{
    Error, Gateway, Result,
    access::{Caller, Use},
    actions,
    cluster::Lease,
    db::{self, Tx},
};

pub(crate) struct Intent {
    pub(super) record: Record,
    caller: Caller,
    arguments: Option<RawJson>,
    /// A run stores the calls that were refused too.
    ready: Result<Ready>,
    needs_approval: bool,
    pub(crate) run_id: Option<String>,
    pub(super) idempotency_key: Option<Arc<str>>,
    pub(super) wants_logs: bool,
    lease: Option<Lease>,
}

impl Intent {
    pub(super) fn new(caller: &Caller, record: Record, arguments: Option<RawJson>, ready: Result<Ready>) -> Self {
        let needs_approval = ready.as_ref().is_ok_and(Ready::needs_approval);
        let (run_id, idempotency_key, lease) = Default::default();
        Self {
            record,
            caller: caller.clone(),
            arguments,
            ready,
            needs_approval,
            run_id,
            idempotency_key,
            wants_logs: false,
            lease,
        }
    }

    /// Takes a model's call along the path, as far as it gets.
    pub(crate) async fn checked(
        gateway: &Arc<Gateway>,
        caller: &Caller,
        server: &str,
        tool: &str,
        arguments: Arguments,
    ) -> Self {
        let (record, text) = (Record::new(new_id(), caller, server, tool), arguments.as_json().clone());
        let ready = async { gateway.prepare(caller.permit(server, Use::Tool(tool))?, tool, arguments).await }.await;
        Self::new(caller, record, Some(text), ready)
    }

    /// A model's call that cannot even start.
    pub(crate) fn refused(caller: &Caller, server: &str, tool: &str, arguments: Option<RawJson>, error: Error) -> Self {
        Self::new(caller, Record::new(new_id(), caller, server, tool), arguments, Err(error))
    }

    pub(crate) fn require_approval(&mut self) {
        self.needs_approval = self.ready.is_ok();
    }

    fn status(&self) -> CallStatus {
        match &self.ready {
            Ok(_) if self.needs_approval => CallStatus::RequiresAction,
            Ok(_) => CallStatus::Running,
            Err(_) => CallStatus::Pending,
        }
    }

    /// The call as it is about to be stored.
    pub(crate) fn shown(&self) -> Call {
        Call { arguments: self.arguments.clone(), run_id: self.run_id.clone(), ..self.record.shown(self.status()) }
    }

    /// Writes the call's row. `false` means that another call has its idempotency key.
    pub(crate) async fn insert(&mut self, gateway: &Gateway, tx: &mut Tx) -> Result<bool> {
        self.lease = (self.status() == CallStatus::Running).then(|| gateway.leases.draft());
        let (record, ready) = (&self.record, self.ready.as_ref().ok());
        let insert = sqlx::query(
            "INSERT INTO calls (tenant_id, id, end_user, server, tool, status, created_at, caller, run_id, idempotency_key,
                                server_revision, retry_safe, arguments, dispatched, lease_token, lease_until)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14::text IS NOT NULL, $14, clock_timestamp() + $15)
             ON CONFLICT DO NOTHING",
        )
        .bind(&*record.tenant)
        .bind(&record.id)
        .bind(self.caller.user_column())
        .bind(&record.server)
        .bind(&record.tool)
        .bind(db::word(self.status()))
        .bind(record.created_at)
        .bind(db::json(&self.caller.stored()))
        .bind(&self.run_id)
        .bind(self.idempotency_key.as_deref())
        .bind(ready.map(|ready| ready.permit.server().revision))
        .bind(ready.is_some_and(Ready::is_retry_safe))
        .bind(self.arguments.as_ref().map(RawJson::as_str))
        .bind(self.lease.as_ref().map(|lease| &lease.token))
        .bind(self.lease.as_ref().map(Lease::duration));
        if insert.execute(&mut **tx).await?.rows_affected() == 0 {
            return Ok(false);
        }
        match &self.ready {
            Ok(ready) if self.needs_approval => {
                actions::open(tx, &record.id, None, ready.permit.server().settings.action_timeout()).await?;
            }
            Ok(_) => {}
            // Its run is the one that is writing, and needs no waking.
            Err(error) => drop(store::finish(tx, &record.id, &Err(error.clone())).await?),
        }
        Ok(true)
    }

    /// Sends the call, if it is one to send. Its row must have been committed.
    pub(crate) fn launch(self, gateway: &Arc<Gateway>) {
        if let (Ok(ready), Some(lease)) = (self.ready, self.lease) {
            lease.keep();
            Execution::durable(gateway, self.record, self.run_id, lease).spawn(ready, self.wants_logs);
        }
    }

    /// Writes the row of a call that is already in flight, and gives its lease.
    pub(super) async fn adopt(gateway: &Gateway, tx: &mut Tx, record: &Record, ready: &Ready) -> Result<Lease> {
        let lease = gateway.leases.draft();
        let insert = sqlx::query(
            "INSERT INTO calls (tenant_id, id, end_user, server, tool, status, created_at, caller, arguments, dispatched,
                                lease_token, lease_until)
             VALUES ($1, $2, $3, $4, $5, 'running', $6, $7, $8, true, $9, now() + $10)",
        );
        let caller = ready.permit.caller();
        let insert = insert.bind(&*record.tenant).bind(&record.id).bind(caller.user_column()).bind(&record.server);
        let insert = insert.bind(&record.tool).bind(record.created_at).bind(db::json(&caller.stored()));
        let insert = insert.bind(ready.arguments.as_json().as_str()).bind(&lease.token).bind(lease.duration());
        insert.execute(&mut **tx).await?;
        Ok(lease)
    }
}

impl Record {
    pub(super) fn shown(&self, status: CallStatus) -> Call {
        Call {
            id: self.id.clone(),
            server: self.server.clone(),
            tool: self.tool.clone(),
            user: self.user.as_deref().map(str::to_owned),
            run_id: None,
            status,
            arguments: None,
            result: None,
            error: None,
            actions: Vec::new(),
            created_at: self.created_at,
            finished_at: None,
            session_reset: false,
        }
    }
}
