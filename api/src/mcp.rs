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
use toolway_gateway::{Code, Error, serving::ProtectedResource};
use toolway_mcp::http::{Body, is_local};

use crate::{
    body::{PAYLOAD, Raw},
    context,
    cors::Origins,
    declared,
    extract::{Node, credentials},
    problem::{Problem, Result},
};

#[derive(Deserialize)]
struct Endpoint {
    tenant: Option<String>,
    server: Option<String>,
}

pub(crate) fn routes(origins: Origins) -> Router<Node> {
    let origins = Arc::new(origins);
    let endpoint =
        any(async move |State(gateway): State<Node>, Path(endpoint): Path<Endpoint>, request| {
            match serve(&gateway, &origins, &endpoint, request).await {
                Ok(response) => response,
                Err(problem) => Box::pin(refuse(&gateway, &endpoint, problem)).await,
            }
        });
    ["/mcp", "/mcp/{server}", "/t/{tenant}/mcp", "/t/{tenant}/mcp/{server}"]
        .into_iter()
        .flat_map(|path| [path.to_owned(), format!("{path}/")])
        .fold(Router::new(), |routes, path| routes.route(&path, endpoint.clone()))
        .route("/.well-known/oauth-protected-resource/t/{tenant}/mcp", get(metadata))
        .route("/.well-known/oauth-protected-resource/t/{tenant}/mcp/{server}", get(metadata))
}

async fn serve(gateway: &Node, origins: &Origins, endpoint: &Endpoint, request: Request) -> Result<Response> {
    check_origin(gateway, origins, request.headers())?;
    let mut credentials = credentials(request.headers())?;
    if let Some(tenant) = endpoint.tenant.as_deref()
        && credentials.tenant.replace(tenant).is_some_and(|named| named != tenant)
    {
        return Err(Error::invalid("the path and `Toolway-Tenant` name different tenants").into());
    }
    let caller = context::admit(gateway.authenticate(credentials).await?)?;
    let (head, body) = request.into_parts();
    declared::check(&head)?;
    let Raw(body) = Raw::<PAYLOAD>::read(&head.headers, body).await?;
    let request = Request::from_parts(head, body);
    let reply = gateway.serve_mcp(caller, endpoint.server.clone(), &request, context::keep()).await?;
    Ok(Response::<Body>::from(reply).into_response())
}

/// The specification asks for this, against pages that point a name of their own at the gateway.
fn check_origin(gateway: &Node, origins: &Origins, headers: &HeaderMap) -> Result<()> {
    let is_allowed = |it: &HeaderValue| origins.admit(it) || it.to_str().is_ok_and(|it| gateway.is_own_origin(it));
    if headers.get_all(ORIGIN).iter().all(is_allowed) || is_local(headers) {
        return Ok(());
    }
    Err(Error::new(Code::Forbidden, "pages of this Origin may not use MCP; TOOLWAY_CORS_ORIGINS lists those that may")
        .into())
}

/// A tenant's own endpoint tells a client that has no good token where to get one.
async fn refuse(gateway: &Node, endpoint: &Endpoint, problem: Problem) -> Response {
    let mut challenge = None;
    if let Some(tenant) = endpoint.tenant.as_deref().filter(|_| problem.0.code == Code::Unauthenticated) {
        let metadata = gateway.protected_resource(tenant, endpoint.server.as_deref()).await;
        challenge =
            metadata.ok().map(|it| [(WWW_AUTHENTICATE, format!("Bearer resource_metadata=\"{}\"", it.location))]);
    }
    (challenge, problem).into_response()
}

async fn metadata(State(gateway): State<Node>, Path(endpoint): Path<Endpoint>) -> Result<Json<ProtectedResource>> {
    Ok(Json(gateway.protected_resource(&endpoint.tenant.unwrap_or_default(), endpoint.server.as_deref()).await?))
}
