//! What a webhook is sent, and how that is queued.

use chrono::{DateTime, Utc};
use serde::Serialize;
use utoipa::ToSchema;

use super::WebhookEvent;
use crate::{
    Failure, Metadata, Result,
    actions::Action,
    db::{self, Tx},
    names,
    runs::{Run, RunStatus, StopReason, Usage},
    tenants::SHARED,
    vault::PayloadColumn,
};

const MAX_TEXT_BYTES: usize = 256 * 1024;

/// The body of a delivery.
#[derive(Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct WebhookPayload {
    /// What has happened, such as `run.completed`. More may be added.
    #[serde(rename = "type")]
    #[schema(value_type = String)]
    pub event: WebhookEvent,
    /// When it happened.
    pub timestamp: DateTime<Utc>,
    /// The tenant that it happened in.
    pub tenant: String,
    /// What it happened to.
    pub data: WebhookData,
}

/// What an event is about.
#[derive(Debug, Serialize, ToSchema)]
#[serde(untagged)]
#[non_exhaustive]
pub enum WebhookData {
    /// With `run.completed` and `run.failed`.
    Run(Box<RunEnded>),
    /// With `action.required`. Arguments over 64 KiB are left out.
    Action(Box<Action>),
    /// With `credential.failed`.
    Credential(CredentialFailed),
    /// With `server.tools_changed`.
    Tools(ToolsChanged),
}

/// A run that has ended. `GET /v1/runs/{id}` has its calls and its request.
#[derive(Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct RunEnded {
    /// Its id.
    pub id: String,
    /// Its conversation.
    pub conversation: String,
    /// Its end user.
    pub user: Option<String>,
    /// `completed` or `failed`.
    #[schema(value_type = String)]
    pub status: RunStatus,
    /// Why it completed.
    #[schema(value_type = Option<String>)]
    pub stop_reason: Option<StopReason>,
    /// The model's answer, unless that is over 256 KiB.
    pub output_text: Option<String>,
    /// The tokens that it has used.
    pub usage: Usage,
    /// Why it failed.
    pub error: Option<Failure>,
    /// The `metadata` of its request.
    pub metadata: Metadata,
}

/// A credential that has stopped working.
#[derive(Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct CredentialFailed {
    /// Its server.
    pub server: String,
    /// Its end user, unless it is the tenant's.
    pub user: Option<String>,
    /// Why.
    pub detail: String,
}

/// A server that lists other tools than before.
#[derive(Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct ToolsChanged {
    /// The server.
    pub server: String,
    /// The end user whose credential has listed them, unless it is the tenant's.
    pub user: Option<String>,
    /// Whether the server is pinned. `GET /v1/servers/{server}/pin` then shows the difference.
    pub pinned: bool,
}

impl From<&Run> for WebhookData {
    fn from(run: &Run) -> Self {
        Self::Run(Box::new(RunEnded {
            id: run.id.clone(),
            conversation: run.conversation.clone(),
            user: run.user.clone(),
            status: run.status,
            stop_reason: run.stop_reason,
            output_text: (run.output_text.len() <= MAX_TEXT_BYTES).then(|| run.output_text.clone()),
            usage: run.usage,
            error: run.error.clone(),
            metadata: run.request.as_ref().map(|request| request.metadata.clone()).unwrap_or_default(),
        }))
    }
}

/// The webhooks that want an event of the transaction's tenant.
pub(crate) struct Outbox {
    event: WebhookEvent,
    /// Each one's id, and whether it is shared.
    webhooks: Vec<(String, bool)>,
}

impl Outbox {
    /// `None` if no webhook wants it.
    pub(crate) async fn of(tx: &mut Tx, event: WebhookEvent) -> Result<Option<Self>> {
        let query = sqlx::query_as("SELECT id, tenant_id = $2 FROM webhooks WHERE $1 = ANY(events)");
        let webhooks: Vec<_> = query.bind(db::word(event)).bind(SHARED).fetch_all(&mut **tx).await?;
        Ok((!webhooks.is_empty()).then_some(Self { event, webhooks }))
    }

    /// `user` is whose erasure takes the deliveries with it.
    pub(crate) async fn queue(self, tx: &mut Tx, user: Option<&str>, data: WebhookData) -> Result<()> {
        let own = sqlx::query_as::<_, (String, String)>("SELECT tenant_id, name FROM tenants");
        let (tenant_id, tenant) = own.fetch_one(&mut **tx).await?;
        let payload = WebhookPayload { event: self.event, timestamp: Utc::now(), tenant, data };
        let insert = sqlx::query(
            "INSERT INTO deliveries (tenant_id, end_user, payload, id, webhook_id, is_shared)
             SELECT $1, $2, new.* FROM unnest($3::bytea[], $4::text[], $5::text[], $6::boolean[]) AS new",
        );
        let ids: Vec<_> = self.webhooks.iter().map(|_| names::new_id("msg")).collect();
        let (key, payload) = (tx.payload_key().await?, db::json(&payload));
        let sealed: Vec<_> =
            ids.iter().map(|id| key.seal(PayloadColumn::DELIVERY.of(id), payload.as_bytes())).collect();
        let (webhooks, are_shared): (Vec<_>, Vec<_>) = self.webhooks.into_iter().unzip();
        let insert = insert.bind(tenant_id).bind(user.unwrap_or_default()).bind(sealed);
        insert.bind(ids).bind(webhooks).bind(are_shared).execute(&mut **tx).await?;
        Ok(())
    }
}

pub(crate) async fn watch_tools(tx: &mut Tx) -> Result<bool> {
    Ok(Outbox::of(tx, WebhookEvent::ToolsChanged).await?.is_some())
}
