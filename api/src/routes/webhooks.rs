use std::sync::Arc;

use axum::{
    Json,
    extract::{Path, State},
    http::StatusCode,
};
use toolway_gateway::{
    Gateway, Page, Paging,
    webhooks::{NewWebhook, Webhook},
};
use utoipa_axum::routes;

use crate::{
    body::JsonBody,
    extract::{ListQuery, TenantAuth},
    problem::Result,
    reply::WithStatus,
    state::Routes,
};

pub(super) fn routes() -> Routes {
    Routes::default().routes(routes!(create_webhook, list_webhooks)).routes(routes!(delete_webhook))
}

/// Create a webhook
///
/// Each delivery is a `WebhookPayload`, signed according to the Standard Webhooks specification.
#[utoipa::path(post, path = "/v1/webhooks", tag = "Webhooks", request_body = NewWebhook,
    responses((status = CREATED, description = "Returns the webhook, with its secret.", body = Webhook)))]
async fn create_webhook(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    JsonBody(webhook): JsonBody<NewWebhook>,
) -> Result<WithStatus<Webhook>> {
    Ok((StatusCode::CREATED, Json(gateway.webhooks.create(&caller, webhook).await?)))
}

/// List webhooks
#[utoipa::path(get, path = "/v1/webhooks", tag = "Webhooks", params(Paging),
    responses((status = OK, description = "Returns the webhooks, newest first.", body = Page<Webhook>)))]
async fn list_webhooks(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    ListQuery(paging, _): ListQuery,
) -> Result<Json<Page<Webhook>>> {
    Ok(Json(gateway.webhooks.list(&caller, &paging).await?))
}

/// Delete a webhook
#[utoipa::path(delete, path = "/v1/webhooks/{id}", tag = "Webhooks",
    responses((status = NO_CONTENT, description = "The webhook was deleted.")))]
async fn delete_webhook(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(id): Path<String>,
) -> Result<StatusCode> {
    gateway.webhooks.delete(&caller, &id.as_str().into()).await?;
    Ok(StatusCode::NO_CONTENT)
}
