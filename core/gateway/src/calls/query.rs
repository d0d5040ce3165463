//! Reading the call log, and cancelling a call.

use std::{sync::Arc, time::Duration};

use chrono::{DateTime, Utc};
use serde::Deserialize;
use tokio::time::{Instant, timeout_at};
use utoipa::IntoParams;

use super::{
    Call, CallStatus, FindCall, cancelled,
    store::{self, LISTED_BYTES, select_calls},
    watch::Live,
};
use crate::{
    Error, Gateway, Page, Paging, Result,
    access::{Caller, Scope},
    cluster::{Signal, Wake, hop::Inquiry},
    db,
    tenants::TenantId,
};

const MAX_WAIT: Duration = Duration::from_secs(300);
/// Long enough for the node that has the call to hear of it.
const CANCEL_WAIT: Duration = Duration::from_secs(5);

/// Which calls are meant.
#[derive(Debug, Default, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
#[non_exhaustive]
pub struct CallFilter {
    /// Only those to this server.
    pub server: Option<String>,
    /// Only those of this tool.
    pub tool: Option<String>,
    /// Only those of this end user.
    pub user: Option<String>,
    /// Only those with this status.
    #[param(inline)]
    pub status: Option<CallStatus>,
    /// Only those of this run.
    pub run_id: Option<String>,
    /// Only those made at or after this time.
    pub since: Option<DateTime<Utc>>,
    /// Only those made before this time.
    pub until: Option<DateTime<Utc>>,
}

impl Gateway {
    /// Lists calls, the newest first. A plain call is there once it has ended.
    ///
    /// # Errors
    /// The caller lacks `call`.
    pub async fn list_calls(&self, caller: &Caller, filter: &CallFilter, paging: &Paging) -> Result<Page<Call>> {
        caller.require(Scope::Call)?;
        self.calls.log.flush().await;
        let query = select_calls!(
            "calls",
            "WHERE ($2::text IS NULL OR id < $2) AND ($3::text IS NULL OR server = $3)
               AND ($4::text IS NULL OR tool = $4) AND ($5::text IS NULL OR end_user = $5)
               AND ($6::text IS NULL OR status = $6) AND ($7::text IS NULL OR run_id = $7)
               AND ($8::timestamptz IS NULL OR id >= first_call_id($8))
               AND ($9::timestamptz IS NULL OR id < first_call_id($9))
             ORDER BY id DESC LIMIT $10"
        );
        // Planned anew each time, so that the filters which are set can use their indexes.
        let query =
            query.persistent(false).bind(LISTED_BYTES).bind(&paging.cursor).bind(&filter.server).bind(&filter.tool);
        let query = query.bind(filter.user.as_deref().or(caller.user.as_deref())).bind(filter.status.map(db::word));
        let query = query.bind(&filter.run_id).bind(filter.since).bind(filter.until).bind(paging.fetch()?);
        let mut tx = self.db.begin(caller).await?;
        // The planner takes two filters to match few rows, and would collect them all where it can stop at a full page.
        sqlx::raw_sql("SET LOCAL enable_bitmapscan = off").execute(&mut *tx).await?;
        let rows = query.fetch_all(&mut *tx).await?;
        let mut page = paging.page(store::with_actions(&mut tx, rows, LISTED_BYTES).await?, |call| call.id.clone())?;
        page.data.retain(|call| caller.may_call(&call.server, &call.tool));
        Ok(page)
    }

    /// Gives a call, after waiting up to `wait` for it to end or to need an action.
    ///
    /// # Errors
    /// The caller lacks `call`, there is no such call, or `wait` is more than 5 minutes.
    pub async fn get_call(&self, caller: &Caller, id: &str, wait: Duration) -> Result<Call> {
        caller.require(Scope::Call)?;
        if wait > MAX_WAIT {
            return Err(Error::invalid(format!("`wait` may be {} seconds at most", MAX_WAIT.as_secs())));
        }
        let call = self.await_call(caller, id, wait, |call| call.status == CallStatus::RequiresAction).await?;
        // Its key may have been deleted while it waited.
        self.restore(&caller.stored()).await.map(|_| call)
    }

    async fn await_call(&self, caller: &Caller, id: &str, wait: Duration, suffices: fn(&Call) -> bool) -> Result<Call> {
        let (mut watcher, deadline) = (self.calls.signals.watch(id), Instant::now() + wait);
        loop {
            let call = self.find_call(caller, id).await?;
            if call.finished_at.is_some() || suffices(&call) || Instant::now() >= deadline || self.is_stopping() {
                return Ok(call);
            }
            let changed =
                async { while matches!(watcher.next().await, Signal::Live(it) if matches!(*it, Live::Frame(_))) {} };
            let _ = timeout_at(deadline, changed).await;
        }
    }

    async fn find_call(&self, caller: &Caller, id: &str) -> Result<Call> {
        let unstored = self.calls.find_unstored(caller, id).map(|(record, _)| record);
        let read = async || store::get(&mut self.db.begin(caller).await?, id).await;
        let mut call = read().await?.or(unstored.map(|record| record.shown(CallStatus::Running)));
        if call.is_none() {
            let find = FindCall { id: id.to_owned(), cancel: false };
            let (here, elsewhere) = tokio::join!(find.run(self, caller), self.ask_peers(caller, &find));
            let found = elsewhere.iter().flatten().fold(here, |found, other| found.or(other.clone()));
            call = read().await?.or(found.map(|record| record.shown(CallStatus::Running)));
            // The node that has not answered may have it.
            if let Some(error) = elsewhere.into_iter().find_map(Result::err).filter(|_| call.is_none()) {
                return Err(error);
            }
        }
        call.filter(|call| caller.may_call(&call.server, &call.tool)).ok_or_else(|| Error::not_found("call", id))
    }

    /// Cancels a call, at its server too, and gives it. One that has ended stays as it is.
    ///
    /// # Errors
    /// The caller lacks `call`, or there is no such call.
    pub async fn cancel_call(self: &Arc<Self>, caller: &Caller, id: &str) -> Result<Call> {
        caller.require(Scope::Call)?;
        let (call, cancel) = (self.find_call(caller, id).await?, FindCall { id: id.to_owned(), cancel: true });
        if call.finished_at.is_none() && call.arguments.is_none() && cancel.run(self, caller).await.is_none() {
            self.ask_peers(caller, &cancel).await;
        }
        self.request_cancel(&caller.tenant.id, id).await?;
        self.await_call(caller, id, CANCEL_WAIT, |_| false).await
    }

    /// Ends a stored call that nobody holds, or tells its holder to.
    pub(crate) async fn request_cancel(self: &Arc<Self>, tenant: &TenantId, id: &str) -> Result<()> {
        let mut tx = self.db.begin_for(tenant).await?;
        let Some(token) = store::lock(&mut tx, id).await? else {
            return store::finish(&mut tx, id, &Err(cancelled(false))).await?.commit(self, tx).await;
        };
        sqlx::query("UPDATE calls SET cancel_requested = true WHERE id = $1").bind(id).execute(&mut *tx).await?;
        tx.commit().await.map(|()| self.wake(Wake::Cancel(token)))
    }
}
