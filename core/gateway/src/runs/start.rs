//! Starting a run. It goes on whether or not its caller stays.

use std::{sync::Arc, time::Duration};

use toolway_mcp::RawJson;

use super::{
    Run, RunRequest, RunStatus, conversation,
    executor::Executor,
    follower::Follower,
    journal::{Journal, Summary},
    recovery::take_up,
    writer::Writer,
};
use crate::{
    Code, Error, Frames, Gateway, Result,
    access::{Caller, Scope},
    cluster::{Claim, Lease, Wake},
    db, idempotency, names,
};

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
        let (new_id, is_background) = (names::new_id("run"), request.background);
        let id = self.start_run(caller, &new_id, request, idempotency_key).await?;
        if is_background {
            return self.get_run(caller, &id).await;
        }
        let is_settled = |status: RunStatus| !status.is_under_way();
        let run =
            self.await_run(caller, &id, if id == new_id { Duration::MAX } else { Duration::ZERO }, is_settled).await?;
        if id != new_id && !is_settled(run.status) {
            return Err(Error::new(
                Code::InProgress,
                format!("the run {id} has this idempotency key, and is still going"),
            ));
        }
        Ok(run)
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
        let new_id = names::new_id("run");
        let mut follower = Follower::new(self, caller, &new_id, 0);
        follower.is_behind = false;
        let id = self.start_run(caller, &new_id, request, idempotency_key).await?;
        let frames = if id == new_id {
            self.while_admitted(caller, follower.frames())
        } else {
            self.run_events(caller, &id, 0).await?
        };
        Ok((id, frames))
    }

    /// Gives `id`, or the id of the run that already has the key.
    async fn start_run(
        self: &Arc<Self>,
        caller: &Caller,
        id: &str,
        mut request: RunRequest,
        key: Option<&str>,
    ) -> Result<String> {
        caller.require(Scope::Run)?;
        let key = key.map(|key| names::label("Idempotency-Key", key)).transpose()?;
        let (gateway, caller, id) = (self.clone(), caller.clone(), id.to_owned());
        let start = async move {
            loop {
                let mut tx = gateway.db.begin(&caller).await?;
                let conversation = conversation::inherit(&mut tx, &caller, &mut request).await?;
                let text = RawJson::of(&request);
                if let Some(key) = &key
                    && let Some(holder) = idempotency::holder(&mut tx, idempotency::RUNS, &caller, key).await?
                {
                    let stored =
                        sqlx::query_scalar::<_, String>("SELECT request FROM runs WHERE id = $1").bind(&holder);
                    let stored = RawJson::parse(stored.fetch_one(&mut *tx).await?).map_err(Error::internal)?;
                    return if idempotency::is_same(&stored, &text) {
                        Ok(holder)
                    } else {
                        Err(idempotency::mismatch())
                    };
                }
                request.check(&caller)?;
                gateway.admit_run(&mut tx, &caller).await?;
                gateway.leases.ensure_room(&caller.tenant.id)?;
                let lease = (gateway.takes_work() && !gateway.is_handing_over())
                    .then(|| gateway.leases.draft(&caller.tenant.id));
                let insert = sqlx::query(
                    "INSERT INTO runs (tenant_id, id, end_user, caller, mark, conversation, idempotency_key, request,
                                       status, summary, lease_token, lease_until, previous_run, model)
                     VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $13, $9, $10, clock_timestamp() + $11, $12, $14)
                     ON CONFLICT DO NOTHING",
                );
                let insert = insert.bind(&*caller.tenant.id).bind(&id).bind(caller.user_column());
                let insert = insert
                    .bind(db::json(&caller.stored()))
                    .bind(caller.mark())
                    .bind(conversation.unwrap_or_else(|| names::new_id("conv")));
                let insert = insert.bind(key.as_deref()).bind(text.as_str()).bind(db::json(&Summary::default()));
                let status = if lease.is_some() { RunStatus::Running } else { RunStatus::Queued };
                let insert = insert.bind(lease.as_ref().map(|it| &it.token)).bind(lease.as_ref().map(Lease::duration));
                let insert = insert.bind(&request.previous_run).bind(db::word(status)).bind(&request.model);
                if insert.execute(&mut *tx).await?.rows_affected() == 0 {
                    // Another request with this key got in first.
                    continue;
                }
                tx.commit().await.map_err(|_| unconfirmed(&id, key.is_some()))?;
                let Some(lease) = lease else {
                    gateway.wake(Wake::Work);
                    return Ok(id);
                };
                lease.keep();
                let claim = Claim { tenant: caller.tenant.id.clone(), id: id.clone(), attempts: 0, lease };
                if request.previous_run.is_some() {
                    gateway.tasks.spawn(take_up(gateway.clone(), claim));
                } else {
                    let writer = Writer::new(gateway.clone(), claim, Journal::new(request.messages()), Duration::ZERO);
                    gateway.tasks.spawn(Executor::new(writer, request, caller.stored(), None).run());
                }
                return Ok(id);
            }
        };
        self.tasks.spawn(start).await.map_err(Error::internal)?
    }
}

/// If the commit was made, some node finds the run's row and takes it up. Only a key makes a second try safe.
fn unconfirmed(id: &str, has_key: bool) -> Error {
    let detail = format!("the database did not confirm that the run is stored; GET /v1/runs/{id} tells whether it is");
    Error::new(Code::Unavailable, detail).with(|failure| failure.retryable = has_key)
}
