//! Serves the routes for a server that has a runtime for each core.
//!
//! A tool call stays on the core that has read it. Every other request moves to the gateway's own runtime, which has the
//! connections to Postgres, and where a handler that computes for long does not hold up a core's calls.

use axum::{
    Router,
    extract::Request,
    http::{Method, header::ORIGIN},
    response::{IntoResponse, Response},
};
use futures_util::{FutureExt, future::BoxFuture};
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;
use tower_service::Service as _;

use crate::{
    middleware::{self, CALL_ROUTE},
    routes,
    state::AppState,
};

/// The API, as [`service`](crate::service()) builds it.
pub struct Service {
    state: AppState,
    router: Router,
    shared_runtime: Handle,
}

impl Service {
    pub(crate) fn new(state: AppState, router: Router) -> Self {
        Self { state, router, shared_runtime: Handle::current() }
    }

    /// Answers a request. Dropping the future stops the request's handler.
    // `inline` has the program's own crate compile the call's futures, which it optimizes for speed and not for size.
    #[inline]
    pub fn respond(&self, request: Request) -> BoxFuture<'static, Response> {
        // This saves the cost of the router and of its boxed layers. The handler is the same.
        if let Some((server, tool)) = usual_tool_call(&request) {
            let (state, server, tool) = (self.state.clone(), server.to_owned(), tool.to_owned());
            // The future takes 10 KB. With the box allocated first, it is copied once and not twice.
            let call = Box::write(Box::new_uninit(), async move {
                let handler = |request| routes::call_tool(&state, server, tool, request).map(|it| it.into_response());
                middleware::track(&state, CALL_ROUTE, request, handler).await
            });
            return Box::into_pin(call as Box<dyn Future<Output = Response> + Send>);
        }
        self.route(request)
    }

    fn route(&self, request: Request) -> BoxFuture<'static, Response> {
        let may_be_tool_call = request.method() == Method::POST && is_mcp_endpoint(request.uri().path());
        let routed = self.router.clone().call(request).map(IntoResponse::into_response);
        if may_be_tool_call {
            return routed.boxed();
        }
        let task = AbortOnDropHandle::new(self.shared_runtime.spawn(routed));
        task.map(|joined| joined.unwrap_or_else(|_| middleware::response_to_panic())).boxed()
    }
}

/// The server and the tool, if the request calls a tool and needs nothing that only the router has: decoding the path,
/// checking a query, or CORS.
fn usual_tool_call(request: &Request) -> Option<(&str, &str)> {
    let (server, rest) = request.uri().path().strip_prefix("/v1/servers/")?.split_once('/')?;
    let tool = rest.strip_prefix("tools/")?;
    let is_plain = |name: &str| !name.is_empty() && !name.bytes().any(|byte| matches!(byte, b'/' | b'%'));
    let needs_router = request.uri().query().is_some() || request.headers().contains_key(ORIGIN);
    (request.method() == Method::POST && is_plain(server) && is_plain(tool) && !needs_router).then_some((server, tool))
}

fn is_mcp_endpoint(path: &str) -> bool {
    path.starts_with("/mcp") || path.starts_with("/t/")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn post(path: &str) -> Request {
        Request::post(path).body(().into()).unwrap()
    }

    #[test]
    fn of_all_routes_only_the_tool_call_skips_the_router() {
        let paths = routes::all().into_openapi().paths.paths;
        let skipping: Vec<_> = paths.keys().filter(|route| usual_tool_call(&post(route)).is_some()).collect();
        assert_eq!(skipping, [CALL_ROUTE]);
    }

    #[test]
    fn an_unusual_tool_call_is_left_to_the_router() {
        assert_eq!(usual_tool_call(&post("/v1/servers/a/tools/b.c")), Some(("a", "b.c")));
        for path in ["a/tools/b%2Fc", "a/tools/b?dry_run=true", "a/tools/b/", "a/tools/", "/tools/b", "%61/tools/b"] {
            assert_eq!(usual_tool_call(&post(&format!("/v1/servers/{path}"))), None, "{path}");
        }
    }
}
