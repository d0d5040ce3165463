//! Calls with an idempotency key. A request whose key is already held joins the call that holds it.

use std::{mem, sync::Arc};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use futures_util::future::BoxFuture;
use tokio::sync::{Mutex, OwnedMutexGuard};
use toolway_egress::WeakMap;
use toolway_mcp::{Arguments, RawJson};

use super::{
    Admitted, CallRequest, CallStatus, Calls, NewDurableCall, ProposedCall,
    durable::{self, KeyHolder},
    follow::Follower,
    start::{Accepted, Delivery, Started},
};
use crate::{
    access::{Caller, Permit, Use},
    base::{CallId, Code, Error, Result, TenantId, check_label, digest},
    failure::{CallError, Dispatch},
    settings::Scope,
    store::idempotency,
};

/// How often a keyed call is started again after its worker's reply was lost.
const MAX_RESTARTS: u32 = 2;

/// The keys whose first request is being admitted, by tenant and end user. That request holds the key's lock.
pub(super) type KeysInAdmission = WeakMap<(TenantId, Option<Arc<str>>, String), Mutex<()>>;

impl Calls {
    /// Runs in a task, so that a keyed call survives a disconnect even while its server is still starting.
    pub(super) fn start_keyed<'a>(
        self: &'a Arc<Self>,
        caller: &'a Caller,
        request: CallRequest,
        key: String,
        delivery: Delivery,
    ) -> BoxFuture<'a, Result<Accepted, CallError>> {
        Box::pin(async move {
            check_label("Idempotency-Key", &key).map_err(CallError::not_sent)?;
            let calls = self.clone();
            let caller = caller.clone();
            let task =
                self.lifecycle.tasks.spawn(async move { calls.join_or_start(&caller, request, key, delivery).await });
            task.await.map_err(|panic| CallError::new(Error::internal(panic), Dispatch::Unknown))?
        })
    }

    async fn join_or_start(
        self: &Arc<Self>,
        caller: &Caller,
        mut request: CallRequest,
        key: String,
        delivery: Delivery,
    ) -> Result<Accepted, CallError> {
        let _first_request = self.wait_for_first_request(caller, &key).await;
        let mut restarts = 0;
        // Set once an attempt has ended with an unknown outcome. It then replaces any later error.
        let mut lost: Option<CallError> = None;
        let mut skips_look_up = self.can_admit_unnoticed(caller, &request);
        loop {
            let may_join_running = delivery != Delivery::Wait || lost.is_some();
            if !skips_look_up {
                let earlier = self.join_key_holder(caller, &request, &key, may_join_running).await;
                if let Some(follower) = earlier.map_err(|error| lost.clone().unwrap_or(error))? {
                    return Ok(Accepted::Following(follower));
                }
            }
            let has_skipped_look_up = mem::take(&mut skips_look_up);

            let (log, permit, call) = match self.begin(caller, request.clone()).await {
                Ok(begun) => begun,
                Err(_) if has_skipped_look_up => continue,
                Err(error) => return Err(lost.unwrap_or(error)),
            };
            match self.start_on_session(permit, call, Some(key.clone()), delivery).await {
                Started::Running(updates) => return Ok(Accepted::Following(Follower::new(self, caller, log, updates))),
                // Another request with this key was stored first, and the next turn of the loop finds it.
                Started::Finished(Err(failure)) if failure.error.code == Code::InProgress => log.dismiss(),
                // The next turn of the loop finds the key's row if the worker got as far as storing the call.
                Started::Finished(Err(failure))
                    if failure.error.code == Code::OutcomeUnknown && restarts < MAX_RESTARTS =>
                {
                    log.dismiss();
                    restarts += 1;
                    lost = Some(failure.for_call(&request.id));
                }
                Started::Finished(outcome) => {
                    // A repeated request gets the first outcome, even if it would be refused now.
                    if has_skipped_look_up
                        && let Some(earlier) =
                            self.join_key_holder(caller, &request, &key, may_join_running).await.transpose()
                    {
                        log.dismiss();
                        return earlier.map(Accepted::Following);
                    }
                    return log.finish(outcome).map(Accepted::Answered).map_err(|error| lost.unwrap_or(error));
                }
            }
            request.id = CallId::generate();
        }
    }

    /// A key is stored only after admission, so each of several requests that bring it at once would ask the hooks. On
    /// one node, the later ones therefore wait until the first has dropped the guard that it gets here.
    async fn wait_for_first_request(&self, caller: &Caller, key: &str) -> Option<OwnedMutexGuard<()>> {
        if caller.tenant.policy.rules().is_empty() {
            return None;
        }
        let name = (caller.tenant.id.clone(), caller.user.clone(), key.to_owned());
        let admission = self.keys_in_admission.get_or_insert_with(&name, Mutex::default);
        if let Ok(first) = admission.clone().try_lock_owned() {
            return Some(first);
        }
        // The later requests do not keep the lock, or they would wait for each other too.
        drop(admission.lock().await);
        None
    }

    /// Whether admitting the call is quick, and asks no hook. Its key then need not be looked up first: most keys are
    /// new, and storing the call fails if this one is not.
    fn can_admit_unnoticed(&self, caller: &Caller, request: &CallRequest) -> bool {
        caller.permit(&request.server, Use::Tool(&request.tool)).is_ok_and(|permit| {
            let call = ProposedCall::new(
                request.id.clone(),
                request.tool.clone(),
                request.arguments.clone(),
                request.checks.clone(),
            );
            let has_tools = |session| self.catalogs.has_current_tools(&session);
            !call.may_ask_hook(&permit) && self.sessions.existing(&permit).is_some_and(has_tools)
        })
    }

    /// A follower of the call that holds the key, if there is such a call.
    async fn join_key_holder(
        self: &Arc<Self>,
        caller: &Caller,
        request: &CallRequest,
        key: &str,
        may_join_running: bool,
    ) -> Result<Option<Box<Follower>>, CallError> {
        // A caller that may not make the call learns nothing about an earlier one. `begin` refuses it next.
        if !caller.has(Scope::Call) || !caller.may_call(&request.server, &request.tool) {
            return Ok(None);
        }
        let holder = self.find_key_holder(caller, key).await;
        let Some(holder) = holder.map_err(|error| CallError::new(error, Dispatch::Unknown))? else { return Ok(None) };

        ensure_same_call(&holder, caller, &request.server, &request.tool, &request.arguments)?;
        if !caller.may_see_call(&holder.server, &holder.tool, holder.source.as_ref()) {
            return Ok(None);
        }
        if !may_join_running && matches!(holder.status, CallStatus::Pending | CallStatus::Running) {
            return Err(key_in_use().for_call(&holder.id));
        }
        Ok(Some(Follower::of_durable(self, caller, &holder.id)))
    }

    async fn find_key_holder(&self, caller: &Caller, key: &str) -> Result<Option<KeyHolder>> {
        let mut tx = self.db.begin(caller).await?;
        let holder = durable::key_holder(&mut tx, caller.user_column(), key).await?;
        if holder.is_none() {
            // The look-up frees a key that has run out, and that has to be committed.
            tx.commit().await?;
        }
        Ok(holder)
    }

    /// The id of the stored call that has this key. It fails if that is a different call.
    pub(crate) async fn call_with_key(
        &self,
        permit: &Permit,
        call: &ProposedCall,
        key: &str,
    ) -> Result<Option<CallId>, CallError> {
        let holder = self.find_key_holder(permit.caller(), key).await;
        let Some(holder) = holder.map_err(|error| CallError::new(error, Dispatch::Unknown))? else { return Ok(None) };

        // A REST caller can choose any key, so the holder may be another call. It must not be approved as this one.
        ensure_same_call(&holder, permit.caller(), &permit.named_server().name, &call.tool, &call.arguments)?;
        Ok(Some(holder.id))
    }

    /// Stores a call that needs approval, unless an earlier call holds its key. Returns the id of whichever has the
    /// key.
    pub(crate) async fn store_for_approval(
        self: &Arc<Self>,
        admitted: Admitted,
        key: String,
    ) -> Result<CallId, CallError> {
        loop {
            if let Some(id) = self.call_with_key(&admitted.permit, &admitted.call, &key).await? {
                return Ok(id);
            }

            let new_call = NewDurableCall::awaiting_approval(&admitted).with_key(Some(key.clone()));
            match self.commit_and_launch(new_call).await {
                Ok(()) => return Ok(admitted.call.id.clone()),
                Err(failure) if failure.error.code == Code::InProgress => {}
                Err(failure) => return Err(failure),
            }
        }
    }

    /// Lets the idempotency key of a call that has ended be used again.
    pub(crate) async fn free_key(&self, caller: &Caller, id: &CallId) -> Result<()> {
        let mut tx = self.db.begin(caller).await?;
        durable::free_key(&mut tx, id).await?;
        tx.commit().await
    }
}

/// Stands for what a keyed call was asked to do, since its stored arguments may have been changed. It covers the
/// caller's attributes, so that one customer's call is never replayed for another.
pub(super) fn request_digest(caller: &Caller, arguments: &RawJson) -> String {
    let purpose = ["call request", &digest::of(arguments), &caller.attributes_digest().unwrap_or_default()];
    URL_SAFE_NO_PAD.encode(caller.tenant.key.derive(&purpose))
}

fn ensure_same_call(
    holder: &KeyHolder,
    caller: &Caller,
    server: &str,
    tool: &str,
    arguments: &Arguments,
) -> Result<(), CallError> {
    let has_same_arguments = match &holder.request_digest {
        Some(digest) => *digest == request_digest(caller, arguments.as_json()),
        // Release 0.1.0 stored no digest, and changed no arguments.
        None => holder.arguments.as_ref().is_some_and(|stored| idempotency::is_same(stored, arguments.as_json())),
    };
    if holder.server != server || holder.tool != tool || !has_same_arguments {
        return Err(CallError::not_sent(idempotency::mismatch()));
    }
    Ok(())
}

pub(super) fn key_in_use() -> CallError {
    let detail = "a call with this idempotency key is still running; ask again, or GET /v1/calls/{id}?wait=30";
    CallError::new(Error::new(Code::InProgress, detail), Dispatch::Unknown)
}
