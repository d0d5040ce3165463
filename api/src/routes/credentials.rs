use axum::{
    Json,
    extract::{Path, State},
    http::StatusCode,
};
use toolway_gateway::{
    Page, Paging,
    credentials::{
        Authorization, AuthorizationCode, AuthorizationRequest, Credential, CredentialFilter, NewCredential,
    },
};
use utoipa_axum::routes;

use super::Routes;
use crate::{
    body::{Object, Replacement},
    extract::{As, Listing, Node},
    problem::Result,
    reply::{self, WithStatus},
};

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(routes!(list_credentials))
        .routes(routes!(put_credential, get_credential, delete_credential))
        .routes(routes!(authorize))
        .routes(routes!(complete_authorization))
}

/// List credentials
///
/// A user sees their own. Without a user, a caller with `manage` sees all of the tenant's.
#[utoipa::path(get, path = "/v1/credentials", tag = "Credentials", params(Paging, CredentialFilter),
    responses((status = OK, description = "The credentials, the newest first.", body = Page<Credential>)))]
async fn list_credentials(
    gateway: State<Node>,
    As(caller): As,
    Listing(paging, filter): Listing<CredentialFilter>,
) -> Result<Json<Page<Credential>>> {
    Ok(Json(gateway.list_credentials(&caller, &filter, &paging).await?))
}

/// Store a credential
///
/// It is the acting user's, or without a user the tenant's.
#[utoipa::path(put, path = "/v1/servers/{server}/credential", tag = "Credentials", request_body = NewCredential,
    responses(
        (status = OK, description = "Replaced.", body = Credential),
        (status = CREATED, description = "Created.", body = Credential),
    ))]
async fn put_credential(
    gateway: State<Node>,
    As(caller): As,
    Path(server): Path<String>,
    Replacement(credential): Replacement<NewCredential>,
) -> Result<WithStatus<Credential>> {
    Ok(reply::saved(gateway.put_credential(&caller, &server, credential).await?))
}

/// Get the state of a credential
#[utoipa::path(get, path = "/v1/servers/{server}/credential", tag = "Credentials",
    responses((status = OK, description = "The credential, without its secret.", body = Credential)))]
async fn get_credential(gateway: State<Node>, As(caller): As, Path(server): Path<String>) -> Result<Json<Credential>> {
    Ok(Json(gateway.get_credential(&caller, &server).await?))
}

/// Delete a credential
///
/// OAuth tokens are revoked at their issuer, if it offers that.
#[utoipa::path(delete, path = "/v1/servers/{server}/credential", tag = "Credentials",
    responses((status = NO_CONTENT, description = "Deleted.")))]
async fn delete_credential(gateway: State<Node>, As(caller): As, Path(server): Path<String>) -> Result<StatusCode> {
    gateway.delete_credential(&caller, &server).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Begin an OAuth login
#[utoipa::path(post, path = "/v1/servers/{server}/authorize", tag = "Credentials", request_body = AuthorizationRequest,
    responses((status = OK, description = "Where to send the browser.", body = Authorization)))]
async fn authorize(
    gateway: State<Node>,
    As(caller): As,
    Path(server): Path<String>,
    Object(request): Object<AuthorizationRequest>,
) -> Result<Json<Authorization>> {
    Ok(Json(gateway.authorize(&caller, &server, request).await?))
}

/// Complete an OAuth login
///
/// Only the tenant and user that began the login can. Act as the user who is signed in to your application in the browser
/// that brought the code.
#[utoipa::path(post, path = "/v1/servers/{server}/authorize/complete", tag = "Credentials", request_body = AuthorizationCode,
    responses((status = OK, description = "The credential.", body = Credential)))]
async fn complete_authorization(
    gateway: State<Node>,
    As(caller): As,
    Path(server): Path<String>,
    Object(code): Object<AuthorizationCode>,
) -> Result<Json<Credential>> {
    Ok(Json(gateway.complete_authorization(&caller, &server, code).await?))
}
