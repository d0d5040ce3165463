//! A circuit breaker for models, so that runs with a fallback do not wait for a provider that is known to be down.
//!
//! Each node keeps its own, and keeps tenants apart, so that one tenant's requests never switch another's model.

use std::time::Duration;

use tokio::time::Instant;

use crate::{
    access::Caller,
    base::{ExpiringMap, Expiry, TenantId},
};

/// A model that is down is tried again by one run in each period of this length.
const PROBE_INTERVAL: Duration = Duration::from_secs(30);
/// An outage that no run has met or skipped for this long is forgotten.
const MEMORY: Duration = Duration::from_secs(600);
const MAX_ENTRIES: u64 = 10_000;

#[derive(Clone, PartialEq, Eq, Hash)]
struct Target {
    tenant: TenantId,
    /// The revision of the provider's settings, which is unique. An edit therefore ends an outage.
    revision: i64,
    /// `None` stands for all of the provider's models.
    model: Option<String>,
}

pub(crate) struct Outages {
    next_probes: ExpiringMap<Target, Instant>,
}

/// The model alone, and its whole provider.
fn targets(caller: &Caller, model: &str) -> Option<[Target; 2]> {
    let (provider, model) = model.split_once('/')?;
    let revision = caller.tenant.providers.get(provider)?.revision;
    Some([Some(model.to_owned()), None].map(|model| Target { tenant: caller.tenant.id.clone(), revision, model }))
}

impl Outages {
    pub(crate) fn new() -> Self {
        Self { next_probes: ExpiringMap::new(MAX_ENTRIES, Expiry::AfterWrite(MEMORY)) }
    }

    pub(crate) fn record_failure(&self, caller: &Caller, model: &str, is_whole_provider: bool) {
        if let Some([of_model, of_provider]) = targets(caller, model) {
            let target = if is_whole_provider { of_provider } else { of_model };
            self.next_probes.insert(target, Instant::now() + PROBE_INTERVAL);
        }
    }

    pub(crate) fn record_success(&self, caller: &Caller, model: &str) {
        for target in targets(caller, model).iter().flatten() {
            self.next_probes.remove(target);
        }
    }

    /// Whether to ask this model. If it is down and its next probe is due, the caller is that probe.
    pub(crate) fn admits(&self, caller: &Caller, model: &str) -> bool {
        targets(caller, model).into_iter().flatten().all(|target| self.admits_to(target))
    }

    fn admits_to(&self, target: Target) -> bool {
        match self.next_probes.get(&target) {
            None => true,
            Some(next_probe) if next_probe > Instant::now() => false,
            Some(_) => {
                self.next_probes.insert(target, Instant::now() + PROBE_INTERVAL);
                true
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use serde_json::json;

    use super::*;
    use crate::{
        settings::{Stored, Tenant},
        tenants::TenantSnapshot,
    };

    fn caller() -> Caller {
        let mut tenant = TenantSnapshot::for_test(Tenant::default());
        let provider = Stored::for_test("p", serde_json::from_value(json!({"kind": "anthropic"})).unwrap());
        tenant.providers.insert(provider.name.clone(), Arc::new(provider));
        Caller::for_test(tenant)
    }

    #[tokio::test(start_paused = true)]
    async fn a_model_that_is_down_is_probed_by_one_run_at_a_time_until_it_answers() {
        let (outages, caller) = (Outages::new(), caller());
        outages.record_failure(&caller, "p/big", false);
        assert_eq!(["p/big", "p/small"].map(|model| outages.admits(&caller, model)), [false, true]);

        tokio::time::advance(PROBE_INTERVAL).await;
        assert_eq!([(); 2].map(|()| outages.admits(&caller, "p/big")), [true, false]);
        outages.record_success(&caller, "p/big");
        assert!(outages.admits(&caller, "p/big"));
    }

    #[tokio::test(start_paused = true)]
    async fn a_provider_that_cannot_be_reached_is_skipped_for_all_its_models_but_only_by_its_tenant() {
        let (outages, first, second) = (Outages::new(), caller(), caller());
        outages.record_failure(&first, "p/big", true);
        assert_eq!([&first, &second].map(|caller| outages.admits(caller, "p/small")), [false, true]);
    }
}
