//! Continues a run that this node has claimed: one that was queued, or one whose worker has stopped.
//!
//! A run that finds no room in the node's memory drops all that it holds, keeps its lease, and is read again once there
//! is room for the whole of it. A run that waits therefore holds nothing that another run could be waiting for.

use std::sync::Arc;

use tokio::time::sleep;

use super::{
    Runs,
    executor::{Ending, Executor, Suspended},
    journal::Journal,
    loading::{self, LoadedRun},
    store,
    writer::{AfterCommit, Writer},
};
use crate::{
    access::StoredCaller,
    actions::{self, ActionStatus},
    base::{Code, Error, OUTAGE_RETRY_PAUSE, Result, RunId},
    calls,
    cluster::Claim,
    limits::Room,
    tenants,
};

/// A run is given up after this many recoveries, so that a run which crashes its worker cannot do so for ever.
const MAX_RECOVERIES: i32 = 20;

impl Runs {
    /// Executes the run until it ends or is released. After an error the lease runs out, and the run is claimed again.
    pub(crate) async fn take_over(self: Arc<Self>, claim: Claim<RunId>) -> Result<()> {
        let Some(run) = store::claimed(&mut self.db.begin_step(&claim.tenant, &claim.user).await?, &claim.id).await?
        else {
            return Ok(());
        };
        let room = Room::new(&self.memory.share(&claim.tenant).of_user(run.user.as_deref().unwrap_or_default()));
        let writer = Writer::new(self.clone(), claim, run.user.clone(), room);

        let claim = &writer.claim;
        if claim.attempts > MAX_RECOVERIES {
            return give_up(writer).await;
        }
        if claim.lease_had_expired {
            let tenant = tenants::name_for_log(&self.db, &claim.tenant).await;
            tracing::warn!(tenant, run = %claim.id, recoveries = claim.attempts, "recovering a run whose worker has stopped");
        }
        if run.cancel_requested {
            claim.lease.cancel_requested().cancel();
        }
        execute(writer, run.caller()?, None).await
    }
}

/// Executes a run whose lease this node holds. `unstarted` is for a run that is new and continues no other, so that
/// nothing has to be read.
pub(super) async fn execute(mut writer: Writer, caller: StoredCaller, mut unstarted: Option<LoadedRun>) -> Result<()> {
    let mut is_first_load = true;
    let mut ending = None;
    loop {
        let loaded = match unstarted.take() {
            Some(run) => Ok(run),
            None => load(&mut writer).await,
        };
        match loaded {
            Ok(LoadedRun { request, journal, previous }) => {
                writer.resume_with(journal);
                let mut executor = Executor::new(writer, request, caller.clone(), previous);
                if std::mem::take(&mut is_first_load) {
                    executor.discard_interrupted_turn().await;
                }
                let Some(suspended) = executor.run(ending).await? else { return Ok(()) };
                Suspended { writer, ending } = suspended;
            }
            Err(_) if writer.room.is_lacking() => {}
            Err(error) if error.code == Code::TooLarge => return end_unread(writer, Ending::Failed(error)).await,
            Err(error) if error.code == Code::Unavailable && !writer.runs.lifecycle.is_halting() => {
                writer.room.keep_nothing();
                sleep(OUTAGE_RETRY_PAUSE).await;
                continue;
            }
            Err(error) => return Err(error),
        }

        let lease_lost = writer.claim.lease.lost();
        let cancel_requested = writer.claim.lease.cancel_requested();
        let lifecycle = writer.runs.lifecycle.clone();
        tokio::select! {
            biased;
            () = writer.room.wait() => {}
            () = lease_lost.cancelled() => return Ok(()),
            () = cancel_requested.cancelled() => return end_unread(writer, Ending::Cancelled).await,
            () = lifecycle.draining.cancelled() => return requeue_unread(writer).await,
        }
    }
}

async fn load(writer: &mut Writer) -> Result<LoadedRun> {
    let Writer { runs, claim, room, .. } = writer;
    let mut tx = runs.db.begin_step(&claim.tenant, &claim.user).await?;
    let mut run = loading::load(&mut tx, &claim.id, room).await?;
    let stored = store::summary(&mut tx, &claim.id).await?;
    tx.commit().await?;

    // Replaying the journal restores all of the summary but these two totals.
    run.journal.summary.result_bytes = stored.result_bytes;
    run.journal.summary.active_ms = stored.active_ms;
    Ok(run)
}

/// Gives the writer only what it needs to release the run.
async fn resume_without_entries(writer: &mut Writer) -> Result<()> {
    let Writer { runs, claim, .. } = &*writer;
    let mut tx = runs.db.begin_step(&claim.tenant, &claim.user).await?;
    let length = store::count_events(&mut tx, &claim.id).await?;
    let summary = store::summary(&mut tx, &claim.id).await?;
    writer.resume_with(Journal::without_entries(length, summary));
    Ok(())
}

async fn requeue_unread(mut writer: Writer) -> Result<()> {
    resume_without_entries(&mut writer).await?;
    writer.commit(AfterCommit::Requeue).await.map(drop)
}

/// Ends a run without reading its journal. Its calls and logins are cancelled first.
async fn end_unread(mut writer: Writer, ending: Ending) -> Result<()> {
    writer.room.release();
    cancel_all(&writer).await?;
    resume_without_entries(&mut writer).await?;
    let status = ending.apply_to(&mut writer.journal.summary);
    writer.commit(AfterCommit::End(status)).await.map(drop)
}

/// Cancels all that the run waits for, and waits until its calls have ended.
async fn cancel_all(writer: &Writer) -> Result<()> {
    let Writer { runs, claim: Claim { tenant, id, .. }, .. } = writer;
    let mut changes = runs.watch_calls(tenant, id);
    loop {
        let mut tx = runs.db.begin_for(tenant).await?;
        let wakes = store::wake_count(&mut tx, id).await?;
        let unfinished = calls::unfinished_of_run(&mut tx, id).await?;
        let logins = actions::start_logins_of_runs(&mut tx, std::slice::from_ref(id)).await?;
        drop(tx);

        for login in logins.iter().filter(|login| login.status == ActionStatus::Pending) {
            runs.inbox.withdraw(tenant, &login.id).await?;
        }
        if unfinished.is_empty() {
            return Ok(());
        }
        for call in &unfinished {
            runs.calls.request_cancel(tenant, call).await?;
        }
        runs.lifecycle.halting.run_until_cancelled(changes.since(wakes)).await.ok_or_else(Error::stopping)?;
    }
}

/// Fails a run without reading its journal, because reading it may be what crashes the run's workers.
async fn give_up(writer: Writer) -> Result<()> {
    let tenant = tenants::name_for_log(&writer.runs.db, &writer.claim.tenant).await;
    let run = writer.claim.id.clone();
    let error = Error::new(Code::Internal, format!("the run was given up after {MAX_RECOVERIES} recoveries"));
    end_unread(writer, Ending::Failed(error)).await?;
    tracing::warn!(tenant, %run, "gave up a run after {MAX_RECOVERIES} recoveries");
    Ok(())
}
