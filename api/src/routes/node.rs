//! Routes about the node itself: its health probes and its OpenAPI description.

use std::sync::Arc;

use axum::{Json, extract::State, http::header::CONTENT_TYPE, response::IntoResponse};
use serde::Serialize;
use toolway_gateway::Gateway;
use utoipa::ToSchema;
use utoipa_axum::routes;

use crate::{
    problem::Result,
    state::{AppState, Routes},
};

pub(super) fn routes() -> Routes {
    probes().routes(routes!(get_openapi))
}

pub(crate) fn probes() -> Routes {
    Routes::default().routes(routes!(get_health)).routes(routes!(get_readiness))
}

/// The response to a successful health probe.
#[derive(Serialize, ToSchema)]
struct Health {
    /// Always `ok`.
    status: &'static str,
}

/// Check that the process is alive
///
/// The node responds with 503 when one of its background loops has been stuck for three minutes, which only a restart
/// can mend. An outage of the database does not count.
#[utoipa::path(get, path = "/healthz", tag = "Node",
    responses((status = OK, description = "The process is alive.", body = Health)))]
async fn get_health(gateway: State<Arc<Gateway>>) -> Result<Json<Health>> {
    gateway.alive()?;
    Ok(Json(Health { status: "ok" }))
}

/// Check that the node is ready for requests
///
/// The node responds with 503 while it is shutting down. It also does so when, for a minute, it has been unable to
/// reach the database or one of its background loops has made no progress.
#[utoipa::path(get, path = "/readyz", tag = "Node",
    responses((status = OK, description = "The node is ready.", body = Health)))]
async fn get_readiness(gateway: State<Arc<Gateway>>) -> Result<Json<Health>> {
    gateway.ready()?;
    Ok(Json(Health { status: "ok" }))
}

/// Get this OpenAPI description
#[utoipa::path(get, path = "/openapi.json", tag = "Node",
    responses((status = OK, description = "Returns the OpenAPI 3.1 description of this API.", body = Object)))]
async fn get_openapi(state: State<AppState>) -> impl IntoResponse {
    ([(CONTENT_TYPE, "application/json")], state.description.text.as_str())
}
