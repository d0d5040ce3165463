//! Counts requests and their responses against their callers' shares of the node.

use std::sync::Arc;

use axum::{
    body::{Body, HttpBody},
    http::{
        Method,
        header::{CONTENT_LENGTH, CONTENT_TYPE},
    },
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::BodyExt;
use toolway_gateway::{Frame, RequestGuard, egress::MAX_UNCOUNTED_BYTES};

use crate::{
    context::RequestContext,
    problem::{self, Problem},
};

/// The route that nearly every request takes.
pub(crate) const CALL_ROUTE: &str = "/v1/servers/{server}/tools/{tool}";

/// Whether a route configures or controls a tenant, and so has to work when the tenant's own load fills the node. That
/// includes answering actions and cancelling, which are the ways to end that load.
pub(super) fn is_management(route: &str) -> bool {
    if route == CALL_ROUTE {
        return false;
    }
    let mut segments = route.split('/').skip(2);
    match segments.next().unwrap_or_default() {
        "actions" | "agents" | "audit" | "credentials" | "import" | "keys" | "me" | "providers" | "sessions"
        | "templates" | "tokens" | "usage" | "users" | "webhooks" => true,
        "servers" => matches!(segments.nth(1), None | Some("authorize" | "credential" | "pin")),
        "rules" => !route.ends_with("/test"),
        "calls" | "runs" => route.ends_with("/cancel"),
        _ => false,
    }
}

/// Replaces a large response to a `GET` with a refusal, if its caller has no room for it. Many requests may have been
/// admitted before any of their responses was counted. Other methods may have had an effect, so their responses are sent.
pub(super) fn refuse_if_no_room(guard: &RequestGuard, method: &Method, response: Response) -> Response {
    let length = response.body().size_hint().lower() as usize;
    if method != Method::GET || length <= MAX_UNCOUNTED_BYTES {
        return response;
    }
    match guard.ensure_room_for_response(length) {
        Ok(()) => response,
        Err(error) => Problem::from(error).into_response(),
    }
}

/// Lets the node end an event stream that was opened with `GET`, when a smaller holder needs its place. Such a stream
/// only listens, so its client can open it again and lose nothing that is stored.
pub(super) fn end_if_evicted(context: &RequestContext, method: &Method, route: &str, response: Response) -> Response {
    let is_stream = || response.headers().get(CONTENT_TYPE).is_some_and(|value| value == "text/event-stream");
    let Some(guard) = context.guard.as_ref().filter(|_| method == Method::GET && is_stream()) else { return response };

    let evicted = Box::pin(guard.evicted());
    // An MCP client's stream may carry only JSON-RPC, so it just ends.
    let request_id = route.starts_with("/v1/").then(|| context.id.to_string());
    response.map(|body| {
        let state = Some((body.into_data_stream(), evicted, request_id, true));
        Body::from_stream(stream::unfold(state, async |state| {
            let (mut chunks, mut evicted, request_id, is_between_events) = state?;
            tokio::select! {
                biased;
                error = &mut evicted, if is_between_events => {
                    let event = Frame::new("error", problem::to_json(error.into(), request_id?));
                    Some((Ok(event.chunks().concat().into()), None))
                }
                chunk = chunks.next() => {
                    let chunk = chunk?;
                    let ends_event = chunk.as_ref().is_ok_and(|chunk| chunk.ends_with(b"\n\n"));
                    Some((chunk, Some((chunks, evicted, request_id, ends_event))))
                }
            }
        }))
    })
}

/// Keeps a stream counted in the node's load until it ends. Its chunks, and a large response, count as memory until
/// they have been written to the socket.
pub(super) fn count_until_sent(mut response: Response, context: Arc<RequestContext>) -> Response {
    if let Some(length) = response.body().size_hint().exact() {
        if length <= MAX_UNCOUNTED_BYTES as u64 {
            return response;
        }
        // Wrapping the body hides its length from the server.
        response.headers_mut().insert(CONTENT_LENGTH, length.into());
    }

    let count = move |data: Bytes| match &context.guard {
        Some(guard) => guard.count_response_bytes(data),
        None => data,
    };
    response.map(|body| Body::new(body.map_frame(move |frame| frame.map_data(&count))))
}

#[cfg(test)]
mod tests {
    use super::is_management;

    #[test]
    fn a_servers_settings_are_management_and_its_tools_are_not() {
        let routes = ["/v1/servers", "/v1/servers/{server}", "/v1/servers/{server}/tools/{tool}", "/mcp/{server}"];
        assert_eq!(routes.map(is_management), [true, true, false, false]);
    }

    #[test]
    fn of_a_runs_routes_only_cancelling_is_management() {
        assert_eq!(
            ["/v1/runs/{id}/cancel", "/v1/runs/{id}/events", "/v1/runs"].map(is_management),
            [true, false, false]
        );
    }
}
