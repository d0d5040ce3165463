use axum::{
    Json,
    extract::{Path, State},
    http::StatusCode,
    response::Response,
};
use serde_json::Value;
use toolway_gateway::{
    Error, Page, Paging,
    servers::{Check, Import, ImportOptions, Server, ServerFilter, Template},
};
use utoipa_axum::routes;

use super::Routes;
use crate::{
    body::{Object, PAYLOAD, Raw, Replacement},
    extract::{As, Conditions, DryRun, Edit, Listing, Node, Query},
    openapi::Binary,
    problem::Result,
    reply,
};

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(routes!(list_servers))
        .routes(routes!(put_server, get_server, patch_server, delete_server))
        .routes(routes!(check_server))
        .routes(routes!(import_servers))
        .routes(routes!(list_templates))
}

/// List servers
#[utoipa::path(get, path = "/v1/servers", tag = "Servers", params(Paging, ServerFilter),
    responses((status = OK, description = "The servers, by name.", body = Page<Server>)))]
async fn list_servers(
    gateway: State<Node>,
    As(caller): As,
    Listing(paging, filter): Listing<ServerFilter>,
) -> Result<Json<Page<Server>>> {
    Ok(Json(gateway.list_servers(&caller, &filter, &paging)?))
}

/// Create or replace a server
///
/// The server need not be up.
#[utoipa::path(put, path = "/v1/servers/{server}", tag = "Servers", params(DryRun, Conditions),
    request_body = Server,
    responses(
        (status = OK, description = "Replaced, or left as it was by a request without a body.", body = Server),
        (status = CREATED, description = "Created.", body = Server),
    ))]
async fn put_server(
    gateway: State<Node>,
    As(caller): As,
    Path(server): Path<String>,
    Edit(options): Edit,
    Replacement(settings): Replacement<Server>,
) -> Result<Response> {
    Ok(reply::replaced(gateway.put_server(&caller, &server, settings, &options).await?, &options))
}

/// Get a server
#[utoipa::path(get, path = "/v1/servers/{server}", tag = "Servers",
    responses((status = OK, description = "The server, without its secrets.", body = Server)))]
async fn get_server(gateway: State<Node>, As(caller): As, Path(server): Path<String>) -> Result<Response> {
    Ok(reply::tagged(gateway.get_server(&caller, &server)?))
}

/// Change a server
#[utoipa::path(patch, path = "/v1/servers/{server}", tag = "Servers", params(DryRun, Conditions),
    request_body(content = Object, description = "An RFC 7396 merge patch of the server."),
    responses((status = OK, description = "The server.", body = Server)))]
async fn patch_server(
    gateway: State<Node>,
    As(caller): As,
    Path(server): Path<String>,
    Edit(options): Edit,
    Object(patch): Object<Value>,
) -> Result<Response> {
    Ok(reply::edited(gateway.patch_server(&caller, &server, &patch, &options).await?, &options))
}

/// Delete a server
#[utoipa::path(delete, path = "/v1/servers/{server}", tag = "Servers", params(DryRun, Conditions),
    responses((status = NO_CONTENT, description = "Deleted.")))]
async fn delete_server(
    gateway: State<Node>,
    As(caller): As,
    Path(server): Path<String>,
    Edit(options): Edit,
) -> Result<StatusCode> {
    gateway.delete_server(&caller, &server, &options).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Try to connect to a server
#[utoipa::path(post, path = "/v1/servers/{server}/check", tag = "Servers",
    responses((status = OK, description = "The report, also where the server failed.", body = Check)))]
async fn check_server(gateway: State<Node>, As(caller): As, Path(server): Path<String>) -> Result<Json<Check>> {
    Ok(Json(gateway.check_server(&caller, &server).await?))
}

/// Import the servers of an MCP client's config file
#[utoipa::path(post, path = "/v1/import", tag = "Servers", params(ImportOptions),
    request_body(content = inline(Binary), content_type = "application/octet-stream",
        description = "The file as it is: JSON, with comments or without, or TOML."),
    responses((status = OK, description = "What became of each server.", body = Import)))]
async fn import_servers(
    gateway: State<Node>,
    As(caller): As,
    Query(options): Query<ImportOptions>,
    Raw(file): Raw<PAYLOAD>,
) -> Result<Json<Import>> {
    let file =
        std::str::from_utf8(&file).map_err(|error| Error::invalid(format!("save the file as UTF-8: {error}")))?;
    Ok(Json(gateway.import_servers(&caller, file, &options).await?))
}

/// List the operator's templates
#[utoipa::path(get, path = "/v1/templates", tag = "Servers", params(Paging),
    responses((status = OK, description = "The templates that this tenant may use.", body = Page<Template>)))]
async fn list_templates(
    gateway: State<Node>,
    As(caller): As,
    Listing(paging, _): Listing,
) -> Result<Json<Page<Template>>> {
    Ok(Json(gateway.list_templates(&caller, &paging)?))
}
