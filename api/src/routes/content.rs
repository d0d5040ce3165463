use std::collections::BTreeMap;

use axum::{
    extract::{Path, State},
    http::{HeaderValue, header::CONTENT_TYPE},
    response::IntoResponse,
};
use serde::Deserialize;
use toolway_gateway::content::CompletionRequest;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::Routes;
use crate::{
    body::{Object, PAYLOAD},
    extract::{As, Node, Query},
    openapi::Binary,
    problem::Result,
    reply::Verbatim,
};

/// The bytes are a stranger's, and are served from our origin.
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
struct Location {
    /// The resource's URI.
    uri: String,
}

/// Read a resource
#[utoipa::path(get, path = "/v1/servers/{server}/resources/read", tag = "Resources", params(Location),
    responses((status = OK, description = "The MCP result.", body = Object)))]
async fn read_resource(
    gateway: State<Node>,
    As(caller): As,
    Path(server): Path<String>,
    Query(location): Query<Location>,
) -> Result<Verbatim> {
    Ok(Verbatim(gateway.read_resource(&caller, &server, &location.uri).await?))
}

/// Download a resource's bytes
///
/// They have the server's media type, unless a browser could run that.
#[utoipa::path(get, path = "/v1/servers/{server}/resources/content", tag = "Resources", params(Location),
    responses((status = OK, description = "The bytes.",
        content((inline(Binary) = "application/octet-stream"), (inline(Binary) = "*/*")))))]
async fn download_resource(
    gateway: State<Node>,
    As(caller): As,
    Path(server): Path<String>,
    Query(location): Query<Location>,
) -> Result<impl IntoResponse> {
    let download = gateway.download_resource(&caller, &server, &location.uri).await?;
    let is_inert = |media_type: &String| {
        let media_type = media_type.to_ascii_lowercase();
        !["html", "/xml", "+xml", "xsl", "script", ","].iter().any(|active| media_type.contains(active))
    };
    let media_type = download.media_type.filter(is_inert).and_then(|it| HeaderValue::try_from(it).ok());
    let media_type = media_type.unwrap_or(HeaderValue::from_static("application/octet-stream"));
    Ok((DOWNLOAD_HEADERS, [(CONTENT_TYPE, media_type)], download.bytes))
}

/// Get a prompt's messages
#[utoipa::path(post, path = "/v1/servers/{server}/prompts/{prompt}", tag = "Prompts",
    request_body(content = Option<BTreeMap<String, String>>, description = "The prompt's arguments."),
    responses((status = OK, description = "The MCP result.", body = Object)))]
async fn get_prompt(
    gateway: State<Node>,
    As(caller): As,
    Path((server, prompt)): Path<(String, String)>,
    Object(arguments): Object<BTreeMap<String, String>, PAYLOAD>,
) -> Result<Verbatim> {
    Ok(Verbatim(gateway.get_prompt(&caller, &server, &prompt, &arguments).await?))
}

/// Complete an argument of a prompt or a resource template
#[utoipa::path(post, path = "/v1/servers/{server}/completions", tag = "Prompts", request_body = CompletionRequest,
    responses((status = OK, description = "The MCP result.", body = Object)))]
async fn complete(
    gateway: State<Node>,
    As(caller): As,
    Path(server): Path<String>,
    Object(request): Object<CompletionRequest>,
) -> Result<Verbatim> {
    Ok(Verbatim(gateway.complete(&caller, &server, &request).await?))
}
