//! OpenAI's chat completions API, implemented with runs, so that an unmodified OpenAI client can use the gateway.

mod completion;
mod error;
mod request;
mod sent_text;

use std::sync::Arc;

use axum::{
    Json,
    extract::State,
    response::{IntoResponse, Response},
};
use toolway_gateway::{
    Code, Error, Failure, Gateway,
    providers::ModelList,
    runs::{Run, RunStatus},
};
use utoipa_axum::routes;

use self::{error::error_response, request::ChatRequest};
use crate::{
    body::{JsonBody, PAYLOAD_LIMIT},
    context,
    extract::{RequestOptions, TenantAuth},
    problem::{Problem, Result},
    reply::RUN_ID,
    sse,
    state::Routes,
};

pub(super) fn routes() -> Routes {
    Routes::default().routes(routes!(create_chat_completion)).routes(routes!(list_models))
}

/// List the providers' models
#[utoipa::path(get, path = "/v1/models", tag = "OpenAI",
    responses((status = OK, description = "Returns the models.", body = ModelList)))]
async fn list_models(gateway: State<Arc<Gateway>>, TenantAuth(caller): TenantAuth) -> Result<Json<ModelList>> {
    Ok(Json(gateway.providers.list_models(&caller).await?))
}

/// Run a tool loop as a chat completion
///
/// The model can call the caller's MCP tools, but the client receives only the model's text. An error response is a
/// problem that also has OpenAI's `error` field. If a tool may already have run, the error response has the header
/// `x-should-retry: false`.
#[utoipa::path(post, path = "/v1/chat/completions", tag = "OpenAI", request_body = ChatRequest,
    responses((status = OK, description = "Returns a chat completion in OpenAI's format, or a stream of its chunks.",
        content((Object = "application/json"), (Object = "text/event-stream")))))]
async fn create_chat_completion(
    gateway: State<Arc<Gateway>>,
    caller: Result<TenantAuth>,
    options: RequestOptions,
    chat: Result<JsonBody<ChatRequest, PAYLOAD_LIMIT>>,
) -> Response {
    let respond = async {
        let TenantAuth(caller) = caller?;
        let JsonBody(chat) = chat?;
        let key = options.idempotency_key.as_deref();
        let is_streamed = chat.stream == Some(true);
        let wants_usage = chat.wants_usage();
        let request = chat.into_run()?;
        context::release_memory();

        if is_streamed {
            let model = request.model.clone();
            let (id, events) = gateway.runs.stream(&caller, request, key).await?;
            let chunks = completion::chunks(events, &id, model, wants_usage);
            return Ok(([(RUN_ID, id.to_string())], sse::respond(chunks)).into_response());
        }

        let run = gateway.runs.create(&caller, request, key).await?;
        Ok(([(RUN_ID, run.id.to_string())], run_response(run)).into_response())
    };
    respond.await.unwrap_or_else(|Problem(error)| error_response(*error))
}

fn run_response(run: Run) -> Response {
    let error = match (run.status, run.error.clone()) {
        (RunStatus::Completed, _) => return Json(completion::from_run(&run)).into_response(),
        (_, Some(failure)) => failure,
        (RunStatus::Cancelled, _) => completion::cancelled(),
        (RunStatus::RequiresAction, _) => {
            let detail = format!("the run waits for its actions: answer them, then GET /v1/runs/{}", run.id);
            let mut failure = Failure::from(Error::new(Code::ActionRequired, detail));
            failure.actions = run.actions;
            failure
        }
        _ => {
            let detail = format!("this node is stopping; GET /v1/runs/{} follows the run", run.id);
            Error::new(Code::Unavailable, detail).into()
        }
    };

    // OpenAI's clients retry errors, and a retry starts a second run. Forbid that unless this run has failed without
    // any tool having had an effect.
    let has_effects =
        run.tool_calls.iter().any(|call| call.error.as_ref().is_none_or(|it| it.dispatched == Some(true)));
    let no_retry = (has_effects || run.status != RunStatus::Failed).then_some([("x-should-retry", "false")]);
    (no_retry, error_response(error)).into_response()
}
