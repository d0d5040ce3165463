//! The gateway's errors, in MCP's words. Each carries the problem's own fields under `toolway/error`.

use serde_json::json;
use toolway_mcp::{RawJson, RpcError};

use crate::{Code, Error};

const KEY: &str = "toolway/error";

/// Clients show only the message, so the link has to be in it.
fn sentence(error: &Error) -> String {
    match &error.authorization_url {
        Some(url) => error.detail.replace("`authorization_url`", url),
        None => error.detail.clone(),
    }
}

/// The error of a server, or of a client's headers, that is to reach the client as it is.
fn verbatim(error: &Error) -> Option<RpcError> {
    let rpc = RpcError::from_json(error.upstream.clone()?);
    // From a server, these are about our own request. The client would look for the fault in its own.
    let is_ours = matches!(rpc.code(), RpcError::HEADER_MISMATCH | RpcError::UNSUPPORTED_VERSION);
    (error.code == Code::InvalidRequest || !is_ours).then_some(rpc)
}

fn is_misaddressed(error: &Error) -> bool {
    matches!(error.code, Code::NotFound | Code::InvalidRequest)
}

pub(super) fn of_headers(mismatch: RpcError) -> Error {
    Error::invalid(mismatch.message()).with(|failure| failure.upstream = Some(mismatch.as_json().clone()))
}

pub(super) fn rpc_error(error: Error) -> RpcError {
    verbatim(&error).unwrap_or_else(|| {
        let code = if is_misaddressed(&error) { RpcError::INVALID_PARAMS } else { RpcError::INTERNAL };
        RpcError::new(code, sentence(&error)).with_data([(KEY, RawJson::of(&error))].into_iter().collect())
    })
}

/// A call's failure as a result, which a model gets to read. A request that names no tool stays an error.
pub(super) fn as_tool_result(error: Error) -> Result<RawJson, Error> {
    if is_misaddressed(&error) || verbatim(&error).is_some() {
        return Err(error);
    }
    let result = RawJson::of(&json!({"content": [{"type": "text", "text": sentence(&error)}], "isError": true}));
    Ok(with_meta(&result, KEY, RawJson::of(&error)))
}

pub(super) fn with_meta(result: &RawJson, key: &str, value: RawJson) -> RawJson {
    let meta = result.get("_meta").filter(RawJson::is_object).unwrap_or(RawJson::empty_object());
    result.with("_meta", Some(meta.with(key, Some(value))))
}
