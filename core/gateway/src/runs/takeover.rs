//! Continues a run that this node has claimed: one that was queued, or one whose worker has stopped.

use std::{sync::Arc, time::Duration};

use super::{
    RunStatus, Runs,
    conversation::{self, LoadedRun},
    executor::Executor,
    journal::Journal,
    store,
    writer::{AfterCommit, Writer},
};
use crate::{
    base::{Code, Error, Result, RunId},
    calls::{self, Call},
    cluster::Claim,
    tenants,
};

/// A run is given up after this many recoveries, so that a run which crashes its worker cannot do so for ever.
const MAX_RECOVERIES: i32 = 20;

impl Runs {
    /// Executes the run until it ends or is released. After an error the lease runs out, and the run is claimed again.
    pub(crate) async fn take_over(self: Arc<Self>, claim: Claim<RunId>) -> Result<()> {
        let mut tx = self.db.begin_for(&claim.tenant).await?;
        let Some(run) = store::claimed(&mut tx, &claim.id).await? else { return Ok(()) };

        if claim.attempts > MAX_RECOVERIES {
            let journal = Journal::without_entries(store::count_events(&mut tx, &claim.id).await?, run.summary);
            let calls = calls::of_runs(&mut tx, std::slice::from_ref(&claim.id), 0).await?;
            drop(tx);
            return give_up(Writer::new(self, claim, run.user, journal, Duration::ZERO), &calls).await;
        }

        let LoadedRun { request, mut journal, previous } = conversation::load(&mut tx, &claim.id).await?;
        drop(tx);
        if claim.lease_had_expired {
            let tenant = tenants::name_for_log(&self.db, &claim.tenant).await;
            tracing::warn!(tenant, run = %claim.id, recoveries = claim.attempts, "recovering a run whose worker has stopped");
        }
        if run.cancel_requested {
            claim.lease.cancel_requested().cancel();
        }

        // Replaying the journal restores all of the summary but these two totals.
        journal.summary.result_bytes = run.summary.result_bytes;
        let active_time = Duration::from_millis(run.summary.active_ms);

        let writer = Writer::new(self, claim, run.user.clone(), journal, active_time);
        let mut executor = Executor::new(writer, request, run.caller()?, previous);
        drop(run);
        executor.discard_interrupted_turn();
        executor.run().await
    }
}

/// Fails a run without reading its journal, because reading it may be what crashes the run's workers.
async fn give_up(mut writer: Writer, calls: &[Call]) -> Result<()> {
    for call in calls {
        writer.runs.calls.request_cancel(&writer.claim.tenant, &call.id).await?;
    }

    let error = Error::new(Code::Internal, format!("the run was given up after {MAX_RECOVERIES} recoveries"));
    writer.journal.summary.error = Some(error.into());
    writer.commit(AfterCommit::End(RunStatus::Failed)).await?;

    let claim = &writer.claim;
    let tenant = tenants::name_for_log(&writer.runs.db, &claim.tenant).await;
    tracing::warn!(tenant, run = %claim.id, "gave up a run after {MAX_RECOVERIES} recoveries");
    Ok(())
}
