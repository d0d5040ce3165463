//! Leases, which decide which node works on a durable call or a run.
//!
//! A lease is a random token and a deadline in the work's own row. Every write by the holder names the token, so a
//! holder that was only slow can do no harm once another node has taken over.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::store;
use crate::{
    base::{Code, Counts, Error, LeaseToken, NodeId, Result, TenantId},
    store::Db,
};

/// The most durable calls and runs that one node works on at once.
const MAX_LEASES: usize = 10_000;
const MAX_LEASES_PER_TENANT: usize = MAX_LEASES / 2;

/// The leases that this node holds.
pub(crate) struct Leases {
    pub(crate) duration: Duration,
    /// The leases that are being renewed.
    held: Mutex<HashMap<LeaseToken, Arc<LeaseState>>>,
    /// How many leases each tenant has, including those whose rows are not committed yet.
    counts: Mutex<Counts<TenantId>>,
    db: Arc<Db>,
}

struct LeaseState {
    tenant: TenantId,
    /// By this node's clock. It is never later than the deadline in the row.
    deadline: Mutex<Instant>,
    cancel_requested: CancellationToken,
    lost: CancellationToken,
}

/// One lease of this node. After [`Lease::start_renewing`], it is renewed until it is dropped.
pub(crate) struct Lease {
    pub(crate) token: LeaseToken,
    state: Arc<LeaseState>,
    leases: Arc<Leases>,
}

/// A call or run that this node has just leased.
pub(crate) struct Claim<Id> {
    pub(crate) tenant: TenantId,
    pub(crate) id: Id,
    /// How often it has been claimed without being released.
    pub(crate) attempts: i32,
    /// Whether it was taken from an earlier holder whose lease had run out.
    pub(crate) lease_had_expired: bool,
    pub(crate) lease: Lease,
}

#[derive(Clone, Copy)]
pub(crate) struct ClaimOptions<'a> {
    /// Whether to claim work whose lease has expired, as well as work that has none.
    pub(crate) may_take_over: bool,
    /// The most rows to claim.
    pub(crate) limit: usize,
    /// This node.
    pub(crate) node: &'a NodeId,
}

impl Leases {
    pub(super) fn new(duration: Duration, db: Arc<Db>) -> Arc<Self> {
        Arc::new(Self { duration, held: Mutex::default(), counts: Mutex::default(), db })
    }

    pub(crate) fn count(&self) -> usize {
        self.held.lock().len()
    }

    /// Fails if this node has as many leases as it may, in all or for this tenant.
    pub(crate) fn ensure_room(&self, tenant: &TenantId) -> Result<()> {
        let tenants_leases = self.counts.lock().of(tenant);
        let detail = if tenants_leases >= MAX_LEASES_PER_TENANT {
            format!("this node is working on {MAX_LEASES_PER_TENANT} calls and runs of this tenant")
        } else if self.count() >= MAX_LEASES {
            format!("this node is working on {MAX_LEASES} calls and runs")
        } else {
            return Ok(());
        };
        Err(Error::new(Code::Overloaded, detail))
    }

    /// A lease for a row that is about to be written. Call [`Lease::start_renewing`] once the row is committed.
    pub(crate) fn draft(self: &Arc<Self>, tenant: &TenantId) -> Lease {
        self.new_lease(tenant.clone(), LeaseToken::generate(), Instant::now())
    }

    fn new_lease(self: &Arc<Self>, tenant: TenantId, token: LeaseToken, since: Instant) -> Lease {
        self.counts.lock().add(tenant.clone());
        let state = LeaseState {
            tenant,
            deadline: Mutex::new(since + self.duration),
            cancel_requested: CancellationToken::new(),
            lost: CancellationToken::new(),
        };
        Lease { token, state: Arc::new(state), leases: self.clone() }
    }

    /// Runs a statement that leases rows, and starts renewing those leases.
    ///
    /// The statement's parameters are the lease's duration, the three options in their order, and the tenants that
    /// already have all the leases that they may. It returns `tenant_id`, `id`, `attempts`, `lease_token` and
    /// `lease_had_expired`.
    pub(crate) async fn claim<Id: for<'a> From<&'a str>>(
        self: &Arc<Self>,
        statement: &'static str,
        options: ClaimOptions<'_>,
    ) -> Result<Vec<Claim<Id>>> {
        if self.count() >= MAX_LEASES {
            return Ok(Vec::new());
        }
        let full_tenants = self.full_tenants();

        let since = Instant::now();
        let mut tx = self.db.begin_system().await?;
        let rows = store::claim(&mut tx, statement, self.duration, options, &full_tenants).await?;
        if rows.is_empty() {
            return Ok(Vec::new());
        }
        tx.commit().await?;

        let claims = rows.into_iter().map(|row| {
            let lease = self.new_lease(row.tenant_id.clone(), row.lease_token, since);
            lease.start_renewing();
            Claim {
                tenant: row.tenant_id,
                id: Id::from(&row.id),
                attempts: row.attempts,
                lease_had_expired: row.lease_had_expired,
                lease,
            }
        });
        Ok(claims.collect())
    }

    fn full_tenants(&self) -> Vec<TenantId> {
        let counts = self.counts.lock();
        counts.iter().filter(|(_, count)| *count >= MAX_LEASES_PER_TENANT).map(|(tenant, _)| tenant.clone()).collect()
    }

    /// Renews all leases at once, and tells their holders of cancellations and losses.
    ///
    /// There is one statement for each table with leases. It takes the tokens and the duration, and returns
    /// `lease_token` and `cancel_requested`. A lease that no statement returns is lost.
    pub(crate) async fn renew(&self, statements: &[&'static str]) -> Result<()> {
        let since = Instant::now();
        let mut unconfirmed = self.held.lock().clone();
        for &statement in statements {
            if unconfirmed.is_empty() {
                break;
            }
            let tokens: Vec<_> = unconfirmed.keys().cloned().collect();
            let mut tx = self.db.begin_system().await?;
            let renewed = store::renew(&mut tx, statement, &tokens, self.duration).await?;
            tx.commit().await?;

            for row in renewed {
                let Some(state) = unconfirmed.remove(&row.lease_token) else { continue };
                *state.deadline.lock() = since + self.duration;
                if row.cancel_requested {
                    state.cancel_requested.cancel();
                }
            }
        }

        for (token, state) in unconfirmed {
            // The token also leaves the row when the work ends. Only a lease that has expired can have been taken over.
            if !state.is_live() && !state.lost.is_cancelled() {
                tracing::warn!(tenant_id = %state.tenant, lease = %token, "lost an expired lease on a call or run");
            }
            state.lost.cancel();
        }
        Ok(())
    }

    /// Tells the lease's holder of a cancellation at once, if the holder is on this node.
    pub(super) fn cancel(&self, token: &LeaseToken) {
        if let Some(state) = self.held.lock().get(token) {
            state.cancel_requested.cancel();
        }
    }
}

impl LeaseState {
    fn is_live(&self) -> bool {
        *self.deadline.lock() > Instant::now()
    }
}

impl Lease {
    /// Call this only after the row is committed. A renewal that does not find the row reports the lease as lost.
    pub(crate) fn start_renewing(&self) {
        self.leases.held.lock().insert(self.token.clone(), self.state.clone());
    }

    pub(crate) fn duration(&self) -> Duration {
        self.leases.duration
    }

    /// Whether the deadline has not passed, so that no other node can have taken the work.
    pub(crate) fn is_live(&self) -> bool {
        self.state.is_live()
    }

    /// Fires when someone has asked for the work to be cancelled.
    pub(crate) fn cancel_requested(&self) -> CancellationToken {
        self.state.cancel_requested.clone()
    }

    /// Fires when the row no longer has this token.
    pub(crate) fn lost(&self) -> CancellationToken {
        self.state.lost.clone()
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.leases.held.lock().remove(&self.token);
        self.leases.counts.lock().remove(self.state.tenant.clone());
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    fn leases() -> Arc<Leases> {
        Leases::new(Duration::from_secs(10), Db::for_test())
    }

    #[tokio::test]
    async fn a_tenant_may_have_half_of_a_nodes_leases() {
        let leases = leases();
        let [busy, other] = ["a", "b"].map(TenantId::from);
        let mut held: Vec<_> = (0..5000).map(|_| leases.draft(&busy)).collect();
        assert_eq!(leases.ensure_room(&busy).unwrap_err().code, Code::Overloaded);
        assert!(leases.ensure_room(&other).is_ok());
        held.pop();
        assert!(leases.ensure_room(&busy).is_ok());
    }

    #[tokio::test(start_paused = true)]
    async fn a_lease_that_is_not_renewed_expires() {
        let lease = leases().draft(&TenantId::generate());
        advance(Duration::from_secs(9)).await;
        assert!(lease.is_live());
        advance(Duration::from_secs(1)).await;
        assert!(!lease.is_live());
    }

    #[tokio::test]
    async fn only_a_lease_that_is_being_renewed_can_be_lost() {
        let leases = leases();
        let [renewed, drafted] = [(); 2].map(|()| leases.draft(&TenantId::generate()));
        renewed.start_renewing();

        leases.renew(&[]).await.unwrap();
        assert_eq!([renewed.lost().is_cancelled(), drafted.lost().is_cancelled()], [true, false]);
    }
}
