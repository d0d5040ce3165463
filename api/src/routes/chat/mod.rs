//! A front on runs for an unchanged OpenAI client.

mod completion;
mod request;

use axum::{
    Json,
    extract::State,
    response::{IntoResponse, Response},
};
use serde_json::json;
use toolway_gateway::{
    Code, Error,
    mcp::RawJson,
    providers::ModelList,
    runs::{Run, RunStatus},
};
use utoipa_axum::routes;

use self::request::ChatRequest;
use super::Routes;
use crate::{
    body::{Object, PAYLOAD},
    context,
    extract::{As, Node, Wishes},
    problem::{self, Problem, Result},
    reply::RUN_ID,
    sse,
};

pub(super) fn routes() -> Routes {
    Routes::default().routes(routes!(create_chat_completion)).routes(routes!(list_models))
}

/// List the providers' models
#[utoipa::path(get, path = "/v1/models", tag = "OpenAI",
    responses((status = OK, description = "The models.", body = ModelList)))]
async fn list_models(gateway: State<Node>, As(caller): As) -> Result<Json<ModelList>> {
    Ok(Json(gateway.list_models(&caller).await?))
}

/// Run a tool loop as a chat completion
///
/// The model gets the caller's MCP tools, and the client sees only its text. A problem also has OpenAI's `error`
/// member, and has `x-should-retry: false` once a tool may have run.
#[utoipa::path(post, path = "/v1/chat/completions", tag = "OpenAI", request_body = ChatRequest,
    responses((status = OK, description = "OpenAI's chat completion, or its chunks.",
        content((Object = "application/json"), (Object = "text/event-stream")))))]
async fn create_chat_completion(
    gateway: State<Node>,
    caller: Result<As>,
    wishes: Wishes,
    chat: Result<Object<ChatRequest, PAYLOAD>>,
) -> Response {
    let respond = async {
        let (As(caller), Object(chat), key) = (caller?, chat?, wishes.idempotency_key.as_deref());
        let (is_streamed, wants_usage) = (chat.stream == Some(true), chat.wants_usage());
        let request = chat.into_run()?;
        if is_streamed {
            let model = request.model.clone();
            let (id, frames) = gateway.stream_run(&caller, request, key).await?;
            let chunks = completion::chunks(frames, id.clone(), model, wants_usage);
            return Ok(([(RUN_ID, id)], sse::respond(chunks)).into_response());
        }
        let run = gateway.create_run(&caller, request, key).await?;
        Ok(([(RUN_ID, run.id.clone())], answer(run)).into_response())
    };
    respond.await.unwrap_or_else(|Problem(error)| refusal(error))
}

fn answer(run: Run) -> Response {
    let error = match (run.status, run.error.clone()) {
        (RunStatus::Completed, _) => return Json(completion::whole(&run)).into_response(),
        (_, Some(failure)) => failure.into(),
        (RunStatus::Cancelled, _) => Error::new(Code::Cancelled, "the run was cancelled"),
        (RunStatus::RequiresAction, _) => {
            let detail = format!("the run waits for its actions: answer them, then GET /v1/runs/{}", run.id);
            let mut failure = Error::new(Code::ActionRequired, detail).into_failure();
            failure.actions = run.actions;
            failure.into()
        }
        _ => Error::new(Code::Unavailable, format!("this node is stopping; GET /v1/runs/{} follows the run", run.id)),
    };
    // The client would otherwise start a second run, beside or after one that has had its effects.
    let has_effects =
        run.tool_calls.iter().any(|call| call.error.as_ref().is_none_or(|it| it.dispatched == Some(true)));
    let no_retry = (has_effects || run.status != RunStatus::Failed).then_some([("x-should-retry", "false")]);
    (no_retry, refusal(error)).into_response()
}

/// A problem, with the member that OpenAI's clients read.
fn document(error: Error, request_id: String) -> RawJson {
    let inner = RawJson::of(&json!({"message": error.detail, "type": error.code, "code": error.code}));
    problem::document(error, request_id).members().into_iter().chain([("error".into(), inner)]).collect()
}

fn refusal(error: Error) -> Response {
    let body = document(error.clone(), context::request_id());
    Problem(error).into_response().map(|_| body.as_bytes().clone().into())
}
