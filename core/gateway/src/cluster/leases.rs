//! Leases, which decide which node works on a durable call or a run.
//!
//! A lease is a random token and a deadline in the work's own row. Every write by the holder names the token, so a
//! holder that was only slow can do no harm once another node has taken over.
//!
//! Renewing never waits for a lock. A lease whose row or table is locked is extended in `lease_extensions` instead.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use toolway_egress::{Budget, Reservation, Share};

use super::store::{self, RenewedRow};
use crate::{
    base::{Error, LeaseToken, NodeId, Result, TenantId},
    store::Db,
};

/// The most durable calls and runs that one node works on at once.
const MAX_LEASES: usize = 10_000;

/// The leases that this node holds.
pub(crate) struct Leases {
    pub(crate) duration: Duration,
    /// The leases that are being renewed.
    held: Mutex<HashMap<LeaseToken, Arc<LeaseState>>>,
    /// Counts all leases, including those whose rows are not committed yet.
    budget: Arc<Budget>,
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
    _slot: Reservation,
}

/// A call or run that this node has just leased.
pub(crate) struct Claim<Id> {
    pub(crate) tenant: TenantId,
    /// The end user, or the empty string.
    pub(crate) user: String,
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
        Arc::new(Self { duration, held: Mutex::default(), budget: Budget::new(MAX_LEASES), db })
    }

    pub(crate) fn count(&self) -> usize {
        self.held.lock().len()
    }

    /// Fails if this tenant or user has no room for another lease on this node. Without a user, `user` is empty.
    pub(crate) fn ensure_room(&self, tenant: &TenantId, user: &str) -> Result<()> {
        let has_room = self.share(tenant, user).ensure_room(1);
        has_room.map_err(|exceeded| Error::no_room(exceeded, "durable calls and runs under way"))
    }

    fn share(&self, tenant: &TenantId, user: &str) -> Share {
        self.budget.share(tenant).of_user(user)
    }

    /// A lease for a row that is about to be written. Call [`Lease::start_renewing`] once the row is committed.
    pub(crate) fn draft(self: &Arc<Self>, tenant: &TenantId, user: &str) -> Lease {
        self.new_lease(tenant.clone(), user, LeaseToken::generate(), Instant::now())
    }

    fn new_lease(self: &Arc<Self>, tenant: TenantId, user: &str, token: LeaseToken, since: Instant) -> Lease {
        let slot = self.share(&tenant, user).reserve();
        slot.force(1);
        let state = LeaseState {
            tenant,
            deadline: Mutex::new(since + self.duration),
            cancel_requested: CancellationToken::new(),
            lost: CancellationToken::new(),
        };
        Lease { token, state: Arc::new(state), leases: self.clone(), _slot: slot }
    }

    /// Runs a statement that leases rows, and starts renewing those leases.
    ///
    /// The statement's parameters are the lease's duration, the three options in their order, and the holders that have
    /// no room for another lease, each as `tenant` or `tenant/user`. It returns `tenant_id`, `end_user`, `id`,
    /// `attempts`, `lease_token` and `lease_had_expired`.
    pub(crate) async fn claim<Id: for<'a> From<&'a str>>(
        self: &Arc<Self>,
        statement: &'static str,
        options: ClaimOptions<'_>,
    ) -> Result<Vec<Claim<Id>>> {
        if self.count() >= MAX_LEASES {
            return Ok(Vec::new());
        }
        let full_holders = self.full_holders();

        let since = Instant::now();
        let mut tx = self.db.begin_skipping_locks(None).await?;
        let rows = store::claim(&mut tx, statement, self.duration, options, &full_holders).await?;
        if rows.is_empty() {
            return Ok(Vec::new());
        }
        tx.commit().await?;

        let claims = rows.into_iter().map(|row| {
            let lease = self.new_lease(row.tenant_id.clone(), &row.end_user, row.lease_token, since);
            lease.start_renewing();
            Claim {
                tenant: row.tenant_id,
                user: row.end_user,
                id: Id::from(&row.id),
                attempts: row.attempts,
                lease_had_expired: row.lease_had_expired,
                lease,
            }
        });
        Ok(claims.collect())
    }

    fn full_holders(&self) -> Vec<String> {
        let name = |(tenant, user): (String, Option<String>)| match user {
            Some(user) => format!("{tenant}/{user}"),
            None => tenant,
        };
        self.budget.holders_without_room().into_iter().map(name).collect()
    }

    /// Renews all leases at once, and tells their holders of cancellations and losses.
    ///
    /// There is one [statement](store::renew_leases) for each table with leases. A lease that is in none of the tables
    /// is lost.
    pub(crate) async fn renew(&self, statements: &[&'static str]) -> Result<()> {
        let mut not_found = self.held.lock().clone();
        let mut to_extend = HashMap::new();
        let mut has_read_all_tables = true;
        for &statement in statements {
            let since = Instant::now();
            let Ok(rows) = self.renew_rows(statement, not_found.keys().collect()).await else {
                has_read_all_tables = false;
                continue;
            };
            for row in rows {
                let Some(state) = not_found.remove(&row.lease_token) else { continue };
                if row.cancel_requested {
                    state.cancel_requested.cancel();
                }
                if row.is_renewed {
                    *state.deadline.lock() = since + self.duration;
                } else {
                    to_extend.insert(row.lease_token, state);
                }
            }
        }

        if has_read_all_tables {
            not_found.iter().for_each(|(token, state)| state.mark_lost(token));
        } else {
            to_extend.extend(not_found);
        }
        self.extend(&to_extend).await
    }

    async fn renew_rows(&self, statement: &'static str, tokens: Vec<&LeaseToken>) -> Result<Vec<RenewedRow>> {
        if tokens.is_empty() {
            return Ok(Vec::new());
        }
        let mut tx = self.db.begin_vital().await?;
        let rows = store::renew(&mut tx, statement, &tokens, self.duration).await?;
        tx.commit().await?;
        Ok(rows)
    }

    async fn extend(&self, leases: &HashMap<LeaseToken, Arc<LeaseState>>) -> Result<()> {
        if leases.is_empty() {
            return Ok(());
        }
        let since = Instant::now();
        let mut tx = self.db.begin_vital().await?;
        store::extend(&mut tx, &Vec::from_iter(leases.keys()), self.duration).await?;
        tx.commit().await?;

        // A claim may have missed an extension that was committed after the lease had run out. Only renewing the row
        // itself can show that such a lease is still this node's.
        for state in leases.values().filter(|state| state.is_live()) {
            *state.deadline.lock() = since + self.duration;
        }
        Ok(())
    }

    /// Deletes the extensions that have run out.
    pub(crate) async fn prune(&self) -> Result<()> {
        let mut tx = self.db.begin_system().await?;
        store::delete_old_extensions(&mut tx).await?;
        tx.commit().await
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

    fn mark_lost(&self, token: &LeaseToken) {
        // The token also leaves the row when the work ends. Only a lease that has expired can have been taken over.
        if !self.is_live() && !self.lost.is_cancelled() {
            tracing::warn!(tenant_id = %self.tenant, lease = %token, "lost an expired lease on a call or run");
        }
        self.lost.cancel();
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
    async fn only_the_user_who_holds_most_leases_is_refused() {
        let leases = leases();
        let [busy, other] = ["a", "b"].map(TenantId::from);
        let mut held: Vec<_> = (0..7500).map(|_| leases.draft(&busy, "ann")).collect();
        assert!(leases.ensure_room(&busy, "ann").is_err());
        assert!(leases.ensure_room(&busy, "bob").is_ok() && leases.ensure_room(&other, "ann").is_ok());
        assert_eq!(leases.full_holders(), ["a/ann"]);
        held.pop();
        assert!(leases.ensure_room(&busy, "ann").is_ok());
    }

    #[tokio::test(start_paused = true)]
    async fn a_lease_that_is_not_renewed_expires() {
        let lease = leases().draft(&TenantId::generate(), "");
        advance(Duration::from_secs(9)).await;
        assert!(lease.is_live());
        advance(Duration::from_secs(1)).await;
        assert!(!lease.is_live());
    }

    #[tokio::test]
    async fn only_a_lease_that_is_being_renewed_can_be_lost() {
        let leases = leases();
        let [renewed, drafted] = [(); 2].map(|()| leases.draft(&TenantId::generate(), ""));
        renewed.start_renewing();

        leases.renew(&[]).await.unwrap();
        assert_eq!([renewed.lost().is_cancelled(), drafted.lost().is_cancelled()], [true, false]);
    }
}
