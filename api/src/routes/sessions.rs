use axum::{Json, extract::State, http::StatusCode};
use toolway_gateway::{
    Page, Paging,
    sessions::{Session, SessionFilter},
};
use utoipa_axum::routes;

use super::Routes;
use crate::{
    extract::{As, Listing, Node, Query},
    problem::Result,
};

pub(super) fn routes() -> Routes {
    Routes::default().routes(routes!(list_sessions, delete_sessions))
}

/// List live sessions
#[utoipa::path(get, path = "/v1/sessions", tag = "Servers", params(Paging, SessionFilter),
    responses((status = OK, description = "The sessions, the oldest first.", body = Page<Session>)))]
async fn list_sessions(
    gateway: State<Node>,
    As(caller): As,
    Listing(paging, filter): Listing<SessionFilter>,
) -> Result<Json<Page<Session>>> {
    Ok(Json(gateway.list_sessions(&caller, &filter, &paging).await?))
}

/// Disconnect one server or all
///
/// Calls in flight end as `outcome_unknown`. The next request connects again.
#[utoipa::path(delete, path = "/v1/sessions", tag = "Servers", params(SessionFilter),
    responses((status = NO_CONTENT, description = "Disconnected.")))]
async fn delete_sessions(
    gateway: State<Node>,
    As(caller): As,
    Query(filter): Query<SessionFilter>,
) -> Result<StatusCode> {
    gateway.disconnect(&caller, &filter).await?;
    Ok(StatusCode::NO_CONTENT)
}
