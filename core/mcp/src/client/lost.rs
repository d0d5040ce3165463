//! Decides whether an error means that a legacy server has lost the client's session.
//!
//! The transports recognize the clear cases, such as a 404 that says so. But servers also report a lost session with
//! other statuses, with an error inside a 200, or with a vague message, and a tool can fail in the same ways. So after
//! such an error the client sends a probe, and the probe's answer decides. The probe is a `tools/list`, because a
//! server may answer `ping` without a session.

use std::time::Duration;

use http::StatusCode;
use tokio::time::timeout;

use super::link::{Draft, Link};
use crate::{
    CallOptions, Error, ErrorKind, List, RpcError,
    error::excerpt,
    revision::Era,
    router::{Call, Purpose},
    transport::is_worded_as_lost,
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
pub(super) struct Symptom {
    sign: Sign,
    is_worded_as_lost: bool,
}

#[derive(PartialEq, Eq)]
enum Sign {
    Status(StatusCode),
    Rpc(i64, String),
}

impl Symptom {
    fn of(error: &Error) -> Option<Self> {
        let (sign, text) = match error.kind() {
            ErrorKind::Status(status, text) => (Sign::Status(*status), text.clone()),
            ErrorKind::Rpc(rpc) => {
                let data = rpc.as_json().get("data").map(|data| excerpt(data.as_str())).unwrap_or_default();
                (Sign::Rpc(rpc.code(), rpc.message()), format!("{} {data}", rpc.message()))
            }
            _ => return None,
        };
        Some(Self { sign, is_worded_as_lost: is_worded_as_lost(&text) })
    }

    /// Whether the error makes a lost session likely enough to send a probe. `failing_for` is how long requests have
    /// been failing, or `None` if this is the first failure since a success.
    fn is_worth_a_probe(&self, failing_for: Option<Duration>) -> bool {
        let is_lasting = failing_for.is_some_and(|time| time > OUTAGE_TIME);
        match &self.sign {
            _ if self.is_worded_as_lost => true,
            Sign::Status(StatusCode::INTERNAL_SERVER_ERROR) | Sign::Rpc(RpcError::INTERNAL, _) => is_lasting,
            Sign::Status(status) => matches!(status.as_u16(), 400 | 404 | 410 | 422),
            Sign::Rpc(RpcError::METHOD_NOT_FOUND, _) => false,
            // A single JSON-RPC error is usually about the call's arguments, so wait for a second.
            Sign::Rpc(..) => failing_for.is_some(),
        }
    }
}

impl Link {
    /// Probes whether `error` was caused by a lost session, and if so stops the connection from accepting requests.
    /// Returns the error to report to the caller.
    ///
    /// A request that may have run is reported as not dispatched only if the server refused it promptly, blamed the
    /// session, and refused the probe with exactly the same error.
    pub(super) async fn check_session(&self, error: Error, call: &Call) -> Error {
        let Some(symptom) = Symptom::of(&error) else { return error };
        let may_be_lost = symptom.is_worded_as_lost || self.wire.has_session();
        if !may_be_lost || !symptom.is_worth_a_probe(self.router.note_failure()) {
            return error;
        }
        let seems_begun = call.seems_begun(REFUSAL_TIME);
        let probe = self.begin(Purpose::Upkeep, PROBE_TIMEOUT, CallOptions::default());
        let probed =
            timeout(PROBE_TIMEOUT, self.round_trip(&Draft::new(List::Tools.method(), []), Era::Legacy, &probe)).await;
        let Ok(Err(refusal)) = probed else { return error };
        match Symptom::of(&refusal).filter(|it| it.is_worded_as_lost || *it == symptom) {
            // Store the probe's error for other requests that failed at the same time. Their own probes are cut short
            // when the connection closes.
            Some(confirmed) => drop(self.symptom.set(confirmed)),
            None if matches!(refusal.kind(), ErrorKind::SessionLost) => {}
            None => return error,
        }
        self.router.retire();
        if !self.router.is_established() {
            return error;
        }
        let was_turned_away = symptom.is_worded_as_lost && !seems_begun && self.symptom.get() == Some(&symptom);
        ErrorKind::SessionLost.maybe_sent_if(error.dispatched() && !was_turned_away)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_internal_error_casts_doubt_on_a_session_only_once_it_has_lasted() {
        let error = ErrorKind::Rpc(RpcError::new(RpcError::INTERNAL, "Internal server error")).maybe_sent();
        let symptom = Symptom::of(&error).unwrap();
        let verdicts = [None, Some(OUTAGE_TIME / 2), Some(OUTAGE_TIME * 2)].map(|it| symptom.is_worth_a_probe(it));
        assert_eq!(verdicts, [false, false, true]);
    }
}
