//! Which limits there are, and which of them apply to a tenant and its end user.

use std::sync::Arc;

use serde_json::{Value, json};

use crate::{
    base::{Code, Error, Usd},
    settings::Limits,
    tenants::TenantSnapshot,
};

/// A kind of limit in a tenant's settings.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Limit {
    RequestsPerSecond,
    ConcurrentCalls,
    ConcurrentRuns,
    Sessions,
    Servers,
    TokensPerMonth,
    /// Its values are in billionths of a dollar.
    UsdPerMonth,
}

impl Limit {
    pub(super) const ALL: [Self; 7] = [
        Self::RequestsPerSecond,
        Self::ConcurrentCalls,
        Self::ConcurrentRuns,
        Self::Sessions,
        Self::Servers,
        Self::TokensPerMonth,
        Self::UsdPerMonth,
    ];

    /// Its name in settings, error messages, metrics and Redis keys.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::RequestsPerSecond => "requests_per_second",
            Self::ConcurrentCalls => "concurrent_calls",
            Self::ConcurrentRuns => "concurrent_runs",
            Self::Sessions => "sessions",
            Self::Servers => "servers",
            Self::TokensPerMonth => "tokens_per_month",
            Self::UsdPerMonth => "usd_per_month",
        }
    }

    fn value_in(self, limits: &Limits) -> Option<u64> {
        match self {
            Self::RequestsPerSecond => limits.requests_per_second.map(u64::from),
            Self::ConcurrentCalls => limits.concurrent_calls.map(u64::from),
            Self::ConcurrentRuns => limits.concurrent_runs.map(u64::from),
            Self::Sessions => limits.sessions.map(u64::from),
            Self::Servers => limits.servers.map(u64::from),
            Self::TokensPerMonth => limits.tokens_per_month,
            Self::UsdPerMonth => limits.usd_per_month.map(Usd::nanos),
        }
    }

    /// A value of this limit, in the unit of its setting.
    pub(super) fn shown(self, value: u64) -> Value {
        if self == Self::UsdPerMonth { json!(Usd::from_nanos(value)) } else { json!(value) }
    }
}

/// A limit with its configured value, for a whole tenant or for one of its end users.
#[derive(Clone)]
pub(crate) struct Cap {
    pub(super) limit: Limit,
    /// `None` if it applies to the whole tenant.
    pub(crate) user: Option<Arc<str>>,
    pub(crate) max: u64,
}

impl Cap {
    /// The error for a caller that has reached this cap.
    pub(super) fn to_error(&self) -> Error {
        let (code, advice) = match self.limit {
            Limit::RequestsPerSecond => (Code::RateLimited, "slow down"),
            Limit::Servers => (Code::QuotaExceeded, "delete one first"),
            Limit::TokensPerMonth | Limit::UsdPerMonth => {
                (Code::QuotaExceeded, "the count begins anew with the next month")
            }
            _ => (Code::RateLimited, "all are busy, so try again when one has ended"),
        };
        let (whose, path) = if self.user.is_some() { ("user", "limits.per_user") } else { ("tenant", "limits") };
        let name = self.limit.name();
        let max = self.limit.shown(self.max).to_string();
        Error::new(
            code,
            format!("this {whose} has reached `{path}.{name}` of {}; {advice}", max.trim_end_matches(".0")),
        )
    }
}

/// The tenant and the end user whose limits a request counts towards.
#[derive(Clone, Copy)]
pub(crate) struct Subject<'a> {
    pub(crate) tenant: &'a TenantSnapshot,
    pub(crate) user: Option<&'a Arc<str>>,
    /// Whether the request came through a management route, which has room of its own on a node.
    pub(crate) is_management: bool,
}

impl Subject<'_> {
    /// The caps of this kind that apply. The user's comes first, so that the error names it when both are reached.
    pub(crate) fn caps(&self, limit: Limit) -> impl Iterator<Item = Cap> + Clone + use<> {
        caps_in(&self.tenant.settings.limits, limit, self.user)
    }

    /// Whether any cap of this kind applies.
    pub(crate) fn has(&self, limit: Limit) -> bool {
        self.caps(limit).next().is_some()
    }
}

fn caps_in(limits: &Limits, limit: Limit, user: Option<&Arc<str>>) -> impl Iterator<Item = Cap> + Clone + use<> {
    let users_cap = user.and_then(|user| {
        let max = limit.value_in(limits.per_user.as_ref()?)?;
        Some(Cap { limit, user: Some(user.clone()), max })
    });
    let tenants_cap = limit.value_in(limits).map(|max| Cap { limit, user: None, max });
    users_cap.into_iter().chain(tenants_cap)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn session_caps(user: Option<&Arc<str>>) -> Vec<u64> {
        let per_user = Limits { sessions: Some(2), ..Limits::default() };
        let limits = Limits { sessions: Some(10), per_user: Some(Box::new(per_user)), ..Limits::default() };
        caps_in(&limits, Limit::Sessions, user).map(|cap| cap.max).collect()
    }

    #[test]
    fn a_users_cap_comes_before_the_tenants() {
        assert_eq!(session_caps(Some(&"ann".into())), [2, 10]);
    }

    #[test]
    fn a_request_without_a_user_has_only_the_tenants_cap() {
        assert_eq!(session_caps(None), [10]);
    }
}
