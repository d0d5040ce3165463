use axum::{
    Json,
    extract::{Path, State},
    http::StatusCode,
};
use toolway_gateway::{
    Page, Paging,
    webhooks::{NewWebhook, Webhook},
};
use utoipa_axum::routes;

use super::Routes;
use crate::{
    body::Object,
    extract::{As, Listing, Node},
    problem::Result,
    reply::WithStatus,
};

pub(super) fn routes() -> Routes {
    Routes::default().routes(routes!(create_webhook, list_webhooks)).routes(routes!(delete_webhook))
}

/// Create a webhook
///
/// Each delivery is a `WebhookPayload`, signed as Standard Webhooks prescribes.
#[utoipa::path(post, path = "/v1/webhooks", tag = "Webhooks", request_body = NewWebhook,
    responses((status = CREATED, description = "The webhook, with its secret.", body = Webhook)))]
async fn create_webhook(
    gateway: State<Node>,
    As(caller): As,
    Object(webhook): Object<NewWebhook>,
) -> Result<WithStatus<Webhook>> {
    Ok((StatusCode::CREATED, Json(gateway.create_webhook(&caller, webhook).await?)))
}

/// List webhooks
#[utoipa::path(get, path = "/v1/webhooks", tag = "Webhooks", params(Paging),
    responses((status = OK, description = "The webhooks, the newest first.", body = Page<Webhook>)))]
async fn list_webhooks(
    gateway: State<Node>,
    As(caller): As,
    Listing(paging, _): Listing,
) -> Result<Json<Page<Webhook>>> {
    Ok(Json(gateway.list_webhooks(&caller, &paging).await?))
}

/// Delete a webhook
#[utoipa::path(delete, path = "/v1/webhooks/{id}", tag = "Webhooks",
    responses((status = NO_CONTENT, description = "Deleted.")))]
async fn delete_webhook(gateway: State<Node>, As(caller): As, Path(id): Path<String>) -> Result<StatusCode> {
    gateway.delete_webhook(&caller, &id).await?;
    Ok(StatusCode::NO_CONTENT)
}
