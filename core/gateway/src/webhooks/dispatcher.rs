//! Claims the deliveries that are due and starts an attempt for each, within caps on how many are in flight.

use std::{sync::Arc, time::Duration};

use tokio::time::{sleep, timeout};

use super::{Webhooks, delivery::TIMEOUT};
use crate::{
    base::{Counts, Result},
    records::outbox::deliveries::{self, ClaimLimits, ClaimedDelivery},
};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// Attempts tend to end together. Waiting this long after the first lets one claim replace them all.
const BATCHING_PAUSE: Duration = Duration::from_millis(10);
const MAX_IN_FLIGHT: usize = 1024;
// A webhook or tenant with this many deliveries in flight is skipped, and one claim gives it at most this many.
const MAX_PER_WEBHOOK: usize = 16;
const MAX_PER_SHARED_WEBHOOK: usize = 128;
const MAX_PER_TENANT: usize = 48;

/// A webhook or a tenant, with the cap on its deliveries in flight.
#[derive(PartialEq, Eq, Hash)]
struct Group {
    id: String,
    cap: usize,
}

impl Group {
    /// The groups that a delivery counts towards. One to a shared webhook does not count towards its tenant.
    fn all_of(delivery: &ClaimedDelivery) -> Vec<Self> {
        let webhook = delivery.webhook_id.to_string();
        if delivery.is_shared {
            return vec![Self { id: webhook, cap: MAX_PER_SHARED_WEBHOOK }];
        }
        let tenant = delivery.tenant_id.to_string();
        vec![Self { id: webhook, cap: MAX_PER_WEBHOOK }, Self { id: tenant, cap: MAX_PER_TENANT }]
    }
}

/// Counts this node's deliveries in flight.
#[derive(Default)]
pub(super) struct InFlight {
    total: usize,
    by_group: Counts<Group>,
}

impl InFlight {
    fn add(&mut self, delivery: &ClaimedDelivery) {
        self.total += 1;
        for group in Group::all_of(delivery) {
            self.by_group.add(group);
        }
    }

    fn remove(&mut self, delivery: &ClaimedDelivery) {
        self.total -= 1;
        for group in Group::all_of(delivery) {
            self.by_group.remove(group);
        }
    }

    fn claim_limits(&self) -> ClaimLimits {
        let full = self.by_group.iter().filter(|(group, count)| *count >= group.cap);
        ClaimLimits {
            busy: full.map(|(group, _)| group.id.clone()).collect(),
            per_webhook: MAX_PER_WEBHOOK,
            per_shared_webhook: MAX_PER_SHARED_WEBHOOK,
            per_tenant: MAX_PER_TENANT,
            total: MAX_IN_FLIGHT.saturating_sub(self.total),
        }
    }
}

/// Counts a delivery as in flight until it is dropped.
struct InFlightGuard {
    webhooks: Arc<Webhooks>,
    delivery: ClaimedDelivery,
}

impl InFlightGuard {
    fn new(webhooks: Arc<Webhooks>, delivery: ClaimedDelivery) -> Self {
        webhooks.in_flight.lock().add(&delivery);
        Self { webhooks, delivery }
    }

    async fn attempt(self) -> Result<()> {
        self.webhooks.attempt(&self.delivery).await
    }
}

impl Drop for InFlightGuard {
    fn drop(&mut self) {
        self.webhooks.in_flight.lock().remove(&self.delivery);
        self.webhooks.attempt_ended.notify_one();
    }
}

impl Webhooks {
    /// One round of the background loop: starts the deliveries that are due, and waits until it is worth looking again.
    pub(crate) async fn dispatch(self: &Arc<Self>) -> Result<()> {
        let started = if self.lifecycle.is_draining() { Ok(()) } else { self.start_due_deliveries().await };
        let _ = timeout(POLL_INTERVAL, self.attempt_ended.notified()).await;
        sleep(BATCHING_PAUSE).await;
        started
    }

    async fn start_due_deliveries(self: &Arc<Self>) -> Result<()> {
        let limits = self.in_flight.lock().claim_limits();
        let mut tx = self.db.begin_system().await?;
        let claimed = deliveries::claim(&mut tx, limits, TIMEOUT + self.cluster.leases.duration).await?;
        if claimed.is_empty() {
            return Ok(());
        }
        tx.commit().await?;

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

    fn delivery(webhook: &str) -> ClaimedDelivery {
        ClaimedDelivery {
            tenant_id: "tenant".into(),
            id: "msg".into(),
            webhook_id: webhook.into(),
            is_shared: false,
            attempts: 1,
        }
    }

    #[test]
    fn a_webhook_is_skipped_while_it_is_at_its_cap() {
        let mut in_flight = InFlight::default();
        for _ in 0..MAX_PER_WEBHOOK {
            in_flight.add(&delivery("slow"));
        }
        assert_eq!(in_flight.claim_limits().busy, ["slow"]);

        in_flight.remove(&delivery("slow"));
        assert!(in_flight.claim_limits().busy.is_empty());
    }

    #[test]
    fn a_tenants_cap_covers_all_its_webhooks() {
        let mut in_flight = InFlight::default();
        for number in 0..MAX_PER_TENANT {
            in_flight.add(&delivery(&number.to_string()));
        }
        assert_eq!(in_flight.claim_limits().busy, ["tenant"]);
    }

    #[test]
    fn deliveries_to_a_shared_webhook_do_not_hold_back_their_tenant() {
        let mut in_flight = InFlight::default();
        for _ in 0..MAX_PER_SHARED_WEBHOOK {
            in_flight.add(&ClaimedDelivery { is_shared: true, ..delivery("shared") });
        }
        assert_eq!(in_flight.claim_limits().busy, ["shared"]);
    }
}
