//! A node's background loops.

use std::{sync::Arc, time::Duration};

use tokio::time::{sleep, timeout};

use crate::{Code, Error, Gateway, Result, actions, calls, runs, tenants::retention, usage, webhooks};

const SECOND: Duration = Duration::from_secs(1);
/// Durable calls and runs that one node works on at once.
const MAX_LEASES: usize = 10_000;
const CLAIM_BATCH: usize = 64;

pub(crate) fn start(gateway: &Arc<Gateway>) {
    every(gateway, SECOND, |gateway| async move { gateway.poll_changes().await });
    every(gateway, gateway.leases.duration / 4, |gateway| async move { gateway.leases.renew(&gateway.db).await });
    every(gateway, SECOND / 2, |gateway| async move {
        gateway.sessions.close_idle();
        Ok(())
    });
    every(gateway, SECOND, |gateway| async move { actions::expire_overdue(&gateway).await });
    every(gateway, 5 * SECOND, |gateway| async move { actions::settle_logins(&gateway, None).await });
    every(gateway, Duration::ZERO, webhooks::dispatch);
    every(gateway, 60 * SECOND, |gateway| async move {
        gateway.prune_changes().await?;
        usage::fold(&gateway).await?;
        retention::sweep(&gateway).await
    });
    every(gateway, Duration::ZERO, |gateway| async move {
        let claimed = claim(&gateway).await;
        if !matches!(claimed, Ok(CLAIM_BATCH..)) {
            let _ = timeout(SECOND, gateway.work_waiting.notified()).await;
        }
        claimed.map(drop)
    });
}

fn every<F: Future<Output = Result<()>> + Send + 'static>(
    gateway: &Arc<Gateway>,
    pause: Duration,
    step: fn(Arc<Gateway>) -> F,
) {
    let gateway = gateway.clone();
    tokio::spawn(gateway.stopped.clone().run_until_cancelled_owned(async move {
        loop {
            // Its error has been logged, and the next turn tries again.
            let _ = tokio::spawn(gateway.stopped.clone().run_until_cancelled_owned(step(gateway.clone()))).await;
            sleep(pause).await;
        }
    }));
}

async fn claim(gateway: &Arc<Gateway>) -> Result<usize> {
    if gateway.draining.is_cancelled() || gateway.ensure_room().is_err() {
        return Ok(0);
    }
    // After an outage every lease looks abandoned, until its owner has had the time to renew it.
    let may_take_over = gateway.changes.has_been_steady_for(gateway.leases.duration);
    let claim = |statement| gateway.leases.claim(&gateway.db, statement, may_take_over, CLAIM_BATCH);
    let mut claimed = 0;
    // Work that fails in its task keeps its row's lease, and is claimed again when that runs out.
    for call in claim(calls::CLAIM).await? {
        gateway.tasks.spawn(calls::take_up(gateway.clone(), call));
        claimed += 1;
    }
    for run in claim(runs::CLAIM).await? {
        gateway.tasks.spawn(runs::take_up(gateway.clone(), run));
        claimed += 1;
    }
    Ok(claimed)
}

impl Gateway {
    pub(crate) fn ensure_room(&self) -> Result<()> {
        if self.leases.count() >= MAX_LEASES {
            return Err(Error::new(Code::Overloaded, format!("this node is working on {MAX_LEASES} calls and runs")));
        }
        Ok(())
    }

    /// Repeats a write that must not be lost for as long as the database is away, or until the node halts.
    pub(crate) async fn persist<T, F: Future<Output = Result<T>>>(&self, write: impl Fn() -> F) -> Result<T> {
        loop {
            match write().await {
                Err(error) if error.code == Code::Unavailable && !self.halting.is_cancelled() => {
                    sleep(SECOND / 2).await
                }
                done => return done,
            }
        }
    }
}
