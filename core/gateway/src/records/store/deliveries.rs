//! The SQL for the table `deliveries`. A row is deleted once it is delivered, and has no `due_at` once it is given up.

use std::time::Duration;

use super::webhooks::Subscriber;
use crate::{
    base::{DeliveryId, Result, TenantId, WebhookId},
    store::{Db, Tx, interval, row},
};

row! {
    pub(crate) struct OwnTenant {
        pub(crate) tenant_id: TenantId,
        pub(crate) name: String,
    }
}

/// The tenant of the transaction.
pub(crate) async fn own_tenant(tx: &mut Tx) -> Result<OwnTenant> {
    Ok(sqlx::query_as("SELECT tenant_id, name FROM tenants").fetch_one(&mut **tx).await?)
}

pub(crate) struct NewDelivery {
    pub(crate) id: DeliveryId,
    pub(crate) subscriber: Subscriber,
    pub(crate) sealed_payload: Vec<u8>,
}

pub(crate) async fn insert(tx: &mut Tx, tenant: &TenantId, user: &str, deliveries: &[NewDelivery]) -> Result<()> {
    sqlx::query(
        "INSERT INTO deliveries (tenant_id, end_user, payload, id, webhook_id, is_shared)
         SELECT $1, $2, new.* FROM unnest($3::bytea[], $4::text[], $5::text[], $6::boolean[]) AS new",
    )
    .bind(tenant)
    .bind(user)
    .bind(deliveries.iter().map(|new| new.sealed_payload.as_slice()).collect::<Vec<_>>())
    .bind(deliveries.iter().map(|new| new.id.as_str()).collect::<Vec<_>>())
    .bind(deliveries.iter().map(|new| new.subscriber.id.as_str()).collect::<Vec<_>>())
    .bind(deliveries.iter().map(|new| new.subscriber.is_shared).collect::<Vec<_>>())
    .execute(&mut **tx)
    .await?;
    Ok(())
}

/// The bounds on one [`claim`].
pub(crate) struct ClaimLimits {
    /// The ids of the webhooks and tenants to skip. A tenant's id does not hold back its deliveries to shared webhooks.
    pub(crate) without_room: Vec<String>,
    /// How many deliveries each webhook has in flight. They count towards the two caps below.
    pub(crate) in_flight: Vec<(WebhookId, i64)>,
    pub(crate) per_webhook: usize,
    pub(crate) per_shared_webhook: usize,
    pub(crate) total: usize,
}

row! {
    pub(crate) struct ClaimedDelivery {
        pub(crate) tenant_id: TenantId,
        pub(crate) id: DeliveryId,
        pub(crate) webhook_id: WebhookId,
        pub(crate) is_shared: bool,
        /// Including the attempt that is about to be made.
        pub(crate) attempts: i32,
    }
}

/// Claims due deliveries, taking from each tenant and webhook in turn.
///
/// Claiming postpones a delivery by `lease`, so it falls due again if this node dies before it records an outcome.
pub(crate) async fn claim(tx: &mut Tx, limits: ClaimLimits, lease: Duration) -> Result<Vec<ClaimedDelivery>> {
    let (webhooks, in_flight): (Vec<_>, Vec<_>) = limits.in_flight.into_iter().unzip();
    let claimed = sqlx::query_as(
        "WITH waiting AS (
             SELECT tenant_id, id, is_shared,
                    coalesce(in_flight, 0) + row_number() OVER (PARTITION BY webhook_id ORDER BY due_at) AS place
             FROM deliveries LEFT JOIN unnest($2::text[], $3::bigint[]) AS busy (webhook_id, in_flight) USING (webhook_id)
             WHERE due_at <= now() AND webhook_id <> ALL($1) AND (is_shared OR tenant_id <> ALL($1))
                 AND coalesce(in_flight, 0) < CASE WHEN is_shared THEN $5 ELSE $4 END
         ), turns AS MATERIALIZED (
             SELECT tenant_id, id, place, row_number() OVER (PARTITION BY tenant_id, is_shared ORDER BY place) AS turn
             FROM waiting WHERE place <= CASE WHEN is_shared THEN $5 ELSE $4 END
         ), due AS MATERIALIZED (
             SELECT tenant_id, id FROM deliveries JOIN turns USING (tenant_id, id) WHERE due_at <= now()
             ORDER BY turn, place LIMIT $6 FOR NO KEY UPDATE OF deliveries SKIP LOCKED)
         UPDATE deliveries SET due_at = now() + $7, attempts = attempts + 1
         FROM due WHERE (deliveries.tenant_id, deliveries.id) = (due.tenant_id, due.id)
         RETURNING deliveries.tenant_id, deliveries.id, webhook_id, is_shared, attempts",
    )
    .bind(limits.without_room)
    .bind(webhooks)
    .bind(in_flight)
    .bind(limits.per_webhook as i64)
    .bind(limits.per_shared_webhook as i64)
    .bind(limits.total as i64)
    .bind(lease)
    .fetch_all(&mut **tx)
    .await?;
    Ok(claimed)
}

row! {
    /// What it takes to send a delivery. Both values are sealed.
    pub(crate) struct SealedDelivery {
        /// The webhook's URL and signing key.
        pub(crate) secret: Vec<u8>,
        pub(crate) payload: Vec<u8>,
    }
}

/// Returns `None` if the delivery or its webhook has been deleted.
pub(crate) async fn find(tx: &mut Tx, id: &DeliveryId) -> Result<Option<SealedDelivery>> {
    let delivery = sqlx::query_as(
        "SELECT secret, payload FROM deliveries JOIN webhooks ON webhooks.id = webhook_id WHERE deliveries.id = $1",
    )
    .bind(id)
    .fetch_optional(&mut **tx)
    .await?;
    Ok(delivery)
}

pub(crate) async fn delete(tx: &mut Tx, id: &DeliveryId) -> Result<()> {
    sqlx::query("DELETE FROM deliveries WHERE id = $1").bind(id).execute(&mut **tx).await?;
    Ok(())
}

/// Records a failed attempt. Without `retry_in`, the delivery is given up.
pub(crate) async fn record_failure(
    tx: &mut Tx,
    id: &DeliveryId,
    cause: &str,
    retry_in: Option<Duration>,
) -> Result<()> {
    sqlx::query("UPDATE deliveries SET due_at = now() + $2, last_error = $3 WHERE id = $1")
        .bind(id)
        .bind(retry_in.map(interval))
        .bind(cause)
        .execute(&mut **tx)
        .await?;
    Ok(())
}

row! {
    /// The deliveries of one webhook that have not arrived.
    #[derive(Default)]
    pub(crate) struct Undelivered {
        pub(crate) pending: i64,
        pub(crate) failed: i64,
        pub(crate) last_error: Option<String>,
    }
}

pub(crate) async fn count_undelivered(tx: &mut Tx, webhook: &WebhookId) -> Result<Undelivered> {
    let undelivered = sqlx::query_as(
        "SELECT count(due_at) AS pending, count(*) - count(due_at) AS failed,
                (SELECT last_error FROM deliveries WHERE webhook_id = $1 AND last_error IS NOT NULL
                 ORDER BY id DESC LIMIT 1) AS last_error
         FROM deliveries WHERE webhook_id = $1",
    )
    .bind(webhook)
    .fetch_one(&mut **tx)
    .await?;
    Ok(undelivered)
}

/// Deletes the deliveries that are about an end user.
pub(crate) async fn delete_user(db: &Db, tenant: &TenantId, user: &str) -> Result<()> {
    const DELETE: &str =
        "DELETE FROM deliveries WHERE id IN (SELECT id FROM deliveries WHERE end_user = $1 LIMIT 10000)";
    db.in_batches(Some(tenant), || sqlx::query(DELETE).persistent(false).bind(user)).await
}

pub(crate) async fn delete_tenant(db: &Db, tenant: &TenantId) -> Result<()> {
    const DELETE: &str = "DELETE FROM deliveries WHERE id IN (SELECT id FROM deliveries LIMIT 10000)";
    db.in_batches(Some(tenant), || sqlx::query(DELETE).persistent(false)).await
}

/// Deletes the deliveries that have been given up and are older than their tenant's `retention_days`.
pub(crate) async fn prune(db: &Db) -> Result<()> {
    const DELETE: &str = "
        DELETE FROM deliveries WHERE (tenant_id, id) IN (
            SELECT tenant_id, id FROM deliveries JOIN tenants USING (tenant_id)
            WHERE due_at IS NULL AND deliveries.created_at < now() - make_interval(days => retention_days)
            LIMIT 10000)";
    db.in_batches(None, || sqlx::query(DELETE)).await
}
