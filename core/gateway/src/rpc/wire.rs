//! What both ends of an RPC agree on: the path, the envelope of a request, and the forms of a refusal.

use std::{sync::Arc, time::Duration};

use axum::response::{IntoResponse, Response};
use http::{HeaderName, StatusCode};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use toolway_mcp::RawJson;

use crate::{
    access::StoredCaller,
    base::{Code, Error, LoginNeeded, Name, NodeId, Trail, Violation, json},
};

/// Every RPC's path begins with this, after the leading slash.
pub(crate) const PATH: &str = "rpc/1/";
/// A header of a reply. It says that the request's server needs no session, so the sender may call that server itself.
pub(crate) const STATELESS: HeaderName = HeaderName::from_static("toolway-stateless");
/// The request has run and failed. The body is a [`WireError`].
pub(super) const FAILED: StatusCode = StatusCode::UNPROCESSABLE_ENTITY;
/// The request has not run. The body is a [`Declined`].
pub(super) const DECLINED: StatusCode = StatusCode::MISDIRECTED_REQUEST;

/// The body of a request.
#[derive(Serialize, Deserialize)]
pub(crate) struct Envelope<T> {
    pub(crate) caller: StoredCaller,
    /// The time since the sender last saw a change. It is a duration, so that the nodes' clocks need not agree.
    pub(crate) changed_ms_ago: Option<u64>,
    /// For a request that needs a session: the session's server.
    pub(crate) server: Option<Name>,
    /// The toolsets through which the caller uses that server, the outermost first.
    pub(crate) toolsets: Vec<Name>,
    /// Whether the receiver may close another session to make room for that one.
    pub(crate) may_evict: bool,
    pub(crate) request: T,
}

/// Why a node has not run a request.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Declined {
    /// This other node holds the session. `None` means that the session is just moving between nodes.
    Owned(Option<NodeId>),
    /// The node has no room, or cannot reach the database.
    Refused(WireError),
    /// The node takes no new work.
    Draining,
    /// The node cannot be reached, or does not understand the request.
    Unreachable,
}

/// The receiver's answer to a request that has no output.
pub(crate) enum Refusal {
    /// The request has not run, so the sender may try another node.
    Declined(Declined),
    /// This error is the request's outcome.
    Failed(Error),
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        match self {
            Self::Declined(why) => (DECLINED, json::to_text(&why)).into_response(),
            Self::Failed(error) => (FAILED, json::to_text(&WireError::from(error))).into_response(),
        }
    }
}

/// An [`Error`] in the form in which it is sent to another node.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct WireError(Box<WireDetails>);

#[derive(Clone, Serialize, Deserialize)]
struct WireDetails {
    code: Code,
    detail: String,
    retryable: bool,
    retry_after_seconds: Option<u64>,
    violations: Vec<Violation>,
    upstream: Option<RawJson>,
    rule: Option<String>,
    trail: Trail,
    login: Option<WireLogin>,
}

/// A [`LoginNeeded`] with a duration in place of its instant, which would mean nothing to another process.
#[derive(Clone, Serialize, Deserialize)]
struct WireLogin {
    owner: String,
    url: Option<String>,
    tried_ago: Duration,
    timeout: Duration,
}

impl From<Error> for WireError {
    fn from(error: Error) -> Self {
        let error = error.into_details();
        let login = error.login.map(|login| WireLogin {
            owner: login.owner.clone(),
            url: login.url.clone(),
            tried_ago: login.tried_at.elapsed(),
            timeout: login.timeout,
        });
        Self(Box::new(WireDetails {
            code: error.code,
            detail: error.detail,
            retryable: error.retryable,
            retry_after_seconds: error.retry_after_seconds,
            violations: error.violations,
            upstream: error.upstream,
            rule: error.rule,
            trail: error.trail,
            login,
        }))
    }
}

impl WireError {
    /// `sent_at` is when the request that has failed was sent.
    pub(crate) fn into_error(self, sent_at: Instant) -> Error {
        let wire = *self.0;
        let error = Error::new(wire.code, wire.detail)
            .with_retryable(wire.retryable)
            .with_violations(wire.violations)
            .with_upstream(wire.upstream)
            .with_rule(wire.rule)
            .with_trail(wire.trail)
            .with_login(wire.login.map(|login| Arc::new(login.into_needed(sent_at))));
        match wire.retry_after_seconds {
            Some(seconds) => error.with_retry_after(Duration::from_secs(seconds)),
            None => error,
        }
    }
}

impl WireLogin {
    /// The reply's time in transit is unknown, so `tried_at` is never put later than `sent_at`. A time that is too
    /// early costs one more try at worst, while one that is too late could miss a new credential.
    fn into_needed(self, sent_at: Instant) -> LoginNeeded {
        let latest = Instant::now().checked_sub(self.tried_ago).unwrap_or(sent_at);
        LoginNeeded { owner: self.owner, url: self.url, tried_at: latest.min(sent_at), timeout: self.timeout }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    fn round_trip(error: Error, sent_at: Instant) -> Error {
        let text = json::to_text(&WireError::from(error));
        serde_json::from_str::<WireError>(&text).unwrap().into_error(sent_at)
    }

    #[test]
    fn an_error_arrives_with_all_its_details() {
        let error = Error::new(Code::RateLimited, "slow down")
            .with_retryable(false)
            .with_retry_after(Duration::from_secs(3))
            .with_violations(vec![Violation { pointer: "/a".into(), detail: "is missing".into() }])
            .with_rule(Some("no".into()))
            .with_trail(Trail { rules: vec!["no".into()], arguments: None })
            .with_upstream(Some(RawJson::of(&[1])));
        assert_eq!(format!("{:?}", round_trip(error.clone(), Instant::now())), format!("{error:?}"));
    }

    #[tokio::test(start_paused = true)]
    async fn a_login_counts_as_tried_no_later_than_its_request_was_sent() {
        let sent_at = Instant::now();
        advance(Duration::from_secs(1)).await;
        let login = LoginNeeded { owner: "ann".into(), url: None, tried_at: Instant::now(), timeout: Duration::ZERO };
        let error = Error::new(Code::AuthorizationRequired, "").with_login(Some(Arc::new(login)));

        assert_eq!(round_trip(error, sent_at).login.as_ref().unwrap().tried_at, sent_at);
    }
}
