//! Keeps one tenant or user from taking what the others need.
//!
//! - Requests and calls are counted in each node's memory. Through Redis, a node learns what the others have counted.
//! - Runs, tokens, dollars, servers and sessions are counted in Postgres, where they are stored.
//! - A node refuses the load that it cannot carry, and the largest holders are the ones that it refuses.

mod caps;
mod load;
mod meter;
mod meters;
mod monthly;
mod quotas;
mod reconcile;
mod room;
mod store;

use std::{pin::pin, sync::Arc};

use tokio::{
    sync::Notify,
    time::{Instant, timeout_at},
};

pub use self::monthly::LimitReached;
pub(crate) use self::{
    caps::{Cap, Limit, Subject},
    load::RequestSlot,
    meters::CallSlot,
    quotas::Quota,
    reconcile::RECONCILE_INTERVAL,
    room::{COPIES, ROOM_PATIENCE, Room, count_within, parsed_size},
};
use self::{
    meter::View,
    meters::{CallDecision, IfUnsure, MAX_READING_AGE, Meters},
};
use crate::{
    base::{Error, Result},
    cluster::Cluster,
    store::Db,
    telemetry::Metrics,
};

/// Checks requests against their tenants' and users' limits.
pub(crate) struct Limiter {
    meters: Arc<Meters>,
    /// Asks the background loop for a reconciliation now.
    pub(crate) reconcile_wanted: Notify,
    /// Notified after each reconciliation.
    reconciled: Notify,
    db: Arc<Db>,
    metrics: Arc<Metrics>,
    cluster: Arc<Cluster>,
}

impl Limiter {
    pub(crate) fn new(db: Arc<Db>, metrics: Arc<Metrics>, cluster: Arc<Cluster>) -> Arc<Self> {
        // Each series has to exist at zero, or Prometheus's `increase` misses its first event.
        for limit in Limit::ALL {
            metrics.refusals.with_label_values(&[limit.name()]);
        }
        Arc::new(Self {
            meters: Arc::default(),
            reconcile_wanted: Notify::new(),
            reconciled: Notify::new(),
            db,
            metrics,
            cluster,
        })
    }

    /// Counts a request towards `requests_per_second`, or refuses it.
    pub(crate) fn check_rate<'a>(&self, who: impl Into<Subject<'a>>) -> Result<()> {
        let who = who.into();
        if !who.has(Limit::RequestsPerSecond) {
            return Ok(());
        }
        let view = self.view(Limit::RequestsPerSecond);
        self.meters
            .admit_request(&who.tenant.id, who.caps(Limit::RequestsPerSecond), view)
            .map_err(|exceeded| self.refuse(&exceeded.cap).with_retry_after(exceeded.wait))
    }

    /// Counts a call towards `concurrent_calls`, or refuses it. Returns `None` if no such limit applies.
    ///
    /// If the limit is only reached together with other nodes' calls, it waits briefly for a newer count, because those
    /// calls may have ended. So a client that stays within its limit is not refused for moving between nodes.
    pub(crate) async fn acquire_call_slot<'a>(&self, who: impl Into<Subject<'a>>) -> Result<Option<CallSlot>> {
        let who = who.into();
        if !who.has(Limit::ConcurrentCalls) {
            return Ok(None);
        }
        Box::pin(self.wait_for_call_slot(who)).await.map(Some)
    }

    async fn wait_for_call_slot(&self, who: Subject<'_>) -> Result<CallSlot> {
        let deadline = Instant::now() + MAX_READING_AGE;
        loop {
            let reconciled = pin!(self.reconciled.notified());
            let if_unsure = if Instant::now() < deadline { IfUnsure::Wait } else { IfUnsure::Decide };
            let decision = self.meters.admit_call(
                &who.tenant.id,
                who.caps(Limit::ConcurrentCalls),
                self.view(Limit::ConcurrentCalls),
                if_unsure,
                &self.reconcile_wanted,
            );
            match decision {
                CallDecision::Admitted(slot) => return Ok(slot),
                CallDecision::Refused(cap) => return Err(self.refuse(&cap)),
                CallDecision::Unsure => {}
            }
            let _ = timeout_at(deadline, reconciled).await;
        }
    }

    /// What this node knows of the other nodes' counts for a limit. Every node counts calls, but only the nodes that
    /// take requests count requests.
    fn view(&self, limit: Limit) -> View {
        let peers = self.cluster.roster.peers();
        match peers.iter().filter(|peer| peer.takes_requests || limit == Limit::ConcurrentCalls).count() {
            0 => View::Alone,
            _ if self.cluster.bus.is_up() => View::Reconciled,
            others => View::Partitioned { nodes: others + 1 },
        }
    }

    /// Counts a refusal in the metrics, and returns the error for the caller.
    pub(crate) fn refuse(&self, cap: &Cap) -> Error {
        self.metrics.refusals.with_label_values(&[cap.limit.name()]).inc();
        cap.to_error()
    }
}
