//! Starts a run, which then goes on whether or not its caller stays connected.
//!
//! A run that has been committed is never answered with a refusal, and a run that is refused is never stored.

use std::{sync::Arc, time::Duration};

use toolway_mcp::RawJson;

use super::{
    Run, RunEvents, RunRequest, RunStatus, Runs, conversation,
    follower::Follower,
    journal::Journal,
    loading::{self, LoadedRun},
    store::{self, NewRow},
    takeover,
    writer::Writer,
};
use crate::{
    access::Caller,
    actions::LISTED_BYTES,
    base::{Code, ConversationId, Error, Result, RunId, check_label},
    cluster::{Claim, Lease, Wake},
    limits::{COPIES, Quota, Room, parsed_size},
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
            Started::New(mut run) => {
                // Nothing counts this copy, so a long request is not kept during the wait.
                run.request.take_if(|request| RawJson::of(request).as_bytes().len() > LISTED_BYTES as usize);
                match self.wait_for(caller, &run.id, Duration::MAX, is_at_rest).await {
                    // This node is stopping and cannot read the run, which goes on elsewhere.
                    Err(error) if error.retryable => Ok(*run),
                    awaited => awaited,
                }
            }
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
        let start = async move {
            let mut room = Room::new(&caller.memory());
            let started = runs.commit_and_launch(&caller, &id, request, key.as_deref(), &mut room).await;
            started.map_err(|error| runs.limiter.refusal_by(&room).unwrap_or(error))
        };
        self.lifecycle.tasks.spawn(start).await.map_err(Error::internal)?
    }

    async fn commit_and_launch(
        self: &Arc<Self>,
        caller: &Caller,
        id: &RunId,
        mut request: RunRequest,
        idempotency_key: Option<&str>,
        room: &mut Room,
    ) -> Result<Started> {
        loop {
            room.keep_nothing();
            room.keep(parsed_size(&RawJson::of(&request)))?;
            let mut tx = self.db.begin(caller).await?;
            let inherited = conversation::inherit(&mut tx, caller, &mut request, room).await?;
            if let Some(key) = idempotency_key
                && let Some(holder) = store::key_holder(&mut tx, caller.user_column(), key).await?
            {
                ensure_same_request(&mut tx, caller, &holder, &request, room).await?;
                return Ok(Started::Existing(holder));
            }

            request.validate(caller)?;
            self.limiter.ensure_tokens(&mut tx, caller).await?;
            self.limiter.ensure_quota(&mut tx, caller, Quota::Runs, store::COUNT_UNDER_WAY).await?;
            self.limiter.ensure_room_for_lease(&caller.tenant.id, caller.user_column())?;

            let executes_here = self.cluster.takes_work() && !self.cluster.is_handing_over();
            let request_json = without_instructions(&mut request);
            reserve(&mut tx, &request, &request_json, executes_here, room).await?;

            let lease = executes_here.then(|| self.cluster.leases.draft(&caller.tenant.id, caller.user_column()));
            let row = NewRow {
                id,
                conversation: inherited.as_ref().map_or_else(ConversationId::generate, |it| it.conversation.clone()),
                caller,
                request: &request,
                request_json: &request_json,
                instructions_run: inherited.as_ref().and_then(|it| it.instructions_run.as_ref()),
                idempotency_key,
                lease: lease.as_ref(),
            };
            let Some(run) = store::insert(&mut tx, row).await? else {
                // Another request with this key has committed first. The next pass finds its run.
                continue;
            };
            tx.commit().await.map_err(|_| unconfirmed(id, idempotency_key))?;

            match lease {
                Some(lease) => {
                    self.launch(caller, id, request, lease, std::mem::replace(room, Room::new(&caller.memory())))
                }
                None => self.cluster.wake(Wake::Work),
            }
            return Ok(Started::New(Box::new(run)));
        }
    }

    fn launch(self: &Arc<Self>, caller: &Caller, id: &RunId, request: RunRequest, lease: Lease, mut room: Room) {
        lease.start_renewing();
        let claim = Claim {
            tenant: caller.tenant.id.clone(),
            user: caller.user_column().to_owned(),
            id: id.clone(),
            attempts: 0,
            lease_had_expired: false,
            lease,
        };

        let unstarted = if request.previous_run.is_some() {
            // It is read from Postgres with the earlier runs, just as after a claim, into the room that it has now.
            room.keep_nothing();
            None
        } else {
            Some(LoadedRun { journal: Journal::new(request.messages(), Vec::new()), request, previous: None })
        };
        let writer = Writer::new(self.clone(), claim, caller.user.as_deref().map(str::to_owned), room);
        self.lifecycle.tasks.spawn(takeover::execute(writer, caller.stored(), unstarted));
    }
}

fn without_instructions(request: &mut RunRequest) -> RawJson {
    let instructions = request.instructions.take();
    let json = RawJson::of(request);
    request.instructions = instructions;
    json
}

/// Reserves the memory for storing a new run, and for its conversation too if this node is going to execute it.
async fn reserve(
    tx: &mut Tx,
    request: &RunRequest,
    json: &RawJson,
    executes_here: bool,
    room: &mut Room,
) -> Result<()> {
    let of_request = parsed_size(json) + COPIES * request.instructions.as_ref().map_or(0, String::len);
    room.keep_nothing();
    if !executes_here {
        return room.keep(of_request);
    }
    let earlier_bytes = match &request.previous_run {
        Some(previous) => store::chain_bytes(tx, previous).await?,
        None => 0,
    };
    loading::keep(room, of_request + COPIES * earlier_bytes)
}

async fn ensure_same_request(
    tx: &mut Tx,
    caller: &Caller,
    holder: &RunId,
    request: &RunRequest,
    room: &mut Room,
) -> Result<()> {
    // One customer's run is never replayed for another.
    if store::attributes_digest(tx, holder).await? != caller.attributes_digest() {
        return Err(idempotency::mismatch());
    }

    let stored = store::request(tx, holder, room).await?;
    let json = match stored.instructions_run {
        Some(_) => RawJson::of(&stored.with_instructions(tx).await?),
        None => stored.json,
    };
    if idempotency::is_same(&json, &RawJson::of(request)) { Ok(()) } else { Err(idempotency::mismatch()) }
}

/// If the commit did happen, some worker finds the run and executes it. Only an idempotency key makes a retry safe.
fn unconfirmed(id: &RunId, idempotency_key: Option<&str>) -> Error {
    let detail =
        format!("the database did not confirm that the run is stored, so it may still run; GET /v1/runs/{id} tells");
    Error::new(Code::OutcomeUnknown, detail).with_retryable(idempotency_key.is_some())
}
