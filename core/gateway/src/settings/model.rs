//! What a provider's settings say about its models.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::base::{Error, Result, Usd, check_label, document::check_range, glob};

const MAX_PATTERNS: usize = 1000;

/// Facts about a model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ModelFacts {
    /// The size of the model's context. A conversation is then compacted before the provider has to refuse it.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(minimum = 256, example = 400_000)]
    pub context_tokens: Option<u32>,
    /// What the model's tokens cost.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub price: Option<Price>,
    /// Whether the provider is asked to enforce a run's `output_schema`. The answer is validated in either case.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub enforces_output: Option<bool>,
}

/// The US dollars that a million tokens cost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Price {
    /// For tokens that the model reads, and that are neither read from the cache nor written to it.
    pub input: Usd,
    /// For tokens that the model writes, including its reasoning.
    pub output: Usd,
    /// For input that is read from the cache. The default is `input`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache_read: Option<Usd>,
    /// For input that is written to the cache. The default is `input`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache_write: Option<Usd>,
}

impl Price {
    /// It is rounded up to a billionth of a dollar.
    pub(crate) fn cost_of(&self, usage: &toolway_llm::Usage) -> Usd {
        let through_cache = usage.cached_input_tokens.saturating_add(usage.cache_write_tokens);
        let items = [
            (usage.input_tokens.saturating_sub(through_cache), self.input),
            (usage.cached_input_tokens, self.cache_read.unwrap_or(self.input)),
            (usage.cache_write_tokens, self.cache_write.unwrap_or(self.input)),
            (usage.output_tokens, self.output),
        ];
        let total: u128 = items.iter().map(|(tokens, price)| u128::from(*tokens) * u128::from(price.nanos())).sum();
        Usd::from_nanos(total.div_ceil(1_000_000).try_into().unwrap_or(u64::MAX))
    }
}

/// Takes each fact from the most specific pattern that matches the model and states that fact.
pub(super) fn facts_of(models: &BTreeMap<String, ModelFacts>, model: &str) -> ModelFacts {
    let mut matching: Vec<_> = models.iter().filter(|(pattern, _)| glob(pattern, model)).collect();
    matching.sort_by_key(|(pattern, _)| (*pattern == model, pattern.len() - pattern.matches('*').count()));
    matching.into_iter().fold(ModelFacts::default(), |general, (_, specific)| ModelFacts {
        context_tokens: specific.context_tokens.or(general.context_tokens),
        price: specific.price.or(general.price),
        enforces_output: specific.enforces_output.or(general.enforces_output),
    })
}

pub(super) fn check(models: &BTreeMap<String, ModelFacts>) -> Result<()> {
    if models.len() > MAX_PATTERNS {
        return Err(Error::invalid(format!("`models` may have {MAX_PATTERNS} entries")));
    }
    for (pattern, facts) in models {
        check_label("a name in `models`", pattern)?;
        if pattern.contains(char::is_whitespace) || pattern.starts_with('!') {
            let detail = format!("`{pattern}` in `models` must be one model's name, in which `*` stands for any text");
            return Err(Error::invalid(detail));
        }
        check_range(&format!("models.{pattern}.context_tokens"), facts.context_tokens, 256..=u32::MAX)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_fact_comes_from_the_most_specific_pattern_that_has_it() {
        let price = |input| json!({"input": input, "output": 0});
        let models =
            json!({"*": {"context_tokens": 1000}, "gpt*": {"price": price(9)}, "gpt-mini*": {"price": price(1)}});
        let facts = facts_of(&serde_json::from_value(models).unwrap(), "gpt-mini-2");
        assert_eq!((facts.context_tokens, facts.price.unwrap().input.to_string()), (Some(1000), "1".into()));
    }

    #[test]
    fn each_kind_of_token_has_its_own_price() {
        let price: Price = serde_json::from_value(json!({"input": 2, "output": 10, "cache_read": 0.2})).unwrap();
        let mut usage = toolway_llm::Usage::default();
        (usage.input_tokens, usage.cached_input_tokens, usage.cache_write_tokens) = (1000, 500, 100);
        usage.output_tokens = 10;
        assert_eq!(price.cost_of(&usage).to_string(), "0.0012");
    }
}
