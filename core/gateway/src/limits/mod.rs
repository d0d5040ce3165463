//! Keeps one tenant or user from taking what the others need.
//!
//! - Requests and calls are counted in each node's memory. Redis tells a node what the others have counted.
//! - Runs, tokens, servers and sessions are counted in Postgres, where they are stored.
//! - A node sheds the load that it cannot carry, and one tenant may be half of that load.

mod load;
mod meter;
mod meters;
mod quotas;
mod reconcile;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub(crate) use self::{
    load::{Load, Share, Tally},
    meters::{Meters, Slot},
    reconcile::{RECONCILE_INTERVAL, reconcile},
};
use crate::{Code, Error, Gateway, Result, access::Caller, document::check_range};

/// A tenant's limits, over all nodes. One that is left out does not apply.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Limits {
    /// Requests in a second, which may all come at once.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(minimum = 1)]
    pub requests_per_second: Option<u32>,
    /// Tool calls in flight. A run's calls and approved ones wait for their turn; others are refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(minimum = 1)]
    pub concurrent_calls: Option<u32>,
    /// Runs that are queued or running.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub concurrent_runs: Option<u32>,
    /// Live sessions. An idle one makes room for a new one.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(minimum = 1)]
    pub sessions: Option<u32>,
    /// A tenant's own servers; for a user, the servers at which they have a credential.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub servers: Option<u32>,
    /// Input and output tokens in a calendar month, in UTC.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens_per_month: Option<u64>,
    /// The same limits for each end user. They have no `per_user` of their own.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(no_recursion)]
    pub per_user: Option<Box<Limits>>,
}

/// What can refuse a request.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Limit {
    RequestsPerSecond,
    ConcurrentCalls,
    ConcurrentRuns,
    Sessions,
    Servers,
    TokensPerMonth,
    NodeRequests,
    NodeBytes,
}

impl Limit {
    pub(crate) const NAMES: [&str; 8] = [
        "requests_per_second",
        "concurrent_calls",
        "concurrent_runs",
        "sessions",
        "servers",
        "tokens_per_month",
        "node_requests",
        "node_bytes",
    ];

    fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }
}

/// One limit, as it binds one tenant or one of its users.
#[derive(Clone)]
pub(crate) struct Cap {
    limit: Limit,
    pub(crate) user: Option<Arc<str>>,
    pub(crate) most: u64,
}

impl Limits {
    pub(crate) fn check(&self) -> Result<()> {
        if self.per_user.as_ref().is_some_and(|users| users.per_user.is_some()) {
            return Err(Error::invalid("`limits.per_user` has no `per_user` of its own"));
        }
        for (prefix, limits) in [("limits", Some(self)), ("limits.per_user", self.per_user.as_deref())] {
            for limit in [Limit::RequestsPerSecond, Limit::ConcurrentCalls, Limit::Sessions] {
                let most = limits.and_then(|limits| limits.of(limit)?.try_into().ok());
                check_range(&format!("{prefix}.{}", limit.name()), most, 1..=u32::MAX)?;
            }
        }
        Ok(())
    }

    fn of(&self, limit: Limit) -> Option<u64> {
        let count = match limit {
            Limit::RequestsPerSecond => self.requests_per_second,
            Limit::ConcurrentCalls => self.concurrent_calls,
            Limit::ConcurrentRuns => self.concurrent_runs,
            Limit::Sessions => self.sessions,
            Limit::Servers => self.servers,
            Limit::TokensPerMonth => return self.tokens_per_month,
            Limit::NodeRequests | Limit::NodeBytes => None,
        };
        count.map(u64::from)
    }

    /// The user's cap comes first, so that it is the one named where both are reached.
    pub(crate) fn caps(&self, limit: Limit, user: Option<&Arc<str>>) -> impl Iterator<Item = Cap> + Clone + use<> {
        let users = user.and_then(|user| {
            self.per_user.as_ref()?.of(limit).map(|most| Cap { limit, user: Some(user.clone()), most })
        });
        users.into_iter().chain(self.of(limit).map(|most| Cap { limit, user: None, most }))
    }
}

impl Caller {
    pub(crate) fn caps(&self, limit: Limit) -> impl Iterator<Item = Cap> + Clone + use<> {
        self.tenant.settings.limits.caps(limit, self.user.as_ref())
    }
}

impl Gateway {
    /// Counts a refusal, and words it.
    pub(crate) fn refuse(&self, cap: &Cap) -> Error {
        let (name, most) = (cap.limit.name(), cap.most);
        self.metrics.refusals.with_label_values(&[name]).inc();
        let (code, cure) = match cap.limit {
            Limit::RequestsPerSecond => (Code::RateLimited, "slow down"),
            Limit::Servers => (Code::QuotaExceeded, "delete one first"),
            Limit::TokensPerMonth => (Code::QuotaExceeded, "the count begins anew with the next month, in UTC"),
            _ => (Code::RateLimited, "all are busy, so try again when one has ended"),
        };
        let (whose, place) = if cap.user.is_some() { ("user", "limits.per_user") } else { ("tenant", "limits") };
        Error::new(code, format!("this {whose} has reached `{place}.{name}` of {most}; {cure}"))
    }
}
