use std::{collections::BTreeMap, sync::Arc};

use axum::{
    extract::{Path, State},
    http::{HeaderValue, header::CONTENT_TYPE},
    response::IntoResponse,
};
use serde::Deserialize;
use toolway_gateway::{Gateway, content::CompletionRequest};
use utoipa::IntoParams;
use utoipa_axum::routes;

use crate::{
    body::{JsonBody, PAYLOAD_LIMIT},
    extract::{Query, TenantAuth},
    openapi::Binary,
    problem::Result,
    reply::RawJsonResponse,
    state::Routes,
};

/// A download is untrusted content that is served from the gateway's origin. These headers stop a browser from
/// rendering or running it.
const DOWNLOAD_HEADERS: [(&str, &str); 3] = [
    ("content-disposition", "attachment"),
    ("x-content-type-options", "nosniff"),
    ("content-security-policy", "sandbox; default-src 'none'"),
];

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(routes!(read_resource))
        .routes(routes!(download_resource))
        .routes(routes!(get_prompt))
        .routes(routes!(complete))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct ResourceQuery {
    /// The URI of the resource to read.
    uri: String,
}

/// Read a resource
#[utoipa::path(get, path = "/v1/servers/{server}/resources/read", tag = "Resources", params(ResourceQuery),
    responses((status = OK, description = "Returns the MCP result, as the server sent it.", body = Object)))]
async fn read_resource(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(server): Path<String>,
    Query(query): Query<ResourceQuery>,
) -> Result<RawJsonResponse> {
    Ok(RawJsonResponse(gateway.content.read_resource(&caller, &server, &query.uri).await?))
}

/// Download a resource's bytes
///
/// The response has the media type that the server gave. A type that a browser could execute, such as HTML, is replaced
/// with `application/octet-stream`.
#[utoipa::path(get, path = "/v1/servers/{server}/resources/content", tag = "Resources", params(ResourceQuery),
    responses((status = OK, description = "Returns the resource's bytes.",
        content((inline(Binary) = "application/octet-stream"), (inline(Binary) = "*/*")))))]
async fn download_resource(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(server): Path<String>,
    Query(query): Query<ResourceQuery>,
) -> Result<impl IntoResponse> {
    let download = gateway.content.download_resource(&caller, &server, &query.uri).await?;
    let media_type = download.media_type.filter(|it| !is_executable(it)).and_then(|it| HeaderValue::try_from(it).ok());
    let media_type = media_type.unwrap_or(HeaderValue::from_static("application/octet-stream"));
    Ok((DOWNLOAD_HEADERS, [(CONTENT_TYPE, media_type)], download.bytes))
}

/// Whether a browser could run scripts in content of this type. A comma counts too, because it can hide a second type.
fn is_executable(media_type: &str) -> bool {
    let media_type = media_type.to_ascii_lowercase();
    ["html", "/xml", "+xml", "xsl", "script", ","].iter().any(|part| media_type.contains(part))
}

/// Get a prompt's messages
#[utoipa::path(post, path = "/v1/servers/{server}/prompts/{prompt}", tag = "Prompts",
    request_body(content = Option<BTreeMap<String, String>>, description = "The prompt's arguments."),
    responses((status = OK, description = "Returns the MCP result, as the server sent it.", body = Object)))]
async fn get_prompt(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path((server, prompt)): Path<(String, String)>,
    JsonBody(arguments): JsonBody<BTreeMap<String, String>, PAYLOAD_LIMIT>,
) -> Result<RawJsonResponse> {
    Ok(RawJsonResponse(gateway.content.get_prompt(&caller, &server, &prompt, &arguments).await?))
}

/// Complete an argument of a prompt or a resource template
#[utoipa::path(post, path = "/v1/servers/{server}/completions", tag = "Prompts", request_body = CompletionRequest,
    responses((status = OK, description = "Returns the MCP result, as the server sent it.", body = Object)))]
async fn complete(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(server): Path<String>,
    JsonBody(request): JsonBody<CompletionRequest>,
) -> Result<RawJsonResponse> {
    Ok(RawJsonResponse(gateway.content.complete(&caller, &server, &request).await?))
}
