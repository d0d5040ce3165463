//! Load shedding: how many requests, and how many bytes of bodies, a node holds at once.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use toolway_egress::{Budget, Claim, Full};

use super::Limit;
use crate::{Code, Config, Error, Gateway, Result, access::Caller, tenants::TenantId};

pub(crate) struct Tally {
    requests: Arc<Budget>,
    pub(crate) bytes: Arc<Budget>,
}

pub(crate) struct Load {
    pub(crate) node: Tally,
    /// A tenant's snapshot holds its tally, which so outlasts a change to the tenant.
    tenants: Mutex<HashMap<TenantId, Weak<Tally>>>,
}

impl Load {
    pub(crate) fn new(config: &Config) -> Self {
        // A tenant's half has to hold the longest result.
        let bytes = Budget::new(config.max_buffered_bytes.max(4 * config.max_result_bytes));
        Self { node: Tally { requests: Budget::new(config.max_requests), bytes }, tenants: Mutex::default() }
    }

    pub(crate) fn requests(&self) -> usize {
        self.node.requests.used()
    }

    pub(crate) fn tally_of(&self, tenant: &TenantId) -> Arc<Tally> {
        let mut tenants = self.tenants.lock();
        if tenants.len() == tenants.capacity() {
            tenants.retain(|_, tally| tally.strong_count() > 0);
        }
        let half = || Arc::new(Tally { requests: self.node.requests.half(), bytes: self.node.bytes.half() });
        let tally = tenants.get(tenant).and_then(Weak::upgrade).unwrap_or_else(half);
        tenants.insert(tenant.clone(), Arc::downgrade(&tally));
        tally
    }
}

/// What one request adds to the load, until it is dropped.
pub(crate) struct Share {
    pub(crate) tenant: Arc<Tally>,
    pub(crate) body: Claim,
    _request: Claim,
}

impl Gateway {
    pub(crate) fn take_share(&self, caller: &Caller) -> Result<Share> {
        let tenant = caller.tenant.tally.clone();
        let (request, body) = (tenant.requests.claim(), tenant.bytes.claim());
        request.add(1).map_err(|full| self.shed(Limit::NodeRequests, full))?;
        // Answers that their clients leave unread may have overdrawn the bytes.
        body.add(0).map_err(|full| self.shed(Limit::NodeBytes, full))?;
        Ok(Share { tenant, body, _request: request })
    }

    pub(crate) fn shed(&self, limit: Limit, full: Full) -> Error {
        self.metrics.refusals.with_label_values(&[limit.name()]).inc();
        let unit = if limit == Limit::NodeBytes { "bytes of bodies" } else { "requests" };
        Error::new(Code::Overloaded, format!("{full} {unit} at once; try again"))
    }
}
