//! One plain call on its way into the log.

use std::sync::Arc;

use toolway_mcp::{Arguments, RawJson};

use super::{CallLog, batch::SealedPayloads};
use crate::{
    access::Caller,
    calls::{
        Outcome,
        call::{full_reason, short_reason},
        record::CallRecord,
    },
    failure::{CallError, Dispatch, StoredFailure},
    settings::LogPayloads,
    tenants::TenantSnapshot,
    vault::PayloadColumn,
};

/// All that the log needs to know about a call, except how it ends.
pub(in crate::calls) struct LogEntry {
    pub(super) record: CallRecord,
    tenant: Arc<TenantSnapshot>,
    /// Kept only if the tenant's `log_payloads` may want them.
    arguments: Option<RawJson>,
}

impl LogEntry {
    pub(super) fn new(record: CallRecord, caller: &Caller, arguments: &Arguments) -> Self {
        let may_be_logged = caller.tenant.settings.log_payloads != LogPayloads::None;
        Self { record, tenant: caller.tenant.clone(), arguments: may_be_logged.then(|| arguments.as_json().clone()) }
    }

    /// `None` for a call that has succeeded and keeps no payloads.
    pub(super) fn sealed_payloads(&self, outcome: &Outcome) -> Option<SealedPayloads> {
        let id = &self.record.id;
        let key = &self.tenant.payload_key;
        let seal_error = |reason: StoredFailure| key.seal_json(PayloadColumn::CALL_LOG_ERROR.of(id), &reason);

        let reason = short_reason(id, outcome);
        let keeps_payloads = match self.tenant.settings.log_payloads {
            LogPayloads::None => false,
            LogPayloads::Failed => reason.is_some(),
            LogPayloads::All => true,
        };
        if !keeps_payloads {
            return Some(SealedPayloads { error: Some(seal_error(reason?)), arguments: None, result: None });
        }

        let seal = |column: PayloadColumn, json: &RawJson| key.seal(column.of(id), json.as_bytes());
        Some(SealedPayloads {
            error: full_reason(id, outcome).map(seal_error),
            arguments: self.arguments.as_ref().map(|arguments| seal(PayloadColumn::CALL_LOG_ARGUMENTS, arguments)),
            result: outcome.as_ref().ok().map(|answer| seal(PayloadColumn::CALL_LOG_RESULT, &answer.result)),
        })
    }
}

/// Makes sure that a call is logged. If it is dropped, because the caller has left, the call is logged as cancelled.
pub(crate) struct LogGuard<'a> {
    log: &'a CallLog,
    /// `None` once the guard has been used up.
    entry: Option<LogEntry>,
}

impl<'a> LogGuard<'a> {
    pub(super) fn new(log: &'a CallLog, entry: LogEntry) -> Self {
        Self { log, entry: Some(entry) }
    }

    /// Logs the outcome, and returns it with the call's id on any error.
    pub(crate) fn finish(self, outcome: Outcome) -> Outcome {
        let log = self.log;
        let entry = self.into_entry();
        let outcome = outcome.map_err(|failure| failure.for_call(&entry.record.id));
        log.record(&entry, &outcome);
        outcome
    }

    /// Logs nothing, because the call has become durable or is started again under a new id.
    pub(crate) fn dismiss(self) {
        self.into_entry();
    }

    /// Logs nothing. Whoever takes the entry is responsible for the call.
    pub(in crate::calls) fn into_entry(mut self) -> LogEntry {
        self.entry.take().expect("every method that takes the entry consumes the guard")
    }
}

impl Drop for LogGuard<'_> {
    fn drop(&mut self) {
        if let Some(entry) = &self.entry {
            self.log.record(entry, &Err(CallError::cancelled(Dispatch::MaybeSent)));
        }
    }
}
