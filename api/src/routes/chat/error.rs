//! Errors in a form that OpenAI's clients understand.

use axum::response::{IntoResponse, Response};
use serde_json::json;
use toolway_gateway::{Failure, mcp::RawJson};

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
