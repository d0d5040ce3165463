use axum::{
    Json,
    extract::{Path, State},
    http::StatusCode,
    response::Response,
};
use toolway_gateway::{Page, Paging, providers::Provider};
use utoipa_axum::routes;

use super::Routes;
use crate::{
    body::Replacement,
    extract::{As, Conditions, DryRun, Edit, Listing, Node},
    problem::Result,
    reply,
};

pub(super) fn routes() -> Routes {
    Routes::default().routes(routes!(list_providers)).routes(routes!(put_provider, get_provider, delete_provider))
}

/// List providers
#[utoipa::path(get, path = "/v1/providers", tag = "Runs", params(Paging),
    responses((status = OK, description = "The providers, by name.", body = Page<Provider>)))]
async fn list_providers(
    gateway: State<Node>,
    As(caller): As,
    Listing(paging, _): Listing,
) -> Result<Json<Page<Provider>>> {
    Ok(Json(gateway.list_providers(&caller, &paging)?))
}

/// Create or replace a provider
#[utoipa::path(put, path = "/v1/providers/{name}", tag = "Runs", params(DryRun, Conditions),
    request_body = Provider,
    responses(
        (status = OK, description = "Replaced, or left as it was by a request without a body.", body = Provider),
        (status = CREATED, description = "Created.", body = Provider),
    ))]
async fn put_provider(
    gateway: State<Node>,
    As(caller): As,
    Path(name): Path<String>,
    Edit(options): Edit,
    Replacement(provider): Replacement<Provider>,
) -> Result<Response> {
    Ok(reply::replaced(gateway.put_provider(&caller, &name, provider, &options).await?, &options))
}

/// Get a provider
#[utoipa::path(get, path = "/v1/providers/{name}", tag = "Runs",
    responses((status = OK, description = "The provider, without its key.", body = Provider)))]
async fn get_provider(gateway: State<Node>, As(caller): As, Path(name): Path<String>) -> Result<Response> {
    Ok(reply::tagged(gateway.get_provider(&caller, &name)?))
}

/// Delete a provider
#[utoipa::path(delete, path = "/v1/providers/{name}", tag = "Runs", params(DryRun, Conditions),
    responses((status = NO_CONTENT, description = "Deleted.")))]
async fn delete_provider(
    gateway: State<Node>,
    As(caller): As,
    Path(name): Path<String>,
    Edit(options): Edit,
) -> Result<StatusCode> {
    gateway.delete_provider(&caller, &name, &options).await?;
    Ok(StatusCode::NO_CONTENT)
}
