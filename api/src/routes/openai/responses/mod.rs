//! OpenAI's Responses.

mod events;
mod request;
mod response;

use std::sync::Arc;

use axum::{
    Json,
    extract::{Path, State},
    response::{IntoResponse, Response},
};
use toolway_gateway::Gateway;
use utoipa_axum::routes;

use self::{events::EventWriter, request::ResponsesRequest};
use super::{error::error_response, respond_streamed, respond_whole};
use crate::{
    body::{JsonBody, RUN_LIMIT},
    extract::{RequestOptions, TenantAuth},
    problem::{Problem, Result},
    state::Routes,
};

pub(super) fn routes() -> Routes {
    Routes::default().routes(routes!(create_response)).routes(routes!(get_response))
}

/// Run a tool loop as a response
///
/// Toolway makes the model's calls of your MCP tools. The client receives the model's text, and the calls of its own
/// `tools`. The response's id is the run's. Errors are those of a chat completion.
#[utoipa::path(post, path = "/v1/responses", tag = "OpenAI", request_body = ResponsesRequest,
    responses((status = OK, description = "Returns a response in OpenAI's format, or a stream of its events.",
        content((Object = "application/json"), (Object = "text/event-stream")))))]
async fn create_response(
    gateway: State<Arc<Gateway>>,
    caller: Result<TenantAuth>,
    options: RequestOptions,
    body: Result<JsonBody<ResponsesRequest, RUN_LIMIT>>,
) -> Response {
    let respond = async {
        let TenantAuth(caller) = caller?;
        let JsonBody(body) = body?;
        let is_streamed = body.stream == Some(true);
        let request = body.into_run()?;
        if is_streamed {
            respond_streamed(&gateway, caller, request, &options, EventWriter::new).await
        } else {
            respond_whole(&gateway, &caller, request, &options, response::from_run).await
        }
    };
    respond.await.unwrap_or_else(|Problem(error)| error_response(*error))
}

/// Get a run as a response
///
/// A run that waits for an action is `in_progress`.
#[utoipa::path(get, path = "/v1/responses/{id}", tag = "OpenAI",
    responses((status = OK, description = "Returns a response in OpenAI's format.", body = Object)))]
async fn get_response(gateway: State<Arc<Gateway>>, caller: Result<TenantAuth>, Path(id): Path<String>) -> Response {
    let respond = async {
        let TenantAuth(caller) = caller?;
        let run = gateway.runs.get(&caller, &id.as_str().into()).await?;
        Ok(Json(response::from_run(&run)).into_response())
    };
    respond.await.unwrap_or_else(|Problem(error)| error_response(*error))
}
