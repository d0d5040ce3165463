//! A node's background loops.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};

use super::{Gateway, retention, upgrade, watchdog::Requirement};
use crate::{
    base::Result,
    calls,
    cluster::{Claim, ClaimOptions, Renewal},
    limits, runs,
};

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);
/// The most calls, and the most runs, that one statement claims.
const CLAIM_BATCH: usize = 64;
/// The loops start one after another, this far apart. If they took their steps at the same moment, even an idle node
/// would open all of its connections to Postgres.
const STAGGER: Duration = Duration::from_millis(60);
/// A loop with a long pause is not urgent, so it leaves a new node's first seconds to its first requests.
const HOUSEKEEPING_DELAY: Duration = Duration::from_secs(4);
/// Lets the news of many servers collect into one write, when a caller lists them all for the first time.
const HEALTH_PAUSE: Duration = Duration::from_millis(200);

pub(super) fn start(gateway: &Arc<Gateway>) {
    let renewal_interval = gateway.cluster.leases.duration / 4;
    let mut offset = Duration::ZERO;
    let mut every = |pause| {
        let delay = if pause >= 5 * SECOND { HOUSEKEEPING_DELAY } else { Duration::ZERO };
        let first_pause = delay + offset;
        offset += STAGGER;
        Loop { gateway: gateway.clone(), first_pause, pause, wakeup: None, watched: None }
    };

    gateway.cluster.spawn_redis_connection();
    // `write_next` and `dispatch` do their own waiting.
    every(Duration::ZERO).watched("call log", Requirement::StepsEnd).run(write_call_log);
    every(SECOND.min(renewal_interval))
        .or_when(|node| &node.cluster.roster.heartbeat_wanted)
        .watched("heartbeat", Requirement::StepsSucceed)
        .run(heartbeat);
    every(SECOND)
        .or_when(|node| &node.cluster.changes.poll_wanted)
        .watched("changes", Requirement::StepsEnd)
        .run(poll_changes);
    every(limits::RECONCILE_INTERVAL)
        .or_when(|node| &node.limiter.reconcile_wanted)
        .watched("rate limits", Requirement::StepsEnd)
        .run(reconcile_limits);
    every(SECOND / 2).watched("idle sessions", Requirement::StepsEnd).run(close_idle_sessions);
    every(SECOND).or_when(|node| &node.health.write_wanted).run(write_health);
    every(SECOND).watched("awaited rows", Requirement::StepsEnd).run(poll_awaited_rows);
    every(10 * SECOND).run(async |node| node.access.write_key_uses().await);
    every(MINUTE).run(free_memory);
    if !gateway.cluster.takes_work() {
        return;
    }

    gateway.children.start();
    every(renewal_interval).watched("leases", Requirement::StepsEnd).run(renew_leases);
    every(SECOND).or_when(|node| &node.work_waiting).watched("claims", Requirement::StepsEnd).run(claim_work);
    every(SECOND)
        .or_when(|node| node.sessions.release_wanted())
        .run(async |node| node.sessions.release_placements().await);
    every(Duration::ZERO).watched("webhooks", Requirement::StepsEnd).run(async |node| node.webhooks.dispatch().await);
    every(SECOND).run(async |node| node.inbox.expire_overdue().await);
    every(5 * SECOND).run(async |node| node.inbox.settle_logins(None).await);
    every(5 * SECOND).run(async |node| node.credentials.revoke_due().await);
    every(MINUTE).run(upgrade::finish);
    every(MINUTE).run(retention::sweep);
    every(MINUTE).run(retention::delete_calls_and_runs);
    every(MINUTE).run(async |node| node.erasure.resume_deletions().await);
}

/// Repeats a step until the node has stopped.
struct Loop {
    gateway: Arc<Gateway>,
    /// The pause before the first step.
    first_pause: Duration,
    pause: Duration,
    wakeup: Option<fn(&Gateway) -> &Notify>,
    /// Its name and requirement, if the probes depend on it.
    watched: Option<(&'static str, Requirement)>,
}

impl Loop {
    /// A notification cuts a pause short.
    fn or_when(self, wakeup: fn(&Gateway) -> &Notify) -> Self {
        Self { wakeup: Some(wakeup), ..self }
    }

    fn watched(self, name: &'static str, requirement: Requirement) -> Self {
        Self { watched: Some((name, requirement)), ..self }
    }

    fn run<F>(self, step: impl Fn(Arc<Gateway>) -> F + Send + 'static)
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let stopped = self.gateway.lifecycle.stopped.clone();
        tokio::spawn(stopped.clone().run_until_cancelled_owned(async move {
            self.wait(self.first_pause).await;
            loop {
                if let Some((name, _)) = self.watched {
                    self.gateway.watchdog.step_began(name);
                }
                // Each step is a task, so that a panic does not end the loop. Errors are logged where they arise.
                let outcome = tokio::spawn(stopped.clone().run_until_cancelled_owned(step(self.gateway.clone()))).await;
                let has_succeeded = matches!(outcome, Ok(Some(Ok(()))));
                if let Some((name, requirement)) = self.watched {
                    self.gateway.watchdog.step_ended(name, requirement, has_succeeded);
                }

                // After a failure the whole pause is kept, or an outage would be met with a storm of retries.
                if has_succeeded { self.wait(self.pause).await } else { sleep(self.pause).await }
            }
        }));
    }

    async fn wait(&self, pause: Duration) {
        match self.wakeup {
            Some(wakeup) => drop(timeout(pause, wakeup(&self.gateway).notified()).await),
            None => sleep(pause).await,
        }
    }
}

async fn write_call_log(gateway: Arc<Gateway>) -> Result<()> {
    gateway.calls.log.write_next().await;
    Ok(())
}

async fn poll_changes(gateway: Arc<Gateway>) -> Result<()> {
    gateway.cluster.changes.poll(Instant::now()).await
}

/// Reads the state of all the calls and runs that something on this node waits for, in one transaction.
async fn poll_awaited_rows(gateway: Arc<Gateway>) -> Result<()> {
    let (calls, runs) = (&gateway.calls, &gateway.runs);
    if gateway.is_stopping() {
        // Each waiter has to decide whether it goes on waiting, even if Postgres does not answer.
        calls.polls.wake_all();
        runs.polls.wake_all();
    } else if calls.polls.has_waiters() | runs.polls.has_waiters() {
        let mut tx = gateway.db.begin_system().await?;
        calls.poll(&mut tx).await?;
        runs.poll(&mut tx).await?;
    }
    Ok(())
}

/// Renews this node's row in the roster, and reads the other nodes' rows.
pub(super) async fn heartbeat(gateway: Arc<Gateway>) -> Result<()> {
    let Some(mut heartbeat) = gateway.cluster.begin_heartbeat().await else { return Ok(()) };
    // A draining node gives its sessions up before its row says that it drains, since others may then claim them.
    gateway.sessions.hand_over();
    let (mut tx, renewal) = heartbeat.renew().await?;
    if renewal == Renewal::WasTakenForDead {
        gateway.sessions.reclaim(&mut tx).await?;
    }
    heartbeat.finish(tx).await
}

async fn reconcile_limits(gateway: Arc<Gateway>) -> Result<()> {
    gateway.limiter.reconcile().await
}

async fn close_idle_sessions(gateway: Arc<Gateway>) -> Result<()> {
    gateway.sessions.close_idle();
    Ok(())
}

async fn write_health(gateway: Arc<Gateway>) -> Result<()> {
    gateway.health.write_changes().await;
    sleep(HEALTH_PAUSE).await;
    Ok(())
}

async fn free_memory(gateway: Arc<Gateway>) -> Result<()> {
    gateway.db.forget_unused();
    gateway.sessions.forget_expired();
    gateway.health.forget_unused();
    Ok(())
}

async fn renew_leases(gateway: Arc<Gateway>) -> Result<()> {
    gateway.cluster.leases.renew(&[calls::RENEW_LEASES, runs::RENEW_LEASES]).await
}

/// Claims the calls and runs that wait for a worker, or whose worker has stopped.
async fn claim_work(gateway: Arc<Gateway>) -> Result<()> {
    if gateway.is_stopping() {
        return Ok(());
    }
    // A lock on one of the two tables does not hold up the other's work.
    for call in claim(&gateway, calls::CLAIM).await.unwrap_or_default() {
        gateway.lifecycle.tasks.spawn(gateway.calls.clone().take_over(call));
    }
    for run in claim(&gateway, runs::CLAIM).await? {
        gateway.lifecycle.tasks.spawn(gateway.runs.clone().take_over(run));
    }
    Ok(())
}

async fn claim<Id: for<'a> From<&'a str>>(gateway: &Gateway, statement: &'static str) -> Result<Vec<Claim<Id>>> {
    let cluster = &gateway.cluster;
    // After an outage every lease looks abandoned, until its holder has had time to renew it.
    let may_take_over = cluster.changes.has_been_steady_for(cluster.leases.duration);
    let options = ClaimOptions { may_take_over, limit: CLAIM_BATCH, node: cluster.node_id() };
    let claims = cluster.leases.claim(statement, options).await?;

    if claims.len() == CLAIM_BATCH {
        gateway.work_waiting.notify_one();
    }
    if !claims.is_empty() {
        // The work has to see the servers, keys and credentials that it was accepted under.
        cluster.changes.catch_up(Duration::ZERO).await;
    }
    Ok(claims)
}
