//! Lists, reads, waits for and deletes runs.

use std::{sync::Arc, time::Duration};

use chrono::{DateTime, Utc};
use serde::Deserialize;
use tokio::time::{Instant, timeout};
use utoipa::IntoParams;

use super::{
    Run, RunEvents, RunStatus, Runs,
    feed::FeedMessage,
    follower::Follower,
    store::{self, required_tag},
};
use crate::{
    access::Caller,
    base::{Code, ConversationId, Error, Page, Paging, Result, RunId, Status},
    calls,
    cluster::{Signal, Watcher},
    settings::Scope,
};

/// Which runs to list.
#[derive(Debug, Default, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
#[non_exhaustive]
pub struct RunFilter {
    /// Only runs with this status.
    #[param(inline)]
    pub status: Option<RunStatus>,
    /// Only the runs of this end user.
    pub user: Option<String>,
    /// Only the runs of this conversation.
    #[param(value_type = Option<String>)]
    pub conversation: Option<ConversationId>,
    /// Only runs with this `provider/model`.
    pub model: Option<String>,
    /// Only runs that were started at or after this time.
    pub since: Option<DateTime<Utc>>,
    /// Only runs that were started before this time.
    pub until: Option<DateTime<Utc>>,
}

impl Runs {
    /// Lists runs, the newest first.
    ///
    /// # Errors
    /// The caller lacks the scope `run`.
    pub async fn list(&self, caller: &Caller, filter: &RunFilter, paging: &Paging) -> Result<Page<Run>> {
        caller.require(Scope::Run)?;
        let runs = store::list(&mut self.db.begin(caller).await?, caller, filter, paging).await?;
        paging.page(runs, |run| run.id.to_string())
    }

    /// Returns one run.
    ///
    /// # Errors
    /// The caller lacks the scope `run`, or there is no such run.
    pub async fn get(&self, caller: &Caller, id: &RunId) -> Result<Run> {
        caller.require(Scope::Run)?;
        store::get(&mut self.db.begin(caller).await?, id, required_tag(caller)).await
    }

    /// Fails unless the caller may see the run.
    pub(super) async fn status(&self, caller: &Caller, id: &RunId) -> Result<RunStatus> {
        caller.require(Scope::Run)?;
        store::status(&mut self.db.begin(caller).await?, id, required_tag(caller)).await
    }

    /// Streams a run's events, from the one after the stored event with the number `after` up to the run's last.
    ///
    /// # Errors
    /// The caller lacks the scope `run`, or there is no such run.
    pub async fn events(self: &Arc<Self>, caller: &Caller, id: &RunId, after: u32) -> Result<RunEvents> {
        self.status(caller, id).await?;
        Ok(Follower::after(self, caller, id, after.into()).into_stream())
    }

    /// Deletes a run that has ended, with its events. Its calls stay in the log, without their payloads.
    ///
    /// # Errors
    /// The caller lacks the scope `run`, there is no such run, it has not ended, or another run continues it.
    pub async fn delete(&self, caller: &Caller, id: &RunId) -> Result<()> {
        if !self.status(caller, id).await?.is_final() {
            return Err(Error::new(Code::Conflict, "the run has not ended; cancel it first"));
        }

        let mut tx = self.db.begin(caller).await?;
        if let Some(later) = store::successor(&mut tx, id).await? {
            return Err(Error::new(Code::Conflict, format!("the run {later} continues this one; delete that first")));
        }
        calls::detach_from_run(&mut tx, id).await?;
        store::delete(&mut tx, id).await?;
        caller.audit("run.deleted", id).write(&mut tx).await?;
        tx.commit().await
    }

    /// Returns the run once its status is a wanted one, `max_wait` has passed, or this node is stopping and cannot wait
    /// any longer. Until then, retryable errors are retried.
    pub(super) async fn wait_for(
        &self,
        caller: &Caller,
        id: &RunId,
        max_wait: Duration,
        is_wanted: fn(RunStatus) -> bool,
    ) -> Result<Run> {
        let mut watcher = self.feed.watch(id);
        let since = Instant::now();
        let must_return = |status| since.elapsed() >= max_wait || self.should_stop_waiting(id, status);
        // A graceful stop waits for as long as this token exists.
        let _task_token = self.lifecycle.tasks.token();

        loop {
            let read = match self.status(caller, id).await {
                Ok(status) if is_wanted(status) || must_return(status) => self.get(caller, id).await.map(Some),
                Ok(_) => Ok(None),
                Err(error) => Err(error),
            };
            match read {
                Ok(Some(run)) => return Ok(run),
                Err(error) if !error.retryable || must_return(RunStatus::Running) => return Err(error),
                Ok(None) | Err(_) => {}
            }

            let time_left = max_wait.saturating_sub(since.elapsed());
            let _ = timeout(time_left, self.until_status_may_have_changed(id, &mut watcher)).await;
        }
    }

    async fn until_status_may_have_changed(&self, id: &RunId, watcher: &mut Watcher<RunId, Arc<FeedMessage>>) {
        loop {
            let may_have_changed = match watcher.next().await {
                Signal::Live(message) => matches!(*message, FeedMessage::Released),
                Signal::Poll => !self.feed.is_local(id),
                Signal::Changed => true,
            };
            if may_have_changed {
                return;
            }
        }
    }
}
