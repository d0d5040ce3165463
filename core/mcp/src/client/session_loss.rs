//! Decides whether an error means that a legacy server has lost the client's session.
//!
//! The transports recognize the clear cases, such as a 404 that says so. But servers also report a lost session with
//! other statuses, with an error inside a 200, or with a vague message, and a tool can fail in the same ways. So after
//! such an error the client sends a probe, and the probe's answer decides. The probe is a `tools/list`, because a
//! server may answer `ping` without a session.

use std::time::Duration;

use futures_util::future::BoxFuture;
use http::StatusCode;
use tokio::time::timeout;

use super::connection::{Connection, RequestParts};
use crate::{
    CallOptions, Error, ErrorKind, List, RpcError,
    error::excerpt,
    revision::Era,
    router::{Call, Purpose},
    transport::reads_as_session_lost,
};

const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
/// A server checks the session before it does any work, so it refuses a lost one quickly. After an error that takes
/// longer than this, the tool may have run.
const REFUSAL_TIME: Duration = Duration::from_secs(2);
/// How long internal errors must persist before the session is suspected. A server whose backend is down also fails
/// every request, and its session is worth keeping through a short outage.
const OUTAGE_TIME: Duration = Duration::from_secs(30);

/// An error that a lost session could have caused, reduced to the parts that are the same for every request so that two
/// errors can be compared.
#[derive(PartialEq, Eq)]
pub(super) struct ErrorSignature {
    code: ErrorCode,
    reads_as_session_lost: bool,
}

#[derive(PartialEq, Eq)]
enum ErrorCode {
    Status(StatusCode),
    Rpc(i64, String),
}

impl ErrorSignature {
    fn of(error: &Error) -> Option<Self> {
        let (code, text) = match error.kind() {
            ErrorKind::Status(status, text) => (ErrorCode::Status(*status), text.clone()),
            ErrorKind::Rpc(rpc) => {
                let data = rpc.as_json().get("data").map(|data| excerpt(data.as_str())).unwrap_or_default();
                (ErrorCode::Rpc(rpc.code(), rpc.message()), format!("{} {data}", rpc.message()))
            }
            _ => return None,
        };
        Some(Self { code, reads_as_session_lost: reads_as_session_lost(&text) })
    }

    /// Whether the error makes a lost session likely enough to send a probe. `failing_for` is how long requests have
    /// been failing, or `None` if this is the first failure since a success.
    fn is_worth_a_probe(&self, failing_for: Option<Duration>) -> bool {
        let is_lasting = failing_for.is_some_and(|time| time > OUTAGE_TIME);
        match &self.code {
            _ if self.reads_as_session_lost => true,
            ErrorCode::Status(StatusCode::INTERNAL_SERVER_ERROR) | ErrorCode::Rpc(RpcError::INTERNAL, _) => is_lasting,
            ErrorCode::Status(status) => matches!(status.as_u16(), 400 | 404 | 410 | 422),
            ErrorCode::Rpc(RpcError::METHOD_NOT_FOUND, _) => false,
            // A single JSON-RPC error is usually about the call's arguments, so wait for a second.
            ErrorCode::Rpc(..) => failing_for.is_some(),
        }
    }
}

impl Connection {
    /// Probes whether `error` was caused by a lost session, and if so stops the connection from accepting requests.
    /// Returns the error to report to the caller.
    ///
    /// A request that may have run is reported as not dispatched only if the server refused it promptly, blamed the
    /// session, and refused the probe with exactly the same error.
    pub(super) fn check_session<'a>(&'a self, error: Error, call: &'a Call) -> BoxFuture<'a, Error> {
        Box::pin(async move {
            let Some(signature) = ErrorSignature::of(&error) else { return error };
            let may_be_lost = signature.reads_as_session_lost || self.transport.has_session();
            if !may_be_lost || !signature.is_worth_a_probe(self.router.record_failure()) {
                return error;
            }

            let may_have_started = call.may_have_started(REFUSAL_TIME);
            let probe = self.new_call(Purpose::Internal, PROBE_TIMEOUT, CallOptions::default());
            let request = RequestParts::new(List::Tools.method(), []);
            let probed = timeout(PROBE_TIMEOUT, self.round_trip(&request, Era::Legacy, &probe)).await;
            let Ok(Err(refusal)) = probed else { return error };
            match ErrorSignature::of(&refusal).filter(|it| it.reads_as_session_lost || *it == signature) {
                // Store the probe's error for other requests that failed at the same time. Their own probes are cut short
                // when the connection closes.
                Some(confirmed) => drop(self.lost_session_error.set(confirmed)),
                None if matches!(refusal.kind(), ErrorKind::SessionLost) => {}
                None => return error,
            }

            self.router.drain();
            if !self.router.is_established() {
                return error;
            }

            let was_refused_before_running = signature.reads_as_session_lost
                && !may_have_started
                && self.lost_session_error.get() == Some(&signature);
            ErrorKind::SessionLost.maybe_sent_if(error.dispatched() && !was_refused_before_running)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_internal_error_casts_doubt_on_a_session_only_once_it_has_lasted() {
        let error = ErrorKind::Rpc(RpcError::new(RpcError::INTERNAL, "Internal server error")).maybe_sent();
        let signature = ErrorSignature::of(&error).unwrap();
        let verdicts = [None, Some(OUTAGE_TIME / 2), Some(OUTAGE_TIME * 2)].map(|it| signature.is_worth_a_probe(it));
        assert_eq!(verdicts, [false, false, true]);
    }
}
