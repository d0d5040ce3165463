use std::sync::Arc;

use axum::{
    Json,
    extract::{Path, State},
    http::StatusCode,
};
use toolway_gateway::{
    Gateway,
    catalog::{NewPin, Pin},
};
use utoipa_axum::routes;

use crate::{
    body::PutBody,
    extract::TenantAuth,
    problem::Result,
    reply::{self, WithStatus},
    state::Routes,
};

pub(super) fn routes() -> Routes {
    Routes::default().routes(routes!(put_pin, get_pin, delete_pin))
}

/// Pin a server's tools
///
/// A pin records the server's current tools and instructions. From then on, Toolway withholds any tool that is added or
/// changed, and any changed instructions. To accept the changes, send this request again with a body. A request without
/// a body leaves an existing pin unchanged.
#[utoipa::path(put, path = "/v1/servers/{server}/pin", tag = "Servers", request_body = NewPin,
    responses(
        (status = OK, description = "The pin was replaced, or left unchanged if the request had no body.", body = Pin),
        (status = CREATED, description = "The pin was created.", body = Pin),
    ))]
async fn put_pin(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(server): Path<String>,
    PutBody(pin): PutBody<NewPin>,
) -> Result<WithStatus<Pin>> {
    Ok(reply::saved(gateway.catalogs.put_pin(&caller, &server, pin).await?))
}

/// Compare a server's tools with its pin
#[utoipa::path(get, path = "/v1/servers/{server}/pin", tag = "Servers",
    responses((status = OK, description = "Returns the pin, and how the server now differs from it.", body = Pin)))]
async fn get_pin(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(server): Path<String>,
) -> Result<Json<Pin>> {
    Ok(Json(gateway.catalogs.get_pin(&caller, &server).await?))
}

/// Unpin a server
#[utoipa::path(delete, path = "/v1/servers/{server}/pin", tag = "Servers",
    responses((status = NO_CONTENT, description = "The pin was deleted.")))]
async fn delete_pin(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(server): Path<String>,
) -> Result<StatusCode> {
    gateway.catalogs.delete_pin(&caller, &server).await?;
    Ok(StatusCode::NO_CONTENT)
}
