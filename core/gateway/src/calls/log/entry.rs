//! One plain call on its way into the log.

use std::sync::Arc;

use toolway_egress::{Reservation, Share};
use toolway_mcp::{Arguments, RawJson};

use super::batch::SealedPayloads;
use crate::{
    access::Caller,
    base::{Attributes, CallId},
    calls::{
        Outcome,
        call::{full_reason, short_reason, trail_of},
        record::CallRecord,
    },
    failure::StoredFailure,
    settings::LogPayloads,
    tenants::TenantSnapshot,
    vault::PayloadColumn,
};

/// Roughly what an entry and the task that holds it take, besides the arguments.
const WAITING_ENTRY_BYTES: usize = 4096;

/// All that the log needs to know about a call, except how it ends.
pub(in crate::calls) struct LogEntry {
    pub(super) record: CallRecord,
    /// The caller's share of the queue.
    pub(super) share: Share,
    /// Set for a call whose follower may be on another node, which logs it too if it loses this one. Only a call with a
    /// row of its own can be recognised the second time.
    pub(in crate::calls) may_be_logged_twice: bool,
    tenant: Arc<TenantSnapshot>,
    /// The arguments and the attributes are kept only if the tenant's `log_payloads` may want them.
    arguments: Option<RawJson>,
    attributes: Option<Attributes>,
}

impl LogEntry {
    pub(super) fn new(record: CallRecord, caller: &Caller, arguments: &Arguments) -> Self {
        let may_be_logged = caller.tenant.settings.log_payloads != LogPayloads::None;
        Self {
            record,
            share: caller.tenant.shares.call_log.of_user(caller.user_column()),
            may_be_logged_twice: false,
            tenant: caller.tenant.clone(),
            arguments: may_be_logged.then(|| arguments.as_json().clone()),
            attributes: may_be_logged.then(|| caller.attributes()).filter(|attributes| !attributes.is_empty()),
        }
    }

    pub(in crate::calls) fn id(&self) -> &CallId {
        &self.record.id
    }

    /// Counts the entry against its caller's share of the queue, while it waits for its outcome without a request.
    pub(in crate::calls) fn count_as_queued(&self) -> Reservation {
        let reservation = self.share.reserve();
        reservation.force(WAITING_ENTRY_BYTES + self.arguments.as_ref().map_or(0, |json| json.as_bytes().len()));
        reservation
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
        let arguments = trail_of(outcome).arguments.as_ref().or(self.arguments.as_ref());
        Some(SealedPayloads {
            attributes: self.attributes.as_ref().map(|it| seal(PayloadColumn::CALL_LOG_ATTRIBUTES, it.as_json())),
            error: full_reason(id, outcome).map(|reason| self.seal_error(&reason)),
            arguments: arguments.map(|arguments| seal(PayloadColumn::CALL_LOG_ARGUMENTS, arguments)),
            result: outcome.as_ref().ok().map(|answer| seal(PayloadColumn::CALL_LOG_RESULT, &answer.result)),
        })
    }

    /// What a call keeps without its payloads: the start of its error's text. `None` if it has succeeded.
    pub(super) fn sealed_reason(&self, outcome: &Outcome) -> Option<SealedPayloads> {
        let reason = short_reason(&self.record.id, outcome)?;
        Some(SealedPayloads { error: Some(self.seal_error(&reason)), arguments: None, result: None, attributes: None })
    }

    fn seal_error(&self, reason: &StoredFailure) -> Vec<u8> {
        self.tenant.payload_key.seal_json(PayloadColumn::CALL_LOG_ERROR.of(&self.record.id), reason)
    }
}
