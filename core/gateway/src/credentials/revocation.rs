//! Works through the queue of deleted OAuth grants, and revokes each at its issuer (RFC 7009). It retries while an
//! issuer is down.

use std::time::Duration;

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use toolway_egress::Backoff;
use toolway_mcp::oauth::{self, Grant};

use super::{
    Credentials,
    store::revocations::{self, RevocationRow},
};
use crate::base::{Result, RevocationId};

/// How many revocations a node sends at once.
const BATCH_SIZE: i64 = 32;
/// Each delay is four times the previous one, up to six hours.
const BACKOFF: Backoff = Backoff::from_secs(&[10, 40, 160, 640, 2560, 10_240, 6 * 3600]);
/// The delays between these attempts add up to about a day and a half.
const MAX_ATTEMPTS: i32 = 12;

/// What is sealed in a row of the queue. Its serde form is stored, so it must not change.
#[derive(Serialize, Deserialize)]
pub(super) struct QueuedGrant {
    pub(super) grant: Grant,
    /// A copy of the tenant's allowlist, because the tenant may be deleted before the revocation is sent.
    pub(super) egress_allow: Vec<String>,
}

impl QueuedGrant {
    pub(super) fn sealing_context(id: &RevocationId) -> [&str; 2] {
        ["revocation", id.as_str()]
    }
}

impl Credentials {
    /// Sends the revocations that are due, until none is left or the node begins to stop.
    pub(crate) async fn revoke_due(&self) -> Result<()> {
        while !self.lifecycle.is_draining() {
            let claimed = self.claim_revocations().await?;
            if claimed.is_empty() {
                break;
            }
            let attempts: Vec<_> = claimed.iter().map(|row| self.attempt_revocation(row)).collect();
            join_all(attempts).await.into_iter().collect::<Result<()>>()?;
        }
        Ok(())
    }

    /// Claims due revocations by scheduling their next attempt in advance. That works as a lease: if this node dies,
    /// they become due again.
    async fn claim_revocations(&self) -> Result<Vec<RevocationRow>> {
        let mut tx = self.db.begin_system().await?;
        let due = revocations::lock_due(&mut tx, BATCH_SIZE).await?;
        if !due.is_empty() {
            let ids: Vec<_> = due.iter().map(|row| row.id.clone()).collect();
            let delays: Vec<_> = due.iter().map(|row| retry_delay(row.attempts)).collect();
            revocations::postpone(&mut tx, &ids, &delays).await?;
            tx.commit().await?;
        }
        Ok(due)
    }

    /// The row is deleted unless it is worth another attempt.
    async fn attempt_revocation(&self, row: &RevocationRow) -> Result<()> {
        let shared = self.tenants.shared_snapshot().await?;
        let opened = shared.key.open_json(&QueuedGrant::sealing_context(&row.id), &row.secret);
        if let Ok(QueuedGrant { grant, egress_allow }) = opened
            && let Err(error) = grant.revoke(&self.tenants.http_for(&egress_allow).await?).await
        {
            let is_transient = matches!(error, oauth::Error::Network(_) | oauth::Error::Unavailable(_));
            let given_up = !is_transient || row.attempts + 1 >= MAX_ATTEMPTS;
            tracing::warn!(issuer = grant.issuer(), %error, given_up, "an OAuth token could not be revoked");
            if !given_up {
                return Ok(());
            }
        }
        revocations::delete(&self.db, &row.id).await
    }
}

/// The delay after an attempt that has this many attempts before it.
fn retry_delay(earlier_attempts: i32) -> Duration {
    BACKOFF.delay(earlier_attempts.unsigned_abs())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_revocation_is_retried_for_about_a_day_and_a_half() {
        let total: Duration = (0..MAX_ATTEMPTS - 1).map(retry_delay).sum();
        assert_eq!(total.as_secs() / 3600, 33);
    }
}
