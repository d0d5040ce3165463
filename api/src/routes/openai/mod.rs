//! OpenAI's Chat Completions and Responses, implemented with runs, so that an unchanged client can use the gateway.
//!
//! Each request is a run. The run makes the calls to MCP servers itself, and ends when its model calls one of the
//! client's functions. The request that brings the result continues that run.
//!
//! `chat` and `responses` have the two formats. The files beside them are what the formats share.

mod answer;
mod chat;
mod error;
mod responses;
mod run_parts;
mod sent_text;
mod stream;

use std::sync::Arc;

use axum::{
    Json,
    extract::State,
    response::{IntoResponse, Response},
};
use serde_json::{Value, json};
use toolway_gateway::{
    Gateway,
    access::Caller,
    providers::ModelList,
    runs::{Completion, Run, RunRequest, RunStatus, StopReason},
};
use utoipa_axum::routes;

use self::stream::Encoder;
use crate::{
    context,
    extract::{RequestOptions, TenantAuth},
    problem::Result,
    reply::RUN_ID,
    sse,
    state::Routes,
};

/// The header that names the servers whose tools the model did not get.
const SERVERS_LEFT_OUT: &str = "toolway-servers-left-out";

pub(super) fn routes() -> Routes {
    Routes::default().routes(routes!(list_models)).merge(chat::routes()).merge(responses::routes())
}

/// List the agents and the providers' models
#[utoipa::path(get, path = "/v1/models", tag = "OpenAI",
    responses((status = OK, description = "Returns the models.", body = ModelList)))]
async fn list_models(gateway: State<Arc<Gateway>>, TenantAuth(caller): TenantAuth) -> Result<Json<ModelList>> {
    Ok(Json(gateway.providers.list_models(&caller).await?))
}

/// Runs a request, and answers with the body that `to_body` makes of the completed run.
async fn respond_whole(
    gateway: &Gateway,
    caller: &Caller,
    request: RunRequest,
    options: &RequestOptions,
    to_body: fn(&Run) -> Value,
) -> Result<Response> {
    context::release_memory();
    let run = gateway.runs.create(caller, request, options.idempotency_key.as_deref()).await?;
    let id = [(RUN_ID, run.id.to_string())];
    if run.status != RunStatus::Completed {
        return Ok((id, error::unfinished_response(run)).into_response());
    }

    let servers: Vec<_> = run.server_errors.iter().map(|error| error.server.as_str()).collect();
    let left_out = (!servers.is_empty()).then(|| [(SERVERS_LEFT_OUT, servers.join(", "))]);
    Ok((id, left_out, Json(to_body(&run))).into_response())
}

/// Starts a request, and streams its answer with the encoder that `encoder_for` makes for the new run.
async fn respond_streamed<E: Encoder>(
    gateway: &Arc<Gateway>,
    caller: Caller,
    request: RunRequest,
    options: &RequestOptions,
    encoder_for: impl FnOnce(&Run) -> E,
) -> Result<Response> {
    context::release_memory();
    let (run, events) = gateway.runs.stream(&caller, request, options.idempotency_key.as_deref()).await?;
    let body = stream::encode(gateway.clone(), caller, &run, events, encoder_for(&run));
    Ok(([(RUN_ID, run.id.to_string())], sse::respond(body)).into_response())
}

/// Adds the member `toolway` to an answer if OpenAI's format cannot say why it ended, or what was left out.
fn add_details(body: &mut Value, completion: &Completion) {
    let Completion { stop_reason, server_errors, tool_errors, .. } = completion;
    let is_plain = matches!(stop_reason, Some(StopReason::Answered | StopReason::ToolCalls));
    if !is_plain || !server_errors.is_empty() || !tool_errors.is_empty() {
        body["toolway"] =
            json!({"stop_reason": stop_reason, "server_errors": server_errors, "tool_errors": tool_errors});
    }
}
