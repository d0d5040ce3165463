//! Toolway's HTTP interface: routes, problems, event streams, the OpenAPI description and the console.
//!
//! A handler extracts, calls one gateway function and converts. There is no SQL here, and no rule about
//! who may do what.

mod body;
mod console;
mod context;
mod cors;
mod declared;
mod extract;
mod mcp;
mod openapi;
mod problem;
mod reply;
mod routes;
mod sse;

use std::sync::Arc;

use axum::{Router, middleware};
use toolway_gateway::Gateway;
use utoipa_swagger_ui::{Config, SwaggerUi};

#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub use self::routes::tool_description::properties;
pub use self::{cors::Origins, openapi::description};

/// How the routes are served.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// The origins whose pages may call them. By default none.
    pub cors_origins: Origins,
}

/// Only `/healthz` and `/readyz`, for a node that takes no requests.
pub fn probes(gateway: Arc<Gateway>) -> Router {
    let routes = Router::from(routes::probes());
    routes.layer(middleware::from_fn_with_state(gateway.clone(), context::surround)).with_state(gateway)
}

/// All routes, served by `gateway`.
pub fn router(gateway: Arc<Gateway>, options: Options) -> Router {
    // The validator is a web service, and the page has to work offline.
    let docs = SwaggerUi::new("/docs").config(Config::from("/openapi.json").validator_url("none"));
    let routes = Router::from(routes::all())
        .merge(mcp::routes(options.cors_origins.clone()))
        .merge(docs)
        .merge(console::routes())
        .layer(middleware::from_fn_with_state(gateway.clone(), context::surround));
    options.cors_origins.layer().into_iter().fold(routes, Router::layer).with_state(gateway)
}
