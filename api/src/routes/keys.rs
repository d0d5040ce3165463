use std::sync::Arc;

use axum::{
    Json,
    extract::{Path, State},
    http::StatusCode,
};
use serde::Deserialize;
use serde_json::Value;
use toolway_gateway::{
    Gateway, Page, Paging,
    access::{Key, Me, MintedToken, NewKey, NewToken, Rotation},
};
use utoipa::IntoParams;
use utoipa_axum::routes;

use crate::{
    body::JsonBody,
    extract::{ListQuery, TenantAuth, TenantOrOperatorAuth},
    problem::Result,
    reply::WithStatus,
    state::Routes,
};

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(routes!(create_key, list_keys))
        .routes(routes!(patch_key, delete_key))
        .routes(routes!(rotate_key))
        .routes(routes!(create_token))
        .routes(routes!(get_me))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct KeyFilter {
    /// Only keys that are bound to this end user are listed.
    user: Option<String>,
}

/// Create a key
#[utoipa::path(post, path = "/v1/keys", tag = "Keys", request_body = NewKey,
    responses((status = CREATED, description = "Returns the key, with its secret.", body = Key)))]
async fn create_key(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    JsonBody(key): JsonBody<NewKey>,
) -> Result<WithStatus<Key>> {
    Ok((StatusCode::CREATED, Json(gateway.access.create_key(&caller, key).await?)))
}

/// List keys
#[utoipa::path(get, path = "/v1/keys", tag = "Keys", params(Paging, KeyFilter),
    responses((status = OK, description = "Returns the keys, newest first.", body = Page<Key>)))]
async fn list_keys(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    ListQuery(paging, filter): ListQuery<KeyFilter>,
) -> Result<Json<Page<Key>>> {
    Ok(Json(gateway.access.list_keys(&caller, filter.user.as_deref(), &paging).await?))
}

/// Change a key
///
/// The patch can set `name`, `scopes`, `allowed_tools`, `allowed_models`, `attributes` and `expires_at`. The key keeps
/// its secret, and the tokens that it has minted follow the change.
#[utoipa::path(patch, path = "/v1/keys/{id}", tag = "Keys",
    request_body(content = Object, description = "A JSON merge patch (RFC 7396) for the key.",
        example = json!({"allowed_tools": ["support.*"]})),
    responses((status = OK, description = "Returns the key.", body = Key)))]
async fn patch_key(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(id): Path<String>,
    JsonBody(patch): JsonBody<Value>,
) -> Result<Json<Key>> {
    Ok(Json(gateway.access.patch_key(&caller, &id.as_str().into(), &patch).await?))
}

/// Delete a key
#[utoipa::path(delete, path = "/v1/keys/{id}", tag = "Keys",
    responses((status = NO_CONTENT, description = "The key was deleted.")))]
async fn delete_key(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(id): Path<String>,
) -> Result<StatusCode> {
    gateway.access.delete_key(&caller, &id.as_str().into()).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Give a key a new secret
///
/// The key keeps its identity, so its pending approvals and its runs continue. You cannot rotate a key that has more
/// permissions than you have.
#[utoipa::path(post, path = "/v1/keys/{id}/rotate", tag = "Keys", request_body = Rotation,
    responses((status = OK, description = "Returns the key, with its new secret.", body = Key)))]
async fn rotate_key(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(id): Path<String>,
    JsonBody(rotation): JsonBody<Rotation>,
) -> Result<Json<Key>> {
    Ok(Json(gateway.access.rotate_key(&caller, &id.as_str().into(), rotation).await?))
}

/// Mint a short-lived token
///
/// Use a token in a browser, or anywhere else that must not hold a key. The token stops working when the key that
/// minted it does.
#[utoipa::path(post, path = "/v1/tokens", tag = "Keys", request_body = NewToken,
    responses((status = CREATED, description = "Returns the token.", body = MintedToken)))]
async fn create_token(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    JsonBody(token): JsonBody<NewToken>,
) -> Result<WithStatus<MintedToken>> {
    Ok((StatusCode::CREATED, Json(gateway.access.create_token(&caller, token).await?)))
}

/// Get the identity behind this key or token
#[utoipa::path(get, path = "/v1/me", tag = "Keys",
    responses((status = OK, description = "Returns the caller's tenant, end user and scopes.", body = Me)))]
async fn get_me(TenantOrOperatorAuth(viewer): TenantOrOperatorAuth) -> Json<Me> {
    Json(viewer.me())
}
