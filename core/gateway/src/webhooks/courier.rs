//! Takes deliveries from the outbox to their receivers.

use std::{sync::Arc, time::Duration};

use base64::{Engine, engine::general_purpose::STANDARD};
use chrono::Utc;
use http::{HeaderMap, HeaderName, Method, StatusCode};
use parking_lot::Mutex;
use sqlx::Row;
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};

use super::Target;
use crate::{
    Error, Gateway, Result,
    counts::Counts,
    db::Columns,
    tenants::{Snapshot, TenantId},
    vault::{self, PayloadColumn},
};

const TIMEOUT: Duration = Duration::from_secs(15);
/// The pause after each failed attempt, in seconds. They add up to more than a day.
const BACKOFF: [u32; 9] = [2, 10, 60, 300, 1800, 7200, 18_000, 36_000, 36_000];
const MAX_IN_FLIGHT: usize = 1024;
/// A webhook or tenant with this many deliveries in flight gets no more, and none gets more than this many at a time.
const MAX_PER_WEBHOOK: i64 = 16;
const MAX_PER_SHARED_WEBHOOK: i64 = 128;
const MAX_PER_TENANT: i64 = 48;

/// Putting a delivery off is its lease: if this node dies, it falls due again.
const CLAIM: &str = "
    WITH waiting AS (
        SELECT tenant_id, id, is_shared, row_number() OVER (PARTITION BY webhook_id ORDER BY due_at) AS place
        FROM deliveries WHERE due_at <= now() AND webhook_id <> ALL($1) AND (is_shared OR tenant_id <> ALL($1))
    ), turns AS MATERIALIZED (
        SELECT tenant_id, id, row_number() OVER (PARTITION BY tenant_id, is_shared ORDER BY place) AS turn
        FROM waiting WHERE place <= CASE WHEN is_shared THEN $3 ELSE $2 END
    ), due AS MATERIALIZED (
        SELECT tenant_id, id FROM deliveries JOIN turns USING (tenant_id, id) WHERE turn <= $4 AND due_at <= now()
        ORDER BY turn LIMIT $5 FOR NO KEY UPDATE OF deliveries SKIP LOCKED)
    UPDATE deliveries SET due_at = now() + $6, attempts = attempts + 1
    FROM due WHERE (deliveries.tenant_id, deliveries.id) = (due.tenant_id, due.id)
    RETURNING deliveries.tenant_id, deliveries.id, webhook_id, is_shared, attempts";

/// This node's deliveries in flight.
#[derive(Default)]
pub(crate) struct Couriers {
    in_flight: Mutex<InFlight>,
    returned: Notify,
}

#[derive(Default)]
struct InFlight {
    total: usize,
    /// By the id of a webhook or a tenant, with its cap.
    lanes: Counts<(String, i64)>,
}

impl InFlight {
    fn add(&mut self, delivery: &Delivery) {
        self.total += 1;
        delivery.lanes().into_iter().for_each(|lane| self.lanes.add(lane));
    }

    fn remove(&mut self, delivery: &Delivery) {
        self.total -= 1;
        delivery.lanes().into_iter().for_each(|lane| self.lanes.remove(lane));
    }
}

/// A claimed delivery. It counts as in flight until it is dropped.
struct Delivery {
    gateway: Arc<Gateway>,
    tenant: TenantId,
    id: String,
    webhook: String,
    is_shared: bool,
    attempts: i32,
}

/// Sends what is due, and waits until more may be.
pub(crate) async fn dispatch(gateway: Arc<Gateway>) -> Result<()> {
    let claimed = if gateway.is_stopping() { Ok(()) } else { claim(&gateway).await };
    let _ = timeout(Duration::from_secs(1), gateway.couriers.returned.notified()).await;
    // Couriers come back together, and one claim can replace them all.
    sleep(Duration::from_millis(10)).await;
    claimed
}

async fn claim(gateway: &Arc<Gateway>) -> Result<()> {
    let (busy, room) = {
        let in_flight = gateway.couriers.in_flight.lock();
        let busy =
            in_flight.lanes.iter().filter(|((_, cap), count)| *count as i64 >= *cap).map(|((id, _), _)| id.clone());
        (busy.collect::<Vec<_>>(), MAX_IN_FLIGHT.saturating_sub(in_flight.total))
    };
    let mut tx = gateway.db.begin_system().await?;
    let claim = sqlx::query(CLAIM).bind(busy).bind(MAX_PER_WEBHOOK).bind(MAX_PER_SHARED_WEBHOOK).bind(MAX_PER_TENANT);
    let rows = claim.bind(room as i64).bind(TIMEOUT + gateway.leases.duration).fetch_all(&mut *tx).await?;
    if !rows.is_empty() {
        tx.commit().await?;
    }
    for row in rows {
        let delivery = Delivery {
            gateway: gateway.clone(),
            tenant: row.word("tenant_id")?,
            id: row.try_get("id")?,
            webhook: row.try_get("webhook_id")?,
            is_shared: row.try_get("is_shared")?,
            attempts: row.try_get("attempts")?,
        };
        gateway.couriers.in_flight.lock().add(&delivery);
        gateway.tasks.spawn(gateway.halting.clone().run_until_cancelled_owned(delivery.attempt()));
    }
    Ok(())
}

/// Why an attempt failed, and whether to make another.
struct Miss(String, bool);

impl Delivery {
    fn lanes(&self) -> Vec<(String, i64)> {
        match self.is_shared {
            true => vec![(self.webhook.clone(), MAX_PER_SHARED_WEBHOOK)],
            false => vec![(self.webhook.clone(), MAX_PER_WEBHOOK), (self.tenant.to_string(), MAX_PER_TENANT)],
        }
    }

    async fn attempt(self) -> Result<()> {
        let gateway = &self.gateway;
        let query = sqlx::query(
            "SELECT webhooks.id, secret, payload FROM deliveries JOIN webhooks ON webhooks.id = webhook_id
             WHERE deliveries.id = $1",
        );
        let mut tx = gateway.db.begin_for(&self.tenant).await?;
        let (row, key) = (query.bind(&self.id).fetch_optional(&mut *tx).await?, tx.payload_key().await?);
        drop(tx);
        let owner = match self.is_shared {
            true => Some(gateway.shared_snapshot().await?),
            false => gateway.snapshot_by_id(&self.tenant).await?,
        };
        let missed = match row.zip(owner) {
            Some((row, owner)) => {
                match (Target::read(&row, &owner), key.text(&row, PayloadColumn::DELIVERY.of(&self.id))) {
                    (Ok(target), Ok(Some(payload))) => self.send(&owner, target, payload).await?,
                    _ => Some(Miss("its stored URL, secret or payload cannot be read".into(), true)),
                }
            }
            // Its webhook has been deleted.
            None => None,
        };
        let update = match missed {
            None => sqlx::query("DELETE FROM deliveries WHERE id = $1").bind(&self.id),
            Some(Miss(cause, may_retry)) => {
                let pause = BACKOFF.get(self.attempts as usize - 1).filter(|_| may_retry);
                // Jitter keeps those that failed together from coming back together.
                let pause = pause.map(|it| Duration::from_millis(u64::from(*it) * rand::random_range(1000..1100)));
                tracing::warn!(webhook = self.webhook, cause, given_up = pause.is_none(), "a delivery failed");
                let update = sqlx::query("UPDATE deliveries SET due_at = now() + $2, last_error = $3 WHERE id = $1");
                update.bind(&self.id).bind(pause).bind(cause)
            }
        };
        let mut tx = gateway.db.begin_for(&self.tenant).await?;
        update.execute(&mut *tx).await?;
        tx.commit().await
    }

    async fn send(&self, owner: &Snapshot, target: Target, payload: String) -> Result<Option<Miss>> {
        let timestamp = Utc::now().timestamp().to_string();
        let signature = vault::hmac(&target.key, &[format!("{}.{timestamp}.", self.id).as_bytes(), payload.as_bytes()]);
        let headers = [
            ("content-type", "application/json".to_owned()),
            ("webhook-id", self.id.clone()),
            ("webhook-timestamp", timestamp),
            ("webhook-signature", format!("v1,{}", STANDARD.encode(signature))),
        ];
        let header = |(name, value): (_, String)| {
            Ok((HeaderName::from_static(name), value.try_into().map_err(Error::internal)?))
        };
        let headers = headers.into_iter().map(header).collect::<Result<HeaderMap>>()?;
        let sent = timeout(TIMEOUT, owner.http.send(Method::POST, target.url, headers, payload.into())).await;
        Ok(match sent.map(|sent| sent.map(|response| response.status())) {
            Ok(Ok(status)) if status.is_success() => None,
            Ok(Ok(status)) => Some(Miss(format!("it answered HTTP {status}"), status != StatusCode::GONE)),
            Ok(Err(error)) => Some(Miss(error.to_string(), true)),
            Err(_) => Some(Miss(format!("it did not answer within {TIMEOUT:?}"), true)),
        })
    }
}

impl Drop for Delivery {
    fn drop(&mut self) {
        self.gateway.couriers.in_flight.lock().remove(self);
        self.gateway.couriers.returned.notify_one();
    }
}
