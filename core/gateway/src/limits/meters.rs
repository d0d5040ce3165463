//! Admits requests and calls by their meters.

use std::{collections::HashMap, pin::pin, sync::Arc, time::Duration};

use parking_lot::{Mutex, MutexGuard};
use tokio::{
    sync::Notify,
    time::{Instant, timeout_at},
};

use super::{
    Cap, Limit, RECONCILE_INTERVAL,
    meter::{Meter, View},
};
use crate::{Gateway, Result, access::Caller, tenants::TenantId};

/// How old a count of other nodes' calls may be, and how long a call waits for a better one.
const PATIENCE: Duration = RECONCILE_INTERVAL.saturating_mul(3);

pub(super) type Key = (Limit, TenantId, Option<Arc<str>>);

#[derive(Default)]
pub(crate) struct Meters {
    all: Mutex<HashMap<Key, Meter>>,
    /// Asks for a reconciliation now.
    pub(crate) prompt: Notify,
    pub(super) reconciled: Notify,
}

impl Meters {
    pub(super) fn all(&self) -> MutexGuard<'_, HashMap<Key, Meter>> {
        self.all.lock()
    }
}

fn key(caller: &Caller, cap: &Cap) -> Key {
    (cap.limit, caller.tenant.id.clone(), cap.user.clone())
}

/// A request that is refused makes no meter, or a flood could make one for each name of a user.
fn existing<'a>(all: &'a mut HashMap<Key, Meter>, caller: &Caller, cap: &Cap, now: Instant) -> Option<&'a mut Meter> {
    let meter = all.get_mut(&key(caller, cap))?;
    meter.touch(cap.most, now);
    Some(meter)
}

fn meter<'a>(all: &'a mut HashMap<Key, Meter>, caller: &Caller, cap: &Cap, now: Instant) -> &'a mut Meter {
    let meter = all.entry(key(caller, cap)).or_insert_with(|| Meter::new(cap.most, now));
    meter.touch(cap.most, now);
    meter
}

/// A call's place among `concurrent_calls`, until it is dropped.
pub(crate) struct Slot {
    gateway: Arc<Gateway>,
    keys: Vec<Key>,
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut all = self.gateway.meters.all();
        for key in &self.keys {
            all.get_mut(key).into_iter().for_each(|meter| meter.held -= 1);
        }
    }
}

impl Gateway {
    pub(super) fn view(&self, limit: Limit) -> View {
        let peers = self.roster.peers();
        match peers.iter().filter(|peer| peer.takes_requests || limit == Limit::ConcurrentCalls).count() {
            0 => View::Alone,
            _ if self.bus.is_up() => View::Reconciled,
            others => View::Apart(others + 1),
        }
    }

    pub(crate) fn admit_request(&self, caller: &Caller) -> Result<()> {
        let caps = caller.caps(Limit::RequestsPerSecond);
        if caps.clone().next().is_none() {
            return Ok(());
        }
        let (view, mut all) = (self.view(Limit::RequestsPerSecond), self.meters.all());
        let now = Instant::now();
        for cap in caps.clone() {
            if let Some(wait) = existing(&mut all, caller, &cap, now).and_then(|meter| meter.wait(view, now)) {
                drop(all);
                return Err(self.refuse(&cap).retry_after(wait));
            }
        }
        caps.for_each(|cap| meter(&mut all, caller, &cap, now).admit_request());
        Ok(())
    }

    /// A call that other nodes' calls seem to keep out waits for a newer count, since those may have ended. So a client
    /// that stays within its limit is not refused for moving between nodes.
    pub(crate) async fn admit_call(self: &Arc<Self>, caller: &Caller) -> Result<Option<Slot>> {
        if caller.caps(Limit::ConcurrentCalls).next().is_none() {
            return Ok(None);
        }
        let deadline = Instant::now() + PATIENCE;
        Box::pin(async {
            loop {
                let reconciled = pin!(self.meters.reconciled.notified());
                if let Some(slot) = self.try_admit_call(caller, Instant::now() < deadline)? {
                    return Ok(Some(slot));
                }
                let _ = timeout_at(deadline, reconciled).await;
            }
        })
        .await
    }

    fn try_admit_call(self: &Arc<Self>, caller: &Caller, may_wait: bool) -> Result<Option<Slot>> {
        let (caps, view) = (caller.caps(Limit::ConcurrentCalls), self.view(Limit::ConcurrentCalls));
        let (mut all, mut is_unsure) = (self.meters.all(), false);
        let now = Instant::now();
        let is_full_here = |meter: &mut Meter| meter.held as f64 >= meter.allowance(view);
        if let Some(cap) = caps.clone().find(|cap| existing(&mut all, caller, cap, now).is_some_and(is_full_here)) {
            return Err(self.refuse(&cap));
        }
        for cap in caps.clone() {
            let meter = meter(&mut all, caller, &cap, now);
            let elsewhere = match (view, meter.last.filter(|last| now - last.at <= PATIENCE)) {
                (View::Reconciled, Some(last)) => last.held_elsewhere,
                (View::Reconciled, None) => {
                    self.meters.prompt.notify_one();
                    is_unsure = true;
                    0
                }
                _ => 0,
            };
            let is_full = meter.held + elsewhere >= cap.most;
            if is_full && !may_wait {
                return Err(self.refuse(&cap));
            }
            is_unsure |= is_full;
        }
        if is_unsure && may_wait {
            return Ok(None);
        }
        caps.clone().for_each(|cap| meter(&mut all, caller, &cap, now).admit_call());
        Ok(Some(Slot { gateway: self.clone(), keys: caps.map(|cap| key(caller, &cap)).collect() }))
    }
}
