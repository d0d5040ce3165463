//! The public keys with which servers verify identity tokens. They take no bearer token.

use std::sync::Arc;

use axum::{
    Json,
    extract::{Path, State},
};
use toolway_gateway::{Gateway, credentials::PublicKeys};
use utoipa_axum::routes;

use crate::{problem::Result, state::Routes};

pub(super) fn routes() -> Routes {
    Routes::default().routes(routes!(get_tenant_signing_keys)).routes(routes!(get_shared_signing_keys))
}

/// Get the keys that sign identity tokens for a tenant's own servers
#[utoipa::path(get, path = "/t/{tenant}/.well-known/jwks.json", tag = "Credentials",
    responses((status = OK, description = "Returns a JSON Web Key Set.", body = PublicKeys)))]
async fn get_tenant_signing_keys(gateway: State<Arc<Gateway>>, Path(tenant): Path<String>) -> Result<Json<PublicKeys>> {
    Ok(Json(gateway.credentials.public_keys(Some(&tenant)).await?))
}

/// Get the keys that sign identity tokens for shared servers
#[utoipa::path(get, path = "/.well-known/jwks.json", tag = "Credentials",
    responses((status = OK, description = "Returns a JSON Web Key Set.", body = PublicKeys)))]
async fn get_shared_signing_keys(gateway: State<Arc<Gateway>>) -> Result<Json<PublicKeys>> {
    Ok(Json(gateway.credentials.public_keys(None).await?))
}
