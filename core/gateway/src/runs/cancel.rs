//! Cancels runs. A cancellation only sets a flag in the run's row. The run's worker then ends the run.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{Run, RunStatus, Runs, store};
use crate::{
    access::Caller,
    actions,
    base::{Code, Error, Result, RunId, Status, TenantId},
    cluster::Wake,
};

/// How long to wait for a cancelled run to end. It is long enough for the run's worker to hear of the cancellation.
const CANCEL_WAIT: Duration = Duration::from_secs(5);
/// How often [`Runs::stop_runs_of_user`] checks whether the runs have ended.
const POLL_INTERVAL: Duration = Duration::from_millis(250);

impl Runs {
    /// Cancels a run and its calls, and returns the run. A run that has ended stays as it is.
    ///
    /// # Errors
    /// The caller lacks the scope `run`, or there is no such run.
    pub async fn cancel(&self, caller: &Caller, id: &RunId) -> Result<Run> {
        self.status(caller, id).await?;

        let mut tx = self.db.begin(caller).await?;
        let token = store::request_cancel(&mut tx, id).await?;
        store::wake(&mut tx, id).await?;
        tx.commit().await?;

        self.cluster.wake(token.map_or(Wake::Work, Wake::Cancel));
        self.wait_for(caller, id, CANCEL_WAIT, RunStatus::is_final).await
    }

    /// Declines all that a run waits for, cancels it, and waits until it has ended. A run that is working is left alone.
    pub(super) async fn end_for_new_message(&self, caller: &Caller, id: &RunId) -> Result<()> {
        let mut tx = self.db.begin(caller).await?;
        let pending = actions::pending_of_run(&mut tx, id).await?;
        if !pending.is_empty() {
            self.inbox.decline(&mut tx, caller, &pending, "the user has sent a new message instead").await?;
            let token = store::request_cancel(&mut tx, id).await?;
            tx.commit().await?;
            self.cluster.wake(token.map_or(Wake::Work, Wake::Cancel));
        } else {
            // A user who has pressed Stop often sends the next message at once.
            let is_cancelled = store::claimed(&mut tx, id).await?.is_some_and(|run| run.cancel_requested);
            drop(tx);
            if !is_cancelled && !self.status(caller, id).await?.is_final() {
                let detail = format!("the conversation's run {id} is still going; wait for it, or cancel it");
                return Err(Error::new(Code::Conflict, detail));
            }
        }

        if self.wait_for(caller, id, CANCEL_WAIT, RunStatus::is_final).await?.status.is_final() {
            return Ok(());
        }
        Err(Error::new(Code::InProgress, format!("the conversation's run {id} is being cancelled; try again")))
    }

    /// Cancels an end user's queued and running runs, and waits up to [`CANCEL_WAIT`] until no worker holds one.
    pub(crate) async fn stop_runs_of_user(&self, tenant: &TenantId, user: &str) -> Result<()> {
        let since = Instant::now();
        loop {
            let mut tx = self.db.begin_for(tenant).await?;
            let tokens = store::request_cancel_of_user(&mut tx, user).await?;
            tx.commit().await?;
            if tokens.is_empty() || since.elapsed() >= CANCEL_WAIT {
                return Ok(());
            }

            for token in tokens {
                self.cluster.wake(Wake::Cancel(token));
            }
            sleep(POLL_INTERVAL).await;
        }
    }
}
