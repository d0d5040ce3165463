//! Amounts of money.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

const NANOS_PER_USD: f64 = 1e9;
const MAX_USD: f64 = 1e9;

/// An amount of US dollars. It is counted in billionths of a dollar, so sums are exact.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(try_from = "f64", into = "f64")]
#[schema(value_type = f64)]
pub struct Usd(u64);

impl Usd {
    /// An amount over a billion dollars is lowered to that. Only a provider that reports nonsense leads to one.
    pub(crate) fn from_nanos(nanos: u64) -> Self {
        Self(nanos.min((MAX_USD * NANOS_PER_USD) as u64))
    }

    pub(crate) fn nanos(self) -> u64 {
        self.0
    }
}

impl TryFrom<f64> for Usd {
    type Error = &'static str;

    fn try_from(dollars: f64) -> Result<Self, Self::Error> {
        if !(0.0..=MAX_USD).contains(&dollars) {
            return Err("an amount of dollars must be 0 to 1,000,000,000");
        }
        Ok(Self((dollars * NANOS_PER_USD).round() as u64))
    }
}

impl From<Usd> for f64 {
    fn from(amount: Usd) -> Self {
        amount.0 as f64 / NANOS_PER_USD
    }
}

impl fmt::Display for Usd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f64::from(*self).fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sum_has_no_rounding_error() {
        let [a, b] = [0.1, 0.2].map(|dollars| Usd::try_from(dollars).unwrap().nanos());
        assert_eq!(Usd::from_nanos(a + b).to_string(), "0.3");
    }

    #[test]
    fn a_negative_amount_is_refused() {
        assert!(Usd::try_from(-0.01).is_err());
    }
}
