//! An error as a failed call or run keeps it in Postgres.

use serde::{Deserialize, Serialize};
use toolway_mcp::RawJson;

use super::CallError;
use crate::base::{CallId, Code, Error, Violation};

/// Its serde form is a released format. Optional fields may be added, and nothing else may change.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct StoredFailure {
    pub(crate) code: Code,
    pub(crate) detail: String,
    pub(crate) retryable: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) retry_after_seconds: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) dispatched: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) call_id: Option<CallId>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) session_reset: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) errors: Vec<Violation>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) upstream: Option<RawJson>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) authorization_url: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) rule: Option<String>,
}

impl From<Error> for StoredFailure {
    fn from(error: Error) -> Self {
        let error = error.into_details();
        Self {
            code: error.code,
            detail: error.detail,
            retryable: error.retryable,
            retry_after_seconds: error.retry_after_seconds,
            dispatched: None,
            call_id: None,
            session_reset: false,
            errors: error.violations,
            upstream: error.upstream,
            authorization_url: error.authorization_url,
            rule: error.rule,
        }
    }
}

impl From<CallError> for StoredFailure {
    fn from(call: CallError) -> Self {
        Self {
            dispatched: call.dispatch.as_flag(),
            call_id: call.call_id,
            session_reset: call.session_reset,
            ..call.error.into()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        base::json,
        failure::{Dispatch, Failure},
    };

    fn read(text: &str) -> CallError {
        Failure::from(json::from_stored::<StoredFailure>(text.as_bytes(), "error").unwrap()).into_call_error()
    }

    #[test]
    fn the_released_form_survives_a_round_trip() {
        let text = concat!(
            r#"{"code":"upstream_error","detail":"no","retryable":true,"retry_after_seconds":3,"dispatched":false,"#,
            r#""call_id":"call_1","session_reset":true,"errors":[{"pointer":"/a","detail":"wrong"}],"#,
            r#""upstream":{"code":-1},"authorization_url":"https://example.com/login"}"#,
        );
        assert_eq!(json::to_text(&StoredFailure::from(read(text))), text);
    }

    #[test]
    fn a_stored_error_that_does_not_say_may_have_been_sent() {
        let error = read(r#"{"code":"timeout","detail":"","retryable":true}"#);
        assert_eq!((error.dispatch, error.error.retryable), (Dispatch::MaybeSent, false));
    }
}
