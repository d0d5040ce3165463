//! The client's error type, and JSON-RPC error objects.

use std::{sync::Arc, time::Duration};

use http::StatusCode;
use serde_json::json;

use crate::{
    RawJson,
    auth::{Challenge, Unauthorized},
};

/// Why a request failed, and whether the server may have acted on it.
///
/// Every way to build one states the second part. It has no default, because a wrong "not sent" lets a caller run a
/// tool twice.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{kind}")]
pub struct Error {
    kind: ErrorKind,
    dispatched: bool,
    challenge: Option<Arc<Challenge>>,
    retry_after_seconds: Option<u16>,
}

/// The cause of an [`Error`].
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The egress guard refused the address, or the network failed.
    #[error(transparent)]
    Network(toolway_egress::Error),
    /// The command could not be started.
    #[error("cannot start {0}")]
    Spawn(String),
    /// The server answered with this HTTP status and no JSON-RPC error. The string is the start of the body.
    #[error("the server answered HTTP {0}{colon}{1}", colon = if .1.is_empty() { "" } else { ": " })]
    Status(StatusCode, String),
    /// The connection's [`Authorizer`](crate::oauth::Authorizer) has no token that the server accepts.
    #[error("{0}")]
    Credential(Unauthorized),
    /// The server answered with a JSON-RPC error.
    #[error(transparent)]
    Rpc(RpcError),
    /// The server no longer knows this connection's session. A new connection may succeed.
    #[error("the server has forgotten the session")]
    SessionLost,
    /// The connection ended, for this reason.
    #[error("{0}")]
    Closed(String),
    /// Neither an answer nor progress came for this long.
    #[error("the server did not answer within {0:?}")]
    Timeout(Duration),
    /// The answer is longer than this many bytes.
    #[error("the answer is larger than the limit of {0} bytes")]
    TooLarge(usize),
    /// The server broke the protocol in this way.
    #[error("{0}")]
    Protocol(String),
    /// The server needs something that the client did not give, or lacks something that the client needs.
    #[error("{0}")]
    Unsupported(String),
}

impl Error {
    /// The cause.
    pub fn kind(&self) -> &ErrorKind {
        &self.kind
    }

    /// Whether the server may have acted on the request. If not, it is safe to send again.
    pub fn dispatched(&self) -> bool {
        self.dispatched
    }

    /// The server's JSON-RPC error, if that is the cause.
    pub fn rpc(&self) -> Option<&RpcError> {
        match &self.kind {
            ErrorKind::Rpc(error) => Some(error),
            _ => None,
        }
    }

    /// The server's `WWW-Authenticate` challenge, if it refused the request for a missing or insufficient token.
    pub fn challenge(&self) -> Option<&Challenge> {
        self.challenge.as_deref()
    }

    /// The `Retry-After` delay of a 429 or 503 response.
    pub fn retry_after(&self) -> Option<Duration> {
        self.retry_after_seconds.map(|seconds| Duration::from_secs(seconds.into()))
    }

    /// Adds the challenge and the `Retry-After` of the response that has caused the error.
    #[must_use]
    pub fn with_advice(self, challenge: Option<Challenge>, retry_after_seconds: Option<u16>) -> Self {
        Self { challenge: challenge.map(Arc::new), retry_after_seconds, ..self }
    }

    /// Marks the error as safe to retry. Only for a failed handshake, which makes the server do no work.
    pub(crate) fn into_not_sent(self) -> Self {
        Self { dispatched: false, ..self }
    }

    pub(crate) fn has_code(&self, code: i64) -> bool {
        self.rpc().is_some_and(|error| error.code() == code)
    }

    /// Marks the error as unsafe to retry, because an earlier step of the same request may have reached the server.
    #[must_use]
    pub fn into_maybe_sent(self) -> Self {
        Self { dispatched: true, ..self }
    }
}

impl ErrorKind {
    /// Makes the error of a request on which the server has certainly not acted, so that it is safe to send again.
    pub fn not_sent(self) -> Error {
        self.maybe_sent_if(false)
    }

    /// Makes the error of a request on which the server may have acted.
    pub fn maybe_sent(self) -> Error {
        self.maybe_sent_if(true)
    }

    /// Makes the error of a request on which the server may have acted if `dispatched` is true.
    pub fn maybe_sent_if(self, dispatched: bool) -> Error {
        Error { kind: self, dispatched, challenge: None, retry_after_seconds: None }
    }
}

/// An egress error already states whether its request may have been sent.
impl From<toolway_egress::Error> for Error {
    fn from(error: toolway_egress::Error) -> Self {
        let dispatched = error.dispatched();
        ErrorKind::Network(error).maybe_sent_if(dispatched)
    }
}

/// A JSON-RPC error object, with every field that its sender wrote.
#[derive(Clone, Debug, thiserror::Error)]
#[error("the server answered with error {}: {}", self.code(), self.message())]
pub struct RpcError(pub(crate) RawJson);

impl RpcError {
    /// The message is not JSON.
    pub const PARSE_ERROR: i64 = -32700;
    /// The message is not a request that can be served.
    pub const INVALID_REQUEST: i64 = -32600;
    /// The method does not exist.
    pub const METHOD_NOT_FOUND: i64 = -32601;
    /// The parameters are invalid. The modern revision also uses this code for a resource that does not exist.
    pub const INVALID_PARAMS: i64 = -32602;
    /// The server failed.
    pub const INTERNAL: i64 = -32603;
    /// A resource does not exist, in the legacy revisions.
    pub const RESOURCE_NOT_FOUND: i64 = -32002;
    /// The request's HTTP headers do not match its body.
    pub const HEADER_MISMATCH: i64 = -32020;
    /// The server does not speak the request's revision.
    pub const UNSUPPORTED_VERSION: i64 = -32022;

    /// An error without `data`.
    pub fn new(code: i64, message: impl AsRef<str>) -> Self {
        Self(RawJson::of(&json!({"code": code, "message": message.as_ref()})))
    }

    /// Wraps an error object that a client or server sent, without checking or changing it.
    pub fn from_json(object: RawJson) -> Self {
        Self(object)
    }

    /// Sets the error's `data`.
    #[must_use]
    pub fn with_data(self, data: RawJson) -> Self {
        Self(self.0.with("data", Some(data)))
    }

    /// Replaces the error's code.
    #[must_use]
    pub(crate) fn with_code(self, code: i64) -> Self {
        Self(self.0.with("code", Some(RawJson::of(&code))))
    }

    /// The error for parameters that are wrong.
    pub fn invalid_params(message: impl AsRef<str>) -> Self {
        Self::new(Self::INVALID_PARAMS, message)
    }

    /// The error for a method that a server does not have.
    pub fn method_not_found(method: &str) -> Self {
        Self::new(Self::METHOD_NOT_FOUND, format!("unknown method {}", excerpt(method)))
    }

    /// The code, or 0 if the sender gave none.
    pub fn code(&self) -> i64 {
        self.0.field("code").unwrap_or_default()
    }

    /// The message, cut to 500 characters.
    pub fn message(&self) -> String {
        excerpt(&self.0.field("message").unwrap_or_else(|| self.0.to_string()))
    }

    /// The whole error object.
    pub fn as_json(&self) -> &RawJson {
        &self.0
    }
}

/// Cuts a server's text to 500 characters, for use in an error message. The cut is marked with `…`, so that whoever
/// masks secrets can still recognize one that was cut in two.
pub fn excerpt(text: &str) -> String {
    let text = text.trim();
    text.char_indices().nth(500).map_or_else(|| text.to_owned(), |(end, _)| format!("{}…", &text[..end]))
}
