use std::sync::Arc;

use axum::{
    Json,
    extract::{Path, State},
};
use toolway_gateway::{
    Gateway, Page, Paging,
    actions::{Action, ActionFilter},
    inbox::ActionAnswer,
};
use utoipa_axum::routes;

use crate::{
    body::{JsonBody, PAYLOAD_LIMIT},
    extract::{ListQuery, TenantAuth},
    problem::Result,
    state::Routes,
};

pub(super) fn routes() -> Routes {
    Routes::default().routes(routes!(list_actions)).routes(routes!(get_action, answer_action))
}

/// List actions
#[utoipa::path(get, path = "/v1/actions", tag = "Actions", params(Paging, ActionFilter),
    responses((status = OK, description = "Returns the actions, newest first.", body = Page<Action>)))]
async fn list_actions(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    ListQuery(paging, filter): ListQuery<ActionFilter>,
) -> Result<Json<Page<Action>>> {
    Ok(Json(gateway.inbox.list(&caller, &filter, &paging).await?))
}

/// Get an action
#[utoipa::path(get, path = "/v1/actions/{id}", tag = "Actions",
    responses((status = OK, description = "Returns the action.", body = Action)))]
async fn get_action(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(id): Path<String>,
) -> Result<Json<Action>> {
    Ok(Json(gateway.inbox.get(&caller, &id.as_str().into()).await?))
}

/// Answer an action
///
/// Answering an approval requires the scope `approve`, and giving a function's result the scope `run`. The request
/// fails with 409 if the action has already been answered, or if it is an approval whose call can no longer be sent.
#[utoipa::path(post, path = "/v1/actions/{id}", tag = "Actions", request_body = ActionAnswer,
    responses((status = OK, description = "Returns the action.", body = Action)))]
async fn answer_action(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(id): Path<String>,
    JsonBody(answer): JsonBody<ActionAnswer, PAYLOAD_LIMIT>,
) -> Result<Json<Action>> {
    Ok(Json(gateway.inbox.answer(&caller, &id.as_str().into(), answer).await?))
}
