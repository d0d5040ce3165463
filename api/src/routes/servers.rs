use std::sync::Arc;

use axum::{
    Json,
    extract::{Path, State},
    http::StatusCode,
    response::Response,
};
use serde_json::{Map, Value};
use toolway_gateway::{
    Error, Gateway, Page, Paging,
    catalog::Check,
    servers::{Import, ImportOptions, ServerFilter},
    settings::{Server, Template},
};
use toolway_mcp::RawJson;
use utoipa_axum::routes;

use crate::{
    body::{PAYLOAD_LIMIT, RawBody, ServerBody},
    extract::{ConditionHeaders, DryRunQuery, EditParams, ListQuery, Query, TenantAuth},
    openapi::Binary,
    problem::Result,
    reply,
    state::Routes,
};

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(routes!(list_servers))
        .routes(routes!(put_server, get_server, patch_server, delete_server))
        .routes(routes!(get_server_description))
        .routes(routes!(check_server))
        .routes(routes!(import_servers))
        .routes(routes!(list_templates))
}

/// List servers
#[utoipa::path(get, path = "/v1/servers", tag = "Servers", params(Paging, ServerFilter),
    responses((status = OK, description = "Returns the servers, sorted by name.", body = Page<Server>)))]
async fn list_servers(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    ListQuery(paging, filter): ListQuery<ServerFilter>,
) -> Result<Json<Page<Server>>> {
    Ok(Json(gateway.servers.list(&caller, &filter, &paging).await?))
}

/// Create or replace a server
///
/// The server does not have to be reachable when you store its settings.
#[utoipa::path(put, path = "/v1/servers/{server}", tag = "Servers", params(DryRunQuery, ConditionHeaders),
    request_body = Server,
    responses(
        (status = OK, description = "The server was replaced, or left unchanged if the request had no body.",
            body = Server),
        (status = CREATED, description = "The server was created.", body = Server),
    ))]
async fn put_server(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(server): Path<String>,
    EditParams(options): EditParams,
    body: ServerBody<Server>,
) -> Result<Response> {
    Ok(reply::replaced(gateway.servers.put(&caller, &server, body.into_server(), &options).await?, &options))
}

/// Get a server
#[utoipa::path(get, path = "/v1/servers/{server}", tag = "Servers",
    responses((status = OK, description = "Returns the server, without its secrets.", body = Server)))]
async fn get_server(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(server): Path<String>,
) -> Result<Response> {
    Ok(reply::with_etag(gateway.servers.get(&caller, &server).await?))
}

/// Change a server
#[utoipa::path(patch, path = "/v1/servers/{server}", tag = "Servers", params(DryRunQuery, ConditionHeaders),
    request_body(content = Object, description = "A JSON merge patch (RFC 7396) for the server."),
    responses((status = OK, description = "Returns the server.", body = Server)))]
async fn patch_server(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(server): Path<String>,
    EditParams(options): EditParams,
    ServerBody { settings, openapi }: ServerBody<Map<String, Value>>,
) -> Result<Response> {
    let patch = settings.unwrap_or_default().into();
    Ok(reply::edited(gateway.servers.patch(&caller, &server, patch, openapi, &options).await?, &options))
}

/// Delete a server
#[utoipa::path(delete, path = "/v1/servers/{server}", tag = "Servers", params(DryRunQuery, ConditionHeaders),
    responses((status = NO_CONTENT, description = "The server was deleted.")))]
async fn delete_server(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(server): Path<String>,
    EditParams(options): EditParams,
) -> Result<StatusCode> {
    gateway.servers.delete(&caller, &server, &options).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Get the inline description of an OpenAPI service
#[utoipa::path(get, path = "/v1/servers/{server}/description", tag = "Servers",
    responses((status = OK, description = "Returns the description that was saved as `openapi`, in JSON.",
        body = Object)))]
async fn get_server_description(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(server): Path<String>,
) -> Result<Json<RawJson>> {
    Ok(Json(gateway.servers.description(&caller, &server).await?))
}

/// Try to connect to a server
#[utoipa::path(post, path = "/v1/servers/{server}/check", tag = "Servers",
    responses((status = OK, description = "Returns the report. The status is 200 even if the connection failed.",
        body = Check)))]
async fn check_server(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(server): Path<String>,
) -> Result<Json<Check>> {
    Ok(Json(gateway.catalogs.check_server(&caller, &server).await?))
}

/// Import the servers of an MCP client's config file
#[utoipa::path(post, path = "/v1/import", tag = "Servers", params(ImportOptions),
    request_body(content = inline(Binary), content_type = "application/octet-stream",
        description = "Send the config file unchanged. It may be JSON, JSON with comments, or TOML."),
    responses((status = OK, description = "Returns the outcome for each server in the file.", body = Import)))]
async fn import_servers(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Query(options): Query<ImportOptions>,
    RawBody(file): RawBody<PAYLOAD_LIMIT>,
) -> Result<Json<Import>> {
    let file =
        std::str::from_utf8(&file).map_err(|error| Error::invalid(format!("save the file as UTF-8: {error}")))?;
    Ok(Json(gateway.servers.import(&caller, file, &options).await?))
}

/// List the operator's templates
#[utoipa::path(get, path = "/v1/templates", tag = "Servers", params(Paging),
    responses((status = OK, description = "Returns the templates that this tenant may use.", body = Page<Template>)))]
async fn list_templates(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    ListQuery(paging, _): ListQuery,
) -> Result<Json<Page<Template>>> {
    Ok(Json(gateway.servers.list_templates(&caller, &paging)?))
}
