//! Turns the gateway's errors into MCP's. Each one carries the whole [`Failure`] under `toolway/error`.

use serde_json::json;
use toolway_mcp::{RawJson, RpcError};

use crate::{
    base::{Code, Error},
    failure::{CallError, Failure},
};

const FAILURE_KEY: &str = "toolway/error";

/// Why an MCP request has failed.
#[derive(Debug)]
pub(super) enum RequestError {
    Call(CallError),
    /// No tool call was made.
    Other(Error),
}

impl From<CallError> for RequestError {
    fn from(error: CallError) -> Self {
        Self::Call(error)
    }
}

impl From<Error> for RequestError {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

impl RequestError {
    fn error(&self) -> &Error {
        match self {
            Self::Call(call) => &call.error,
            Self::Other(error) => error,
        }
    }

    pub(super) fn code(&self) -> Code {
        self.error().code
    }

    /// Whether the request itself is at fault: it is malformed, or names something that does not exist.
    fn is_bad_request(&self) -> bool {
        matches!(self.code(), Code::NotFound | Code::InvalidRequest)
    }

    /// The JSON-RPC error that is to reach the client unchanged: a server's own, or one about the client's headers.
    fn verbatim(&self) -> Option<RpcError> {
        let rpc = RpcError::from_json(self.error().upstream.clone()?);
        // From a server, these two are about the gateway's request. The client would look for the fault in its own.
        let is_about_transport = matches!(rpc.code(), RpcError::HEADER_MISMATCH | RpcError::UNSUPPORTED_VERSION);
        (self.code() == Code::InvalidRequest || !is_about_transport).then_some(rpc)
    }

    /// Clients show only the message, so the link at which to sign in has to be in it.
    fn message(&self) -> String {
        let error = self.error();
        match error.authorization_url() {
            Some(url) => error.detail.replace("`authorization_url`", url),
            None => error.detail.clone(),
        }
    }

    fn into_json(self) -> RawJson {
        RawJson::of(&match self {
            Self::Call(error) => Failure::from(error),
            Self::Other(error) => Failure::from(error),
        })
    }

    /// Reports a failed `tools/call` as a result with `isError`, which a model gets to read. A bad request and a
    /// server's own JSON-RPC error stay errors.
    pub(super) fn into_tool_result(self) -> Result<RawJson, Self> {
        if self.is_bad_request() || self.verbatim().is_some() {
            return Err(self);
        }
        Ok(self.into_error_result())
    }

    /// A result with `isError`, whatever the error is.
    pub(super) fn into_error_result(self) -> RawJson {
        let result = RawJson::of(&json!({"content": [{"type": "text", "text": self.message()}], "isError": true}));
        with_meta(&result, FAILURE_KEY, self.into_json())
    }
}

pub(super) fn to_rpc_error(error: impl Into<RequestError>) -> RpcError {
    let error = error.into();
    error.verbatim().unwrap_or_else(|| {
        let code = if error.is_bad_request() { RpcError::INVALID_PARAMS } else { RpcError::INTERNAL };
        RpcError::new(code, error.message()).with_data([(FAILURE_KEY, error.into_json())].into_iter().collect())
    })
}

/// Adds a member to a result's `_meta`.
pub(super) fn with_meta(result: &RawJson, key: &str, value: RawJson) -> RawJson {
    let meta = result.get("_meta").filter(RawJson::is_object).unwrap_or(RawJson::empty_object());
    result.with("_meta", Some(meta.with(key, Some(value))))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_header_mismatch(code: Code) -> Error {
        let mismatch = RpcError::new(RpcError::HEADER_MISMATCH, "the headers differ");
        Error::new(code, "no").with_upstream(Some(mismatch.as_json().clone()))
    }

    #[test]
    fn a_failed_call_is_a_result_that_says_whether_it_was_sent() {
        let result = RequestError::from(CallError::interrupted()).into_tool_result().unwrap();
        let failure = result.get("_meta").unwrap().get(FAILURE_KEY).unwrap();
        assert_eq!([result.field("isError"), failure.field("dispatched")], [Some(true), Some(true)]);
    }

    #[test]
    fn an_unknown_tool_stays_an_error() {
        let error = RequestError::from(Error::not_found("tool", "x")).into_tool_result().unwrap_err();
        assert_eq!(to_rpc_error(error).code(), RpcError::INVALID_PARAMS);
    }

    #[test]
    fn a_header_mismatch_is_passed_on_only_if_it_is_the_clients() {
        let codes =
            [Code::InvalidRequest, Code::UpstreamError].map(|code| to_rpc_error(with_header_mismatch(code)).code());
        assert_eq!(codes, [RpcError::HEADER_MISMATCH, RpcError::INTERNAL]);
    }
}
