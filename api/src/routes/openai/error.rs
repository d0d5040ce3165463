//! Errors in a form that OpenAI's clients understand.

use axum::response::{IntoResponse, Response};
use serde_json::json;
use toolway_gateway::{
    Code, Error, Failure,
    actions::{Action, ActionKind},
    mcp::RawJson,
    runs::{Run, RunStatus},
};

use crate::{
    context,
    problem::{self, Problem},
};

/// Serializes an error as a problem, and adds the `error` field that OpenAI's clients read.
pub(super) fn error_json(error: Failure, request_id: String) -> RawJson {
    let openai_error = RawJson::of(&json!({"message": error.detail, "type": error.code, "code": error.code}));
    problem::to_json(error, request_id).members().into_iter().chain([("error".into(), openai_error)]).collect()
}

/// Responds with the status and headers of a problem, and with the body from [`error_json`].
pub(super) fn error_response(error: Failure) -> Response {
    let body = error_json(error.clone(), context::request_id());
    Problem::from(error).into_response().map(|_| body.as_bytes().clone().into())
}

/// The response for a run that has not completed.
pub(super) fn unfinished_response(run: Run) -> Response {
    // OpenAI's clients retry errors, and a retry starts a second run. Forbid that unless it may help, and no tool of
    // this run has had an effect.
    let has_effects =
        run.tool_calls.iter().any(|call| call.error.as_ref().is_none_or(|it| it.dispatched == Some(true)));
    let may_help = run.status == RunStatus::Failed && run.error.as_ref().is_some_and(|error| error.retryable);
    let no_retry = (has_effects || !may_help).then_some([("x-should-retry", "false")]);
    let failure = match (run.status, &run.error) {
        (_, Some(failure)) => of_failed_run(failure.clone()),
        (RunStatus::Cancelled, _) => cancelled(),
        (RunStatus::RequiresAction, _) => action_required(run),
        _ => {
            let detail = format!("this node is stopping; GET /v1/runs/{} follows the run", run.id);
            Error::new(Code::Unavailable, detail).into()
        }
    };
    (no_retry, error_response(failure)).into_response()
}

/// If the provider has refused something that the client sent, or limits its rate, the client gets the status that it
/// would get from OpenAI.
pub(super) fn of_failed_run(mut failure: Failure) -> Failure {
    if failure.code == Code::UpstreamError {
        failure.code = match failure.upstream.as_ref().and_then(|upstream| upstream.field::<u16>("code")) {
            Some(429) => Code::RateLimited,
            _ if !failure.errors.is_empty() => Code::InvalidRequest,
            Some(400 | 413 | 422) if !failure.retryable => Code::InvalidRequest,
            Some(404) => Code::NotFound,
            _ => Code::UpstreamError,
        };
    }
    failure
}

pub(super) fn cancelled() -> Failure {
    Error::new(Code::Cancelled, "the run was cancelled").into()
}

/// A client may show nothing but the message, so that says what the run waits for.
pub(super) fn action_required(run: Run) -> Failure {
    let awaited: Vec<_> = run.actions.iter().map(describe).collect();
    let detail =
        format!("the run waits for its actions ({}): answer them, then GET /v1/runs/{}", awaited.join("; "), run.id);
    let mut failure = Failure::from(Error::new(Code::ActionRequired, detail));
    failure.actions = run.actions;
    failure
}

fn describe(Action { id, kind, server, tool, authorization_url, .. }: &Action) -> String {
    match (kind, authorization_url) {
        (ActionKind::Approval, _) => format!("{id}, an approval of `{server}.{}`", tool.as_deref().unwrap_or_default()),
        (ActionKind::Authorization, Some(url)) => format!("{id}, a login to `{server}` at {url}"),
        (ActionKind::Authorization, None) => format!("{id}, a credential for `{server}`"),
        _ => format!("{id}, a question from `{server}`"),
    }
}
