//! Load shedding: refuses a request when its tenant or user has no room on this node.

use toolway_egress::{BudgetExceeded, Reservation, Share};

use super::{Limiter, Subject};
use crate::{
    base::{Error, Result, TenantId},
    telemetry::NodeLimit,
    tenants::RequestShares,
};

/// What one request takes from its node's budgets. Dropping it gives that back.
pub(crate) struct RequestSlot {
    pub(crate) request: Reservation,
    /// The bytes of the request's body that are buffered.
    pub(crate) body: Reservation,
}

impl Subject<'_> {
    /// This user's share of the bytes that the node may hold.
    pub(crate) fn memory(&self) -> Share {
        self.request_shares().memory.of_user(self.user_or_empty())
    }

    fn requests(&self) -> Share {
        self.request_shares().requests.of_user(self.user_or_empty())
    }

    fn request_shares(&self) -> &RequestShares {
        if self.is_management { &self.tenant.shares.management } else { &self.tenant.shares.work }
    }

    pub(super) fn user_or_empty(&self) -> &str {
        self.user.map_or("", |user| user)
    }
}

impl Limiter {
    /// Fails if this tenant or user has no room for another durable call or run on this node.
    pub(crate) fn ensure_room_for_lease(&self, tenant: &TenantId, user: &str) -> Result<()> {
        self.cluster
            .leases
            .ensure_room(tenant, user)
            .inspect_err(|_| self.metrics.count_node_refusal(NodeLimit::Leases))
    }

    /// Counts a request as under way on this node, or refuses it.
    pub(crate) fn admit_request<'a>(&self, who: impl Into<Subject<'a>>) -> Result<RequestSlot> {
        let who = who.into();
        // Responses that their clients do not read may have used up the caller's memory.
        let body = who.memory().reserve();
        self.reserve_memory(&body, 0)?;

        let request = who.requests().take_or_evict().map_err(|exceeded| {
            self.metrics.count_node_refusal(NodeLimit::Requests);
            Error::no_room(exceeded, "requests and streams")
        })?;
        Ok(RequestSlot { request, body })
    }

    /// Adds to a reservation of memory. A refusal is counted in the metrics.
    pub(crate) fn reserve_memory(&self, memory: &Reservation, bytes: usize) -> Result<()> {
        memory.add(bytes).map_err(|exceeded| self.refuse_memory(exceeded))
    }

    /// The error for a caller that has no room in the node's memory. It is counted in the metrics.
    pub(crate) fn refuse_memory(&self, exceeded: BudgetExceeded) -> Error {
        self.metrics.count_node_refusal(NodeLimit::Bytes);
        Error::no_memory(exceeded)
    }
}
