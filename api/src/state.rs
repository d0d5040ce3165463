//! The state that all handlers and extractors share.

use std::sync::{Arc, LazyLock};

use axum::extract::FromRef;
use toolway_gateway::Gateway;
use utoipa_axum::router::OpenApiRouter;

use crate::{log_line::RequestLine, openapi::Description, parameters::DeclaredParameters};

/// A router that also collects the OpenAPI description of its handlers.
pub(crate) type Routes = OpenApiRouter<AppState>;

/// The router's state. Most handlers need only the gateway, and extract `State<Arc<Gateway>>`.
#[derive(Clone)]
pub(crate) struct AppState {
    pub(crate) gateway: Arc<Gateway>,
    /// The OpenAPI description of all routes, built on first use.
    pub(crate) description: &'static LazyLock<Description>,
    /// The parameters that each route accepts, built on first use.
    pub(crate) parameters: &'static LazyLock<DeclaredParameters>,
    pub(crate) log: fn(&RequestLine<'_>),
}

impl FromRef<AppState> for Arc<Gateway> {
    fn from_ref(state: &AppState) -> Self {
        state.gateway.clone()
    }
}
