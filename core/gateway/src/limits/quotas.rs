//! The limits on what Postgres stores. Each is checked in the transaction that adds one more.

use super::{Cap, Limit, Limiter, Subject};
use crate::{base::Result, store::Tx};

/// A limit on a number of rows.
#[derive(Clone, Copy)]
pub(crate) enum Quota {
    /// The queued and running runs of the tenant, and of the end user.
    Runs,
    /// The tenant's own servers.
    Servers,
    /// The servers for which the end user has a credential.
    UsersCredentials,
}

impl Quota {
    fn caps(self, who: Subject<'_>) -> Vec<Cap> {
        match self {
            Self::Runs => who.caps(Limit::ConcurrentRuns).collect(),
            Self::Servers => who.caps(Limit::Servers).filter(|cap| cap.user.is_none()).collect(),
            Self::UsersCredentials => who.caps(Limit::Servers).filter(|cap| cap.user.is_some()).collect(),
        }
    }
}

impl Limiter {
    /// Fails unless the quota has room for one more row.
    ///
    /// `count_sql` counts the rows of the end user `$1`, or the whole tenant's if `$1` is `NULL`. A lock is held until
    /// `tx` ends, so that two requests cannot both take the last place.
    pub(crate) async fn ensure_quota<'a>(
        &self,
        tx: &mut Tx,
        who: impl Into<Subject<'a>>,
        quota: Quota,
        count_sql: &'static str,
    ) -> Result<()> {
        let who = who.into();
        let caps = quota.caps(who);
        if let Some(cap) = caps.first() {
            tx.lock_named(&format!("{}/{}", cap.limit.name(), who.tenant.id)).await?;
        }
        match first_reached(tx, count_sql, caps).await? {
            Some(cap) => Err(self.refuse(&cap)),
            None => Ok(()),
        }
    }
}

/// The first of `caps` that its count has reached.
async fn first_reached(tx: &mut Tx, count_sql: &'static str, caps: Vec<Cap>) -> Result<Option<Cap>> {
    for cap in caps {
        // The tenant's cap counts the rows of all its users, which an end user's transaction does not see.
        let user = tx.act_as("").await?;
        let used: i64 =
            sqlx::query_scalar(count_sql).persistent(false).bind(cap.user.as_deref()).fetch_one(&mut **tx).await?;
        tx.act_as(&user).await?;

        if used.unsigned_abs() >= cap.max {
            return Ok(Some(cap));
        }
    }
    Ok(None)
}
