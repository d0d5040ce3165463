use axum::{
    Json,
    extract::{Path, State},
};
use toolway_gateway::{
    Page, Paging,
    actions::{Action, ActionAnswer, ActionFilter},
};
use utoipa_axum::routes;

use super::Routes;
use crate::{
    body::{Object, PAYLOAD},
    extract::{As, Listing, Node},
    problem::Result,
};

pub(super) fn routes() -> Routes {
    Routes::default().routes(routes!(list_actions)).routes(routes!(get_action, answer_action))
}

/// List actions
#[utoipa::path(get, path = "/v1/actions", tag = "Actions", params(Paging, ActionFilter),
    responses((status = OK, description = "The actions, the newest first.", body = Page<Action>)))]
async fn list_actions(
    gateway: State<Node>,
    As(caller): As,
    Listing(paging, filter): Listing<ActionFilter>,
) -> Result<Json<Page<Action>>> {
    Ok(Json(gateway.list_actions(&caller, &filter, &paging).await?))
}

/// Get an action
#[utoipa::path(get, path = "/v1/actions/{id}", tag = "Actions",
    responses((status = OK, description = "The action.", body = Action)))]
async fn get_action(gateway: State<Node>, As(caller): As, Path(id): Path<String>) -> Result<Json<Action>> {
    Ok(Json(gateway.get_action(&caller, &id).await?))
}

/// Answer an action
///
/// An approval needs the scope `approve`. A second answer is a 409, and so is an approval whose call can no longer be
/// sent.
#[utoipa::path(post, path = "/v1/actions/{id}", tag = "Actions", request_body = ActionAnswer,
    responses((status = OK, description = "The action.", body = Action)))]
async fn answer_action(
    gateway: State<Node>,
    As(caller): As,
    Path(id): Path<String>,
    Object(answer): Object<ActionAnswer, PAYLOAD>,
) -> Result<Json<Action>> {
    Ok(Json(gateway.answer_action(&caller, &id, answer).await?))
}
