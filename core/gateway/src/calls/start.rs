//! Starts a call that came through REST. The caller can wait for the result, stream it, or leave the call to run.
//!
//! The first half of this file runs on the node that got the request. The second half runs on the node that holds the
//! call's session, which on a single node is the same one.

use std::{sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;
use toolway_mcp::{Arguments, CallOptions};

use super::{
    Answer, Call, CallEvents, CallStatus, Calls, Checks, Decision, LogGuard, NewDurableCall, Outcome, ProposedCall,
    follow::Follower, record::CallRecord, updates::Updates,
};
use crate::{
    access::{Caller, Permit, Use},
    base::{CallId, Error, Result},
    failure::CallError,
    sessions::{RemoteAttempt, SessionGuard, SessionRequest},
    settings::Scope,
};

/// An asynchronous call whose server has not listed its tools within this time is stored, and admitted later.
const DETACHED_CHECK_TIMEOUT: Duration = Duration::from_millis(500);

/// A tool call to make.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CallRequest {
    /// The server's name.
    pub server: String,
    /// The tool's name.
    pub tool: String,
    /// The arguments.
    pub arguments: Arguments,
    /// Makes the call durable. For 24 hours, the same key from the same user returns the same outcome.
    pub idempotency_key: Option<String>,
    pub(crate) id: CallId,
    pub(crate) checks: Checks,
}

impl CallRequest {
    /// A call without an idempotency key.
    pub fn new(server: String, tool: String, arguments: Arguments) -> Self {
        Self { server, tool, arguments, idempotency_key: None, id: CallId::generate(), checks: Checks::default() }
    }

    /// The id that the call will have. It is not known for a call with an idempotency key, which may join an earlier
    /// one.
    pub fn id(&self) -> Option<&CallId> {
        self.idempotency_key.is_none().then_some(&self.id)
    }
}

/// How the caller wants to get the outcome.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Delivery {
    Wait,
    Stream,
    /// The caller leaves, and asks for the outcome later.
    Detach,
}

/// A call that has been accepted.
pub(super) enum Accepted {
    /// It was a plain call, and already has its result.
    Answered(Answer),
    Following(Box<Follower>),
}

impl Calls {
    /// Calls a tool and waits for its result. Dropping the future cancels the call, unless the call is durable.
    ///
    /// # Errors
    /// The call has no result. With `action_required` it has none yet, and goes on once its actions are answered.
    pub async fn call(self: &Arc<Self>, caller: &Caller, request: CallRequest) -> Result<Answer, CallError> {
        match self.start(caller, request, Delivery::Wait).await? {
            Accepted::Answered(answer) => Ok(answer),
            Accepted::Following(follower) => follower.answer().await,
        }
    }

    /// Calls a tool, and returns the call's id and its events. Dropping the stream cancels the call, unless the call is
    /// durable.
    ///
    /// # Errors
    /// The call could not be started.
    pub async fn stream(
        self: &Arc<Self>,
        caller: &Caller,
        request: CallRequest,
    ) -> Result<(CallId, CallEvents), CallError> {
        let accepted = self.start(caller, request, Delivery::Stream).await?;
        let id = accepted.id().clone();
        let revoked_id = id.clone();
        let revoked = move |error| CallError::maybe_sent(error).for_call(&revoked_id);
        Ok((id, self.access.end_when_revoked(caller, Scope::Call, accepted.into_events(), revoked)))
    }

    /// Starts a durable call, and returns it without waiting for its result.
    ///
    /// # Errors
    /// The call could not be started.
    pub async fn submit(self: &Arc<Self>, caller: &Caller, request: CallRequest) -> Result<Call, CallError> {
        let record = CallRecord::new(request.id.clone(), caller, &request.server, &request.tool);
        let arguments = Some(request.arguments.as_json().clone());
        let id = self.start(caller, request, Delivery::Detach).await?.id().clone();

        match self.read_row(caller, &id, Duration::ZERO).await.map(|read| read.call.clone()) {
            Ok(Some(call)) => Ok(call),
            // The call is committed and will run, so a failure to read it back must not look like a refusal.
            Err(error) if error.retryable => Ok(Call { id, arguments, ..record.to_call(CallStatus::Pending) }),
            Err(error) => Err(CallError::maybe_sent(error).for_call(&id)),
            Ok(None) => Err(CallError::maybe_sent(Error::not_found("call", &id)).for_call(&id)),
        }
    }

    async fn start(
        self: &Arc<Self>,
        caller: &Caller,
        mut request: CallRequest,
        delivery: Delivery,
    ) -> Result<Accepted, CallError> {
        if let Some(key) = request.idempotency_key.take() {
            return self.start_keyed(caller, request, key, delivery).await;
        }
        let (log, permit, call) = self.begin(caller, request).await?;
        match self.start_on_session(permit, call, None, delivery).await {
            Started::Finished(outcome) => log.finish(outcome).map(Accepted::Answered),
            Started::Running(updates) => Ok(Accepted::Following(Follower::new(self, caller, log, updates))),
        }
    }

    /// Checks the caller's rights, and that the call log has room. From here on, every outcome is logged.
    pub(crate) async fn begin<'a>(
        self: &'a Arc<Self>,
        caller: &'a Caller,
        request: CallRequest,
    ) -> Result<(LogGuard<'a>, Permit, ProposedCall), CallError> {
        let CallRequest { server, tool, arguments, id, checks, .. } = request;
        caller.require(Scope::Call).map_err(CallError::not_sent)?;
        let permit = self.catalogs.permit_for_call(caller, &server, &tool).await.map_err(CallError::not_sent)?;
        let record = CallRecord::of(id.clone(), &permit, &tool);
        let entry = self.log.begin(record, caller, &arguments).map_err(CallError::not_sent)?;
        let call = ProposedCall::new(id, tool, arguments, checks);
        Ok((LogGuard::new(self, caller, entry, call.send_state.clone()), permit, call))
    }

    /// Takes the call to the node that holds its session, and starts it there.
    pub(super) async fn start_on_session(
        self: &Arc<Self>,
        permit: Permit,
        call: ProposedCall,
        idempotency_key: Option<String>,
        delivery: Delivery,
    ) -> Started {
        let may_need_lease = idempotency_key.is_some() || delivery != Delivery::Wait || may_ask_questions(&permit);
        let request = StartCall { call, idempotency_key, delivery, may_need_lease };
        let started = self.sessions.run(self, permit, request).await;
        started.unwrap_or_else(|error| Started::Finished(Err(CallError::not_sent(error))))
    }
}

/// A server's question becomes an action, and makes its call durable.
fn may_ask_questions(permit: &Permit) -> bool {
    !permit.server().settings.client_features.is_empty()
}

/// The request to admit a call and start it, on the node that holds its session.
#[derive(Serialize, Deserialize)]
pub(crate) struct StartCall {
    pub(crate) call: ProposedCall,
    idempotency_key: Option<String>,
    delivery: Delivery,
    /// Only workers renew leases.
    may_need_lease: bool,
}

/// The reply to a [`StartCall`].
pub(crate) enum Started {
    /// The call was denied, or it was plain and has ended. The node that got the request logs it.
    Finished(Outcome),
    /// The call goes on as a task or as a row, which records its own end.
    Running(Updates),
}

impl SessionRequest for StartCall {
    const NAME: &str = "call";
    type Handler = Calls;
    type Output = Started;

    fn wanted(&self) -> Use<'_> {
        Use::Tool(&self.call.tool)
    }

    fn needs_worker(&self) -> bool {
        self.may_need_lease
    }

    fn on_lost_reply(&self) -> Option<Started> {
        Some(Started::Finished(Err(CallError::interrupted())))
    }

    fn remote_attempt(&self) -> Option<&RemoteAttempt> {
        Some(&self.call.send_state.remote_attempt)
    }

    async fn run(self, calls: &Arc<Calls>, permit: Permit, session: SessionGuard) -> Result<Started> {
        let Self { call, idempotency_key, delivery, .. } = self;
        if delivery == Delivery::Detach {
            return Ok(calls.start_detached(permit, session, call, idempotency_key).await);
        }

        let is_streamed = delivery == Delivery::Stream;
        let new_call = match calls.admit(permit, session, call).await {
            Decision::Deny(error) => return Ok(Started::Finished(Err(CallError::not_sent(error)))),
            Decision::NeedsApproval(admitted) => NewDurableCall::awaiting_approval(&admitted),
            Decision::Send(admitted) if idempotency_key.is_some() => NewDurableCall::ready_to_send(admitted),
            Decision::Send(admitted) if is_streamed || may_ask_questions(&admitted.permit) => {
                return Ok(calls.spawn_unstored(admitted, is_streamed));
            }
            // The warm path: no task and no row.
            Decision::Send(admitted) => return Ok(Started::Finished(admitted.send(CallOptions::default()).await)),
        };
        Ok(calls.store_and_launch(new_call.with_key(idempotency_key).with_logs(is_streamed)).await)
    }
}

impl Calls {
    /// The caller of an asynchronous call is not kept waiting for a slow server.
    fn start_detached(
        self: &Arc<Self>,
        permit: Permit,
        session: SessionGuard,
        call: ProposedCall,
        idempotency_key: Option<String>,
    ) -> BoxFuture<'_, Started> {
        Box::pin(async move {
            let decision =
                match timeout(DETACHED_CHECK_TIMEOUT, self.check(permit.clone(), session, call.clone())).await {
                    Ok(Ok(checked)) => Some(self.decide(checked).await),
                    Ok(Err(error)) => Some(Decision::Deny(error)),
                    Err(_) => None,
                };
            let new_call = match decision {
                Some(Decision::Deny(error)) => return Started::Finished(Err(CallError::not_sent(error))),
                Some(Decision::NeedsApproval(admitted)) => NewDurableCall::awaiting_approval(&admitted),
                Some(Decision::Send(admitted)) => NewDurableCall::ready_to_send(admitted),
                None => NewDurableCall::deferred(&permit, &call),
            };
            self.store_and_launch(new_call.with_key(idempotency_key)).await
        })
    }
}

impl Accepted {
    fn id(&self) -> &CallId {
        match self {
            Self::Answered(answer) => &answer.call_id,
            Self::Following(follower) => follower.id(),
        }
    }

    fn into_events(self) -> CallEvents {
        match self {
            Self::Answered(answer) => super::follow::final_events(Ok(answer)),
            Self::Following(follower) => follower.events(),
        }
    }
}
