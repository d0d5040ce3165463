//! Toolway's HTTP interface: the REST routes, the MCP endpoints, the OpenAPI description and the console.
//!
//! A handler extracts its inputs, calls one gateway function and converts the result. This crate contains no SQL and no
//! authorization rules.
//!
//! # Layers
//!
//! A module uses only modules in the rows below its own.
//!
//! | Layer | Modules | Purpose |
//! |---|---|---|
//! | 7 | `service` | Chooses the runtime for a request, and takes a tool call past the router |
//! | 6 | `routes`, `mcp`, `console` | The handlers |
//! | 5 | `extract`, `middleware` | Authentication, extractors for headers and queries, and what wraps every request |
//! | 4 | `state` | The state that all handlers share |
//! | 3 | `body`, `sse`, `openapi`, `parameters` | Bodies, event streams, the API's description |
//! | 2 | `problem`, `tool_openapi` | Error responses; the compiler from tools' JSON Schemas to OpenAPI |
//! | 1 | `context`, `log_line`, `cors`, `reply`, `component`, `webhook_payload` | The current request; small helpers |
//!
//! This file is above them all. It builds the OpenAPI description from `routes` and hands it down through `state`.

mod body;
mod component;
mod console;
mod context;
mod cors;
mod extract;
mod log_line;
mod mcp;
mod middleware;
mod openapi;
mod parameters;
mod problem;
mod reply;
mod routes;
mod service;
mod sse;
mod state;
mod tool_openapi;
mod webhook_payload;

use std::sync::{Arc, LazyLock};

use axum::{Router, middleware::from_fn_with_state};
use toolway_gateway::Gateway;
use utoipa_swagger_ui::{Config, SwaggerUi};

#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub use self::tool_openapi::properties;
pub use self::{context::current_request_id, cors::Origins, log_line::RequestLine, service::Service};
use self::{openapi::Description, parameters::DeclaredParameters, state::AppState};

static DESCRIPTION: LazyLock<Description> = LazyLock::new(|| Description::new(routes::all().into_openapi()));
static PARAMETERS: LazyLock<DeclaredParameters> =
    LazyLock::new(|| DeclaredParameters::new(routes::all().into_openapi()));

/// Options for [`router`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// The origins whose web pages may call the API. By default, no other origin may.
    pub cors_origins: Origins,
    /// Writes the log's line about each request. By default the line is a `tracing` event, which costs more.
    pub log_request: Option<fn(&RequestLine<'_>)>,
}

/// Builds a router with all routes, served by `gateway`.
pub fn router(gateway: Arc<Gateway>, options: Options) -> Router {
    // Swagger UI's validator is a web service. It is switched off so that the page works offline.
    let docs = SwaggerUi::new("/docs").config(Config::from("/openapi.json").validator_url("none"));

    let state = app_state(gateway, &options);
    let mut router = Router::from(routes::all())
        .merge(mcp::routes(options.cors_origins.clone()))
        .merge(docs)
        .merge(console::routes())
        .layer(from_fn_with_state(state.clone(), middleware::track_routed));
    if let Some(cors) = options.cors_origins.layer() {
        router = router.layer(cors);
    }
    router.with_state(state)
}

/// Builds the same routes as [`router`], for a server that has a runtime for each core.
///
/// # Panics
/// It is not called on the runtime on which `gateway` was started.
pub fn service(gateway: Arc<Gateway>, options: Options) -> Service {
    Service::new(app_state(gateway.clone(), &options), router(gateway, options))
}

/// Builds a router with only `/healthz` and `/readyz`, for a worker node, which serves no API requests.
pub fn probes(gateway: Arc<Gateway>) -> Router {
    let state = app_state(gateway, &Options::default());
    Router::from(routes::probes()).layer(from_fn_with_state(state.clone(), middleware::track_routed)).with_state(state)
}

/// Returns the OpenAPI 3.1 description of all routes, as JSON.
pub fn description() -> &'static str {
    &DESCRIPTION.text
}

fn app_state(gateway: Arc<Gateway>, options: &Options) -> AppState {
    let log = options.log_request.unwrap_or(log_line::log_with_tracing);
    AppState { gateway, description: &DESCRIPTION, parameters: &PARAMETERS, log }
}
