//! Tells a tenant's backend what has happened, by Standard Webhooks.
//!
//! - A delivery is queued in the transaction of what it tells of, so neither is ever there without the other.
//! - It arrives at least once, with the same `webhook-id` each time, and in no promised order.
//! - A webhook or a tenant whose receivers are slow takes only its share of the deliveries in flight.

mod courier;
mod outbox;

use std::sync::Arc;

use base64::{Engine, engine::general_purpose::STANDARD};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use sqlx::{Row, postgres::PgRow};
use utoipa::ToSchema;

pub use self::outbox::{CredentialFailed, RunEnded, ToolsChanged, WebhookData, WebhookPayload};
pub(crate) use self::{
    courier::{Couriers, dispatch},
    outbox::{Outbox, watch_tools},
};
use crate::{
    Code, Error, Gateway, Page, Paging, Result, Secret,
    access::{Caller, Scope},
    audit,
    cluster::Change,
    db,
    document::http_url,
    names,
    servers::path_keys,
    tenants::Snapshot,
};

const MAX_WEBHOOKS: i64 = 20;
const MAX_URL_BYTES: usize = 4096;
const SECRET_PREFIX: &str = "whsec_";

/// Something that a webhook can tell of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub enum WebhookEvent {
    /// A run has ended with a stop reason.
    #[serde(rename = "run.completed")]
    RunCompleted,
    /// A run has ended with an error.
    #[serde(rename = "run.failed")]
    RunFailed,
    /// An approval, a question or a login waits.
    #[serde(rename = "action.required")]
    ActionRequired,
    /// A stored credential has stopped working.
    #[serde(rename = "credential.failed")]
    CredentialFailed,
    /// A server lists other tools than before.
    #[serde(rename = "server.tools_changed")]
    ToolsChanged,
}

/// A webhook to make.
#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct NewWebhook {
    /// Where to post. Its query is a secret, and so is a generated key in its path.
    pub url: String,
    /// What to tell of. By default all that there are today.
    pub events: Option<Vec<WebhookEvent>>,
}

/// A place that is told of events.
#[derive(Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct Webhook {
    /// Its id.
    pub id: String,
    /// Its URL, without the query, and with `[redacted]` for a generated key in its path.
    pub url: String,
    /// What it is told of.
    pub events: Vec<String>,
    /// What deliveries are signed with. It is shown once, when the webhook is made.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub secret: Option<Secret>,
    /// The deliveries that are still being tried.
    pub pending: i64,
    /// The deliveries that were given up, within `retention_days`.
    pub failed: i64,
    /// Why the latest of those has not arrived.
    pub last_error: Option<String>,
    /// When it was made.
    pub created_at: DateTime<Utc>,
}

/// What is sealed of a webhook.
#[derive(Serialize, Deserialize)]
struct Target {
    url: url::Url,
    key: [u8; 32],
}

impl Target {
    fn read(row: &PgRow, owner: &Snapshot) -> Result<Self> {
        owner.key.open_json(&["webhook", row.try_get("id")?], row.try_get("secret")?)
    }
}

fn read(row: &PgRow, owner: &Snapshot) -> Result<Webhook> {
    let url = path_keys::shown_url(Target::read(row, owner)?.url);
    let (secret, pending, failed, last_error) = Default::default();
    let (id, events, created_at) = (row.try_get("id")?, row.try_get("events")?, row.try_get("created_at")?);
    Ok(Webhook { id, url, events, secret, pending, failed, last_error, created_at })
}

/// A webhook hears of all users and tools, so it is for those who may see them all.
fn require_whole_tenant(caller: &Caller) -> Result<()> {
    caller.require(Scope::Manage)?;
    if caller.user.is_some() || caller.is_restricted() {
        return Err(Error::forbidden("webhooks are the whole tenant's; use a key with no user and no `allowed_*`"));
    }
    Ok(())
}

impl Gateway {
    /// Makes a webhook.
    ///
    /// # Errors
    /// The caller lacks `manage` or sees only part of its tenant, or the URL is not valid.
    pub async fn create_webhook(self: &Arc<Self>, caller: &Caller, new: NewWebhook) -> Result<Webhook> {
        use WebhookEvent::{ActionRequired, CredentialFailed, RunCompleted, RunFailed, ToolsChanged};
        require_whole_tenant(caller)?;
        let mut events =
            new.events.unwrap_or(vec![RunCompleted, RunFailed, ActionRequired, CredentialFailed, ToolsChanged]);
        events.sort();
        events.dedup();
        if events.is_empty() || new.url.len() > MAX_URL_BYTES {
            return Err(Error::invalid(format!("`events` cannot be empty, and `url` may have {MAX_URL_BYTES} bytes")));
        }
        let (id, target) = (names::new_id("wh"), Target { url: http_url("url", &new.url)?, key: rand::random() });
        path_keys::check_whole("url", &target.url)?;
        let (tenant, mut tx) = (&caller.tenant, self.db.begin(caller).await?);
        tx.lock_named(&tenant.id).await?;
        let insert = sqlx::query(
            "INSERT INTO webhooks (tenant_id, id, events, secret)
             SELECT $1, $2, $3, $4 WHERE (SELECT count(*) FROM webhooks WHERE tenant_id = $1) < $5 RETURNING *",
        );
        let insert = insert.bind(&*tenant.id).bind(&id).bind(events.iter().map(db::word).collect::<Vec<_>>());
        let insert = insert.bind(tenant.key.seal_json(&["webhook", &id], &target)).bind(MAX_WEBHOOKS);
        let row = insert.fetch_optional(&mut *tx).await?.ok_or_else(|| {
            Error::new(Code::QuotaExceeded, format!("a tenant may have {MAX_WEBHOOKS} webhooks; delete some"))
        })?;
        audit::Change::by(caller, "webhook.created", &id).write(&mut tx).await?;
        self.commit_changes(tx, [Change::of(tenant)]).await?;
        let secret = format!("{SECRET_PREFIX}{}", STANDARD.encode(target.key));
        Ok(Webhook { secret: Some(secret.into()), ..read(&row, tenant)? })
    }

    /// Lists webhooks, the newest first.
    ///
    /// # Errors
    /// The caller lacks `manage`, or sees only part of its tenant.
    pub async fn list_webhooks(&self, caller: &Caller, paging: &Paging) -> Result<Page<Webhook>> {
        require_whole_tenant(caller)?;
        let query = "SELECT * FROM webhooks WHERE tenant_id = $1 AND ($2::text IS NULL OR id < $2) ORDER BY id DESC";
        let query = sqlx::query(query).bind(&*caller.tenant.id).bind(&paging.cursor);
        let rows = query.fetch_all(&mut *self.db.begin(caller).await?).await?;
        let mut webhooks = rows.iter().map(|row| read(row, &caller.tenant)).collect::<Result<Vec<_>>>()?;
        // The deliveries of a shared webhook are rows of many tenants.
        let mut tx = self.db.begin_system().await?;
        for webhook in &mut webhooks {
            let state = sqlx::query_as(
                "SELECT count(due_at), count(*) - count(due_at), (SELECT last_error FROM deliveries
                        WHERE webhook_id = $1 AND last_error IS NOT NULL ORDER BY id DESC LIMIT 1)
                 FROM deliveries WHERE webhook_id = $1",
            );
            (webhook.pending, webhook.failed, webhook.last_error) = state.bind(&webhook.id).fetch_one(&mut *tx).await?;
        }
        paging.page(webhooks, |webhook| webhook.id.clone())
    }

    /// Deletes a webhook. What has not been delivered to it is dropped.
    ///
    /// # Errors
    /// The caller lacks `manage` or sees only part of its tenant, or there is no such webhook.
    pub async fn delete_webhook(self: &Arc<Self>, caller: &Caller, id: &str) -> Result<()> {
        require_whole_tenant(caller)?;
        let mut tx = self.db.begin(caller).await?;
        if sqlx::query("DELETE FROM webhooks WHERE id = $1").bind(id).execute(&mut *tx).await?.rows_affected() == 0 {
            return Err(Error::not_found("webhook", id));
        }
        audit::Change::by(caller, "webhook.deleted", id).write(&mut tx).await?;
        self.commit_changes(tx, [Change::of(&caller.tenant)]).await
    }
}
