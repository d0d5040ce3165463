//! One attempt to deliver an event, and what happens when it fails.

use std::time::Duration;

use http::{Method, StatusCode};
use tokio::time::timeout;
use toolway_egress::{Backoff, Client};

use super::{Target, Webhooks};
use crate::{
    base::{DeliveryId, Result},
    records::outbox::deliveries::{self, ClaimedDelivery},
    vault::PayloadColumn,
};

/// How long a receiver has to answer.
pub(super) const TIMEOUT: Duration = Duration::from_secs(15);
/// The delay before each retry. They add up to more than a day.
const RETRY_SECONDS: [u64; 9] = [2, 10, 60, 300, 1800, 7200, 18_000, 36_000, 36_000];
const BACKOFF: Backoff = Backoff::from_secs(&RETRY_SECONDS).with_jitter(0.1);

enum Outcome {
    /// The receiver has accepted the delivery, or its webhook has been deleted.
    Done,
    Failed(FailedAttempt),
}

struct FailedAttempt {
    /// The tenant sees this as the webhook's `last_error`.
    cause: String,
    may_retry: bool,
}

impl Outcome {
    fn retry(cause: impl Into<String>) -> Self {
        Self::Failed(FailedAttempt { cause: cause.into(), may_retry: true })
    }
}

impl FailedAttempt {
    /// When to try again, or `None` to give up. `attempts` includes the one that has failed.
    fn retry_in(&self, attempts: i32) -> Option<Duration> {
        let retries_so_far = attempts.unsigned_abs().saturating_sub(1);
        if !self.may_retry || retries_so_far as usize >= RETRY_SECONDS.len() {
            return None;
        }
        Some(BACKOFF.delay(retries_so_far))
    }
}

impl Webhooks {
    /// Sends a delivery once, and records the outcome. After an error, it falls due again when its claim expires.
    pub(super) async fn attempt(&self, delivery: &ClaimedDelivery) -> Result<()> {
        match self.load_and_send(delivery).await? {
            Outcome::Done => {
                let mut tx = self.db.begin_step(&delivery.tenant_id, "").await?;
                deliveries::delete(&mut tx, &delivery.id).await?;
                tx.commit().await
            }
            Outcome::Failed(failed) => {
                let retry_in = failed.retry_in(delivery.attempts);
                tracing::warn!(
                    tenant = delivery.tenant_id.as_str(),
                    webhook = delivery.webhook_id.as_str(),
                    cause = failed.cause,
                    given_up = retry_in.is_none(),
                    "a delivery failed"
                );
                let mut tx = self.db.begin_step(&delivery.tenant_id, "").await?;
                deliveries::record_failure(&mut tx, &delivery.id, &failed.cause, retry_in).await?;
                tx.commit().await
            }
        }
    }

    async fn load_and_send(&self, delivery: &ClaimedDelivery) -> Result<Outcome> {
        let mut tx = self.db.begin_step(&delivery.tenant_id, "").await?;
        let sealed = deliveries::find(&mut tx, &delivery.id).await?;
        let payload_key = tx.payload_key().await?;
        drop(tx);

        // The payload belongs to the event's tenant, but a shared webhook's URL and egress rules are the operator's.
        let owner = if delivery.is_shared {
            Some(self.tenants.shared_snapshot().await?)
        } else {
            self.tenants.snapshot_by_id(&delivery.tenant_id).await?
        };
        let (Some(sealed), Some(owner)) = (sealed, owner) else { return Ok(Outcome::Done) };

        let target = Target::open(&owner.key, &delivery.webhook_id, &sealed.secret);
        let payload = payload_key.open_text(PayloadColumn::DELIVERY.of(&delivery.id), &sealed.payload);
        drop(sealed);
        match (target, payload) {
            (Ok(target), Ok(payload)) => send(&owner.http, &delivery.id, target, payload).await,
            _ => Ok(Outcome::retry("its stored URL, secret or payload cannot be read")),
        }
    }
}

async fn send(http: &Client, id: &DeliveryId, target: Target, payload: String) -> Result<Outcome> {
    let memory = http.reserve();
    memory.force(payload.len());

    let headers = target.signed_headers(id, &payload)?;
    Ok(match timeout(TIMEOUT, http.send(Method::POST, target.url, headers, payload.into())).await {
        Ok(Ok(response)) => outcome_of(response.status()),
        Ok(Err(error)) => Outcome::retry(error.to_string()),
        Err(_) => Outcome::retry(format!("it did not answer within {TIMEOUT:?}")),
    })
}

fn outcome_of(status: StatusCode) -> Outcome {
    if status.is_success() {
        return Outcome::Done;
    }
    let cause = format!("it answered HTTP {status}");
    Outcome::Failed(FailedAttempt { cause, may_retry: status != StatusCode::GONE })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn failure(status: StatusCode) -> FailedAttempt {
        let Outcome::Failed(failed) = outcome_of(status) else { panic!("{status} counts as delivered") };
        failed
    }

    #[test]
    fn the_first_retry_is_after_two_seconds() {
        assert_eq!(failure(StatusCode::BAD_GATEWAY).retry_in(1).unwrap().as_secs(), 2);
    }

    #[test]
    fn a_delivery_is_given_up_after_ten_attempts() {
        let failed = failure(StatusCode::BAD_GATEWAY);
        assert!(failed.retry_in(9).is_some());
        assert_eq!(failed.retry_in(10), None);
    }

    #[test]
    fn a_delivery_to_a_receiver_that_is_gone_is_not_retried() {
        assert_eq!(failure(StatusCode::GONE).retry_in(1), None);
    }
}
