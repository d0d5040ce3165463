//! Webhooks, which tell a tenant's backend of events. They follow the Standard Webhooks specification.
//!
//! - A delivery is queued in the transaction of its event, so neither is ever stored without the other.
//! - It arrives at least once, with the same `webhook-id` each time. Deliveries can arrive in any order.
//! - A webhook or a tenant with slow receivers takes only its share of the deliveries in flight.

mod delivery;
mod dispatcher;
mod target;

use std::sync::Arc;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use utoipa::ToSchema;

use self::{dispatcher::InFlight, target::Target};
use crate::{
    access::Caller,
    base::{Code, Error, Lifecycle, Page, Paging, Result, Secret, WebhookId, document::http_url},
    cluster::Cluster,
    masking::path_keys,
    records::outbox::{
        WebhookEvent,
        deliveries::{self, Undelivered},
        webhooks::{self, NewWebhookRow, WebhookRow},
    },
    store::Db,
    tenants::{TenantSnapshot, Tenants},
};

const MAX_WEBHOOKS: i64 = 20;
const MAX_URL_BYTES: usize = 4096;

/// A webhook to create.
#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct NewWebhook {
    /// The URL to post events to. Its query, and any generated key in its path, are treated as secrets.
    pub url: String,
    /// The kinds of events to send. The default is all the kinds that exist when the webhook is created.
    pub events: Option<Vec<WebhookEvent>>,
}

/// A URL to which events are posted.
#[derive(Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct Webhook {
    /// The webhook's id.
    #[schema(value_type = String)]
    pub id: WebhookId,
    /// The webhook's URL, without its query, and with `[redacted]` in place of any generated key in its path.
    pub url: String,
    /// The kinds of events that the webhook receives.
    pub events: Vec<String>,
    /// The secret with which deliveries are signed. It is shown only once, when the webhook is created.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub secret: Option<Secret>,
    /// The number of deliveries that are still being tried.
    pub pending: i64,
    /// The number of deliveries that were given up within the last `retention_days`.
    pub failed: i64,
    /// The error of the newest pending or failed delivery that has one.
    pub last_error: Option<String>,
    /// When the webhook was created.
    pub created_at: DateTime<Utc>,
}

impl Webhook {
    fn from_row(row: WebhookRow, owner: &TenantSnapshot, undelivered: Undelivered) -> Result<Self> {
        let target = Target::open(&owner.key, &row.id, &row.secret)?;
        Ok(Self {
            id: row.id,
            url: path_keys::shown_url(target.url),
            events: row.events,
            secret: None,
            pending: undelivered.pending,
            failed: undelivered.failed,
            last_error: undelivered.last_error,
            created_at: row.created_at,
        })
    }
}

/// Manages the tenants' webhooks, and sends their deliveries.
pub struct Webhooks {
    in_flight: InFlight,
    /// Notified when an attempt has ended, or a claim may have left deliveries behind.
    claim_wanted: Notify,
    lifecycle: Arc<Lifecycle>,
    db: Arc<Db>,
    cluster: Arc<Cluster>,
    tenants: Arc<Tenants>,
}

impl Webhooks {
    pub(crate) fn new(
        lifecycle: Arc<Lifecycle>,
        db: Arc<Db>,
        cluster: Arc<Cluster>,
        tenants: Arc<Tenants>,
    ) -> Arc<Self> {
        Arc::new(Self { in_flight: InFlight::new(), claim_wanted: Notify::new(), lifecycle, db, cluster, tenants })
    }

    /// Creates a webhook. The result has its signing secret, which is never shown again.
    ///
    /// # Errors
    /// The caller lacks `manage` or sees only part of its tenant, the URL is not valid, or the tenant has too many
    /// webhooks.
    pub async fn create(&self, caller: &Caller, new: NewWebhook) -> Result<Webhook> {
        caller.require_whole_tenant("webhooks")?;
        let mut events = new.events.unwrap_or_else(|| WebhookEvent::ALL.to_vec());
        events.sort();
        events.dedup();
        if events.is_empty() || new.url.len() > MAX_URL_BYTES {
            return Err(Error::invalid(format!("`events` cannot be empty, and `url` may have {MAX_URL_BYTES} bytes")));
        }
        let target = Target::generate(http_url("url", &new.url)?);
        path_keys::check_whole("url", &target.url)?;

        let tenant = &caller.tenant;
        let id = WebhookId::generate();
        let row = NewWebhookRow { id: &id, events: &events, secret: target.seal(&tenant.key, &id) };
        let mut tx = self.db.begin(caller).await?;
        tx.lock_named(&tenant.id).await?;
        let row = webhooks::insert(&mut tx, &tenant.id, row, MAX_WEBHOOKS).await?.ok_or_else(|| {
            Error::new(Code::QuotaExceeded, format!("a tenant may have {MAX_WEBHOOKS} webhooks; delete some"))
        })?;
        caller.audit("webhook.created", &id).write(&mut tx).await?;
        self.cluster.changes.commit(tx, [tenant.change()]).await?;

        let webhook = Webhook::from_row(row, tenant, Undelivered::default())?;
        Ok(Webhook { secret: Some(target.signing_secret()), ..webhook })
    }

    /// Lists the tenant's webhooks, the newest first.
    ///
    /// # Errors
    /// The caller lacks `manage`, or sees only part of its tenant.
    pub async fn list(&self, caller: &Caller, paging: &Paging) -> Result<Page<Webhook>> {
        caller.require_whole_tenant("webhooks")?;
        let rows = {
            let mut tx = self.db.begin(caller).await?;
            webhooks::list(&mut tx, &caller.tenant.id, paging.id_cursor(WebhookId::PREFIX)?).await?
        };

        // The deliveries of a shared webhook belong to many tenants, so they are counted across tenants.
        let mut tx = self.db.begin_system().await?;
        let mut listed = Vec::new();
        for row in rows {
            let undelivered = deliveries::count_undelivered(&mut tx, &row.id).await?;
            listed.push(Webhook::from_row(row, &caller.tenant, undelivered)?);
        }
        paging.page(listed, |webhook| webhook.id.to_string())
    }

    /// Deletes a webhook. Its pending deliveries are dropped.
    ///
    /// # Errors
    /// The caller lacks `manage` or sees only part of its tenant, or there is no such webhook.
    pub async fn delete(&self, caller: &Caller, id: &WebhookId) -> Result<()> {
        caller.require_whole_tenant("webhooks")?;
        let mut tx = self.db.begin(caller).await?;
        if !webhooks::delete(&mut tx, id).await? {
            return Err(Error::not_found("webhook", id));
        }
        caller.audit("webhook.deleted", id).write(&mut tx).await?;
        self.cluster.changes.commit(tx, [caller.tenant.change()]).await
    }
}
