//! The limits that the operator sets for a tenant.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::base::{Error, Result, Usd, document::check_range};

/// A tenant's limits, counted over all nodes. A limit that is left out does not apply.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Limits {
    /// The maximum number of requests per second. A whole second's requests may arrive at once.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(minimum = 1)]
    pub requests_per_second: Option<u32>,
    /// The maximum number of tool calls in flight. Above it, a run's calls and approved calls wait for their turn, and
    /// other calls are refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(minimum = 1)]
    pub concurrent_calls: Option<u32>,
    /// The maximum number of runs that are queued or running.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub concurrent_runs: Option<u32>,
    /// The maximum number of live sessions. An idle session is closed to make room for a new one.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(minimum = 1)]
    pub sessions: Option<u32>,
    /// The maximum number of the tenant's own servers. As a limit per user, it is the maximum number of servers
    /// for which one end user can store a credential.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub servers: Option<u32>,
    /// The maximum number of input and output tokens in a calendar month, in UTC.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens_per_month: Option<u64>,
    /// The most US dollars that models may cost in a calendar month, in UTC. A model without a price is then refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<f64>, minimum = 0)]
    pub usd_per_month: Option<Usd>,
    /// Limits of the same kinds that apply to each end user. They cannot have a `per_user` of their own.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(no_recursion)]
    pub per_user: Option<Box<Limits>>,
}

impl Limits {
    pub(super) fn check(&self) -> Result<()> {
        if self.per_user.as_ref().is_some_and(|per_user| per_user.per_user.is_some()) {
            return Err(Error::invalid("`limits.per_user` has no `per_user` of its own"));
        }
        self.check_ranges("limits")?;
        if let Some(per_user) = &self.per_user {
            per_user.check_ranges("limits.per_user")?;
        }
        Ok(())
    }

    fn check_ranges(&self, path: &str) -> Result<()> {
        check_range(&format!("{path}.requests_per_second"), self.requests_per_second, 1..=u32::MAX)?;
        check_range(&format!("{path}.concurrent_calls"), self.concurrent_calls, 1..=u32::MAX)?;
        check_range(&format!("{path}.sessions"), self.sessions, 1..=u32::MAX)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn check(limits: Value) -> Result<()> {
        serde_json::from_value::<Limits>(limits).unwrap().check()
    }

    #[test]
    fn a_limit_of_no_sessions_is_refused_by_its_path() {
        let error = check(json!({"per_user": {"sessions": 0}})).unwrap_err();
        assert!(error.detail.starts_with("`limits.per_user.sessions` must be 1 to"), "{error}");
    }

    #[test]
    fn a_quota_may_be_zero() {
        assert!(check(json!({"concurrent_runs": 0, "servers": 0, "tokens_per_month": 0})).is_ok());
    }

    #[test]
    fn per_user_limits_do_not_nest() {
        assert!(check(json!({"per_user": {"per_user": {}}})).is_err());
    }
}
