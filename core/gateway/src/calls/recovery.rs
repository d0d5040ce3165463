//! Takes up durable calls that have no owner: approved ones, and those whose node has died.

use std::{sync::Arc, time::Duration};

use tokio::time::sleep;

use super::{CallStatus, StoredCall, cancelled, errands::Vetted, execution::Execution, interrupted, store};
use crate::{
    Code, Error, Gateway, Result, actions,
    cluster::{Claim, Wake},
};

const MAX_ATTEMPTS: i32 = 5;
/// How soon the first of the calls that wait for their turn asks again. The pause doubles.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const MAX_PAUSE: Duration = Duration::from_millis(500);
/// A call that names a worker is that worker's, for as long as it takes work.
pub(crate) const CLAIM: &str = "
    WITH due AS MATERIALIZED (
        SELECT tenant_id, id FROM calls
        WHERE ((status = 'pending' AND lease_token IS NULL)
               OR (($2 OR worker = $4) AND lease_token IS NOT NULL AND lease_until < now()))
          AND (worker IS NULL OR worker = $4 OR worker NOT IN (SELECT id FROM nodes WHERE NOT is_draining))
          AND tenant_id <> ALL($5)
        LIMIT $3 FOR NO KEY UPDATE SKIP LOCKED)
    UPDATE calls SET lease_token = gen_random_uuid(), lease_until = now() + $1, attempts = attempts + 1, worker = NULL
    FROM due WHERE (calls.tenant_id, calls.id) = (due.tenant_id, due.id)
    RETURNING calls.tenant_id, calls.id, attempts, lease_token";

pub(crate) async fn take_up(gateway: Arc<Gateway>, claim: Claim) -> Result<()> {
    let Some(call) = StoredCall::read(&gateway.db, &claim.tenant, &claim.id).await? else { return Ok(()) };
    let may_have_run = call.may_have_run;
    let vetted = if call.cancel_requested {
        Err(cancelled(may_have_run))
    } else if may_have_run && !call.is_retry_safe {
        Err(interrupted())
    } else if claim.attempts > MAX_ATTEMPTS {
        Err(Error::new(Code::Internal, format!("the call was given up after {MAX_ATTEMPTS} nodes had stopped over it")))
    } else {
        let cancel = claim.lease.cancel_requested();
        cancel.run_until_cancelled(await_turn(&gateway, &call)).await.unwrap_or(Err(cancelled(may_have_run)))
    };
    let ready = match vetted {
        Ok(Vetted::Here(ready)) => mark_running(&gateway, &claim).await.map(|()| Ok(ready))?,
        Ok(Vetted::There(worker)) => return pass_on(&gateway, claim, worker).await,
        Err(error) if error.code == Code::Unavailable => return Err(error),
        Err(error) if may_have_run && error.dispatched != Some(true) => Err(interrupted()),
        Err(error) => Err(error),
    };
    let execution = Execution::durable(&gateway, call.record, call.run_id, claim.lease);
    match ready {
        Ok(ready) => execution.run(ready, true).await,
        Err(error) => execution.finish(Err(error)).await,
    }
    Ok(())
}

/// A call that has been accepted is not refused for a limit on how many run at once. It joins its user's line, of which
/// only the first keeps asking.
async fn await_turn(gateway: &Arc<Gateway>, call: &StoredCall) -> Result<Vetted> {
    let ask =
        || async { Some(call.vet(gateway).await).filter(|it| !matches!(it, Err(it) if it.code == Code::RateLimited)) };
    if let Some(settled) = ask().await {
        return settled;
    }
    let line = gateway.calls.lines.get_with((call.record.tenant.clone(), call.record.user.clone()), Arc::default);
    let wait = async {
        let (_first, mut pause) = (line.lock().await, FIRST_PAUSE);
        loop {
            if let Some(settled) = ask().await {
                return settled;
            }
            sleep(pause).await;
            pause = MAX_PAUSE.min(2 * pause);
        }
    };
    let leave = async {
        gateway.draining.cancelled().await;
        if !gateway.is_handing_over() {
            gateway.halting.cancelled().await;
        }
    };
    tokio::select! {
        settled = wait => settled,
        () = leave => Ok(Vetted::There(None)),
    }
}

/// Leaves a call to another worker, by letting the lease run out now.
async fn pass_on(gateway: &Gateway, claim: Claim, worker: Option<String>) -> Result<()> {
    let Claim { tenant, id, lease, .. } = claim;
    let token = lease.token.clone();
    drop(lease);
    let mut tx = gateway.db.begin_for(&tenant).await?;
    // Under a new token, so that a renewal which is on its way does not find it.
    let update = sqlx::query(
        "UPDATE calls SET worker = $3, lease_token = gen_random_uuid(), lease_until = now(), attempts = attempts - 1
         WHERE id = $1 AND lease_token = $2",
    );
    update.bind(id).bind(token).bind(worker).execute(&mut *tx).await?;
    tx.commit().await.map(|()| gateway.wake(Wake::Work))
}

async fn mark_running(gateway: &Arc<Gateway>, claim: &Claim) -> Result<()> {
    let mut tx = gateway.db.begin_for(&claim.tenant).await?;
    if !store::lock_own(&mut tx, &claim.id, &claim.lease).await? {
        return Err(interrupted());
    }
    // Questions of an earlier try have nobody to hear their answers.
    actions::withdraw_all(&mut tx, &claim.id).await?;
    store::set_status(&mut tx, &claim.id, CallStatus::Running).await?.commit(gateway, tx).await
}
