//! Turns the MCP client's errors into the gateway's, and feeds them to the circuit breakers and the
//! server's health.

use toolway_mcp::ErrorKind;

use super::session::LiveSession;
use crate::{
    base::{Code, Error},
    health::RequestKind,
    settings::HealthError,
};

/// Why a session could not connect, or why a request on it failed.
#[derive(Clone)]
pub(crate) struct SessionError {
    /// What the caller is told. Secrets have been scrubbed from it.
    pub(crate) error: Error,
    /// The MCP client's own error. `None` if the gateway failed or gave up by itself.
    pub(crate) cause: Option<toolway_mcp::Error>,
}

impl From<Error> for SessionError {
    fn from(error: Error) -> Self {
        Self { error, cause: None }
    }
}

impl From<SessionError> for Error {
    fn from(failure: SessionError) -> Self {
        failure.error
    }
}

impl SessionError {
    /// The cause, without any text of the server's own. That text can name the end user.
    pub(super) fn cause_for_log(&self) -> Option<String> {
        match self.cause.as_ref()?.kind() {
            ErrorKind::Network(_) | ErrorKind::Spawn(_) | ErrorKind::Timeout(_) => Some(self.error.detail.clone()),
            ErrorKind::Status(status, _) => Some(format!("HTTP {status}")),
            ErrorKind::Closed(_) => Some("the server closed the connection, or its process ended".into()),
            _ => None,
        }
    }
}

impl LiveSession {
    /// Converts an error of the MCP client, and counts it in a circuit breaker if it shows that the server is
    /// unavailable. Call it once for each error. `user` has made the request, and is empty if no end user has.
    pub(super) fn explain_for(&self, user: &str, cause: toolway_mcp::Error) -> SessionError {
        let mut error = self.refused_credential(&cause).unwrap_or_else(|| self.server.failure(&cause, &self.scrubber));
        if error.code == Code::UpstreamUnavailable {
            self.count_failure(user, &cause, &error);
        }
        if let Some(wait) = cause.retry_after() {
            error = error.with_retry_after(wait);
        }
        SessionError { error, cause: Some(cause) }
    }

    /// Counts a request's failure against the server's health, if it is the server's. A missing or refused credential is
    /// not, nor is a result that is too large or a node that is full.
    pub(crate) fn report_failure(&self, request: RequestKind, failure: &SessionError) {
        let code = failure.error.code;
        let has_answered =
            failure.cause.as_ref().is_some_and(|cause| cause.rpc().is_some()) && self.open_connection().is_some();
        let is_servers =
            matches!(code, Code::UpstreamUnavailable | Code::UpstreamError | Code::Timeout | Code::EgressDenied);
        let is_about_credential =
            failure.cause.as_ref().is_some_and(|cause| matches!(cause.kind(), ErrorKind::Credential(_)));
        if !is_servers || has_answered || is_about_credential || self.closing.is_cancelled() {
            return;
        }

        let detail = match &failure.cause {
            Some(_) => failure
                .cause_for_log()
                .unwrap_or_else(|| "its answers are not valid MCP, or it refuses to connect".into()),
            None => failure.error.detail.clone(),
        };
        self.health.record_failure(request, HealthError { code, detail });
    }

    /// The error to report if the server has refused a stored credential. Lack of a scope is no such refusal.
    fn refused_credential(&self, cause: &toolway_mcp::Error) -> Option<Error> {
        if cause.challenge()?.lacks_scope {
            return None;
        }
        let credentials = self.credentials.lock().in_use.clone()?;
        credentials.refused(&self.scrubber.scrub(&cause.to_string()))
    }

    fn count_failure(&self, user: &str, cause: &toolway_mcp::Error, error: &Error) {
        let tenant = &*self.tenant_name;
        let server = &*self.server.name;
        match cause.kind() {
            ErrorKind::Network(network) if !network.dispatched() => {
                let has_opened = self.network_breaker.record_failure(&error.detail, None);
                if has_opened {
                    tracing::warn!(
                        tenant,
                        server,
                        cause = error.detail,
                        "circuit breaker opened: cannot reach a server"
                    );
                }
            }
            ErrorKind::Status(status, _) => {
                let refusal = format!("server `{server}`: it answered HTTP {status}");
                let has_opened = self.status_breakers.record_failure(user, &refusal, cause.retry_after());
                if has_opened {
                    let session = &*self.id;
                    tracing::warn!(tenant, server, session, %status, "circuit breaker opened: a server is failing");
                }
            }
            _ => {}
        }
    }
}
