//! Reading, following, cancelling and deleting runs.

use std::{sync::Arc, time::Duration};

use chrono::{DateTime, Utc};
use serde::Deserialize;
use tokio::time::{Instant, sleep, timeout};
use utoipa::IntoParams;

use super::{
    Run, RunStatus,
    feed::Live,
    follower::Follower,
    store::{self, only_mark, select_runs},
};
use crate::{
    Code, Error, Frames, Gateway, Page, Paging, Result,
    access::{Caller, Scope},
    audit,
    calls::{self, LISTED_BYTES},
    cluster::{Signal, Wake},
    db,
    tenants::TenantId,
};

/// Long enough for the node that has the run to hear of it.
const CANCEL_WAIT: Duration = Duration::from_secs(5);
/// How often an erasure looks whether the runs that it has cancelled have ended.
const STOP_POLL: Duration = Duration::from_millis(250);

/// Which runs are meant.
#[derive(Debug, Default, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
#[non_exhaustive]
pub struct RunFilter {
    /// Only those with this status.
    #[param(inline)]
    pub status: Option<RunStatus>,
    /// Only those of this end user.
    pub user: Option<String>,
    /// Only those of this conversation.
    pub conversation: Option<String>,
    /// Only those of this `provider/model`.
    pub model: Option<String>,
    /// Only those started at or after this time.
    pub since: Option<DateTime<Utc>>,
    /// Only those started before this time.
    pub until: Option<DateTime<Utc>>,
}

impl Gateway {
    /// Lists runs, the newest first.
    ///
    /// # Errors
    /// The caller lacks `run`.
    pub async fn list_runs(&self, caller: &Caller, filter: &RunFilter, paging: &Paging) -> Result<Page<Run>> {
        caller.require(Scope::Run)?;
        let query = select_runs!(
            "WHERE ($2::text IS NULL OR id < $2) AND ($3::text IS NULL OR status = $3)
               AND ($4::text IS NULL OR end_user = $4) AND ($5::text IS NULL OR conversation = $5)
               AND ($6::text IS NULL OR model = $6) AND ($7::timestamptz IS NULL OR created_at >= $7)
               AND ($8::timestamptz IS NULL OR created_at < $8) AND ($9::text IS NULL OR starts_with(mark, $9))
             ORDER BY id DESC LIMIT $10"
        );
        let query = query.persistent(false).bind(LISTED_BYTES).bind(&paging.cursor).bind(filter.status.map(db::word));
        let query = query.bind(filter.user.as_deref().or(caller.user.as_deref())).bind(&filter.conversation);
        let query = query.bind(&filter.model).bind(filter.since).bind(filter.until);
        let mut tx = self.db.begin(caller).await?;
        let rows = query.bind(only_mark(caller)).bind(paging.fetch()?).fetch_all(&mut *tx).await?;
        paging.page(store::with_calls(&mut tx, &rows, LISTED_BYTES).await?, |run| run.id.clone())
    }

    /// Gives one run.
    ///
    /// # Errors
    /// The caller lacks `run`, or there is no such run.
    pub async fn get_run(&self, caller: &Caller, id: &str) -> Result<Run> {
        caller.require(Scope::Run)?;
        store::get(&mut self.db.begin(caller).await?, id, only_mark(caller))
            .await?
            .ok_or_else(|| Error::not_found("run", id))
    }

    async fn run_status(&self, caller: &Caller, id: &str) -> Result<RunStatus> {
        caller.require(Scope::Run)?;
        let status = store::status(&mut self.db.begin(caller).await?, id, only_mark(caller)).await?;
        status.ok_or_else(|| Error::not_found("run", id))
    }

    /// Gives a run once its status `suffices`, `wait` has passed, or this node is stopping and gives up on it.
    pub(super) async fn await_run(
        &self,
        caller: &Caller,
        id: &str,
        wait: Duration,
        suffices: fn(RunStatus) -> bool,
    ) -> Result<Run> {
        let (mut watcher, since) = (self.runs.feed.watch(id), Instant::now());
        let _awaited_by_a_stop = self.tasks.token();
        loop {
            let is_over = |status| since.elapsed() >= wait || self.gives_up_on(id, status);
            let read = match self.run_status(caller, id).await {
                Ok(status) if suffices(status) || is_over(status) => self.get_run(caller, id).await.map(Some),
                other => other.map(|_| None),
            };
            match read {
                Ok(Some(run)) => return Ok(run),
                Err(error) if !error.retryable || is_over(RunStatus::Running) => return Err(error),
                _ => {}
            }
            let released = async {
                loop {
                    match watcher.next().await {
                        Signal::Live(live) if !matches!(*live, Live::Released) => {}
                        Signal::Poll if self.runs.is_here(id) => {}
                        _ => return,
                    }
                }
            };
            let _ = timeout(wait.saturating_sub(since.elapsed()), released).await;
        }
    }

    /// Streams a run's [`RunEvent`](super::RunEvent)s after the stored one with the id `after`, up to its last.
    ///
    /// # Errors
    /// The caller lacks `run`, or there is no such run.
    pub async fn run_events(self: &Arc<Self>, caller: &Caller, id: &str, after: u32) -> Result<Frames> {
        self.run_status(caller, id).await?;
        Ok(self.while_admitted(caller, Follower::new(self, caller, id, after.into()).frames()))
    }

    /// Cancels a run and its calls, and gives it. One that has ended stays as it is.
    ///
    /// # Errors
    /// The caller lacks `run`, or there is no such run.
    pub async fn cancel_run(&self, caller: &Caller, id: &str) -> Result<Run> {
        self.run_status(caller, id).await?;
        let mut tx = self.db.begin(caller).await?;
        let mark = sqlx::query_scalar::<_, Option<String>>(
            "UPDATE runs SET cancel_requested = true WHERE id = $1 RETURNING lease_token",
        );
        let token = mark.bind(id).fetch_optional(&mut *tx).await?.flatten();
        store::wake(&mut tx, id).await?;
        tx.commit().await?;
        self.wake(token.map_or(Wake::Work, Wake::Cancel));
        self.await_run(caller, id, CANCEL_WAIT, RunStatus::has_ended).await
    }

    /// Cancels a user's queued and running runs, and waits up to [`CANCEL_WAIT`] until no worker has one.
    pub(crate) async fn stop_runs_of(&self, tenant: &TenantId, user: &str) -> Result<()> {
        let since = Instant::now();
        loop {
            let mut tx = self.db.begin_for(tenant).await?;
            let mark = sqlx::query_scalar(
                "UPDATE runs SET cancel_requested = true WHERE end_user = $1 AND status IN ('queued', 'running')
                 RETURNING lease_token",
            );
            let leases: Vec<Option<String>> = mark.bind(user).fetch_all(&mut *tx).await?;
            tx.commit().await?;
            let tokens: Vec<_> = leases.into_iter().flatten().collect();
            if tokens.is_empty() || since.elapsed() >= CANCEL_WAIT {
                return Ok(());
            }
            tokens.into_iter().for_each(|token| self.wake(Wake::Cancel(token)));
            sleep(STOP_POLL).await;
        }
    }

    /// Deletes a run that has ended, with its events. Its calls stay in the log, without their payloads.
    ///
    /// # Errors
    /// The caller lacks `run`, there is no such run, it has not ended, or another continues it.
    pub async fn delete_run(&self, caller: &Caller, id: &str) -> Result<()> {
        if !self.run_status(caller, id).await?.has_ended() {
            return Err(Error::new(Code::Conflict, "the run has not ended; cancel it first"));
        }
        let mut tx = self.db.begin(caller).await?;
        let later = sqlx::query_scalar::<_, String>("SELECT id FROM runs WHERE previous_run = $1").bind(id);
        if let Some(later) = later.fetch_optional(&mut *tx).await? {
            return Err(Error::new(Code::Conflict, format!("the run {later} continues this one; delete that first")));
        }
        calls::detach_from_run(&mut tx, id).await?;
        sqlx::query("DELETE FROM runs WHERE id = $1").bind(id).execute(&mut *tx).await?;
        audit::Change::by(caller, "run.deleted", id).write(&mut tx).await?;
        tx.commit().await
    }
}
