//! Usage: the numbers of calls and tokens, by day, server, user and model.
//!
//! Counting only appends a row, so that it waits for no lock. A background task later folds those rows into one total
//! for each day. Tokens and durable calls are counted in the commit that records them, and other calls when they are
//! written to the call log.

use chrono::NaiveDate;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

pub(crate) use super::store::usage::{
    MonthsUsage, add_calls, add_tokens, anonymize_user, delete_tenant, fold, list, of_month, prune,
};
use crate::{
    base::{Error, Result, TenantId, Usd},
    store::row,
};

const DIMENSIONS: [&str; 5] = ["day", "tenant", "user", "server", "model"];

/// The usage of one group. Of `day`, `tenant`, `user`, `server` and `model`, those that are not in `group_by` are null.
#[derive(Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct UsageTotal {
    /// The day, in UTC.
    pub day: Option<NaiveDate>,
    /// The tenant's name.
    pub tenant: Option<String>,
    /// The end user's id.
    pub user: Option<String>,
    /// The server that the calls went to.
    pub server: Option<String>,
    /// The model that used the tokens, as `provider/model`.
    pub model: Option<String>,
    /// The number of tool calls that have ended.
    pub calls: i64,
    /// How many of those calls did not succeed.
    pub failed_calls: i64,
    /// The tokens that models have read, including cached ones.
    pub input_tokens: i64,
    /// The tokens that models have written, including reasoning.
    pub output_tokens: i64,
    /// The sum of `input_tokens` and `output_tokens`.
    pub total_tokens: i64,
    /// The same as `cache_read_tokens`.
    pub cached_input_tokens: i64,
    /// How many of the input tokens came from the provider's cache.
    pub cache_read_tokens: i64,
    /// How many of the input tokens were written to the provider's cache.
    pub cache_write_tokens: i64,
    /// What the tokens of models with a price have cost, in US dollars. It is null if no token had a price.
    #[schema(value_type = Option<f64>)]
    pub cost_usd: Option<Usd>,
    /// How many of the total tokens are an estimate, because the provider gave no count.
    pub estimated_tokens: i64,
}

/// Selects usage, and says how to group it.
#[derive(Debug, Default, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
#[non_exhaustive]
pub struct UsageFilter {
    /// What to group the totals by: a comma-separated list of `day`, `tenant`, `user`, `server` and `model`. The
    /// default is all five.
    pub group_by: Option<String>,
    /// Counts only the usage of this tenant.
    pub tenant: Option<String>,
    /// Counts only the usage of this end user.
    pub user: Option<String>,
    /// Counts only the calls to this server.
    pub server: Option<String>,
    /// Counts only the tokens of this model.
    pub model: Option<String>,
    /// Counts only the usage on or after this day.
    pub since: Option<NaiveDate>,
    /// Counts only the usage before this day.
    pub until: Option<NaiveDate>,
}

impl UsageFilter {
    /// The names in `group_by`.
    pub(super) fn dimensions(&self) -> Result<Vec<&str>> {
        let Some(listed) = &self.group_by else { return Ok(DIMENSIONS.into()) };
        let listed: Vec<_> = listed.split(',').map(str::trim).filter(|name| !name.is_empty()).collect();
        if listed.iter().all(|name| DIMENSIONS.contains(name)) {
            return Ok(listed);
        }
        Err(Error::invalid(format!("`group_by` takes some of {}", DIMENSIONS.join(", "))))
    }
}

/// The tokens that a model has used. They are counted the same way for every provider.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(from = "StoredUsage")]
#[non_exhaustive]
pub struct Usage {
    /// The tokens that the model has read, including cached ones.
    pub input_tokens: u64,
    /// The tokens that the model has written, including reasoning.
    pub output_tokens: u64,
    /// The sum of `input_tokens` and `output_tokens`.
    pub total_tokens: u64,
    /// The same as `cache_read_tokens`.
    pub cached_input_tokens: u64,
    /// How many of the input tokens came from the provider's cache.
    pub cache_read_tokens: u64,
    /// How many of the input tokens were written to the provider's cache.
    pub cache_write_tokens: u64,
    /// What the tokens of models with a price have cost, in US dollars. It is null if no token had a price.
    #[schema(value_type = Option<f64>)]
    pub cost_usd: Option<Usd>,
    /// How many of the total tokens are an estimate, because the provider gave no count. It is left out when it is 0.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub estimated_tokens: u64,
    /// How many of the output tokens the provider has reported as reasoning. It is left out when it is 0.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub reasoning_tokens: u64,
}

/// What is read of a stored [`Usage`]. The other fields follow from these.
#[derive(Deserialize)]
struct StoredUsage {
    #[serde(flatten)]
    tokens: toolway_llm::Usage,
    cost_usd: Option<Usd>,
}

impl From<StoredUsage> for Usage {
    fn from(stored: StoredUsage) -> Self {
        Self { cost_usd: stored.cost_usd, ..stored.tokens.into() }
    }
}

impl From<toolway_llm::Usage> for Usage {
    fn from(turn: toolway_llm::Usage) -> Self {
        let mut usage = Self::default();
        usage.add(turn);
        usage
    }
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

impl Usage {
    pub(crate) fn add(&mut self, turn: toolway_llm::Usage) {
        self.input_tokens = self.input_tokens.saturating_add(turn.input_tokens);
        self.output_tokens = self.output_tokens.saturating_add(turn.output_tokens);
        self.cached_input_tokens = self.cached_input_tokens.saturating_add(turn.cached_input_tokens);
        self.cache_read_tokens = self.cached_input_tokens;
        self.cache_write_tokens = self.cache_write_tokens.saturating_add(turn.cache_write_tokens);
        if let Some(nanos) = turn.cost_nano_usd {
            self.cost_usd = Some(Usd::from_nanos(self.cost_usd.unwrap_or_default().nanos().saturating_add(nanos)));
        }
        self.estimated_tokens = self.estimated_tokens.saturating_add(turn.estimated_tokens);
        self.reasoning_tokens = self.reasoning_tokens.saturating_add(turn.reasoning_tokens);
        self.total_tokens = self.input_tokens.saturating_add(self.output_tokens);
    }
}

row! {
    /// A number of calls to one server that have ended on one day.
    pub(crate) struct CallCount {
        pub(crate) tenant: TenantId,
        /// In UTC.
        pub(crate) day: NaiveDate,
        /// The empty string if there is no end user.
        pub(crate) user: String,
        pub(crate) server: String,
        pub(crate) calls: i64,
        pub(crate) failed_calls: i64,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::Code;

    fn grouped_by(list: &str) -> UsageFilter {
        UsageFilter { group_by: Some(list.to_owned()), ..UsageFilter::default() }
    }

    #[test]
    fn spaces_and_empty_names_in_group_by_are_ignored() {
        assert_eq!(grouped_by(" day, user,").dimensions().unwrap(), ["day", "user"]);
    }

    #[test]
    fn an_unknown_dimension_is_refused() {
        assert_eq!(grouped_by("day,tool").dimensions().unwrap_err().code, Code::InvalidRequest);
    }
}
