//! Finds out whether an error means that the server has lost our session.
//!
//! The transports know the clear signs, such as a 404 that says so. Servers also use other statuses, errors in a 200, and
//! words that say nothing. A tool can fail in the same ways for reasons of its own. So such an error only prompts a probe,
//! whose answer decides. That is a `tools/list`, since a server may answer a `ping` without a session.

use std::time::Duration;

use http::StatusCode;
use tokio::time::timeout;

use super::{
    call::{Call, Purpose},
    link::{Draft, Link},
};
use crate::{CallOptions, Error, ErrorKind, List, RpcError, error::excerpt};

const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
/// A server checks the session first. An error that comes later than this may follow from work.
const REFUSAL_TIME: Duration = Duration::from_secs(2);
/// A server whose own backend is down fails every request too, and its session is worth keeping for a while.
const OUTAGE_TIME: Duration = Duration::from_secs(30);
const OF_A_SESSION: [&str; 17] = [
    "required",
    "not found",
    "not exist",
    "not find",
    "no such",
    "no valid",
    "no active",
    "no session",
    "no transport",
    "no longer",
    "unknown",
    "invalid",
    "missing",
    "expired",
    "terminated",
    "closed",
    "stale",
];
/// A server that makes up a new session for an id it does not know then finds that one uninitialized.
const OF_A_HANDSHAKE: [&str; 6] = [
    "not initialized",
    "uninitialized",
    "before initializ",
    "session initialization",
    "expect initialize",
    "initialize first",
];

pub(crate) fn is_worded_as_lost(text: &str) -> bool {
    let text = text.to_ascii_lowercase().replace(['_', '-'], " ");
    let has_any = |phrases: &[&str]| phrases.iter().any(|phrase| text.contains(phrase));
    (text.contains("session") && has_any(&OF_A_SESSION)) || has_any(&OF_A_HANDSHAKE)
}

/// An error of a kind that a lost session can cause, without what differs from one request to the next.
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

    /// `failing_for` is how long requests have been failing, or `None` if this is the first failure since a success.
    fn is_worth_a_probe(&self, failing_for: Option<Duration>) -> bool {
        let is_lasting = failing_for.is_some_and(|time| time > OUTAGE_TIME);
        match &self.sign {
            _ if self.is_worded_as_lost => true,
            Sign::Status(StatusCode::INTERNAL_SERVER_ERROR) | Sign::Rpc(RpcError::INTERNAL, _) => is_lasting,
            Sign::Status(status) => matches!(status.as_u16(), 400 | 404 | 410 | 422),
            Sign::Rpc(RpcError::METHOD_NOT_FOUND, _) => false,
            // One such error is most often about a call's arguments.
            Sign::Rpc(..) => failing_for.is_some(),
        }
    }
}

impl Link {
    /// Retires the connection if `error` shows that its session is lost, and gives the error for the request's caller.
    ///
    /// A request that may have run counts as not dispatched only if it was refused at once, over its session, and exactly
    /// as the probe was.
    pub(super) async fn check_session(&self, error: Error, call: &Call) -> Error {
        let Some(symptom) = Symptom::of(&error) else { return error };
        let may_be_lost = symptom.is_worded_as_lost || self.wire.has_session();
        if !may_be_lost || !symptom.is_worth_a_probe(self.router.note_failure()) {
            return error;
        }
        let seems_begun = call.seems_begun(REFUSAL_TIME);
        let probe = self.begin(Purpose::Upkeep, PROBE_TIMEOUT, CallOptions::default());
        let probed =
            timeout(PROBE_TIMEOUT, self.round_trip(&Draft::new(List::Tools.method(), []), false, &probe)).await;
        let Ok(Err(refusal)) = probed else { return error };
        match Symptom::of(&refusal).filter(|it| it.is_worded_as_lost || *it == symptom) {
            // Requests that fail together share it, since retiring the connection ends their own probes.
            Some(confirmed) => drop(self.symptom.set(confirmed)),
            None if matches!(refusal.kind(), ErrorKind::SessionLost) => {}
            None => return error,
        }
        self.router.retire();
        if !self.router.is_established() {
            return error;
        }
        let was_turned_away = symptom.is_worded_as_lost && !seems_begun && self.symptom.get() == Some(&symptom);
        ErrorKind::SessionLost.dispatched(error.dispatched() && !was_turned_away)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_internal_error_casts_doubt_on_a_session_only_once_it_has_lasted() {
        let symptom = Symptom::of(&RpcError::new(RpcError::INTERNAL, "Internal server error").into()).unwrap();
        let verdicts = [None, Some(OUTAGE_TIME / 2), Some(OUTAGE_TIME * 2)].map(|it| symptom.is_worth_a_probe(it));
        assert_eq!(verdicts, [false, false, true]);
    }
}
