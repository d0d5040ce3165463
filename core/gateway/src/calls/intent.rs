//! A durable call, from its checks to the commit that lets it be sent.

use std::sync::Arc;

use toolway_mcp::{Arguments, RawJson};

use super::{
    Answer, Call, CallStatus, Record, cancelled, errands::Vetted, execution::Execution, new_id, path::Ready, store,
};
use crate::{
    Code, Gateway, Result,
    access::{Caller, Permit, Use},
    actions::Opening,
    cluster::{Lease, Wake},
    db::{self, Tx},
    servers::LiveServer,
    vault::PayloadColumn,
};

/// What is to become of a call once it is stored.
pub(super) enum Plan {
    Send(Ready),
    /// It has to wait for a login, a slow server or its turn, or its session is on this other worker.
    Queue(Permit, Option<String>),
    /// A run stores the calls that were refused, and those that it answers itself.
    Settled(Result<RawJson>),
}

pub(crate) struct Intent {
    record: Record,
    caller: Caller,
    arguments: Option<RawJson>,
    plan: Plan,
    needs_approval: bool,
    pub(crate) run_id: Option<String>,
    pub(super) idempotency_key: Option<String>,
    pub(super) wants_logs: bool,
    lease: Option<Lease>,
}

impl Plan {
    fn server(&self) -> Option<&LiveServer> {
        match self {
            Self::Send(Ready { permit, .. }) | Self::Queue(permit, _) => Some(permit.server()),
            Self::Settled(_) => None,
        }
    }
}

impl Intent {
    pub(super) fn new(caller: &Caller, record: Record, arguments: Option<RawJson>, plan: Plan) -> Self {
        let needs_approval = plan.server().is_some_and(|server| server.needs_approval(&record.tool));
        let (run_id, idempotency_key, wants_logs, lease) = Default::default();
        Self {
            record,
            caller: caller.clone(),
            arguments,
            plan,
            needs_approval,
            run_id,
            idempotency_key,
            wants_logs,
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
        let plan = match caller.permit(server, Use::Tool(tool)) {
            Ok(permit) => match Vetted::of(gateway, permit.clone(), tool, arguments).await {
                Ok(Vetted::Here(ready)) => Plan::Send(ready),
                Ok(Vetted::There(worker)) => Plan::Queue(permit, worker),
                Err(error) if error.need.is_some() || matches!(error.code, Code::RateLimited | Code::Unavailable) => {
                    Plan::Queue(permit, None)
                }
                Err(error) => Plan::Settled(Err(error)),
            },
            Err(error) => Plan::Settled(Err(error)),
        };
        Self::new(caller, record, Some(text), plan)
    }

    /// A model's call that goes to no server.
    pub(crate) fn settled(
        caller: &Caller,
        server: &str,
        tool: &str,
        arguments: Option<RawJson>,
        outcome: Result<RawJson>,
    ) -> Self {
        Self::new(caller, Record::new(new_id(), caller, server, tool), arguments, Plan::Settled(outcome))
    }

    pub(crate) fn require_approval(&mut self) {
        self.needs_approval = self.plan.server().is_some();
    }

    pub(crate) fn cancel(&mut self) {
        (self.plan, self.needs_approval) = (Plan::Settled(Err(cancelled(false))), false);
    }

    pub(super) fn status(&self) -> CallStatus {
        match self.plan {
            _ if self.needs_approval => CallStatus::RequiresAction,
            Plan::Send(_) => CallStatus::Running,
            _ => CallStatus::Pending,
        }
    }

    /// The call as it is about to be stored.
    pub(crate) fn shown(&self) -> Call {
        Call { arguments: self.arguments.clone(), run_id: self.run_id.clone(), ..self.record.shown(self.status()) }
    }

    /// Writes the call's row. `false` means that another call has its idempotency key.
    pub(crate) async fn insert(&mut self, gateway: &Gateway, tx: &mut Tx) -> Result<bool> {
        self.lease = (self.status() == CallStatus::Running).then(|| gateway.leases.draft(&self.record.tenant));
        if !self.insert_row(gateway, tx, self.status()).await? {
            return Ok(false);
        }
        let id = &self.record.id;
        if let Some(server) = self.plan.server().filter(|_| self.needs_approval) {
            Opening::approval(server.settings.action_timeout()).insert(tx, id, &server.name).await?;
        }
        if let Plan::Settled(outcome) = &self.plan {
            let answer = |result| Answer::new(id.clone(), result, false);
            // Its run is the one that is writing, and needs no telling.
            drop(store::finish(tx, id, &outcome.clone().map(answer)).await?);
        }
        Ok(true)
    }

    async fn insert_row(&self, gateway: &Gateway, tx: &mut Tx, status: CallStatus) -> Result<bool> {
        let worker = match &self.plan {
            Plan::Queue(_, Some(worker)) => Some(&**worker),
            _ => Some(&*gateway.roster.id).filter(|_| self.lease.is_none() && !gateway.keeps_to_itself()),
        };
        let (record, server) = (&self.record, self.plan.server());
        let tenant = &self.caller.tenant;
        let seal = |arguments: &RawJson| {
            tenant.payload_key.seal(PayloadColumn::CALL_ARGUMENTS.of(&record.id), arguments.as_bytes())
        };
        let insert = sqlx::query(
            "INSERT INTO calls (tenant_id, id, end_user, server, tool, status, created_at, caller, run_id,
                                idempotency_key, server_revision, retry_safe, arguments, dispatched, lease_token,
                                lease_until, worker, server_target, request_id, key_id, trace_id)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $6 = 'running', $14,
                     clock_timestamp() + $15, $16, $17, $18, $19, $20)
             ON CONFLICT DO NOTHING",
        )
        .bind(&*record.tenant)
        .bind(&record.id)
        .bind(self.caller.user_column())
        .bind(&record.server)
        .bind(&record.tool)
        .bind(db::word(status))
        .bind(record.created_at)
        .bind(db::json(&self.caller.stored()))
        .bind(&self.run_id)
        .bind(self.idempotency_key.as_deref())
        .bind(server.map(|server| server.revision))
        .bind(server.is_some_and(|server| server.is_retry_safe(&record.tool)))
        .bind(self.arguments.as_ref().map(seal))
        .bind(self.lease.as_ref().map(|lease| &lease.token))
        .bind(self.lease.as_ref().map(Lease::duration))
        .bind(worker)
        .bind(server.map(|server| server.target(tenant)))
        .bind(record.request_id.as_deref())
        .bind(record.key_id.as_deref())
        .bind(&record.trace_id);
        Ok(insert.execute(&mut **tx).await?.rows_affected() == 1)
    }

    /// Sends the call, if it is one to send. Its row must have been committed.
    pub(crate) fn launch(self, gateway: &Arc<Gateway>) {
        match (self.plan, self.lease) {
            (Plan::Send(ready), Some(lease)) => {
                lease.keep();
                Execution::durable(gateway, self.record, self.run_id, lease).spawn(ready, self.wants_logs);
            }
            (Plan::Queue(..), _) => gateway.wake(Wake::Work),
            _ => {}
        }
    }

    /// Writes the row of a call that is already in flight, and gives its lease.
    pub(super) async fn adopt(gateway: &Gateway, tx: &mut Tx, record: &Record, ready: &Ready) -> Result<Option<Lease>> {
        let (permit, arguments) = (&ready.permit, ready.arguments.as_json().clone());
        let mut intent = Self::new(permit.caller(), record.clone(), Some(arguments), Plan::Queue(permit.clone(), None));
        intent.lease = Some(gateway.leases.draft(&record.tenant));
        intent.insert_row(gateway, tx, CallStatus::Running).await?;
        Ok(intent.lease)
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
            request_id: self.request_id.as_deref().map(str::to_owned),
            key_id: self.key_id.as_deref().map(str::to_owned),
            trace_id: self.trace_id.clone(),
            created_at: self.created_at,
            finished_at: None,
            session_reset: false,
        }
    }
}
