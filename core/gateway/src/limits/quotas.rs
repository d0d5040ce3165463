//! The limits on what Postgres stores. Each is checked in the transaction that adds one more.

use chrono::{Datelike, Months, NaiveTime, Utc};

use super::{Cap, Limit};
use crate::{Gateway, Result, access::Caller, db::Tx};

/// Each takes an end user, or none for the whole tenant.
const RUNS: &str =
    "SELECT count(*) FROM runs WHERE status IN ('queued', 'running') AND ($1::text IS NULL OR end_user = $1)";
const TOKENS: &str = "
    SELECT least(coalesce(sum(input_tokens + output_tokens), 0), 9e18)::bigint FROM usage
    WHERE model <> '' AND day >= date_trunc('month', now() AT TIME ZONE 'UTC')::date
      AND ($1::text IS NULL OR end_user = $1)";
const SERVERS: &str =
    "SELECT count(*) FROM definitions WHERE kind = 'server' AND set_aside_at IS NULL AND $1::text IS NULL";
const CREDENTIALS: &str = "SELECT count(DISTINCT server) FROM credentials WHERE end_user = $1";

/// The first of `caps` that the count has reached. It counts the rows of all of the tenant's users, whoever asks.
async fn reached(tx: &mut Tx, count: &'static str, caps: impl Iterator<Item = Cap>) -> Result<Option<Cap>> {
    for cap in caps {
        let user = tx.act_as("").await?;
        let query = sqlx::query_scalar::<_, i64>(count).persistent(false).bind(cap.user.as_deref());
        let used = query.fetch_one(&mut **tx).await?;
        tx.act_as(&user).await?;
        if used.unsigned_abs() >= cap.most {
            return Ok(Some(cap));
        }
    }
    Ok(None)
}

impl Gateway {
    /// The lock lasts until the commit, so that two requests cannot both take the last place.
    async fn ensure_place(
        &self,
        tx: &mut Tx,
        caller: &Caller,
        count: &'static str,
        caps: impl Iterator<Item = Cap> + Clone,
    ) -> Result<()> {
        if let Some(cap) = caps.clone().next() {
            tx.lock_named(&format!("{}/{}", cap.limit.name(), &*caller.tenant.id)).await?;
        }
        reached(tx, count, caps).await?.map_or(Ok(()), |cap| Err(self.refuse(&cap)))
    }

    pub(crate) async fn admit_run(&self, tx: &mut Tx, caller: &Caller) -> Result<()> {
        self.ensure_tokens(tx, caller).await?;
        self.ensure_place(tx, caller, RUNS, caller.caps(Limit::ConcurrentRuns)).await
    }

    pub(crate) async fn admit_server(&self, tx: &mut Tx, caller: &Caller) -> Result<()> {
        self.ensure_place(tx, caller, SERVERS, caller.caps(Limit::Servers).filter(|cap| cap.user.is_none())).await
    }

    pub(crate) async fn admit_credential(&self, tx: &mut Tx, caller: &Caller) -> Result<()> {
        self.ensure_place(tx, caller, CREDENTIALS, caller.caps(Limit::Servers).filter(|cap| cap.user.is_some())).await
    }

    /// Tokens are known only afterwards, so the turn that crosses the limit is the last.
    pub(crate) async fn admit_turn(&self, caller: &Caller) -> Result<()> {
        if caller.caps(Limit::TokensPerMonth).next().is_none() {
            return Ok(());
        }
        self.ensure_tokens(&mut self.db.begin_step(&caller.tenant.id).await?, caller).await
    }

    async fn ensure_tokens(&self, tx: &mut Tx, caller: &Caller) -> Result<()> {
        let Some(cap) = reached(tx, TOKENS, caller.caps(Limit::TokensPerMonth)).await? else { return Ok(()) };
        let now = Utc::now().naive_utc();
        let renewal = now.date().with_day(1).map(|first| (first + Months::new(1)).and_time(NaiveTime::MIN));
        Err(self.refuse(&cap).retry_after(renewal.and_then(|at| (at - now).to_std().ok()).unwrap_or_default()))
    }
}
