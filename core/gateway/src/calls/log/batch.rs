//! The calls that one statement will write to the log.

use std::{collections::HashMap, ops::Range};

use chrono::{DateTime, Utc};

use crate::{
    base::TenantId,
    calls::{CallStatus, record::CallRecord},
};

const MAX_ROWS: usize = 8192;
const MAX_BYTES: usize = 4 * 1024 * 1024;

/// All texts share one buffer. Thousands of small allocations, kept for a while and then freed by another thread,
/// would make every other allocation miss the processor's cache.
#[derive(Default)]
pub(super) struct Batch {
    text: String,
    rows: Vec<Row>,
    bytes: usize,
    bytes_by_tenant: HashMap<TenantId, usize>,
}

/// A call whose texts are ranges of the batch's buffer.
struct Row {
    tenant: Range<usize>,
    id: Range<usize>,
    user: Range<usize>,
    server: Range<usize>,
    tool: Range<usize>,
    request_id: Range<usize>,
    key_id: Range<usize>,
    trace_id: Range<usize>,
    status: CallStatus,
    created_at: DateTime<Utc>,
    finished_at: DateTime<Utc>,
    payloads: Option<Box<SealedPayloads>>,
}

/// A call as it is written. An id that the call does not have is the empty string.
pub(super) struct LoggedCall<'a> {
    pub(super) tenant: &'a str,
    pub(super) id: &'a str,
    pub(super) user: &'a str,
    pub(super) server: &'a str,
    pub(super) tool: &'a str,
    pub(super) request_id: &'a str,
    pub(super) key_id: &'a str,
    pub(super) trace_id: &'a str,
    pub(super) status: CallStatus,
    pub(super) created_at: DateTime<Utc>,
    pub(super) finished_at: DateTime<Utc>,
    pub(super) payloads: Option<&'a SealedPayloads>,
}

pub(super) struct SealedPayloads {
    pub(super) error: Option<Vec<u8>>,
    pub(super) arguments: Option<Vec<u8>>,
    pub(super) result: Option<Vec<u8>>,
}

impl SealedPayloads {
    fn bytes(&self) -> usize {
        [&self.error, &self.arguments, &self.result].into_iter().flatten().map(Vec::len).sum()
    }
}

impl Batch {
    pub(super) fn len(&self) -> usize {
        self.rows.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    pub(super) fn is_full(&self) -> bool {
        self.rows.len() >= MAX_ROWS || self.bytes >= MAX_BYTES
    }

    /// The memory that the batch holds.
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn bytes_by_tenant(&self) -> impl Iterator<Item = (&TenantId, usize)> {
        self.bytes_by_tenant.iter().map(|(tenant, bytes)| (tenant, *bytes))
    }

    /// Adds a call that has just ended, and returns the memory that it takes.
    pub(super) fn push(&mut self, record: &CallRecord, status: CallStatus, payloads: Option<SealedPayloads>) -> usize {
        let text_before = self.text.len();
        let payload_bytes = payloads.as_ref().map_or(0, SealedPayloads::bytes);
        let row = Row {
            tenant: self.append(&record.tenant),
            id: self.append(&record.id),
            user: self.append(record.user_column()),
            server: self.append(&record.server),
            tool: self.append(&record.tool),
            request_id: self.append(record.request_id.as_deref().unwrap_or_default()),
            key_id: self.append(record.key_id.as_deref().unwrap_or_default()),
            trace_id: self.append(record.trace_id.as_deref().unwrap_or_default()),
            status,
            created_at: record.created_at,
            finished_at: Utc::now(),
            payloads: payloads.map(Box::new),
        };
        self.rows.push(row);

        let bytes = size_of::<Row>() + (self.text.len() - text_before) + payload_bytes;
        self.bytes += bytes;
        *self.bytes_by_tenant.entry(record.tenant.clone()).or_default() += bytes;
        bytes
    }

    fn append(&mut self, text: &str) -> Range<usize> {
        let start = self.text.len();
        self.text.push_str(text);
        start..self.text.len()
    }

    pub(super) fn calls(&self) -> Vec<LoggedCall<'_>> {
        let text = |range: &Range<usize>| &self.text[range.clone()];
        let calls = self.rows.iter().map(|row| LoggedCall {
            tenant: text(&row.tenant),
            id: text(&row.id),
            user: text(&row.user),
            server: text(&row.server),
            tool: text(&row.tool),
            request_id: text(&row.request_id),
            key_id: text(&row.key_id),
            trace_id: text(&row.trace_id),
            status: row.status,
            created_at: row.created_at,
            finished_at: row.finished_at,
            payloads: row.payloads.as_deref(),
        });
        calls.collect()
    }
}
