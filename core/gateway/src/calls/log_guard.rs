//! Makes sure that a plain call is logged, even if its client hangs up.

use std::sync::Arc;

use super::{Calls, Outcome, hang_up::SendState, log::LogEntry};
use crate::access::Caller;

/// If it is dropped, because the client has left, the call is logged as cancelled.
pub(crate) struct LogGuard<'a> {
    calls: &'a Arc<Calls>,
    caller: &'a Caller,
    send_state: SendState,
    /// `None` once the guard has been used up.
    entry: Option<LogEntry>,
}

impl<'a> LogGuard<'a> {
    pub(super) fn new(calls: &'a Arc<Calls>, caller: &'a Caller, entry: LogEntry, send_state: SendState) -> Self {
        Self { calls, caller, send_state, entry: Some(entry) }
    }

    /// Logs the outcome, and returns it with the call's id on any error.
    pub(crate) fn finish(self, outcome: Outcome) -> Outcome {
        let log = &self.calls.log;
        let entry = self.into_entry();
        let outcome = outcome.map_err(|failure| failure.for_call(entry.id()));
        log.record(&entry, &outcome);
        outcome
    }

    /// Logs nothing, because the call has become durable or is started again under a new id.
    pub(crate) fn dismiss(self) {
        self.into_entry();
    }

    /// Logs nothing. Whoever takes the entry is responsible for the call.
    pub(super) fn into_entry(mut self) -> LogEntry {
        self.entry.take().expect("every method that takes the entry consumes the guard")
    }
}

impl Drop for LogGuard<'_> {
    fn drop(&mut self) {
        if let Some(entry) = self.entry.take() {
            self.calls.log_abandoned(self.caller, entry, &self.send_state);
        }
    }
}
