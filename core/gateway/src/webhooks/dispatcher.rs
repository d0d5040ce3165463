//! Claims the deliveries that are due and starts an attempt for each, as far as their tenants and webhooks have room.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use toolway_egress::{Budget, Reservation};

use super::{Webhooks, delivery::TIMEOUT};
use crate::{
    base::{Counts, Result, WebhookId},
    records::outbox::deliveries::{self, ClaimLimits, ClaimedDelivery},
};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// Attempts tend to end together. Waiting this long after the first lets one claim replace them all.
const BATCHING_PAUSE: Duration = Duration::from_millis(10);
const MAX_IN_FLIGHT: usize = 1024;
// These two protect the receivers, which a backlog would otherwise flood.
const MAX_PER_WEBHOOK: usize = 16;
const MAX_PER_SHARED_WEBHOOK: usize = 128;

/// This node's deliveries in flight.
pub(super) struct InFlight {
    /// A tenant's webhooks count as its users. A shared webhook counts as a tenant of its own.
    budget: Arc<Budget>,
    by_webhook: Mutex<Counts<WebhookId>>,
}

impl InFlight {
    pub(super) fn new() -> Self {
        Self { budget: Budget::new(MAX_IN_FLIGHT), by_webhook: Mutex::default() }
    }

    fn add(&self, delivery: &ClaimedDelivery) -> Reservation {
        self.by_webhook.lock().add(delivery.webhook_id.clone());
        let owner = if delivery.is_shared { delivery.webhook_id.as_str() } else { delivery.tenant_id.as_str() };
        let place = self.budget.share(owner).of_user(&delivery.webhook_id).reserve();
        place.force(1);
        place
    }

    fn claim_limits(&self) -> ClaimLimits {
        let without_room = self.budget.holders_without_room().into_iter();
        ClaimLimits {
            without_room: without_room.map(|(tenant, webhook)| webhook.unwrap_or(tenant)).collect(),
            in_flight: self.by_webhook.lock().iter().map(|(id, count)| (id.clone(), count as i64)).collect(),
            per_webhook: MAX_PER_WEBHOOK,
            per_shared_webhook: MAX_PER_SHARED_WEBHOOK,
            // Room is checked only between claims, so one claim must not be able to take all that is free.
            total: MAX_IN_FLIGHT.saturating_sub(self.budget.used()).div_ceil(4),
        }
    }
}

/// Counts a delivery as in flight until it is dropped.
struct InFlightGuard {
    webhooks: Arc<Webhooks>,
    delivery: ClaimedDelivery,
    place: Reservation,
}

impl InFlightGuard {
    fn new(webhooks: Arc<Webhooks>, delivery: ClaimedDelivery) -> Self {
        Self { place: webhooks.in_flight.add(&delivery), webhooks, delivery }
    }

    async fn attempt(self) -> Result<()> {
        self.webhooks.attempt(&self.delivery).await
    }
}

impl Drop for InFlightGuard {
    fn drop(&mut self) {
        self.place.release();
        self.webhooks.in_flight.by_webhook.lock().remove(self.delivery.webhook_id.clone());
        self.webhooks.claim_wanted.notify_one();
    }
}

impl Webhooks {
    /// One round of the background loop: starts the deliveries that are due, and waits until it is worth looking again.
    pub(crate) async fn dispatch(self: &Arc<Self>) -> Result<()> {
        let started = if self.lifecycle.is_draining() { Ok(()) } else { self.start_due_deliveries().await };
        let _ = timeout(POLL_INTERVAL, self.claim_wanted.notified()).await;
        sleep(BATCHING_PAUSE).await;
        started
    }

    async fn start_due_deliveries(self: &Arc<Self>) -> Result<()> {
        let limits = self.in_flight.claim_limits();
        let most = limits.total;
        let mut tx = self.db.begin_system().await?;
        let claimed = deliveries::claim(&mut tx, limits, TIMEOUT + self.cluster.leases.duration).await?;
        if claimed.is_empty() {
            return Ok(());
        }
        tx.commit().await?;
        if claimed.len() == most {
            self.claim_wanted.notify_one();
        }

        for delivery in claimed {
            let attempt = InFlightGuard::new(self.clone(), delivery).attempt();
            self.lifecycle.tasks.spawn(self.lifecycle.halting.clone().run_until_cancelled_owned(attempt));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Starts this many deliveries of a tenant, 16 to each webhook.
    fn start(in_flight: &InFlight, tenant: &str, count: usize, is_shared: bool) -> Vec<Reservation> {
        let delivery = |number: usize| ClaimedDelivery {
            tenant_id: tenant.into(),
            id: "msg".into(),
            webhook_id: format!("{tenant}-{}", number / MAX_PER_WEBHOOK).as_str().into(),
            is_shared,
            attempts: 1,
        };
        (0..count).map(|number| in_flight.add(&delivery(number))).collect()
    }

    fn is_skipped(in_flight: &InFlight, id: &str) -> bool {
        in_flight.claim_limits().without_room.contains(&id.into())
    }

    #[test]
    fn only_the_large_tenants_are_skipped_when_the_node_fills_up() {
        let in_flight = InFlight::new();
        let _held =
            [("a", 320), ("b", 320), ("quiet", 2)].map(|(tenant, count)| start(&in_flight, tenant, count, false));
        assert!(!is_skipped(&in_flight, "a"));

        let _more = start(&in_flight, "c", 260, false);
        assert_eq!(["a", "b", "c", "quiet"].map(|tenant| is_skipped(&in_flight, tenant)), [true, true, true, false]);
    }

    #[test]
    fn deliveries_to_a_shared_webhook_do_not_hold_back_their_tenant() {
        let in_flight = InFlight::new();
        let _held = start(&in_flight, "tenant", 1000, true);
        assert!(!is_skipped(&in_flight, "tenant"));
    }
}
