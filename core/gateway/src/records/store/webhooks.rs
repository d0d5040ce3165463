//! The SQL for the table `webhooks`. A tenant's transaction sees the tenant's own webhooks and the shared ones.

use chrono::{DateTime, Utc};

use crate::{
    base::{Result, TenantId, WebhookId},
    records::outbox::WebhookEvent,
    store::{Tx, row},
};

row! {
    pub(crate) struct WebhookRow {
        pub(crate) id: WebhookId,
        /// They are text, because a later release may have stored events that this one does not know.
        pub(crate) events: Vec<String>,
        /// The URL and the signing key, sealed.
        pub(crate) secret: Vec<u8>,
        pub(crate) created_at: DateTime<Utc>,
    }
}

pub(crate) struct NewWebhookRow<'a> {
    pub(crate) id: &'a WebhookId,
    pub(crate) events: &'a [WebhookEvent],
    pub(crate) secret: Vec<u8>,
}

/// Inserts a webhook, or returns `None` if the tenant already has `max` of them. The caller needs a lock for the count
/// to hold.
pub(crate) async fn insert(
    tx: &mut Tx,
    tenant: &TenantId,
    new: NewWebhookRow<'_>,
    max: i64,
) -> Result<Option<WebhookRow>> {
    let row = sqlx::query_as(
        "INSERT INTO webhooks (tenant_id, id, events, secret)
         SELECT $1, $2, $3, $4 WHERE (SELECT count(*) FROM webhooks WHERE tenant_id = $1) < $5 RETURNING *",
    )
    .bind(tenant)
    .bind(new.id)
    .bind(new.events)
    .bind(new.secret)
    .bind(max)
    .fetch_optional(&mut **tx)
    .await?;
    Ok(row)
}

/// The tenant's own webhooks whose ids are below the cursor, the newest first.
pub(crate) async fn list(tx: &mut Tx, tenant: &TenantId, cursor: Option<&str>) -> Result<Vec<WebhookRow>> {
    let rows = sqlx::query_as(
        "SELECT * FROM webhooks WHERE tenant_id = $1 AND ($2::text IS NULL OR id < $2) ORDER BY id DESC",
    )
    .bind(tenant)
    .bind(cursor)
    .fetch_all(&mut **tx)
    .await?;
    Ok(rows)
}

/// Returns whether there was such a webhook.
pub(crate) async fn delete(tx: &mut Tx, id: &WebhookId) -> Result<bool> {
    let deleted = sqlx::query("DELETE FROM webhooks WHERE id = $1").bind(id).execute(&mut **tx).await?;
    Ok(deleted.rows_affected() > 0)
}

row! {
    /// A webhook that subscribes to an event.
    #[derive(Clone)]
    pub(crate) struct Subscriber {
        pub(super) id: WebhookId,
        /// Whether it is the operator's, which receives the events of all tenants.
        pub(super) is_shared: bool,
    }
}

pub(crate) async fn subscribers(tx: &mut Tx, event: WebhookEvent) -> Result<Vec<Subscriber>> {
    let subscribers = sqlx::query_as("SELECT id, tenant_id = $2 AS is_shared FROM webhooks WHERE $1 = ANY(events)")
        .bind(event)
        .bind(TenantId::shared())
        .fetch_all(&mut **tx)
        .await?;
    Ok(subscribers)
}
