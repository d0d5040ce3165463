//! A tenant's settings.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use toolway_egress::Allowlist;
use url::Url;
use utoipa::ToSchema;

use super::{Jwt, Limits};
use crate::base::{Error, Metadata, Result, Versioned, document::check_range};

const DEFAULT_RETENTION_DAYS: u32 = 30;
const MAX_RETURN_URLS: usize = 100;

/// A tenant. Read-only fields are ignored in a request, so the response to a GET can be sent back in a PUT.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Tenant {
    /// The tenant's name.
    #[schema(read_only)]
    pub name: String,
    /// Whether the tenant is disabled. Its keys are then refused, and its durable calls and runs are stopped.
    pub disabled: bool,
    /// How much the tenant and each of its end users may use.
    pub limits: Limits,
    /// How many days finished calls and runs are kept: 1 to 3,650, and 30 by default.
    #[schema(minimum = 1, maximum = 3650)]
    pub retention_days: Option<u32>,
    /// Which calls keep their arguments and result in the call log. Durable calls, such as those that need approval or
    /// are part of a run, always keep them.
    pub log_payloads: LogPayloads,
    /// Addresses, CIDR ranges and host names that the tenant may reach although they are not public.
    pub egress_allow: Vec<String>,
    /// The pages that a browser may be sent back to after an OAuth login. The first is the default.
    pub return_urls: Vec<String>,
    /// The tenant's own identity provider, whose JWTs authenticate its end users.
    pub jwt: Option<Jwt>,
    /// Any JSON object of your own, up to 16 KiB.
    pub metadata: Metadata,
    /// When the tenant was created.
    #[schema(read_only)]
    pub created_at: Option<DateTime<Utc>>,
    /// When the tenant was last changed.
    #[schema(read_only)]
    pub updated_at: Option<DateTime<Utc>>,
}

/// Which calls keep their arguments and result in the call log. Durable calls always keep them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum LogPayloads {
    /// No call does. A failed call still keeps the text of its error.
    #[default]
    None,
    /// The calls that did not succeed.
    Failed,
    /// All calls.
    All,
}

impl Versioned for Tenant {
    fn updated_at(&self) -> Option<DateTime<Utc>> {
        self.updated_at
    }
}

impl Tenant {
    pub(crate) fn without_read_only_fields(self) -> Self {
        Self { name: String::new(), created_at: None, updated_at: None, ..self }
    }

    pub(crate) fn retention_days(&self) -> u32 {
        self.retention_days.unwrap_or(DEFAULT_RETENTION_DAYS)
    }

    pub(crate) fn check(&self) -> Result<()> {
        parse_allowlist(&self.egress_allow)?;
        self.limits.check()?;
        check_range("retention_days", self.retention_days, 1..=3650)?;

        let is_page = |url: &String| Url::parse(url).is_ok_and(|url| !matches!(url.scheme(), "javascript" | "data"));
        if self.return_urls.len() > MAX_RETURN_URLS || !self.return_urls.iter().all(is_page) {
            return Err(Error::invalid(format!("`return_urls` takes up to {MAX_RETURN_URLS} whole URLs of pages")));
        }
        self.jwt.as_ref().map_or(Ok(()), Jwt::check)
    }
}

/// Parses a tenant's `egress_allow`.
pub(crate) fn parse_allowlist(egress_allow: &[String]) -> Result<Allowlist> {
    egress_allow.join(",").parse().map_err(|error| Error::invalid(format!("egress_allow: {error}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_return_url_cannot_be_a_script() {
        let check = |url: &str| Tenant { return_urls: vec![url.to_owned()], ..Tenant::default() }.check();
        assert!(check("https://app.example.com/done").is_ok());
        assert!(check("javascript:void(0)").is_err());
    }
}
