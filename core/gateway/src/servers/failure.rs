//! Tells a caller what went wrong at a server, without the server's secrets.

use http::StatusCode;
use toolway_mcp::{ErrorKind, RawJson};

use super::LiveServer;
use crate::{Code, Error};

impl LiveServer {
    /// The failure of connecting, listing or reading, all of which are safe to repeat.
    pub(crate) fn failure(&self, error: &toolway_mcp::Error) -> Error {
        let (code, advice) = match error.kind() {
            ErrorKind::Network(toolway_egress::Error::Denied(_)) => (Code::EgressDenied, ""),
            ErrorKind::Status(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, _) => {
                let has_credential = self.settings.auth.is_some();
                (
                    Code::AuthorizationRequired,
                    if has_credential { "; check its `auth`" } else { "; it may need `auth`" },
                )
            }
            ErrorKind::Status(StatusCode::NOT_FOUND | StatusCode::METHOD_NOT_ALLOWED, _) => {
                (Code::UpstreamUnavailable, "; check the URL's path, which is often /mcp or /sse")
            }
            ErrorKind::Status(status, _) if status.is_server_error() || *status == StatusCode::TOO_MANY_REQUESTS => {
                (Code::UpstreamUnavailable, "")
            }
            ErrorKind::Status(..) | ErrorKind::Rpc(_) | ErrorKind::Protocol(_) | ErrorKind::Unsupported(_) => {
                (Code::UpstreamError, "")
            }
            ErrorKind::Timeout(_) => (Code::Timeout, "; `timeout_seconds` sets the limit"),
            ErrorKind::TooLarge(_) => (Code::ResultTooLarge, ""),
            ErrorKind::Closed(_) if self.settings.url.is_none() => {
                (Code::UpstreamUnavailable, "; `check` shows its stderr")
            }
            _ => (Code::UpstreamUnavailable, ""),
        };
        let detail = format!("server `{}`: {}{advice}", self.name, self.settings.scrub(&error.to_string()));
        let upstream = error.rpc().and_then(|rpc| RawJson::parse(self.settings.scrub(rpc.as_json().as_str())).ok());
        Error::new(code, detail).with(|failure| failure.upstream = upstream)
    }

    /// The failure of a tool call, which may have run.
    pub(crate) fn call_failure(&self, error: &toolway_mcp::Error) -> Error {
        let failure = self.failure(error).dispatched(error.dispatched());
        let is_unknown = failure.code == Code::UpstreamUnavailable || matches!(error.kind(), ErrorKind::Protocol(_));
        if !error.dispatched() || !is_unknown {
            return failure;
        }
        failure.with(|failure| {
            failure.code = Code::OutcomeUnknown;
            failure.detail.push_str(". The tool may have run, so it was not sent again");
        })
    }
}
