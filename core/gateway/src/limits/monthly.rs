//! The limits on the tokens and dollars of a calendar month, and the webhook that warns of them.
//!
//! A turn's cost is only known afterwards. So the limits are checked before each turn, and the turn that crosses one
//! is its run's last.

use chrono::{DateTime, Datelike, Months, NaiveDate, NaiveTime, SecondsFormat, Utc};
use serde::Serialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::{Cap, Limit, Limiter, Subject, store};
use crate::{
    base::Result,
    records::{
        outbox::{Outbox, WebhookEvent},
        usage::{self, MonthsUsage},
    },
    store::Tx,
};

const MONTHLY: [Limit; 2] = [Limit::TokensPerMonth, Limit::UsdPerMonth];
/// The shares of a limit at which the webhook comes.
const PERCENTS: [u8; 2] = [80, 100];

/// A monthly limit that is nearly or wholly used up.
#[derive(Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct LimitReached {
    /// `tokens_per_month` or `usd_per_month`.
    pub limit: &'static str,
    /// The end user, if the limit is one of `per_user`.
    pub user: Option<String>,
    /// 80 or 100.
    pub percent: u8,
    /// How many tokens or dollars have been used this month.
    #[schema(value_type = f64)]
    pub used: Value,
    /// The limit's value.
    #[schema(value_type = f64)]
    pub max: Value,
    /// When the count begins anew.
    pub resets_at: DateTime<Utc>,
}

impl Subject<'_> {
    fn has_monthly_limit(&self) -> bool {
        MONTHLY.iter().any(|limit| self.has(*limit))
    }
}

impl Limiter {
    /// Fails if `tokens_per_month` or `usd_per_month` has been reached.
    pub(crate) async fn ensure_budget<'a>(&self, tx: &mut Tx, who: impl Into<Subject<'a>>) -> Result<()> {
        let spent = used_of_caps(tx, who.into()).await?.into_iter().find(|(cap, used)| *used >= cap.max);
        let Some((cap, _)) = spent else { return Ok(()) };

        let now = Utc::now();
        let reset = next_month(now);
        let error = self.refuse(&cap).append(&format!(", at {}", reset.to_rfc3339_opts(SecondsFormat::Secs, true)));
        Err(error.with_retry_after((reset - now).to_std().unwrap_or_default()))
    }

    /// Like [`Limiter::ensure_budget`], in a transaction of its own.
    pub(crate) async fn ensure_budget_for_turn<'a>(&self, who: impl Into<Subject<'a>>) -> Result<()> {
        let who = who.into();
        if !who.has_monthly_limit() {
            return Ok(());
        }
        let mut tx = self.db.begin_step(&who.tenant.id, who.user_or_empty()).await?;
        self.ensure_budget(&mut tx, who).await
    }

    /// Queues `limit.reached` for each share of a limit that has been passed and not yet reported. Call it after usage
    /// has been committed, so that it sees the turns that ended at the same time.
    ///
    /// If it fails, or the node dies first, the next turn or the next refusal makes up for it.
    pub(crate) async fn report_reached_limits<'a>(&self, who: impl Into<Subject<'a>>) {
        let who = who.into();
        if who.has_monthly_limit() {
            let _ = self.queue_notices(who).await;
        }
    }

    async fn queue_notices(&self, who: Subject<'_>) -> Result<()> {
        let mut tx = self.db.begin_step(&who.tenant.id, "").await?;
        let Some(outbox) = Outbox::of(&mut tx, WebhookEvent::LimitReached).await? else { return Ok(()) };

        let now = Utc::now();
        for (cap, used) in used_of_caps(&mut tx, who).await? {
            let is_passed = |percent: &u8| u128::from(used) * 100 >= u128::from(cap.max) * u128::from(*percent);
            for percent in PERCENTS.into_iter().filter(is_passed) {
                if !store::insert_notice(&mut tx, &who.tenant.id, first_day(now), &cap, percent).await? {
                    continue;
                }
                let reached = LimitReached {
                    limit: cap.limit.name(),
                    user: cap.user.as_deref().map(str::to_owned),
                    percent,
                    used: cap.limit.shown(used),
                    max: cap.limit.shown(cap.max),
                    resets_at: next_month(now),
                };
                outbox.clone().queue(&mut tx, cap.user.as_deref(), &reached).await?;
            }
        }
        tx.commit().await
    }
}

/// Each monthly cap that applies, and how much of it has been used.
async fn used_of_caps(tx: &mut Tx, who: Subject<'_>) -> Result<Vec<(Cap, u64)>> {
    let mut used = Vec::new();
    for cap in MONTHLY.into_iter().flat_map(|limit| who.caps(limit)).collect::<Vec<_>>() {
        // The tenant's cap counts the usage of all its users, which an end user's transaction does not see.
        let user = tx.act_as("").await?;
        let MonthsUsage { tokens, cost_nano_usd } = usage::of_month(tx, cap.user.as_deref()).await?;
        tx.act_as(&user).await?;
        let amount = if cap.limit == Limit::UsdPerMonth { cost_nano_usd } else { tokens };
        used.push((cap, amount.unsigned_abs()));
    }
    Ok(used)
}

fn first_day(now: DateTime<Utc>) -> NaiveDate {
    now.date_naive().with_day(1).expect("every month has a first day")
}

fn next_month(now: DateTime<Utc>) -> DateTime<Utc> {
    (first_day(now) + Months::new(1)).and_time(NaiveTime::MIN).and_utc()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_count_begins_anew_at_the_start_of_the_next_month() {
        assert_eq!(next_month("2026-12-31T23:00:00Z".parse().unwrap()).to_rfc3339(), "2027-01-01T00:00:00+00:00");
    }
}
