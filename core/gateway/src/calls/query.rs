//! Lists, gets and cancels calls. A call is in one of three places: the table of durable calls, the call log, or the
//! memory of the node that is running it.

use std::{sync::Arc, time::Duration};

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout, timeout_at};
use utoipa::IntoParams;

use super::{
    Call, CallStatus, Calls,
    durable::{self, CallState},
    execution::UnstoredCall,
    log,
    record::CallRecord,
    updates::{Subscription, Update},
};
use crate::{
    access::Caller,
    base::{CallId, Error, Page, Paging, Result, RunId},
    cluster::Signal,
    limits::ROOM_PATIENCE,
    rpc::Broadcast,
    settings::Scope,
};

const MAX_WAIT: Duration = Duration::from_secs(300);
/// How long a cancellation waits for its call to end. It is enough for the node that runs the call to hear of it.
const CANCEL_WAIT: Duration = Duration::from_secs(5);
/// How long the node that runs a call without a row waits for it to end, before it answers a cancellation.
const UNSTORED_CANCEL_WAIT: Duration = Duration::from_secs(1);

/// Checks how long a request wants to wait for a call or a run.
pub(crate) fn check_wait(wait: Duration) -> Result<()> {
    if wait > MAX_WAIT {
        return Err(Error::invalid(format!("`wait` may be {} seconds at most", MAX_WAIT.as_secs())));
    }
    Ok(())
}

/// A call, and the state of its row if it has one.
type Found = (Call, Option<CallState>);

/// Which calls to list.
#[derive(Debug, Default, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
#[non_exhaustive]
pub struct CallFilter {
    /// Only calls to this server, also through a toolset.
    pub server: Option<String>,
    /// Only calls of this tool, also through a toolset.
    pub tool: Option<String>,
    /// Only calls that this rule has matched.
    pub rule: Option<String>,
    /// Only the calls of this end user.
    pub user: Option<String>,
    /// Only calls with this status.
    #[param(inline)]
    pub status: Option<CallStatus>,
    /// Only the calls of this run.
    #[param(value_type = Option<String>)]
    pub run_id: Option<RunId>,
    /// Only calls that were made at or after this time.
    pub since: Option<DateTime<Utc>>,
    /// Only calls that were made before this time.
    pub until: Option<DateTime<Utc>>,
}

/// A request for one page, which both tables of calls answer.
pub(super) struct ListQuery<'a> {
    pub(super) filter: &'a CallFilter,
    /// The filter's user, or else the caller's. Naming the caller's lets Postgres use the index on users.
    pub(super) user: Option<&'a str>,
    pub(super) cursor: Option<&'a str>,
    pub(super) limit: i64,
    /// Whether the filter's server and tool are compared with a call's source, instead of what its caller has named.
    pub(super) by_source: bool,
}

impl Calls {
    /// Lists calls, the newest first. A plain call appears once it has ended.
    ///
    /// # Errors
    /// The caller lacks the scope `call`.
    pub async fn list(&self, caller: &Caller, filter: &CallFilter, paging: &Paging) -> Result<Page<Call>> {
        caller.require(Scope::Call)?;
        let user = filter.user.as_deref().or(caller.user.as_deref());
        let (cursor, limit) = (paging.id_cursor(CallId::PREFIX)?, paging.fetch()?);
        self.log.flush(Some(&caller.tenant.id)).await;

        let mut tx = self.db.begin_list(caller, &caller.memory()).await?;
        durable::prefer_ordered_scans(&mut tx).await?;
        let mut calls = Vec::new();
        // One query with an `OR` could use neither index.
        let names_tools = filter.server.is_some() || filter.tool.is_some();
        for by_source in [false].into_iter().chain(names_tools.then_some(true)) {
            let query = ListQuery { filter, user, cursor, limit, by_source };
            calls.extend(durable::list(&mut tx, &query).await?);
            calls.extend(log::list(&mut tx, &query, caller.tenant.settings.retention_days()).await?);
        }
        drop(tx);

        // A request that broke off while its call was being stored can be in both. The sort is stable, so the row wins.
        calls.sort_by(|a, b| b.id.cmp(&a.id));
        calls.dedup_by(|later, earlier| later.id == earlier.id);
        let mut page = paging.page(calls, |call| call.id.to_string())?;
        page.data.retain(|call| caller.may_see_call(&call.server, &call.tool, call.source.as_ref()));
        Ok(page)
    }

    /// Returns a call, after waiting up to `wait` for it to end or to need an action.
    ///
    /// # Errors
    /// The caller lacks the scope `call`, there is no such call, or `wait` is more than 5 minutes.
    pub async fn get(self: &Arc<Self>, caller: &Caller, id: &CallId, wait: Duration) -> Result<Call> {
        caller.require(Scope::Call)?;
        check_wait(wait)?;
        let call = self.wait_for(caller, id, wait, |call| call.status == CallStatus::RequiresAction).await?;
        // The caller's key may have been deleted during the wait.
        self.access.restore(&caller.stored()).await?;
        Ok(call)
    }

    /// Cancels a call, at its server too, and returns it. A call that has ended stays as it is.
    ///
    /// # Errors
    /// The caller lacks the scope `call`, or there is no such call.
    pub async fn cancel(self: &Arc<Self>, caller: &Caller, id: &CallId) -> Result<Call> {
        caller.require(Scope::Call)?;
        let (call, _) = self.find(caller, id, Duration::ZERO).await?;

        // A call that has not ended shows its arguments only if it has a row.
        let is_unstored = call.finished_at.is_none() && call.arguments.is_none();
        drop(call);
        let request = FindCall { id: id.clone(), cancel: true };
        if is_unstored && request.run(self, caller).await.is_none() {
            self.rpc.broadcast(caller, &request).await;
        }
        // It may have got a row in the meantime.
        self.request_cancel(&caller.tenant.id, id).await?;
        self.wait_for(caller, id, CANCEL_WAIT, |_| false).await
    }

    /// Returns the call once it has ended or `is_enough` accepts it, or when the time is up or the node drains.
    async fn wait_for(
        self: &Arc<Self>,
        caller: &Caller,
        id: &CallId,
        wait: Duration,
        is_enough: fn(&Call) -> bool,
    ) -> Result<Call> {
        let deadline = Instant::now() + wait;
        let mut updates = Subscription::new(self, caller, id);
        updates.poll_row();
        let patience = wait.min(ROOM_PATIENCE);
        loop {
            let (call, state) = self.find(caller, id, patience).await?;
            updates.known_state = state;
            let must_stop = Instant::now() >= deadline || self.lifecycle.is_draining();
            if call.finished_at.is_some() || is_enough(&call) || must_stop {
                return Ok(call);
            }
            drop(call);
            let _ = timeout_at(deadline, self.until_changed(caller, id, &mut updates)).await;
        }
    }

    /// Waits until the call may have changed. A call without a row is looked for in the nodes' memory after each poll,
    /// which needs no query.
    async fn until_changed(&self, caller: &Caller, id: &CallId, updates: &mut Subscription) {
        let request = FindCall { id: id.clone(), cancel: false };
        loop {
            updates.until_changed().await;
            if updates.known_state.is_some() || self.lifecycle.is_draining() {
                return;
            }
            if self.find_unstored(caller, id).is_none()
                && !self.rpc.broadcast(caller, &request).await.iter().any(|answer| matches!(answer, Ok(Some(_))))
            {
                return;
            }
        }
    }

    async fn find(self: &Arc<Self>, caller: &Caller, id: &CallId, patience: Duration) -> Result<Found> {
        let found = self.find_anywhere(caller, id, patience).await?;
        found
            .filter(|(call, _)| caller.may_see_call(&call.server, &call.tool, call.source.as_ref()))
            .ok_or_else(|| Error::not_found("call", id))
    }

    /// Memory is searched before the tables, because a call moves from the first to the second.
    async fn find_anywhere(
        self: &Arc<Self>,
        caller: &Caller,
        id: &CallId,
        patience: Duration,
    ) -> Result<Option<Found>> {
        let as_running = |record: CallRecord| (record.to_call(CallStatus::Running), None);
        let here = self.find_unstored(caller, id).map(|call| as_running(call.record));
        if let Some(found) = self.read_stored(caller, id, patience).await?.or(here) {
            return Ok(Some(found));
        }

        let request = FindCall { id: id.clone(), cancel: false };
        let (here, answers) = tokio::join!(request.run(self, caller), self.rpc.broadcast(caller, &request));
        let in_flight = here.or_else(|| answers.iter().find_map(|answer| answer.as_ref().ok()?.clone()));
        let found = self.read_stored(caller, id, patience).await?.or(in_flight.map(as_running));
        match answers.into_iter().find_map(Result::err) {
            // The node that did not answer may have the call.
            Some(error) if found.is_none() => Err(error),
            _ => Ok(found),
        }
    }

    async fn read_stored(self: &Arc<Self>, caller: &Caller, id: &CallId, patience: Duration) -> Result<Option<Found>> {
        let read = self.read_row(caller, id, patience).await?;
        if let Some(call) = &read.call {
            return Ok(Some((call.clone(), read.state)));
        }
        let logged = log::get(&mut self.db.begin(caller).await?, id, caller.tenant.settings.retention_days()).await?;
        Ok(logged.map(|call| (call, None)))
    }

    fn find_unstored(&self, caller: &Caller, id: &CallId) -> Option<UnstoredCall> {
        let call = self.unstored.lock().get(id)?.clone();
        let is_visible =
            call.record.tenant == caller.tenant.id && (caller.user.is_none() || call.record.user == caller.user);
        is_visible.then_some(call)
    }
}

/// Asks a node for a call that it is running without a row. A node that is not running it flushes its call log, since
/// the call may have just ended there.
#[derive(Serialize, Deserialize)]
pub(crate) struct FindCall {
    id: CallId,
    /// Whether to cancel the call too.
    cancel: bool,
}

impl Broadcast for FindCall {
    const NAME: &str = "find_call";
    type Handler = Calls;
    type Output = Option<CallRecord>;

    async fn run(&self, calls: &Calls, caller: &Caller) -> Option<CallRecord> {
        let mut watcher = calls.signals.watch(&self.id);
        let Some(call) = calls.find_unstored(caller, &self.id) else {
            calls.log.flush(Some(&caller.tenant.id)).await;
            return None;
        };
        if self.cancel {
            call.cancel.cancel();
            let is_end = |signal: Signal<Arc<Update>>| matches!(signal, Signal::Live(update) if matches!(*update, Update::Ended(_)));
            let ended = async { while !is_end(watcher.next().await) {} };
            let _ = timeout(UNSTORED_CANCEL_WAIT, ended).await;
        }
        Some(call.record)
    }
}
