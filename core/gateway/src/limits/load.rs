//! Load shedding: how many requests, and how many bytes of their bodies, a node holds at once.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex, PoisonError, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use super::Limit;
use crate::{Code, Error, Gateway, Result, access::Caller, tenants::TenantId};

const MAX_BYTES: usize = 512 * 1024 * 1024;

#[derive(Default)]
pub(crate) struct Tally {
    requests: AtomicUsize,
    bytes: AtomicUsize,
}

#[derive(Default)]
pub(crate) struct Load {
    node: Tally,
    /// A tenant's snapshot holds its tally, which so outlasts a change to the tenant.
    tenants: Mutex<HashMap<TenantId, Weak<Tally>>>,
}

impl Load {
    pub(crate) fn requests(&self) -> usize {
        self.node.requests.load(Relaxed)
    }

    pub(crate) fn tally_of(&self, tenant: &TenantId) -> Arc<Tally> {
        let mut tenants = self.tenants.lock().unwrap_or_else(PoisonError::into_inner);
        if tenants.len() == tenants.capacity() {
            tenants.retain(|_, tally| tally.strong_count() > 0);
        }
        let tally = tenants.get(tenant).and_then(Weak::upgrade).unwrap_or_default();
        tenants.insert(tenant.clone(), Arc::downgrade(&tally));
        tally
    }
}

/// What one request adds to the load, until it is dropped.
pub(crate) struct Share {
    gateway: Arc<Gateway>,
    tenant: Arc<Tally>,
    own: Tally,
}

impl Gateway {
    pub(crate) fn take_share(self: &Arc<Self>, caller: &Caller) -> Result<Share> {
        let share = Share { gateway: self.clone(), tenant: caller.tenant.tally.clone(), own: Tally::default() };
        share.add(Limit::NodeRequests, |tally| &tally.requests, 1, self.config.max_requests).map(|()| share)
    }
}

impl Share {
    pub(crate) fn buffer(&self, bytes: usize) -> Result<()> {
        self.add(Limit::NodeBytes, |tally| &tally.bytes, bytes, MAX_BYTES)
    }

    fn add(&self, limit: Limit, counter: fn(&Tally) -> &AtomicUsize, amount: usize, most: usize) -> Result<()> {
        let [_, tenants, nodes] = [&self.own, &self.tenant, &self.gateway.load.node]
            .map(|it| counter(it).fetch_add(amount, Relaxed) + amount);
        let (holder, most) = match most.div_ceil(2) {
            share if tenants > share => ("this tenant's share of the node", share),
            _ if nodes > most => ("this node", most),
            _ => return Ok(()),
        };
        self.gateway.metrics.refusals.with_label_values(&[limit.name()]).inc();
        let unit = if limit == Limit::NodeBytes { "bytes of request bodies" } else { "requests" };
        Err(Error::new(Code::Overloaded, format!("{holder} is full, at {most} {unit} at once; try again")))
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        for tally in [&*self.tenant, &self.gateway.load.node] {
            tally.requests.fetch_sub(*self.own.requests.get_mut(), Relaxed);
            tally.bytes.fetch_sub(*self.own.bytes.get_mut(), Relaxed);
        }
    }
}
