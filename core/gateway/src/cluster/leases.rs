//! Who owns a durable call or a run.
//!
//! A lease is a random token and a deadline in the work's own row. Every write by the owner names the token, so an
//! owner that was only slow can do no harm once another has taken over.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use sqlx::{Row, postgres::PgRow};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::{
    Code, Error, Result,
    counts::Counts,
    db::{Columns, Db},
    names,
    tenants::TenantId,
};

const RENEWALS: [&str; 2] = [
    "UPDATE calls SET lease_until = now() + $2 WHERE lease_token = ANY($1) RETURNING lease_token, cancel_requested",
    "UPDATE runs SET lease_until = now() + $2 WHERE lease_token = ANY($1) RETURNING lease_token, cancel_requested",
];

/// Durable calls and runs that one node works on at once. One tenant may have half.
const MAX_LEASES: usize = 10_000;

pub(crate) struct Leases {
    pub(crate) duration: Duration,
    held: Mutex<HashMap<String, Arc<Held>>>,
    /// How many leases each tenant has, with those that are not yet committed.
    counts: Mutex<Counts<TenantId>>,
}

struct Held {
    /// By this node's clock, and never later than the deadline in the row.
    deadline: Mutex<Instant>,
    cancel: CancellationToken,
    lost: CancellationToken,
}

/// A lease of this node. Once its row is committed it is kept renewed until it is dropped.
pub(crate) struct Lease {
    pub(crate) token: String,
    tenant: TenantId,
    held: Arc<Held>,
    leases: Arc<Leases>,
}

/// Work that this node has just taken.
pub(crate) struct Claim {
    pub(crate) tenant: TenantId,
    pub(crate) id: String,
    /// How often it has been taken without being given back.
    pub(crate) attempts: i32,
    pub(crate) lease: Lease,
}

impl Leases {
    pub(crate) fn new(duration: Duration) -> Self {
        Self { duration, held: Mutex::default(), counts: Mutex::default() }
    }

    pub(crate) fn count(&self) -> usize {
        self.held.lock().len()
    }

    pub(crate) fn ensure_room(&self, tenant: &TenantId) -> Result<()> {
        let (whose, most) = match self.counts.lock().of(tenant) {
            count if count >= MAX_LEASES / 2 => (" of this tenant", MAX_LEASES / 2),
            _ if self.count() >= MAX_LEASES => ("", MAX_LEASES),
            _ => return Ok(()),
        };
        Err(Error::new(Code::Overloaded, format!("this node is working on {most} calls and runs{whose}")))
    }

    /// A lease for a row that is about to be written.
    pub(crate) fn draft(self: &Arc<Self>, tenant: &TenantId) -> Lease {
        self.lease(tenant.clone(), names::new_id("lease"), Instant::now())
    }

    fn lease(self: &Arc<Self>, tenant: TenantId, token: String, since: Instant) -> Lease {
        self.counts.lock().add(tenant.clone());
        let (cancel, lost) = Default::default();
        let held = Arc::new(Held { deadline: Mutex::new(since + self.duration), cancel, lost });
        Lease { token, tenant, held, leases: self.clone() }
    }

    /// Runs a statement that leases rows. It takes the lease's duration, `take_over`, `limit`, `node`, and the
    /// tenants that have their share already.
    pub(crate) async fn claim(
        self: &Arc<Self>,
        db: &Db,
        statement: &'static str,
        take_over: bool,
        limit: usize,
        node: &str,
    ) -> Result<Vec<Claim>> {
        if self.count() >= MAX_LEASES {
            return Ok(Vec::new());
        }
        let full: Vec<_> =
            self.counts.lock().iter().filter(|it| it.1 >= MAX_LEASES / 2).map(|it| it.0.to_string()).collect();
        let (since, mut tx) = (Instant::now(), db.begin_system().await?);
        let rows = sqlx::query(statement)
            .bind(self.duration)
            .bind(take_over)
            .bind(limit as i64)
            .bind(node)
            .bind(full)
            .fetch_all(&mut *tx)
            .await?;
        if rows.is_empty() {
            return Ok(Vec::new());
        }
        tx.commit().await?;
        let claim = |row: &PgRow| {
            let lease = self.lease(row.word("tenant_id")?, row.try_get("lease_token")?, since);
            lease.keep();
            Ok(Claim {
                tenant: lease.tenant.clone(),
                id: row.try_get("id")?,
                attempts: row.try_get("attempts")?,
                lease,
            })
        };
        rows.iter().map(claim).collect()
    }

    /// Renews all leases at once, and tells their holders of cancellations and losses.
    pub(crate) async fn renew(&self, db: &Db) -> Result<()> {
        let (since, mut unconfirmed) = (Instant::now(), self.held.lock().clone());
        for statement in RENEWALS {
            if unconfirmed.is_empty() {
                break;
            }
            let tokens: Vec<_> = unconfirmed.keys().cloned().collect();
            let mut tx = db.begin_system().await?;
            let renewed = sqlx::query_as::<_, (String, bool)>(statement).bind(tokens).bind(self.duration);
            let renewed = renewed.fetch_all(&mut *tx).await?;
            tx.commit().await?;
            for (token, cancel_requested) in renewed {
                let Some(held) = unconfirmed.remove(&token) else { continue };
                *held.deadline.lock() = since + self.duration;
                if cancel_requested {
                    held.cancel.cancel();
                }
            }
        }
        unconfirmed.values().for_each(|held| held.lost.cancel());
        Ok(())
    }

    /// Tells the holder of a cancellation at once, if that is this node.
    pub(crate) fn cancel(&self, token: &str) {
        if let Some(held) = self.held.lock().get(token) {
            held.cancel.cancel();
        }
    }
}

impl Lease {
    /// Starts renewing. Before the row is committed, a renewal would take the lease for lost.
    pub(crate) fn keep(&self) {
        self.leases.held.lock().insert(self.token.clone(), self.held.clone());
    }

    pub(crate) fn duration(&self) -> Duration {
        self.leases.duration
    }

    /// Whether nobody else can have taken the work yet.
    pub(crate) fn is_live(&self) -> bool {
        *self.held.deadline.lock() > Instant::now()
    }

    /// Fires when someone has asked for the work to be cancelled.
    pub(crate) fn cancel_requested(&self) -> CancellationToken {
        self.held.cancel.clone()
    }

    /// Fires when the row no longer has this token.
    pub(crate) fn lost(&self) -> CancellationToken {
        self.held.lost.clone()
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.leases.held.lock().remove(&self.token);
        self.leases.counts.lock().remove(self.tenant.clone());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tenant_may_have_half_of_a_nodes_leases() {
        let leases = Arc::new(Leases::new(Duration::from_secs(10)));
        let [busy, other] = [r#""a""#, r#""b""#].map(|id| serde_json::from_str::<TenantId>(id).unwrap());
        let mut held: Vec<_> = (0..5000).map(|_| leases.draft(&busy)).collect();
        assert_eq!(leases.ensure_room(&busy).unwrap_err().code, Code::Overloaded);
        assert!(leases.ensure_room(&other).is_ok());
        held.pop();
        assert!(leases.ensure_room(&busy).is_ok());
    }
}
