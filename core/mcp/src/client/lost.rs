//! Finds out whether an error that speaks of a session means that the server has lost ours.
//!
//! The specification's sign is a 404, which the transports know. Servers also use other statuses, and errors in a 200. A
//! tool can fail with the same words about a session of its own, such as a browser's. So the words only prompt a probe,
//! whose answer decides. That is a `tools/list`, since a server may answer a `ping` without a session.

use std::time::Duration;

use http::StatusCode;
use tokio::time::timeout;

use super::{
    call::{Call, Purpose},
    link::{Draft, Link},
};
use crate::{CallOptions, Error, ErrorKind, List};

const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
/// A server checks the session first. An error that comes later than this may follow from work.
const REFUSAL_TIME: Duration = Duration::from_secs(2);
const OF_A_SESSION: [&str; 16] = [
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
const OF_A_HANDSHAKE: [&str; 5] =
    ["not initialized", "uninitialized", "before initializ", "session initialization", "expect initialize"];

pub(crate) fn is_worded_as_lost(text: &str) -> bool {
    let text = text.to_ascii_lowercase().replace(['_', '-'], " ");
    let has_any = |phrases: &[&str]| phrases.iter().any(|phrase| text.contains(phrase));
    (text.contains("session") && has_any(&OF_A_SESSION)) || has_any(&OF_A_HANDSHAKE)
}

/// An error that is worded as the loss of a session, without what differs from one request to the next.
#[derive(PartialEq, Eq)]
pub(super) enum Symptom {
    Status(StatusCode),
    Rpc(i64, String),
}

impl Symptom {
    fn of(error: &Error) -> Option<Self> {
        match error.kind() {
            ErrorKind::Status(status, text) if is_worded_as_lost(text) => Some(Self::Status(*status)),
            ErrorKind::Rpc(rpc) if is_worded_as_lost(&rpc.message()) => Some(Self::Rpc(rpc.code(), rpc.message())),
            _ => None,
        }
    }
}

impl Link {
    /// Retires the connection if `error` shows that its session is lost, and gives the error for the request's caller.
    ///
    /// The request then counts as not dispatched only if it was refused at once, and exactly as the probe was.
    pub(super) async fn check_session(&self, error: Error, call: &Call) -> Error {
        let Some(symptom) = Symptom::of(&error) else { return error };
        let seems_begun = call.seems_begun(REFUSAL_TIME);
        let probe = self.begin(Purpose::Upkeep, PROBE_TIMEOUT, CallOptions::default());
        let probed =
            timeout(PROBE_TIMEOUT, self.round_trip(&Draft::new(List::Tools.method(), []), false, &probe)).await;
        let Ok(Err(refusal)) = probed else { return error };
        match Symptom::of(&refusal) {
            // Requests that fail together share it, since retiring the connection ends their own probes.
            Some(confirmed) => drop(self.symptom.set(confirmed)),
            None if matches!(refusal.kind(), ErrorKind::SessionLost) => {}
            None => return error,
        }
        self.router.retire();
        if !self.router.is_established() {
            return error;
        }
        let was_turned_away = !seems_begun && self.symptom.get() == Some(&symptom);
        ErrorKind::SessionLost.dispatched(error.dispatched() && !was_turned_away)
    }
}
