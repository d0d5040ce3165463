//! How many requests, and how many bytes of bodies, a node may hold at once, and each tenant's share of that.

use std::sync::Arc;

use toolway_egress::Budget;

use crate::{
    base::{TenantId, WeakMap},
    settings::Config,
};

/// The budgets of a node, or of one tenant on that node.
pub(crate) struct Budgets {
    /// Requests and streams in progress.
    pub(crate) requests: Arc<Budget>,
    /// Buffered bytes of request and response bodies.
    pub(crate) bytes: Arc<Budget>,
}

/// A node's budgets. Each tenant may use half of them.
pub(crate) struct NodeLoad {
    node: Budgets,
    /// Snapshots and requests hold the strong references. A reloaded snapshot finds its tenant's budgets here, so what
    /// is in use still counts after a change to the tenant.
    tenants: WeakMap<TenantId, Budgets>,
}

impl NodeLoad {
    pub(super) fn new(config: &Config) -> Self {
        // A tenant's half must have room for the largest result.
        let bytes = Budget::new(config.max_buffered_bytes.max(4 * config.max_result_bytes));
        Self { node: Budgets { requests: Budget::new(config.max_requests), bytes }, tenants: WeakMap::default() }
    }

    /// The number of requests and streams in progress.
    pub(crate) fn requests(&self) -> usize {
        self.node.requests.used()
    }

    pub(crate) fn buffered_bytes(&self) -> usize {
        self.node.bytes.used()
    }

    pub(super) fn budgets_of(&self, tenant: &TenantId) -> Arc<Budgets> {
        let halves = || Budgets { requests: self.node.requests.half(), bytes: self.node.bytes.half() };
        self.tenants.get_or_insert_with(tenant.clone(), halves)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tenant_keeps_its_budgets_while_they_are_in_use() {
        let load = NodeLoad::new(&Config::for_test());
        let tenant = TenantId::generate();
        assert!(Arc::ptr_eq(&load.budgets_of(&tenant), &load.budgets_of(&tenant)));
    }

    #[test]
    fn a_tenant_that_has_used_its_half_leaves_room_for_another() {
        let load = NodeLoad::new(&Config { max_requests: 100, ..Config::for_test() });
        let busy = load.budgets_of(&TenantId::generate()).requests.reserve();
        let other = load.budgets_of(&TenantId::generate()).requests.reserve();
        assert_eq!([busy.add(50).is_ok(), busy.add(1).is_ok(), other.add(1).is_ok()], [true, false, true]);
    }
}
