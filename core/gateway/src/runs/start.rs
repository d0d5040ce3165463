//! Starting a run. It goes on whether or not its caller stays.
//!
//! A run that is committed is never answered with a refusal, and a run that is refused is never stored.

use std::{sync::Arc, time::Duration};

use chrono::Utc;
use toolway_mcp::RawJson;

use super::{
    Run, RunRequest, RunStatus, conversation,
    executor::Executor,
    follower::Follower,
    journal::{Journal, Summary},
    recovery::take_up,
    store,
    writer::Writer,
};
use crate::{
    Code, Error, Frames, Gateway, Result,
    access::{Caller, Scope},
    cluster::{Claim, Lease, Wake},
    db::{self, Tx},
    idempotency, names,
    vault::PayloadColumn,
};

enum Started {
    /// The run, as it was committed.
    New(Box<Run>),
    /// The id of the run that already has the idempotency key.
    Earlier(String),
}

impl Gateway {
    /// Starts a run. Gives it at once if it is a `background` one, or else once it has ended or needs an action.
    /// For 24 hours the same `idempotency_key` from the same user gives the same run.
    ///
    /// # Errors
    /// The run could not be started. One that fails later is a run with an `error`.
    pub async fn create_run(
        self: &Arc<Self>,
        caller: &Caller,
        request: RunRequest,
        idempotency_key: Option<&str>,
    ) -> Result<Run> {
        let is_background = request.background;
        let is_settled = |status: RunStatus| !status.is_under_way();
        match self.start_run(caller, names::new_id("run"), request, idempotency_key).await? {
            Started::New(run) if is_background => Ok(*run),
            Started::New(run) => match self.await_run(caller, &run.id, Duration::MAX, is_settled).await {
                // This node is stopping and cannot read the run, which goes on elsewhere.
                Err(error) if error.retryable => Ok(*run),
                awaited => awaited,
            },
            Started::Earlier(id) => {
                let run = self.get_run(caller, &id).await?;
                if is_background || is_settled(run.status) {
                    return Ok(run);
                }
                Err(Error::new(Code::InProgress, format!("the run {id} has this idempotency key, and is still going")))
            }
        }
    }

    /// Starts a run, and gives its id and its [`RunEvent`](super::RunEvent)s.
    ///
    /// # Errors
    /// The run could not be started.
    pub async fn stream_run(
        self: &Arc<Self>,
        caller: &Caller,
        request: RunRequest,
        idempotency_key: Option<&str>,
    ) -> Result<(String, Frames)> {
        let id = names::new_id("run");
        let mut follower = Follower::new(self, caller, &id, 0);
        follower.is_behind = false;
        match self.start_run(caller, id, request, idempotency_key).await? {
            Started::New(run) => Ok((run.id, self.while_admitted(caller, follower.frames()))),
            Started::Earlier(id) => self.run_events(caller, &id, 0).await.map(|frames| (id, frames)),
        }
    }

    /// It works in a task, since a caller that left between the commit and the launch would leave the run idle.
    async fn start_run(
        self: &Arc<Self>,
        caller: &Caller,
        id: String,
        request: RunRequest,
        key: Option<&str>,
    ) -> Result<Started> {
        caller.require(Scope::Run)?;
        let key = key.map(|key| names::label("Idempotency-Key", key)).transpose()?;
        let (gateway, caller) = (self.clone(), caller.clone());
        let start = async move { gateway.commit_run(&caller, &id, request, key.as_deref()).await };
        self.tasks.spawn(start).await.map_err(Error::internal)?
    }

    async fn commit_run(
        self: &Arc<Self>,
        caller: &Caller,
        id: &str,
        mut request: RunRequest,
        key: Option<&str>,
    ) -> Result<Started> {
        loop {
            let mut tx = self.db.begin(caller).await?;
            let conversation = conversation::inherit(&mut tx, caller, &mut request).await?;
            if let Some(key) = key
                && let Some(holder) = idempotency::holder(&mut tx, idempotency::RUNS, caller, key).await?
            {
                return ensure_same_request(&mut tx, &holder, &request).await.map(|()| Started::Earlier(holder));
            }
            request.check(caller)?;
            self.admit_run(&mut tx, caller).await?;
            self.leases.ensure_room(&caller.tenant.id)?;
            let lease = (self.takes_work() && !self.is_handing_over()).then(|| self.leases.draft(&caller.tenant.id));
            let run = Run {
                id: id.to_owned(),
                conversation: conversation.unwrap_or_else(|| names::new_id("conv")),
                status: if lease.is_some() { RunStatus::Running } else { RunStatus::Queued },
                stop_reason: None,
                output_text: String::new(),
                rounds: 0,
                tool_calls: Vec::new(),
                actions: Vec::new(),
                server_errors: Vec::new(),
                tool_errors: Vec::new(),
                unmatched_patterns: Vec::new(),
                usage: Default::default(),
                error: None,
                request: Some(request.clone()),
                user: caller.user.as_deref().map(str::to_owned),
                created_at: Utc::now(),
                finished_at: None,
            };
            let Some(run) = insert(&mut tx, caller, run, &request, key, lease.as_ref()).await? else {
                // Another request with this key got in first.
                continue;
            };
            tx.commit().await.map_err(|_| unconfirmed(id, key.is_some()))?;
            match lease {
                Some(lease) => self.launch(caller, id, request, lease),
                None => self.wake(Wake::Work),
            }
            return Ok(Started::New(Box::new(run)));
        }
    }

    fn launch(self: &Arc<Self>, caller: &Caller, id: &str, request: RunRequest, lease: Lease) {
        lease.keep();
        let claim = Claim { tenant: caller.tenant.id.clone(), id: id.to_owned(), attempts: 0, lease };
        if request.previous_run.is_some() {
            self.tasks.spawn(take_up(self.clone(), claim));
        } else {
            let writer = Writer::new(self.clone(), claim, Journal::new(request.messages(), Vec::new()), Duration::ZERO);
            self.tasks.spawn(Executor::new(writer, request, caller.stored(), None).run());
        }
    }
}

async fn ensure_same_request(tx: &mut Tx, holder: &str, request: &RunRequest) -> Result<()> {
    let row = sqlx::query("SELECT id, request FROM runs WHERE id = $1").bind(holder).fetch_one(&mut **tx).await?;
    let stored: RawJson = store::request(&tx.payload_key().await?, &row)?;
    if idempotency::is_same(&stored, &RawJson::of(request)) { Ok(()) } else { Err(idempotency::mismatch()) }
}

/// Gives the run with the time that the database has given it, or `None` if another run has the idempotency key.
async fn insert(
    tx: &mut Tx,
    caller: &Caller,
    run: Run,
    request: &RunRequest,
    idempotency_key: Option<&str>,
    lease: Option<&Lease>,
) -> Result<Option<Run>> {
    let key = &caller.tenant.payload_key;
    let insert = sqlx::query_scalar(
        "INSERT INTO runs (tenant_id, id, end_user, caller, mark, conversation, idempotency_key, request, summary,
                           status, lease_token, lease_until, previous_run, model)
         VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, clock_timestamp() + $12, $13, $14)
         ON CONFLICT DO NOTHING RETURNING created_at",
    )
    .bind(&*caller.tenant.id)
    .bind(&run.id)
    .bind(caller.user_column())
    .bind(db::json(&caller.stored()))
    .bind(caller.mark())
    .bind(&run.conversation)
    .bind(idempotency_key)
    .bind(key.seal_json(PayloadColumn::RUN_REQUEST.of(&run.id), request))
    .bind(key.seal_json(PayloadColumn::RUN_SUMMARY.of(&run.id), &Summary::default()))
    .bind(db::word(run.status))
    .bind(lease.map(|lease| &lease.token))
    .bind(lease.map(Lease::duration))
    .bind(&request.previous_run)
    .bind(&request.model);
    let created_at = insert.fetch_optional(&mut **tx).await?;
    Ok(created_at.map(|created_at| Run { created_at, ..run }))
}

/// This is no refusal: if the commit was made, some node finds the run and takes it up. Only an idempotency key makes a
/// second try safe.
fn unconfirmed(id: &str, has_key: bool) -> Error {
    let detail =
        format!("the database did not confirm that the run is stored, so it may still run; GET /v1/runs/{id} tells");
    Error::new(Code::OutcomeUnknown, detail).with(|failure| failure.retryable = has_key)
}
