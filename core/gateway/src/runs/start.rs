//! Starts a run, which then goes on whether or not its caller stays connected.
//!
//! A run that has been committed is never answered with a refusal, and a run that is refused is never stored.

use std::{sync::Arc, time::Duration};

use toolway_mcp::RawJson;

use super::{
    Run, RunEvents, RunRequest, RunStatus, Runs, conversation,
    executor::Executor,
    follower::Follower,
    journal::Journal,
    store::{self, NewRow},
    writer::Writer,
};
use crate::{
    access::Caller,
    base::{Code, ConversationId, Error, Result, RunId, check_label},
    cluster::{Claim, Lease, Wake},
    limits::Quota,
    settings::Scope,
    store::{Tx, idempotency},
};

enum Started {
    /// The run, as it was committed.
    New(Box<Run>),
    /// Nothing was started, because this run already holds the idempotency key.
    Existing(RunId),
}

impl Runs {
    /// Starts a run. Returns it at once if it is a `background` run, and otherwise once it has ended or needs an
    /// action. For 24 hours, the same `idempotency_key` from the same user returns the same run.
    ///
    /// # Errors
    /// The run could not be started. A run that fails later is returned, with its `error`.
    pub async fn create(
        self: &Arc<Self>,
        caller: &Caller,
        request: RunRequest,
        idempotency_key: Option<&str>,
    ) -> Result<Run> {
        let is_background = request.background;
        let is_at_rest = |status: RunStatus| !status.is_under_way();
        match self.start(caller, RunId::generate(), request, idempotency_key).await? {
            Started::New(run) if is_background => Ok(*run),
            Started::New(run) => match self.wait_for(caller, &run.id, Duration::MAX, is_at_rest).await {
                // This node is stopping and cannot read the run, which goes on elsewhere.
                Err(error) if error.retryable => Ok(*run),
                awaited => awaited,
            },
            Started::Existing(id) => {
                let run = self.get(caller, &id).await?;
                if is_background || is_at_rest(run.status) {
                    return Ok(run);
                }
                Err(Error::new(Code::InProgress, format!("the run {id} has this idempotency key, and is still going")))
            }
        }
    }

    /// Starts a run, and returns its id and its events.
    ///
    /// # Errors
    /// The run could not be started.
    pub async fn stream(
        self: &Arc<Self>,
        caller: &Caller,
        request: RunRequest,
        idempotency_key: Option<&str>,
    ) -> Result<(RunId, RunEvents)> {
        // The follower subscribes first, so that it misses no live event.
        let id = RunId::generate();
        let follower = Follower::of_new_run(self, caller, &id);
        match self.start(caller, id, request, idempotency_key).await? {
            Started::New(run) => Ok((run.id, follower.into_stream())),
            Started::Existing(id) => self.events(caller, &id, 0).await.map(|events| (id, events)),
        }
    }

    /// Works in a task. A caller that left between the commit and the launch would otherwise leave the run idle.
    async fn start(
        self: &Arc<Self>,
        caller: &Caller,
        id: RunId,
        request: RunRequest,
        key: Option<&str>,
    ) -> Result<Started> {
        caller.require(Scope::Run)?;
        let key = key.map(|key| check_label("Idempotency-Key", key)).transpose()?;

        let runs = self.clone();
        let caller = caller.clone();
        let start = async move { runs.commit_and_launch(&caller, &id, request, key.as_deref()).await };
        self.lifecycle.tasks.spawn(start).await.map_err(Error::internal)?
    }

    async fn commit_and_launch(
        self: &Arc<Self>,
        caller: &Caller,
        id: &RunId,
        mut request: RunRequest,
        idempotency_key: Option<&str>,
    ) -> Result<Started> {
        loop {
            let mut tx = self.db.begin(caller).await?;
            let conversation = conversation::inherit(&mut tx, caller, &mut request).await?;
            if let Some(key) = idempotency_key
                && let Some(holder) = store::key_holder(&mut tx, caller.user_column(), key).await?
            {
                ensure_same_request(&mut tx, &holder, &request).await?;
                return Ok(Started::Existing(holder));
            }

            request.validate(caller)?;
            self.limiter.ensure_tokens(&mut tx, caller).await?;
            self.limiter.ensure_quota(&mut tx, caller, Quota::Runs, store::COUNT_UNDER_WAY).await?;
            self.cluster.leases.ensure_room(&caller.tenant.id, caller.user_column())?;

            let executes_here = self.cluster.takes_work() && !self.cluster.is_handing_over();
            let lease = executes_here.then(|| self.cluster.leases.draft(&caller.tenant.id, caller.user_column()));
            let conversation = conversation.unwrap_or_else(ConversationId::generate);
            let row = NewRow { id, conversation, caller, request: &request, idempotency_key, lease: lease.as_ref() };
            let Some(run) = store::insert(&mut tx, row).await? else {
                // Another request with this key has committed first. The next pass finds its run.
                continue;
            };
            tx.commit().await.map_err(|_| unconfirmed(id, idempotency_key))?;

            match lease {
                Some(lease) => self.launch(caller, id, request, lease),
                None => self.cluster.wake(Wake::Work),
            }
            return Ok(Started::New(Box::new(run)));
        }
    }

    fn launch(self: &Arc<Self>, caller: &Caller, id: &RunId, request: RunRequest, lease: Lease) {
        lease.start_renewing();
        let claim = Claim {
            tenant: caller.tenant.id.clone(),
            user: caller.user_column().to_owned(),
            id: id.clone(),
            attempts: 0,
            lease_had_expired: false,
            lease,
        };

        if request.previous_run.is_some() {
            // The earlier runs' transcript has to be read from Postgres, just as after a claim.
            self.lifecycle.tasks.spawn(self.clone().take_over(claim));
        } else {
            let journal = Journal::new(request.messages(), Vec::new());
            let user = caller.user.as_deref().map(str::to_owned);
            let writer = Writer::new(self.clone(), claim, user, journal, Duration::ZERO);
            self.lifecycle.tasks.spawn(Executor::new(writer, request, caller.stored(), None).run());
        }
    }
}

async fn ensure_same_request(tx: &mut Tx, holder: &RunId, request: &RunRequest) -> Result<()> {
    let stored = store::stored_request(tx, holder).await?;
    if idempotency::is_same(&stored, &RawJson::of(request)) { Ok(()) } else { Err(idempotency::mismatch()) }
}

/// If the commit did happen, some worker finds the run and executes it. Only an idempotency key makes a retry safe.
fn unconfirmed(id: &RunId, idempotency_key: Option<&str>) -> Error {
    let detail =
        format!("the database did not confirm that the run is stored, so it may still run; GET /v1/runs/{id} tells");
    Error::new(Code::OutcomeUnknown, detail).with_retryable(idempotency_key.is_some())
}
