//! A node's background loops.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};

use crate::{
    Code, Error, Gateway, Result, actions, calls, credentials, limits, runs, tenants::retention, upgrade, usage,
    webhooks,
};

const SECOND: Duration = Duration::from_secs(1);
const CLAIM_BATCH: usize = 64;

pub(crate) fn start(gateway: &Arc<Gateway>) {
    let renewal = gateway.leases.duration / 4;
    prompted(gateway, SECOND, |it| &it.changes.prompt, |it| async move { it.poll_changes(Instant::now()).await });
    prompted(gateway, SECOND.min(renewal), |it| &it.roster.prompt, |it| async move { it.beat().await });
    prompted(gateway, limits::RECONCILE_INTERVAL, |it| &it.meters.prompt, limits::reconcile);
    every(gateway, SECOND / 2, |gateway| async move {
        gateway.sessions.close_idle();
        Ok(())
    });
    if !gateway.takes_work() {
        return;
    }
    prompted(gateway, SECOND, |it| &it.sessions.releases.prompt, |it| async move { it.release_sessions().await });
    prompted(gateway, SECOND, |it| &it.work_waiting, claim);
    every(gateway, renewal, |gateway| async move { gateway.leases.renew(&gateway.db).await });
    every(gateway, SECOND, |gateway| async move { actions::expire_overdue(&gateway).await });
    every(gateway, 5 * SECOND, |gateway| async move { actions::settle_logins(&gateway, None).await });
    every(gateway, Duration::ZERO, webhooks::dispatch);
    every(gateway, 5 * SECOND, credentials::revoke_due);
    every(gateway, 60 * SECOND, upgrade::finish);
    every(gateway, 60 * SECOND, |gateway| async move {
        // In turn, so that they take one connection, and each whatever has become of the others.
        let pruned = gateway.prune_changes().await.and(gateway.prune_placements().await);
        pruned.and(usage::fold(&gateway).await).and(retention::sweep(&gateway).await)
    });
}

fn every<F: Future<Output = Result<()>> + Send + 'static>(
    gateway: &Arc<Gateway>,
    pause: Duration,
    step: fn(Arc<Gateway>) -> F,
) {
    static NEVER: Notify = Notify::const_new();
    prompted(gateway, pause, |_| &NEVER, step);
}

/// Repeats a step after a pause, or sooner when it is prompted.
fn prompted<F: Future<Output = Result<()>> + Send + 'static>(
    gateway: &Arc<Gateway>,
    pause: Duration,
    prompt: fn(&Gateway) -> &Notify,
    step: fn(Arc<Gateway>) -> F,
) {
    let gateway = gateway.clone();
    tokio::spawn(gateway.stopped.clone().run_until_cancelled_owned(async move {
        loop {
            let stepped = tokio::spawn(gateway.stopped.clone().run_until_cancelled_owned(step(gateway.clone()))).await;
            // An error has been logged. No prompt cuts its pause short, or an outage would be met with a storm.
            match stepped {
                Ok(Some(Ok(()))) => drop(timeout(pause, prompt(&gateway).notified()).await),
                _ => sleep(pause).await,
            }
        }
    }));
}

async fn claim(gateway: Arc<Gateway>) -> Result<()> {
    if gateway.is_stopping() {
        return Ok(());
    }
    // After an outage every lease looks abandoned, until its owner has had the time to renew it.
    let may_take_over = gateway.changes.has_been_steady_for(gateway.leases.duration);
    let claim = async |statement| {
        let claims =
            gateway.leases.claim(&gateway.db, statement, may_take_over, CLAIM_BATCH, &gateway.roster.id).await?;
        if claims.len() == CLAIM_BATCH {
            gateway.work_waiting.notify_one();
        }
        if !claims.is_empty() {
            gateway.catch_up(Duration::ZERO).await;
        }
        Ok::<_, Error>(claims)
    };
    // Work that fails in its task keeps its row's lease, and is claimed again when that runs out.
    for call in claim(calls::CLAIM).await? {
        gateway.tasks.spawn(calls::take_up(gateway.clone(), call));
    }
    for run in claim(runs::CLAIM).await? {
        gateway.tasks.spawn(runs::take_up(gateway.clone(), run));
    }
    Ok(())
}

impl Gateway {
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
