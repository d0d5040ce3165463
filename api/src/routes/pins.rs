use axum::{
    Json,
    extract::{Path, State},
    http::StatusCode,
};
use toolway_gateway::catalog::{NewPin, Pin};
use utoipa_axum::routes;

use super::Routes;
use crate::{
    body::Replacement,
    extract::{As, Node},
    problem::Result,
    reply::{self, WithStatus},
};

pub(super) fn routes() -> Routes {
    Routes::default().routes(routes!(put_pin, get_pin, delete_pin))
}

/// Pin a server's tools
///
/// From now on a tool that is added or changed is withheld, as are changed instructions, until a PUT with a body accepts
/// the change. One without a body leaves an existing pin as it is.
#[utoipa::path(put, path = "/v1/servers/{server}/pin", tag = "Servers", request_body = NewPin,
    responses(
        (status = OK, description = "Replaced.", body = Pin),
        (status = CREATED, description = "Created.", body = Pin),
    ))]
async fn put_pin(
    gateway: State<Node>,
    As(caller): As,
    Path(server): Path<String>,
    Replacement(pin): Replacement<NewPin>,
) -> Result<WithStatus<Pin>> {
    Ok(reply::saved(gateway.put_pin(&caller, &server, pin).await?))
}

/// Compare a server's tools with its pin
#[utoipa::path(get, path = "/v1/servers/{server}/pin", tag = "Servers",
    responses((status = OK, description = "The difference.", body = Pin)))]
async fn get_pin(gateway: State<Node>, As(caller): As, Path(server): Path<String>) -> Result<Json<Pin>> {
    Ok(Json(gateway.get_pin(&caller, &server).await?))
}

/// Unpin a server
#[utoipa::path(delete, path = "/v1/servers/{server}/pin", tag = "Servers",
    responses((status = NO_CONTENT, description = "Deleted.")))]
async fn delete_pin(gateway: State<Node>, As(caller): As, Path(server): Path<String>) -> Result<StatusCode> {
    gateway.delete_pin(&caller, &server).await?;
    Ok(StatusCode::NO_CONTENT)
}
