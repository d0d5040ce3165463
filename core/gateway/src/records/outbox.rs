//! The outbox: events that are queued for delivery to webhooks.

use chrono::{DateTime, Utc};
use serde::Serialize;
use utoipa::ToSchema;

use super::store::{deliveries::NewDelivery, webhooks::Subscriber};
pub(crate) use super::store::{
    deliveries::{self, delete_tenant, delete_user, prune},
    webhooks,
};
use crate::{
    base::{DeliveryId, Result, json, text_enum},
    store::Tx,
    vault::PayloadColumn,
};

text_enum! {
    /// A kind of event that a webhook can receive.
    #[derive(PartialOrd, Ord, ToSchema)]
    #[non_exhaustive]
    pub enum WebhookEvent {
        /// A run has ended with a stop reason.
        RunCompleted = "run.completed",
        /// A run has ended with an error.
        RunFailed = "run.failed",
        /// An approval, a question or a login is waiting for an answer.
        ActionRequired = "action.required",
        /// A stored credential has stopped working.
        CredentialFailed = "credential.failed",
        /// A server's list of tools has changed.
        ToolsChanged = "server.tools_changed",
        /// Five requests in a row to a server have failed.
        ServerFailing = "server.failing",
        /// A server that was failing has answered.
        ServerRecovered = "server.recovered",
        /// A tenant or a user has used 80% or 100% of a monthly limit.
        LimitReached = "limit.reached",
    }
}

/// The body of a delivery.
#[derive(Serialize)]
struct Payload<'a, T> {
    #[serde(rename = "type")]
    event: WebhookEvent,
    timestamp: DateTime<Utc>,
    /// The tenant's name.
    tenant: &'a str,
    data: &'a T,
}

/// The webhooks that subscribe to one kind of event in a transaction's tenant.
#[derive(Clone)]
pub(crate) struct Outbox {
    event: WebhookEvent,
    subscribers: Vec<Subscriber>,
}

impl Outbox {
    /// Returns `None` if no webhook subscribes to the event, so that the caller need not build its data.
    pub(crate) async fn of(tx: &mut Tx, event: WebhookEvent) -> Result<Option<Self>> {
        let subscribers = webhooks::subscribers(tx, event).await?;
        if subscribers.is_empty() {
            return Ok(None);
        }
        Ok(Some(Self { event, subscribers }))
    }

    /// Queues one delivery for each webhook. If `user` is erased later, these deliveries are deleted.
    pub(crate) async fn queue(self, tx: &mut Tx, user: Option<&str>, data: &impl Serialize) -> Result<()> {
        let tenant = deliveries::own_tenant(tx).await?;
        let key = tx.payload_key().await?;
        let payload = json::to_text(&Payload { event: self.event, timestamp: Utc::now(), tenant: &tenant.name, data });

        let mut queued = Vec::new();
        for subscriber in self.subscribers {
            let id = DeliveryId::generate();
            let sealed_payload = key.seal(PayloadColumn::DELIVERY.of(&id), payload.as_bytes());
            queued.push(NewDelivery { id, subscriber, sealed_payload });
        }
        deliveries::insert(tx, &tenant.tenant_id, user.unwrap_or_default(), &queued).await
    }
}

/// Whether a webhook subscribes to changes of the tools of the transaction's tenant.
pub(crate) async fn watches_tools(tx: &mut Tx) -> Result<bool> {
    Ok(Outbox::of(tx, WebhookEvent::ToolsChanged).await?.is_some())
}

#[cfg(test)]
mod tests {
    use utoipa::PartialSchema;

    use super::*;

    #[test]
    fn the_schema_lists_events_by_their_json_names() {
        let schema = serde_json::to_value(WebhookEvent::schema()).unwrap();
        assert_eq!(schema["enum"], serde_json::to_value(WebhookEvent::ALL).unwrap());
    }
}
