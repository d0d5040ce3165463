use axum::{
    Json,
    extract::{Path, State},
};
use serde::Deserialize;
use toolway_gateway::{
    Paging,
    catalog::{Catalog, Prompt, Resource, Tool},
};
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::Routes;
use crate::{
    extract::{As, Listing, Node},
    problem::Result,
};

type Listed<T> = Result<Json<Catalog<T>>>;

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(routes!(list_tools))
        .routes(routes!(list_server_tools))
        .routes(routes!(get_tool))
        .routes(routes!(list_resources))
        .routes(routes!(list_server_resources))
        .routes(routes!(list_resource_templates))
        .routes(routes!(list_server_resource_templates))
        .routes(routes!(list_prompts))
        .routes(routes!(list_server_prompts))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Search {
    /// Words to look for. Only tools that match are listed, the best first.
    q: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Source {
    /// Only those of this server. If it fails, so does the request.
    server: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct ToolFilter {
    /// Only those of this server. If it fails, so does the request.
    server: Option<String>,
    /// Words to look for. Only tools that match are listed, the best first.
    q: Option<String>,
}

/// List the tools of all servers
#[utoipa::path(get, path = "/v1/tools", tag = "Tools", params(Paging, ToolFilter),
    responses((status = OK, description = "The tools, and the servers that failed.", body = Catalog<Tool>)))]
async fn list_tools(
    gateway: State<Node>,
    As(caller): As,
    Listing(paging, filter): Listing<ToolFilter>,
) -> Listed<Tool> {
    Ok(Json(gateway.list_tools(&caller, filter.server.as_deref(), filter.q.as_deref(), &paging).await?))
}

/// List a server's tools
#[utoipa::path(get, path = "/v1/servers/{server}/tools", tag = "Tools", params(Paging, Search),
    responses((status = OK, description = "The tools.", body = Catalog<Tool>)))]
async fn list_server_tools(
    gateway: State<Node>,
    As(caller): As,
    Path(server): Path<String>,
    Listing(paging, search): Listing<Search>,
) -> Listed<Tool> {
    Ok(Json(gateway.list_tools(&caller, Some(&server), search.q.as_deref(), &paging).await?))
}

/// Get a tool
#[utoipa::path(get, path = "/v1/servers/{server}/tools/{tool}", tag = "Tools",
    responses((status = OK, description = "The tool.", body = Tool)))]
async fn get_tool(
    gateway: State<Node>,
    As(caller): As,
    Path((server, tool)): Path<(String, String)>,
) -> Result<Json<Tool>> {
    Ok(Json(gateway.get_tool(&caller, &server, &tool).await?))
}

/// List the resources of all servers
#[utoipa::path(get, path = "/v1/resources", tag = "Resources", params(Paging, Source),
    responses((status = OK, description = "The resources, and the servers that failed.", body = Catalog<Resource>)))]
async fn list_resources(
    gateway: State<Node>,
    As(caller): As,
    Listing(paging, source): Listing<Source>,
) -> Listed<Resource> {
    Ok(Json(gateway.list_resources(&caller, source.server.as_deref(), &paging).await?))
}

/// List a server's resources
#[utoipa::path(get, path = "/v1/servers/{server}/resources", tag = "Resources", params(Paging),
    responses((status = OK, description = "The resources.", body = Catalog<Resource>)))]
async fn list_server_resources(
    gateway: State<Node>,
    As(caller): As,
    Path(server): Path<String>,
    Listing(paging, _): Listing,
) -> Listed<Resource> {
    Ok(Json(gateway.list_resources(&caller, Some(&server), &paging).await?))
}

/// List the resource templates of all servers
#[utoipa::path(get, path = "/v1/resource-templates", tag = "Resources", params(Paging, Source),
    responses((status = OK, description = "The templates, and the servers that failed.", body = Catalog<Resource>)))]
async fn list_resource_templates(
    gateway: State<Node>,
    As(caller): As,
    Listing(paging, source): Listing<Source>,
) -> Listed<Resource> {
    Ok(Json(gateway.list_resource_templates(&caller, source.server.as_deref(), &paging).await?))
}

/// List a server's resource templates
#[utoipa::path(get, path = "/v1/servers/{server}/resource-templates", tag = "Resources", params(Paging),
    responses((status = OK, description = "The templates.", body = Catalog<Resource>)))]
async fn list_server_resource_templates(
    gateway: State<Node>,
    As(caller): As,
    Path(server): Path<String>,
    Listing(paging, _): Listing,
) -> Listed<Resource> {
    Ok(Json(gateway.list_resource_templates(&caller, Some(&server), &paging).await?))
}

/// List the prompts of all servers
#[utoipa::path(get, path = "/v1/prompts", tag = "Prompts", params(Paging, Source),
    responses((status = OK, description = "The prompts, and the servers that failed.", body = Catalog<Prompt>)))]
async fn list_prompts(
    gateway: State<Node>,
    As(caller): As,
    Listing(paging, source): Listing<Source>,
) -> Listed<Prompt> {
    Ok(Json(gateway.list_prompts(&caller, source.server.as_deref(), &paging).await?))
}

/// List a server's prompts
#[utoipa::path(get, path = "/v1/servers/{server}/prompts", tag = "Prompts", params(Paging),
    responses((status = OK, description = "The prompts.", body = Catalog<Prompt>)))]
async fn list_server_prompts(
    gateway: State<Node>,
    As(caller): As,
    Path(server): Path<String>,
    Listing(paging, _): Listing,
) -> Listed<Prompt> {
    Ok(Json(gateway.list_prompts(&caller, Some(&server), &paging).await?))
}
