//! Load shedding: refuses a request when its node, or its tenant's half of the node, is exceeded.

use std::sync::Arc;

use toolway_egress::{BudgetExceeded, Reservation};

use super::{Limit, Limiter, Subject};
use crate::{
    base::{Code, Error, Result},
    tenants::Budgets,
};

/// What one request takes from its tenant's budgets. Dropping it gives that back.
pub(crate) struct Share {
    pub(crate) budgets: Arc<Budgets>,
    /// The bytes of the request's body that are buffered.
    pub(crate) body: Reservation,
    _request: Reservation,
}

impl Limiter {
    /// Counts a request as under way on this node, or refuses it.
    pub(crate) fn take_share<'a>(&self, who: impl Into<Subject<'a>>) -> Result<Share> {
        let budgets = who.into().tenant.budgets.clone();

        let request = budgets.requests.reserve();
        request.add(1).map_err(|exceeded| self.shed(Limit::NodeRequests, exceeded))?;

        // Adding nothing checks the budget, which responses that their clients do not read may have overdrawn.
        let body = budgets.bytes.reserve();
        body.add(0).map_err(|exceeded| self.shed(Limit::NodeBytes, exceeded))?;

        Ok(Share { budgets, body, _request: request })
    }

    /// Counts a refusal by one of the node's budgets in the metrics, and returns the error for the caller.
    pub(crate) fn shed(&self, limit: Limit, exceeded: BudgetExceeded) -> Error {
        self.count_refusal(limit);
        let unit = if limit == Limit::NodeBytes { "bytes of bodies" } else { "requests" };
        Error::new(Code::Overloaded, format!("{exceeded} {unit} at once; try again"))
    }
}
