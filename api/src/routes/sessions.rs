use std::sync::Arc;

use axum::{Json, extract::State, http::StatusCode};
use toolway_gateway::{
    Gateway, Page, Paging,
    sessions::{Session, SessionFilter},
};
use utoipa_axum::routes;

use crate::{
    extract::{ListQuery, Query, TenantAuth},
    problem::Result,
    state::Routes,
};

pub(super) fn routes() -> Routes {
    Routes::default().routes(routes!(list_sessions, delete_sessions))
}

/// List live sessions
#[utoipa::path(get, path = "/v1/sessions", tag = "Servers", params(Paging, SessionFilter),
    responses((status = OK, description = "Returns the sessions, oldest first.", body = Page<Session>)))]
async fn list_sessions(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    ListQuery(paging, filter): ListQuery<SessionFilter>,
) -> Result<Json<Page<Session>>> {
    Ok(Json(gateway.sessions.list(&caller, &filter, &paging).await?))
}

/// Disconnect one server or all servers
///
/// Calls that are in flight fail with `outcome_unknown`. The next request to a server opens a new session.
#[utoipa::path(delete, path = "/v1/sessions", tag = "Servers", params(SessionFilter),
    responses((status = NO_CONTENT, description = "The sessions were closed.")))]
async fn delete_sessions(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Query(filter): Query<SessionFilter>,
) -> Result<StatusCode> {
    gateway.sessions.disconnect(&caller, &filter).await?;
    Ok(StatusCode::NO_CONTENT)
}
