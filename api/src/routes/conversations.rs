use std::sync::Arc;

use axum::{
    Json,
    extract::{Path, State},
    http::StatusCode,
};
use toolway_gateway::{
    Gateway, Page, Paging,
    runs::{Conversation, ConversationFilter},
};
use utoipa_axum::routes;

use crate::{
    extract::{ListQuery, TenantAuth},
    problem::Result,
    state::Routes,
};

pub(super) fn routes() -> Routes {
    Routes::default().routes(routes!(list_conversations)).routes(routes!(get_conversation, delete_conversation))
}

/// List conversations
#[utoipa::path(get, path = "/v1/conversations", tag = "Runs", params(Paging, ConversationFilter),
    responses((status = OK, description = "Returns the conversations, the one with the latest run first.",
        body = Page<Conversation>)))]
async fn list_conversations(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    ListQuery(paging, filter): ListQuery<ConversationFilter>,
) -> Result<Json<Page<Conversation>>> {
    Ok(Json(gateway.runs.list_conversations(&caller, &filter, &paging).await?))
}

/// Get a conversation
#[utoipa::path(get, path = "/v1/conversations/{id}", tag = "Runs",
    responses((status = OK, description = "Returns the conversation.", body = Conversation)))]
async fn get_conversation(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(id): Path<String>,
) -> Result<Json<Conversation>> {
    Ok(Json(gateway.runs.get_conversation(&caller, &id.as_str().into()).await?))
}

/// Delete a conversation whose runs have ended
///
/// The calls of its runs stay in the call log, without their arguments and results.
#[utoipa::path(delete, path = "/v1/conversations/{id}", tag = "Runs",
    responses((status = NO_CONTENT, description = "The conversation was deleted.")))]
async fn delete_conversation(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(id): Path<String>,
) -> Result<StatusCode> {
    gateway.runs.delete_conversation(&caller, &id.as_str().into()).await?;
    Ok(StatusCode::NO_CONTENT)
}
