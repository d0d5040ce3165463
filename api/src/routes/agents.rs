//! A tenant's agents, and the operator's. A tenant's own agent hides a shared one of the same name.

use std::sync::Arc;

use axum::{
    Json,
    extract::{Path, State},
    http::StatusCode,
    response::Response,
};
use serde_json::Value;
use toolway_gateway::{Gateway, Page, Paging, settings::Agent};
use utoipa_axum::routes;

use crate::{
    body::{JsonBody, PutBody},
    extract::{ConditionHeaders, DryRunQuery, EditParams, ListQuery, SharedAuth, TenantAuth},
    problem::Result,
    reply,
    state::Routes,
};

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(routes!(list_agents))
        .routes(routes!(put_agent, get_agent, patch_agent, delete_agent))
        .routes(routes!(list_shared_agents))
        .routes(routes!(put_shared_agent, get_shared_agent, patch_shared_agent, delete_shared_agent))
}

/// List agents
#[utoipa::path(get, path = "/v1/agents", tag = "Runs", params(Paging),
    responses((status = OK, description = "Returns the agents, sorted by name.", body = Page<Agent>)))]
async fn list_agents(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    ListQuery(paging, _): ListQuery,
) -> Result<Json<Page<Agent>>> {
    Ok(Json(gateway.agents.list(&caller, &paging)?))
}

/// Create or replace an agent
#[utoipa::path(put, path = "/v1/agents/{name}", tag = "Runs", params(DryRunQuery, ConditionHeaders),
    request_body = Agent,
    responses(
        (status = OK, description = "The agent was replaced, or left unchanged if the request had no body.",
            body = Agent),
        (status = CREATED, description = "The agent was created.", body = Agent),
    ))]
async fn put_agent(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(name): Path<String>,
    EditParams(options): EditParams,
    PutBody(agent): PutBody<Agent>,
) -> Result<Response> {
    Ok(reply::replaced(gateway.agents.put(&caller, &name, agent, &options).await?, &options))
}

/// Get an agent
#[utoipa::path(get, path = "/v1/agents/{name}", tag = "Runs",
    responses((status = OK, description = "Returns the agent.", body = Agent)))]
async fn get_agent(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(name): Path<String>,
) -> Result<Response> {
    Ok(reply::with_etag(gateway.agents.get(&caller, &name)?))
}

/// Change an agent
#[utoipa::path(patch, path = "/v1/agents/{name}", tag = "Runs", params(DryRunQuery, ConditionHeaders),
    request_body(content = Object, description = "A JSON merge patch (RFC 7396) for the agent.",
        example = json!({"max_rounds": 20})),
    responses((status = OK, description = "Returns the agent.", body = Agent)))]
async fn patch_agent(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(name): Path<String>,
    EditParams(options): EditParams,
    JsonBody(patch): JsonBody<Value>,
) -> Result<Response> {
    Ok(reply::edited(gateway.agents.patch(&caller, &name, &patch, &options).await?, &options))
}

/// Delete an agent
#[utoipa::path(delete, path = "/v1/agents/{name}", tag = "Runs", params(DryRunQuery, ConditionHeaders),
    responses((status = NO_CONTENT, description = "The agent was deleted.")))]
async fn delete_agent(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(name): Path<String>,
    EditParams(options): EditParams,
) -> Result<StatusCode> {
    gateway.agents.delete(&caller, &name, &options).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// List shared agents
#[utoipa::path(get, path = "/v1/shared/agents", tag = "Shared", params(Paging),
    responses((status = OK, description = "Returns the agents, sorted by name.", body = Page<Agent>)))]
async fn list_shared_agents(
    gateway: State<Arc<Gateway>>,
    SharedAuth(caller): SharedAuth,
    ListQuery(paging, _): ListQuery,
) -> Result<Json<Page<Agent>>> {
    Ok(Json(gateway.agents.list(&caller, &paging)?))
}

/// Create or replace a shared agent
#[utoipa::path(put, path = "/v1/shared/agents/{name}", tag = "Shared", params(DryRunQuery, ConditionHeaders),
    request_body = Agent,
    responses(
        (status = OK, description = "The agent was replaced, or left unchanged if the request had no body.",
            body = Agent),
        (status = CREATED, description = "The agent was created.", body = Agent),
    ))]
async fn put_shared_agent(
    gateway: State<Arc<Gateway>>,
    SharedAuth(caller): SharedAuth,
    Path(name): Path<String>,
    EditParams(options): EditParams,
    PutBody(agent): PutBody<Agent>,
) -> Result<Response> {
    Ok(reply::replaced(gateway.agents.put(&caller, &name, agent, &options).await?, &options))
}

/// Get a shared agent
#[utoipa::path(get, path = "/v1/shared/agents/{name}", tag = "Shared",
    responses((status = OK, description = "Returns the agent.", body = Agent)))]
async fn get_shared_agent(
    gateway: State<Arc<Gateway>>,
    SharedAuth(caller): SharedAuth,
    Path(name): Path<String>,
) -> Result<Response> {
    Ok(reply::with_etag(gateway.agents.get(&caller, &name)?))
}

/// Change a shared agent
#[utoipa::path(patch, path = "/v1/shared/agents/{name}", tag = "Shared", params(DryRunQuery, ConditionHeaders),
    request_body(content = Object, description = "A JSON merge patch (RFC 7396) for the agent.",
        example = json!({"max_rounds": 20})),
    responses((status = OK, description = "Returns the agent.", body = Agent)))]
async fn patch_shared_agent(
    gateway: State<Arc<Gateway>>,
    SharedAuth(caller): SharedAuth,
    Path(name): Path<String>,
    EditParams(options): EditParams,
    JsonBody(patch): JsonBody<Value>,
) -> Result<Response> {
    Ok(reply::edited(gateway.agents.patch(&caller, &name, &patch, &options).await?, &options))
}

/// Delete a shared agent
#[utoipa::path(delete, path = "/v1/shared/agents/{name}", tag = "Shared", params(DryRunQuery, ConditionHeaders),
    responses((status = NO_CONTENT, description = "The agent was deleted.")))]
async fn delete_shared_agent(
    gateway: State<Arc<Gateway>>,
    SharedAuth(caller): SharedAuth,
    Path(name): Path<String>,
    EditParams(options): EditParams,
) -> Result<StatusCode> {
    gateway.agents.delete(&caller, &name, &options).await?;
    Ok(StatusCode::NO_CONTENT)
}
