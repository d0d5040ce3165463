//! Who owns a durable call or a run.
//!
//! A lease is a random token and a deadline in the work's own row. Every write by the owner names the token, so an
//! owner that was only slow can do no harm once another has taken over.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use sqlx::{Row, postgres::PgRow};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::{
    Result,
    db::{Columns, Db},
    names,
    tenants::TenantId,
};

const RENEWALS: [&str; 2] = [
    "UPDATE calls SET lease_until = now() + $2 WHERE lease_token = ANY($1) RETURNING lease_token, cancel_requested",
    "UPDATE runs SET lease_until = now() + $2 WHERE lease_token = ANY($1) RETURNING lease_token, cancel_requested",
];

pub(crate) struct Leases {
    pub(crate) duration: Duration,
    held: Mutex<HashMap<String, Arc<Held>>>,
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
        Self { duration, held: Mutex::default() }
    }

    fn held(&self) -> MutexGuard<'_, HashMap<String, Arc<Held>>> {
        self.held.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn count(&self) -> usize {
        self.held().len()
    }

    /// A lease for a row that is about to be written.
    pub(crate) fn draft(self: &Arc<Self>) -> Lease {
        self.lease(names::new_id("lease"), Instant::now())
    }

    fn lease(self: &Arc<Self>, token: String, since: Instant) -> Lease {
        let (cancel, lost) = Default::default();
        let held = Arc::new(Held { deadline: Mutex::new(since + self.duration), cancel, lost });
        Lease { token, held, leases: self.clone() }
    }

    /// Runs a statement that leases rows. It takes the lease's duration, `take_over`, `limit` and `node`.
    pub(crate) async fn claim(
        self: &Arc<Self>,
        db: &Db,
        statement: &'static str,
        take_over: bool,
        limit: usize,
        node: &str,
    ) -> Result<Vec<Claim>> {
        let (since, mut tx) = (Instant::now(), db.begin_system().await?);
        let rows = sqlx::query(statement)
            .bind(self.duration)
            .bind(take_over)
            .bind(limit as i64)
            .bind(node)
            .fetch_all(&mut *tx)
            .await?;
        if rows.is_empty() {
            return Ok(Vec::new());
        }
        tx.commit().await?;
        let claim = |row: &PgRow| {
            let lease = self.lease(row.try_get("lease_token")?, since);
            lease.keep();
            Ok(Claim {
                tenant: row.word("tenant_id")?,
                id: row.try_get("id")?,
                attempts: row.try_get("attempts")?,
                lease,
            })
        };
        rows.iter().map(claim).collect()
    }

    /// Renews all leases at once, and tells their holders of cancellations and losses.
    pub(crate) async fn renew(&self, db: &Db) -> Result<()> {
        let (since, mut unconfirmed) = (Instant::now(), self.held().clone());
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
                *held.deadline.lock().unwrap_or_else(PoisonError::into_inner) = since + self.duration;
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
        if let Some(held) = self.held().get(token) {
            held.cancel.cancel();
        }
    }
}

impl Lease {
    /// Starts renewing. Before the row is committed, a renewal would take the lease for lost.
    pub(crate) fn keep(&self) {
        self.leases.held().insert(self.token.clone(), self.held.clone());
    }

    pub(crate) fn duration(&self) -> Duration {
        self.leases.duration
    }

    /// Whether nobody else can have taken the work yet.
    pub(crate) fn is_live(&self) -> bool {
        *self.held.deadline.lock().unwrap_or_else(PoisonError::into_inner) > Instant::now()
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
        self.leases.held().remove(&self.token);
    }
}
