use axum::{
    Json,
    extract::{Path, State},
    http::StatusCode,
    response::Response,
};
use serde_json::Value;
use toolway_gateway::{
    Page, Paging,
    tenants::{Tenant, TenantFilter},
};
use utoipa_axum::routes;

use super::Routes;
use crate::{
    body::{Object, Replacement},
    extract::{As, AsOperator, Conditions, DryRun, Edit, Listing, Node},
    problem::Result,
    reply,
};

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(routes!(list_tenants))
        .routes(routes!(put_tenant, get_tenant, patch_tenant, delete_tenant))
        .routes(routes!(delete_user))
        .routes(routes!(delete_user_tokens))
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
#[utoipa::path(put, path = "/v1/tenants/{name}", tag = "Tenants", params(DryRun, Conditions),
    request_body = Tenant,
    responses(
        (status = OK, description = "Replaced, or left as it was by a request without a body.", body = Tenant),
        (status = CREATED, description = "Created.", body = Tenant),
    ))]
async fn put_tenant(
    gateway: State<Node>,
    AsOperator(operator): AsOperator,
    Path(name): Path<String>,
    Edit(options): Edit,
    Replacement(tenant): Replacement<Tenant>,
) -> Result<Response> {
    Ok(reply::replaced(gateway.put_tenant(&operator, &name, tenant, &options).await?, &options))
}

/// Get a tenant
#[utoipa::path(get, path = "/v1/tenants/{name}", tag = "Tenants",
    responses((status = OK, description = "The tenant.", body = Tenant)))]
async fn get_tenant(
    gateway: State<Node>,
    AsOperator(operator): AsOperator,
    Path(name): Path<String>,
) -> Result<Response> {
    Ok(reply::tagged(gateway.get_tenant(&operator, &name).await?))
}

/// Change a tenant
#[utoipa::path(patch, path = "/v1/tenants/{name}", tag = "Tenants", params(DryRun, Conditions),
    request_body(content = Object, description = "An RFC 7396 merge patch of the tenant."),
    responses((status = OK, description = "The tenant.", body = Tenant)))]
async fn patch_tenant(
    gateway: State<Node>,
    AsOperator(operator): AsOperator,
    Path(name): Path<String>,
    Edit(options): Edit,
    Object(patch): Object<Value>,
) -> Result<Response> {
    Ok(reply::edited(gateway.patch_tenant(&operator, &name, &patch, &options).await?, &options))
}

/// Erase a tenant and everything that it has stored
#[utoipa::path(delete, path = "/v1/tenants/{name}", tag = "Tenants", params(DryRun, Conditions),
    responses((status = NO_CONTENT, description = "Erased.")))]
async fn delete_tenant(
    gateway: State<Node>,
    AsOperator(operator): AsOperator,
    Path(name): Path<String>,
    Edit(options): Edit,
) -> Result<StatusCode> {
    gateway.delete_tenant(&operator, &name, &options).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Erase an end user
///
/// Their keys, credentials, sessions, calls and runs are deleted, and their tokens end. Audit and usage keep their rows,
/// without the user's id.
#[utoipa::path(delete, path = "/v1/users/{user}", tag = "Tenants",
    responses((status = NO_CONTENT, description = "Erased, or nothing was stored.")))]
async fn delete_user(gateway: State<Node>, As(caller): As, Path(user): Path<String>) -> Result<StatusCode> {
    gateway.delete_user(&caller, &user).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// End a user's tokens
///
/// Every token that has been minted for the user so far is refused from now on, as is every token that the tenant's
/// identity provider has issued to them. Their streams end, and the work that they have started stops at its next step.
#[utoipa::path(delete, path = "/v1/users/{user}/tokens", tag = "Keys",
    responses((status = NO_CONTENT, description = "Ended, or there were none.")))]
async fn delete_user_tokens(gateway: State<Node>, As(caller): As, Path(user): Path<String>) -> Result<StatusCode> {
    gateway.delete_user_tokens(&caller, &user).await?;
    Ok(StatusCode::NO_CONTENT)
}
