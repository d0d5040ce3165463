//! The body of a webhook delivery, for the OpenAPI description. The gateway's outbox writes the real one.

#![expect(dead_code, reason = "these types only describe a format")]

use serde::Serialize;
use toolway_gateway::{
    LimitReached, actions::Action, catalog::ToolsChanged, credentials::CredentialFailed, health::HealthChanged,
    runs::RunEnded,
};
use utoipa::ToSchema;

/// The body of a webhook delivery.
#[derive(Serialize, ToSchema)]
pub(crate) struct WebhookPayload {
    /// The event, such as `run.completed`. Later releases may add more.
    r#type: String,
    /// When the event happened.
    #[schema(format = DateTime)]
    timestamp: String,
    /// The tenant in which the event happened.
    tenant: String,
    /// What the event is about.
    data: WebhookData,
}

/// What a webhook's event is about.
#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum WebhookData {
    /// For `run.completed` and `run.failed`.
    Run(Box<RunEnded>),
    /// For `action.required`. Arguments of more than 64 KiB are left out.
    Action(Box<Action>),
    /// For `credential.failed`.
    Credential(CredentialFailed),
    /// For `server.tools_changed`.
    Tools(ToolsChanged),
    /// For `server.failing` and `server.recovered`.
    Health(HealthChanged),
    /// For `limit.reached`.
    Limit(LimitReached),
}
