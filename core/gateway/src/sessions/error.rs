//! Turns the MCP client's errors into the gateway's, and feeds them to the circuit breakers.

use toolway_mcp::ErrorKind;

use super::session::LiveSession;
use crate::base::{Code, Error};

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
    /// unavailable. Call it once for each error.
    pub(crate) fn explain(&self, cause: toolway_mcp::Error) -> SessionError {
        let mut error = self.refused_credential(&cause).unwrap_or_else(|| self.server.failure(&cause, &self.scrubber));
        if error.code == Code::UpstreamUnavailable {
            self.count_failure(&cause, &error);
        }
        if let Some(wait) = cause.retry_after() {
            error = error.with_retry_after(wait);
        }
        SessionError { error, cause: Some(cause) }
    }

    /// The error to report if the server has refused a stored credential. Lack of a scope is no such refusal.
    fn refused_credential(&self, cause: &toolway_mcp::Error) -> Option<Error> {
        if cause.challenge()?.lacks_scope {
            return None;
        }
        let credentials = self.credentials.lock().in_use.clone()?;
        credentials.refused(&self.scrubber.scrub(&cause.to_string()))
    }

    fn count_failure(&self, cause: &toolway_mcp::Error, error: &Error) {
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
                let has_opened = self.status_breaker.record_failure(&refusal, cause.retry_after());
                if has_opened {
                    let session = &*self.id;
                    tracing::warn!(tenant, server, session, %status, "circuit breaker opened: a server is failing");
                }
            }
            _ => {}
        }
    }
}
