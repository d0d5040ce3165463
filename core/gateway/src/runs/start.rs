//! Starts a run, which then goes on whether or not its caller stays connected.
//!
//! A run that has been committed is never answered with a refusal, and a run that is refused is never stored.

use std::sync::Arc;

use toolway_mcp::RawJson;

use super::{
    Run, RunEvents, RunRequest, RunStatus, Runs, check_schemas,
    conversation::{self, Inherited},
    follower::Follower,
    journal::Journal,
    loading::{self, LoadedRun},
    repeat::{self, RequestKey},
    resent,
    store::{self, NewRow},
    takeover,
    transcript::History,
    writer::Writer,
};
use crate::{
    access::Caller,
    actions::LISTED_BYTES,
    base::{Code, ConversationId, Error, Result, RunId, check_label},
    cluster::{Claim, Lease, Wake},
    limits::{COPIES, Quota, Room, parsed_size},
    settings::Scope,
    store::Tx,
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
        let is_at_rest = |status: RunStatus| !status.is_under_way();
        let asks_for_background = request.background;
        // An agent can ask for it too.
        let is_background = |run: &Run| asks_for_background || run.request.as_ref().is_some_and(|it| it.background);

        // The watcher subscribes first, so that it cannot miss the run's end.
        let id = RunId::generate();
        let watcher = self.feed.watch(&id, caller.memory());
        match self.start(caller, id, request, idempotency_key).await? {
            Started::New(run) if is_background(&run) => Ok(*run),
            Started::New(mut run) => {
                // Nothing counts this copy, so a long request is not kept during the wait.
                run.request.take_if(|request| RawJson::of(request).as_bytes().len() > LISTED_BYTES as usize);
                match self.wait_for_new(caller, &run.id, watcher, is_at_rest).await {
                    // This node is stopping and cannot read the run, which goes on elsewhere.
                    Err(error) if error.retryable => Ok(*run),
                    awaited => awaited,
                }
            }
            Started::Existing(id) => {
                let run = self.get(caller, &id).await?;
                if is_background(&run) || is_at_rest(run.status) {
                    return Ok(run);
                }
                Err(Error::new(Code::InProgress, format!("the run {id} has this idempotency key, and is still going")))
            }
        }
    }

    /// Starts a run, and returns it as it is at first, and its events.
    ///
    /// # Errors
    /// The run could not be started.
    pub async fn stream(
        self: &Arc<Self>,
        caller: &Caller,
        request: RunRequest,
        idempotency_key: Option<&str>,
    ) -> Result<(Run, RunEvents)> {
        // The follower subscribes first, so that it misses no live event.
        let id = RunId::generate();
        let follower = Follower::of_new_run(self, caller, &id);
        match self.start(caller, id, request, idempotency_key).await? {
            Started::New(run) => Ok((*run, follower.into_stream())),
            Started::Existing(id) => Ok((self.get(caller, &id).await?, self.events(caller, &id, 0).await?)),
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
            let key = key.map(|key| RequestKey::new(&caller, key, &request));
            let started = runs.commit_and_launch(&caller, &id, request, key.as_ref(), &mut room).await;
            if started.as_ref().is_err_and(|error| error.code == Code::QuotaExceeded) {
                runs.limiter.report_reached_limits(&caller).await;
            }
            started.map_err(|error| runs.limiter.refusal_by(&room).unwrap_or(error))
        };
        self.lifecycle.tasks.spawn(start).await.map_err(Error::internal)?
    }

    async fn commit_and_launch(
        self: &Arc<Self>,
        caller: &Caller,
        id: &RunId,
        mut request: RunRequest,
        key: Option<&RequestKey>,
        room: &mut Room,
    ) -> Result<Started> {
        room.keep(parsed_size(&RawJson::of(&request)))?;
        check_schemas(request.output_schema.as_ref(), request.tools.as_deref()).await?;

        let mut tx = self.db.begin(caller).await?;
        conversation::lock(&mut tx, caller, &request).await?;
        if let Some(holder) = repeat::holder(&mut tx, caller, key, &request, room).await? {
            return Ok(Started::Existing(holder));
        }
        let inherited = self.complete_and_check(&mut tx, caller, &mut request, room).await?;

        // Only a request that is known to be good ends the run before it.
        if let Some(previous) =
            request.previous_run.as_ref().filter(|_| inherited.as_ref().is_some_and(|it| it.is_unfinished))
        {
            drop(tx);
            self.end_for_new_message(caller, previous).await?;
            tx = self.db.begin(caller).await?;
            conversation::lock(&mut tx, caller, &request).await?;
            if let Some(holder) = repeat::holder(&mut tx, caller, key, &request, room).await? {
                return Ok(Started::Existing(holder));
            }
            if let Some(other) = store::successor(&mut tx, previous).await? {
                return Err(Error::new(Code::Conflict, format!("the run {other} has just continued the conversation")));
            }
        }

        self.limiter.ensure_quota(&mut tx, caller, Quota::Runs, store::COUNT_UNDER_WAY).await?;
        self.limiter.ensure_room_for_lease(&caller.tenant.id, caller.user_column())?;
        let executes_here = self.cluster.takes_work() && !self.cluster.is_handing_over();
        let request_json = request.stored_json();
        reserve(&mut tx, &request, &request_json, executes_here, room).await?;

        let lease = executes_here.then(|| self.cluster.leases.draft(&caller.tenant.id, caller.user_column()));
        let row = NewRow {
            id,
            conversation: inherited.as_ref().map_or_else(ConversationId::generate, |it| it.conversation.clone()),
            caller,
            request: &request,
            request_json: &request_json,
            instructions_run: inherited.as_ref().and_then(|it| it.instructions_run.as_ref()),
            idempotency_key: key.map(|key| &*key.key),
            request_digest: key.map(|key| key.digest.as_str()),
            lease: lease.as_ref(),
        };
        let Some(run) = store::insert(&mut tx, row).await? else {
            // Another request with this key has committed first.
            let holder = repeat::holder(&mut tx, caller, key, &request, room).await?;
            let gone = || Error::new(Code::InProgress, "another request has just used this idempotency key");
            return holder.map(Started::Existing).ok_or_else(gone);
        };
        tx.commit().await.map_err(|_| unconfirmed(id, key.is_some()))?;

        match lease {
            Some(lease) => {
                self.launch(caller, id, request, lease, std::mem::replace(room, Room::new(&caller.memory())))
            }
            None => self.cluster.wake(Wake::Work),
        }
        Ok(Started::New(Box::new(run)))
    }

    /// Gives the request all of its options, and checks that it may be run now.
    async fn complete_and_check(
        &self,
        tx: &mut Tx,
        caller: &Caller,
        request: &mut RunRequest,
        room: &mut Room,
    ) -> Result<Option<Inherited>> {
        let names_fallbacks = request.fallback_models.is_some();
        resent::link(tx, caller, request, room).await?;
        let inherited = conversation::inherit(tx, caller, request, room).await?;
        request.validate(caller, names_fallbacks)?;
        request.input.check(inherited.as_ref().map_or(&[], |it| &it.returned_calls))?;
        self.limiter.ensure_budget(tx, caller).await?;
        Ok(inherited)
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
            let mut history = History::default();
            history.add_messages(request.input.transcript(id));
            Some(LoadedRun { journal: Journal::new(history), request, previous: None })
        };
        let writer = Writer::new(self.clone(), claim, caller.user.as_deref().map(str::to_owned), room);
        self.lifecycle.tasks.spawn(takeover::execute(writer, caller.stored(), unstarted));
    }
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

/// If the commit did happen, some worker finds the run and executes it. Only an idempotency key makes a retry safe.
fn unconfirmed(id: &RunId, has_idempotency_key: bool) -> Error {
    let detail =
        format!("the database did not confirm that the run is stored, so it may still run; GET /v1/runs/{id} tells");
    Error::new(Code::OutcomeUnknown, detail).with_retryable(has_idempotency_key)
}
