use std::{sync::Arc, time::Duration};

use axum::{
    Json,
    extract::{FromRequestParts, Path, Request, State},
    http::{StatusCode, header::LOCATION},
    response::{IntoResponse, Response},
};
use futures_util::{StreamExt, TryFutureExt};
use tokio::time::timeout;
use toolway_gateway::{
    Frame, Gateway, Page, Paging,
    access::Caller,
    calls::{Call, CallEvent, CallFilter, CallRequest},
    mcp::Arguments,
};
use utoipa_axum::routes;

use super::tool_result::ToolResult;
use crate::{
    body::{self, PAYLOAD_LIMIT, RawBody},
    extract::{IDEMPOTENCY_KEY, ListQuery, Query, RequestOptions, TenantAuth, WaitQuery},
    problem::{Problem, Result},
    reply::{CALL_ID, RawJsonResponse, SESSION_RESET},
    sse::EventStream,
    state::{AppState, Routes},
};

/// How long a streamed call may take to start before its stream is opened anyway. An error within this time gets an
/// HTTP status code. A later error is sent as an event.
const STREAM_OPEN_DELAY: Duration = Duration::from_millis(500);

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(routes!(call_tool))
        .routes(routes!(list_calls))
        .routes(routes!(get_call))
        .routes(routes!(cancel_call))
}

/// Everything that a call reads from its request, except the path. It is read in one step so that every rejection can say
/// whether the tool may have run.
struct CallInput {
    caller: Caller,
    options: RequestOptions,
    arguments: Arguments,
}

impl CallInput {
    async fn read(request: Request, state: &AppState) -> Result<Self> {
        let (mut head, body) = request.into_parts();
        let read = async {
            let TenantAuth(caller) = TenantAuth::from_request_parts(&mut head, state).await?;
            let options = RequestOptions::from_request_parts(&mut head, state).await?;
            let RawBody(body) = RawBody::<PAYLOAD_LIMIT>::read(&head.headers, body).await?;
            let arguments = Arguments::parse(body).map_err(body::invalid_json)?;
            Ok(Self { caller, options, arguments })
        };

        read.await.map_err(|Problem(mut failure)| {
            // This request sent nothing, but an earlier one with the same idempotency key may have run the tool.
            failure.dispatched = if head.headers.contains_key(IDEMPOTENCY_KEY) { None } else { Some(false) };
            Problem(failure)
        })
    }
}

/// Call a tool
///
/// If the call needs an approval, or the server asks a question, the response is a 409 with the code `action_required`.
/// The call continues once its actions are answered. Send `Accept: text/event-stream` to receive progress, logs and
/// actions as they happen.
#[utoipa::path(post, path = "/v1/servers/{server}/tools/{tool}", tag = "Tools",
    params(
        ("Idempotency-Key" = Option<String>, Header, nullable = false,
            description = "For 24 hours, a request with the same key returns the first outcome instead of calling \
                the tool again."),
        ("Prefer" = Option<String>, Header, nullable = false,
            description = "Send `respond-async` to get a 202 within about half a second, without the result."),
    ),
    request_body(content = Option<Object>, description = "The tool's arguments."),
    responses(
        (status = OK, description = "Returns the MCP result. The status is 200 even if the result has `isError`.",
            content((ToolResult = "application/json"), (CallEvent = "text/event-stream")),
            headers(
                ("Toolway-Call-Id" = String, description = "The call's id."),
                ("Toolway-Session-Reset" = bool,
                    description = "Present if the server's session state was lost before the call."),
            )),
        (status = ACCEPTED, description = "Returns the call, which continues in the background.", body = Call),
    ))]
async fn call_tool(
    State(state): State<AppState>,
    Path((server, tool)): Path<(String, String)>,
    request: Request,
) -> Result<Response> {
    serve_call(&state, server, tool, request).await
}

pub(crate) async fn serve_call(state: &AppState, server: String, tool: String, request: Request) -> Result<Response> {
    let gateway = &state.gateway;
    let CallInput { caller, options, arguments } = CallInput::read(request, state).await?;
    let mut request = CallRequest::new(server, tool, arguments);
    request.idempotency_key = options.idempotency_key;

    if options.respond_async {
        let call = Box::pin(gateway.calls.submit(&caller, request)).await?;
        let headers = [(CALL_ID, call.id.to_string()), (LOCATION, format!("/v1/calls/{}", call.id))];
        return Ok(
            (StatusCode::ACCEPTED, headers, [("preference-applied", "respond-async")], Json(call)).into_response()
        );
    }
    if options.stream {
        return Box::pin(stream_call(gateway.clone(), caller, request)).await;
    }

    let answer = gateway.calls.call(&caller, request).await?;
    let reset = answer.session_reset.then_some([SESSION_RESET]);
    Ok(([(CALL_ID, answer.call_id.as_str())], reset, RawJsonResponse(answer.result)).into_response())
}

async fn stream_call(gateway: Arc<Gateway>, caller: Caller, request: CallRequest) -> Result<Response> {
    let expected_id = request.id().cloned();
    let mut starting = Box::pin(async move { gateway.calls.stream(&caller, request).await });
    let (id, events) = match timeout(STREAM_OPEN_DELAY, &mut starting).await {
        Ok(started) => {
            let (id, events) = started?;
            (Some(id), events)
        }
        Err(_) => (expected_id, starting.map_ok(|(_, events)| events).try_flatten_stream().boxed()),
    };
    Ok((id.map(|id| [(CALL_ID, id.to_string())]), EventStream::new(events, to_frame)).into_response())
}

fn to_frame(event: CallEvent) -> Frame {
    match event {
        // A result can be long, so it is passed on as the same bytes instead of being serialized.
        CallEvent::Result(result) => Frame::new("result", result),
        other => Frame::of(&other),
    }
}

/// List calls
///
/// The newest come first. A plain call is listed once it has ended, and a durable call from its start.
#[utoipa::path(get, path = "/v1/calls", tag = "Calls", params(Paging, CallFilter),
    responses((status = OK, description = "Returns the calls, newest first.", body = Page<Call>)))]
async fn list_calls(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    ListQuery(paging, filter): ListQuery<CallFilter>,
) -> Result<Json<Page<Call>>> {
    Ok(Json(gateway.calls.list(&caller, &filter, &paging).await?))
}

/// Get a call
#[utoipa::path(get, path = "/v1/calls/{id}", tag = "Calls", params(WaitQuery),
    responses((status = OK, description = "Returns the call.", body = Call)))]
async fn get_call(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(id): Path<String>,
    Query(query): Query<WaitQuery>,
) -> Result<Json<Call>> {
    Ok(Json(gateway.calls.get(&caller, &id.as_str().into(), query.duration()).await?))
}

/// Cancel a call
///
/// Returns the call. One that has already ended stays as it is.
#[utoipa::path(post, path = "/v1/calls/{id}/cancel", tag = "Calls",
    responses((status = OK, description = "Returns the call. A call that had already ended is unchanged.",
        body = Call)))]
async fn cancel_call(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(id): Path<String>,
) -> Result<Json<Call>> {
    Ok(Json(gateway.calls.cancel(&caller, &id.as_str().into()).await?))
}
