//! Lists, reads, waits for and deletes runs.

use std::{sync::Arc, time::Duration};

use chrono::{DateTime, Utc};
use serde::Deserialize;
use tokio::time::{Instant, sleep};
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
    limits::{ROOM_PATIENCE, Room},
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
    /// The caller lacks the scope `run`, or has no room in the node's memory for the page.
    pub async fn list(&self, caller: &Caller, filter: &RunFilter, paging: &Paging) -> Result<Page<Run>> {
        caller.require(Scope::Run)?;
        let mut room = Room::new(&caller.memory());
        let mut tx = self.db.begin_list(caller, room.share()).await?;
        let page = store::list(&mut tx, caller, filter, paging, &mut room).await;
        page.map_err(|error| self.limiter.refusal_by(&room).unwrap_or(error))
    }

    /// Returns one run.
    ///
    /// # Errors
    /// The caller lacks the scope `run`, there is no such run, or the caller has no room in the node's memory for it.
    pub async fn get(&self, caller: &Caller, id: &RunId) -> Result<Run> {
        self.read(caller, id, Duration::ZERO).await
    }

    /// Returns a run, after waiting up to `wait` for it to end or to need an action.
    ///
    /// # Errors
    /// Those of [`Runs::get`], or `wait` is more than 5 minutes.
    pub async fn get_at_rest(&self, caller: &Caller, id: &RunId, wait: Duration) -> Result<Run> {
        if wait.is_zero() {
            return self.get(caller, id).await;
        }
        calls::check_wait(wait)?;
        let run = self.wait_for(caller, id, wait, |status| !status.is_under_way()).await?;
        // The caller's key may have been deleted during the wait.
        self.access.restore(&caller.stored()).await?.require(Scope::Run)?;
        Ok(run)
    }

    /// If there is no room for the run, it waits up to `patience`, and then fails with `overloaded`.
    async fn read(&self, caller: &Caller, id: &RunId, patience: Duration) -> Result<Run> {
        caller.require(Scope::Run)?;
        let mut room = Room::new(&caller.memory());
        loop {
            let outcome = store::get(&mut self.db.begin(caller).await?, id, required_tag(caller), &mut room).await;
            if !room.is_lacking() {
                return outcome;
            }
            self.limiter.wait_for_room(&mut room, patience, &self.lifecycle).await?;
        }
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

    /// Like [`Runs::wait_for`] without a time limit, for a run that this caller has started since `watcher` subscribed.
    /// A short run that ends on this node is not read again.
    pub(super) async fn wait_for_new(
        &self,
        caller: &Caller,
        id: &RunId,
        mut watcher: Watcher<RunId, Arc<FeedMessage>>,
        is_wanted: fn(RunStatus) -> bool,
    ) -> Result<Run> {
        let _task_token = self.lifecycle.tasks.token();
        let mut row = self.polls.watch(&caller.tenant.id, id);
        tokio::select! {
            ended = until_released(&mut watcher) => {
                if let Some(run) = ended {
                    return Ok(run);
                }
            }
            () = row.until(|state| is_wanted(state.status)) => {}
        }
        drop((watcher, row));
        self.wait_for(caller, id, Duration::MAX, is_wanted).await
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
        let mut watcher = self.feed.watch(id, caller.memory());
        let mut row = self.polls.watch(&caller.tenant.id, id);
        let since = Instant::now();
        let must_return = |status| since.elapsed() >= max_wait || self.should_stop_waiting(id, status);
        // A graceful stop waits for as long as this token exists.
        let _task_token = self.lifecycle.tasks.token();

        loop {
            let patience = max_wait.saturating_sub(since.elapsed()).min(ROOM_PATIENCE);
            let read = match self.status(caller, id).await {
                Ok(status) if is_wanted(status) || must_return(status) => {
                    self.read(caller, id, patience).await.map(Some)
                }
                Ok(_) => Ok(None),
                Err(error) => Err(error),
            };
            let has_failed = read.is_err();
            match read {
                Ok(Some(run)) => return Ok(run),
                Err(error) if !error.retryable || must_return(RunStatus::Running) => return Err(error),
                Ok(None) | Err(_) => {}
            }

            let time_left = max_wait.saturating_sub(since.elapsed());
            tokio::select! {
                () = sleep(time_left) => {}
                _ = until_released(&mut watcher) => {}
                () = row.until(|state| has_failed || is_wanted(state.status)) => {}
            }
        }
    }
}

/// Waits until a worker may have released the run. Returns the run if the feed has brought it.
async fn until_released(watcher: &mut Watcher<RunId, Arc<FeedMessage>>) -> Option<Run> {
    loop {
        let Signal::Live(message) = watcher.next().await else { return None };
        match &*message {
            FeedMessage::Ended(run, _) => return Some(Run::clone(run)),
            FeedMessage::Released => return None,
            _ => {}
        }
    }
}
