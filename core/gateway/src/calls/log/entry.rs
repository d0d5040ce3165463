//! One plain call on its way into the log.

use std::sync::Arc;

use toolway_egress::Share;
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
    /// The caller's share of the queue.
    pub(super) share: Share,
    tenant: Arc<TenantSnapshot>,
    /// Kept only if the tenant's `log_payloads` may want them.
    arguments: Option<RawJson>,
}

impl LogEntry {
    pub(super) fn new(record: CallRecord, caller: &Caller, arguments: &Arguments) -> Self {
        let may_be_logged = caller.tenant.settings.log_payloads != LogPayloads::None;
        Self {
            record,
            share: caller.tenant.shares.call_log.of_user(caller.user_column()),
            tenant: caller.tenant.clone(),
            arguments: may_be_logged.then(|| arguments.as_json().clone()),
        }
    }

    /// The arguments, and the result or the whole error. `None` unless the tenant's `log_payloads` asks for them.
    pub(super) fn sealed_payloads(&self, outcome: &Outcome) -> Option<SealedPayloads> {
        let id = &self.record.id;
        let keeps_payloads = match self.tenant.settings.log_payloads {
            LogPayloads::None => false,
            LogPayloads::Failed => short_reason(id, outcome).is_some(),
            LogPayloads::All => true,
        };
        if !keeps_payloads {
            return None;
        }

        let seal = |column: PayloadColumn, json: &RawJson| self.tenant.payload_key.seal(column.of(id), json.as_bytes());
        Some(SealedPayloads {
            error: full_reason(id, outcome).map(|reason| self.seal_error(&reason)),
            arguments: self.arguments.as_ref().map(|arguments| seal(PayloadColumn::CALL_LOG_ARGUMENTS, arguments)),
            result: outcome.as_ref().ok().map(|answer| seal(PayloadColumn::CALL_LOG_RESULT, &answer.result)),
        })
    }

    /// What a call keeps without its payloads: the start of its error's text. `None` if it has succeeded.
    pub(super) fn sealed_reason(&self, outcome: &Outcome) -> Option<SealedPayloads> {
        let reason = short_reason(&self.record.id, outcome)?;
        Some(SealedPayloads { error: Some(self.seal_error(&reason)), arguments: None, result: None })
    }

    fn seal_error(&self, reason: &StoredFailure) -> Vec<u8> {
        self.tenant.payload_key.seal_json(PayloadColumn::CALL_LOG_ERROR.of(&self.record.id), reason)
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
