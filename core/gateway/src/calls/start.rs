//! The three ways in which a caller makes a call: waiting for it, streaming it, or leaving it to run.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use sqlx::Row;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use toolway_mcp::Arguments;

use super::{
    Answer, Call, CallStatus, Intent, PlainCall, Record, StartCall, cancelled, execution::Execution, intent::Plan,
    log::LogEntry, new_id, own, path::Ready, store, watch::Watch,
};
use crate::{
    Code, Error, Frames, Gateway, Result,
    access::{Caller, Permit, Scope, Use},
    db::Columns,
    idempotency, names,
    sessions::{Hold, Routed},
    vault::PayloadColumn,
};

/// How often a call with an idempotency key is started again after the hop to its worker broke.
const MAX_RESTARTS: usize = 2;
/// An asynchronous call that is refused within this time is an error. After it, it is stored and checked later.
const DETACH_PATIENCE: Duration = Duration::from_millis(500);

/// A tool call to make.
#[derive(Debug)]
#[non_exhaustive]
pub struct CallRequest {
    /// The server.
    pub server: String,
    /// The tool.
    pub tool: String,
    /// The arguments.
    pub arguments: Arguments,
    /// Makes the call durable. For 24 hours the same key from the same user gives the same outcome.
    pub idempotency_key: Option<String>,
    pub(crate) id: String,
}

impl CallRequest {
    /// A call without an idempotency key.
    pub fn new(server: String, tool: String, arguments: Arguments) -> Self {
        Self { server, tool, arguments, idempotency_key: None, id: new_id() }
    }

    /// The id that the call will have, unless it has an idempotency key: that may be an earlier call's.
    pub fn id(&self) -> Option<&str> {
        self.idempotency_key.is_none().then_some(&self.id)
    }

    fn record(&self, caller: &Caller) -> Record {
        Record::new(self.id.clone(), caller, &self.server, &self.tool)
    }

    /// The checks that come before the call is logged.
    fn permit(&self, gateway: &Gateway, caller: &Caller) -> Result<(LogEntry, Permit)> {
        let permit = caller.require(Scope::Call).and_then(|()| caller.permit(&self.server, Use::Tool(&self.tool)));
        let permit = permit.map_err(|error| error.dispatched(false))?;
        gateway.calls.log.ensure_room(&caller.tenant.id)?;
        Ok((LogEntry::new(self.record(caller), caller, &self.arguments), permit))
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Mode {
    Wait,
    Stream,
    Detach,
}

/// Logs how a plain call ends: as cancelled if its caller leaves before the result.
pub(crate) struct InFlight<'a>(&'a Gateway, Option<LogEntry>);

impl InFlight<'_> {
    pub(crate) fn end(mut self, sent: Result<Answer>) -> Result<Answer> {
        let entry = self.1.take().expect("only this and dropping take it");
        let outcome = sent.map_err(|error| entry.record.own(error));
        self.0.calls.log.record(&entry, &outcome);
        outcome
    }
}

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        if let Some(entry) = self.1.take() {
            self.0.calls.log.record(&entry, &Err(cancelled(true)));
        }
    }
}

impl Gateway {
    /// Calls a tool and waits for its result. Dropping the future cancels the call, unless it is durable.
    ///
    /// # Errors
    /// There is no result, or not yet: `action_required` names the call, which goes on.
    pub async fn call_tool(self: &Arc<Self>, caller: &Caller, request: CallRequest) -> Result<Answer> {
        let may_wait =
            caller.tenant.servers.get(&*request.server).is_some_and(|server| {
                server.needs_approval(&request.tool) || !server.settings.client_features.is_empty()
            });
        if may_wait || request.idempotency_key.is_some() {
            return Box::pin(async { self.start_call(caller, request, Mode::Wait).await?.answer().await }).await;
        }
        let (in_flight, permit, call) = self.begin_plain_call(caller, request)?;
        let sent = self.on_session(permit, call).await;
        in_flight.end(sent)
    }

    pub(crate) fn begin_plain_call(
        &self,
        caller: &Caller,
        request: CallRequest,
    ) -> Result<(InFlight<'_>, Permit, PlainCall)> {
        let ((entry, permit), CallRequest { id, tool, arguments, .. }) = (request.permit(self, caller)?, request);
        Ok((InFlight(self, Some(entry)), permit, PlainCall { id, tool, arguments }))
    }

    /// Calls a tool, and gives the call's id and its [`CallEvent`](super::CallEvent)s. Dropping the stream cancels the
    /// call, unless it is durable.
    ///
    /// # Errors
    /// The call could not be started.
    pub async fn stream_call(self: &Arc<Self>, caller: &Caller, request: CallRequest) -> Result<(String, Frames)> {
        let (id, frames) = self.follow_call(caller, request).await?;
        Ok((id, self.while_admitted(caller, frames)))
    }

    /// As [`Gateway::stream_call`], but the events outlast the caller's token, as a plain call's result does.
    pub(crate) async fn follow_call(
        self: &Arc<Self>,
        caller: &Caller,
        request: CallRequest,
    ) -> Result<(String, Frames)> {
        let watch = self.start_call(caller, request, Mode::Stream).await?;
        Ok((watch.id.clone(), watch.frames()))
    }

    /// Starts a durable call, and gives it as it stands.
    ///
    /// # Errors
    /// The call could not be started.
    pub async fn submit_call(self: &Arc<Self>, caller: &Caller, request: CallRequest) -> Result<Call> {
        let arguments = Some(request.arguments.as_json().clone());
        let accepted = Call { arguments, ..request.record(caller).shown(CallStatus::Pending) };
        let id = self.start_call(caller, request, Mode::Detach).await?.id;
        let stored = async { store::get(&mut self.db.begin(caller).await?, &id).await }.await;
        match stored {
            Ok(Some(call)) => Ok(call),
            // The call is committed and will run, so a failure to read it back must not look like a refusal.
            Err(error) if error.retryable => Ok(Call { id, ..accepted }),
            other => Err(own(&id, other.err().unwrap_or_else(|| Error::not_found("call", &id)).dispatched(true))),
        }
    }

    async fn start_call(self: &Arc<Self>, caller: &Caller, mut request: CallRequest, mode: Mode) -> Result<Watch> {
        let (gateway, caller) = (self.clone(), caller.clone());
        let is_keyed = request.idempotency_key.is_some();
        let start = async move {
            let key = request.idempotency_key.as_deref().map(|key| names::label("Idempotency-Key", key)).transpose()?;
            let (mut restarts, mut lost) = (0..MAX_RESTARTS, None);
            loop {
                if let Some(key) = &key
                    && let Some(watch) = gateway
                        .replay(&caller, &request, key, mode != Mode::Wait || lost.is_some())
                        .await
                        .map_err(|error| lost.clone().unwrap_or(error))?
                {
                    return Ok(watch);
                }
                let (entry, permit) =
                    request.permit(&gateway, &caller).map_err(|error| lost.clone().unwrap_or(error))?;
                let (id, tool, arguments) = (request.id.clone(), request.tool.clone(), request.arguments.clone());
                let (call, idempotency_key) = (PlainCall { id, tool, arguments }, request.idempotency_key.clone());
                let errand = StartCall { call, idempotency_key, mode };
                let started = match gateway.route(&permit, &errand).await {
                    Ok(Routed::Here(session)) => errand.begin(permit, session).await,
                    Ok(Routed::There(cues)) => return Ok(Watch::relayed(&gateway, &caller, entry, cues)),
                    Err(error) => Err(error),
                };
                match started {
                    Ok(watch) => return Ok(watch),
                    // Another request with this key got in first.
                    Err(error) if error.code == Code::InProgress => {}
                    // The key's row shows whether the worker got as far as starting it.
                    Err(error) if error.code == Code::OutcomeUnknown && is_keyed && restarts.next().is_some() => {
                        lost = Some(entry.record.own(error));
                    }
                    Err(error) => {
                        let error = entry.record.own(error);
                        gateway.calls.log.record(&entry, &Err(error.clone()));
                        return Err(lost.unwrap_or(error));
                    }
                }
                request.id = new_id();
            }
        };
        // Work with a key survives a disconnect, even one while the server is still starting.
        if is_keyed { self.tasks.spawn(start).await.map_err(Error::internal)? } else { start.await }
    }

    /// Lets the idempotency key of a call that has ended be used anew.
    pub(crate) async fn free_key(&self, caller: &Caller, id: &str) -> Result<()> {
        let mut tx = self.db.begin(caller).await?;
        let free = sqlx::query("UPDATE calls SET idempotency_key = NULL WHERE id = $1 AND finished_at IS NOT NULL");
        free.bind(id).execute(&mut *tx).await?;
        tx.commit().await
    }

    /// The call that already has this key, if there is one. Unless the caller `may_join` it, one that runs is an error.
    async fn replay(
        self: &Arc<Self>,
        caller: &Caller,
        request: &CallRequest,
        key: &str,
        may_join: bool,
    ) -> Result<Option<Watch>> {
        if !caller.has(Scope::Call) || !caller.may_call(&request.server, &request.tool) {
            return Ok(None);
        }
        let mut tx = self.db.begin(caller).await?;
        let Some(id) = idempotency::holder(&mut tx, idempotency::CALLS, caller, key).await? else {
            return tx.commit().await.map(|()| None);
        };
        let mut watch = Watch::new(self, caller, &id);
        (watch.is_durable, watch.is_behind) = (true, true);
        let row = sqlx::query("SELECT server, tool, arguments, status FROM calls WHERE id = $1").bind(&id);
        let Some(row) = row.fetch_optional(&mut *tx).await? else { return Ok(None) };
        let arguments = caller.tenant.payload_key.raw(&row, PayloadColumn::CALL_ARGUMENTS.of(&id))?;
        let has_same_arguments = arguments.is_some_and(|it| idempotency::is_same(&it, request.arguments.as_json()));
        if (row.try_get("server")?, row.try_get("tool")?) != (&*request.server, &*request.tool) || !has_same_arguments {
            return Err(idempotency::mismatch().dispatched(false));
        }
        if !may_join && matches!(row.word("status")?, CallStatus::Pending | CallStatus::Running) {
            return Err(in_progress().with(|failure| failure.call_id = Some(id)));
        }
        Ok(Some(watch))
    }
}

impl StartCall {
    /// Starts the call on this node, which holds its session.
    pub(super) async fn begin(self, permit: Permit, session: Hold) -> Result<Watch> {
        let Self { call: PlainCall { id, tool, arguments }, idempotency_key, mode } = self;
        let (gateway, caller) = (session.gateway.clone(), permit.caller().clone());
        let (record, text) = (Record::new(id, &caller, &permit.server().name, &tool), arguments.as_json().clone());
        let patience = if mode == Mode::Detach { DETACH_PATIENCE } else { Duration::MAX };
        let plan = match timeout(patience, Ready::prepare(permit.clone(), session, &tool, arguments)).await {
            Ok(ready) => Plan::Send(ready?),
            Err(_) => Plan::Queue(permit, None),
        };
        let mut watch = Watch::new(&gateway, &caller, &record.id);
        let mut intent = match plan {
            Plan::Send(ready) if idempotency_key.is_none() && mode != Mode::Detach && !ready.needs_approval() => {
                let cancel = CancellationToken::new();
                watch.cancel_on_drop = Some(cancel.clone().drop_guard());
                gateway.calls.log.ensure_room(&caller.tenant.id)?;
                let entry = LogEntry::new(record, &caller, &ready.arguments);
                Execution::unstored(&gateway, entry, cancel).spawn(ready, mode == Mode::Stream);
                return Ok(watch);
            }
            plan => Intent::new(&caller, record, Some(text), plan),
        };
        (watch.is_durable, watch.is_behind) = (true, intent.status() == CallStatus::RequiresAction);
        (intent.idempotency_key, intent.wants_logs) = (idempotency_key, mode == Mode::Stream);
        // A caller that left between the commit and the send would leave an intent that nobody acts on.
        let commit = gateway.tasks.clone().spawn(async move {
            gateway.leases.ensure_room(&caller.tenant.id)?;
            let mut tx = gateway.db.begin(&caller).await?;
            if !intent.insert(&gateway, &mut tx).await? {
                return Err(in_progress());
            }
            tx.commit().await.map(|()| intent.launch(&gateway)).map_err(|_| unconfirmed())
        });
        commit.await.map_err(Error::internal)?.map(|()| watch)
    }
}

/// If the commit was made, some node finds the call's row and runs it.
fn unconfirmed() -> Error {
    let detail = "the database did not confirm that the call is stored, so it may still run; GET /v1/calls/{id} tells";
    Error::new(Code::OutcomeUnknown, detail).dispatched(true)
}

fn in_progress() -> Error {
    Error::new(
        Code::InProgress,
        "a call with this idempotency key is still running; ask again, or GET /v1/calls/{id}?wait=30",
    )
}
