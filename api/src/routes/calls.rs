use std::time::Duration;

use axum::{
    Json,
    extract::{FromRequest, FromRequestParts, Path, Request, State},
    http::{StatusCode, header::LOCATION},
    response::{IntoResponse, Response},
};
use futures_util::{StreamExt, TryFutureExt};
use serde::Deserialize;
use tokio::time::timeout;
use toolway_gateway::{
    Page, Paging,
    access::Caller,
    calls::{Call, CallEvent, CallFilter, CallRequest},
    mcp::Arguments,
};
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::{Routes, tool_result::ToolResult};
use crate::{
    body::{self, PAYLOAD, Raw},
    extract::{As, IDEMPOTENCY_KEY, Listing, Node, Query, Wishes},
    problem::{Problem, Result},
    reply::{CALL_ID, SESSION_RESET, Verbatim},
    sse::EventStream,
};

/// A call that is refused within this time gets a status code. After it the stream opens, and carries any error.
const STREAM_PATIENCE: Duration = Duration::from_millis(500);

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(routes!(call_tool))
        .routes(routes!(list_calls))
        .routes(routes!(get_call))
        .routes(routes!(cancel_call))
}

/// What a request for a call has besides its path.
struct Order(Caller, Wishes, Arguments);

impl FromRequest<Node> for Order {
    type Rejection = Problem;

    async fn from_request(request: Request, gateway: &Node) -> Result<Self> {
        let (mut head, body) = request.into_parts();
        let read = async {
            let As(caller) = As::from_request_parts(&mut head, gateway).await?;
            let wishes = Wishes::from_request_parts(&mut head, gateway).await?;
            let Raw(arguments) = Raw::<PAYLOAD>::read(&head.headers, body).await?;
            Ok(Self(caller, wishes, Arguments::parse(arguments).map_err(body::malformed)?))
        };
        read.await.map_err(|Problem(error)| {
            let mut failure = error.into_failure();
            // An earlier request with the same key may have run the tool.
            failure.dispatched = (!head.headers.contains_key(IDEMPOTENCY_KEY)).then_some(false);
            Problem(failure.into())
        })
    }
}

/// Call a tool
///
/// A call that needs an approval or raises a question answers 409 `action_required`, and goes on once its actions are
/// answered. Send `Accept: text/event-stream` for progress, logs and actions as they happen.
#[utoipa::path(post, path = "/v1/servers/{server}/tools/{tool}", tag = "Tools",
    params(
        ("Idempotency-Key" = Option<String>, Header, nullable = false,
            description = "Replays the outcome for 24 hours."),
        ("Prefer" = Option<String>, Header, nullable = false, description = "`respond-async` answers 202 at once."),
    ),
    request_body(content = Option<Object>, description = "The arguments."),
    responses(
        (status = OK, description = "The MCP result, also with `isError`.",
            content((ToolResult = "application/json"), (CallEvent = "text/event-stream")),
            headers(
                ("Toolway-Call-Id" = String, description = "The call's id."),
                ("Toolway-Session-Reset" = bool, description = "There if the server's state was lost before the call."),
            )),
        (status = ACCEPTED, description = "The call, which goes on.", body = Call),
    ))]
async fn call_tool(
    State(gateway): State<Node>,
    Path((server, tool)): Path<(String, String)>,
    Order(caller, wishes, arguments): Order,
) -> Result<Response> {
    let mut request = CallRequest::new(server, tool, arguments);
    request.idempotency_key = wishes.idempotency_key;
    if wishes.respond_async {
        let call = Box::pin(gateway.submit_call(&caller, request)).await?;
        let headers = [(CALL_ID, call.id.clone()), (LOCATION, format!("/v1/calls/{}", call.id))];
        return Ok(
            (StatusCode::ACCEPTED, headers, [("preference-applied", "respond-async")], Json(call)).into_response()
        );
    }
    if wishes.stream {
        return stream_call(gateway, caller, request).await;
    }
    let answer = gateway.call_tool(&caller, request).await?;
    let reset = answer.session_reset.then_some([SESSION_RESET]);
    Ok(([(CALL_ID, answer.call_id)], reset, Verbatim(answer.result)).into_response())
}

async fn stream_call(gateway: Node, caller: Caller, request: CallRequest) -> Result<Response> {
    let expected_id = request.id().map(str::to_owned);
    let mut starting = Box::pin(async move { gateway.stream_call(&caller, request).await });
    let (id, frames) = match timeout(STREAM_PATIENCE, &mut starting).await {
        Ok(started) => started.map(|(id, frames)| (Some(id), frames))?,
        Err(_) => (expected_id, starting.map_ok(|(_, frames)| frames).try_flatten_stream().boxed()),
    };
    Ok((id.map(|id| [(CALL_ID, id)]), EventStream(frames)).into_response())
}

/// List calls
#[utoipa::path(get, path = "/v1/calls", tag = "Calls", params(Paging, CallFilter),
    responses((status = OK, description = "The calls, the newest first.", body = Page<Call>)))]
async fn list_calls(
    gateway: State<Node>,
    As(caller): As,
    Listing(paging, filter): Listing<CallFilter>,
) -> Result<Json<Page<Call>>> {
    Ok(Json(gateway.list_calls(&caller, &filter, &paging).await?))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Patience {
    /// How many seconds to wait for the call to end or to need an action.
    #[serde(default)]
    #[param(maximum = 300)]
    wait: u32,
}

/// Get a call
#[utoipa::path(get, path = "/v1/calls/{id}", tag = "Calls", params(Patience),
    responses((status = OK, description = "The call.", body = Call)))]
async fn get_call(
    gateway: State<Node>,
    As(caller): As,
    Path(id): Path<String>,
    Query(patience): Query<Patience>,
) -> Result<Json<Call>> {
    Ok(Json(gateway.get_call(&caller, &id, Duration::from_secs(patience.wait.into())).await?))
}

/// Cancel a call
#[utoipa::path(post, path = "/v1/calls/{id}/cancel", tag = "Calls",
    responses((status = OK, description = "The call. One that had ended stays as it was.", body = Call)))]
async fn cancel_call(gateway: State<Node>, As(caller): As, Path(id): Path<String>) -> Result<Json<Call>> {
    Ok(Json(gateway.cancel_call(&caller, &id).await?))
}
