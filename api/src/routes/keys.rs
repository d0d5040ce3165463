use axum::{
    Json,
    extract::{Path, State},
    http::StatusCode,
};
use serde::Deserialize;
use toolway_gateway::{
    Page, Paging,
    access::{Key, Me, MintedToken, NewKey, NewToken, Rotation},
};
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::Routes;
use crate::{
    body::Object,
    extract::{As, AsOverseer, Listing, Node},
    problem::Result,
    reply::WithStatus,
};

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(routes!(create_key, list_keys))
        .routes(routes!(delete_key))
        .routes(routes!(rotate_key))
        .routes(routes!(create_token))
        .routes(routes!(get_me))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct KeyFilter {
    /// Only those that are bound to this end user.
    user: Option<String>,
}

/// Create a key
#[utoipa::path(post, path = "/v1/keys", tag = "Keys", request_body = NewKey,
    responses((status = CREATED, description = "The key, with its secret.", body = Key)))]
async fn create_key(gateway: State<Node>, As(caller): As, Object(key): Object<NewKey>) -> Result<WithStatus<Key>> {
    Ok((StatusCode::CREATED, Json(gateway.create_key(&caller, key).await?)))
}

/// List keys
#[utoipa::path(get, path = "/v1/keys", tag = "Keys", params(Paging, KeyFilter),
    responses((status = OK, description = "The keys, the newest first.", body = Page<Key>)))]
async fn list_keys(
    gateway: State<Node>,
    As(caller): As,
    Listing(paging, filter): Listing<KeyFilter>,
) -> Result<Json<Page<Key>>> {
    Ok(Json(gateway.list_keys(&caller, filter.user.as_deref(), &paging).await?))
}

/// Delete a key
#[utoipa::path(delete, path = "/v1/keys/{id}", tag = "Keys",
    responses((status = NO_CONTENT, description = "Deleted.")))]
async fn delete_key(gateway: State<Node>, As(caller): As, Path(id): Path<String>) -> Result<StatusCode> {
    gateway.delete_key(&caller, &id).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Give a key a new secret
///
/// It stays the same key, so its waiting approvals and its runs go on. The caller cannot rotate a key that may do more
/// than the caller itself.
#[utoipa::path(post, path = "/v1/keys/{id}/rotate", tag = "Keys", request_body = Rotation,
    responses((status = OK, description = "The key, with its new secret.", body = Key)))]
async fn rotate_key(
    gateway: State<Node>,
    As(caller): As,
    Path(id): Path<String>,
    Object(rotation): Object<Rotation>,
) -> Result<Json<Key>> {
    Ok(Json(gateway.rotate_key(&caller, &id, rotation).await?))
}

/// Mint a short-lived token
///
/// It is for a browser or another place that must not have a key. It dies with the key that has made it.
#[utoipa::path(post, path = "/v1/tokens", tag = "Keys", request_body = NewToken,
    responses((status = CREATED, description = "The token.", body = MintedToken)))]
async fn create_token(
    gateway: State<Node>,
    As(caller): As,
    Object(token): Object<NewToken>,
) -> Result<WithStatus<MintedToken>> {
    Ok((StatusCode::CREATED, Json(gateway.create_token(&caller, token).await?)))
}

/// Tell whom this key or token stands for
#[utoipa::path(get, path = "/v1/me", tag = "Keys",
    responses((status = OK, description = "Its tenant, end user and scopes.", body = Me)))]
async fn get_me(AsOverseer(asker): AsOverseer) -> Json<Me> {
    Json(asker.me())
}
