//! The bridge's HTTP routes and their authentication.

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::Request,
    http::{
        StatusCode,
        header::{AUTHORIZATION, WWW_AUTHENTICATE},
    },
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::get,
};
use sha2::{Digest, Sha256};
use toolway_mcp::http::{Body, Reply, Server, is_local};

use super::{child::Child, handler::Relay};

pub(super) fn all(server: &Server, child: &Arc<Child>, token: Option<String>) -> Router {
    // Tokens are compared by their hashes, so that the timing of the comparison reveals nothing about the token.
    let expected_hash = token.map(Sha256::digest);
    let authenticate = move |request: Request, next: Next| async move {
        let given = request.headers().get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let given = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        match expected_hash {
            Some(_) if given.map(|(_, token)| Sha256::digest(token.trim())) != expected_hash => {
                let refusal =
                    error_response(StatusCode::UNAUTHORIZED, "send the bridge's token in `Authorization: Bearer …`");
                ([(WWW_AUTHENTICATE, "Bearer")], refusal).into_response()
            }
            None if !is_local(request.headers()) => error_response(
                StatusCode::FORBIDDEN,
                "without --token, the Host must be a loopback name and any Origin the same",
            ),
            _ => next.run(request).await,
        }
    };

    let service = server.service(Relay(child.clone()));
    let child = child.clone();
    let health = async move || {
        let health = child.health();
        (if health.status == "ok" { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, Json(health))
    };

    ["/mcp", "/mcp/", "/sse", "/message"]
        .into_iter()
        .fold(Router::new(), |routes, path| routes.route_service(path, service.clone()))
        .route_layer(middleware::from_fn(authenticate))
        .route("/health", get(health))
        .fallback(async || error_response(StatusCode::NOT_FOUND, "the routes are /mcp, /sse, /message and /health"))
}

fn error_response(status: StatusCode, detail: &str) -> Response {
    Response::<Body>::from(Reply::invalid(status, detail)).into_response()
}
