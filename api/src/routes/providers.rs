use std::sync::Arc;

use axum::{
    Json,
    extract::{Path, State},
    http::StatusCode,
    response::Response,
};
use toolway_gateway::{Gateway, Page, Paging, settings::Provider};
use utoipa_axum::routes;

use crate::{
    body::PutBody,
    extract::{ConditionHeaders, DryRunQuery, EditParams, ListQuery, TenantAuth},
    problem::Result,
    reply,
    state::Routes,
};

pub(super) fn routes() -> Routes {
    Routes::default().routes(routes!(list_providers)).routes(routes!(put_provider, get_provider, delete_provider))
}

/// List providers
#[utoipa::path(get, path = "/v1/providers", tag = "Runs", params(Paging),
    responses((status = OK, description = "Returns the providers, sorted by name.", body = Page<Provider>)))]
async fn list_providers(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    ListQuery(paging, _): ListQuery,
) -> Result<Json<Page<Provider>>> {
    Ok(Json(gateway.providers.list(&caller, &paging)?))
}

/// Create or replace a provider
#[utoipa::path(put, path = "/v1/providers/{name}", tag = "Runs", params(DryRunQuery, ConditionHeaders),
    request_body = Provider,
    responses(
        (status = OK, description = "The provider was replaced, or left unchanged if the request had no body.",
            body = Provider),
        (status = CREATED, description = "The provider was created.", body = Provider),
    ))]
async fn put_provider(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(name): Path<String>,
    EditParams(options): EditParams,
    PutBody(provider): PutBody<Provider>,
) -> Result<Response> {
    Ok(reply::replaced(gateway.providers.put(&caller, &name, provider, &options).await?, &options))
}

/// Get a provider
#[utoipa::path(get, path = "/v1/providers/{name}", tag = "Runs",
    responses((status = OK, description = "Returns the provider, without its key.", body = Provider)))]
async fn get_provider(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(name): Path<String>,
) -> Result<Response> {
    Ok(reply::with_etag(gateway.providers.get(&caller, &name)?))
}

/// Delete a provider
#[utoipa::path(delete, path = "/v1/providers/{name}", tag = "Runs", params(DryRunQuery, ConditionHeaders),
    responses((status = NO_CONTENT, description = "The provider was deleted.")))]
async fn delete_provider(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(name): Path<String>,
    EditParams(options): EditParams,
) -> Result<StatusCode> {
    gateway.providers.delete(&caller, &name, &options).await?;
    Ok(StatusCode::NO_CONTENT)
}
