use std::sync::Arc;

use axum::{
    Json,
    extract::{Path, State},
};
use serde::Deserialize;
use toolway_gateway::{
    Gateway, Paging,
    catalog::{Catalog, Prompt, Resource, Tool},
};
use utoipa::IntoParams;
use utoipa_axum::routes;

use crate::{
    extract::{ListQuery, TenantAuth},
    problem::Result,
    state::Routes,
};

type CatalogResponse<T> = Result<Json<Catalog<T>>>;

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
struct SearchQuery {
    /// Only tools that match these search words are listed, with the best match first.
    q: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct ServerQuery {
    /// Only this server is asked for its list. If the server fails, the request fails too.
    server: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct ToolFilter {
    /// Only this server is asked for its list. If the server fails, the request fails too.
    server: Option<String>,
    /// Only tools that match these search words are listed, with the best match first.
    q: Option<String>,
}

/// List the tools of all servers
#[utoipa::path(get, path = "/v1/tools", tag = "Tools", params(Paging, ToolFilter),
    responses((status = OK, description = "Returns the tools, and the servers that failed.", body = Catalog<Tool>)))]
async fn list_tools(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    ListQuery(paging, filter): ListQuery<ToolFilter>,
) -> CatalogResponse<Tool> {
    Ok(Json(gateway.catalogs.list_tools(&caller, filter.server.as_deref(), filter.q.as_deref(), &paging).await?))
}

/// List a server's tools
#[utoipa::path(get, path = "/v1/servers/{server}/tools", tag = "Tools", params(Paging, SearchQuery),
    responses((status = OK, description = "Returns the tools.", body = Catalog<Tool>)))]
async fn list_server_tools(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(server): Path<String>,
    ListQuery(paging, search): ListQuery<SearchQuery>,
) -> CatalogResponse<Tool> {
    Ok(Json(gateway.catalogs.list_tools(&caller, Some(&server), search.q.as_deref(), &paging).await?))
}

/// Get a tool
#[utoipa::path(get, path = "/v1/servers/{server}/tools/{tool}", tag = "Tools",
    responses((status = OK, description = "Returns the tool.", body = Tool)))]
async fn get_tool(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path((server, tool)): Path<(String, String)>,
) -> Result<Json<Tool>> {
    Ok(Json(gateway.catalogs.get_tool(&caller, &server, &tool).await?))
}

/// List the resources of all servers
#[utoipa::path(get, path = "/v1/resources", tag = "Resources", params(Paging, ServerQuery),
    responses((status = OK, description = "Returns the resources, and the servers that failed.",
        body = Catalog<Resource>)))]
async fn list_resources(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    ListQuery(paging, query): ListQuery<ServerQuery>,
) -> CatalogResponse<Resource> {
    Ok(Json(gateway.catalogs.list_resources(&caller, query.server.as_deref(), &paging).await?))
}

/// List a server's resources
#[utoipa::path(get, path = "/v1/servers/{server}/resources", tag = "Resources", params(Paging),
    responses((status = OK, description = "Returns the resources.", body = Catalog<Resource>)))]
async fn list_server_resources(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(server): Path<String>,
    ListQuery(paging, _): ListQuery,
) -> CatalogResponse<Resource> {
    Ok(Json(gateway.catalogs.list_resources(&caller, Some(&server), &paging).await?))
}

/// List the resource templates of all servers
#[utoipa::path(get, path = "/v1/resource-templates", tag = "Resources", params(Paging, ServerQuery),
    responses((status = OK, description = "Returns the templates, and the servers that failed.",
        body = Catalog<Resource>)))]
async fn list_resource_templates(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    ListQuery(paging, query): ListQuery<ServerQuery>,
) -> CatalogResponse<Resource> {
    Ok(Json(gateway.catalogs.list_resource_templates(&caller, query.server.as_deref(), &paging).await?))
}

/// List a server's resource templates
#[utoipa::path(get, path = "/v1/servers/{server}/resource-templates", tag = "Resources", params(Paging),
    responses((status = OK, description = "Returns the templates.", body = Catalog<Resource>)))]
async fn list_server_resource_templates(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(server): Path<String>,
    ListQuery(paging, _): ListQuery,
) -> CatalogResponse<Resource> {
    Ok(Json(gateway.catalogs.list_resource_templates(&caller, Some(&server), &paging).await?))
}

/// List the prompts of all servers
#[utoipa::path(get, path = "/v1/prompts", tag = "Prompts", params(Paging, ServerQuery),
    responses((status = OK, description = "Returns the prompts, and the servers that failed.",
        body = Catalog<Prompt>)))]
async fn list_prompts(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    ListQuery(paging, query): ListQuery<ServerQuery>,
) -> CatalogResponse<Prompt> {
    Ok(Json(gateway.catalogs.list_prompts(&caller, query.server.as_deref(), &paging).await?))
}

/// List a server's prompts
#[utoipa::path(get, path = "/v1/servers/{server}/prompts", tag = "Prompts", params(Paging),
    responses((status = OK, description = "Returns the prompts.", body = Catalog<Prompt>)))]
async fn list_server_prompts(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(server): Path<String>,
    ListQuery(paging, _): ListQuery,
) -> CatalogResponse<Prompt> {
    Ok(Json(gateway.catalogs.list_prompts(&caller, Some(&server), &paging).await?))
}
