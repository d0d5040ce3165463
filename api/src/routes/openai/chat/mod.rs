//! OpenAI's Chat Completions.

mod completion;
mod request;

use std::sync::Arc;

use axum::{extract::State, response::Response};
use toolway_gateway::Gateway;
use utoipa_axum::routes;

use self::{completion::Chunker, request::ChatRequest};
use super::{error::error_response, respond_streamed, respond_whole};
use crate::{
    body::{JsonBody, RUN_LIMIT},
    extract::{RequestOptions, TenantAuth},
    problem::{Problem, Result},
    state::Routes,
};

pub(super) fn routes() -> Routes {
    Routes::default().routes(routes!(create_chat_completion))
}

/// Run a tool loop as a chat completion
///
/// Toolway makes the model's calls of your MCP tools. The client receives the model's text, and the calls of its own
/// `tools`. An error response is a problem that also has OpenAI's `error` field. If a tool may already have run, the
/// error response has the header `x-should-retry: false`.
#[utoipa::path(post, path = "/v1/chat/completions", tag = "OpenAI", request_body = ChatRequest,
    responses((status = OK, description = "Returns a chat completion in OpenAI's format, or a stream of its chunks.",
        content((Object = "application/json"), (Object = "text/event-stream")))))]
async fn create_chat_completion(
    gateway: State<Arc<Gateway>>,
    caller: Result<TenantAuth>,
    options: RequestOptions,
    chat: Result<JsonBody<ChatRequest, RUN_LIMIT>>,
) -> Response {
    let respond = async {
        let TenantAuth(caller) = caller?;
        let JsonBody(chat) = chat?;
        let (is_streamed, wants_usage) = (chat.stream == Some(true), chat.wants_usage());
        let request = chat.into_run()?;
        if is_streamed {
            respond_streamed(&gateway, caller, request, &options, |run| Chunker::new(run, wants_usage)).await
        } else {
            respond_whole(&gateway, &caller, request, &options, completion::from_run).await
        }
    };
    respond.await.unwrap_or_else(|Problem(error)| error_response(*error))
}
