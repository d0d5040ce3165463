use std::sync::Arc;

use axum::{
    Json,
    extract::{Path, State},
    http::StatusCode,
    response::Response,
};
use serde_json::Value;
use toolway_gateway::{Gateway, Page, Paging, settings::Tenant, tenants::TenantFilter};
use utoipa_axum::routes;

use crate::{
    body::{JsonBody, PutBody},
    extract::{ConditionHeaders, DryRunQuery, EditParams, ListQuery, OperatorAuth, TenantAuth},
    problem::Result,
    reply,
    state::Routes,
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
    responses((status = OK, description = "Returns the tenants, sorted by name.", body = Page<Tenant>)))]
async fn list_tenants(
    gateway: State<Arc<Gateway>>,
    OperatorAuth(operator): OperatorAuth,
    ListQuery(paging, filter): ListQuery<TenantFilter>,
) -> Result<Json<Page<Tenant>>> {
    Ok(Json(gateway.tenants.list(&operator, &filter, &paging).await?))
}

/// Create or replace a tenant
#[utoipa::path(put, path = "/v1/tenants/{name}", tag = "Tenants", params(DryRunQuery, ConditionHeaders),
    request_body = Tenant,
    responses(
        (status = OK, description = "The tenant was replaced, or left unchanged if the request had no body.",
            body = Tenant),
        (status = CREATED, description = "The tenant was created.", body = Tenant),
    ))]
async fn put_tenant(
    gateway: State<Arc<Gateway>>,
    OperatorAuth(operator): OperatorAuth,
    Path(name): Path<String>,
    EditParams(options): EditParams,
    PutBody(tenant): PutBody<Tenant>,
) -> Result<Response> {
    Ok(reply::replaced(gateway.tenants.put(&operator, &name, tenant, &options).await?, &options))
}

/// Get a tenant
#[utoipa::path(get, path = "/v1/tenants/{name}", tag = "Tenants",
    responses((status = OK, description = "Returns the tenant.", body = Tenant)))]
async fn get_tenant(
    gateway: State<Arc<Gateway>>,
    OperatorAuth(operator): OperatorAuth,
    Path(name): Path<String>,
) -> Result<Response> {
    Ok(reply::with_etag(gateway.tenants.get(&operator, &name).await?))
}

/// Change a tenant
#[utoipa::path(patch, path = "/v1/tenants/{name}", tag = "Tenants", params(DryRunQuery, ConditionHeaders),
    request_body(content = Object, description = "A JSON merge patch (RFC 7396) for the tenant."),
    responses((status = OK, description = "Returns the tenant.", body = Tenant)))]
async fn patch_tenant(
    gateway: State<Arc<Gateway>>,
    OperatorAuth(operator): OperatorAuth,
    Path(name): Path<String>,
    EditParams(options): EditParams,
    JsonBody(patch): JsonBody<Value>,
) -> Result<Response> {
    Ok(reply::edited(gateway.tenants.patch(&operator, &name, &patch, &options).await?, &options))
}

/// Erase a tenant and everything that it has stored
#[utoipa::path(delete, path = "/v1/tenants/{name}", tag = "Tenants", params(DryRunQuery, ConditionHeaders),
    responses((status = NO_CONTENT, description = "The tenant was erased.")))]
async fn delete_tenant(
    gateway: State<Arc<Gateway>>,
    OperatorAuth(operator): OperatorAuth,
    Path(name): Path<String>,
    EditParams(options): EditParams,
) -> Result<StatusCode> {
    gateway.erasure.delete_tenant(&operator, &name, &options).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Erase an end user
///
/// The user's keys, credentials, sessions, calls and runs are deleted, and their tokens are revoked. Audit and usage
/// records are kept, but without the user's id.
#[utoipa::path(delete, path = "/v1/users/{user}", tag = "Tenants",
    responses((status = NO_CONTENT, description = "The user was erased, or nothing was stored about them.")))]
async fn delete_user(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(user): Path<String>,
) -> Result<StatusCode> {
    gateway.erasure.delete_user(&caller, &user).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Revoke a user's tokens
///
/// Every token that has been minted for the user so far is rejected from now on, as is every token that the tenant's
/// identity provider has issued to them so far. The user's streams are closed, and the work that they have started
/// stops at its next step.
#[utoipa::path(delete, path = "/v1/users/{user}/tokens", tag = "Keys",
    responses((status = NO_CONTENT, description = "The user's tokens were revoked, or the user had none.")))]
async fn delete_user_tokens(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(user): Path<String>,
) -> Result<StatusCode> {
    gateway.access.delete_user_tokens(&caller, &user).await?;
    Ok(StatusCode::NO_CONTENT)
}
