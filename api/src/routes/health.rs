use axum::{Json, extract::State, http::header::CONTENT_TYPE, response::IntoResponse};
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::Routes;
use crate::{extract::Node, openapi, problem::Result};

pub(super) fn routes() -> Routes {
    probes().routes(routes!(get_openapi))
}

pub(crate) fn probes() -> Routes {
    Routes::default().routes(routes!(get_health)).routes(routes!(get_readiness))
}

/// A node's answer to a probe.
#[derive(Serialize, ToSchema)]
struct Health {
    /// Always `ok`.
    status: &'static str,
}

/// Tell that the process is alive
#[utoipa::path(get, path = "/healthz", tag = "Node", responses((status = OK, description = "It is.", body = Health)))]
async fn get_health() -> Json<Health> {
    Json(Health { status: "ok" })
}

/// Tell whether the node should be sent requests
///
/// It answers 503 while it is stopping, and once it has not reached the database for a minute.
#[utoipa::path(get, path = "/readyz", tag = "Node",
    responses((status = OK, description = "It should.", body = Health)))]
async fn get_readiness(gateway: State<Node>) -> Result<Json<Health>> {
    gateway.ready()?;
    Ok(Json(Health { status: "ok" }))
}

/// Get this description
#[utoipa::path(get, path = "/openapi.json", tag = "Node", responses((status = OK, description = "It.", body = Object)))]
async fn get_openapi() -> impl IntoResponse {
    ([(CONTENT_TYPE, "application/json")], openapi::description())
}
