use axum::{
    Json,
    extract::{Path, State},
    http::StatusCode,
};
use serde_json::Value;
use toolway_gateway::{
    Page, Paging,
    tenants::{Tenant, TenantFilter},
};
use utoipa_axum::routes;

use super::Routes;
use crate::{
    body::Object,
    extract::{As, AsOperator, Listing, Node},
    problem::Result,
    reply::{self, WithStatus},
};

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(routes!(list_tenants))
        .routes(routes!(put_tenant, get_tenant, patch_tenant, delete_tenant))
        .routes(routes!(delete_user))
}

/// List tenants
#[utoipa::path(get, path = "/v1/tenants", tag = "Tenants", params(Paging, TenantFilter),
    responses((status = OK, description = "The tenants, by name.", body = Page<Tenant>)))]
async fn list_tenants(
    gateway: State<Node>,
    AsOperator(operator): AsOperator,
    Listing(paging, filter): Listing<TenantFilter>,
) -> Result<Json<Page<Tenant>>> {
    Ok(Json(gateway.list_tenants(&operator, &filter, &paging).await?))
}

/// Create or replace a tenant
#[utoipa::path(put, path = "/v1/tenants/{name}", tag = "Tenants", request_body = Tenant,
    responses(
        (status = OK, description = "Replaced.", body = Tenant),
        (status = CREATED, description = "Created.", body = Tenant),
    ))]
async fn put_tenant(
    gateway: State<Node>,
    AsOperator(operator): AsOperator,
    Path(name): Path<String>,
    Object(tenant): Object<Tenant>,
) -> Result<WithStatus<Tenant>> {
    Ok(reply::saved(gateway.put_tenant(&operator, &name, tenant).await?))
}

/// Get a tenant
#[utoipa::path(get, path = "/v1/tenants/{name}", tag = "Tenants",
    responses((status = OK, description = "The tenant.", body = Tenant)))]
async fn get_tenant(
    gateway: State<Node>,
    AsOperator(operator): AsOperator,
    Path(name): Path<String>,
) -> Result<Json<Tenant>> {
    Ok(Json(gateway.get_tenant(&operator, &name).await?))
}

/// Change a tenant
#[utoipa::path(patch, path = "/v1/tenants/{name}", tag = "Tenants",
    request_body(content = Object, description = "An RFC 7396 merge patch of the tenant."),
    responses((status = OK, description = "The tenant.", body = Tenant)))]
async fn patch_tenant(
    gateway: State<Node>,
    AsOperator(operator): AsOperator,
    Path(name): Path<String>,
    Object(patch): Object<Value>,
) -> Result<Json<Tenant>> {
    Ok(Json(gateway.patch_tenant(&operator, &name, &patch).await?))
}

/// Erase a tenant and everything that it has stored
#[utoipa::path(delete, path = "/v1/tenants/{name}", tag = "Tenants",
    responses((status = NO_CONTENT, description = "Erased.")))]
async fn delete_tenant(
    gateway: State<Node>,
    AsOperator(operator): AsOperator,
    Path(name): Path<String>,
) -> Result<StatusCode> {
    gateway.delete_tenant(&operator, &name).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Erase an end user
///
/// Their keys, credentials, sessions, calls and runs are deleted. Audit and usage keep their rows, without the user's id.
#[utoipa::path(delete, path = "/v1/users/{user}", tag = "Tenants",
    responses((status = NO_CONTENT, description = "Erased, or nothing was stored.")))]
async fn delete_user(gateway: State<Node>, As(caller): As, Path(user): Path<String>) -> Result<StatusCode> {
    gateway.delete_user(&caller, &user).await?;
    Ok(StatusCode::NO_CONTENT)
}
