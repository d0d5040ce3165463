//! What the operator defines once for all tenants. A tenant's own server or provider of the same name wins.

use axum::{
    Json,
    extract::{Path, State},
    http::StatusCode,
    response::Response,
};
use serde_json::Value;
use toolway_gateway::{
    Page, Paging,
    providers::Provider,
    servers::{Server, ServerFilter},
    webhooks::{NewWebhook, Webhook},
};
use utoipa_axum::routes;

use super::Routes;
use crate::{
    body::{Object, Replacement},
    extract::{AsShared, Conditions, DryRun, Edit, Listing, Node},
    problem::Result,
    reply::{self, WithStatus},
};

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(routes!(list_shared_servers))
        .routes(routes!(put_shared_server, get_shared_server, patch_shared_server, delete_shared_server))
        .routes(routes!(list_shared_providers))
        .routes(routes!(put_shared_provider, get_shared_provider, delete_shared_provider))
        .routes(routes!(create_shared_webhook, list_shared_webhooks))
        .routes(routes!(delete_shared_webhook))
}

/// List shared servers
#[utoipa::path(get, path = "/v1/shared/servers", tag = "Shared", params(Paging, ServerFilter),
    responses((status = OK, description = "The servers, by name.", body = Page<Server>)))]
async fn list_shared_servers(
    gateway: State<Node>,
    AsShared(caller): AsShared,
    Listing(paging, filter): Listing<ServerFilter>,
) -> Result<Json<Page<Server>>> {
    Ok(Json(gateway.list_servers(&caller, &filter, &paging)?))
}

/// Create or replace a shared server
#[utoipa::path(put, path = "/v1/shared/servers/{name}", tag = "Shared", params(DryRun, Conditions),
    request_body = Server,
    responses(
        (status = OK, description = "Replaced, or left as it was by a request without a body.", body = Server),
        (status = CREATED, description = "Created.", body = Server),
    ))]
async fn put_shared_server(
    gateway: State<Node>,
    AsShared(caller): AsShared,
    Path(name): Path<String>,
    Edit(options): Edit,
    Replacement(server): Replacement<Server>,
) -> Result<Response> {
    Ok(reply::replaced(gateway.put_server(&caller, &name, server, &options).await?, &options))
}

/// Get a shared server
#[utoipa::path(get, path = "/v1/shared/servers/{name}", tag = "Shared",
    responses((status = OK, description = "The server, without its secrets.", body = Server)))]
async fn get_shared_server(
    gateway: State<Node>,
    AsShared(caller): AsShared,
    Path(name): Path<String>,
) -> Result<Response> {
    Ok(reply::tagged(gateway.get_server(&caller, &name)?))
}

/// Change a shared server
#[utoipa::path(patch, path = "/v1/shared/servers/{name}", tag = "Shared", params(DryRun, Conditions),
    request_body(content = Object, description = "An RFC 7396 merge patch of the server."),
    responses((status = OK, description = "The server.", body = Server)))]
async fn patch_shared_server(
    gateway: State<Node>,
    AsShared(caller): AsShared,
    Path(name): Path<String>,
    Edit(options): Edit,
    Object(patch): Object<Value>,
) -> Result<Response> {
    Ok(reply::edited(gateway.patch_server(&caller, &name, &patch, &options).await?, &options))
}

/// Delete a shared server
#[utoipa::path(delete, path = "/v1/shared/servers/{name}", tag = "Shared", params(DryRun, Conditions),
    responses((status = NO_CONTENT, description = "Deleted.")))]
async fn delete_shared_server(
    gateway: State<Node>,
    AsShared(caller): AsShared,
    Path(name): Path<String>,
    Edit(options): Edit,
) -> Result<StatusCode> {
    gateway.delete_server(&caller, &name, &options).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// List shared providers
#[utoipa::path(get, path = "/v1/shared/providers", tag = "Shared", params(Paging),
    responses((status = OK, description = "The providers, by name.", body = Page<Provider>)))]
async fn list_shared_providers(
    gateway: State<Node>,
    AsShared(caller): AsShared,
    Listing(paging, _): Listing,
) -> Result<Json<Page<Provider>>> {
    Ok(Json(gateway.list_providers(&caller, &paging)?))
}

/// Create or replace a shared provider
#[utoipa::path(put, path = "/v1/shared/providers/{name}", tag = "Shared", params(DryRun, Conditions),
    request_body = Provider,
    responses(
        (status = OK, description = "Replaced, or left as it was by a request without a body.", body = Provider),
        (status = CREATED, description = "Created.", body = Provider),
    ))]
async fn put_shared_provider(
    gateway: State<Node>,
    AsShared(caller): AsShared,
    Path(name): Path<String>,
    Edit(options): Edit,
    Replacement(provider): Replacement<Provider>,
) -> Result<Response> {
    Ok(reply::replaced(gateway.put_provider(&caller, &name, provider, &options).await?, &options))
}

/// Get a shared provider
#[utoipa::path(get, path = "/v1/shared/providers/{name}", tag = "Shared",
    responses((status = OK, description = "The provider, without its secrets.", body = Provider)))]
async fn get_shared_provider(
    gateway: State<Node>,
    AsShared(caller): AsShared,
    Path(name): Path<String>,
) -> Result<Response> {
    Ok(reply::tagged(gateway.get_provider(&caller, &name)?))
}

/// Delete a shared provider
#[utoipa::path(delete, path = "/v1/shared/providers/{name}", tag = "Shared", params(DryRun, Conditions),
    responses((status = NO_CONTENT, description = "Deleted.")))]
async fn delete_shared_provider(
    gateway: State<Node>,
    AsShared(caller): AsShared,
    Path(name): Path<String>,
    Edit(options): Edit,
) -> Result<StatusCode> {
    gateway.delete_provider(&caller, &name, &options).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Create a shared webhook
///
/// Each delivery is a `WebhookPayload`, signed as Standard Webhooks prescribes.
#[utoipa::path(post, path = "/v1/shared/webhooks", tag = "Shared", request_body = NewWebhook,
    responses((status = CREATED, description = "The webhook, with its secret.", body = Webhook)))]
async fn create_shared_webhook(
    gateway: State<Node>,
    AsShared(caller): AsShared,
    Object(webhook): Object<NewWebhook>,
) -> Result<WithStatus<Webhook>> {
    Ok((StatusCode::CREATED, Json(gateway.create_webhook(&caller, webhook).await?)))
}

/// List shared webhooks
#[utoipa::path(get, path = "/v1/shared/webhooks", tag = "Shared", params(Paging),
    responses((status = OK, description = "The webhooks, the newest first.", body = Page<Webhook>)))]
async fn list_shared_webhooks(
    gateway: State<Node>,
    AsShared(caller): AsShared,
    Listing(paging, _): Listing,
) -> Result<Json<Page<Webhook>>> {
    Ok(Json(gateway.list_webhooks(&caller, &paging).await?))
}

/// Delete a shared webhook
#[utoipa::path(delete, path = "/v1/shared/webhooks/{id}", tag = "Shared",
    responses((status = NO_CONTENT, description = "Deleted.")))]
async fn delete_shared_webhook(
    gateway: State<Node>,
    AsShared(caller): AsShared,
    Path(id): Path<String>,
) -> Result<StatusCode> {
    gateway.delete_webhook(&caller, &id).await?;
    Ok(StatusCode::NO_CONTENT)
}
