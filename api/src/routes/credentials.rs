use std::sync::Arc;

use axum::{
    Json,
    extract::{Path, State},
    http::StatusCode,
};
use toolway_gateway::{
    Gateway, Page, Paging,
    credentials::{
        Authorization, AuthorizationCode, AuthorizationRequest, Credential, CredentialFilter, NewCredential,
    },
};
use utoipa_axum::routes;

use crate::{
    body::{JsonBody, PutBody},
    extract::{ListQuery, TenantAuth},
    problem::Result,
    reply::{self, WithStatus},
    state::Routes,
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
/// An end user sees only their own credentials. A caller that has the scope `manage` and acts as no user sees all
/// credentials of the tenant.
#[utoipa::path(get, path = "/v1/credentials", tag = "Credentials", params(Paging, CredentialFilter),
    responses((status = OK, description = "Returns the credentials, newest first.", body = Page<Credential>)))]
async fn list_credentials(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    ListQuery(paging, filter): ListQuery<CredentialFilter>,
) -> Result<Json<Page<Credential>>> {
    Ok(Json(gateway.credentials.list(&caller, &filter, &paging).await?))
}

/// Store a credential
///
/// The credential belongs to the end user that the request acts as. If the request acts as no user, it belongs to the
/// tenant.
#[utoipa::path(put, path = "/v1/servers/{server}/credential", tag = "Credentials", request_body = NewCredential,
    responses(
        (status = OK, description = "The credential was replaced, or left unchanged if the request had no body.",
            body = Credential),
        (status = CREATED, description = "The credential was created.", body = Credential),
    ))]
async fn put_credential(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(server): Path<String>,
    PutBody(credential): PutBody<NewCredential>,
) -> Result<WithStatus<Credential>> {
    Ok(reply::saved(gateway.credentials.put(&caller, &server, credential).await?))
}

/// Get the state of a credential
#[utoipa::path(get, path = "/v1/servers/{server}/credential", tag = "Credentials",
    responses((status = OK, description = "Returns the credential, without its secret.", body = Credential)))]
async fn get_credential(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(server): Path<String>,
) -> Result<Json<Credential>> {
    Ok(Json(gateway.credentials.get(&caller, &server).await?))
}

/// Delete a credential
///
/// OAuth tokens are also revoked at their issuer, if the issuer supports revocation.
#[utoipa::path(delete, path = "/v1/servers/{server}/credential", tag = "Credentials",
    responses((status = NO_CONTENT, description = "The credential was deleted.")))]
async fn delete_credential(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(server): Path<String>,
) -> Result<StatusCode> {
    gateway.credentials.delete(&caller, &server).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Begin an OAuth login
#[utoipa::path(post, path = "/v1/servers/{server}/authorize", tag = "Credentials", request_body = AuthorizationRequest,
    responses((status = OK, description = "Returns the URL to send the user's browser to.", body = Authorization)))]
async fn authorize(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(server): Path<String>,
    JsonBody(request): JsonBody<AuthorizationRequest>,
) -> Result<Json<Authorization>> {
    Ok(Json(gateway.credentials.authorize(&caller, &server, request).await?))
}

/// Complete an OAuth login
///
/// Only the tenant and user that began the login can complete it. Send this request as the user who is signed in to
/// your application in the browser that delivered the code.
#[utoipa::path(post, path = "/v1/servers/{server}/authorize/complete", tag = "Credentials",
    request_body = AuthorizationCode,
    responses((status = OK, description = "Returns the credential.", body = Credential)))]
async fn complete_authorization(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(server): Path<String>,
    JsonBody(code): JsonBody<AuthorizationCode>,
) -> Result<Json<Credential>> {
    Ok(Json(gateway.credentials.complete_authorization(&caller, &server, code).await?))
}
