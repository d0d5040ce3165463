//! The MCP endpoints. They speak JSON-RPC, and so are not in the OpenAPI description.

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::{Path, Request, State},
    http::{
        HeaderMap, HeaderValue,
        header::{ORIGIN, WWW_AUTHENTICATE},
    },
    response::{IntoResponse, Response},
    routing::{any, get},
};
use serde::Deserialize;
use toolway_gateway::{Code, Error, Gateway, serving::ProtectedResource};
use toolway_mcp::http::{Body, is_local};

use crate::{
    body::{PAYLOAD_LIMIT, RawBody},
    context,
    cors::Origins,
    extract::credentials,
    parameters,
    problem::{Problem, Result},
    state::AppState,
};

/// The path parameters of an MCP endpoint.
#[derive(Deserialize)]
struct Endpoint {
    tenant: Option<String>,
    server: Option<String>,
}

pub(crate) fn routes(origins: Origins) -> Router<AppState> {
    let origins = Arc::new(origins);
    let handler =
        any(async move |State(state): State<AppState>, Path(endpoint): Path<Endpoint>, request| {
            match serve(&state, &origins, &endpoint, request).await {
                Ok(response) => response,
                Err(problem) => Box::pin(error_response(&state.gateway, &endpoint, problem)).await,
            }
        });

    let mut router = Router::new();
    for path in ["/mcp", "/mcp/{server}", "/t/{tenant}/mcp", "/t/{tenant}/mcp/{server}"] {
        router = router.route(path, handler.clone()).route(&format!("{path}/"), handler.clone());
    }
    router
        .route("/.well-known/oauth-protected-resource/t/{tenant}/mcp", get(resource_metadata))
        .route("/.well-known/oauth-protected-resource/t/{tenant}/mcp/{server}", get(resource_metadata))
}

async fn serve(state: &AppState, origins: &Origins, endpoint: &Endpoint, request: Request) -> Result<Response> {
    let gateway = &state.gateway;
    check_origin(gateway, origins, request.headers())?;

    let mut credentials = credentials(request.headers())?;
    if let Some(tenant) = endpoint.tenant.as_deref() {
        if credentials.tenant.is_some_and(|named| named != tenant) {
            return Err(Error::invalid("the path and `Toolway-Tenant` name different tenants").into());
        }
        credentials.tenant = Some(tenant);
    }
    let caller = context::attach_caller(gateway.access.authenticate(credentials).await?)?;

    let (head, body) = request.into_parts();
    parameters::refuse_conditions(&head)?;
    let RawBody(body) = RawBody::<PAYLOAD_LIMIT>::read(&head.headers, body).await?;
    let request = Request::from_parts(head, body);

    let reply = gateway.serving.serve(caller, endpoint.server.clone(), &request, context::load_guard()).await?;
    Ok(Response::<Body>::from(reply).into_response())
}

/// Rejects requests from web pages whose origin is not allowed. The MCP specification requires this check against DNS
/// rebinding, in which a page points its own host name at the gateway.
fn check_origin(gateway: &Gateway, origins: &Origins, headers: &HeaderMap) -> Result<()> {
    let is_allowed =
        |it: &HeaderValue| origins.allows(it) || it.to_str().is_ok_and(|it| gateway.serving.is_own_origin(it));
    if headers.get_all(ORIGIN).iter().all(is_allowed) || is_local(headers) {
        return Ok(());
    }
    Err(Error::new(Code::Forbidden, "pages of this Origin may not use MCP; TOOLWAY_CORS_ORIGINS lists those that may")
        .into())
}

/// Converts a problem into a response. On a tenant's own endpoint, a 401 also points to the OAuth metadata, from which
/// the client learns where to get a token.
async fn error_response(gateway: &Arc<Gateway>, endpoint: &Endpoint, problem: Problem) -> Response {
    if problem.0.code == Code::Unauthenticated
        && let Some(tenant) = &endpoint.tenant
        && let Ok(metadata) = gateway.serving.protected_resource(tenant, endpoint.server.as_deref()).await
    {
        let challenge = format!("Bearer resource_metadata=\"{}\"", metadata.location);
        return ([(WWW_AUTHENTICATE, challenge)], problem).into_response();
    }
    problem.into_response()
}

/// Serves an endpoint's OAuth protected resource metadata (RFC 9728).
async fn resource_metadata(
    State(gateway): State<Arc<Gateway>>,
    Path(endpoint): Path<Endpoint>,
) -> Result<Json<ProtectedResource>> {
    Ok(Json(
        gateway.serving.protected_resource(&endpoint.tenant.unwrap_or_default(), endpoint.server.as_deref()).await?,
    ))
}
