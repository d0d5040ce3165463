//! Calls of one tenant that are written to the log together.

use std::sync::Arc;

use ahash::HashMap;
use chrono::{DateTime, Utc};
use tokio_util::sync::CancellationToken;
use toolway_egress::{Reservation, Share};

use crate::{
    base::TenantId,
    calls::{CallStatus, record::CallRecord},
};

pub(super) const MAX_ROWS: usize = 8192;
const MAX_BYTES: usize = 4 * 1024 * 1024;
const MAX_TENANTS: usize = 512;
const TEXTS_PER_ROW: usize = 10;

/// All texts share one buffer. Thousands of small allocations, kept for a while and then freed by another thread,
/// would make every other allocation miss the processor's cache.
pub(super) struct Batch {
    pub(super) tenant: TenantId,
    text: String,
    rows: Vec<Row>,
    /// The memory that the batch holds.
    bytes: usize,
    /// What each user's calls take of the queue's budget.
    reservations: HashMap<Option<Arc<str>>, Reservation>,
    /// Fires once the batch has been written.
    pub(super) written: CancellationToken,
}

/// A call whose texts follow those of the previous call in the batch's buffer.
struct Row {
    text_lengths: [u16; TEXTS_PER_ROW],
    status: CallStatus,
    created_at: DateTime<Utc>,
    finished_at: DateTime<Utc>,
    payloads: Option<Box<SealedPayloads>>,
    may_be_packed: bool,
}

/// A call as it is written. An id that the call does not have is the empty string.
pub(super) struct LoggedCall<'a> {
    pub(super) tenant: &'a TenantId,
    pub(super) id: &'a str,
    pub(super) user: &'a str,
    pub(super) server: &'a str,
    pub(super) tool: &'a str,
    pub(super) source_server: &'a str,
    pub(super) source_tool: &'a str,
    /// The names, with commas between them.
    pub(super) rules: &'a str,
    pub(super) request_id: &'a str,
    pub(super) key_id: &'a str,
    pub(super) trace_id: &'a str,
    pub(super) status: CallStatus,
    pub(super) created_at: DateTime<Utc>,
    pub(super) finished_at: DateTime<Utc>,
    pub(super) payloads: Option<&'a SealedPayloads>,
    /// Whether it may share a row with other calls.
    pub(super) may_be_packed: bool,
}

pub(super) struct SealedPayloads {
    pub(super) error: Option<Vec<u8>>,
    pub(super) arguments: Option<Vec<u8>>,
    pub(super) result: Option<Vec<u8>>,
    pub(super) attributes: Option<Vec<u8>>,
}

impl SealedPayloads {
    pub(super) fn bytes(&self) -> usize {
        let sealed: usize =
            [&self.error, &self.arguments, &self.result, &self.attributes].into_iter().flatten().map(Vec::len).sum();
        size_of::<Self>() + sealed
    }
}

/// The size of the batches that one statement writes.
#[derive(Default)]
pub(super) struct GroupSize {
    batches: usize,
    rows: usize,
    bytes: usize,
}

impl GroupSize {
    pub(super) fn add(&mut self, batch: &Batch) {
        self.batches += 1;
        self.rows += batch.len();
        self.bytes += batch.bytes;
    }

    /// Whether it is as much as one statement should write.
    pub(super) fn is_full(&self) -> bool {
        self.batches >= MAX_TENANTS || self.rows >= MAX_ROWS || self.bytes >= MAX_BYTES
    }
}

impl Batch {
    pub(super) fn new(tenant: TenantId) -> Self {
        Self {
            tenant,
            text: String::new(),
            rows: Vec::new(),
            bytes: 0,
            reservations: HashMap::default(),
            written: CancellationToken::new(),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.rows.len()
    }

    pub(super) fn is_full(&self) -> bool {
        self.rows.len() >= MAX_ROWS || self.bytes >= MAX_BYTES
    }

    /// Adds a call that has just ended, and counts its memory against `share`.
    pub(super) fn push(
        &mut self,
        record: &CallRecord,
        share: &Share,
        status: CallStatus,
        rules: &[String],
        payloads: Option<SealedPayloads>,
        may_be_packed: bool,
    ) {
        let rules = rules.join(",");
        let texts: [&str; TEXTS_PER_ROW] = [
            &record.id,
            record.user_column(),
            &record.server,
            &record.tool,
            record.source.as_ref().map_or("", |source| &source.server),
            record.source.as_ref().map_or("", |source| &source.tool),
            &rules,
            record.request_id.as_deref().unwrap_or_default(),
            record.key_id.as_deref().unwrap_or_default(),
            record.trace_id.as_deref().unwrap_or_default(),
        ];
        // A text's length has to fit a `u16`. Only a list of about a thousand rules' names could be longer.
        let texts = texts.map(|text| &text[..text.floor_char_boundary(u16::MAX.into())]);
        let text_before = self.text.len();
        self.text.extend(texts);

        let payload_bytes = payloads.as_ref().map_or(0, SealedPayloads::bytes);
        let bytes = size_of::<Row>() + (self.text.len() - text_before) + payload_bytes;
        self.bytes += bytes;
        self.reservations.entry(record.user.clone()).or_insert_with(|| share.reserve()).force(bytes);

        self.rows.push(Row {
            text_lengths: texts.map(|text| text.len() as u16),
            status,
            created_at: record.created_at,
            finished_at: Utc::now(),
            payloads: payloads.map(Box::new),
            may_be_packed,
        });
    }

    /// Gives back the room for growth, which the budget does not count.
    pub(super) fn close(mut self) -> Arc<Self> {
        self.text.shrink_to_fit();
        self.rows.shrink_to_fit();
        Arc::new(self)
    }

    pub(super) fn calls(&self) -> impl Iterator<Item = LoggedCall<'_>> {
        let mut rest = self.text.as_str();
        self.rows.iter().map(move |row| {
            let [id, user, server, tool, source_server, source_tool, rules, request_id, key_id, trace_id] =
                row.text_lengths.map(|length| {
                    let (text, after) = rest.split_at(length.into());
                    rest = after;
                    text
                });
            LoggedCall {
                tenant: &self.tenant,
                id,
                user,
                server,
                tool,
                source_server,
                source_tool,
                rules,
                request_id,
                key_id,
                trace_id,
                status: row.status,
                created_at: row.created_at,
                finished_at: row.finished_at,
                payloads: row.payloads.as_deref(),
                may_be_packed: row.may_be_packed,
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        access::Caller,
        base::{CallId, KeyId, new_request_id},
        settings::Tenant,
        tenants::TenantSnapshot,
    };

    #[test]
    fn one_tenant_can_queue_a_million_usual_calls() {
        let caller = Caller::for_test(TenantSnapshot::for_test(Tenant::default()));
        let record = CallRecord {
            user: Some("user-12345".into()),
            request_id: Some(new_request_id()),
            key_id: Some(KeyId::generate()),
            ..CallRecord::new(CallId::generate(), &caller, "crm", "get_order")
        };
        let share = &caller.tenant.shares.call_log;
        let mut batch = Batch::new(record.tenant.clone());
        batch.push(&record, share, CallStatus::Succeeded, &[], None, false);
        assert!(1_000_000 * batch.bytes <= share.budget().limit() / 4 * 3, "a call takes {} bytes", batch.bytes);
    }
}
