//! Tool calls.
//!
//! - Every call, from any route or run, takes the one path in `path`.
//! - A call is sent again only if it surely was not executed, or its server lists it as `retry_safe`.
//! - A plain call touches no database: it is logged afterwards, in a batch.
//! - A call that has an idempotency key, is asynchronous, needs an action or is part of a run is *durable*. It commits
//!   its intent under a lease before it is sent, so a crash leaves `outcome_unknown` and never a second execution.

mod batch;
mod errands;
mod execution;
mod intent;
pub(crate) mod log;
mod path;
mod query;
mod recovery;
mod start;
mod store;
mod stored;
mod watch;

use std::{collections::HashMap, sync::Arc};

use chrono::{DateTime, Utc};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;
use toolway_mcp::RawJson;
use utoipa::ToSchema;

pub(crate) use self::{
    errands::{FindCall, PlainCall, ProbeCall, StartCall, VetCall},
    intent::Intent,
    recovery::{CLAIM, take_up},
    store::{
        LISTED_BYTES, Moved, WHOLE, by_ids, delete_older, detach_from_run, error_of, finish, lock, of_runs, resume,
    },
    stored::{StoredCall, fill_in_targets},
};
pub use self::{query::CallFilter, start::CallRequest, watch::CallEvent};
use crate::{
    Code, Error, Failure, Result,
    access::Caller,
    actions::Action,
    cluster::{Signal, Signals},
    names,
    tenants::TenantId,
};

const MAX_LINES: u64 = 10_000;
/// How much of an error's text a call keeps without its payloads.
const MAX_REASON_BYTES: usize = 2048;

/// A tool call.
#[derive(Clone, Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct Call {
    /// Its id.
    pub id: String,
    /// Its server. Empty where a model named a tool that does not exist.
    pub server: String,
    /// Its tool.
    pub tool: String,
    /// Its end user.
    pub user: Option<String>,
    /// The run that it is part of.
    pub run_id: Option<String>,
    /// `pending`, `running`, `requires_action`, `succeeded`, `failed`, `denied`, `cancelled` or `outcome_unknown`.
    #[schema(value_type = String)]
    pub status: CallStatus,
    /// The arguments of a durable call, or of one that `log_payloads` covers. A list leaves out those over 64 KiB.
    #[schema(value_type = Option<Object>)]
    pub arguments: Option<RawJson>,
    /// The MCP result of such a call. A list leaves out one over 64 KiB.
    #[schema(value_type = Option<Object>)]
    pub result: Option<RawJson>,
    /// Why it did not succeed. For a result with `isError`, the code is `tool_error` and the detail its text.
    pub error: Option<Failure>,
    /// Its actions, open and settled.
    pub actions: Vec<Action>,
    /// The `X-Request-Id` of the request that made it, or that started its run.
    pub request_id: Option<String>,
    /// The key that made it, or that minted the token which made it.
    pub key_id: Option<String>,
    /// Its trace, where that request was traced or had a `traceparent`.
    pub trace_id: Option<String>,
    /// When it was asked for.
    pub created_at: DateTime<Utc>,
    /// When it ended.
    pub finished_at: Option<DateTime<Utc>>,
    #[serde(skip)]
    pub(crate) session_reset: bool,
}

/// How far a call has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum CallStatus {
    /// It waits for a worker.
    Pending,
    /// It has been sent, or is about to be.
    Running,
    /// It waits for an action to be answered.
    RequiresAction,
    /// It has a result.
    Succeeded,
    /// It has an error, or a result with `isError`.
    Failed,
    /// Its approval was refused or has expired.
    Denied,
    /// It was cancelled.
    Cancelled,
    /// It may have run, and may even still be running.
    OutcomeUnknown,
}

impl CallStatus {
    fn of(outcome: &Result<Answer>) -> Self {
        match outcome {
            Ok(answer) if answer.is_error => Self::Failed,
            Ok(_) => Self::Succeeded,
            Err(error) => match error.code {
                Code::Denied => Self::Denied,
                Code::Cancelled => Self::Cancelled,
                Code::OutcomeUnknown => Self::OutcomeUnknown,
                Code::Timeout if error.dispatched == Some(true) => Self::OutcomeUnknown,
                _ => Self::Failed,
            },
        }
    }
}

/// A tool's result.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Answer {
    /// The call's id.
    pub call_id: String,
    /// The MCP result, as the server sent it.
    pub result: RawJson,
    /// Whether the state that earlier calls left at the server was lost before this one.
    pub session_reset: bool,
    is_error: bool,
}

impl Answer {
    pub(crate) fn new(call_id: String, result: RawJson, session_reset: bool) -> Self {
        let is_error = result.get("isError").is_some_and(|flag| flag.as_bytes() == "true");
        Self { call_id, result, session_reset, is_error }
    }
}

/// What every call is logged with.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Record {
    id: String,
    tenant: TenantId,
    user: Option<Arc<str>>,
    server: String,
    tool: String,
    created_at: DateTime<Utc>,
    request_id: Option<Arc<str>>,
    key_id: Option<Arc<str>>,
    trace_id: Option<String>,
}

impl Record {
    fn new(id: String, caller: &Caller, server: &str, tool: &str) -> Self {
        Self {
            // Queries for a range of time rely on the two being the same.
            created_at: names::time_of(&id).unwrap_or_else(Utc::now),
            id,
            tenant: caller.tenant.id.clone(),
            user: caller.user.clone(),
            server: server.to_owned(),
            // A name that no catalog has is whatever a caller or a model wrote.
            tool: tool[..tool.floor_char_boundary(1024)].replace('\0', ""),
            request_id: caller.request.id.clone(),
            key_id: caller.key_id().cloned(),
            trace_id: caller.trace_id().map(str::to_owned),
        }
    }

    /// Marks an error as this call's.
    fn own(&self, error: Error) -> Error {
        own(&self.id, error)
    }
}

pub(crate) fn own(call_id: &str, error: Error) -> Error {
    error.with(|failure| {
        failure.call_id = Some(call_id.to_owned());
        failure.dispatched.get_or_insert(false);
    })
}

/// Why a call did not succeed, without the payloads that an error can carry.
fn reason(call_id: &str, outcome: &Result<Answer>) -> Option<Error> {
    let error = match outcome {
        Ok(answer) if answer.is_error => Error::new(Code::ToolError, error_text(&answer.result)).dispatched(true),
        Ok(_) => return None,
        Err(error) => error.clone(),
    };
    Some(own(call_id, error).with(|failure| {
        (failure.upstream, failure.errors, failure.authorization_url) = Default::default();
        failure.detail.truncate(failure.detail.floor_char_boundary(MAX_REASON_BYTES));
    }))
}

/// What a result with `isError` says: its texts, or else its structured content.
fn error_text(result: &RawJson) -> String {
    let blocks = result.get("content").map(|content| content.items()).unwrap_or_default();
    // A string that is not Unicode is kept as it was written.
    let text = |block: &RawJson| block.get("text").map(|text| text.read().unwrap_or_else(|_| text.to_string()));
    let texts: Vec<String> = blocks.iter().filter_map(text).filter(|text| !text.is_empty()).collect();
    if !texts.is_empty() {
        return texts.join("\n");
    }
    result.get("structuredContent").map_or_else(|| "the tool failed, and gave no text".into(), |data| data.to_string())
}

fn new_id() -> String {
    names::new_id("call")
}

fn cancelled(dispatched: bool) -> Error {
    let detail = if dispatched { "the call was cancelled; the tool may have run" } else { "the call was cancelled" };
    Error::new(Code::Cancelled, detail).dispatched(dispatched)
}

pub(crate) fn interrupted() -> Error {
    let detail = "the node that was making the call stopped; the tool may have run, so it was not sent again";
    Error::new(Code::OutcomeUnknown, detail).dispatched(true)
}

type Owner = (TenantId, Option<Arc<str>>);

/// This node's state for calls.
pub(crate) struct Calls {
    pub(crate) log: log::Log,
    signals: Arc<Signals<Arc<watch::Live>>>,
    /// The streamed calls in flight that have no row, so that they can be looked up and cancelled too.
    unstored: Mutex<HashMap<String, (Record, CancellationToken)>>,
    /// For each tenant and user: the stored calls that wait for their turn.
    lines: moka::sync::Cache<Owner, Arc<tokio::sync::Mutex<()>>>,
}

impl Calls {
    pub(crate) fn new() -> Self {
        let lines = moka::sync::Cache::new(MAX_LINES);
        Self { log: log::Log::default(), signals: Arc::default(), unstored: Mutex::default(), lines }
    }

    pub(crate) fn report_changed(&self, id: &str) {
        self.signals.send(id, Signal::Changed);
    }

    fn find_unstored(&self, caller: &Caller, id: &str) -> Option<(Record, CancellationToken)> {
        let is_callers =
            |it: &Record| it.tenant == caller.tenant.id && (caller.user.is_none() || it.user == caller.user);
        self.unstored.lock().get(id).filter(|(record, _)| is_callers(record)).cloned()
    }
}
