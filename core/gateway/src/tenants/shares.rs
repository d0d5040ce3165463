//! The budgets that every request uses, and each tenant's shares of them. A snapshot holds those shares, so that a warm
//! call takes no node-wide lock to find them.

use std::sync::Arc;

use toolway_egress::{Budget, Share};

use crate::{base::TenantId, settings::Config};

/// Three quarters of this hold over a million calls without payloads, which is a minute of a node's full speed.
const CALL_LOG_BYTES: usize = 256 << 20;

/// A node's budgets.
pub(crate) struct NodeBudgets {
    /// Requests and streams in progress.
    pub(crate) requests: Arc<Budget>,
    /// The bytes that callers make the node hold, such as bodies, results and journals.
    pub(crate) memory: Arc<Budget>,
    /// The bytes of the calls that wait to be logged.
    pub(crate) call_log: Arc<Budget>,
}

/// A tenant's shares of its node's budgets.
pub(crate) struct TenantShares {
    pub(crate) work: RequestShares,
    /// Management routes count as a tenant of their own, so they find room when the tenant's work has used up its share.
    pub(crate) management: RequestShares,
    pub(crate) call_log: Share,
}

pub(crate) struct RequestShares {
    pub(crate) requests: Share,
    pub(crate) memory: Share,
}

impl NodeBudgets {
    pub(super) fn new(config: &Config) -> Self {
        Self {
            requests: Budget::new(config.max_requests),
            // One caller must have room for the largest result and its copies.
            memory: Budget::new(config.max_buffered_bytes.max(4 * config.max_result_bytes)),
            call_log: Budget::new(CALL_LOG_BYTES),
        }
    }

    /// What the tenant holds already counts in these shares too, so nothing is forgotten when a snapshot is reloaded.
    pub(super) fn shares_of(&self, tenant: &TenantId) -> TenantShares {
        let shares = |name| RequestShares { requests: self.requests.share(name), memory: self.memory.share(name) };
        TenantShares {
            work: shares(tenant),
            management: shares(&tenant.management_share()),
            call_log: self.call_log.share(tenant),
        }
    }
}
