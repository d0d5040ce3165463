//! All of this node's meters, and the decisions to admit a request or a call by them.

use std::{sync::Arc, time::Duration};

use ahash::HashMap;
use parking_lot::{Mutex, MutexGuard};
use tokio::{sync::Notify, time::Instant};

use super::{
    Cap, Limit, RECONCILE_INTERVAL,
    meter::{Meter, View},
};
use crate::base::TenantId;

/// How old a count of other nodes' calls may be. It is also how long a call waits for a newer count.
pub(super) const MAX_READING_AGE: Duration = RECONCILE_INTERVAL.saturating_mul(3);

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct MeterKey {
    pub(super) limit: Limit,
    pub(super) tenant: TenantId,
    /// `None` for the meter of the whole tenant.
    pub(super) user: Option<Arc<str>>,
}

impl MeterKey {
    fn new(tenant: &TenantId, cap: &Cap) -> Self {
        Self { limit: cap.limit, tenant: tenant.clone(), user: cap.user.clone() }
    }
}

type MeterMap = HashMap<MeterKey, Meter>;

#[derive(Default)]
pub(super) struct Meters(Mutex<MeterMap>);

/// A request has come too soon.
pub(super) struct RateExceeded {
    pub(super) cap: Cap,
    pub(super) wait: Duration,
}

/// What to do with a call if the count of other nodes' calls is missing, or says that the limit is reached.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum IfUnsure {
    Wait,
    /// Admit or refuse it by what is known.
    Decide,
}

pub(super) enum CallDecision {
    Admitted(CallSlot),
    Refused(Cap),
    /// Try again after the next reconciliation.
    Unsure,
}

/// Counts a call towards `concurrent_calls` until it is dropped.
pub(crate) struct CallSlot {
    meters: Arc<Meters>,
    keys: Vec<MeterKey>,
}

impl Drop for CallSlot {
    fn drop(&mut self) {
        let mut meters = self.meters.lock();
        for key in &self.keys {
            if let Some(meter) = meters.get_mut(key) {
                meter.in_flight -= 1;
            }
        }
    }
}

impl Meters {
    pub(super) fn lock(&self) -> MutexGuard<'_, MeterMap> {
        self.0.lock()
    }

    /// Counts a request towards all of `caps`, or towards none.
    pub(super) fn admit_request(
        &self,
        tenant: &TenantId,
        caps: impl Iterator<Item = Cap> + Clone,
        view: View,
    ) -> Result<(), RateExceeded> {
        let mut meters = self.lock();
        let now = Instant::now();
        for cap in caps.clone() {
            if let Some(wait) = existing(&mut meters, tenant, &cap, now).and_then(|meter| meter.wait(view, now)) {
                return Err(RateExceeded { cap, wait });
            }
        }

        for cap in caps {
            existing_or_new(&mut meters, tenant, &cap, now).admit_request();
        }
        Ok(())
    }

    /// Counts a call towards all of `caps`, or towards none. If it lacks a recent count of other nodes' calls, it
    /// notifies `reconcile_wanted`.
    pub(super) fn admit_call(
        self: &Arc<Self>,
        tenant: &TenantId,
        caps: impl Iterator<Item = Cap> + Clone,
        view: View,
        if_unsure: IfUnsure,
        reconcile_wanted: &Notify,
    ) -> CallDecision {
        let mut meters = self.lock();
        let now = Instant::now();

        // If this node's own calls fill a cap, no news from other nodes can change the answer.
        let is_full_here = |meter: &mut Meter| meter.in_flight as f64 >= meter.allowance(view);
        if let Some(cap) = caps.clone().find(|cap| existing(&mut meters, tenant, cap, now).is_some_and(is_full_here)) {
            return CallDecision::Refused(cap);
        }

        let mut is_unsure = false;
        for cap in caps.clone() {
            let meter = existing_or_new(&mut meters, tenant, &cap, now);
            let recent_reading = meter.last_reading.filter(|reading| now - reading.at <= MAX_READING_AGE);
            let elsewhere = match (view, recent_reading) {
                (View::Reconciled, Some(reading)) => reading.in_flight_elsewhere,
                (View::Reconciled, None) => {
                    reconcile_wanted.notify_one();
                    is_unsure = true;
                    0
                }
                _ => 0,
            };
            let is_full = meter.in_flight + elsewhere >= cap.max;
            if is_full && if_unsure == IfUnsure::Decide {
                return CallDecision::Refused(cap);
            }
            is_unsure |= is_full;
        }
        if is_unsure && if_unsure == IfUnsure::Wait {
            return CallDecision::Unsure;
        }

        for cap in caps.clone() {
            existing_or_new(&mut meters, tenant, &cap, now).admit_call();
        }
        let keys = caps.map(|cap| MeterKey::new(tenant, &cap)).collect();
        CallDecision::Admitted(CallSlot { meters: self.clone(), keys })
    }
}

/// Checks use this look-up, so that a refused request creates no meter. Otherwise a flood of requests with made-up
/// user ids could fill the memory.
fn existing<'a>(meters: &'a mut MeterMap, tenant: &TenantId, cap: &Cap, now: Instant) -> Option<&'a mut Meter> {
    let meter = meters.get_mut(&MeterKey::new(tenant, cap))?;
    meter.touch(cap.max, now);
    Some(meter)
}

fn existing_or_new<'a>(meters: &'a mut MeterMap, tenant: &TenantId, cap: &Cap, now: Instant) -> &'a mut Meter {
    let meter = meters.entry(MeterKey::new(tenant, cap)).or_insert_with(|| Meter::new(cap.max, now));
    meter.touch(cap.max, now);
    meter
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    /// Sends a request under a limit of one per second, for the user and for the tenant.
    fn request(meters: &Meters, user: &str) -> Result<(), Duration> {
        let caps = [Some(user.into()), None].map(|user| Cap { limit: Limit::RequestsPerSecond, user, max: 1 });
        meters.admit_request(&"tenant".into(), caps.into_iter(), View::Alone).map_err(|exceeded| exceeded.wait)
    }

    /// Makes a call under a limit of one at a time.
    fn call(meters: &Arc<Meters>, view: View, if_unsure: IfUnsure) -> CallDecision {
        let caps = [Cap { limit: Limit::ConcurrentCalls, user: None, max: 1 }];
        meters.admit_call(&"tenant".into(), caps.into_iter(), view, if_unsure, &Notify::new())
    }

    #[tokio::test(start_paused = true)]
    async fn a_refused_request_is_told_how_long_to_wait() {
        let meters = Meters::default();
        assert_eq!([request(&meters, "ann"), request(&meters, "ann")], [Ok(()), Err(Duration::from_secs(1))]);
        advance(Duration::from_secs(1)).await;
        assert_eq!(request(&meters, "ann"), Ok(()));
    }

    #[tokio::test(start_paused = true)]
    async fn a_refused_request_creates_no_meter() {
        let meters = Meters::default();
        assert!(request(&meters, "ann").is_ok());
        assert!(request(&meters, "bob").is_err());
        assert_eq!(meters.lock().len(), 2);
    }

    #[test]
    fn a_call_holds_its_slot_until_it_is_dropped() {
        let meters = Arc::default();
        let first = call(&meters, View::Alone, IfUnsure::Wait);
        assert!(matches!(call(&meters, View::Alone, IfUnsure::Wait), CallDecision::Refused(_)));
        drop(first);
        assert!(matches!(call(&meters, View::Alone, IfUnsure::Wait), CallDecision::Admitted(_)));
    }

    #[test]
    fn a_call_without_a_count_from_other_nodes_waits_before_it_is_admitted() {
        let meters = Arc::default();
        assert!(matches!(call(&meters, View::Reconciled, IfUnsure::Wait), CallDecision::Unsure));
        assert!(matches!(call(&meters, View::Reconciled, IfUnsure::Decide), CallDecision::Admitted(_)));
    }

    #[tokio::test(start_paused = true)]
    async fn a_call_that_other_nodes_keep_out_waits_before_it_is_refused() {
        let meters: Arc<Meters> = Arc::default();
        call(&meters, View::Reconciled, IfUnsure::Wait);
        for meter in meters.lock().values_mut() {
            let report = meter.report();
            meter.reconcile(report, 1, 1, Instant::now());
        }

        assert!(matches!(call(&meters, View::Reconciled, IfUnsure::Wait), CallDecision::Unsure));
        assert!(matches!(call(&meters, View::Reconciled, IfUnsure::Decide), CallDecision::Refused(_)));
    }
}
