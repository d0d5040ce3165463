//! Servers, providers and webhooks that the operator defines once for all tenants. If a tenant has its own server or
//! provider of the same name, the tenant's takes precedence.

use std::sync::Arc;

use axum::{
    Json,
    extract::{Path, State},
    http::StatusCode,
    response::Response,
};
use serde_json::{Map, Value};
use toolway_gateway::{
    Gateway, Page, Paging,
    servers::ServerFilter,
    settings::Provider,
    settings::Server,
    webhooks::{NewWebhook, Webhook},
};
use toolway_mcp::RawJson;
use utoipa_axum::routes;

use crate::{
    body::{JsonBody, PutBody, ServerBody},
    extract::{ConditionHeaders, DryRunQuery, EditParams, ListQuery, SharedAuth},
    problem::Result,
    reply::{self, WithStatus},
    state::Routes,
};

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(routes!(list_shared_servers))
        .routes(routes!(put_shared_server, get_shared_server, patch_shared_server, delete_shared_server))
        .routes(routes!(get_shared_server_description))
        .routes(routes!(list_shared_providers))
        .routes(routes!(put_shared_provider, get_shared_provider, delete_shared_provider))
        .routes(routes!(create_shared_webhook, list_shared_webhooks))
        .routes(routes!(delete_shared_webhook))
}

/// List shared servers
#[utoipa::path(get, path = "/v1/shared/servers", tag = "Shared", params(Paging, ServerFilter),
    responses((status = OK, description = "Returns the servers, sorted by name.", body = Page<Server>)))]
async fn list_shared_servers(
    gateway: State<Arc<Gateway>>,
    SharedAuth(caller): SharedAuth,
    ListQuery(paging, filter): ListQuery<ServerFilter>,
) -> Result<Json<Page<Server>>> {
    Ok(Json(gateway.servers.list(&caller, &filter, &paging).await?))
}

/// Create or replace a shared server
#[utoipa::path(put, path = "/v1/shared/servers/{name}", tag = "Shared", params(DryRunQuery, ConditionHeaders),
    request_body = Server,
    responses(
        (status = OK, description = "The shared server was replaced, or left unchanged if the request had no body.",
            body = Server),
        (status = CREATED, description = "The shared server was created.", body = Server),
    ))]
async fn put_shared_server(
    gateway: State<Arc<Gateway>>,
    SharedAuth(caller): SharedAuth,
    Path(name): Path<String>,
    EditParams(options): EditParams,
    body: ServerBody<Server>,
) -> Result<Response> {
    Ok(reply::replaced(gateway.servers.put(&caller, &name, body.into_server(), &options).await?, &options))
}

/// Get a shared server
#[utoipa::path(get, path = "/v1/shared/servers/{name}", tag = "Shared",
    responses((status = OK, description = "Returns the server, without its secrets.", body = Server)))]
async fn get_shared_server(
    gateway: State<Arc<Gateway>>,
    SharedAuth(caller): SharedAuth,
    Path(name): Path<String>,
) -> Result<Response> {
    Ok(reply::with_etag(gateway.servers.get(&caller, &name).await?))
}

/// Get the inline description of a shared OpenAPI service
#[utoipa::path(get, path = "/v1/shared/servers/{name}/description", tag = "Shared",
    responses((status = OK, description = "Returns the description that was saved as `openapi`, in JSON.",
        body = Object)))]
async fn get_shared_server_description(
    gateway: State<Arc<Gateway>>,
    SharedAuth(caller): SharedAuth,
    Path(name): Path<String>,
) -> Result<Json<RawJson>> {
    Ok(Json(gateway.servers.description(&caller, &name).await?))
}

/// Change a shared server
#[utoipa::path(patch, path = "/v1/shared/servers/{name}", tag = "Shared", params(DryRunQuery, ConditionHeaders),
    request_body(content = Object, description = "A JSON merge patch (RFC 7396) for the server."),
    responses((status = OK, description = "Returns the server.", body = Server)))]
async fn patch_shared_server(
    gateway: State<Arc<Gateway>>,
    SharedAuth(caller): SharedAuth,
    Path(name): Path<String>,
    EditParams(options): EditParams,
    ServerBody { settings, openapi }: ServerBody<Map<String, Value>>,
) -> Result<Response> {
    let patch = settings.unwrap_or_default().into();
    Ok(reply::edited(gateway.servers.patch(&caller, &name, patch, openapi, &options).await?, &options))
}

/// Delete a shared server
#[utoipa::path(delete, path = "/v1/shared/servers/{name}", tag = "Shared", params(DryRunQuery, ConditionHeaders),
    responses((status = NO_CONTENT, description = "The shared server was deleted.")))]
async fn delete_shared_server(
    gateway: State<Arc<Gateway>>,
    SharedAuth(caller): SharedAuth,
    Path(name): Path<String>,
    EditParams(options): EditParams,
) -> Result<StatusCode> {
    gateway.servers.delete(&caller, &name, &options).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// List shared providers
#[utoipa::path(get, path = "/v1/shared/providers", tag = "Shared", params(Paging),
    responses((status = OK, description = "Returns the providers, sorted by name.", body = Page<Provider>)))]
async fn list_shared_providers(
    gateway: State<Arc<Gateway>>,
    SharedAuth(caller): SharedAuth,
    ListQuery(paging, _): ListQuery,
) -> Result<Json<Page<Provider>>> {
    Ok(Json(gateway.providers.list(&caller, &paging)?))
}

/// Create or replace a shared provider
#[utoipa::path(put, path = "/v1/shared/providers/{name}", tag = "Shared", params(DryRunQuery, ConditionHeaders),
    request_body = Provider,
    responses(
        (status = OK, description = "The shared provider was replaced, or left unchanged if the request had no body.",
            body = Provider),
        (status = CREATED, description = "The shared provider was created.", body = Provider),
    ))]
async fn put_shared_provider(
    gateway: State<Arc<Gateway>>,
    SharedAuth(caller): SharedAuth,
    Path(name): Path<String>,
    EditParams(options): EditParams,
    PutBody(provider): PutBody<Provider>,
) -> Result<Response> {
    Ok(reply::replaced(gateway.providers.put(&caller, &name, provider, &options).await?, &options))
}

/// Get a shared provider
#[utoipa::path(get, path = "/v1/shared/providers/{name}", tag = "Shared",
    responses((status = OK, description = "Returns the provider, without its secrets.", body = Provider)))]
async fn get_shared_provider(
    gateway: State<Arc<Gateway>>,
    SharedAuth(caller): SharedAuth,
    Path(name): Path<String>,
) -> Result<Response> {
    Ok(reply::with_etag(gateway.providers.get(&caller, &name)?))
}

/// Delete a shared provider
#[utoipa::path(delete, path = "/v1/shared/providers/{name}", tag = "Shared", params(DryRunQuery, ConditionHeaders),
    responses((status = NO_CONTENT, description = "The shared provider was deleted.")))]
async fn delete_shared_provider(
    gateway: State<Arc<Gateway>>,
    SharedAuth(caller): SharedAuth,
    Path(name): Path<String>,
    EditParams(options): EditParams,
) -> Result<StatusCode> {
    gateway.providers.delete(&caller, &name, &options).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Create a shared webhook
///
/// Each delivery is a `WebhookPayload`, signed according to the Standard Webhooks specification.
#[utoipa::path(post, path = "/v1/shared/webhooks", tag = "Shared", request_body = NewWebhook,
    responses((status = CREATED, description = "Returns the webhook, with its secret.", body = Webhook)))]
async fn create_shared_webhook(
    gateway: State<Arc<Gateway>>,
    SharedAuth(caller): SharedAuth,
    JsonBody(webhook): JsonBody<NewWebhook>,
) -> Result<WithStatus<Webhook>> {
    Ok((StatusCode::CREATED, Json(gateway.webhooks.create(&caller, webhook).await?)))
}

/// List shared webhooks
#[utoipa::path(get, path = "/v1/shared/webhooks", tag = "Shared", params(Paging),
    responses((status = OK, description = "Returns the webhooks, newest first.", body = Page<Webhook>)))]
async fn list_shared_webhooks(
    gateway: State<Arc<Gateway>>,
    SharedAuth(caller): SharedAuth,
    ListQuery(paging, _): ListQuery,
) -> Result<Json<Page<Webhook>>> {
    Ok(Json(gateway.webhooks.list(&caller, &paging).await?))
}

/// Delete a shared webhook
#[utoipa::path(delete, path = "/v1/shared/webhooks/{id}", tag = "Shared",
    responses((status = NO_CONTENT, description = "The shared webhook was deleted.")))]
async fn delete_shared_webhook(
    gateway: State<Arc<Gateway>>,
    SharedAuth(caller): SharedAuth,
    Path(id): Path<String>,
) -> Result<StatusCode> {
    gateway.webhooks.delete(&caller, &id.as_str().into()).await?;
    Ok(StatusCode::NO_CONTENT)
}
